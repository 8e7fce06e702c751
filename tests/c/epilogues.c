// Products that the back ends take, though no public function asks for them yet.
#include <math.h>

#include "core/backend.h"
#include "tests/c/test.h"

static const ffn_backend *backend(void) {
  return test_context.device == FFN_DEVICE_GPU ? &ffn_gpu_backend : &ffn_cpu_backend;
}

static void run(const ffn_product *product) {
  ffn_context context = test_context;
  context.threads = 2;
  void *previous = NULL;
  if (!EXPECT_OK(backend()->resolve(&context)) || !EXPECT_OK(backend()->enter(&context, &previous))) return;
  const int64_t bytes = backend()->product_workspace ? backend()->product_workspace(&context, product) : 0;
  buffer workspace = buffer_new(context.device, (size_t)ffn_round_up(bytes + 1, FFN_WORKSPACE_ALIGNMENT));
  EXPECT_OK(backend()->product(&context, product, workspace.data));
  backend()->leave(previous);
  EXPECT(!device_finish(context.device));
  buffer_free(&workspace);
}

// Of -1, 0 and 1, so that every result is exact.
static problem operands(ffn_dtype dtype, int64_t m, weight_layout layout, uint64_t seed) {
  const problem_spec spec = {.op = OP_LINEAR,
                             .dtype = dtype,
                             .m = m,
                             .n = 72,
                             .k = 136,
                             .layout = layout,
                             .out_dtype = FFN_FLOAT32,
                             .addend_dtype = FFN_FLOAT32,
                             .alpha = 1,
                             .integers = true,
                             .seed = seed};
  return problem_new(test_context.device, spec);
}

static const void *data_of(const problem *p, role which) {
  const tensor *t = &p->tensors[which];
  return p->buffers[t->home].data + t->offset * element_bytes(t->dtype);
}

static double value_of(const problem *p, role which, int64_t row, int64_t column) {
  return read_element(p->tensors[which].dtype, problem_element(p, which, row, column), 0);
}

// relu2(x · Wᵀ + bias) + 2 · residual. Any matrix that is large enough does for the residual, so it is x.
static void expect_activated_with_residual(const problem *of_x, const problem *of_weight) {
  const tensor *x = &of_x->tensors[X], *weight = &of_weight->tensors[GATE];
  const ffn_product product = {.m = of_x->spec.m,
                               .n = of_x->spec.n,
                               .k = of_x->spec.k,
                               .x_dtype = x->dtype,
                               .activates = true,
                               .x = {data_of(of_x, X), x->row_stride, 1},
                               .weight[0] = {.format = ffn_format_of(weight->dtype),
                                             .data = data_of(of_weight, GATE),
                                             .row_stride = weight->row_stride,
                                             .column_stride = weight->column_stride},
                               .groups.rows_per_x = 1,
                               .alpha = 1,
                               .beta = 2,
                               .bias[0] = {data_of(of_x, GATE_ADDEND), 0, 1, FFN_FLOAT32},
                               .residual = {data_of(of_x, X), x->row_stride, 1, x->dtype},
                               .gate = {.function = FFN_FUNCTION_RELU2, .step_dtype = FFN_FLOAT32, .plain = true},
                               .out_dtype = FFN_FLOAT32,
                               .out = (void *)data_of(of_x, OUT),
                               .out_stride = of_x->tensors[OUT].row_stride};
  run(&product);
  buffer_download(&of_x->buffers[OUT]);

  int64_t wrong = 0;
  for (int64_t token = 0; token < product.m; token++)
    for (int64_t output = 0; output < product.n; output++) {
      double sum = value_of(of_x, GATE_ADDEND, output, 0);
      for (int64_t i = 0; i < product.k; i++) sum += value_of(of_x, X, token, i) * value_of(of_weight, GATE, output, i);
      wrong += value_of(of_x, OUT, token, output) != pow(fmax(sum, 0), 2) + 2 * value_of(of_x, X, token, output);
    }
  EXPECT_THAT(wrong == 0, "%lld wrong for %lld tokens of %s and a weight of %s", (long long)wrong, (long long)product.m,
              ffn_dtype_name(x->dtype, NULL), ffn_dtype_name(weight->dtype, NULL));
}

TEST(products, one_weight_of_any_type_with_an_activation_a_bias_and_a_residual, ON_BOTH) {
  FOR_EACH_DTYPE (x_dtype)
    FOR_EACH_DTYPE (weight_dtype)
      FOR_EACH (int64_t, m, 3, 40)
        FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED) {
          if (!test_next_case()) continue;
          problem of_x = operands(x_dtype, m, layout, 1), of_weight = operands(weight_dtype, m, layout, 2);
          expect_activated_with_residual(&of_x, &of_weight);
          problem_free(&of_x);
          problem_free(&of_weight);
        }
}
