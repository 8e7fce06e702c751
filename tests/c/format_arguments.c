// A quantised weight that is described wrongly gets a message that names the cause, and nothing is written.
#include <string.h>

#include "tests/c/quantized_specs.h"

enum { N = 24, K = 256, GROUPS = 2 };

static problem subject;
static problem_arguments a;
static ffn_weight *const w = &a.weights[GATE];
static uint64_t untouched;

static void begin_with(operation op, weight_spec weight) {
  problem_spec spec = quantized_spec(op, weight.format, 3, N, K);
  spec.quantized[0] = weight;
  problem_free(&subject);
  subject = problem_new(test_context.device, spec);
  untouched = buffers_digest(&subject.buffers[OUT], 1);
}

static void begin(ffn_dtype format) {
  begin_with(OP_LINEAR, (weight_spec){.format = format, .has_tensor_scale = true});
}

static void expect_refusal(int line, ffn_status status, ffn_status expected, const char *start) {
  test_expect(status == expected && strncmp(ffn_last_error(), start, strlen(start)) == 0, __FILE__, line,
              "expected %s and '%s...', got %s and '%s'", ffn_status_name(expected), start, ffn_status_name(status),
              ffn_last_error());
  test_expect(buffers_digest(&subject.buffers[OUT], 1) == untouched, __FILE__, line, "out was written");
}

#define REFUSED_AS(status, change, start)          \
  (problem_fill_arguments(&subject, &a), (change), \
   expect_refusal(__LINE__, problem_invoke(&a, &test_context, NULL), status, start))
#define REFUSED(change, start) REFUSED_AS(FFN_INVALID_ARGUMENT, change, start)

static ffn_array array_of(ffn_dtype dtype) { return (ffn_array){.data = w->data, .dtype = dtype}; }

TEST(formats, refusals_of_formats_and_sizes, ON_BOTH) {
  begin(FFN_Q4_K);
  REFUSED_AS(FFN_UNSUPPORTED, w->dtype = 256 + 16, "weight: expected a format that ffnkit has, got GGUF's type 16");
  REFUSED(w->dtype = 15, "weight: expected dtype float32, float16, bfloat16 or a quantised format, got the value 15");
  REFUSED(w->dtype = FFN_E8M0, "weight: expected dtype float32, float16, bfloat16 or a quantised format");
  REFUSED(w->columns = 224, "weight: expected a multiple of 256 columns in the format q4_k, got 224");
  REFUSED(w->columns = 512, "weight: expected shape [24, 256]");
  REFUSED(w->rows = -1, "weight: expected 0 to 4503599627370496 rows, got -1");
  REFUSED(w->columns = INT64_C(1) << 50, "weight: expected 0 to 187649984473770 columns");
  REFUSED(w->experts = 2, "weight: expected 1 expert, got 2");
  REFUSED(w->first_row = -1, "weight: expected 0 to 4503599627370496 as first_row, got -1");
  REFUSED(w->row_step = -1, "weight: expected 0 to 187649984473770 as row_step, got -1");
  REFUSED(w->first_row = 1, "weight: expected strides, given first_row or row_step, in the format q4_k");
  REFUSED(w->row_step = 2, "weight: expected strides, given first_row or row_step,");
  REFUSED(w->row_stride = INT64_MIN, "weight: expected strides that span at most 2^52 bytes");
  REFUSED(w->data = NULL, "weight: expected data, got NULL");
  REFUSED(a.linear.out.data = (void *)w->data, "out: expected memory of its own, but it overlaps weight");
  REFUSED(a.linear.x.dtype = FFN_Q8_0, "x: expected dtype");
  REFUSED(a.linear.out.dtype = FFN_INT8, "out: expected dtype");
  REFUSED(a.linear.bias = w, "bias: expected dtype");
  REFUSED(w->scales = array_of(FFN_FLOAT16), "weight.scales: expected none in the format q4_k");
  REFUSED(w->zeros = array_of(FFN_INT32), "weight.zeros: expected none");
  REFUSED(w->order = array_of(FFN_INT32), "weight.order: expected none");
  REFUSED(w->tensor_scale = array_of(FFN_FLOAT32), "weight.tensor_scale: expected none");
  problem_free(&subject);
}

