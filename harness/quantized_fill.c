// Fills quantised weights with seeded bytes, and then makes their scales sensible.
#include <math.h>
#include <string.h>

#include "harness/quantized.h"
#include "harness/random.h"
#include "harness/routing.h"

// What has to be known of a pack to fill it. Positions count bytes, and are all zero if it holds only codes.
typedef struct {
  ffn_dtype format;
  double typical_value;  // of random codes under a scale of 1
  int first_code, end_of_codes, first_scale, scale_count;
} anatomy;

static const anatomy anatomies[] = {
    {FFN_INT4, 6, 0, 0, 0, 0},        {FFN_INT8, 80, 0, 0, 0, 0},       {FFN_INT8_PACKED, 80, 0, 0, 0, 0},
    {FFN_GPTQ, 6, 0, 0, 0, 0},        {FFN_GPTQ_V2, 6, 0, 0, 0, 0},     {FFN_AWQ, 6, 0, 0, 0, 0},
    {FFN_FP8, 100, 0, 0, 0, 0},       {FFN_MXFP4, 3, 0, 0, 0, 0},       {FFN_NVFP4, 3, 0, 0, 0, 0},
    {FFN_NF4, 0.5, 0, 0, 0, 0},       {FFN_Q4_0, 5, 2, 18, 0, 1},       {FFN_Q4_1, 9, 4, 20, 0, 2},
    {FFN_Q5_0, 9, 2, 22, 0, 1},       {FFN_Q5_1, 18, 4, 24, 0, 2},      {FFN_Q8_0, 74, 2, 34, 0, 1},
    {FFN_Q2_K, 18, 16, 80, 80, 2},    {FFN_Q3_K, 43, 0, 96, 108, 1},    {FFN_Q4_K, 320, 16, 144, 0, 2},
    {FFN_Q5_K, 660, 16, 176, 0, 2},   {FFN_Q6_K, 1400, 0, 192, 208, 1}, {FFN_IQ4_NL, 67, 2, 18, 0, 1},
    {FFN_IQ4_XS, 1200, 8, 136, 0, 1}, {FFN_GGUF_MXFP4, 3, 1, 17, 0, 1},
};

static const anatomy *anatomy_of(ffn_dtype format) {
  for (size_t i = 0; i < sizeof anatomies / sizeof *anatomies; i++)
    if (anatomies[i].format == format) return &anatomies[i];
  die("the harness cannot fill a weight in the format %d", format);
}

typedef struct {
  const problem_spec *spec;
  const weight_spec *weight;
  const anatomy *anatomy;
  double typical_scale;
  uint64_t state;
} filler;

static void fill_with_random_bytes(uint8_t *bytes, int64_t count, uint64_t *state) {
  for (; count >= 8; count -= 8, bytes += 8) memcpy(bytes, &(uint64_t){random_bits(state)}, 8);
  for (int64_t i = 0; i < count; i++) bytes[i] = (uint8_t)random_bits(state);
}

static uint8_t finite_e4m3(uint8_t byte) { return (byte & 127) == 127 ? byte - 1 : byte; }

static double random_scale(filler *f) {
  const uint64_t bits = random_bits(&f->state);
  const double size =
      f->spec->integers ? (bits & 6 ? 1 : 2) : f->typical_scale * (0.5 + (double)(bits >> 11) * 0x1p-53);
  return bits & 1 ? -size : size;
}

static ffn_dtype inner_scale_dtype(ffn_dtype format) { return format == FFN_GGUF_MXFP4 ? FFN_E8M0 : FFN_FLOAT16; }

static void write_scale(ffn_dtype dtype, uint8_t *to, double value) {
  if (dtype == FFN_E8M0) {
    *to = (uint8_t)(128 + ilogb(value));  // the next power of two, so that E2M1's halves become whole
    return;
  }
  float element = 0;  // since a block may lie at any address
  write_element(dtype, &element, 0, value);
  memcpy(to, &element, (size_t)element_bytes(dtype));
}

// ±2 or ±4 for whole numbers, and else small unless a tensor scale makes it so.
static uint8_t random_e4m3_scale(filler *f) {
  const uint8_t byte = (uint8_t)random_bits(&f->state);
  return f->spec->integers ? 0x40 | (byte & 0x88) : f->weight->has_tensor_scale ? finite_e4m3(byte) : byte & 0x8f;
}

