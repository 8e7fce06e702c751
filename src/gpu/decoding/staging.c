#include "gpu/decoding/staging.h"

#include "core/decode.h"
#include "core/error.h"
#include "gpu/runtime/cuda/driver.h"

// One part of a weight, with its strides in bytes.
typedef struct {
  const char *data;
  int64_t expert_bytes, line_bytes, rows_in_a_line;
  int64_t unit_columns, unit_bytes;
  bool dense;
} array;

static int count_parts(const ffn_weight_view *w) { return w->zeros.data ? 3 : w->scales.data ? 2 : 1; }

static int multiple_of(const ffn_weight_view *w) { return (int)ffn_max(ffn_row_of(w->format).pack.columns, FFN_RUN); }

static bool is_swizzled(const ffn_weight_view *w, int part) { return part == FFN_CODES && w->scales.data; }

int ffn_segment_multiple(const ffn_product *p) {
  const ffn_weight_view *w = &p->weight[0];
  return is_swizzled(w, FFN_CODES) ? FFN_LINE_BYTES * FFN_RUN / (int)ffn_format_bytes(w->format, FFN_RUN)
                                   : multiple_of(w);
}

static array array_of(const ffn_weight_view *w, int part) {
  if (part == FFN_CODES) {
    const ffn_pack pack = ffn_row_of(w->format).pack;
    const int columns = multiple_of(w);
    return (array){w->data,
                   w->expert_stride,
                   w->row_stride,
                   1,
                   columns,
                   ffn_format_bytes(w->format, columns),
                   w->column_stride == pack.bytes};
  }
  const ffn_array *a = part == FFN_SCALES ? &w->scales : &w->zeros;
  const int64_t bytes = ffn_element_bytes(a->dtype);
  const int64_t rows = w->block_rows * (part == FFN_ZEROS ? ffn_zeros_in_an_element(w->format, a->dtype) : 1);
  return (array){a->data, a->expert_stride * bytes, a->row_stride * bytes, rows, w->block_columns,
                 bytes,   a->column_stride == 1};
}

// The largest power of two, up to a chunk, that divides the address of every line and `offset`.
static int alignment_of(array a, int64_t offset) {
  const uintptr_t bits = (uintptr_t)a.data | (uintptr_t)(a.expert_bytes | a.line_bytes | offset | FFN_CHUNK_BYTES);
  return (int)(bits & -bits);
}

// For values below `limit`.
static ffn_divisor divisor_of(int64_t divisor, int64_t limit) {
  return (ffn_divisor){divisor >= limit ? 0 : (uint32_t)ffn_ceil_div(INT64_C(1) << 31, divisor)};
}

static bool divides_exactly(int64_t divisor, int64_t limit) {
  return divisor >= limit || (divisor & (divisor - 1)) == 0 || divisor * limit <= INT64_C(1) << 31;
}

static int64_t stored_rows(const ffn_product *p, const ffn_weight_view *w) { return ffn_stored_row(w, p->n - 1) + 1; }

// ---- The choice of a decoder ----

static bool can_stage(const ffn_product *p, const ffn_weight_view *w) {
  if (w->order.data || w->permutation.data || ffn_max(stored_rows(p, w), w->row_step) > FFN_MAX_TILED_SIZE)
    return false;
  for (int part = 0; part < count_parts(w); part++) {
    const array a = array_of(w, part);
    if (!a.dense || a.expert_bytes < 0 || a.line_bytes < 0 || a.line_bytes > INT32_MAX) return false;
    if (!divides_exactly(a.rows_in_a_line, stored_rows(p, w)) || !divides_exactly(a.unit_columns, p->k)) return false;
  }
  return true;
}

static bool are_alike(const ffn_weight_view *a, const ffn_weight_view *b) {
  return a->format.code == b->format.code && a->scales.dtype == b->scales.dtype && a->zeros.dtype == b->zeros.dtype &&
         a->block_columns == b->block_columns;
}

typedef struct {
  ffn_format_code format;
  int columns, turn;
  ffn_zeros_use zeros;
  int alignment, loops;
} decoder_row;

