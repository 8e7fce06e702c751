// The GPU kernels that decode quantised weights for the tensor cores: every decoder in every main loop, and the edges
// of their tiles and stages.
#include "tests/c/quantized_specs.h"

static void test_on_tensor_cores(problem_spec spec) {
  test_problem(spec);
  if (test_context.max_tier >= FFN_TIER_SM80) EXPECT(test_avoided("portable_tile"));
}

// Whole numbers make every sum exact, so one wrong bit of one code fails.
static problem_spec exact_spec(operation op, weight_spec weight, int64_t m, int64_t n, int64_t k) {
  problem_spec spec = quantized_spec(op, weight.format, m, n, k);
  spec.quantized[0] = spec.quantized[1] = weight;
  spec.dtype = FFN_BFLOAT16;
  spec.out_dtype = op == OP_LINEAR ? FFN_FLOAT32 : 0;
  spec.activation.function = FFN_RELU;
  spec.integers = true;
  return spec;
}

// On an H100, 129 to 256 tokens against so many rows are one wave of wgmma's long tiles.
enum { LONG_TILE_ROWS = 8600 };

// One and two octets of tokens, and all three of wgmma's tiles.
static void test_in_every_loop(weight_spec weight) {
  test_budget = test_quick ? 1e5 : 1e6;
  FOR_EACH (ffn_dtype, dtype, FFN_BFLOAT16, FFN_FLOAT16)
    FOR_EACH (int64_t, m, 3, 13, 30, 128) {
      if (test_quick && (dtype == FFN_FLOAT16) != (m % 10 == 3)) continue;
      problem_spec spec = exact_spec(m == 128 ? OP_GROUPED_LINEAR : OP_LINEAR, weight, m, 40, 2048);
      spec.experts = 1;  // which keeps its tokens in one tile
      spec.dtype = dtype;
      test_on_tensor_cores(spec);
    }
  if (test_context.max_tier < FFN_TIER_SM90) return;
  FOR_EACH (ffn_dtype, dtype, FFN_BFLOAT16, FFN_FLOAT16) {
    problem_spec spec = exact_spec(OP_LINEAR, weight, 250, LONG_TILE_ROWS, 512);
    spec.dtype = dtype;
    test_on_tensor_cores(spec);
  }
}

TEST(formats, every_decoder_of_blocks_is_exact, ON_GPU) {
  FOR_EACH_FORMAT (format)
    if (!has_scales_apart(format)) test_in_every_loop((weight_spec){.format = format});
}

TEST(formats, every_decoder_of_integers_is_exact, ON_GPU) {
  int turn = 0;
  FOR_EACH (ffn_dtype, format, FFN_INT4, FFN_INT8, FFN_INT8_PACKED)
    FOR_EACH (int64_t, columns, 32, 64, 96, 128, WHOLE)
      FOR_EACH (ffn_dtype, zeros, 0, FFN_INT32, FFN_INT8)
        FOR_EACH (ffn_dtype, scales, FFN_BFLOAT16, FFN_FLOAT16, FFN_FLOAT32) {
          if ((format == FFN_INT4 && zeros == FFN_INT8) || is_left_out(++turn, 7)) continue;
          test_in_every_loop((weight_spec){format, scales, zeros, .block_rows = 1, .block_columns = columns});
        }
}

TEST(formats, every_decoder_of_floats_is_exact, ON_GPU) {
  FOR_EACH (ffn_dtype, scales, FFN_BFLOAT16, FFN_FLOAT16, FFN_FLOAT32, FFN_E8M0) {
    FOR_EACH (int64_t, columns, 32, 64)
      test_in_every_loop((weight_spec){FFN_FP8, scales, .block_rows = 1, .block_columns = columns});
    test_in_every_loop((weight_spec){FFN_FP8, scales, .block_rows = 24, .block_columns = 128});
    test_in_every_loop((weight_spec){FFN_FP8, scales, .block_rows = WHOLE, .block_columns = WHOLE});
  }
  FOR_EACH (int64_t, columns, 32, 64) test_in_every_loop((weight_spec){FFN_NF4, .block_columns = columns});
  test_in_every_loop((weight_spec){.format = FFN_MXFP4});
  test_in_every_loop((weight_spec){FFN_NVFP4, .has_tensor_scale = true});
}

// Rows of scales and of blocks start anywhere in a chunk, and k ends anywhere in a stage.
TEST(formats, staged_rows_of_any_length_and_place, ON_GPU) {
  uint64_t state = 1;
  test_budget = test_quick ? 1e5 : 1e6;
  FOR_EACH (ffn_dtype, format, FFN_INT4, FFN_INT8, FFN_FP8, FFN_MXFP4, FFN_NVFP4, FFN_Q4_0, FFN_Q8_0, FFN_Q6_K)
    for (int i = 0; i < (test_quick ? 3 : 30); i++) {
      const weight_spec weight = {.format = format,
                                  .zeros_dtype = (ffn_dtype)PICK(&state, 0, FFN_INT32),
                                  .has_tensor_scale = true,
                                  .first_row = PICK(&state, 0, 0, 3, 125),
                                  .row_step = PICK(&state, 0, 0, 3)};
      const operation op = (operation)PICK(&state, OP_LINEAR, OP_GATED_LINEAR, OP_GROUPED_LINEAR);
      const int64_t m = PICK(&state, 1, 8, 9, 16, 17, 65, 200), n = PICK(&state, 1, 7, 33, 130, 257, 520);
      problem_spec spec = exact_spec(op, weight, m, n, PICK(&state, 32, 64, 96, 576, 768, 2880, 4128));
      spec.layout = (weight_layout)PICK(&state, LAYOUT_SEPARATE, LAYOUT_STACKED, LAYOUT_INTERLEAVED);
      spec.addend_dtype = (ffn_dtype)PICK(&state, 0, FFN_BFLOAT16);
      test_on_tensor_cores(spec);
    }
}