TEST(formats, refusals_of_scales_and_zero_points, ON_BOTH) {
  begin_with(OP_LINEAR, (weight_spec){.format = FFN_INT4, .zeros_dtype = FFN_INT32});
  REFUSED(w->scales = (ffn_array){0}, "weight.scales: expected dtype float32, float16 or bfloat16 in the format int4");
  REFUSED(w->scales.dtype = FFN_E8M0, "weight.scales: expected dtype float32, float16 or bfloat16");
  REFUSED(w->scales.data = NULL, "weight.scales: expected data, got NULL");
  REFUSED(w->scales.data = (const char *)w->scales.data + 1, "weight.scales: expected data aligned to 2 bytes");
  REFUSED(w->scales.reserved = 1, "weight.scales: expected 0 in `reserved`");
  REFUSED(w->scales.row_stride = INT64_MAX, "weight.scales: expected strides that span at most 2^52 bytes");
  REFUSED(w->scales.data = a.linear.out.data, "out: expected memory of its own, but it overlaps weight.scales");
  REFUSED((w->row_stride = K / 2, w->column_stride = 4, w->first_row = 1), "weight.scales: expected strides, given");
  REFUSED(w->block_columns = 0, "weight.block_columns: expected the columns that one scale covers");
  REFUSED(w->block_columns = -32, "weight: expected 0 to 4503599627370496 as block_columns, got -32");
  REFUSED(w->block_rows = -1, "weight: expected 0 to 4503599627370496 as block_rows, got -1");
  REFUSED(w->block_rows = 8, "weight.block_rows: expected 1, or all rows under int8 zero points,");
  REFUSED(w->zeros.dtype = FFN_INT8, "weight.zeros: expected dtype int32 in the format int4");
  REFUSED(w->zeros.data = NULL, "weight.zeros: expected data, got NULL");
  REFUSED(w->tensor_scale = array_of(FFN_FLOAT32), "weight.tensor_scale: expected none");

  begin_with(OP_LINEAR, (weight_spec){.format = FFN_INT8, .zeros_dtype = FFN_INT8});
  REFUSED(w->zeros.dtype = FFN_FLOAT16, "weight.zeros: expected dtype int8 or int32");
  REFUSED(w->block_rows = N - 1, "weight.block_rows: expected 1, or all rows");
  FOR_EACH (ffn_dtype, format, FFN_GPTQ, FFN_GPTQ_V2, FFN_AWQ) {
    begin(format);
    REFUSED(w->zeros = (ffn_array){0}, "weight.zeros: expected zero points");
  }
  begin(FFN_FP8);
  REFUSED(w->zeros = array_of(FFN_INT8), "weight.zeros: expected none in the format fp8");
  begin(FFN_MXFP4);
  REFUSED(w->scales.dtype = FFN_FP8, "weight.scales: expected dtype e8m0");
  begin(FFN_NVFP4);
  REFUSED(w->scales.dtype = FFN_E8M0, "weight.scales: expected dtype fp8");
  REFUSED(w->tensor_scale.dtype = FFN_BFLOAT16, "weight.tensor_scale: expected dtype float32");
  REFUSED(w->tensor_scale.data = NULL, "weight.tensor_scale: expected data, got NULL");
  problem_free(&subject);
}

static const weight_spec WITH_BOTH_LISTS = {.format = FFN_GPTQ, .has_order = true, .permutation = PERMUTED};

TEST(formats, refusals_of_lists, ON_BOTH) {
  begin_with(OP_LINEAR, WITH_BOTH_LISTS);
  REFUSED(w->groups = 0, "weight: expected 1 to 2147483647 as groups, with an order, got 0");
  REFUSED(w->order.dtype = FFN_INT64, "weight.order: expected dtype int32");
  REFUSED(w->order.column_stride = 2, "weight.order: expected a column stride of 1");
  REFUSED(w->order.data = NULL, "weight.order: expected data, got NULL");
  REFUSED(w->permutation.dtype = 0, "weight.permutation: expected dtype int32");
  REFUSED(w->permutation.column_stride = -1, "weight.permutation: expected a column stride of 1");
  problem_free(&subject);
}

