#include <string.h>

#include "core/error.h"
#include "gpu/device/caching.h"
#include "gpu/device/token_tiles.h"
#include "gpu/runtime/cuda/runtime.h"
#include "gpu/splits/plan.h"
#include "gpu/wgmma/given_shape.h"
#include "gpu/wgmma/maps.h"
#include "gpu/wgmma/plan.h"

enum {
  BAND_TILES = 16,  // tiles of tokens that run together against the same weights
  LEAD_STEPS = 3,
  TYPICAL_MHZ = 1980,  // this and the next: for a driver that does not say
  TYPICAL_BYTES_PER_US = 3352000,
  MOST_READERS = 4,         // of a line with an eviction policy; see evict_first_policy
  NEXT_BYTES = 4 << 20,     // prefetched for the next product, if that has at least four times as many
  CACHED_BYTES = 12 << 20,  // a quarter of the L2 cache
};

static bool map_x(ffn_operand_maps *maps, const ffn_product *p, ffn_tile_layout layout, int tile_tokens) {
  const matrices x = {p->x.data, p->k, p->m, p->x.row_stride, 1, 0};
  return map_operand(maps, x, layout.x_transposed, p->x.column_stride, tile_tokens);
}

static bool map_weight(ffn_operand_maps *maps, const ffn_product *p, const ffn_weight_view *weight,
                       ffn_tile_layout layout, int tile_rows) {
  const int64_t rows = layout.interleaved ? 2 * p->n : p->n, experts = ffn_max(p->groups.experts, 1);
  const matrices all = {weight->data, p->k, rows, weight->row_stride, experts, weight->expert_stride};
  return map_operand(maps, all, layout.weight_transposed, weight->column_stride, tile_rows);
}

// Whether a matrix of the output's shape has x's type, and rows of whole aligned chunks.
static bool is_like_x_in_chunks(const ffn_product *p, const void *data, ffn_dtype dtype, int64_t row_stride) {
  return dtype == p->x_dtype && p->n % FFN_CHUNK_ELEMENTS == 0 && ffn_runs_aligned(data, row_stride) &&
         row_stride > 0 && row_stride < FFN_MAX_GATHER_STRIDE;
}

// The fast epilogues read float32 and the type of x. A router's bias may have the other 16-bit type.
static bool has_usual_biases(const ffn_product *p) {
  for (const ffn_addend *bias = p->bias; bias < p->bias + 2; bias++)
    if (bias->data && bias->dtype != p->x_dtype && bias->dtype != FFN_FLOAT32) return false;
  return true;
}

static bool can_store_lines(const ffn_product *p, ffn_tile_layout layout) {
  const ffn_addend *residual = &p->residual;
  const bool reads_pairs = !p->groups.experts && residual->column_stride == 1 &&
                           is_like_x_in_chunks(p, residual->data, residual->dtype, residual->row_stride);
  if (layout.interleaved || !has_usual_biases(p) || (residual->data && !reads_pairs)) return false;
  return is_like_x_in_chunks(p, p->out, p->out_dtype, p->out_stride);
}

static bool can_store_elements(const ffn_product *p, ffn_tile_layout layout, const ffn_wgmma_shape *shape) {
  return !shape->tall && !layout.interleaved && !p->residual.data && p->out_dtype == p->x_dtype && has_usual_biases(p);
}

static bool map_operands(const ffn_product *p, bool tall, ffn_wgmma_plan *plan) {
  const ffn_tile_layout layout = plan->layout;
  bool mapped = p->groups.experts || map_x(&plan->x, p, layout, plan->body.tile_tokens);
  if (plan->tail.units) mapped &= map_x(&plan->tail_x, p, layout, plan->tail.tile_tokens);
  for (int i = 0; i < (layout.interleaved ? 1 : ffn_weight_count(p)); i++)
    mapped &= map_weight(&plan->weight[i], p, &p->weight[i], layout, plan->tile_outputs);
  if (tall || !plan->stores_lines || !plan->has_whole_chunks) return mapped;
  const int width = plan->tile_outputs * ffn_weight_count(p);
  const int box = ffn_wgmma_box_width(p->activates ? width / 2 : width);
  return mapped && map_matrices(&plan->out, (matrices){p->out, p->n, p->m, p->out_stride, 1, 0}, 16, box);
}

// A cluster stays within one group of multiprocessors, and the groups differ from chip to chip, so ask the driver.
static void count_clusters(const ffn_context *context, ffn_cuda_partition *partition) {
  ffn_gpu_launch launch = {.kernel = ffn_wide_kernel_bfloat16(FFN_WGMMA_MAX_WIDTH),
                           .threads = ffn_wgmma_threads(FFN_WGMMA_MAX_WIDTH),
                           .shared_bytes = ffn_gpu_facts_of(context)->shared_bytes};
  partition->resident_clusters[1] = partition->multiprocessors;
  for (int size = 2; size <= FFN_MAX_CLUSTER; size++) {
    launch.blocks = launch.cluster = size;
    partition->resident_clusters[size] = ffn_cuda_resident_clusters(context, &launch);
  }
  partition->knows_clusters = true;
}

