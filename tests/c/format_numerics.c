// Quantised products at the ends of the range: NaN, infinity, outliers, zeros, and very large and small numbers.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "harness/check.h"
#include "tests/c/quantized_specs.h"

enum { N = 18, K = 512, MANY_TOKENS = 35 };

// Calls `body` on a product of every format, with few and many tokens, and x kept or rounded. Its output is float32.
static void for_each_product(ffn_dtype dtype, void (*body)(const problem *p)) {
  test_budget = test_quick ? 6e4 : 6e5;
  int turn = 0;
  FOR_EACH_FORMAT (format)
    FOR_EACH_X_ROUNDING (rounding)
      FOR_EACH (int64_t, m, 4, MANY_TOKENS) {
        if (is_left_out(++turn, 5) || !test_next_case()) continue;
        problem_spec spec = quantized_spec(OP_LINEAR, format, m, N, K);
        spec.dtype = dtype ? dtype : turn % 3 ? FFN_FLOAT32 : FFN_BFLOAT16;
        spec.out_dtype = FFN_FLOAT32;
        spec.quantized[0].block_rows = 1;
        spec.x_rounding = rounding;
        spec.seed = (uint64_t)turn;
        problem p = problem_new(test_context.device, spec);
        body(&p);
        problem_free(&p);
      }
}

static void set_x(const problem *p, int64_t token, int64_t column, double value) {
  write_element(p->spec.dtype, problem_element(p, X, token, column), 0, value);
}

static void scale_x(const problem *p, int64_t token, int64_t first, int64_t count, double factor) {
  for (int64_t i = first; i < first + count; i++) set_x(p, token, i, factor * value_at(p, X, token, i));
}

static void run(const problem *p) {
  buffer_upload(&p->buffers[X]);
  quantized_upload(p, GATE);
  problem_reset_output(p);
  EXPECT_OK(problem_run(p, &test_context));
  buffer_download(&p->buffers[OUT]);
}

static float *result_of(const problem *p) {
  run(p);
  return memcpy(allocate_or_die(p->buffers[OUT].bytes), p->buffers[OUT].host, p->buffers[OUT].bytes);
}

static void expect_all(const problem *p, int64_t wrong, const char *claim) {
  char description[DESCRIPTION_BYTES];
  problem_describe(&p->spec, description, sizeof description);
  EXPECT_THAT(wrong == 0, "%lld outputs deny that %s\n  %s", (long long)wrong, claim, description);
}

static void put_nan_in_the_weight(const problem *p) {
  enum { BY_SCALE = 2, BY_CODE = 9, BY_NEGATIVE_CODE = N - 1 };
  const ffn_dtype format = p->tensors[GATE].dtype;
  if (format == FFN_MXFP4 || format == FFN_GGUF_MXFP4) return;  // they have none
  float *before = result_of(p);
  quantized_set_scale(p, GATE, BY_SCALE, 300, NAN);
  if (format == FFN_FP8) *quantized_element(p, GATE, DATA, 0, BY_CODE, 37) = 0x7f;
  if (format == FFN_FP8) *quantized_element(p, GATE, DATA, 0, BY_NEGATIVE_CODE, K - 1) = 0xff;
  run(p);
  int64_t wrong = 0;
  for (int64_t i = 0; i < p->spec.m * N; i++) {
    const bool met = i % N == BY_SCALE || (format == FFN_FP8 && (i % N == BY_CODE || i % N == BY_NEGATIVE_CODE));
    const double value = value_at(p, OUT, i / N, i % N);
    wrong += met ? !isnan(value) : value != before[i];
  }
  expect_all(p, wrong, "NaN reaches its own column and no other");
  free(before);
}

TEST(formats, a_nan_in_a_weight_reaches_only_its_own_output, ON_BOTH) { for_each_product(0, put_nan_in_the_weight); }

// Where x may be rounded, infinity may become NaN, but never a number.
static void put_nan_and_infinity_in_x(const problem *p) {
  enum { WITH_NAN = 0, WITH_INFINITY = 2 };
  float *before = result_of(p);
  set_x(p, WITH_NAN, 45, NAN);
  set_x(p, WITH_INFINITY, K - 1, -INFINITY);
  run(p);
  int64_t wrong = 0;
  for (int64_t i = 0; i < p->spec.m * N; i++) {
    const double value = value_at(p, OUT, i / N, i % N);
    wrong += i / N == WITH_NAN ? !isnan(value) : i / N == WITH_INFINITY ? isfinite(value) != 0 : value != before[i];
  }
  expect_all(p, wrong, "NaN and infinity reach their own token and no other");
  free(before);
}

TEST(formats, nan_and_infinity_in_x_reach_only_their_own_token, ON_BOTH) {
  for_each_product(0, put_nan_and_infinity_in_x);
}

static void put_outliers_and_zeros_in_x(const problem *p) {
  if (p->spec.x_rounding == X_KEPT) return;
  for (int64_t token = 0; token < p->spec.m; token++) switch (token % 4) {
      case 0: scale_x(p, token, 0, K, 0); break;
      case 1: scale_x(p, token, 7 * token, 1, 3000); break;
      case 2: scale_x(p, token, 2 * X_RUN, 5 * X_RUN, 0); break;
      default: scale_x(p, token, X_RUN, X_RUN, 0x1p-128);  // 127 over the largest of these is infinite
    }
  run(p);
  expect_right(p);
}

TEST(formats, outliers_and_zeros_survive_the_rounding_of_x, ON_BOTH) {
  for_each_product(0, put_outliers_and_zeros_in_x);
}