// The reference clamps them too.
TEST(formats, stray_indices_are_refused_on_a_cpu_and_clamped_on_a_gpu, ON_BOTH) {
  FOR_EACH (weight_part, list, ORDER, PERMUTATION)
    FOR_EACH (int32_t, stray, -1, list == ORDER ? GROUPS : K, INT32_MAX, INT32_MIN) {
      begin_with(OP_GROUPED_LINEAR, WITH_BOTH_LISTS);
      for (int64_t expert = 1; expert < subject.spec.experts; expert++)
        *(int32_t *)quantized_element(&subject, GATE, list, expert, 0, K - 1) = stray;
      quantized_upload(&subject, GATE);
      const ffn_status status = problem_run(&subject, &test_context);
      if (test_context.device == FFN_DEVICE_CPU)
        expect_refusal(__LINE__, status, FFN_INVALID_ARGUMENT,
                       list == ORDER ? "weight.order: expected values from 0 to 1, got"
                                     : "weight.permutation: expected values from 0 to 255, got");
      else if (EXPECT_OK(status))
        expect_right(&subject);
    }
  problem_free(&subject);
}

TEST(formats, refusals_of_dequantize, ON_BOTH) {
  begin(FFN_Q8_0);
  ffn_dequantize_args d;
#define NOT_DEQUANTIZED(change, start)                                                                           \
  (problem_fill_arguments(&subject, &a), w->rows = 2, w->columns = 32,                                           \
   d = (ffn_dequantize_args){sizeof d, 0, w, ffn_dense_matrix(a.linear.out.data, FFN_FLOAT32, 2, 32)}, (change), \
   expect_refusal(__LINE__, ffn_dequantize(&test_context, &d), FFN_INVALID_ARGUMENT, start))
  NOT_DEQUANTIZED(d.weight = NULL, "weight: expected a pointer, got NULL");
  NOT_DEQUANTIZED(d.size = 8, "args.size");
  NOT_DEQUANTIZED(d.out.rows = 1, "out: expected shape [2, 32], got [1, 32]");
  NOT_DEQUANTIZED(w->experts = 2, "out: expected shape [4, 32], got [2, 32]");
  NOT_DEQUANTIZED(w->experts = FFN_MAX_EXPERTS + 1, "weight: expected 0 to 4096 experts");
  NOT_DEQUANTIZED(d.out.dtype = FFN_Q8_0, "out: expected dtype");
  NOT_DEQUANTIZED(w->data = d.out.data, "out: expected memory of its own, but it overlaps weight");
  problem_free(&subject);
}

// A block may be larger than its weight by any amount.
TEST(formats, vast_blocks_cover_the_whole_weight, ON_BOTH) {
  FOR_EACH (ffn_dtype, format, FFN_INT4, FFN_INT8, FFN_FP8, FFN_NF4)
    FOR_EACH (int64_t, size, (INT64_C(1) << 32) + 32, INT64_C(1) << 32, INT64_C(1) << 52) {
      begin_with(OP_LINEAR, (weight_spec){.format = format, .block_rows = WHOLE, .block_columns = WHOLE});
      problem_fill_arguments(&subject, &a);
      w->block_rows = w->block_columns = size;
      if (EXPECT_OK(problem_invoke(&a, &test_context, NULL))) expect_right(&subject);
    }
  problem_free(&subject);
}

static int64_t extreme_number(uint64_t *state) {
  const int64_t power = INT64_C(1) << PICK(state, 0, 3, 8, 26, 31, 32, 40, 51, 52, 53, 62);
  return PICK(state, 0, power, power, power - 1, power + 1, -power, INT64_MAX, INT64_MIN);
}