static void settle_pack(filler *f, uint8_t *pack, int64_t bytes, int64_t row) {
  // Between them, these are the lowest and the highest code of every format.
  static const uint8_t extremes[] = {0xff, 0x00, 0x7f, 0x80, 0x77};
  const anatomy *a = f->anatomy;
  if (f->spec->codes == CODES_EXTREME)
    memset(pack + a->first_code, extremes[row % 5],
           (size_t)((a->scale_count ? a->end_of_codes : bytes) - a->first_code));
  if (a->format == FFN_FP8) {
    *pack = finite_e4m3(*pack);
    while (f->spec->integers && !is_whole(e4m3_value(*pack))) *pack = (uint8_t)random_bits(&f->state);
  }
  for (int i = 0; i < a->scale_count; i++)
    write_scale(inner_scale_dtype(a->format), pack + a->first_scale + 2 * i, random_scale(f));
}

static void settle_element(filler *f, weight_part array, const part_layout *a, uint8_t *element, int64_t row) {
  if (array == DATA) settle_pack(f, element, a->element_bytes, row);
  if (array == SCALES && a->dtype == FFN_FP8) *element = random_e4m3_scale(f);
  if (array == SCALES && a->dtype != FFN_FP8) write_scale(a->dtype, element, random_scale(f));
  if (array == TENSOR_SCALE) write_element(FFN_FLOAT32, element, 0, random_scale(f) / (f->spec->integers ? 1 : 100));
}

static void fill_array(filler *f, const problem *p, role which, weight_part array, int64_t expert) {
  const part_layout *a = &p->quantized[which].parts[array];
  const bool by_rows = !is_stored_transposed(f->weight->format);  // follow the usual order in memory
  const int64_t lines = by_rows ? a->rows : a->columns, length = by_rows ? a->columns : a->rows;
  const int64_t step = by_rows ? a->column_stride : a->row_stride;
  const bool is_dense = step == a->element_bytes;
  for (int64_t line = 0; line < lines; line++) {
    uint8_t *first = quantized_element(p, which, array, expert, by_rows ? line : 0, by_rows ? 0 : line);
    for (int64_t i = 0; i < (is_dense ? 1 : length); i++)
      fill_with_random_bytes(first + i * step, (is_dense ? length : 1) * a->element_bytes, &f->state);
    for (int64_t i = 0; i < length && f->spec->codes != CODES_AND_SCALES_RANDOM; i++)
      settle_element(f, array, a, first + i * step, by_rows ? line : i);
  }
}

// 0, 1, 2 and so on, `repeats` of each, in a random order.
static void fill_shuffled(const problem *p, role which, weight_part array, int64_t expert, int64_t repeats,
                          uint64_t state) {
  int32_t *list = (int32_t *)quantized_element(p, which, array, expert, 0, 0);
  for (int64_t i = 0; i < p->tensors[which].columns; i++) {
    const int64_t other = random_between(&state, 0, i);
    list[i] = list[other];
    list[other] = (int32_t)(i / repeats);
  }
}

void quantized_fill(const problem *p, role which) {
  const tensor *t = &p->tensors[which];
  const quantized_weight *w = &p->quantized[which];
  if (t->home != which || t->rows == 0 || t->columns == 0) return;
  filler f = {&p->spec, &w->spec, anatomy_of(t->dtype), .state = p->spec.seed * ROLE_COUNT + which};
  f.typical_scale = 1 / (sqrt((double)t->columns) * f.anatomy->typical_value);
  const role permutes_like = w->spec.permutation == PERMUTED_BY_GATES_VALUES ? GATE : which;
  for (int64_t expert = 0; expert < t->experts; expert++) {
    for (weight_part array = DATA; array <= TENSOR_SCALE && !routing_avoids(&p->spec, expert); array++)
      fill_array(&f, p, which, array, expert);
    if (w->buffers[ORDER].bytes) fill_shuffled(p, which, ORDER, expert, w->spec.block_columns, random_bits(&f.state));
    if (w->buffers[PERMUTATION].bytes)
      fill_shuffled(p, which, PERMUTATION, expert, 1,
                    (p->spec.seed * FFN_MAX_EXPERTS + (uint64_t)expert) * 4 + permutes_like);
  }
  quantized_upload(p, which);
}

void quantized_set_scale(const problem *p, role which, int64_t stored_row, int64_t column, double value) {
  const weight_spec *w = &p->quantized[which].spec;
  if (!has_scales_apart(w->format)) {
    ffn_pack block;
    ffn_dtype_name(w->format, &block);
    uint8_t *pack = quantized_element(p, which, DATA, 0, stored_row, column / block.columns);
    write_scale(inner_scale_dtype(w->format), pack + anatomy_of(w->format)->first_scale, value);
    return;
  }
  uint8_t *scale = quantized_element(p, which, SCALES, 0, stored_row / w->block_rows, column / w->block_columns);
  if (w->scale_dtype == FFN_FP8)
    *scale = isnan(value) ? 0x7f : 0x7e;
  else
    write_scale(w->scale_dtype, scale, value);
}