#define DECODER_ROW(NAME, FORMAT, columns, turn, zeros, alignment, loops, ...) \
  {FFN_FORMAT_##FORMAT, columns, turn, zeros, alignment, loops},
static const decoder_row decoders[] = {FFN_DECODERS(DECODER_ROW)};

static bool reads(const decoder_row *decoder, const ffn_weight_view *w) {
  const ffn_format_code format = w->format.code == FFN_FORMAT_INT8_PACKED ? FFN_FORMAT_INT8 : w->format.code;
  if (decoder->format != format || alignment_of(array_of(w, FFN_CODES), 0) < decoder->alignment) return false;
  if (decoder->zeros == (w->zeros.data ? FFN_NO_ZEROS : FFN_NEEDS_ZEROS)) return false;
  if (format == FFN_FORMAT_MXFP4 || format == FFN_FORMAT_NVFP4) return w->block_columns == decoder->columns;
  return !w->scales.data || w->groups == 1 || w->block_columns % decoder->columns == 0;
}

ffn_decoder ffn_choose_decoder(const ffn_product *p, int loop) {
  const ffn_weight_view *first = &p->weight[0], *last = ffn_last_weight(p);
  if (ffn_native_dtype(first->format) || !are_alike(first, last) || p->x_dtype == FFN_FLOAT32) return FFN_NO_DECODER;
  if (p->k == 0 || p->k % FFN_RUN || ffn_max(p->m, p->k) > FFN_MAX_TILED_SIZE) return FFN_NO_DECODER;
  if (p->x.column_stride != 1 || !ffn_has_tidy_runs(p->x.data, p->k, p->x.row_stride)) return FFN_NO_DECODER;
  if (p->x.row_stride >= FFN_MAX_GATHER_STRIDE || !can_stage(p, first) || !can_stage(p, last)) return FFN_NO_DECODER;
  for (const decoder_row *row = decoders; row < decoders + FFN_NO_DECODER; row++) {
    if (!(row->loops & loop) || (loop == FFN_IN_FEW_TOKENS && p->k % row->turn)) continue;
    if (reads(row, first) && reads(row, last)) return (ffn_decoder)(row - decoders);
  }
  return FFN_NO_DECODER;
}

int ffn_decoder_turn(ffn_decoder decoder) { return decoders[decoder].turn; }

// ---- The layout of a stage ----

typedef struct {
  int slack, chunks;
  bool swizzled;
} window;

static window window_of(const ffn_product *p, int part, int segment) {
  const array first = array_of(&p->weight[0], part), last = array_of(ffn_last_weight(p), part);
  const int64_t columns = first.unit_columns, all_units = ffn_ceil_div(p->k, columns);
  const bool straddles = segment % columns != 0 && columns % segment != 0;
  const int64_t units = ffn_min(ffn_ceil_div(segment, columns) + straddles, all_units);
  const int64_t advance = segment >= p->k || all_units == 1 ? 0 : segment % columns ? 1 : units;
  const int alignment =
      (int)ffn_min(alignment_of(first, advance * first.unit_bytes), alignment_of(last, advance * first.unit_bytes));
  const int slack = FFN_CHUNK_BYTES - alignment;
  return (window){slack, (int)ffn_ceil_div(units * first.unit_bytes + slack, FFN_CHUNK_BYTES),
                  is_swizzled(&p->weight[0], part)};
}

static int pitch_of(window room) { return room.swizzled ? FFN_LINE_BYTES : (room.chunks | 1) * FFN_CHUNK_BYTES; }

static int line_pitch(ffn_stage_size size) {
  return (int)ffn_round_up((int64_t)size.half_rows * FFN_LINE_BYTES, FFN_SWIZZLE_PERIOD);
}

// The copy engine wants its boxes to start on a line.
static int half_bytes(window room, ffn_stage_size size) {
  if (room.swizzled) return (int)ffn_ceil_div(room.chunks, FFN_LINE_BYTES / FFN_CHUNK_BYTES) * line_pitch(size);
  return (int)ffn_round_up((int64_t)size.half_rows * pitch_of(room), FFN_LINE_BYTES);
}

int ffn_staged_bytes(const ffn_product *p, ffn_stage_size size) {
  int bytes = 0;
  for (int part = 0; part < count_parts(&p->weight[0]); part++)
    bytes += 2 * half_bytes(window_of(p, part, size.segment), size);
  return (int)ffn_round_up(bytes, FFN_SWIZZLE_PERIOD);
}

static ffn_part_source source_of(const ffn_product *p, const ffn_weight_view *w, int part) {
  const array a = array_of(w, part);
  const char *last_expert = a.data + ffn_max(p->groups.experts - 1, 0) * a.expert_bytes;
  const char *last_line = last_expert + (stored_rows(p, w) - 1) / a.rows_in_a_line * a.line_bytes;
  return (ffn_part_source){.data = a.data,
                           .begin = a.data + w->first_row / a.rows_in_a_line * a.line_bytes,
                           .end = last_line + ffn_ceil_div(p->k, a.unit_columns) * a.unit_bytes,
                           .expert_bytes = a.expert_bytes,
                           .line_bytes = (uint32_t)a.line_bytes,
                           .rows_in_a_line = divisor_of(a.rows_in_a_line, stored_rows(p, w))};
}

static bool fits_boxes(const ffn_product *p, const ffn_weight_view *w) {
  const array codes = array_of(w, FFN_CODES);
  const int64_t row_bytes = ffn_format_bytes(w->format, p->k), experts = p->groups.experts > 1 ? codes.expert_bytes : 1;
  return alignment_of(codes, row_bytes) == FFN_CHUNK_BYTES && (codes.line_bytes >= row_bytes || p->n == 1) &&
         experts > 0 && ffn_max(codes.line_bytes * w->row_step, experts) < FFN_MAX_COPY_STRIDE;
}

bool ffn_has_boxes(const ffn_product *p) { return fits_boxes(p, &p->weight[0]) && fits_boxes(p, ffn_last_weight(p)); }

int ffn_longest_boxed_segment(const ffn_product *p) {
  const array codes = array_of(&p->weight[0], FFN_CODES);
  return (int)((FFN_MAX_BOX_PITCH - 3 * FFN_CHUNK_BYTES) / codes.unit_bytes * codes.unit_columns);
}

// Each box costs its producer time. So where swizzled rows are whole lines, one box takes all of a stage's.
static int lines_in_a_box(const ffn_product *p, ffn_stage_size size) {
  const int64_t row_bytes = ffn_format_bytes(p->weight[0].format, p->k);
  if (!is_swizzled(&p->weight[0], FFN_CODES) || row_bytes % FFN_LINE_BYTES || size.half_rows % 8) return 1;
  return (int)ffn_ceil_div(ffn_min(ffn_format_bytes(p->weight[0].format, size.segment), row_bytes), FFN_LINE_BYTES);
}

// As [experts][lines][rows][elements], where a row is one line unless a box has several. A box is as wide as the pitch,
// so it pads rows with the bytes that follow them.
static bool map_codes(CUtensorMap *map, const ffn_product *p, const ffn_weight_view *w, const ffn_staging *staging,
                      int rows) {
  const int64_t row_bytes = ffn_format_bytes(w->format, p->k), experts = ffn_max(p->groups.experts, 1);
  const int64_t row_stride = ffn_max(w->row_stride * w->row_step, row_bytes);
  const int64_t line_bytes = staging->box_lines > 1 ? FFN_LINE_BYTES : row_bytes;
  const cuuint64_t sizes[] = {(cuuint64_t)line_bytes / FFN_BOX_ELEMENT_BYTES, (cuuint64_t)p->n,
                              (cuuint64_t)(row_bytes / line_bytes), (cuuint64_t)experts};
  const cuuint64_t strides[] = {(cuuint64_t)row_stride, (cuuint64_t)line_bytes,
                                (cuuint64_t)(experts > 1 ? w->expert_stride : row_stride)};
  const cuuint32_t box[] = {staging->parts[FFN_CODES].pitch / FFN_BOX_ELEMENT_BYTES, (cuuint32_t)rows,
                            (cuuint32_t)staging->box_lines, 1};
  const CUtensorMapSwizzle swizzle =
      is_swizzled(w, FFN_CODES) ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  return ffn_driver.cuTensorMapEncodeTiled(
             map, CU_TENSOR_MAP_DATA_TYPE_UINT64, 4, (char *)w->data + w->first_row * w->row_stride, sizes, strides,
             box, (cuuint32_t[]){1, 1, 1, 1}, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

ffn_status ffn_plan_staging(const ffn_product *p, ffn_decoder decoder, ffn_stage_size size, bool in_boxes,
                            ffn_staging *staging) {
  enum { LANES = 32 };
  const ffn_weight_view *halves[] = {&p->weight[0], ffn_last_weight(p)}, *w = halves[0];
  const int zeros_in_a_word = w->zeros.data ? ffn_zeros_in_an_element(w->format, w->zeros.dtype) : 1;
  *staging = (ffn_staging){.decoder = decoder,
                           .part_count = count_parts(w),
                           .scale_dtype = w->scales.dtype,
                           .scale_high_bytes = w->scales.dtype == FFN_FLOAT32 ? 2 : 0,
                           .code_offset = w->format.code == FFN_FORMAT_INT8_PACKED ? 128 : 0,
                           .zero_offset = w->zeros.dtype == FFN_INT32 ? 128 : 0,
                           .zeros_in_a_word = (uint32_t)zeros_in_a_word,
                           .zero_bits = (uint32_t)(32 / zeros_in_a_word)};
  for (int half = 0; half < 2; half++) {
    staging->first_row[half] = (uint32_t)halves[half]->first_row;
    staging->row_step[half] = (uint32_t)halves[half]->row_step;
  }
  for (int part = 0, offset = 0; part < staging->part_count; part++) {
    const array a = array_of(w, part);
    const window room = window_of(p, part, size.segment);
    const int lanes = (int)ffn_min(room.chunks, LANES);
    const int64_t line_bytes = ffn_ceil_div(p->k, a.unit_columns) * a.unit_bytes;
    staging->parts[part] = (ffn_part){.unit_columns = divisor_of(a.unit_columns, p->k),
                                      .unit_bytes = (uint32_t)a.unit_bytes,
                                      .halves = {(uint32_t)offset, (uint32_t)(offset + half_bytes(room, size))},
                                      .pitch = (uint32_t)pitch_of(room),
                                      .line_pitch = (uint32_t)(room.swizzled ? line_pitch(size) : FFN_LINE_BYTES),
                                      .swizzle = room.swizzled ? FFN_LINE_BYTES - FFN_CHUNK_BYTES : 0,
                                      .slack = (uint32_t)room.slack,
                                      .lanes = (uint32_t)lanes,
                                      .rows_at_once = (uint32_t)(LANES / lanes),
                                      .by_lanes = divisor_of(lanes, LANES),
                                      .in_whole_chunks = room.slack == 0 && line_bytes % FFN_CHUNK_BYTES == 0};
    for (int half = 0; half < 2; half++) staging->sources[half][part] = source_of(p, halves[half], part);
    offset += 2 * half_bytes(room, size);
  }
  if (!in_boxes) return FFN_OK;

  staging->box_lines = lines_in_a_box(p, size);
  staging->box_bytes = staging->box_lines * size.half_rows * (int)staging->parts[FFN_CODES].pitch;
  bool mapped = map_codes(&staging->boxes[0], p, w, staging, size.half_rows);
  staging->boxes[1] = staging->boxes[0];
  if (p->paired) mapped &= map_codes(&staging->boxes[1], p, halves[1], staging, size.half_rows);
  return mapped ? FFN_OK : ffn_fail(FFN_DEVICE_ERROR, "could not describe a weight to the GPU's copy engine");
}