static void spoil_a_field(uint64_t *state) {
  ffn_array *const arrays[] = {&w->scales, &w->zeros, &w->tensor_scale, &w->order, &w->permutation};
  ffn_array *array = arrays[random_between(state, 0, PERMUTATION - SCALES)];
  int64_t *const numbers[] = {&w->experts,        &w->rows,
                              &w->columns,        &w->expert_stride,
                              &w->row_stride,     &w->column_stride,
                              &w->block_rows,     &w->block_columns,
                              &w->groups,         &w->first_row,
                              &w->row_step,       &array->expert_stride,
                              &array->row_stride, &array->column_stride};
  const int64_t choice = random_between(state, -1, COUNT(numbers) - 1);
  if (choice < 0)
    array->dtype = (ffn_dtype)PICK(state, 0, -1, FFN_FLOAT16, FFN_INT32, FFN_INT8, FFN_E8M0, FFN_Q4_K, INT32_MAX);
  else
    *numbers[choice] = extreme_number(state);
}

// Mostly for the sanitizers, which see the arithmetic of the checks overflow. A description that passes them may
// describe memory that does not exist, so only the others are run.
TEST(formats, extreme_fields_are_accepted_or_refused_by_name, ONCE) {
  uint64_t state = 1;
  int refused = 0, accepted = 0;
  for (int round = 0; round < (test_quick ? 2 : 12); round++)
    FOR_EACH_FORMAT (format) {
      begin_with(round % 2 ? OP_GROUPED_LINEAR : OP_LINEAR, random_weight_spec(&state, format));
      for (int i = 0; i < 400; i++) {
        problem_fill_arguments(&subject, &a);
        for (int64_t faults = random_between(&state, 1, 4); faults > 0; faults--) spoil_a_field(&state);
        size_t bytes = 0;
        const ffn_status status = problem_invoke(&a, &test_context, &bytes);
        ++*(status ? &refused : &accepted);
        if (!status) continue;
        EXPECT(problem_invoke(&a, &test_context, NULL) == status);
        EXPECT_THAT(strstr(ffn_last_error(), ": expected "), "it said: %s", ffn_last_error());
      }
      EXPECT(buffers_digest(&subject.buffers[OUT], 1) == untouched);
    }
  EXPECT(refused > accepted / 10 && accepted > refused / 10);
  problem_free(&subject);
}

TEST(formats, a_gguf_tensor_is_described_in_one_call, ON_BOTH) {
  static const struct {
    uint32_t type;  // as the file has it
    ffn_dtype format;
  } types[] = {{0, FFN_FLOAT32}, {1, FFN_FLOAT16}, {30, FFN_BFLOAT16}, {2, FFN_Q4_0},
               {3, FFN_Q4_1},    {6, FFN_Q5_0},    {7, FFN_Q5_1},      {8, FFN_Q8_0},
               {10, FFN_Q2_K},   {11, FFN_Q3_K},   {12, FFN_Q4_K},     {13, FFN_Q5_K},
               {14, FFN_Q6_K},   {20, FFN_IQ4_NL}, {23, FFN_IQ4_XS},   {39, FFN_GGUF_MXFP4}};
  for (int i = 0; i < COUNT(types); i++) {
    const bool is_native = types[i].format <= FFN_BFLOAT16;
    problem_spec spec = quantized_spec(OP_GROUPED_LINEAR, is_native ? 0 : types[i].format, 7, 5, K);
    if (is_native) spec.dtype = types[i].format;
    problem p = problem_new(test_context.device, spec);
    problem_fill_arguments(&p, &a);
    *w = ffn_gguf_weight(w->data, types[i].type, spec.experts, spec.n, spec.k);
    if (EXPECT_OK(problem_invoke(&a, &test_context, NULL))) expect_right(&p);
    problem_free(&p);
  }
  begin(FFN_Q8_0);
  REFUSED_AS(FFN_UNSUPPORTED, *w = ffn_gguf_weight(w->data, 9, 1, N, K), "weight: expected a format that ffnkit has");
  REFUSED(*w = ffn_gguf_weight(w->data, UINT32_MAX - 239, 1, N, K), "weight: expected dtype");  // plus 256 is FFN_INT4
  problem_free(&subject);
}