ffn_wgmma_chip ffn_wgmma_chip_of(const ffn_context *context) {
  ffn_cuda_partition *partition = ffn_cuda_entered_partition();
  if (!partition->knows_clusters) count_clusters(context, partition);
  const ffn_gpu_facts *gpu = ffn_gpu_facts_of(context);
  ffn_wgmma_chip chip = {
      .clock_mhz = gpu->clock_mhz ? gpu->clock_mhz : TYPICAL_MHZ,
      .memory_bytes_per_us = gpu->memory_bytes_per_us ? gpu->memory_bytes_per_us : TYPICAL_BYTES_PER_US,
      .shared_bytes = gpu->shared_bytes};
  _Static_assert(sizeof chip.resident == sizeof partition->resident_clusters, "both have every size of cluster");
  memcpy(chip.resident, partition->resident_clusters, sizeof chip.resident);
  return chip;
}

// The search takes longer than a launch, and a model repeats a few products in every layer.
static ffn_wgmma_shape shape_for(const ffn_wgmma_chip *chip, const ffn_product *p, ffn_tile_layout layout) {
  if (p->groups.experts) return ffn_wgmma_choose_shape(chip, p, layout);
  enum { KEPT = 8 };
  const int64_t key[] = {p->m,
                         p->n,
                         p->k,
                         p->x_dtype,
                         p->x.row_stride + p->x.column_stride,
                         p->weight[0].row_stride + p->weight[0].column_stride,
                         p->weight[0].format.code,
                         (int64_t)ffn_cuda_entered_partition()->id,
                         p->paired | p->batch_invariant << 1 | layout.x_transposed << 2 |
                             layout.weight_transposed << 3 | layout.interleaved << 4 | p->has_model_weights << 5 |
                             p->activates << 6};
  static _Thread_local struct {
    int64_t key[FFN_COUNT(key)];
    ffn_wgmma_shape shape;
  } recent[KEPT];
  static _Thread_local int newest;
  for (int i = 0; i < KEPT; i++)
    if (memcmp(recent[i].key, key, sizeof key) == 0) return recent[i].shape;
  newest = (newest + 1) % KEPT;
  memcpy(recent[newest].key, key, sizeof key);
  return recent[newest].shape = ffn_wgmma_choose_shape(chip, p, layout);
}

static const void *kernel_for(const ffn_product *p, ffn_tile_layout layout, const ffn_wgmma_shape *shape) {
  const bool bfloat16 = p->x_dtype == FFN_BFLOAT16;
  if (!shape->tall) return (bfloat16 ? ffn_wide_kernel_bfloat16 : ffn_wide_kernel_float16)(shape->width);
  return (bfloat16 ? ffn_tall_kernel_bfloat16 : ffn_tall_kernel_float16)(layout.weight_transposed, p->groups.experts);
}

// That keeps x and the output in the L2 cache. If they are too large, it evicts weights before they have been used.
static bool evicts_weights_first(const ffn_product *p, const ffn_wgmma_shape *shape) {
  const int64_t bytes = ffn_dtype_bytes(p->x_dtype) * p->m * (p->k + p->n);
  return ffn_streams_weights(p) && shape->unit_rows <= MOST_READERS &&
         bytes <= ffn_min(shape->unit_rows, 2) * CACHED_BYTES;
}

static ffn_wgmma_grid grid_of(int tile_tokens, int64_t rows, int64_t columns) {
  return (ffn_wgmma_grid){tile_tokens, (int)rows, (int)columns, (int)(rows * columns)};
}

void ffn_begin_wgmma_plan(const ffn_product *p, const ffn_wgmma_shape *shape, ffn_wgmma_plan *plan) {
  const ffn_tile_layout layout = ffn_has_quantized_weight(p) ? (ffn_tile_layout){0} : ffn_tile_layout_of(p);
  *plan = (ffn_wgmma_plan){
      .layout = layout,
      .has_whole_chunks = can_store_lines(p, layout),
      .stores_lines = shape->splits == 1 && (can_store_lines(p, layout) || can_store_elements(p, layout, shape)),
      .scales_or_adds = p->alpha != 1 || ffn_has_addend(p),
      .adds_only_residual = p->residual.data && p->alpha == 1 && !p->bias[0].data && !p->activates,
      .evicts_weights_first = evicts_weights_first(p, shape),
      .pair = shape->pair,
      .tile_outputs = shape->width / ffn_weight_count(p),
      .warpgroups = shape->warpgroups,
      .steps = (int)ffn_ceil_div(p->k, FFN_TILE_DEPTH),
      .splits = shape->stores_splits ? 1 : shape->splits,
      .stages = shape->stages,
      .stage_bytes = shape->stage_bytes,
      .staging_bytes = shape->staging_bytes,
      .body = grid_of(shape->tokens, shape->unit_rows, shape->unit_columns - shape->tail_columns),
      .tail = grid_of(shape->tail_tokens, shape->tail_rows, shape->tail_columns),
      .band = BAND_TILES / shape->pair};
  ffn_divide_steps(plan, 1);
}

