// Gives a band's units the scales and zero points that lie in arrays of their own.
//
// Usually 16 bytes of each row hold all that one or more units need, and one shuffle takes them to their lanes.
// Whatever cannot be read so is looked up one by one.
#include "core/decode.h"
#include "cpu/kernels/quantized/unit.h"

// How an array is read by quads.
typedef struct {
  const uint8_t *corner;       // of its row 0
  int64_t pitch, step, ahead;  // bytes to its next row, to the next unit, and to what is prefetched
  int sharing_bits;            // 2^this stored rows have one row of it
  bool whole_units;            // each takes one element, so that a shuffle serves four
  int64_t units_in_a_quad;     // a power of two
  words elements[2];           // which of a quad's goes to each lane, for either half
} reading;

FFN_INLINE bool is_power_of_two(int64_t count) { return (count & (count - 1)) == 0; }

// False if a quad would not hold a unit's elements, or would reach outside the array.
FFN_INLINE bool plan_reading(ffn_dtype dtype, const band *b, const ffn_array *array, int64_t sharing, reading *r) {
  const ffn_weight_view *weight = b->weight;
  const bool varies = weight->groups > 1;
  const int64_t block = varies ? weight->block_columns : UNIT, bytes = ffn_element_bytes(dtype);
  if (array->column_stride != 1 || block > UNIT || block < 8 * bytes) return false;
  if (!is_power_of_two(block) || !is_power_of_two(sharing)) return false;

  const int block_bits = __builtin_ctzll((uint64_t)block);
  const int64_t first = varies ? b->corner.column >> block_bits : 0, step = varies ? UNIT >> block_bits : 0;
  r->corner = ffn_array_element(array, b->corner.expert, 0, first);
  r->pitch = array->row_stride * bytes;
  r->step = step * bytes;
  r->ahead = ffn_max(b->rows_to_next * weight->row_step * r->pitch, SCALES_AHEAD_BYTES);
  r->sharing_bits = __builtin_ctzll((uint64_t)sharing);
  r->whole_units = block == UNIT;
  r->elements[0] = r->whole_units ? lane_numbers() * (uint32_t)varies : lane_numbers() * 32 >> block_bits;
  r->elements[1] = r->whole_units ? r->elements[0] : (lane_numbers() * 32 + 16) >> block_bits;

  r->units_in_a_quad = r->whole_units ? 4 : block / (8 * bytes);

  const int64_t last_read = (b->columns - 1) / UNIT & -r->units_in_a_quad;
  const int64_t excess = first + last_read * step + 16 / bytes - weight->groups;
  const int64_t later_rows = (b->n - 1 - b->last_row) * weight->row_step;  // stored ones
  return excess <= 0 ||
         (array->row_stride == weight->groups && (later_rows >> r->sharing_bits) * weight->groups >= excess);
}

// Follows the quads that are read along one vector's rows.
typedef struct {
  const uint8_t *rows[QUADS];
  words quad, control;
} cursor;

FFN_INLINE cursor cursor_for(const band *b, const reading *r, int vector) {
  cursor at = {0};
  UNROLL
  for (int q = 0; q < QUADS; q++) {
    at.rows[q] = r->corner + (b->stored_rows[vector * QUADS + q] >> r->sharing_bits) * r->pitch;
    prefetch_stream(b->streams_to_l1, at.rows[q] + r->ahead);
  }
  return at;
}

// The shuffle that puts each lane's element where widen_scales wants it.
FFN_INLINE words control_for(ffn_dtype dtype, words elements) {
  const words pairs = (elements * 0x0202U + 0x0100U) & 0xffffU, high_bytes = elements << 8 | 0x80U;
  const words to_front = quad_of(0x05040100, 0x0d0c0908, 0x80808080, 0x80808080);
  switch (dtype) {
    case FFN_BFLOAT16: return pairs << 16 | 0x8080U;
    case FFN_FLOAT16: return quad_shuffle(pairs, to_front);
    case FFN_FP8: return quad_shuffle(high_bytes, to_front);
    case FFN_E8M0:
    case FFN_INT8: return elements | 0x80808000U;
    default: return elements * 0x04040404U + 0x03020100U;
  }
}

