// The matrix operations against float64, over shapes, strides and alignments.
#include "tests/c/test.h"

// Every count up to past the last change of kernel, then both sides of each edge of a tile, block or pass.
// On a CPU, k is long in the first product and short in the second.
TEST(products, token_counts, ON_BOTH) {
  FOR_EACH (weight_layout, layout, LAYOUT_STACKED, LAYOUT_TRANSPOSED) {
    problem_spec spec = {
        .op = OP_MLP, .n = 72, .k = 104, .layout = layout, .activation.function = FFN_RELU, .integers = true};
    FOR_EACH_DTYPE (dtype) {
      spec.dtype = dtype;
      for (spec.m = 1; spec.m <= 34; spec.m++) test_problem(spec);
      FOR_EACH (int64_t, edge, 48, 64, 128, 192, 256, 512, 1024)
        for (spec.m = edge - 1; spec.m <= edge + 1; spec.m++) test_problem(spec);
      if (test_quick) break;
    }
  }
}

// AMX reads whole tiles of dense rows in place, and keeps a copy beyond 32 tokens. The larger shapes span several
// chunks of k, and the last mixes whole tiles with partial ones.
TEST(products, weights_in_whole_tiles, ON_CPU) {
  static const int64_t shapes[][2] = {{48, 32}, {32, 1568}, {40, 1064}};
  for (int i = 0; i < (test_quick ? 1 : 3); i++)
    FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_INTERLEAVED, LAYOUT_TRANSPOSED)
      FOR_EACH (int64_t, m, 5, 16, 17, 32, 33, 49, 65, 256)
        test_problem((problem_spec){.op = OP_GATED_LINEAR,
                                    .dtype = FFN_BFLOAT16,
                                    .m = m,
                                    .n = shapes[i][0],
                                    .k = shapes[i][1],
                                    .layout = layout,
                                    .misalignment = m % 2,
                                    .activation.function = FFN_RELU,
                                    .integers = true});
}

// Both sides of each vector and tile, in every width at once. hadamard.c has the lengths of the transform.
TEST(products, widths, ON_BOTH) {
  test_budget = 2e5;
  int turn = 0;
  for (operation op = 0; op < OP_HADAMARD; op++)
    FOR_EACH (int64_t, edge, 2, 8, 16, 32, 64, 128, test_quick ? 4 : 256)
      for (int64_t width = edge - 1; width <= edge + 1; width++, turn++) {
        problem_spec spec = test_spec(op, turn % 2 ? 3 : 35, width, width);
        spec.dtype = spec.addend_dtype = turn % 5 ? FFN_BFLOAT16 : FFN_FLOAT32;
        spec.padding = -width & 7;  // which keeps the rows aligned for the fastest kernels
        spec.experts = op == OP_ROUTE ? width : 2;
        spec.top_k = width > 1 ? 2 : 1;
        spec.activation.function = FFN_RELU;
        spec.integers = op != OP_ROUTE;
        test_problem(spec);
      }
}

// Sizes that are not multiples of 8 in rows that are aligned all the same, as in a slice of a wider tensor.
TEST(products, ragged_sizes_in_aligned_rows, ON_BOTH) {
  FOR_EACH (int64_t, excess, 1, 3, 7)
    FOR_EACH (int64_t, m, 8, 136)
      for (int layouts = 0; layouts < 4; layouts++)
        test_problem((problem_spec){.op = OP_GEMM,
                                    .dtype = FFN_BFLOAT16,
                                    .m = m + excess,
                                    .n = 128 + excess,
                                    .k = 192 + excess,
                                    .layout = layouts % 2 ? LAYOUT_TRANSPOSED : LAYOUT_SEPARATE,
                                    .transpose_a = layouts / 2,
                                    .padding = 8 - excess,
                                    .alpha = 1,
                                    .integers = true});
}

// Long rows against few outputs, where k is split or a ring goes round many times.
TEST(products, long_rows, ON_BOTH) {
  FOR_EACH (int64_t, m, 1, 9, 16, 40, 130)
    FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED, LAYOUT_TRANSPOSED_INTERLEAVED)
      FOR_EACH (operation, op, OP_LINEAR, OP_GATED_LINEAR)
        test_problem((problem_spec){.op = op,
                                    .dtype = FFN_BFLOAT16,
                                    .m = m,
                                    .n = test_quick ? 40 : 136,
                                    .k = test_quick ? 2056 : 20008,
                                    .layout = layout,
                                    .addend_dtype = m % 2 ? FFN_FLOAT32 : 0,
                                    .activation.function = FFN_RELU,
                                    .integers = true});
}

