// Grouped products, routing and the whole expert layer, beyond the random problems of products.c.
#include <math.h>
#include <string.h>

#include "harness/routing.h"
#include "tests/c/test.h"

static problem_spec layer(operation op, int64_t tokens, int64_t experts, int64_t top_k) {
  return (problem_spec){.op = op,
                        .dtype = FFN_BFLOAT16,
                        .m = tokens,
                        .n = 72,
                        .k = 40,
                        .activation.function = FFN_RELU,
                        .integers = true,
                        .experts = experts,
                        .top_k = top_k};
}

// One group of every size up to past the tallest tile, alone and among empty ones, which changes the kernel.
TEST(experts, group_sizes, ON_BOTH) {
  FOR_EACH (int64_t, experts, 1, 70)
    FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED)
      for (int64_t m = 1; m < 700; m += m < 34 && !test_quick ? 1 : m < 340 && !test_quick ? 7 : 61) {
        problem_spec spec = layer(OP_GROUPED_LINEAR, m, experts, 0);
        spec.layout = layout;
        spec.routing = ROUTING_ONE;
        test_problem(spec);
      }
}

TEST(experts, both_sides_of_the_sort, ON_BOTH) {
  for (routing_pattern routing = 0; routing < ROUTING_COUNT; routing++)
    FOR_EACH (int64_t, slots, 127, 128, 129, 1023, 1025, test_quick ? 2100 : 40000)
      FOR_EACH (weight_layout, layout, LAYOUT_STACKED, LAYOUT_TRANSPOSED_INTERLEAVED) {
        problem_spec spec = layer(OP_MOE, slots, 6, 1);
        spec.routing = routing;
        spec.layout = layout;
        spec.addend_dtype = layout == LAYOUT_STACKED ? 0 : FFN_BFLOAT16;
        test_problem(spec);
      }
}

// Of three experts, only one has tokens: the first, the second, the last, or one that does not exist.
TEST(experts, first_last_or_all_experts_empty, ON_BOTH) {
  FOR_EACH (operation, op, OP_GROUPED_LINEAR, OP_MOE)
    FOR_EACH (int64_t, m, 3, 200) {
      problem p = problem_new(test_context.device, layer(op, m, 3, 1));
      for (int64_t busy = 0; busy <= 3; busy++) {
        for (int64_t i = 0; i < (op == OP_MOE ? m : 4); i++)
          *(int64_t *)problem_element(&p, IDS, 0, i) = op == OP_MOE ? busy : i > busy ? m : 0;
        buffer_upload(&p.buffers[IDS]);
        problem_reset_output(&p);
        if (EXPECT_OK(problem_run(&p, &test_context))) expect_right(&p);
        EXPECT(!device_finish(test_context.device));
      }
      problem_free(&p);
    }
}

// Each slot is then a group, even where two name one expert or one names none.
TEST(experts, one_token, ON_GPU) {
  test_budget = 3e5;
  FOR_EACH (ffn_dtype, format, 0, FFN_INT4)
    FOR_EACH (int64_t, top_k, 1, 4, 9)
      for (routing_pattern routing = 0; routing < ROUTING_COUNT; routing++) {
        problem_spec spec = test_spec(OP_MOE, 1, 384, 256);
        spec.quantized[0].format = spec.quantized[1].format = spec.quantized[2].format = format;
        spec.experts = 10;
        spec.top_k = top_k;
        spec.routing = routing;
        test_problem(spec);
      }
}

TEST(experts, many_experts_and_choices, ON_BOTH) {
  FOR_EACH (int64_t, experts, 127, 128, 129, 1024, FFN_MAX_EXPERTS)
    FOR_EACH (int64_t, m, 3, 150)
      FOR_EACH (operation, op, OP_GROUPED_LINEAR, OP_MOE, OP_ROUTE) {
        problem_spec spec = layer(op, op == OP_GROUPED_LINEAR ? 16 * m : m, experts, 16);
        spec.n = spec.k = 16;
        spec.alpha = 1;
        spec.routing = op != OP_ROUTE && experts % 2 ? ROUTING_WILD : ROUTING_EVEN;
        test_problem(spec);
      }
}

