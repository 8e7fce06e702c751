// Multiplies integer codes by a plane: a unit of x as signed bytes, with a scale for each lane's run of 32.
//
// A lane sums a run's products exactly, from a start that takes away the codes' centre, and then scales the sum.
#pragma once

#include "cpu/kernels/quantized/bands.h"

// The quads of a plane, after its 8 of bytes. A part is either half of each run, or all of it. Each has its start and
// then the negated sum of its inputs, which for a minimum is scaled. A coarse weight reads only three cache lines.
enum { SCALE = 8, WHOLE_RUN = 9, FIRST_HALF = 11, SECOND_HALF = 13, PLANE_QUADS = 16 };

enum { MOST_PLANES = 4 };  // in a tile
_Static_assert(TILE_TOKENS <= (int)MOST_PLANES, "a tile of tokens fits");

FFN_INLINE void store_part(const unit_of_x *x, int quad, words centres, words sums, vec scale) {
  store_input(x, quad, dot_negate(centres));
  store_input(x, quad + 1, (words)(-floats_of(sums) * scale));
}

// `first` is the quad of the unit where it begins.
static void store_plane(const unit_of_x *x, const ffn_unpacking *unpacking, int first, const signed_words values[32],
                        vec scale, bool as_it_lies) {
  words centres[2], sums[2];
  UNROLL
  for (int half = 0; half < 2; half++) {
    centres[half] = sums[half] = (words){0};
    words quads[4];
    for (int v = 4 * half; v < 4 * half + 4; v++) {
      words codes = {0};
      UNROLL
      for (int b = 0; b < 4; b++) {
        const words value = (words)values[column_in_lane(unpacking->alternates, v, b)];
        codes |= (value & 255) << 8 * b;
        sums[half] += value;
      }
      centres[half] = dot_add(centres[half], every_byte(unpacking->centre), codes, unpacking->codes == FFN_WIDE_CODES);
      quads[v % 4] = codes;
    }
    if (as_it_lies) quad_transpose(quads);
    for (int v = 0; v < 4; v++) store_input(x, first + (as_it_lies ? 2 * v + half : 4 * half + v), quads[v]);
  }
  const vec sum_scale = unpacking->has_minimum ? scale : vec_splat(1);
  store_input(x, first + SCALE, (words)scale);
  store_part(x, first + WHOLE_RUN, dot_join(centres[0], centres[1]), sums[0] + sums[1], sum_scale);
  store_part(x, first + FIRST_HALF, centres[0], sums[0], sum_scale);
  store_part(x, first + SECOND_HALF, centres[1], sums[1], sum_scale);
}

// What the loop is compiled for.
typedef struct {
  ffn_codes codes;
  bool fine, has_zeros, has_minimum, lone;
  int width, height;  // planes, and vectors of rows
} tile_kind;

FFN_INLINE void multiply_part_by_planes(tile_kind kind, int part, const unit *weights, const char *const planes[],
                                        vec totals[][BAND_VECTORS]) {
  const int half = part == SECOND_HALF, first = 4 * half, end = part == WHOLE_RUN ? 8 : first + 4;
  words sums[MOST_PLANES][BAND_VECTORS];
  UNROLL
  for (int t = 0; t < kind.width; t++) {
    UNROLL
    for (int r = 0; r < kind.height; r++) sums[t][r] = load_input(kind.lone, planes[t], part);
  }
  UNROLL
  for (int v = first; v < end; v++) {
    UNROLL
    for (int r = 0; r < kind.height; r++) {
      UNROLL
      for (int t = 0; t < kind.width; t++)
        sums[t][r] =
            dot_add(sums[t][r], weights[r].codes[v], load_input(kind.lone, planes[t], v), kind.codes == FFN_WIDE_CODES);
    }
  }
  UNROLL
  for (int t = 0; t < kind.width; t++) {
    const vec x_scale = (vec)load_input(kind.lone, planes[t], SCALE);
    const vec x_sum = (vec)load_input(kind.lone, planes[t], part + 1);
    UNROLL
    for (int r = 0; r < kind.height; r++) {
      vec sum = floats_of(dot_total(sums[t][r]));
      if (kind.has_zeros) sum = vec_fma(weights[r].offset[half], x_sum, sum);
      vec *total = &totals[kind.lone ? 0 : t][r];
      if (kind.has_minimum) *total = vec_fma(weights[r].offset[half], x_sum, *total);
      *total = vec_fma(sum, weights[r].scale[half] * x_scale, *total);
    }
  }
}

// Adds to totals[t][r] the products of weights[r] and planes[t]. A lone token's all go to totals[0].
FFN_INLINE void multiply_by_planes(tile_kind kind, const unit *weights, const char *const planes[],
                                   vec totals[][BAND_VECTORS]) {
  multiply_part_by_planes(kind, kind.fine ? FIRST_HALF : WHOLE_RUN, weights, planes, totals);
  if (kind.fine) multiply_part_by_planes(kind, SECOND_HALF, weights, planes, totals);
}

// The same for a constant number of a lone token's planes, whose chains of sums hide each other's latency.
FFN_INLINE vec add_lone_planes(ffn_unpacking u, const unit *weights, const char *first, int count, vec total) {
  const char *planes[MOST_PLANES];
  UNROLL
  for (int t = 0; t < count; t++) planes[t] = first + t * bytes_of_quads(true, PLANE_QUADS);
  vec totals[1][BAND_VECTORS];
  totals[0][0] = total;
  multiply_by_planes((tile_kind){u.codes, u.fine, u.has_zeros, u.has_minimum, true, count, 1}, weights, planes, totals);
  return totals[0][0];
}

// For a lone token, and codes of at most 5 bits that lie as they do, with a minimum and no centre. Each run is summed
// across the lanes, and then moved to its own.
FFN_INLINE vec add_plane_as_it_lies(const unit *weights, const char *plane, vec total) {
  words runs[4], pairs[2];
  UNROLL
  for (int j = 0; j < 4; j++) {
    const words first = dot(weights->codes[2 * j], load_input(true, plane, 2 * j));
    runs[j] = dot_add(first, weights->codes[2 * j + 1], load_input(true, plane, 2 * j + 1), false);
  }
  UNROLL
  for (int i = 0; i < 2; i++)
    pairs[i] = dot_total(
        dot_join(quad_zip(runs[2 * i], runs[2 * i + 1], false), quad_zip(runs[2 * i], runs[2 * i + 1], true)));
  const vec sum = floats_of(quad_zip_pairs(pairs[0], pairs[1], false) + quad_zip_pairs(pairs[0], pairs[1], true));
  total = vec_fma(weights->offset[0], (vec)load_input(true, plane, WHOLE_RUN + 1), total);
  return vec_fma(sum, weights->scale[0] * (vec)load_input(true, plane, SCALE), total);
}