// Layers of about a multiprocessor's shared memory for each block. On Hopper, pairs of blocks halve a long k, several
// tiles share one x, and a ring is refilled a few times or never. Each case comes with and without constant weights.
TEST(products, small_layers, ON_GPU | NATIVE) {
  static const struct {
    int64_t n, k;
  } shapes[] = {{4864, 896}, {3072, 1024}, {1032, 136}, {5000, 2112}, {5000, 2120}, {10248, 1600}, {9000, 840}};
  for (int i = 0; i < COUNT(shapes); i++)
    FOR_EACH (int64_t, m, 1, 5, 8, 9, 16)
      for (int turn = 0; turn < 4; turn++)
        test_problem((problem_spec){.op = OP_MLP,
                                    .dtype = (i + m) % 2 ? FFN_BFLOAT16 : FFN_FLOAT16,
                                    .m = m,
                                    .n = shapes[i].n,
                                    .k = shapes[i].k,
                                    .ungated = shapes[i].n == 9000,
                                    .addend_dtype = turn >= 2 && m % 2 ? FFN_FLOAT32 : 0,
                                    .has_residual = turn >= 2,
                                    .in_place = turn >= 2 && m == 8,
                                    .alpha = 1,
                                    .beta = 1});
}

// Exact sums show an input that both halves of k took, or neither.
TEST(products, halves_of_k, ON_GPU) {
  FOR_EACH (int64_t, n, 40, 133, 1100, 2112)
    FOR_EACH (int64_t, k, 1024, 1032, 1160, 4872)
      FOR_EACH (int64_t, m, 5, 16)
        if (!test_quick || n * k < 200000)
          test_problem((problem_spec){.op = OP_LINEAR, .dtype = FFN_FLOAT16, .m = m, .n = n, .k = k, .integers = true});
}

// Each count of tokens in a tile, against a k that is odd, ends within a vector, or spans several runs and chunks.
TEST(products, short_or_odd_k, ON_CPU) {
  int turn = 0;
  FOR_EACH (int64_t, k, 1, 2, 17, 33, 96, 97, 545)
    FOR_EACH (int64_t, m, 1, 3, 8, 17, 41)
      FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED, LAYOUT_TRANSPOSED_INTERLEAVED) {
        turn++;
        test_problem((problem_spec){.op = OP_GATED_LINEAR,
                                    .dtype = turn % 4 ? FFN_BFLOAT16 : FFN_FLOAT32,
                                    .m = m,
                                    .n = turn % 2 ? 13 : 49,
                                    .k = k,
                                    .layout = layout,
                                    .activation.function = FFN_RELU,
                                    .integers = true});
      }
}

// With no gate, a kernel may round and write its own sums, and read x where it lies. The outputs end anywhere in a tile
// or span several panels, and k ends within a pair, a run or a sliver.
TEST(products, results_with_no_epilogue, ON_CPU) {
  test_budget = 1e5;
  int turn = 0;
  FOR_EACH (int64_t, k, 1, 2, 31, 66, 96, 129, 257, 600)
    FOR_EACH (int64_t, n, 5, 16, 17, 33, 49, 63, 64, 113, k < 32 ? 2100 : 200)
      FOR_EACH (int64_t, m, 5, 23, 263) {
        if (++turn % 4 && test_quick) continue;
        problem_spec spec = test_spec(turn % 11 ? OP_LINEAR : OP_GROUPED_LINEAR, m, n, k);
        spec.dtype = turn % 7 < 4 ? FFN_BFLOAT16 : turn % 7 < 6 ? FFN_FLOAT32 : FFN_FLOAT16;
        spec.addend_dtype = turn % 5 < 2 ? 0 : turn % 5 < 4 ? spec.dtype : FFN_FLOAT32;
        spec.layout = turn % 13 < 6 ? LAYOUT_SEPARATE : turn % 13 < 12 ? LAYOUT_TRANSPOSED : LAYOUT_REVERSED;
        spec.padding = turn / 3 % 2;
        spec.misalignment = turn / 6 % 2;
        test_problem(spec);
      }
}

// Few tokens against few rows or dense columns, with a k that ends anywhere in a step or in a group of runs.
TEST(products, few_tokens_and_few_outputs, ON_CPU) {
  int turn = 0;
  FOR_EACH (int64_t, k, 130, 385, 449, 511, 543, 2049)
    FOR_EACH (int64_t, n, 1, 4, 7, 16, 17)
      FOR_EACH (int64_t, m, 1, 2, 4, 9)
        FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED, LAYOUT_TRANSPOSED_INTERLEAVED) {
          if (++turn % 4 && test_quick) continue;
          problem_spec spec = test_spec(OP_GATED_LINEAR, m, n, k);
          spec.dtype = spec.addend_dtype = turn % 7 < 4 ? FFN_BFLOAT16 : turn % 7 < 6 ? FFN_FLOAT32 : FFN_FLOAT16;
          spec.layout = layout;
          test_problem(spec);
        }
}