// Wide enough for every block to have several tiles, and long enough for its ring to go round.
TEST(experts, layers_of_model_shape, ON_BOTH | NATIVE) {
  const bool slow = test_quick || test_context.max_tier == FFN_TIER_SCALAR;
  FOR_EACH (int64_t, m, 1, 12, 100, slow ? 200 : 900)
    FOR_EACH (weight_layout, layout, LAYOUT_STACKED, LAYOUT_TRANSPOSED_INTERLEAVED) {
      problem_spec spec = layer(OP_MOE, m, slow ? 4 : 16, slow ? 2 : 4);
      spec.n = slow ? 200 : 712;
      spec.k = slow ? 328 : 1096;
      spec.layout = layout;
      test_problem(spec);
    }
}

static size_t workspace_for(int64_t tokens) {
  ffn_weight up = ffn_dense_weight(NULL, FFN_BFLOAT16, 2048, 7168),
             down = ffn_dense_weight(NULL, FFN_BFLOAT16, 7168, 2048);
  up.experts = down.experts = 256;
  up.expert_stride = down.expert_stride = 7168 * 2048;
  const ffn_matrix rows = ffn_dense_matrix(NULL, FFN_BFLOAT16, tokens, 7168);
  const ffn_moe_args args = {.size = sizeof args,
                             .x = rows,
                             .gate = &up,
                             .up = &up,
                             .down = &down,
                             .ids = ffn_dense_matrix(NULL, FFN_INT32, tokens, 8),
                             .weights = ffn_dense_matrix(NULL, FFN_FLOAT32, tokens, 8),
                             .out = rows};
  size_t bytes = 0;
  EXPECT_OK(ffn_moe_workspace(&test_context, &args, &bytes));
  return bytes;
}

TEST(experts, workspace_is_the_rows_and_stays_under_a_gibibyte, ON_BOTH) {
  for (int64_t tokens = 1; tokens < 100000000; tokens += 1 + tokens / 3) {
    const size_t bytes = workspace_for(tokens), rows_and_indices = (size_t)tokens * 8 * (2 * (2048 + 7168) + 4) + 2048;
    EXPECT(bytes < 1 << 30 && bytes <= workspace_for(tokens + 1) && workspace_for(10 * tokens) <= 10 * bytes);
    if (test_context.device == FFN_DEVICE_GPU) EXPECT(bytes <= rows_and_indices);
  }
}

// Tokens × top_k × width is past 2³¹. Most slots name no expert, which keeps it quick.
TEST(experts, a_batch_in_pieces, ON_BOTH) {
  problem_spec spec = layer(OP_MOE, test_quick ? 50 : 300, 3, 4000);
  spec.n = spec.k = 8;
  spec.down_rows = 2048;
  problem p = problem_new(test_context.device, spec);
  for (int64_t slot = 0; slot < spec.m * spec.top_k; slot++)
    if (slot % 1499) *(int64_t *)problem_element(&p, IDS, 0, slot) = -1;
  buffer_upload(&p.buffers[IDS]);
  if (EXPECT_OK(problem_run(&p, &test_context))) {
    const char *fault = problem_check(&p, 1e11);
    EXPECT_THAT(!fault, "%s", fault ? fault : "");
  }
  problem_free(&p);
}

TEST(experts, a_token_of_nan_disturbs_no_other, ON_BOTH) {
  FOR_EACH (int64_t, m, 5, 200) {
    problem p = problem_new(test_context.device, layer(OP_MOE, m, 4, 2));
    const size_t row_bytes = p.buffers[X].bytes / (size_t)m;
    EXPECT_OK(problem_run(&p, &test_context));
    buffer_download(&p.buffers[OUT]);
    buffer before = buffer_new(FFN_DEVICE_CPU, p.buffers[OUT].bytes);
    memcpy(before.host, p.buffers[OUT].host, before.bytes);
    memset(p.buffers[X].host, POISON, row_bytes);
    buffer_upload(&p.buffers[X]);
    EXPECT_OK(problem_run(&p, &test_context));
    buffer_download(&p.buffers[OUT]);
    EXPECT(isnan(read_element(FFN_BFLOAT16, p.buffers[OUT].host, 0)));
    EXPECT(memcmp(before.host + row_bytes, p.buffers[OUT].host + row_bytes, before.bytes - row_bytes) == 0);
    buffer_free(&before);
    problem_free(&p);
  }
}

