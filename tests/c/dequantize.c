// ffn_dequantize against the reference's decoders, on bytes that nobody has chosen.
#include "tests/c/quantized_specs.h"

TEST(formats, random_bytes_dequantize_as_the_reference_does, ON_BOTH) {
  uint64_t state = 1;
  for (int round = 0; round < (test_quick ? 2 : 16); round++)
    FOR_EACH_FORMAT (format) {
      const operation op = round % 2 ? OP_GROUPED_LINEAR : OP_LINEAR;
      problem_spec spec = quantized_spec(op, format, 1, random_between(&state, 1, 20), random_between(&state, 1, 600));
      spec.codes = CODES_AND_SCALES_RANDOM;
      spec.out_dtype = (ffn_dtype)PICK(&state, FFN_FLOAT32, FFN_FLOAT32, FFN_FLOAT16, FFN_BFLOAT16);
      if (round > 0) spec.quantized[0] = random_weight_spec(&state, format);
      if (round % 4 == 1) {
        spec.layout = (weight_layout)random_between(&state, 0, LAYOUT_COUNT - 1);
        spec.padding = random_between(&state, 0, 3);
        spec.misalignment = random_between(&state, 0, 3);
      }
      test_dequantize(spec);
    }
}

// Enough blocks for NaN, infinity, zero and subnormal numbers to occur as scales.
TEST(formats, every_kind_of_scale_dequantizes, ON_BOTH) {
  FOR_EACH_FORMAT (format) {
    problem_spec spec = quantized_spec(OP_LINEAR, format, 1, test_quick ? 4 : 64, 1024);
    spec.codes = CODES_AND_SCALES_RANDOM;
    spec.quantized[0].block_columns = format == FFN_NVFP4 ? 16 : 32;
    spec.quantized[0].scale_dtype = format == FFN_FP8 ? FFN_E8M0 : FFN_FLOAT16;
    test_dequantize(spec);
  }
}

// More elements than a GPU's launch has threads.
TEST(formats, a_large_weight_dequantizes, ON_BOTH | NATIVE) {
  test_dequantize(quantized_spec(OP_GROUPED_LINEAR, FFN_Q4_K, 1, 350, 1024));
}

TEST(formats, a_native_weight_dequantizes_to_any_type, ON_BOTH) {
  FOR_EACH_DTYPE (dtype)
    FOR_EACH_DTYPE (out_dtype)
      FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED) {
        problem_spec spec = quantized_spec(OP_GROUPED_LINEAR, 0, 1, 7, 301);
        spec.dtype = dtype;
        spec.out_dtype = out_dtype;
        spec.layout = layout;
        test_dequantize(spec);
      }
}

TEST(formats, empty_weights, ON_BOTH) {
  FOR_EACH (ffn_dtype, format, FFN_INT4, FFN_AWQ, FFN_Q4_K)
    for (int zeros = 1; zeros < 8; zeros++) {
      problem_spec spec = quantized_spec(OP_LINEAR, format, zeros & 1 ? 0 : 5, zeros & 2 ? 0 : 9, zeros & 4 ? 0 : 256);
      spec.addend_dtype = FFN_FLOAT32;
      spec.x_rounding = x_rounding_on(test_context.max_tier);
      test_problem(spec);
      test_dequantize(spec);
    }
}