// An activation takes short rows together, in an epilogue or on its own.
TEST(products, activations_of_short_rows, ON_CPU) {
  test_budget = 1e5;
  int turn = 0;
  FOR_EACH (operation, op, OP_GATED_LINEAR, OP_MLP, OP_ACT_AND_MUL)
    FOR_EACH (int64_t, n, 1, 3, 16, 17, 48, 49)
      FOR_EACH (int64_t, m, 2, 17, 401, test_quick ? 40 : 9001) {
        problem_spec spec = test_spec(op, m, n, 5);
        turn++;
        spec.dtype = spec.addend_dtype = (ffn_dtype)(FFN_FLOAT32 + turn % 3);
        spec.activation.function = turn % 5 < 2 ? FFN_GELU : turn % 5 < 4 ? FFN_SILU : FFN_SWIGLU_OAI;
        test_problem(spec);
      }
}

// Few tokens against rows that end anywhere in a vector, in a block of a few rows or of thousands.
TEST(products, short_rows, ON_CPU) {
  test_budget = 2e5;
  int turn = 0;
  FOR_EACH (int64_t, k, 1, 2, 3, 4, 8, 15, 16, 100, 128, 129, 192, 193, 255, 256, 257, 384, 385)
    FOR_EACH (int64_t, m, 1, 2, 3, 4) {
      turn++;
      problem_spec spec = test_spec(turn % 2 ? OP_LINEAR : OP_GATED_LINEAR, m, turn % 7 || k > 100 ? 37 : 8211, k);
      spec.dtype = spec.addend_dtype = (ffn_dtype)(FFN_FLOAT32 + turn % 3);
      spec.layout = turn % 5 ? LAYOUT_SEPARATE : LAYOUT_REVERSED;
      test_problem(spec);
    }
}

// Many outputs, so that each thread or multiprocessor has several tiles, of every width.
TEST(products, many_outputs, ON_BOTH | NATIVE) {
  FOR_EACH (int64_t, m, 3, 16, 70, 260)
    for (int64_t n = 2120; n < (test_quick ? 6000 : 40000); n += 3704)
      FOR_EACH (operation, op, OP_LINEAR, OP_GATED_LINEAR)
        test_problem((problem_spec){.op = op,
                                    .dtype = FFN_FLOAT16,
                                    .m = m,
                                    .n = n,
                                    .k = op == OP_LINEAR ? 72 : 104,
                                    .activation.function = FFN_RELU,
                                    .integers = true});
}

TEST(products, empty_sizes, ON_BOTH) {
  for (operation op = 0; op < OP_COUNT; op++)
    for (int zeros = 1; zeros < 8; zeros++)
      FOR_EACH (ffn_dtype, addend, 0, FFN_FLOAT32)
        test_problem((problem_spec){.op = op,
                                    .dtype = FFN_BFLOAT16,
                                    .m = zeros & 1 ? 0 : 40,
                                    .n = zeros & 2 ? 0 : 24,
                                    .k = zeros & 4 ? 0 : 16,
                                    .down_rows = 8,
                                    .addend_dtype = addend,
                                    .alpha = 2,
                                    .beta = addend ? 3 : 0,
                                    .experts = 3,
                                    .top_k = zeros == 6 && op != OP_MOE_BLOCK ? 0 : 2,
                                    .order = 12});
}

TEST(products, gemm_reads_nothing_that_a_zero_multiplies, ON_BOTH) {
  FOR_EACH (bool, zero_alpha, false, true) {
    problem p = problem_new(test_context.device, (problem_spec){.op = OP_GEMM,
                                                                .dtype = FFN_FLOAT16,
                                                                .m = 33,
                                                                .n = 40,
                                                                .k = 24,
                                                                .addend_dtype = FFN_FLOAT16,
                                                                .alpha = zero_alpha ? 0 : 2,
                                                                .beta = zero_alpha ? 2 : 0});
    problem_arguments arguments;
    problem_fill_arguments(&p, &arguments);
    if (zero_alpha)
      arguments.gemm.a.data = arguments.gemm.b.data = NULL;
    else
      arguments.gemm.c = arguments.gemm.out;  // full of NaN
    if (EXPECT_OK(ffn_gemm(&test_context, &arguments.gemm))) expect_right(&p);
    problem_free(&p);
  }
}

