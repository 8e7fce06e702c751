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
    const int64_t m = PICK(&state, 5, 8, 9, 17, 33, 65), n = PICK(&state, 2, 15, 16, 17, 130, 257);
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
    problem_spec spec = draw_spec(&state, m, 1000000 / m + PICK(&state, 0, 1, 64), k);
    spec.has_residual = spec.op != OP_GROUPED_LINEAR && i % 3 == 0;
    if (i % 5 == 0) spec.layout = LAYOUT_SCATTERED;
    test_problem(spec);
  }
  test_problem(test_spec(OP_LINEAR, 20, 13001, 97));  // too few weights to copy, and too long a k to be light
  EXPECT(test_context.max_tier < FFN_TIER_SM80 || (test_reached("sm80_outer") && test_reached("sm80_shallow")));
}

static problem_spec draw_dense_spec(uint64_t *state, int64_t m, int64_t n, int64_t k) {
  problem_spec spec = draw_spec(state, m, n, k);
  spec.weight_dtype = 0;
  if (spec.op != OP_GROUPED_LINEAR) {
    spec.has_residual = PICK(state, false, false, true);
    return spec;
  }
  spec.op = OP_GEMM;
  spec.layout = (weight_layout)PICK(state, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED);
  spec.transpose_a = PICK(state, false, true);
  spec.alpha = 2;
  spec.beta = spec.addend_dtype ? -1 : 0;
  return spec;
}

TEST(products, small_layers_with_a_short_k, ON_GPU) {
  uint64_t state = 5;
  test_budget = 3e5;
  for (int i = 0; i < (test_quick ? 60 : 300); i++) {
    const int64_t m = PICK(&state, 5, 31, 33, 64, 97, 300), n = PICK(&state, 3, 31, 33, 64, 65, 1001);
    problem_spec spec = draw_dense_spec(&state, m, n, PICK(&state, 1, 3, 16, 31, 32, 33, 64, 95));
    if (i % 5 == 0 && spec.op != OP_GEMM) spec.layout = i % 2 ? LAYOUT_SCATTERED : LAYOUT_REVERSED;
    test_problem(spec);
  }
  EXPECT(test_context.max_tier < FFN_TIER_SM80 || test_reached("sm80_light"));
}

// On an H100, the light kernel then has one or two blocks for each multiprocessor, or leaves the product to another.
TEST(products, float32_layers_with_a_k_of_a_few_hundred, ON_GPU) {
  test_budget = 3e5;
  FOR_EACH (int64_t, k, 100, 136, 319)
    FOR_EACH (int64_t, n, 520, 1700) {
      problem_spec spec = test_spec(OP_LINEAR, 570, n, k);
      spec.dtype = spec.addend_dtype = FFN_FLOAT32;
      spec.layout = n == 520 ? LAYOUT_TRANSPOSED : LAYOUT_SEPARATE;
      test_problem(spec);
    }
  EXPECT(test_context.max_tier < FFN_TIER_SM80 || test_reached("sm80_light"));
}

// Either side may be the long one, and its lines may lie either way. A long k is split among blocks.
TEST(products, a_matrix_times_a_few_vectors, ON_GPU) {
  uint64_t state = 6;
  test_budget = 3e5;
  for (int i = 0; i < (test_quick ? 80 : 600); i++) {
    const int64_t few = PICK(&state, 1, 1, 2, 3, 4), many = PICK(&state, 1, 2, 5, 31, 130, 2051);
    const int64_t k = many > 200 ? PICK(&state, 1, 7, 65, 300) : PICK(&state, 17, 70, 1537, 5000, 30001);
    problem_spec spec = i % 2 ? draw_dense_spec(&state, few, many, k) : draw_dense_spec(&state, many, few, k);
    if (i % 5 == 0 && spec.op != OP_GEMM) spec.layout = i % 3 ? LAYOUT_SCATTERED : LAYOUT_REVERSED;
    spec.integers = i % 4 < 3;
    test_problem(spec);
  }
  EXPECT(test_context.max_tier < FFN_TIER_SM80 || test_reached("sm80_thin"));
}

