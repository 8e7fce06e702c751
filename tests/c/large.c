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

TEST(large, exact_integers_at_model_size, ON_BOTH) {
  const bool slow = test_quick || test_context.max_tier == FFN_TIER_SCALAR;
  const int64_t hidden = slow ? 576 : on_gpu() ? 4096 : 2048, intermediate = slow ? 1536 : on_gpu() ? 14336 : 8192;
  FOR_EACH (int64_t, m, 1, 16, 100) {
    const int repeats = slow ? 1 : on_gpu() ? 100 : 3;
    expect_exact_and_repeatable(
        (problem_spec){.op = OP_GATED_LINEAR, .dtype = FFN_BFLOAT16, .m = m, .n = intermediate, .k = hidden}, repeats);
    expect_exact_and_repeatable(
        (problem_spec){.op = OP_LINEAR, .dtype = FFN_BFLOAT16, .m = m, .n = hidden, .k = intermediate}, repeats);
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

// Address space of which only a little is ever touched.
static char *reserve(size_t bytes) {
#if HAS_CUDA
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
#if HAS_CUDA
  if (on_gpu()) cuda_or_die(cudaFree(memory));
#endif
  if (!on_gpu()) munmap(memory, bytes);
}

// Copies a dense matrix to or from rows that lie `pitch` bytes apart.
static void copy_rows(const buffer *dense, char *spread, int64_t rows, size_t pitch, bool spreading) {
  const size_t bytes = dense->bytes / (size_t)rows;
  for (size_t row = 0; row < (size_t)rows; row++) {
    char *near = dense->data + row * bytes, *far = spread + row * pitch;
#if HAS_CUDA
    if (on_gpu()) cuda_or_die(cudaMemcpy(spreading ? far : near, spreading ? near : far, bytes, cudaMemcpyDefault));
#endif
    if (!on_gpu()) memcpy(spreading ? far : near, spreading ? near : far, bytes);
  }
}

// Each operand in turn has its rows spread over more than 2³¹ elements.
TEST(large, offsets_beyond_32_bits, ON_BOTH) {
  const size_t span = (size_t)5 << 30;
  char *far = reserve(span);
  FOR_EACH (int64_t, m, 3, 40)
    FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED)
      for (int operand = 0; operand < 4; operand++) {
        problem p = problem_new(test_context.device, (problem_spec){.op = OP_GEMM,
                                                                    .dtype = FFN_BFLOAT16,
                                                                    .m = m,
                                                                    .n = 24,
                                                                    .k = 32,
                                                                    .layout = layout,
                                                                    .addend_dtype = FFN_BFLOAT16,
                                                                    .alpha = 1,
                                                                    .beta = operand == 2});
        problem_arguments arguments;
        problem_fill_arguments(&p, &arguments);
        ffn_matrix *matrix =
            (ffn_matrix *[]){&arguments.gemm.a, &arguments.gemm.b, &arguments.gemm.c, &arguments.gemm.out}[operand];
        const buffer *dense = &p.buffers[(role[]){X, GATE, GATE_ADDEND, OUT}[operand]];
        const size_t pitch = (span - 4096) / (size_t)(matrix->rows - 1) / 16 * 16;
        copy_rows(dense, far, matrix->rows, pitch, true);
        matrix->data = far;
        matrix->row_stride = (int64_t)pitch / 2;
        EXPECT_OK(ffn_gemm(&test_context, &arguments.gemm));
        copy_rows(dense, far, matrix->rows, pitch, false);
        expect_right(&p);
        problem_free(&p);
      }
  unreserve(far, span);
}

// The last expert starts more than 2³¹ elements after the first.
TEST(large, experts_beyond_32_bits, ON_BOTH) {
  const size_t span = (size_t)5 << 30, pitch = (span - 65536) / 2 / 16 * 16;
  char *far = reserve(span);
  FOR_EACH (int64_t, m, 3, 300)
    FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED)
      FOR_EACH (role, which, UP, DOWN) {
        const problem_spec spec = {
            .op = OP_MOE, .dtype = FFN_BFLOAT16, .m = m, .n = 24, .k = 32, .layout = layout, .experts = 3, .top_k = 3};
        problem p = problem_new(test_context.device, spec);
        problem_arguments arguments;
        problem_fill_arguments(&p, &arguments);
        copy_rows(&p.buffers[which], far, 3, pitch, true);
        arguments.weights[which].data = far;
        arguments.weights[which].expert_stride = (int64_t)pitch / 2;
        if (EXPECT_OK(ffn_moe(&test_context, &arguments.moe))) expect_right(&p);
        problem_free(&p);
      }
  unreserve(far, span);
}

TEST(large, rows_of_other_operations_beyond_32_bits, ON_BOTH) {
  const size_t span = (size_t)5 << 30, pitch = (span - 65536) / 2 / 16 * 16;
  char *far = reserve(span);
  FOR_EACH (operation, op, OP_ACT_AND_MUL, OP_GROUPED_LINEAR, OP_MOE, OP_ROUTE, OP_HADAMARD)
    FOR_EACH (role, which, X, OUT) {
      const problem_spec spec = {.op = op,
                                 .dtype = FFN_BFLOAT16,
                                 .m = 3,
                                 .n = 192,
                                 .k = 32,
                                 .alpha = 1,
                                 .experts = 8,
                                 .top_k = 2,
                                 .order = 12};
      problem p = problem_new(test_context.device, spec), spread = p;
      copy_rows(&p.buffers[which], far, 3, pitch, true);
      spread.buffers[which].data = far;
      spread.tensors[which].row_stride = (int64_t)pitch / element_bytes(p.tensors[which].dtype);
      EXPECT_OK(problem_run(&spread, &test_context));
      copy_rows(&p.buffers[which], far, 3, pitch, false);
      expect_right(&p);
      problem_free(&p);
    }
  unreserve(far, span);
}
