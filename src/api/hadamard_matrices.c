#include "api/hadamard_matrices.h"

#include <string.h>

typedef enum { NONE, PALEY_1, DOUBLED_PALEY_1, PALEY_2_BLOCK, PALEY_2_INTERLEAVED, WILLIAMSON } construction;

typedef struct {
  int32_t order;
  bool fht_only;
  construction kind;
  const char *rows[4];  // the first rows of Williamson's circulants
} recipe;

static const recipe special[] = {
    {12, true, PALEY_2_INTERLEAVED, {0}},
    {20, true, WILLIAMSON, {"+----", "+----", "++--+", "+-++-"}},
    {28, true, WILLIAMSON, {"+------", "++----+", "+-+--+-", "+--++--"}},
    {40, false, DOUBLED_PALEY_1, {0}},
    {52, false, WILLIAMSON, {"+-+--++++--+-", "+---++++++---", "++-+--++--+-+", "+----+--+----"}},
    {156,
     false,
     WILLIAMSON,
     {"+++--+-+-----+--++----++--+-----+-+--++", "++++---+--++----+-+--+-+----++--+---+++",
      "+++--++-+---+-+--+----+--+-+---+-++--++", "+---++-+-+-----+++-++-+++-----+-+-++---"}},
    {172,
     false,
     WILLIAMSON,
     {"+---++--++++-+-+++-++--++-+++-+-++++--++---", "++-++++++----+-+--++-++-++--+-+----++++++-+",
      "+++-+-++--+-+-++++-+----+-++++-+-+--++-+-++", "++---++++-+--+--++--------++--+--+-++++---+"}},
};

static bool is_prime(int32_t n) {
  for (int32_t factor = 2; factor * factor <= n; factor++)
    if (n % factor == 0) return false;
  return n > 1;
}

// Paley's first construction needs a prime of the form 4i + 3, and his second one of the form 4i + 1.
static recipe recipe_for(ffn_hadamard_family family, int32_t order) {
  for (int i = 0; i < FFN_COUNT(special); i++)
    if (special[i].order == order && (!special[i].fht_only || family == FFN_FAMILY_FHT)) return special[i];
  return (recipe){.order = order,
                  .kind = order % 4 == 0 && is_prime(order - 1)       ? PALEY_1
                          : order % 8 == 4 && is_prime(order / 2 - 1) ? PALEY_2_BLOCK
                                                                      : NONE};
}

bool ffn_has_hadamard_matrix(int64_t order) {
  return order == 1 || (order > 1 && order <= FFN_MAX_ORDER && recipe_for(FFN_FAMILY_FHT, (int32_t)order).kind != NONE);
}

int32_t ffn_hadamard_order_for(ffn_hadamard_family family, int64_t length) {
  static const int32_t quarot[] = {172, 156, 140, 108, 60, 52, 36, 28, 40, 20, 12};
  for (int i = 0; family == FFN_FAMILY_QUAROT && i < FFN_COUNT(quarot); i++)
    if (length % quarot[i] == 0 && ffn_is_power_of_two(length / quarot[i])) return quarot[i];
  for (int64_t order = length / (length & -length); order <= ffn_min(length, FFN_MAX_ORDER); order *= 2)
    if (ffn_has_hadamard_matrix(order)) return (int32_t)order;
  return 0;
}

// Rows and columns fall into four classes, each pair of which meets in a circulant. Williamson's classes are his
// blocks. In Paley's matrices, bit 0 of the class marks the core as against the border, and bit 1 the second copy.
typedef struct {
  int class, position;
} place;

static place place_of(construction kind, int size, int index) {
  if (kind == WILLIAMSON) return (place){index / size, index % size};
  const int copy = kind == PALEY_2_INTERLEAVED ? index % 2 : index / (size + 1);
  const int within = kind == PALEY_2_INTERLEAVED ? index / 2 : index % (size + 1);
  return within ? (place){2 * copy + 1, within - 1} : (place){2 * copy, 0};
}

// `difference` is the row's position minus the column's, modulo the circulant's size.
static bool is_negative(const recipe *r, const bool *is_square, int size, int row, int column, int difference) {
  if (r->kind == WILLIAMSON) {
    static const char *const block_signs[] = {"++++", "-+-+", "-++-", "--++"};
    return block_signs[row][column] != r->rows[row ^ column][difference ? size - difference : 0];
  }
  const bool core_row = row & 1, core_column = column & 1, both_second = row & column & 2;
  const bool in_core = core_row && core_column, diagonal = core_row == core_column && (!in_core || difference == 0);
  const bool character = in_core && !is_square[difference];
  if (r->kind == PALEY_1 || r->kind == DOUBLED_PALEY_1) return (character || (core_column && !core_row)) != both_second;
  return diagonal ? (row | column) & 2 : character != both_second;
}

void ffn_make_hadamard_matrix(ffn_hadamard_family family, int32_t order, bool transpose, ffn_signs *signs) {
  const recipe r = recipe_for(family, order);
  const int size = r.kind == WILLIAMSON ? order / 4 : r.kind == PALEY_1 ? order - 1 : order / 2 - 1;
  const int classes = r.kind == PALEY_1 ? 2 : 4, diagonals = 2 * size;
  bool is_square[FFN_MAX_ORDER] = {0};
  for (int i = 0; i < size; i++) is_square[i * i % size] = true;

  memset(signs, 0, sizeof *signs);
  for (int i = 0; i < order; i++) {
    const place p = place_of(r.kind, size, i);
    (transpose ? signs->column : signs->row)[i] = (uint16_t)(p.class * classes * diagonals + p.position);
    (transpose ? signs->row : signs->column)[i] = (uint16_t)(p.class * diagonals + size - p.position);
  }
  for (int pair = 0; pair < classes * classes; pair++)
    for (int i = 0; i < diagonals; i++, signs->entries++)
      if (is_negative(&r, is_square, size, pair / classes, pair % classes, i < size ? i : i - size))
        signs->negative[signs->entries / 32] |= 1U << signs->entries % 32;
}