// As ffn_scale_at.
FFN_INLINE vec widen_scales(ffn_dtype dtype, words placed, float tensor_scale) {
  if (dtype == FFN_FLOAT16) return quad_float16s(placed, false);
  if (dtype == FFN_E8M0) return half_of_e8m0(placed);
  if (dtype != FFN_FP8) return (vec)placed;
  return quad_float16s(float16s_of_e4m3(placed), false) * vec_splat(256) * vec_splat(tensor_scale) * vec_splat(0.5F);
}

// Stores the lanes in a field of one unit or, for whole units, one lane each in that field of up to `count` units.
FFN_INLINE void hand_out(words values, bool whole_units, int64_t count, void *field) {
  if (!whole_units) memcpy(field, &values, sizeof values);
  UNROLL
  for (uint32_t j = 0; j < 4; j++) {
    const vec spread = quad_spread((vec)values, j);
    if (whole_units && j < count)
      memcpy((char *)field + (size_t)j * BAND_VECTORS * sizeof(unit), &spread, sizeof spread);
  }
}

// Unit u's elements, or those of four whole units, as `control` places a quad's first. Calls go along the row.
FFN_INLINE words take_elements(const reading *r, cursor *at, words control, int64_t u) {
  if ((u & (r->units_in_a_quad - 1)) == 0) {
    at->quad = quad_load(at->rows, u * r->step);
    at->control = control;
  }
  const words placed = quad_shuffle(at->quad, at->control);
  at->control += every_byte((uint32_t)r->step);  // which leaves the top bit of those that stand for zero
  return placed;
}

FFN_INLINE bool read_scales_as(ffn_dtype dtype, const band *b) {
  reading r;
  if (!plan_reading(dtype, b, &b->weight->scales, b->weight->block_rows, &r)) return false;
  const int64_t units = ffn_ceil_div(b->columns, UNIT), together = r.whole_units ? 4 : 1;
  const float tensor_scale = ffn_tensor_scale(b->weight, b->corner.expert);
  for (int half = 0; half <= b->unpacking.fine; half++) {
    const words control = control_for(dtype, r.elements[half]);
    for (int vector = 0; vector < b->vectors; vector++) {
      cursor at = cursor_for(b, &r, vector);
      unit *out = b->units + vector;
      for (int64_t u = 0; u < units; u += together, out += together * BAND_VECTORS) {
        const vec scales = widen_scales(dtype, take_elements(&r, &at, control, u), tensor_scale);
        hand_out((words)scales, r.whole_units, units - u, &out->scale[half]);
      }
    }
  }
  return true;
}

static bool read_scales(const band *b) {
  const ffn_dtype dtype = b->weight->scales.dtype;
  if (dtype == FFN_E8M0) return b->weight->format.code == FFN_FORMAT_MXFP4 && read_scales_as(FFN_E8M0, b);
  return dtype == FFN_FP8 ? read_scales_as(FFN_FP8, b) : WITH_DTYPE(read_scales_as, dtype, b);
}

