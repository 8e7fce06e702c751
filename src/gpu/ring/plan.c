#include "gpu/ring/plan.h"
#include "gpu/device/caching.h"
#include "gpu/device/token_tiles.h"
#include "gpu/ring/parameters.h"
#include "gpu/runtime/launch.h"

enum {
  MAX_SIZE = 1 << 28,  // the kernel counts in 32 bits
  ROW_PADDING = 64,    // bytes, which put neighbouring rows in different banks
  MIN_STAGES = 3,
  MIN_GROUP_STAGES = 2,  // experts have short rows, which are best read whole

  // Of weights, for one multiprocessor.
  SHORT_KERNEL_BYTES = 160 << 10,
  LONG_KERNEL_BYTES = 1 << 20,
  PREFETCH_BYTES = 32 << 10,
  NEXT_BYTES = 72 << 10,
};

static bool has_aligned_rows(ffn_dtype dtype, ffn_operand matrix) {
  return matrix.column_stride == 1 && ffn_runs_aligned(matrix.data, matrix.row_stride * (dtype == FFN_FLOAT32 ? 2 : 1));
}

bool ffn_ring_accepts(const ffn_product *p) {
  if (p->batch_invariant || ffn_tokens_to_expect(p) > FFN_RING_MAX_TOKENS) return false;
  if (!ffn_suits_tensor_cores(p) && !ffn_suits_planes(p)) return false;
  if (p->k == 0 || p->k % FFN_CHUNK_ELEMENTS || p->k > MAX_SIZE || p->n > MAX_SIZE) return false;
  for (const ffn_weight_view *w = p->weight; w <= ffn_last_weight(p); w++)
    if (!has_aligned_rows(ffn_native_dtype(w->format), (ffn_operand){w->data, w->row_stride, w->column_stride}))
      return false;
  return has_aligned_rows(p->x_dtype, p->x) && ffn_experts_aligned(p);
}

// Its strength is in streaming long rows from memory, and in overlapping its neighbours. Otherwise short rows spend too
// long between tiles, and few rows leave each block with more x than weights.
bool ffn_ring_beats_wgmma(const ffn_product *p) {
  enum { FEW_TOKENS = 4, SHORTEST_K = 256, SHORT_K = 1400, LONG_K = 5800, MANY_ROWS = 4096, FEW_ROWS = 2800 };
  if (!ffn_ring_accepts(p)) return false;
  if (!ffn_can_load_tiles(p) || p->groups.experts || p->norm.is_present) return true;
  // What follows an activation is likely to be the ring's, whose blocks would double up where wgmma leaves room.
  if (p->activates && p->k > SHORTEST_K) return true;
  if (p->m > FEW_TOKENS && ffn_straddles_lines(p->k) && !p->has_model_weights) return false;
  if (p->k <= (ffn_streams_weights(p) ? SHORTEST_K : 2 * SHORTEST_K)) return false;
  if (ffn_streams_weights(p) || p->m <= 2) return true;
  const int64_t rows = ffn_weight_rows(p);
  return !(p->k <= SHORT_K && rows >= MANY_ROWS) && !(p->k >= LONG_K && rows <= FEW_ROWS);
}

