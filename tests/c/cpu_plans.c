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

static void run_in_turn(void *user_data, int64_t count, ffn_task task, void *task_data) {
  (void)user_data;
  task(0, count, task_data);
}

// Each count gets just the workspace that it asks for.
static void expect_same_bits_at_any_count(problem_spec spec) {
  problem p = problem_new(FFN_DEVICE_CPU, spec);
  uint64_t first = 0;
  FOR_EACH (int, threads, 1, 3, 12, 16, 64) {
    ffn_context context = test_context;
    context.threads = threads;
    context.parallel_for = threads > 3 ? run_in_turn : NULL;
    buffer workspace = buffer_new(FFN_DEVICE_CPU, problem_workspace(&p, &context));
    context.workspace = workspace.data;
    context.workspace_bytes = workspace.bytes;
    problem_reset_output(&p);
    EXPECT_OK(problem_run(&p, &context));
    const uint64_t result = buffers_digest(&p.buffers[OUT], 1);
    if (threads == 1) first = result;
    EXPECT_THAT(result == first, "%d x %d x %d on %d threads differs", (int)spec.m, (int)spec.n, (int)spec.k, threads);
    EXPECT(buffer_guards_intact(&workspace));
    buffer_free(&workspace);
  }
  expect_right(&p);
  problem_free(&p);
}

static void expect_same_bits_in_each_form(int64_t m, int64_t n, int64_t k) {
  int turn = (int)m;
  test_budget = 2e6;
  FOR_EACH (operation, op, OP_LINEAR, OP_GATED_LINEAR)
    FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED, LAYOUT_TRANSPOSED_INTERLEAVED)
      FOR_EACH_DTYPE (dtype) {
        if (op == OP_LINEAR && layout == LAYOUT_TRANSPOSED_INTERLEAVED) continue;
        if (is_left_out(++turn, 8) || !test_next_case()) continue;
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
