// The GPU kernels for any type, layout and alignment: their edges, their splits of k, and the ends of their operands.
#include "tests/c/quantized_specs.h"

// Whole numbers make every sum exact.
static problem_spec draw_spec(uint64_t *state, int64_t m, int64_t n, int64_t k) {
  problem_spec spec = test_spec((operation)PICK(state, OP_LINEAR, OP_GATED_LINEAR, OP_GROUPED_LINEAR), m, n, k);
  spec.dtype = (ffn_dtype)PICK(state, FFN_BFLOAT16, FFN_FLOAT16, FFN_FLOAT32);
  if (spec.dtype == FFN_FLOAT32) spec.weight_dtype = (ffn_dtype)PICK(state, 0, FFN_BFLOAT16, FFN_FLOAT16);
  spec.addend_dtype = (ffn_dtype)PICK(state, 0, FFN_FLOAT32);
  spec.layout = (weight_layout)PICK(state, LAYOUT_SEPARATE, LAYOUT_STACKED, LAYOUT_INTERLEAVED, LAYOUT_TRANSPOSED);
  spec.misalignment = PICK(state, 0, 1, 2, 7);
  spec.padding = PICK(state, 0, 0, 3);
  spec.activation.function = FFN_RELU;
  spec.integers = true;
  return spec;
}

static void expect_tensor_cores(const char *kernel) {
  if (test_context.max_tier < FFN_TIER_SM80) return;
  EXPECT(test_reached(kernel));
  EXPECT(test_avoided("portable_tile") && test_avoided("portable_dot"));
}

TEST(products, small_odd_operands_are_read_directly, ON_GPU) {
  uint64_t state = 1;
  test_budget = 3e5;
  for (int i = 0; i < (test_quick ? 60 : 400); i++) {
    const int64_t m = PICK(&state, 1, 8, 9, 17, 33, 65), n = PICK(&state, 2, 15, 16, 17, 130, 257);
    test_problem(draw_spec(&state, m, n, PICK(&state, 2, 15, 39, 40, 64, 72, 129, 512, 1365)));
  }
  expect_tensor_cores("sm80_direct");
}

TEST(products, large_odd_operands_are_staged, ON_GPU) {
  uint64_t state = 2;
  test_budget = 3e5;
  for (int i = 0; i < (test_quick ? 12 : 100); i++) {
    const int64_t m = PICK(&state, 17, 64, 65, 129, 400), k = PICK(&state, 3, 129, 264, 300, 1365);
    test_problem(draw_spec(&state, m, 400000000 / (m * (k + 128)) + PICK(&state, 0, 1, 8), k));
  }
  expect_tensor_cores("sm80_general");
}

TEST(products, a_short_k_with_many_outputs, ON_GPU) {
  uint64_t state = 4;
  test_budget = 3e5;
  for (int i = 0; i < (test_quick ? 24 : 200); i++) {
    const int64_t m = PICK(&state, 33, 128, 130, 700), k = PICK(&state, 1, 2, 16, 17, 32, 33, 65, 201);
    problem_spec spec = draw_spec(&state, m, 700000 / m + PICK(&state, 0, 1, 64), k);
    spec.has_residual = spec.op != OP_GROUPED_LINEAR && i % 3 == 0;
    if (i % 5 == 0) spec.layout = LAYOUT_SCATTERED;
    test_problem(spec);
  }
  EXPECT(test_context.max_tier < FFN_TIER_SM80 || (test_reached("sm80_outer") && test_reached("sm80_shallow")));
}

TEST(products, few_outputs_split_a_long_k, ON_GPU) {
  uint64_t state = 3;
  test_budget = 1e6;
  for (int i = 0; i < (test_quick ? 24 : 100); i++) {
    const int64_t m = PICK(&state, 1, 5, 17, 70), n = PICK(&state, 2, 8, 33, 64);
    test_problem(draw_spec(&state, m, n, PICK(&state, 2048, 7168, 16385, 40008, 40009)));
  }
  expect_tensor_cores("sm80_small");
  expect_tensor_cores("sm80_slender");
}

// One sum for all of k would lose every later term beside the first.
TEST(numerics, a_long_float32_sum_is_made_of_runs, ON_GPU) {
  enum { K = 16384, LONGEST_RUN = 512 };
  const double first = 0x1p25, later = 0x1p-4;
  problem p =
      problem_new(FFN_DEVICE_GPU, (problem_spec){.op = OP_LINEAR, .dtype = FFN_FLOAT32, .m = 1, .n = 1, .k = K});
  for (int64_t i = 0; i < K; i++) {
    write_element(FFN_FLOAT32, problem_element(&p, X, 0, i), 0, 1);
    write_element(FFN_FLOAT32, problem_element(&p, GATE, 0, i), 0, i ? later : first);
  }
  buffer_upload(&p.buffers[X]);
  buffer_upload(&p.buffers[GATE]);
  ffn_context context = test_context;
  context.flags = FFN_BATCH_INVARIANT;
  EXPECT_OK(problem_run(&p, &context));
  buffer_download(&p.buffers[OUT]);
  const double lost = first + K * later - *(float *)problem_element(&p, OUT, 0, 0);
  EXPECT_THAT(lost >= 0 && lost <= LONGEST_RUN * later, "%g was lost", lost);
  problem_free(&p);
}
