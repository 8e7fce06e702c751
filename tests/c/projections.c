// The pieces of a layer, for engines that run them one by one. Put together, they must pass the layer's own check.
#include <string.h>

#include "reference/numbers.h"
#include "tests/c/quantized_specs.h"

static bool is_poison(const char *bytes, int64_t count) {
  while (count > 0 && (unsigned char)bytes[count - 1] == POISON) count--;
  return count == 0;
}

static bool names_an_expert(const problem *p, int64_t token, int64_t choice) {
  const void *element = problem_element(p, IDS, token, choice);
  const int64_t id = p->tensors[IDS].dtype == FFN_INT64 ? *(const int64_t *)element : *(const int32_t *)element;
  return id >= 0 && id < p->spec.experts;
}

// Writes the problem's output from a row of float32 for each choice.
static void mix_on_the_host(const problem *p, const float *rows, int64_t columns) {
  const int64_t top_k = p->spec.top_k;
  for (int64_t token = 0; token < p->spec.m; token++)
    for (int64_t column = 0; column < columns; column++) {
      double sum = 0;
      for (int64_t choice = 0; choice < top_k; choice++) {
        const float *value = &rows[(token * top_k + choice) * columns + column];
        if (names_an_expert(p, token, choice))
          sum += *value * read_element(p->tensors[WEIGHTS].dtype, problem_element(p, WEIGHTS, token, choice), 0);
        else
          EXPECT(is_poison((const char *)value, sizeof *value));
      }
      write_element(p->tensors[OUT].dtype, problem_element(p, OUT, token, column), 0, sum);
    }
  buffer_upload(&p->buffers[OUT]);
}

static void test_experts_in_pieces(problem_spec spec) {
  if (!test_next_case()) return;
  problem p = problem_new(test_context.device, spec);
  problem_arguments arguments;
  problem_fill_arguments(&p, &arguments);
  const ffn_moe_args *moe = &arguments.moe;
  const int64_t slots = spec.m * spec.top_k, width = moe->up->rows, columns = moe->down->rows;
  buffer hidden = buffer_new(test_context.device, (size_t)(slots * width * element_bytes(spec.dtype)));
  buffer rows = buffer_new(test_context.device, (size_t)(slots * columns) * sizeof(float));

  const ffn_gated_linear_args first = {.size = sizeof first,
                                       .x = moe->x,
                                       .gate = moe->gate,
                                       .up = moe->up,
                                       .gate_bias = moe->gate_bias,
                                       .up_bias = moe->up_bias,
                                       .ids = moe->ids,
                                       .out = ffn_dense_matrix(hidden.data, spec.dtype, slots, width)};
  const ffn_linear_args second = {.size = sizeof second,
                                  .x = first.out,
                                  .weight = moe->down,
                                  .bias = moe->down_bias,
                                  .ids = moe->ids,
                                  .out = ffn_dense_matrix(rows.data, FFN_FLOAT32, slots, columns)};
  if (EXPECT_OK(ffn_gated_linear(&test_context, &first)) && EXPECT_OK(ffn_linear(&test_context, &second))) {
    buffer_download(&rows);
    mix_on_the_host(&p, (const float *)rows.host, columns);
    expect_right(&p);
  }
  EXPECT(buffer_guards_intact(&hidden) && buffer_guards_intact(&rows));
  buffer_free(&hidden);
  buffer_free(&rows);
  problem_free(&p);
}

TEST(experts, projections_by_ids_make_up_a_layer, ON_BOTH) {
  test_budget = 2e5;
  FOR_EACH (ffn_dtype, format, 0, FFN_Q4_0)
    FOR_EACH (int64_t, m, 1, 9, 70)
      FOR_EACH (int64_t, top_k, 1, 3) {
        problem_spec spec = format ? quantized_spec(OP_MOE, format, m, 64, 96) : test_spec(OP_MOE, m, 72, 40);
        spec.top_k = top_k;
        spec.routing = m > 1 ? ROUTING_WILD : ROUTING_EVEN;
        spec.index_dtype = top_k > 1 ? FFN_INT32 : FFN_INT64;
        spec.padding = m == 9;
        spec.out_dtype = FFN_FLOAT32;
        test_experts_in_pieces(spec);
      }
}

TEST(products, act_and_mul_with_up_apart, ON_BOTH) {
  FOR_EACH_DTYPE (dtype)
    FOR_EACH (int64_t, n, 5, 520)
      FOR_EACH (int64_t, gap, 0, 3) {
        problem p =
            problem_new(test_context.device, (problem_spec){.op = OP_ACT_AND_MUL, .dtype = dtype, .m = 3, .n = n});
        const int64_t bytes = element_bytes(dtype), stride = n + gap;
        buffer up = buffer_new(test_context.device, (size_t)(3 * stride * bytes));
        for (int64_t row = 0; row < 3; row++)
          memcpy(up.host + row * stride * bytes, problem_element(&p, X, row, n), (size_t)(n * bytes));
        buffer_upload(&up);

        problem_arguments arguments;
        problem_fill_arguments(&p, &arguments);
        arguments.act_and_mul.x.columns = n;
        arguments.act_and_mul.up = (ffn_matrix){up.data, dtype, 0, 3, n, stride};
        if (EXPECT_OK(problem_invoke(&arguments, &test_context, NULL))) expect_right(&p);
        buffer_free(&up);
        problem_free(&p);
      }
}
