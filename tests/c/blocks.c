// What surrounds a layer: norms, residuals and mixed types, layers without a gate, and whole blocks of experts.
#include "harness/quantized.h"
#include "tests/c/quantized_specs.h"

static problem_spec layer(operation op, int64_t m) {
  problem_spec spec = test_spec(op, m, 72, 136);
  spec.norm = NO_NORM;
  spec.has_residual = false;
  spec.shared_n = op == OP_MOE_BLOCK ? 40 : 0;
  return spec;
}

TEST(blocks, every_activation_without_a_gate, ON_BOTH) {
  test_budget = 2e5;
  for (int32_t function = 0; function < FFN_ACTIVATION_COUNT; function++)
    FOR_EACH (operation, op, OP_LINEAR, OP_MLP, OP_MOE)
      FOR_EACH (int64_t, m, 3, 70)
        FOR_EACH (ffn_dtype, bias, 0, FFN_BFLOAT16) {
          if (function == FFN_SWIGLU_OAI) continue;
          problem_spec spec = layer(op, m);
          spec.ungated = true;
          spec.activation.function = function;
          spec.addend_dtype = bias;
          test_problem(spec);
        }
}

// The lengths end on both sides of a vector, a piece that is packed, and a turn of the GPU's threads.
TEST(blocks, norms_of_every_form_and_length, ON_BOTH) {
  test_budget = 1e5;
  int turn = 0;
  for (norm_form norm = NORM_RMS; norm < NORM_COUNT; norm++)
    FOR_EACH_DTYPE (dtype)
      FOR_EACH (int64_t, k, 0, 1, 7, 17, 256, 257, 1023, 1030, 5000)
        FOR_EACH (int64_t, m, 1, 5, 40) {
          if (is_left_out(++turn, test_quick ? 7 : 2)) continue;
          problem_spec spec = {.op = OP_LINEAR, .dtype = dtype, .m = m, .n = 9, .k = k, .norm = norm};
          spec.rounding = turn % 5 == 0;
          spec.misalignment = spec.padding = turn % 11 == 0;
          // This gives a layer norm a mean to take out. With a bias, the products would then have mostly one sign, for
          // which tensor cores keep no bound.
          const bool on_tensor_cores = test_context.max_tier >= FFN_TIER_SM80;
          spec.positive = norm >= NORM_LAYER && turn % 13 < 4 && (norm != NORM_LAYER || !on_tensor_cores);
          spec.out_dtype = FFN_FLOAT32;
          test_problem(spec);
        }
}

TEST(blocks, residuals_apart_and_in_place, ON_BOTH) {
  test_budget = 2e5;
  FOR_EACH (operation, op, OP_LINEAR, OP_GATED_LINEAR, OP_MLP, OP_MOE, OP_MOE_BLOCK)
    FOR_EACH (int64_t, m, 1, 16, 40, test_quick ? 70 : 300)
      FOR_EACH (bool, in_place, false, true) {
        problem_spec spec = layer(op, m);
        spec.has_residual = true;
        spec.in_place = in_place;
        spec.norm = op == OP_MOE ? NO_NORM : NORM_RMS;
        if (!in_place && op != OP_GATED_LINEAR) spec.out_dtype = FFN_FLOAT32;
        test_problem(spec);
      }
}

TEST(blocks, float32_x_with_16_bit_weights, ON_BOTH) {
  test_budget = 1e5;
  FOR_EACH (operation, op, OP_LINEAR, OP_MLP, OP_GROUPED_LINEAR, OP_MOE_BLOCK)
    FOR_EACH (ffn_dtype, dtype, FFN_BFLOAT16, FFN_FLOAT16)
      FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED)
        FOR_EACH (int64_t, m, 1, 6, 40)
          FOR_EACH (x_rounding, rounding, X_KEPT, x_rounding_on(test_context.max_tier)) {
            problem_spec spec = layer(op, m);
            spec.dtype = FFN_FLOAT32;
            spec.weight_dtype = spec.addend_dtype = dtype;
            spec.k = m == 6 ? 530 : 136;
            spec.layout = layout;
            spec.x_rounding = rounding;
            test_problem(spec);
          }
}

TEST(blocks, every_format_in_a_block_without_a_gate, ON_BOTH) {
  test_budget = 1e5;
  int turn = 0;
  for (ffn_dtype format = next_format(0); format; format = next_format(format))
    FOR_EACH (int64_t, m, 1, 5, 70) {
      if (is_left_out(++turn, test_quick ? 5 : 1)) continue;
      problem_spec spec = quantized_spec(turn % 2 ? OP_MLP : OP_MOE_BLOCK, format, m, 64, 640);
      spec.dtype = FFN_BFLOAT16;
      spec.ungated = spec.has_residual = true;
      spec.activation.function = FFN_GELU;
      spec.norm = NORM_LAYER;
      spec.quantized[0].permutation = turn % 4 == 0 ? PERMUTED : UNPERMUTED;
      spec.x_rounding = turn % 7 < 3 ? x_rounding_on(test_context.max_tier) : X_KEPT;
      test_problem(spec);
    }
}

// The check passes over a token whose choices are too close to call, so this shows that it does not pass over them all.
TEST(blocks, the_check_notices_other_choices, ONCE) {
  problem p = problem_new(FFN_DEVICE_CPU, layer(OP_MOE_BLOCK, 1));
  FOR_EACH (int32_t, missing, 0, 1) {
    problem_arguments arguments;
    problem_fill_arguments(&p, &arguments);
    arguments.moe_block.top_k -= missing;
    EXPECT_OK(problem_invoke(&arguments, &test_context, NULL));
    EXPECT((problem_check(&p, test_budget) != NULL) == missing);
  }
  problem_free(&p);
}

