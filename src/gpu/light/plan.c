#include "gpu/light/plan.h"

#include <stdlib.h>

#include "gpu/light/parameters.h"
#include "gpu/runtime/launch.h"

enum {
  LONGEST_STRIDE = 1 << 22,  // so that the kernel can count a square's bytes in 32 bits
  TILE_WORK = 32,            // work counts a tile's inputs, and its start and end as so many more
};

// Where it wins.
typedef struct {
  int longest_k, most_work, k_of_any_work;
  int outputs_for_an_input;  // with fewer, k is better shared among warps, if it takes several stages
} limits;
static const limits IN_CHUNKS = {16, 16000, 0, 600}, RAGGED_OUTPUT = {32, 14000, 0, 600}, RAGGED = {96, 14000, 0, 600};
// For rising ranges of k. The first that holds it applies.
static const limits IN_FLOAT32[] = {{96, 150000, 48, 600}, {128, 85000, 0, 600}, {320, 60000, 0, 900}};

static bool has_short_strides(int64_t row_stride, int64_t column_stride) {
  return ffn_max(llabs(row_stride), llabs(column_stride)) <= LONGEST_STRIDE;
}

static bool accepts(const ffn_product *p) {
  if (p->batch_invariant || p->groups.experts || !ffn_common_dtype(p)) return false;
  if (p->k == 0 || ffn_max(ffn_max(p->m, p->n), p->k) > FFN_MAX_TILED_SIZE) return false;
  for (const ffn_weight_view *w = p->weight; w <= ffn_last_weight(p); w++)
    if (!has_short_strides(w->row_stride, w->column_stride)) return false;
  return has_short_strides(p->x.row_stride, p->x.column_stride);
}

static int64_t count_tiles(const ffn_product *p, int squares) {
  const int64_t side = FFN_LIGHT_SIDE;
  return ffn_ceil_div(p->m, squares * side) * ffn_ceil_div(ffn_weight_rows(p), 2 * side);
}

static limits limits_for(const ffn_product *p) {
  if (p->x_dtype == FFN_FLOAT32) {
    int range = 0;
    while (range + 1 < FFN_COUNT(IN_FLOAT32) && p->k > IN_FLOAT32[range].longest_k) range++;
    return IN_FLOAT32[range];
  }
  if (!ffn_lies_in_chunks(p)) return RAGGED;
  return p->n % FFN_CHUNK_ELEMENTS ? RAGGED_OUTPUT : IN_CHUNKS;
}

bool ffn_light_is_best(const ffn_product *p) {
  if (p->norm.is_present || !accepts(p)) return false;
  const limits most = limits_for(p);
  if (p->k > most.longest_k) return false;
  if (p->k > FFN_LIGHT_SIDE && p->m * ffn_weight_rows(p) < most.outputs_for_an_input * p->k) return false;
  const bool fills_tiles = ffn_min(p->m, ffn_weight_rows(p)) >= FFN_LIGHT_SIDE / 4;
  if (p->k <= most.k_of_any_work && fills_tiles) return true;
  const int most_work = p->m <= FFN_LIGHT_SIDE / 4 ? 2 * most.most_work : most.most_work;  // warps without tokens rest
  return count_tiles(p, 1) <= most_work / (p->k + TILE_WORK);
}

static ffn_light_operand operand_of(const ffn_product *p, ffn_operand matrix, int64_t rows) {
  const int row_bytes = (int)(matrix.row_stride * ffn_dtype_bytes(p->x_dtype));
  const int input_bytes = (int)(matrix.column_stride * ffn_dtype_bytes(p->x_dtype));
  if (matrix.column_stride == 1) return (ffn_light_operand){matrix.data, input_bytes, row_bytes, (int)rows, true};
  return (ffn_light_operand){matrix.data, row_bytes, input_bytes, (int)rows, false};
}

static ffn_light_operand half_of(const ffn_product *p, const ffn_weight_view *w) {
  return operand_of(p, (ffn_operand){w->data, w->row_stride, w->column_stride}, p->n);
}

ffn_status ffn_run_light(const ffn_context *context, const char *name, const ffn_product *product) {
  ffn_light_plan plan = {.x = operand_of(product, product->x, product->m),
                         .halves = {half_of(product, product->weight), half_of(product, ffn_last_weight(product))},
                         .k = (int)product->k,
                         .second_half = product->paired ? 0 : FFN_LIGHT_SIDE};
  plan.tile_outputs = plan.second_half + FFN_LIGHT_SIDE;
  plan.tiles = (uint32_t)ffn_ceil_div(product->n, plan.tile_outputs);
  const int multiprocessors = ffn_gpu_multiprocessors(context);
  const int squares = product->m > FFN_LIGHT_SIDE && count_tiles(product, 1) > multiprocessors ? 2 : 1;
  const int64_t blocks = count_tiles(product, squares);
  const bool would_crowd = ffn_ceil_div(blocks, multiprocessors) == 2;  // three on some multiprocessors, one on others
  const int own_bytes = ffn_light_shared_bytes(squares);
  const int all_bytes = would_crowd ? ffn_gpu_spreading_bytes(context, blocks) : 0;
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_light_kernel(product->x_dtype, squares),
                                 .blocks = blocks,
                                 .threads = FFN_LIGHT_THREADS,
                                 .shared_bytes = (int)ffn_max(all_bytes - own_bytes, 0),
                                 .static_shared_bytes = own_bytes,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){product, &plan});
}