ffn_gpu_launch ffn_wgmma_launch_of(const char *name, const void *kernel, const ffn_product *p,
                                   const ffn_wgmma_chip *chip, const ffn_wgmma_shape *shape) {
  const int64_t units = ffn_token_tiles(p, shape->tokens * shape->pair) * shape->unit_columns;
  int64_t clusters = ffn_min(units, chip->resident[shape->cluster]);
  // A last wave that few blocks take part in would leave memory idle. With groups, the kernel evens out the waves.
  if (shape->unit_rows == 1 && !p->groups.experts && !shape->tail_columns)
    clusters = ffn_ceil_div(units, ffn_ceil_div(units, clusters));
  return (ffn_gpu_launch){.name = name,
                          .kernel = kernel,
                          .blocks = clusters * shape->cluster,
                          .threads = ffn_wgmma_threads(shape->tall ? FFN_WGMMA_MAX_WIDTH : shape->width),
                          .shared_bytes = chip->shared_bytes,
                          .cluster = shape->cluster,
                          .layers = shape->stores_splits ? shape->splits : 1,
                          .overlaps = true};
}

// The warp needs staging of its own, which is not worth a stage that would be used.
static void plan_rehearsal(const ffn_wgmma_chip *chip, const ffn_wgmma_shape *shape, ffn_wgmma_plan *plan) {
  if (shape->tall || !plan->stores_lines || shape->warpgroups == ffn_wgmma_max_warpgroups(shape->width)) return;
  const int used = plan->stages * plan->stage_bytes + plan->staging_bytes + FFN_WGMMA_BARRIER_BYTES;
  const bool has_room = used + FFN_WGMMA_WIDE_STAGING <= chip->shared_bytes;
  if (!has_room && plan->steps >= plan->stages) return;
  plan->rehearses = true;
  plan->stages -= !has_room;
  plan->staging_bytes += FFN_WGMMA_WIDE_STAGING;
}

ffn_status ffn_launch_wgmma(const ffn_context *context, const char *name, const ffn_product *product,
                            const ffn_wgmma_chip *chip, ffn_wgmma_shape shape, void *workspace) {
  ffn_wgmma_plan plan;
  ffn_begin_wgmma_plan(product, &shape, &plan);
  plan_rehearsal(chip, &shape, &plan);
  // With fewer steps than that, a warpgroup could pass its turn twice before the next had taken it.
  if (shape.splits == 1 && plan.steps > shape.stages) plan.lead = (int)ffn_min(LEAD_STEPS, shape.stages - 1);
  const int64_t next_rows = product->next.n;  // without any, there is no format to ask about
  const int64_t next_bytes = next_rows ? next_rows * ffn_format_bytes(product->next.weight.format, product->n) : 0;
  if (shape.unit_rows == 1 && !product->groups.experts && !shape.stores_splits && next_bytes >= 4 * NEXT_BYTES)
    plan.next = ffn_plan_next_rows(product, NEXT_BYTES);
  if (shape.stores_splits) {
    plan.stored =
        (ffn_stored_splits){workspace, (uint32_t)shape.splits, (uint32_t)shape.unit_columns, (uint32_t)shape.width / 2};
    plan.split_starts[1] = (int)ffn_ceil_div(plan.steps, shape.splits);
  }
  if (!map_operands(product, shape.tall, &plan))
    return ffn_fail(FFN_DEVICE_ERROR, "could not describe an operand to the GPU's copy engine");
  const ffn_gpu_launch launch =
      ffn_wgmma_launch_of(name, kernel_for(product, plan.layout, &shape), product, chip, &shape);
  const ffn_status status = ffn_gpu_start(context, &launch, (const void *[]){product, &plan});
  if (status || !shape.stores_splits) return status;
  return ffn_add_stored_splits(context, name, product, &plan.stored);
}

bool ffn_wgmma_is_best(const ffn_product *p) {
  enum { RING_ROWS = 128, RING_K = 10240 };
  const bool ring_would_do = p->m <= 2 && ffn_weight_rows(p) >= RING_ROWS && p->k <= RING_K;
  return ffn_is_slender(p) && !p->norm.is_present && !ring_would_do && ffn_can_load_tiles(p);
}

ffn_status ffn_run_wgmma(const ffn_context *context, const char *name, const ffn_product *product, void *workspace) {
  const ffn_wgmma_chip chip = ffn_wgmma_chip_of(context);
  const ffn_wgmma_shape shape = shape_for(&chip, product, ffn_tile_layout_of(product));
  return ffn_launch_wgmma(context, name, product, &chip, shape, workspace);
}