// Every size of team, several tiles for each block, several laps of the rings, and splits of k.
TEST(formats, decoded_weights_over_many_tiles, ON_GPU | NATIVE) {
  test_budget = 2e6;
  const int64_t shapes[][2] = {{9000, 1024}, {40000, 256}, {512, 16384}};
  FOR_EACH (ffn_dtype, format, FFN_INT4, FFN_INT8, FFN_Q4_K)
    FOR_EACH (int64_t, m, 2, 16, 60, 300)
      for (int i = 0; i < 3; i++) {
        const operation op = m == 16 || m == 60 ? OP_GATED_LINEAR : OP_LINEAR;
        test_on_tensor_cores(exact_spec(op, (weight_spec){.format = format}, m, shapes[i][0], shapes[i][1]));
      }
}

// A block of the wgmma kernel lists 63 tiles, so on an H100 these take two waves of blocks.
TEST(formats, more_decoded_tiles_than_the_blocks_can_list, ON_GPU | NATIVE) {
  test_budget = 2e6;
  test_on_tensor_cores(exact_spec(OP_LINEAR, (weight_spec){.format = FFN_INT4}, 17, 2200000, 128));
}

// Each way out of a long tile: in registers, through staging and through a split of k, with and without a second half.
TEST(formats, long_tiles_with_every_epilogue, ON_GPU | NATIVE) {
  uint64_t state = 1;
  test_budget = 5e5;
  for (int i = 0; i < (test_quick ? 8 : 40); i++) {
    const bool splits = i % 4 == 3, gated = i % 3 == 0;
    const int64_t rows = (splits ? LONG_TILE_ROWS / 2 : LONG_TILE_ROWS) / (gated ? 2 : 1) + PICK(&state, 0, 4, 60, 61);
    const weight_spec weight = {.format = (ffn_dtype)PICK(&state, FFN_INT4, FFN_NVFP4, FFN_Q6_K),
                                .has_tensor_scale = true};
    const int64_t m = splits ? 256 : PICK(&state, 129, 256, 880), k = splits ? 8192 : PICK(&state, 256, 1280);
    problem_spec spec = exact_spec(gated ? OP_GATED_LINEAR : OP_LINEAR, weight, m, rows, k);
    spec.dtype = (ffn_dtype)PICK(&state, FFN_BFLOAT16, FFN_FLOAT16);
    spec.out_dtype = 0;
    spec.integers = false;
    spec.layout = (weight_layout)PICK(&state, LAYOUT_SEPARATE, LAYOUT_STACKED, LAYOUT_INTERLEAVED);
    spec.addend_dtype = (ffn_dtype)PICK(&state, 0, spec.dtype);
    spec.has_residual = PICK(&state, false, true);
    test_on_tensor_cores(spec);
  }
}

// These have narrow tiles, with phases and splits of k that end unevenly.
TEST(formats, small_layers_with_every_epilogue, ON_GPU | NATIVE) {
  uint64_t state = 1;
  test_budget = 5e5;
  for (int i = 0; i < (test_quick ? 24 : 120); i++) {
    const weight_spec weight = {.format = (ffn_dtype)PICK(&state, FFN_INT4, FFN_NVFP4, FFN_Q8_0, FFN_FP8),
                                .has_tensor_scale = true};
    const operation op = (operation)PICK(&state, OP_LINEAR, OP_GATED_LINEAR);
    const int64_t m = PICK(&state, 17, 33, 64, 100, 128, 200), n = PICK(&state, 8, 72, 1001, 2048, 4104);
    problem_spec spec = exact_spec(op, weight, m, n, PICK(&state, 64, 192, 1280, 4352));
    spec.dtype = (ffn_dtype)PICK(&state, FFN_BFLOAT16, FFN_FLOAT16);
    spec.out_dtype = op == OP_LINEAR ? (ffn_dtype)PICK(&state, 0, FFN_FLOAT32) : 0;
    spec.integers = false;
    spec.addend_dtype = (ffn_dtype)PICK(&state, 0, spec.dtype, FFN_FLOAT32);
    spec.has_residual = PICK(&state, false, true);
    if (weight.format == FFN_FP8 && i % 4) spec.x_rounding = X_MAY_BE_E4M3;
    test_on_tensor_cores(spec);
  }
}

// As in gpt-oss: alternate rows of one weight, biases, a clamped gate, and rows of 90 scales.
TEST(formats, decoded_experts_of_uneven_sizes, ON_GPU | NATIVE) {
  test_budget = 1e6;
  FOR_EACH (int64_t, m, 1, 9, 40, 300) {
    problem_spec spec = quantized_spec(OP_MOE, FFN_MXFP4, m, 320, 2880);
    spec.dtype = spec.addend_dtype = FFN_BFLOAT16;
    spec.layout = LAYOUT_INTERLEAVED;
    spec.activation.function = FFN_SWIGLU_OAI;
    spec.experts = 12;
    spec.top_k = 4;
    spec.down_rows = 520;
    test_on_tensor_cores(spec);
  }
}