static void make_x_tiny_and_huge(const problem *p) {
  for (int64_t token = 0; token < p->spec.m; token++) scale_x(p, token, 0, K, token % 2 ? 0x1p100 : 0x1p-100);
  run(p);
  expect_right(p);
}

TEST(formats, tiny_and_huge_x, ON_BOTH) { for_each_product(0, make_x_tiny_and_huge); }

// A lone token is split into as many planes as each unit of 128 columns needs, or else left in floats. Every fourth
// input is large, by a factor that differs among the units, and meets a weight of zero.
TEST(formats, each_unit_of_a_lone_token_keeps_its_small_inputs, ON_CPU) {
  enum { UNIT = 128 };
  static const int exponents[K / UNIT] = {0, 17, 50, 31};
  test_budget = 6e4;
  FOR_EACH (int64_t, block, 32, UNIT) {
    if (!test_next_case()) continue;
    problem_spec spec = quantized_spec(OP_LINEAR, FFN_INT4, 1, N, K);
    spec.dtype = FFN_BFLOAT16;
    spec.out_dtype = FFN_FLOAT32;
    spec.quantized[0].block_columns = block;
    problem p = problem_new(test_context.device, spec);
    for (int64_t column = 0; column < K; column++)
      set_x(&p, 0, column, ldexp(1 + (double)(column % 127) / 128, column % 4 ? 0 : exponents[column / UNIT]));
    for (int64_t row = 0; row < N; row++)
      for (int64_t column = 0; column < K; column += 4) {
        uint8_t *pair = quantized_element(&p, GATE, DATA, 0, row, column / 8) + column % 8 / 2;
        *pair = (*pair & 0xf0) | 8;
      }
    run(&p);
    expect_right(&p);
    problem_free(&p);
  }
}

static void make_weights_huge(const problem *p) {
  // Several in a row, since the bound on sums is not meant for one term that dwarfs the rest.
  for (int64_t row = 0; row < N; row++)
    for (int64_t i = 0; i < 4; i++) quantized_set_scale(p, GATE, row, (25 * row + i * K / 4) % K, 0x1p15);
  run(p);
  expect_right(p);
}

static void meet_huge_weights_with_zeros(const problem *p) {
  const int64_t first = p->spec.seed / 2 % 2 ? 0 : K / 2;
  for (int64_t row = 0; row < N; row++) quantized_set_scale(p, GATE, row, first + 14 * row, 0x1p15);
  for (int64_t token = 0; token < p->spec.m; token++) scale_x(p, token, first, K / 2, 0);
  run(p);
  expect_right(p);
}

TEST(formats, weights_may_exceed_the_range_of_float16, ON_BOTH) { for_each_product(FFN_FLOAT16, make_weights_huge); }

TEST(formats, huge_weights_leave_the_other_products_precise, ON_BOTH) {
  for_each_product(FFN_FLOAT16, meet_huge_weights_with_zeros);
}

// The bounds of a whole layer are wide, since they allow for every rounding of the hidden layer. Those of its two
// products are narrow.
TEST(formats, an_mlp_is_its_two_products_bit_for_bit, ON_BOTH) {
  int turn = 0;
  FOR_EACH_FORMAT (format)
    FOR_EACH_X_ROUNDING (rounding)
      FOR_EACH (int64_t, m, 3, MANY_TOKENS) {
        if (is_left_out(++turn, 9) || !test_next_case()) continue;
        problem_spec spec = quantized_spec(OP_MLP, format, m, 160, 128);
        spec.dtype = turn % 3 ? FFN_FLOAT32 : FFN_BFLOAT16;
        spec.x_rounding = rounding;
        problem p = problem_new(test_context.device, spec);
        EXPECT_OK(problem_run(&p, &test_context));
        const uint64_t as_one = buffers_digest(&p.buffers[OUT], 1);
        problem_reset_output(&p);

        buffer hidden = buffer_new(test_context.device, (size_t)(m * spec.n * element_bytes(spec.dtype)));
        problem_arguments a;
        problem_fill_arguments(&p, &a);
        a.linear.x = a.gated_linear.out = ffn_dense_matrix(hidden.data, spec.dtype, m, spec.n);
        a.linear.weight = a.mlp.down;
        FOR_EACH (operation, op, OP_GATED_LINEAR, OP_LINEAR) {
          a.op = op;
          EXPECT_OK(problem_invoke(&a, &test_context, NULL));
        }
        EXPECT_THAT(buffers_digest(&p.buffers[OUT], 1) == as_one, "%s differs", ffn_dtype_name(format, NULL));
        buffer_free(&hidden);
        problem_free(&p);
      }
}

// With x rounded or not, and in any type, the bounds still tell one wrong byte of a row.
TEST(formats, the_check_notices_a_wrong_code, ONCE) {
  FOR_EACH_FORMAT (format)
    FOR_EACH (x_rounding, rounding, X_KEPT, X_MAY_BE_INT8_OR_BFLOAT16) {
      problem_spec spec = quantized_spec(OP_LINEAR, format, 8, 8, 256);
      spec.dtype = FFN_BFLOAT16;
      spec.x_rounding = rounding;
      problem p = problem_new(FFN_DEVICE_CPU, spec);
      run(&p);
      expect_right(&p);
      uint8_t *code = quantized_element(&p, GATE, DATA, 0, 0, 0) + (has_scales_apart(format) ? 0 : 16);
      *code = format == FFN_FP8 ? (*code & 0x80) ^ 0xfe : *code ^ 0x99;
      EXPECT_THAT(problem_check(&p, test_budget), "a wrong code of %s passed", ffn_dtype_name(format, NULL));
      problem_free(&p);
    }
}