// Whatever the result, it may not reach outside the operands.
TEST(experts, groups_that_overlap_are_safe, ON_GPU) {
  FOR_EACH (int64_t, m, 9, 500) {
    problem_spec spec = layer(OP_GROUPED_LINEAR, m, 140, 0);
    spec.routing = ROUTING_WILD;
    problem p = problem_new(test_context.device, spec);
    for (int64_t expert = 0; expert < spec.experts; expert++) {
      *(int64_t *)problem_element(&p, IDS, 0, expert) = expert % 2 ? INT64_MIN : expert % 4 ? INT64_MAX : -5;
      *(int64_t *)problem_element(&p, COUNTS, 0, expert) = INT64_MAX;
    }
    buffer_upload(&p.buffers[IDS]);
    buffer_upload(&p.buffers[COUNTS]);
    EXPECT_OK(problem_run(&p, &test_context));
    EXPECT(buffer_guards_intact(&p.buffers[OUT]));
    problem_free(&p);
  }
}

// A CPU takes a vector of tokens at a time for few experts, and for many first lists those that stand a chance. Whole
// logits tie so often that the list is long.
TEST(experts, routes_among_few_or_many, ON_CPU) {
  int turn = 0;
  FOR_EACH (int64_t, experts, 1, 2, 17, 32, 33, 64, 65, 320)
    FOR_EACH (int64_t, top_k, 1, 3, 11, 32, 56)
      FOR_EACH (bool, ties, false, true) {
        if (top_k > experts) continue;
        turn++;
        problem_spec spec = layer(OP_ROUTE, turn % 4 ? 19 : 1, experts, top_k);
        spec.dtype = (ffn_dtype)(FFN_FLOAT32 + turn % 3);
        spec.addend_dtype = turn % 5 < 2 ? FFN_FLOAT32 : 0;
        spec.integers = ties;
        spec.alpha = 2.5F;
        spec.scoring = turn / 2 % 2;
        spec.renormalize = turn % 7 < 3;
        spec.padding = turn % 3;
        test_problem(spec);
      }
}

// Equal scores, NaN among them, must give the lowest ids. The last token is ordinary.
TEST(experts, degenerate_logits, ON_BOTH) {
  static const float fillings[] = {NAN, INFINITY, -INFINITY, -200, 0};
  FOR_EACH (int64_t, experts, 6, 60)
    for (int options = 0; options < 8; options++) {
      problem_spec spec = layer(OP_ROUTE, COUNT(fillings) + 1, experts, 4);
      spec.integers = false;
      spec.alpha = 1;
      spec.scoring = options & 1;
      spec.renormalize = options & 2;
      if (options & 4) spec.groups = 3, spec.top_groups = 2;
      problem p = problem_new(test_context.device, spec);
      EXPECT_OK(problem_run(&p, &test_context));
      expect_right(&p);
      const int64_t ordinary = routing_index(&p, IDS, spec.m - 1, 0);
      for (int64_t i = 0; i < COUNT(fillings) * experts; i++)
        write_element(FFN_BFLOAT16, p.buffers[X].host, i, fillings[i / experts]);
      buffer_upload(&p.buffers[X]);
      EXPECT_OK(problem_run(&p, &test_context));
      buffer_download(&p.buffers[IDS]);
      buffer_download(&p.buffers[OUT]);
      for (int64_t i = 0; i < COUNT(fillings) * 4; i++) EXPECT(routing_index(&p, IDS, i / 4, i % 4) == i % 4);
      EXPECT(routing_index(&p, IDS, spec.m - 1, 0) == ordinary);
      EXPECT(isnan(*(float *)problem_element(&p, OUT, 0, 0)));
      const double all_minus_200 = *(float *)problem_element(&p, OUT, 3, 0);
      EXPECT(fabs(all_minus_200 - (spec.scoring ? 0 : spec.renormalize ? 0.25 : 1.0 / (double)experts)) < 1e-6);
      problem_free(&p);
    }
}
