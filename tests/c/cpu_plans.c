// The ways in which a CPU cuts up a product, besides passes: along k, and into a grid.
#include "tests/c/test.h"

// Exact sums show a part that is lost, repeated or misplaced. Most last parts are short.
TEST(products, few_results_with_a_long_k, ON_CPU) {
  static const int64_t shapes[][3] = {{1, 5, 12011},  {3, 1, 20000},  {7, 40, 2049},  {40, 7, 4100},
                                      {2, 300, 1300}, {33, 35, 1100}, {300, 7, 14000}};
  int turn = 0;
  test_budget = 2e6;
  for (int i = 0; i < COUNT(shapes); i++)
    FOR_EACH (operation, op, OP_LINEAR, OP_GATED_LINEAR, OP_GEMM)
      FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED)
        FOR_EACH_DTYPE (dtype) {
          if (is_left_out(++turn, 7)) continue;
          problem_spec spec = test_spec(op, shapes[i][0], shapes[i][1], shapes[i][2]);
          spec.dtype = dtype;
          spec.layout = layout;
          spec.addend_dtype = turn % 5 ? dtype : 0;
          spec.beta = spec.addend_dtype ? -2 : 0;
          spec.has_residual = op == OP_LINEAR && turn % 2;
          spec.transpose_a = op == OP_GEMM && turn % 2;
          spec.in_place = turn % 4 == 1;
          spec.padding = turn % 3;
          spec.activation.function = FFN_RELU;
          spec.integers = op != OP_GATED_LINEAR;
          test_problem(spec);
        }
}

// The last worker so helps all the others, whose strips it meets after its own.
static void run_backwards(void *user_data, int64_t count, ffn_task task, void *task_data) {
  (void)user_data;
  for (int64_t i = count; i > 0; i--) task(i - 1, i, task_data);
}

// With just the workspace that it asks for.
static uint64_t result_on(int threads, const problem *p, const problem_arguments *arguments) {
  ffn_context context = test_context;
  context.threads = threads;
  context.parallel_for = threads == 3 ? NULL : run_backwards;
  EXPECT_OK(problem_invoke(arguments, &context, &context.workspace_bytes));
  buffer workspace = buffer_new(FFN_DEVICE_CPU, context.workspace_bytes);
  context.workspace = workspace.data;
  problem_reset_output(p);
  EXPECT_OK(problem_invoke(arguments, &context, NULL));
  EXPECT(buffer_guards_intact(&workspace));
  buffer_free(&workspace);
  return buffers_digest(&p->buffers[OUT], 1);
}

static void expect_same_bits_at_any_count(problem_spec spec) {
  problem p = problem_new(FFN_DEVICE_CPU, spec);
  problem_arguments arguments;
  problem_fill_arguments(&p, &arguments);
  const uint64_t alone = result_on(1, &p, &arguments);
  FOR_EACH (int, threads, 2, 3, 12, 16, 64)
    EXPECT_THAT(result_on(threads, &p, &arguments) == alone, "%d x %d x %d on %d threads differs", (int)spec.m,
                (int)spec.n, (int)spec.k, threads);
  expect_right(&p);
  problem_free(&p);
}

static void expect_same_bits_in_each_form(int64_t m, int64_t n, int64_t k) {
  const bool is_slow = test_context.max_tier == FFN_TIER_SCALAR;
  int turn = (int)m;
  test_budget = 2e6;
  FOR_EACH (operation, op, OP_LINEAR, OP_GATED_LINEAR)
    FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED, LAYOUT_TRANSPOSED_INTERLEAVED)
      FOR_EACH_DTYPE (dtype) {
        if (op == OP_LINEAR && layout == LAYOUT_TRANSPOSED_INTERLEAVED) continue;
        if (is_left_out(++turn, 8) || (is_slow && turn % 4) || !test_next_case()) continue;
        problem_spec spec = {.op = op, .dtype = dtype, .m = m, .n = n, .k = k, .layout = layout};
        if (op == OP_LINEAR) spec.out_dtype = FFN_FLOAT32;  // which shows every difference in the order of a sum
        expect_same_bits_at_any_count(spec);
      }
}

TEST(threads, same_bits_with_a_split_k, ON_CPU) {
  expect_same_bits_in_each_form(2, 37, 3403);
  expect_same_bits_in_each_form(35, 21, 2500);
}

// The cells follow the number of threads, and divide neither the tokens nor the outputs evenly.
TEST(threads, same_bits_in_a_grid, ON_CPU) {
  expect_same_bits_in_each_form(1093, 203, 7);
  expect_same_bits_in_each_form(301, 107, 90);
  expect_same_bits_in_each_form(53, 421, 19);
  expect_same_bits_in_each_form(149, 129, 301);
  expect_same_bits_in_each_form(70, 66, 601);
  expect_same_bits_in_each_form(231, 211, 530);
}

// With AVX-512, which does not swap these operands.
TEST(products, a_last_part_that_needs_more_room_than_the_others, ON_CPU | NATIVE) {
  expect_same_bits_at_any_count((problem_spec){.op = OP_LINEAR, .dtype = FFN_FLOAT16, .m = 500, .n = 129, .k = 32800});
}

TEST(products, an_up_whose_type_needs_more_room_than_the_gates, ON_CPU | NATIVE) {
  const problem_spec spec = {
      .op = OP_GATED_LINEAR, .dtype = FFN_FLOAT32, .m = 500, .n = 65, .k = 40960, .integers = true};
  problem p = problem_new(FFN_DEVICE_CPU, spec);
  problem_arguments arguments;
  problem_fill_arguments(&p, &arguments);
  // Each half of a small whole number is one too.
  arguments.weights[UP] = ffn_dense_weight(arguments.weights[UP].data, FFN_BFLOAT16, spec.n, spec.k);
  const uint64_t alone = result_on(1, &p, &arguments);
  FOR_EACH (int, threads, 3, 16) EXPECT(result_on(threads, &p, &arguments) == alone);
  problem_free(&p);
}

// A worker gathers each strip's x through its own memory, where a zero must not pass for the number of a strip.
TEST(threads, same_bits_when_each_packs_several_large_strips, ON_CPU) {
  test_budget = 2e6;
  for (uint64_t seed = 0; seed < (test_quick ? 1U : 6U); seed++) {
    problem_spec spec = test_spec(OP_MOE, 1024, 96, 256);
    spec.dtype = spec.addend_dtype = FFN_FLOAT32;
    spec.experts = spec.top_k = 1;
    spec.activation.function = FFN_RELU;
    spec.integers = true;
    spec.seed = seed;
    expect_same_bits_at_any_count(spec);
  }
}