// Each stride of each input in turn is zero. Those of a matrix's columns cannot be set.
TEST(products, expanded_operands, ON_BOTH) {
  test_budget = 2e5;
  for (operation op = 0; op < OP_COUNT; op++)
    FOR_EACH (int64_t, m, 5, 70) {
      if (!test_next_case() || (test_quick && m > 5)) continue;
      problem p = problem_new(test_context.device, test_spec(op, m, 48, 64));
      for (role which = X; which < (op == OP_ROUTE ? IDS : OUT); which++) {
        tensor *t = &p.tensors[which];
        const bool is_weight = op != OP_GEMM && is_weight_role(which);
        FOR_EACH (int, dimension, 0, 1, 2) {
          if ((int64_t[]){t->experts, t->rows, is_weight ? t->columns : 1}[dimension] < 2) continue;
          int64_t *stride = (int64_t *[]){&t->expert_stride, &t->row_stride, &t->column_stride}[dimension];
          const int64_t dense = *stride;
          *stride = 0;
          problem_reset_output(&p);
          if (EXPECT_OK(problem_run(&p, &test_context))) expect_right(&p);
          *stride = dense;
        }
      }
      problem_free(&p);
    }
}

// The library sees the tokens last to first, through negative strides, so the memory ends up as it would have.
TEST(products, tokens_in_reverse, ON_BOTH) {
  for (operation op = 0; op < OP_COUNT; op++)
    FOR_EACH (int64_t, m, 5, 70) {
      if (!test_next_case()) continue;
      problem_spec spec = test_spec(op, m, 48, 64);
      spec.routing = op == OP_GROUPED_LINEAR ? ROUTING_ONE : ROUTING_EVEN;
      if (op == OP_HADAMARD) spec.addend_dtype = 0;
      problem p = problem_new(test_context.device, spec), reversed = p;
      for (role which = X; which < ROLE_COUNT; which++) {
        tensor *t = &reversed.tensors[which];
        if (problem_has_row_per_token(&spec, which)) t->offset += (m - 1) * t->row_stride, t->row_stride *= -1;
      }
      if (EXPECT_OK(problem_run(&reversed, &test_context))) expect_right(&p);
      problem_free(&p);
    }
}

// Large enough to be written past the caches.
TEST(products, a_large_output_of_act_and_mul, ON_CPU) {
  test_problem((problem_spec){.op = OP_ACT_AND_MUL, .dtype = FFN_FLOAT32, .m = test_quick ? 9 : 1030, .n = 8208});
}

// Widths on both sides of the 64 and 256 columns that AVX2 takes at a time.
TEST(products, act_and_mul_ends_anywhere_in_a_pass, ON_CPU) {
  for (int32_t function = FFN_SILU; function < FFN_ACTIVATION_COUNT; function++)
    FOR_EACH (ffn_dtype, dtype, FFN_BFLOAT16, FFN_FLOAT16, FFN_FLOAT32)
      FOR_EACH (int64_t, n, 63, 64, 255, 256, 257, 320, 717)
        test_problem(
            (problem_spec){.op = OP_ACT_AND_MUL, .dtype = dtype, .m = 3, .n = n, .activation.function = function});
}

// On a CPU, x and the weight swap places here.
TEST(products, few_outputs_for_many_tokens, ON_BOTH) {
  test_budget = 2e5;
  int turn = 0;
  FOR_EACH (int64_t, n, 1, 7, 20, 70)
    FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED, LAYOUT_REVERSED)
      FOR_EACH (operation, op, OP_LINEAR, OP_GEMM) {
        if (op == OP_GEMM && layout == LAYOUT_REVERSED) continue;
        turn++;
        problem_spec spec = test_spec(op, 200 + turn, n, 150 + turn % 2);
        spec.dtype = spec.addend_dtype = (ffn_dtype)(FFN_FLOAT32 + turn % 3);
        spec.layout = layout;
        spec.transpose_a = op == OP_GEMM && turn % 4 == 0;
        spec.ungated = spec.has_residual = op == OP_LINEAR && n > 10;
        test_problem(spec);
      }
  if (!test_quick) test_problem(test_spec(OP_LINEAR, 601, 300, 610));  // more outputs than a block has tokens
}

// Gate and up swap places with x too. Where rows of a few columns adjoin, the epilogue takes them as one.
TEST(products, a_few_columns_for_many_tokens, ON_CPU) {
  test_budget = 2e5;
  int turn = 0;
  FOR_EACH (int64_t, n, 1, 2, 3, 4, 8, 9, 35)
    FOR_EACH (int64_t, k, 1, 6, 110)
      FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED_INTERLEAVED)
        FOR_EACH (operation, op, OP_GATED_LINEAR, OP_MLP) {
          if (++turn % 3 && test_quick) continue;
          problem_spec spec = test_spec(op, 200 + turn, n, k);
          spec.dtype = (ffn_dtype)(FFN_FLOAT32 + turn / 4 % 3);
          spec.addend_dtype = turn % 5 ? spec.dtype : 0;
          spec.layout = layout;
          spec.padding = turn % 7 == 0;
          spec.alpha = op == OP_MLP ? 0.5F : 1;
          spec.activation.function = turn % 11 ? FFN_SILU : FFN_SWIGLU_OAI;
          test_problem(spec);
        }
}
