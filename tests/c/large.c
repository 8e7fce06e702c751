// Real sizes, where pipelines run under load, and sizes past 32 bits.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/c/test.h"

static bool on_gpu(void) { return test_context.device == FFN_DEVICE_GPU; }

static void expect_exact_and_repeatable(problem_spec spec, int repeats) {
  if (!test_next_case()) return;
  spec.integers = true;
  spec.activation.function = FFN_RELU;
  problem p = problem_new(test_context.device, spec);
  const buffer *out = &p.buffers[OUT];
  EXPECT_OK(problem_run(&p, &test_context));
  const char *fault = problem_check(&p, test_quick ? 1e6 : 1e8);
  EXPECT_THAT(!fault, "%s", fault ? fault : "");
  char *first = memcpy(allocate_or_die(out->bytes), out->host, out->bytes);
  for (int i = 0; i < repeats; i++) {
    problem_reset_output(&p);
    EXPECT_OK(problem_run(&p, &test_context));
    buffer_download(out);
    EXPECT_THAT(memcmp(first, out->host, out->bytes) == 0, "run %d differs from the first", i + 2);
  }
  free(first);
  problem_free(&p);
}

TEST(large, exact_integers_at_model_size, ON_BOTH | NATIVE) {
  const bool slow = test_quick || test_context.max_tier == FFN_TIER_SCALAR;
  const int64_t hidden = slow ? 576 : on_gpu() ? 4096 : 2048, intermediate = slow ? 1536 : on_gpu() ? 14336 : 8192;
  FOR_EACH (int64_t, m, 1, 16, test_quick ? 40 : 100) {
    const int repeats = slow ? 1 : on_gpu() ? 100 : 3;
    expect_exact_and_repeatable(
        (problem_spec){.op = OP_GATED_LINEAR, .dtype = FFN_BFLOAT16, .m = m, .n = intermediate, .k = hidden}, repeats);
    expect_exact_and_repeatable(
        (problem_spec){.op = OP_LINEAR, .dtype = FFN_BFLOAT16, .m = m, .n = hidden, .k = intermediate}, repeats);
  }
}

// Large enough for Hopper's first product to prefetch the second's weights, if their rows are whole and aligned.
TEST(large, layers_that_prefetch, ON_GPU) {
  test_budget = 2e5;
  problem_spec spec = {.op = OP_MLP, .dtype = FFN_BFLOAT16, .m = 40, .k = 64, .down_rows = 2104};
  FOR_EACH (int64_t, excess, 0, 3) {
    spec.n = 4096 + excess;
    spec.padding = -excess & 7;
    test_problem(spec);
  }
  if (test_quick || test_context.max_tier != FFN_TIER_SM90) return;
  test_problem((problem_spec){.op = OP_MLP, .dtype = FFN_BFLOAT16, .m = 3, .n = 8520, .k = 4096, .down_rows = 1208});
  spec = (problem_spec){.op = OP_MOE, .dtype = FFN_BFLOAT16, .m = 4, .n = 1072, .k = 4096, .experts = 8, .top_k = 2};
  spec.down_rows = 1208;
  for (spec.routing = 0; spec.routing < ROUTING_COUNT; spec.routing++) test_problem(spec);
}

// Sums of integers are the same in any order, so these are not integers, and the results are as wide as they can be.
TEST(large, a_hundred_runs_give_the_same_bits, ON_BOTH) {
  test_budget = 2e5;
  for (operation op = 0; op < OP_COUNT; op++)
    FOR_EACH (int64_t, m, 4, on_gpu() ? 150 : 20) {
      if (!test_next_case()) continue;
      problem_spec spec = test_spec(op, m, 96, on_gpu() ? 2056 : 136);
      spec.down_rows = 40;
      spec.top_k = 3;  // the fewest terms whose order matters
      if (op == OP_LINEAR || op == OP_GEMM) spec.out_dtype = FFN_FLOAT32;
      problem p = problem_new(test_context.device, spec);
      EXPECT_OK(problem_run(&p, &test_context));
      expect_right(&p);
      const uint64_t first = buffers_digest(&p.buffers[IDS], ROLE_COUNT - IDS);
      for (int run = 2; run <= (test_quick ? 2 : 100); run++) {
        EXPECT_OK(problem_run(&p, &test_context));
        EXPECT_THAT(buffers_digest(&p.buffers[IDS], ROLE_COUNT - IDS) == first, "%s: run %d differs from the first",
                    operation_names[op], run);
      }
      problem_free(&p);
    }
}

TEST(large, more_than_65535_tiles_along_a_dimension, ON_BOTH) {
  const int64_t many = test_quick || !on_gpu() ? 70000 : 65536 * 128 + 8;
  FOR_EACH (int, dimension, 0, 1, 2)
    expect_exact_and_repeatable((problem_spec){.op = OP_LINEAR,
                                               .dtype = FFN_BFLOAT16,
                                               .m = dimension == 0 ? many : 1,
                                               .n = dimension == 1 ? many : 8,
                                               .k = dimension == 2 ? many : 8},
                                0);
}

