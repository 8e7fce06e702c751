// FFN_BATCH_INVARIANT: a token's bits do not depend on the batch, on either side of any change of kernel or tile.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "harness/routing.h"
#include "tests/c/quantized_specs.h"

// The groups move with the window, and are clamped to it.
static void shift_groups(const problem *p, int64_t by) {
  for (int64_t i = 0; p->spec.op == OP_GROUPED_LINEAR && i <= p->spec.experts; i++)
    *(int64_t *)problem_element(p, IDS, 0, i) += by;
  buffer_upload(&p->buffers[IDS]);
}

static void expect_invariant(problem_spec spec) {
  if (!test_next_case()) return;
  ffn_context context = test_context;
  context.flags = FFN_BATCH_INVARIANT;
  problem whole = problem_new(context.device, spec);
  const buffer *out = &whole.buffers[OUT];
  if (EXPECT_OK(problem_run(&whole, &context))) expect_right(&whole);
  char *expected = memcpy(allocate_or_die(out->bytes), out->host, out->bytes);
  const size_t row_bytes = (size_t)(whole.tensors[OUT].columns * element_bytes(whole.spec.out_dtype));

  FOR_EACH (int64_t, count, 1, 2, 4, 5, 8, 13, 16, 17, 24, 25, 33, 64, 65, 129, 200, 257, 300) {
    if (count > spec.m) break;
    const int64_t first = count * 7 % (spec.m - count + 1);
    const problem part = problem_window(whole, first, count);
    problem_reset_output(&whole);
    shift_groups(&whole, -first);
    EXPECT_OK(problem_run(&part, &context));
    buffer_download(out);
    shift_groups(&whole, first);
    for (int64_t token = first; token < first + count; token++) {
      const char *row = problem_element(&whole, OUT, token, 0);
      if (!EXPECT_THAT(memcmp(row, expected + (row - out->host), row_bytes) == 0,
                       "%s: token %" PRId64 " differs in a batch of %" PRId64, operation_names[spec.op], token, count))
        break;
    }
  }
  free(expected);
  problem_free(&whole);
}

static problem_spec batch(operation op, ffn_dtype dtype) {
  return (problem_spec){.op = op,
                        .dtype = dtype,
                        .m = test_quick ? 72 : 400,
                        .n = 72,
                        .k = test_quick ? 264 : 1032,
                        .down_rows = 136,
                        .alpha = 1,
                        .experts = 5,
                        .top_k = 2,
                        // float32 shows every difference in the order of a sum.
                        .out_dtype = op == OP_LINEAR ? FFN_FLOAT32 : 0};
}

TEST(invariance, every_operation_type_and_layout, ON_BOTH) {
  FOR_EACH (operation, op, OP_LINEAR, OP_GEMM, OP_GATED_LINEAR, OP_MLP, OP_GROUPED_LINEAR, OP_MOE)
    FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED)
      FOR_EACH_DTYPE (dtype) {
        problem_spec spec = batch(op, dtype);
        spec.layout = layout;
        if (dtype == FFN_BFLOAT16 || !test_quick) expect_invariant(spec);
      }
}

TEST(invariance, layers_with_norms_and_residuals, ON_BOTH) {
  FOR_EACH (operation, op, OP_LINEAR, OP_MLP, OP_MOE_BLOCK)
    FOR_EACH (ffn_dtype, dtype, FFN_BFLOAT16, FFN_FLOAT32) {
      problem_spec spec = batch(op, dtype);
      spec.m = 72;
      spec.weight_dtype = FFN_BFLOAT16;
      spec.out_dtype = FFN_FLOAT32;
      spec.norm = op == OP_MLP ? NORM_LAYER : NORM_RMS;
      spec.has_residual = spec.has_shared_gate = true;
      spec.shared_n = op == OP_MOE_BLOCK ? 40 : 0;
      expect_invariant(spec);
    }
}

TEST(invariance, quantised_weights, ON_BOTH) {
  test_budget = 1e5;
  int turn = 0;
  FOR_EACH (ffn_dtype, format, FFN_INT4, FFN_AWQ, FFN_FP8, FFN_Q4_K, FFN_Q8_0)
    FOR_EACH_X_ROUNDING (rounding)
      FOR_EACH (operation, op, OP_LINEAR, OP_GROUPED_LINEAR, OP_MOE) {
        if (is_left_out(++turn, test_quick ? 11 : 2)) continue;
        const bool is_dense = op == OP_LINEAR;
        problem_spec spec = quantized_spec(op, format, is_dense && !test_quick ? 270 : 40, 21, is_dense ? 1152 : 128);
        spec.dtype = is_dense && turn % 4 == 0 ? FFN_BFLOAT16 : FFN_FLOAT32;
        spec.out_dtype = FFN_FLOAT32;
        spec.x_rounding = rounding;
        expect_invariant(spec);
      }
}

TEST(invariance, weights_that_are_decoded_for_the_tensor_cores, ON_GPU) {
  test_budget = 1e5;
  int turn = 0;
  FOR_EACH (ffn_dtype, format, FFN_INT4, FFN_FP8, FFN_NVFP4, FFN_Q6_K, FFN_Q5_0)
    FOR_EACH (operation, op, OP_LINEAR, OP_GROUPED_LINEAR) {
      problem_spec spec = quantized_spec(op, format, test_quick ? 72 : 270, 300, 2048);
      spec.dtype = ++turn % 3 ? FFN_BFLOAT16 : FFN_FLOAT16;
      spec.out_dtype = op == OP_LINEAR ? FFN_FLOAT32 : 0;
      expect_invariant(spec);
    }
}

// A window of a transposed x is aligned in some batches and not in others.
TEST(invariance, however_x_lies, ON_BOTH) {
  problem_spec spec = batch(OP_GEMM, FFN_BFLOAT16);
  spec.out_dtype = FFN_FLOAT32;
  spec.transpose_a = true;
  expect_invariant(spec);
  if (test_context.max_tier >= FFN_TIER_SM80) EXPECT(test_reached("sm80_tidy"));
}

// AMX multiplies the first 32 tokens by these in place, and the rest by a copy.
TEST(invariance, weights_in_whole_tiles, ON_CPU) {
  problem_spec spec = batch(OP_LINEAR, FFN_BFLOAT16);
  spec.n = 48;
  spec.k = test_quick ? 64 : 1056;
  expect_invariant(spec);
}

// Wide enough for the GPU to choose among all its tiles.
TEST(invariance, wide_layers, ON_GPU) {
  FOR_EACH (operation, op, OP_LINEAR, OP_GEMM, OP_MLP) {
    problem_spec spec = batch(op, FFN_FLOAT16);
    spec.n = test_quick ? 1024 : 8192;
    spec.m = test_quick ? 300 : 777;
    expect_invariant(spec);
  }
}
