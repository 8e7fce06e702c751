// Products with quantised weights against float64, over formats, shapes and strides.
#include "tests/c/quantized_specs.h"

TEST(formats, random_problems, ON_BOTH) {
  test_budget = test_quick ? 5e4 : 4e5;
  uint64_t state = (uint64_t)test_context.max_tier;
  for (int round = 0; round < (test_quick ? 4 : test_context.device == FFN_DEVICE_GPU ? 12 : 20); round++)
    FOR_EACH_FORMAT (format) test_problem(random_quantized_spec(&state, format));
}

// Every count up to past the last change of kernel, then both sides of the edges of tiles and passes.
TEST(formats, token_counts_of_every_format, ON_BOTH) {
  test_budget = test_quick ? 3e4 : 2e5;
  int turn = 0;
  FOR_EACH_FORMAT (format)
    FOR_EACH_X_ROUNDING (rounding)
      FOR_EACH (int64_t, m, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 24, 25, 31, 32, 33, 65, 257, 300) {
        if (is_left_out(++turn, 11)) continue;
        problem_spec spec = quantized_spec(turn % 5 ? OP_LINEAR : OP_GATED_LINEAR, format, m, 19, 256);
        spec.dtype = turn % 4 ? FFN_FLOAT32 : FFN_BFLOAT16;
        spec.activation.function = FFN_RELU;
        spec.x_rounding = rounding;
        spec.integers = true;
        test_problem(spec);
      }
}

// Both sides of a unit of 128 columns and a chunk of 1024, and of bands of 4, 8 and 16 rows.
TEST(formats, widths_of_every_format, ON_BOTH) {
  uint64_t state = (uint64_t)test_context.max_tier;
  test_budget = test_quick ? 3e4 : 3e5;
  int turn = 0;
  FOR_EACH_FORMAT (format)
    FOR_EACH_X_ROUNDING (rounding)
      FOR_EACH (int64_t, k, 1, 32, 96, 127, 128, 129, 160, 576, 992, 1024, 1025, 1152, 2048, 2336) {
        if (is_left_out(++turn, 9) || (whole_blocks(format, k) - k >= 32 && k < 1000)) continue;
        const int64_t m = PICK(&state, 1, 2, 3, 35, 35), n = PICK(&state, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 49, 65);
        problem_spec spec = quantized_spec(OP_LINEAR, format, m, n, k);
        spec.quantized[0].block_columns = PICK(&state, 0, 0, 32, 64, WHOLE);
        spec.quantized[0].zeros_dtype = (ffn_dtype)PICK(&state, 0, FFN_INT32);
        spec.x_rounding = rounding;
        spec.integers = PICK(&state, false, true, true);
        test_problem(spec);
      }
}

// The largest codes against the largest x, which would overflow or saturate a sum of 16 bits.
TEST(formats, extreme_codes, ON_BOTH) {
  test_budget = test_quick ? 1e5 : 1e6;
  FOR_EACH_FORMAT (format)
    FOR_EACH (int64_t, m, 2, 34)
      FOR_EACH (int64_t, block, 0, WHOLE) {
        if (block && (test_quick || !has_scales_apart(format))) continue;
        problem_spec spec = quantized_spec(OP_LINEAR, format, m, format == FFN_AWQ ? 40 : 10, block ? 1280 : 256);
        spec.quantized[0].block_columns = block;
        spec.quantized[0].zeros_dtype = block ? FFN_INT32 : 0;
        spec.x_rounding = x_rounding_on(test_context.max_tier);
        spec.codes = CODES_EXTREME;
        spec.integers = true;
        test_problem(spec);
      }
}