TEST(large, more_than_65535_rows_or_columns_in_every_operation, ON_BOTH) {
  enum { ROWS, OUTPUTS, INPUTS };
  test_budget = 3e5;
  for (operation op = 0; op < OP_COUNT; op++)
    FOR_EACH (int, dimension, ROWS, OUTPUTS, INPUTS) {
      const bool has_products = op != OP_ACT_AND_MUL && op != OP_ROUTE && op != OP_HADAMARD;
      const bool mixes = op == OP_MOE || op == OP_MOE_BLOCK;
      if ((dimension == INPUTS && !has_products) || (dimension == OUTPUTS && op == OP_ROUTE)) continue;
      // A GPU gives each token of route a block, up to 2²⁰ of them.
      const int64_t many = op == OP_ROUTE && on_gpu() && !test_quick ? (1 << 20) + 8 : 70000;
      if (test_quick && has_products && dimension != (int)op % 3) continue;
      test_problem((problem_spec){.op = op,
                                  .dtype = FFN_BFLOAT16,
                                  .m = dimension == ROWS ? many : 2,
                                  .n = dimension == OUTPUTS && !mixes ? many : 8,
                                  .k = dimension == INPUTS ? many : 8,
                                  .down_rows = dimension == OUTPUTS && mixes ? many : 8,
                                  .activation.function = FFN_RELU,
                                  .alpha = 1,
                                  .integers = true,
                                  .experts = 2,
                                  .top_k = 1,
                                  .order = 1,
                                  .block = 8});
    }
}

// Address space of which only a little is ever touched.
static char *reserve(size_t bytes) {
#if HAS_GPU
  void *memory = NULL;
  if (on_gpu()) {
    cuda_or_die(cudaMalloc(&memory, bytes));
    return memory;
  }
#endif
  char *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) die("could not reserve %zu bytes", bytes);
  return mapping;
}

static void unreserve(char *memory, size_t bytes) {
#if HAS_GPU
  if (on_gpu()) cuda_or_die(cudaFree(memory));
#endif
  if (!on_gpu()) munmap(memory, bytes);
}

// Copies a dense matrix to or from rows that lie `pitch` bytes apart.
static void copy_rows(const buffer *dense, char *spread, int64_t rows, size_t pitch, bool spreading) {
  const size_t bytes = dense->bytes / (size_t)rows;
  for (size_t row = 0; row < (size_t)rows; row++) {
    char *near = dense->data + row * bytes, *far = spread + row * pitch;
#if HAS_GPU
    if (on_gpu()) cuda_or_die(cudaMemcpy(spreading ? far : near, spreading ? near : far, bytes, cudaMemcpyDefault));
#endif
    if (!on_gpu()) memcpy(spreading ? far : near, spreading ? near : far, bytes);
  }
}

// Runs the problem with the outermost dimension of one operand spread over `span` bytes.
static void expect_right_when_spread(const problem *p, role which, char *far, size_t span) {
  problem spread = *p;
  tensor *t = &spread.tensors[which];
  const bool by_rows = t->row_stride >= t->column_stride;
  const int64_t count = t->experts > 1 ? t->experts : by_rows ? t->rows : t->columns;
  if (count < 2) return;
  const size_t pitch = (span - 65536) / (size_t)(count - 1) / 16 * 16;
  *(t->experts > 1 ? &t->expert_stride
    : by_rows      ? &t->row_stride
                   : &t->column_stride) = (int64_t)pitch / element_bytes(t->dtype);
  spread.buffers[which].data = far;
  copy_rows(&p->buffers[which], far, count, pitch, true);
  EXPECT_OK(problem_run(&spread, &test_context));
  if (which >= IDS) copy_rows(&p->buffers[which], far, count, pitch, false);
  expect_right(p);
}

// Each operand of each operation in turn has its last row, column or expert 5 GiB from its first: in a 16-bit type,
// more than 2³¹ elements.
TEST(large, offsets_beyond_32_bits, ON_BOTH) {
  test_budget = 2e5;
  const size_t span = (size_t)5 << 30;
  char *far = reserve(span);
  for (operation op = 0; op < OP_COUNT; op++)
    FOR_EACH (int64_t, m, 3, op == OP_MOE || op == OP_GROUPED_LINEAR ? 150 : 40)
      for (role which = X; which < ROLE_COUNT; which++)
        FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED) {
          problem_spec spec = test_spec(op, m, op == OP_HADAMARD ? 192 : 24, 32);
          const bool is_addend = which >= GATE_ADDEND && which <= RESIDUAL && !is_weight_role(which);
          const bool is_of_a_block = which >= NORM_WEIGHT && which <= RESIDUAL;
          if ((is_of_a_block && op != OP_MOE_BLOCK) || (is_addend && layout == LAYOUT_TRANSPOSED) || !test_next_case())
            continue;
          // An addend can change the kernel, so there is one only when it is what is spread.
          if (!is_addend && !(op == OP_HADAMARD && which == GATE)) spec.addend_dtype = 0, spec.beta = 0;
          spec.layout = layout;
          spec.experts = spec.top_k = 3;
          spec.weights_dtype = FFN_BFLOAT16;
          problem p = problem_new(test_context.device, spec);
          if (p.tensors[which].dtype) expect_right_when_spread(&p, which, far, span);
          problem_free(&p);
        }
  unreserve(far, span);
}

// Its hidden layer has 1 GiB.
TEST(large, an_mlp_in_pieces, ON_BOTH | NATIVE) {
  test_problem((problem_spec){.op = OP_MLP,
                              .dtype = FFN_FLOAT32,
                              .m = 4099,
                              .n = 1 << 16,
                              .k = 2,
                              .alpha = 1,
                              .addend_dtype = FFN_FLOAT32,
                              .padding = 3});
}

// Each token's rows take 6 MiB, and its norm, choices and residual must follow it into the second piece.
TEST(large, a_block_in_pieces, ON_BOTH | NATIVE) {
  problem_spec spec = test_spec(OP_MOE_BLOCK, 140, 2, 3);
  spec.dtype = spec.addend_dtype = FFN_FLOAT32;
  spec.experts = spec.top_k = 23;
  spec.down_rows = 1 << 16;
  test_budget = 3e5;
  test_problem(spec);
}