static ffn_ring_plan plan_ring(const ffn_product *p, int64_t blocks, int shared_bytes, bool hopper) {
  // Tiles differ by at most one column. In a dense product, every block gets the same number of them.
  const bool grouped = p->groups.experts;
  const int64_t tiles = ffn_round_up(ffn_ceil_div(p->n, 2 * FFN_RING_HALF / ffn_weight_count(p)), grouped ? 1 : blocks);
  const int weight_rows = (int)ffn_ceil_div(p->n, tiles) * ffn_weight_count(p);
  // Real routing is uneven, so groups get more room than they are expected to need.
  const int64_t room = ffn_min(ffn_round_up(ffn_tokens_to_expect(p), 8), FFN_RING_MAX_TOKENS);
  ffn_ring_plan plan = {.tokens = (int)(grouped ? ffn_min(p->groups.most_rows, room) : p->m),
                        .tiles = (int)tiles,
                        .narrow_width = (int)(p->n / tiles),
                        .wide_tiles = (int)(p->n % tiles),
                        .weight_bytes = (int)ffn_dtype_bytes(ffn_native_dtype(p->weight[0].format)),
                        .x_bytes = (int)ffn_dtype_bytes(p->x_dtype)};
  plan.groups_offset =
      FFN_RING_BARRIER_BYTES + FFN_RING_CONSUMERS * plan.tokens * FFN_RING_PARTIAL_PITCH * (int)sizeof(float);
  const int held_offset = plan.groups_offset + (grouped ? (int)sizeof(ffn_listed_groups) : 0);
  plan.held = ffn_plan_held_x(p, ffn_holds_x(p, shared_bytes), held_offset, ROW_PADDING, hopper);
  plan.ring_offset = (int)ffn_round_up(plan.held.end, 128);

  const int ring_bytes = shared_bytes - plan.ring_offset, staged_tokens = plan.held.has_rows ? 0 : plan.tokens;
  const int stages = grouped && hopper ? MIN_GROUP_STAGES : MIN_STAGES;
  const int input_bytes = weight_rows * plan.weight_bytes + staged_tokens * plan.x_bytes;
  const int64_t longest = (ring_bytes / stages - (weight_rows + staged_tokens) * ROW_PADDING) / input_bytes / 64 * 64;
  plan.segment = (int)ffn_round_up(ffn_ceil_div(p->k, ffn_ceil_div(p->k, longest)), 64);
  // The copy engine is up to eight times as fast with rows on 128-byte boundaries, which is worth the bank conflicts.
  const int padding = hopper ? 0 : ROW_PADDING;
  plan.pitch = plan.weight_bytes * plan.segment + padding;
  plan.x_pitch = plan.held.has_rows ? plan.held.pitch : plan.x_bytes * plan.segment + padding;
  plan.x_offset = weight_rows * plan.pitch;
  plan.stage_bytes = plan.x_offset + staged_tokens * plan.x_pitch;
  // Which experts are wanted is known early only if the groups are settled.
  if (hopper && (!grouped || p->groups.settled))
    plan.prefetch_bytes = (int)ffn_round_up(PREFETCH_BYTES / weight_rows, 128);
  plan.stages = (int)ffn_min(ring_bytes / plan.stage_bytes, FFN_RING_MAX_STAGES);
  return plan;
}

static const void *kernel_for(const ffn_context *context, const ffn_product *p, int tokens) {
  const ffn_dtype dtype = ffn_suits_planes(p) ? FFN_FLOAT32 : p->x_dtype;
#if FFN_HOPPER
  if (context->max_tier == FFN_TIER_SM90) return ffn_ring_kernel_sm90(dtype, tokens, p->groups.experts);
#endif
  (void)context;
  return ffn_ring_kernel_sm80(dtype, tokens, p->groups.experts);
}

ffn_status ffn_run_ring(const ffn_context *context, const char *name, const ffn_product *product) {
  const ffn_gpu_facts *gpu = ffn_gpu_facts_of(context);
  const bool hopper = context->max_tier == FFN_TIER_SM90;
  const int multiprocessors = ffn_gpu_multiprocessors(context);
  const int64_t blocks = product->groups.experts ? multiprocessors : ffn_min(multiprocessors, product->n);
  const int64_t experts = product->groups.experts ? ffn_min(product->groups.experts, product->m) : 1;
  // A short kernel leaves room for the next one to start beside it and fill its ring. A long one gains more from longer
  // segments, and hides its start by prefetching. The size is always one of these two, because kernels that divide
  // the on-chip memory differently cannot share a multiprocessor.
  const int64_t block_bytes = experts * ffn_weight_bytes(product) / blocks;
  const int half = ffn_gpu_half_of_shared_bytes(context);
  const bool fits_half =
      !ffn_suits_planes(product) && ffn_holds_x(product, half) == ffn_holds_x(product, gpu->shared_bytes);
  const bool is_short = hopper && block_bytes <= SHORT_KERNEL_BYTES && fits_half;
  const int shared_bytes = is_short ? half : gpu->shared_bytes;
  ffn_ring_plan plan = plan_ring(product, blocks, shared_bytes, hopper);
  plan.is_plain = ffn_has_plain_epilogue(product);
  plan.evicts_weights_first = ffn_streams_weights(product);
  if (is_short && product->constant_weights)
    plan.prefetch_bytes = 0;  // it would only delay the previous kernel's reads
  // Only then do the blocks end far enough apart for the early ones to have memory to themselves.
  if (hopper && block_bytes >= LONG_KERNEL_BYTES) plan.next = ffn_plan_next_rows(product, blocks * NEXT_BYTES);
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = kernel_for(context, product, plan.tokens),
                                 .blocks = blocks,
                                 .threads = FFN_RING_THREADS,
                                 .shared_bytes = shared_bytes,
                                 .overlaps = true};
  ffn_product copy;
  return ffn_gpu_start(context, &launch, (const void *[]){ffn_product_after_norm(product, &plan.held, &copy), &plan});
}