// Gate and up in every relation that decides whether they can share one x, with and without experts.
TEST(formats, permutations_of_gate_and_up, ON_BOTH) {
  test_budget = test_quick ? 5e4 : 3e5;
  int turn = 0;
  FOR_EACH (permutation_kind, of_gate, UNPERMUTED, PERMUTED)
    for (permutation_kind of_up = UNPERMUTED; of_up <= (of_gate ? PERMUTED_BY_GATES_VALUES : PERMUTED); of_up++)
      FOR_EACH (operation, op, OP_GATED_LINEAR, OP_MOE)
        FOR_EACH_X_ROUNDING (rounding)
          FOR_EACH (int64_t, m, 2, 21, 140) {
            if (++turn % 5 && test_quick) continue;
            problem_spec spec = quantized_spec(op, FFN_INT4, m, 70, 160);
            spec.quantized[0].permutation = spec.quantized[2].permutation = of_gate;
            spec.quantized[1].permutation = of_up;
            spec.x_rounding = rounding;
            test_problem(spec);
          }
}

// Each of the three in turn is the only quantised weight, or the only native one. The sizes suit the tensor cores,
// which must leave the first kind alone.
TEST(formats, native_and_quantised_weights_in_one_layer, ON_BOTH) {
  test_budget = test_quick ? 5e4 : 1e6;
  for (int quantized = 1; quantized < 7; quantized++)
    FOR_EACH (operation, op, OP_MLP, OP_MOE)
      FOR_EACH (int64_t, m, 3, 70) {
        if (test_quick && (op == OP_MOE) != (m == 3)) continue;
        problem_spec spec = quantized_spec(op, 0, m, 128, 64);
        spec.dtype = FFN_BFLOAT16;
        for (int i = 0; i < 3; i++) spec.quantized[i].format = quantized >> i & 1 ? FFN_INT8 : 0;
        test_problem(spec);
      }
}

// Enough rows for every thread or multiprocessor to have several blocks.
TEST(formats, many_outputs_of_each_family, ON_BOTH | NATIVE) {
  test_budget = 1e6;
  FOR_EACH (ffn_dtype, format, FFN_INT4, FFN_FP8, FFN_Q6_K)
    FOR_EACH_X_ROUNDING (rounding)
      FOR_EACH (int64_t, m, 1, 45) {
        problem_spec spec = quantized_spec(OP_LINEAR, format, m, 2123, 256);
        spec.x_rounding = rounding;
        spec.integers = true;
        test_problem(spec);
      }
}

// On a CPU its codes stay in order where a scale covers whole units, and each thread packs it unless it is very long.
TEST(formats, lone_tokens_under_wide_scales, ON_BOTH) {
  test_budget = 2e5;
  int turn = 0;
  FOR_EACH (ffn_dtype, format, FFN_INT4, FFN_INT8, FFN_INT8_PACKED, FFN_FP8, FFN_NF4)
    FOR_EACH (int64_t, k, 384, 1216, 1408, 24576)
      FOR_EACH (int64_t, block, 64, 128, WHOLE) {
        if (is_left_out(++turn, 5)) continue;
        problem_spec spec = quantized_spec(OP_LINEAR, format, 1, k > 2000 ? 5 : 37, k);
        spec.dtype = turn % 4 ? FFN_BFLOAT16 : FFN_FLOAT32;
        spec.out_dtype = FFN_FLOAT32;
        spec.quantized[0].block_columns = block;
        spec.quantized[0].zeros_dtype = format == FFN_INT4 && turn % 2 ? FFN_INT32 : 0;
        test_problem(spec);
      }
}

// Some chips sum a row as one chunk up to 16384 columns, four rows at a time.
TEST(formats, a_lone_token_against_long_rows, ON_CPU) {
  test_budget = 2e5;
  FOR_EACH (ffn_dtype, format, FFN_Q8_0, FFN_Q4_K, FFN_Q6_K)
    FOR_EACH (int64_t, k, 1280, 16384, 16640) {
      problem_spec spec = quantized_spec(OP_LINEAR, format, 1, 7, k);
      spec.dtype = FFN_FLOAT32;
      spec.x_rounding = x_rounding_on(test_context.max_tier);
      spec.positive = true;
      test_problem(spec);
    }
}
