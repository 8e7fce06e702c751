// ffn_quantize in guarded memory, read back by the reference. tests/python compares its bytes with their owners'.
#include <math.h>
#include <string.h>

#include "harness/check.h"
#include "tests/c/quantized_specs.h"

enum { MAX_COLUMNS = 512 };

// The problem's x is the weight to quantise, and its own weight takes the result.
static ffn_status quantize_x_into_gate(const problem *p, void (*change)(ffn_weight *out)) {
  for (weight_part array = DATA; array <= SCALES; array++) {
    const buffer *b = &p->quantized[GATE].buffers[array];
    if (b->bytes) memset(b->host, POISON, b->bytes);
  }
  problem_arguments a;
  problem_fill_arguments(p, &a);
  if (change) change(&a.weights[GATE]);
  return ffn_quantize(&test_context,
                      &(ffn_quantize_args){sizeof(ffn_quantize_args), 0, &a.weights[X], &a.weights[GATE]});
}

// `reach` is the largest error that the format makes, as a share of the largest value under one scale.
static void expect_near(const problem *p, double reach) {
  const ffn_weight out = quantized_for_reference(p, GATE);
  const int64_t rows = out.scales.dtype ? out.block_rows : 1, columns = out.scales.dtype ? out.block_columns : 32;
  double worst = 0;
  for (int64_t row = 0; row < out.rows; row++) {
    decoded values[MAX_COLUMNS];
    reference_decode_row(&out, 0, row, values);
    for (int64_t first = 0; first < out.columns; first += columns) {
      const int64_t top = row / rows * rows, end = first + columns < out.columns ? first + columns : out.columns;
      double largest = 0;
      for (int64_t i = top; i < top + rows && i < out.rows; i++)
        for (int64_t j = first; j < end; j++) largest = fmax(largest, fabs(value_at(p, X, i, j)));
      for (int64_t j = first; j < end; j++) {
        const double error = fabs(values[j].value - value_at(p, X, row, j)) / largest;
        worst = isnan(error) ? INFINITY : fmax(worst, error);
      }
    }
  }
  EXPECT_THAT(worst <= reach, "%s is off by %g of a block's largest value", ffn_dtype_name(out.dtype, NULL), worst);
}

TEST(formats, quantize_rounds_to_nearest, ON_CPU) {
  // Half of the widest step. Q4_0 and MXFP4 clip instead: 8 to 7, and up to 8 to 6. A scale may be a float16.
  static const struct {
    ffn_dtype format;
    double reach;
  } formats[] = {{FFN_INT4, 0.5 / 7},  {FFN_INT8, 0.5 / 127},           {FFN_FP8, 16.0 / 448},
                 {FFN_MXFP4, 2.0 / 8}, {FFN_Q8_0, 0.5 / 127 + 0x1p-11}, {FFN_Q4_0, 1.0 / 8 + 0x1p-11}};
  for (int i = 0; i < COUNT(formats); i++)
    FOR_EACH_DTYPE (dtype)
      FOR_EACH (int64_t, k, 256, 301) {
        if (!test_next_case()) continue;
        problem_spec spec = quantized_spec(OP_LINEAR, formats[i].format, 7, 7, k);
        spec.dtype = dtype;
        spec.quantized[0].scale_dtype = FFN_FLOAT32;
        spec.quantized[0].block_rows = k == 256 || formats[i].format == FFN_MXFP4 ? 1 : 3;
        problem p = problem_new(FFN_DEVICE_CPU, spec);
        if (EXPECT_OK(quantize_x_into_gate(&p, NULL))) expect_near(&p, formats[i].reach * (1 + 0x1p-16));
        for (weight_part array = DATA; array <= SCALES; array++)
          EXPECT(buffer_guards_intact(&p.quantized[GATE].buffers[array]));
        problem_free(&p);
      }
}

static void ask_for_nf4(ffn_weight *out) { out->dtype = FFN_NF4; }
static void drop_a_row(ffn_weight *out) { out->rows--; }
static void split_a_pack(ffn_weight *out) { out->block_columns = 132; }
static void reverse_the_packs(ffn_weight *out) { out->row_stride = 128, out->column_stride = -4; }

static void expect_refusal(const problem *p, void (*change)(ffn_weight *out), ffn_status expected, const char *start) {
  const ffn_status status = quantize_x_into_gate(p, change);
  EXPECT_THAT(status == expected && strncmp(ffn_last_error(), start, strlen(start)) == 0,
              "expected '%s...', got %s and '%s'", start, ffn_status_name(status), ffn_last_error());
  const buffer *data = &p->quantized[GATE].buffers[DATA];
  EXPECT((unsigned char)data->host[0] == POISON && memcmp(data->host, data->host + 1, data->bytes - 1) == 0);
}

TEST(formats, refusals_of_quantize, ONCE) {
  problem p = problem_new(FFN_DEVICE_CPU, quantized_spec(OP_LINEAR, FFN_INT4, 4, 4, 256));
  expect_refusal(&p, ask_for_nf4, FFN_UNSUPPORTED, "out: expected one of the formats");
  expect_refusal(&p, drop_a_row, FFN_INVALID_ARGUMENT, "out: expected shape [4, 256]");
  expect_refusal(&p, split_a_pack, FFN_INVALID_ARGUMENT, "out.block_columns: expected a multiple of 8");
  expect_refusal(&p, reverse_the_packs, FFN_INVALID_ARGUMENT, "out: expected data without gaps");
  write_element(p.spec.dtype, problem_element(&p, X, 3, 255), 0, NAN);
  expect_refusal(&p, NULL, FFN_INVALID_ARGUMENT, "weight: expected");
  problem_free(&p);
}