static void count_passes(void *passes, int64_t count, ffn_task task, void *task_data) {
  ++*(int *)passes;
  task(0, count, task_data);
}

static int passes_for(problem_spec spec) {
  int passes = 0;
  ffn_context context = {.size = sizeof context, .max_tier = test_context.max_tier, .threads = 4};
  context.parallel_for = count_passes;
  context.user_data = &passes;
  problem p = problem_new(FFN_DEVICE_CPU, spec);
  if (EXPECT_OK(problem_run(&p, &context))) expect_right(&p);
  problem_free(&p);
  return passes;
}

TEST(blocks, a_norm_and_a_residual_add_no_pass_over_the_threads, ON_CPU) {
  test_budget = 1e5;
  FOR_EACH (int64_t, m, 1, 16, 100) {
    problem_spec spec = test_spec(OP_MLP, m, 128, 1024);
    const int plain = passes_for(spec);
    spec.norm = NORM_LAYER;
    spec.has_residual = true;
    EXPECT(plain > 0 && passes_for(spec) == plain);
  }
}

TEST(blocks, with_few_tokens_a_norm_adds_no_launch, ON_GPU) {
  test_budget = 3e5;
  uint64_t state = 1;
  FOR_EACH (ffn_dtype, format, 0, FFN_INT4, FFN_FP8, FFN_Q4_K)
    for (norm_form norm = NORM_RMS; norm < NORM_COUNT; norm++)
      FOR_EACH (int64_t, m, 1, 3, 8, 9, 16) {
        problem_spec spec =
            quantized_spec(m % 2 ? OP_LINEAR : OP_MLP, format, m, 256, PICK(&state, 256, 768, 4096, 11008));
        spec.dtype = (ffn_dtype)PICK(&state, FFN_BFLOAT16, FFN_FLOAT16, format ? FFN_FLOAT16 : FFN_FLOAT32);
        if (spec.dtype == FFN_FLOAT32) spec.n = 1104;  // fewer outputs would go to a kernel that splits k
        spec.rounding = (ffn_rounding)PICK(&state, FFN_ROUND_ONCE, FFN_ROUND_STEPWISE);
        spec.norm = norm;
        spec.has_residual = true;
        problem p = problem_new(FFN_DEVICE_GPU, spec);
        if (test_next_case() && EXPECT_OK(problem_run(&p, &test_context))) expect_right(&p);
        problem_free(&p);
      }
  EXPECT(test_context.max_tier < FFN_TIER_SM80 || test_avoided("portable_normalize"));
}

// Each way in which warps share the tokens, and each way out of a tile.
TEST(blocks, a_norm_whose_factor_follows_the_sums, ON_GPU) {
  test_budget = 3e5;
  FOR_EACH (ffn_dtype, format, 0, FFN_INT4, FFN_FP8, FFN_Q6_K)
    FOR_EACH (int64_t, m, 1, 2, 4, 7, 16)
      FOR_EACH (operation, op, OP_LINEAR, OP_GATED_LINEAR) {
        problem_spec spec = quantized_spec(op, format, m, m == 7 ? 40 : 4500, m == 16 ? 2048 : 2304);
        spec.dtype = spec.addend_dtype = FFN_BFLOAT16;
        spec.rounding = FFN_ROUND_ONCE;
        spec.norm = NORM_RMS;
        problem p = problem_new(FFN_DEVICE_GPU, spec);
        if (test_next_case() && EXPECT_OK(problem_run(&p, &test_context))) expect_right(&p);
        problem_free(&p);
      }
  EXPECT(test_context.max_tier < FFN_TIER_SM80 || test_avoided("portable_normalize"));
}

// The blocks share it, whether they are fewer than the tokens or more.
TEST(blocks, a_norm_of_more_than_a_block_can_hold, ON_GPU) {
  test_budget = 1e6;
  int turn = 0;
  FOR_EACH (ffn_dtype, format, 0, FFN_INT4, FFN_FP8, FFN_Q6_K)
    FOR_EACH (int64_t, m, 5, 8, 11, 16)
      FOR_EACH (norm_form, norm, NORM_RMS, NORM_LAYER) {
        const int64_t k = (m > 8 ? 4352 : 7168) + (format ? 0 : 8), n = ++turn % 3 || test_quick ? 4 * turn : 9000;
        problem_spec spec = quantized_spec(OP_GATED_LINEAR, format, m, n, k);
        spec.dtype = spec.addend_dtype = FFN_BFLOAT16;
        spec.rounding = FFN_ROUND_ONCE;
        spec.norm = norm;
        problem p = problem_new(FFN_DEVICE_GPU, spec);
        if (test_next_case() && EXPECT_OK(problem_run(&p, &test_context))) expect_right(&p);
        problem_free(&p);
      }
  EXPECT(test_context.max_tier < FFN_TIER_SM80 || test_avoided("portable_normalize"));
}

TEST(blocks, a_norm_of_tokens_in_reverse_keeps_to_its_workspace, ON_BOTH) {
  problem_spec spec = test_spec(OP_LINEAR, 2, 64, 512);
  spec.norm = NORM_RMS;
  problem p = problem_new(test_context.device, spec), reversed = p;
  FOR_EACH (role, which, X, OUT) {
    reversed.tensors[which].offset += p.tensors[which].row_stride;
    reversed.tensors[which].row_stride *= -1;
  }
  ffn_context context = test_context;
  buffer workspace = buffer_new(context.device, problem_workspace(&reversed, &context));
  context.workspace = workspace.data;
  context.workspace_bytes = workspace.bytes;
  if (EXPECT_OK(problem_run(&reversed, &context))) expect_right(&p);
  EXPECT(buffer_guards_intact(&workspace));
  buffer_free(&workspace);
  problem_free(&p);
}
