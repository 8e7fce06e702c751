#include "tests/c/quantized_specs.h"

ffn_dtype next_format(ffn_dtype format) {
  for (format = format ? format + 1 : FFN_INT4; format < FFN_DTYPE_LIMIT; format++)
    if (ffn_dtype_name(format, NULL)) return format;
  return 0;
}

int64_t whole_blocks(ffn_dtype format, int64_t columns) {
  ffn_pack pack = {1, 1, 1};
  if (format && !has_scales_apart(format)) ffn_dtype_name(format, &pack);
  return (columns + pack.columns - 1) / pack.columns * pack.columns;
}

static problem_spec in_whole_blocks(problem_spec s) {
  s.k = whole_blocks(s.quantized[0].format, whole_blocks(s.quantized[1].format, s.k));
  if (s.ungated) s.quantized[1] = s.quantized[0];
  if (problem_has_down(&s)) s.n = whole_blocks(s.quantized[2].format, s.n);
  return s;
}

problem_spec quantized_spec(operation op, ffn_dtype format, int64_t m, int64_t n, int64_t k) {
  problem_spec s = {.op = op, .dtype = FFN_FLOAT32, .m = m, .n = n, .k = k, .down_rows = 24, .experts = 3, .top_k = 2};
  for (int i = 0; i < 3; i++) s.quantized[i] = (weight_spec){.format = format, .has_tensor_scale = true};
  return in_whole_blocks(s);
}

weight_spec random_weight_spec(uint64_t *state, ffn_dtype format) {
  weight_spec w = {.format = format};
  w.scale_dtype = (ffn_dtype)PICK(state, FFN_FLOAT32, FFN_FLOAT16, FFN_BFLOAT16, FFN_E8M0);
  w.zeros_dtype = (ffn_dtype)PICK(state, 0, 0, FFN_INT32, FFN_INT8);
  w.block_columns = PICK(state, 0, 0, 0, 16, 32, 64, 128, 256, 24, 96, WHOLE, WHOLE);
  w.block_rows = PICK(state, 0, 0, 0, 0, 1, 5, 128, WHOLE);
  w.has_order = one_in(state, 8);
  w.has_tensor_scale = one_in(state, 2);
  w.permutation = one_in(state, 5) ? PERMUTED : UNPERMUTED;
  w.first_row = PICK(state, 0, 0, 0, 0, 3, 8, 125);
  w.row_step = PICK(state, 0, 0, 0, 0, 0, 2, 3);
  return w;
}

static weight_spec another_weight(uint64_t *state, weight_spec gate) {
  if (one_in(state, 2)) return gate;
  ffn_dtype format = 0;
  for (int64_t steps = random_between(state, 0, 30); steps > 0; steps--) format = next_format(format);
  return random_weight_spec(state, one_in(state, 8) ? 0 : format);
}

problem_spec random_quantized_spec(uint64_t *state, ffn_dtype format) {
  const int64_t op = PICK(state, OP_LINEAR, OP_LINEAR, OP_GATED_LINEAR, OP_GATED_LINEAR, OP_MLP, OP_GROUPED_LINEAR,
                          OP_MOE, OP_MOE_BLOCK);
  problem_spec s = random_spec(state, (operation)op);
  s.n = s.n % 80 + 1;
  s.down_rows = s.down_rows % 40 + 1;
  if (s.experts > 6) s.experts = 6, s.top_k = 2;
  if (s.m > 40 && !one_in(state, 4)) s.m = s.m % 40 + 1;
  if (one_in(state, 2)) s.k = (s.k + 127) / 128 * 128;
  if (one_in(state, 2)) s.layout = (weight_layout)PICK(state, LAYOUT_SEPARATE, LAYOUT_STACKED, LAYOUT_INTERLEAVED);
  if (one_in(state, 2)) s.x_rounding = x_rounding_on(test_context.max_tier);
  // Whole numbers would overflow a float16 hidden layer, and an infinite one has no bounds.
  if (s.dtype == FFN_FLOAT16 && op != OP_LINEAR && op != OP_GROUPED_LINEAR) s.integers = false;

  weight_spec *gate = &s.quantized[0], *up = &s.quantized[1];
  *gate = random_weight_spec(state, format);
  *up = another_weight(state, *gate);
  s.quantized[2] = another_weight(state, *gate);
  if (gate->permutation)
    up->permutation = (permutation_kind)PICK(state, UNPERMUTED, PERMUTED, PERMUTED_BY_GATES_ARRAY,
                                             PERMUTED_BY_GATES_ARRAY, PERMUTED_BY_GATES_VALUES);
  if (op != OP_LINEAR && op != OP_GROUPED_LINEAR && up->format != format && one_in(state, 4)) {
    const weight_spec first = *gate;
    *gate = *up;
    *up = first;
    if (gate->permutation) gate->permutation = PERMUTED;
  }
  return in_whole_blocks(s);
}

static bool gaps_are_poisoned(const buffer *b, const ffn_matrix *m) {
  const int64_t bytes = element_bytes(m->dtype);
  for (int64_t row = 0; row < m->rows; row++)
    for (int64_t i = (row * m->row_stride + m->columns) * bytes; i < (row + 1) * m->row_stride * bytes; i++)
      if ((unsigned char)b->host[i] != POISON) return false;
  return buffer_guards_intact(b);
}

void test_dequantize(problem_spec spec) {
  if (!test_next_case()) return;
  spec.seed += test_case_number();
  problem p = problem_new(test_context.device, spec);
  problem_arguments arguments;
  problem_fill_arguments(&p, &arguments);
  const ffn_weight *weight = &arguments.weights[GATE];
  ffn_matrix out = {NULL, p.spec.out_dtype, 0, weight->experts * spec.n, spec.k, spec.k + spec.padding};
  buffer memory = buffer_new(test_context.device, (size_t)(out.rows * out.row_stride * element_bytes(out.dtype)));
  out.data = memory.data;
  EXPECT_OK(ffn_dequantize(&test_context, &(ffn_dequantize_args){sizeof(ffn_dequantize_args), 0, weight, out}));

  buffer_download(&memory);
  out.data = memory.host;
  char description[DESCRIPTION_BYTES];
  problem_describe(&p.spec, description, sizeof description);
  const char *fault = problem_check_dequantized(&p, &out);
  EXPECT_THAT(!fault, "%s\n  %s", fault ? fault : "", description);
  EXPECT(gaps_are_poisoned(&memory, &out));
  buffer_free(&memory);
  problem_free(&p);
}