FFN_INLINE bool read_zeros_as(ffn_dtype dtype, const band *b) {
  reading r;
  const int sharing = ffn_zeros_in_an_element(b->weight->format, dtype);
  if (!plan_reading(dtype, b, &b->weight->zeros, sharing, &r)) return false;
  const int64_t units = ffn_ceil_div(b->columns, UNIT), together = r.whole_units ? 4 : 1;
  const uint32_t centre = b->unpacking.centre, flip = dtype == FFN_INT8 ? 128 : 0, bits = sharing == 8 ? 4 : 8;

  for (int half = 0; half <= b->unpacking.fine; half++) {
    const words control = control_for(dtype, r.elements[half]);
    for (int vector = 0; vector < b->vectors; vector++) {
      cursor at = cursor_for(b, &r, vector);
      words shifts = {0};
      UNROLL
      for (int q = 0; q < QUADS; q++)
        shifts =
            words_select((words)(quad_numbers() == (uint32_t)q),
                         (words){0} + (uint32_t)(b->stored_rows[vector * QUADS + q] & (sharing - 1)) * bits, shifts);
      unit *out = b->units + vector;
      for (int64_t u = 0; u < units; u += together, out += together * BAND_VECTORS) {
        const words codes = (take_elements(&r, &at, control, u) >> shifts & (2 * centre - 1)) ^ flip;
        hand_out(quad_shuffle(codes, lane_numbers() * 0x04040404U), r.whole_units, units - u, &out->zero[half]);
        hand_out((words)floats_of(codes - centre), r.whole_units, units - u, &out->offset[half]);
      }
    }
  }
  return true;
}

static bool read_zeros(const band *b) {
  return b->weight->zeros.dtype == FFN_INT8 ? read_zeros_as(FFN_INT8, b) : read_zeros_as(FFN_INT32, b);
}

// Of one of a band's rows, for `lanes` lanes at a time: all four, or half of one. Columns beyond the last take its
// value.
FFN_INLINE void look_up_row(const band *b, bool zeros, int lanes, int row) {
  const ffn_weight_view *weight = b->weight;
  const int32_t expert = b->corner.expert;
  const uint64_t columns = (uint64_t)b->columns, step = lanes == 4 ? UNIT : 16;
  int64_t group = b->corner.column ? b->corner.column / weight->block_columns : 0;
  float value = 0;
  for (uint64_t column = 0, end = 0; column / UNIT * UNIT < columns; column += step) {
    if (column >= end && column < columns) {
      value = zeros ? ffn_zero_at(weight, expert, b->stored_rows[row], group)
                    : ffn_scale_at(weight, expert, b->stored_rows[row], group);
      end = (uint64_t)(++group * weight->block_columns - b->corner.column);
    }
    unit *out = b->units + column / UNIT * BAND_VECTORS + row / QUADS;
    const size_t half = column / 16 % 2, place = (row % QUADS * 4 + column / 32 % 4) * sizeof(float),
                 bytes = lanes * sizeof(float);
    const vec values = vec_splat(value);
    memcpy((char *)(zeros ? &out->offset[half] : &out->scale[half]) + place, &values, bytes);
    if (!zeros) continue;
    const words codes = every_byte((uint32_t)(value + (float)b->unpacking.centre));
    memcpy((char *)&out->zero[half] + place, &codes, bytes);
  }
}

static void look_up(const band *b, bool zeros) {
  const bool whole_units = !b->unpacking.fine && (b->weight->groups == 1 || b->weight->block_columns % UNIT == 0);
  for (int row = 0; row < b->vectors * QUADS; row++)
    if (whole_units)
      look_up_row(b, zeros, 4, row);
    else
      look_up_row(b, zeros, 1, row);
}

// Lanes beyond the last column may have read another row's scale, which could be NaN.
static void clear_spare_scales(const band *b) {
  unit *last = b->units + b->columns / UNIT * BAND_VECTORS;
  for (int half = 0; half <= b->unpacking.fine; half++) {
    const words used = (words)(lane_numbers() * 32 + 16 * (uint32_t)half < (uint32_t)(b->columns % UNIT));
    for (int vector = 0; vector < b->vectors; vector++)
      last[vector].scale[half] = (vec)((words)last[vector].scale[half] & used);
  }
}

void SIMD(ffn_cpu_unpack_scales)(const band *b) {
  if (!read_scales(b)) look_up(b, false);
  if (b->columns % UNIT) clear_spare_scales(b);
  if (b->unpacking.has_zeros && !read_zeros(b)) look_up(b, true);
}