TEST(products, ragged_weights_are_copied_for_many_tokens, ON_HOPPER) {
  uint64_t state = 7;
  test_budget = 3e5;
  for (int i = 0; i < (test_quick ? 16 : 100); i++) {
    const int64_t n = PICK(&state, 131, 257, 1001), k = PICK(&state, 333, 1365);
    problem_spec spec = draw_dense_spec(&state, PICK(&state, 192, 401), n, k);
    if (i % 8 == 0) spec = draw_dense_spec(&state, 700, 21, 2048), spec.layout = LAYOUT_TRANSPOSED;
    spec.dtype = i % 2 ? FFN_FLOAT16 : FFN_BFLOAT16;
    spec.padding = 0;
    test_problem(spec);
  }
  EXPECT(test_reached("sm90_copying"));
}

TEST(products, ragged_weights_that_a_cache_holds_are_copied_for_fewer_tokens, ON_HOPPER) {
  test_budget = 3e5;
  FOR_EACH (int64_t, m, 17, 47) {
    problem_spec wide = test_spec(OP_LINEAR, m, 1157, 1728), slender = test_spec(OP_LINEAR, m - 12, 10, 16392);
    wide.layout = slender.layout = LAYOUT_TRANSPOSED;
    test_problem(wide);
    test_problem(slender);
    test_problem(test_spec(OP_GATED_LINEAR, m, 1100, 1365));
  }
  EXPECT(test_reached("sm90_copying"));
}

// x is misaligned too, so it is the second product that can use a copy.
TEST(products, unaligned_weights_are_copied_for_many_tokens, ON_HOPPER) {
  uint64_t state = 9;
  test_budget = 3e5;
  for (int i = 0; i < (test_quick ? 8 : 40); i++) {
    problem_spec spec = test_spec(OP_MLP, PICK(&state, 192, 401), PICK(&state, 328, 1024), PICK(&state, 136, 512));
    spec.dtype = spec.addend_dtype = i % 2 ? FFN_FLOAT16 : FFN_BFLOAT16;
    spec.layout = (weight_layout)PICK(&state, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED);
    spec.misalignment = PICK(&state, 1, 4);
    test_problem(spec);
  }
  EXPECT(test_reached("sm90_copying"));
}

TEST(products, few_outputs_split_a_long_k, ON_GPU) {
  uint64_t state = 3;
  test_budget = 1e6;
  for (int i = 0; i < (test_quick ? 24 : 100); i++) {
    const int64_t m = PICK(&state, 5, 17, 70), n = PICK(&state, 5, 8, 33, 64);
    test_problem(draw_spec(&state, m, n, PICK(&state, 2048, 7168, 16385, 40008, 40009)));
  }
  expect_tensor_cores("sm80_small");
  expect_tensor_cores("sm80_slender");
}

// The last tile is ragged in both directions, and so is the last split.
TEST(products, aligned_slender_layers_store_their_splits, ON_HOPPER) {
  uint64_t state = 8;
  test_budget = 1e6;
  for (int i = 0; i < (test_quick ? 16 : 120); i++) {
    const int64_t m = PICK(&state, 8, 24, 72, 136), n = PICK(&state, 40, 64, 136, 248);
    problem_spec spec = draw_dense_spec(&state, m, n, PICK(&state, 16384, 24008, 40008));
    spec.dtype = i % 2 ? FFN_FLOAT16 : FFN_BFLOAT16;
    spec.misalignment = spec.padding = 0;
    if (i % 8 == 0) spec.k++;  // which has the weights copied first
    test_problem(spec);
  }
  EXPECT(test_reached("sm90_slender") && (test_quick || test_reached("sm90_copying")));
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
