#include "gpu/ring/plan.h"
#include "gpu/device/caching.h"
#include "gpu/device/token_tiles.h"
#include "gpu/ring/layout.h"
#include "gpu/runtime/launch.h"

enum {
  MAX_SIZE = 1 << 28,  // the kernel counts in 32 bits
  MIN_STAGES = 3,
  MIN_GROUP_STAGES = 2,  // experts have short rows, which are best read whole
  SHORTEST_HALVED_K = 1024,
  LONG_KERNELS_HALVED_K = 10240,  // the shortest; their pairs start only when both multiprocessors are free

  // Of weights, for one multiprocessor.
  SHORT_KERNEL_BYTES = 160 << 10,
  LONG_KERNEL_BYTES = 1 << 20,
  PREFETCH_BYTES = 32 << 10,
  NEXT_BYTES = 72 << 10,
  DELAYING_BYTES = 64 << 10,  // which take long enough for the next kernel to start meanwhile
  FEW_LATE_BYTES = 48 << 10,  // that a kernel's ring has no room for at its start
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

static const void *kernel_for(const ffn_context *context, const ffn_product *p, int tokens) {
  const ffn_dtype dtype = ffn_suits_planes(p) ? FFN_FLOAT32 : p->x_dtype;
#if FFN_HOPPER
  if (context->max_tier == FFN_TIER_SM90) return ffn_ring_kernel_sm90(dtype, tokens, p->groups.experts);
#endif
  (void)context;
  return ffn_ring_kernel_sm80(dtype, tokens, p->groups.experts);
}

// With few outputs, a block would read about as much x as weights. So a pair of blocks takes twice the outputs, and
// each of them half of k.
static bool halves_k(const ffn_context *context, const ffn_product *p, ffn_ring_choice choice, bool is_short) {
  if (!choice.hopper || p->paired || p->norm.is_present || ffn_suits_planes(p)) return false;
  if (p->k < (is_short ? SHORTEST_HALVED_K : LONG_KERNELS_HALVED_K) || p->n > choice.blocks * FFN_RING_HALF)
    return false;
  return choice.blocks % 2 == 0 && ffn_gpu_largest_cluster(context, kernel_for(context, p, 1)) >= 2;
}

// The weights that a block can ask for only once it has x.
static int64_t late_bytes(const ffn_ring_plan *plan) { return (int64_t)plan->refills * plan->x_offset; }

// A short kernel's refills queue behind the next kernel's first loads, so it spends its room on having few or none.
static ffn_ring_plan lay_out_short(const ffn_product *p, ffn_ring_choice choice) {
  const ffn_ring_plan usual = ffn_lay_out_ring(p, choice);
  if (p->groups.experts || usual.refills == 0) return usual;
  if (usual.tiles <= choice.blocks) {
    choice.fewest_stages = 2;
    const ffn_ring_plan with_longer_stages = ffn_lay_out_ring(p, choice);
    return with_longer_stages.refills == 0 ? with_longer_stages : usual;
  }
  const bool x_is_small = p->m * ffn_held_row_bytes(p) <= choice.shared_bytes / 3;
  if (late_bytes(&usual) <= FEW_LATE_BYTES || p->norm.is_present || !x_is_small) return usual;
  choice.keeps_whole_x = true;
  const ffn_ring_plan with_whole_x = ffn_lay_out_ring(p, choice);
  return late_bytes(&with_whole_x) <= FEW_LATE_BYTES ? with_whole_x : usual;
}

// A second product that starts at once fills memory's queues just before the first asks for x. Holding it back pays if
// the first can then ask for its last weights before the second starts. After a norm there is no time for that.
static bool delays_next_kernel(const ffn_product *p, const ffn_ring_plan *plan, int64_t block_bytes) {
  if (p->next.n == 0 || p->groups.experts || !p->constant_weights) return false;
  return block_bytes >= DELAYING_BYTES && late_bytes(plan) <= (p->norm.is_present ? 0 : FEW_LATE_BYTES);
}

ffn_status ffn_run_ring(const ffn_context *context, const char *name, const ffn_product *product) {
  const ffn_gpu_facts *gpu = ffn_gpu_facts_of(context);
  const bool hopper = context->max_tier == FFN_TIER_SM90, grouped = product->groups.experts;
  const int multiprocessors = ffn_gpu_multiprocessors(context);
  const int64_t blocks = grouped ? multiprocessors : ffn_min(multiprocessors, product->n);
  const int64_t experts = grouped ? ffn_min(product->groups.experts, product->m) : 1;
  // A short kernel leaves room for the next one to start beside it and fill its ring. A long one gains more from longer
  // segments, and hides its start by prefetching. The size is always one of these two, because kernels that divide
  // the on-chip memory differently cannot share a multiprocessor.
  const int64_t block_bytes = experts * ffn_weight_bytes(product) / blocks;
  const int half = ffn_gpu_half_of_shared_bytes(context);
  const bool fits_half =
      !ffn_suits_planes(product) && ffn_holds_x(product, half) == ffn_holds_x(product, gpu->shared_bytes);
  const bool is_short = hopper && block_bytes <= SHORT_KERNEL_BYTES && fits_half;
  ffn_ring_choice choice = {.blocks = blocks,
                            .shared_bytes = is_short ? half : gpu->shared_bytes,
                            .fewest_stages = grouped && hopper ? MIN_GROUP_STAGES : MIN_STAGES,
                            .hopper = hopper};
  choice.is_halved = !grouped && halves_k(context, product, choice, is_short);

  ffn_ring_plan plan = is_short ? lay_out_short(product, choice) : ffn_lay_out_ring(product, choice);
  plan.is_plain = ffn_has_plain_epilogue(product);
  plan.evicts_weights_first = ffn_streams_weights(product);
  plan.delays_next_kernel = is_short && delays_next_kernel(product, &plan, block_bytes);
  // Which experts are wanted is known early only if the groups are settled. A short kernel that loads early would only
  // delay the previous kernel's reads.
  if (hopper && (!grouped || product->groups.settled) && !(is_short && product->constant_weights))
    plan.prefetch_bytes = (int)ffn_round_up(PREFETCH_BYTES / ffn_ring_weight_rows(product, &plan), 128);
  // Only then do the blocks end far enough apart for the early ones to have memory to themselves.
  if (hopper && block_bytes >= LONG_KERNEL_BYTES) plan.next = ffn_plan_next_rows(product, blocks * NEXT_BYTES);

  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = kernel_for(context, product, plan.tokens),
                                 .blocks = blocks,
                                 .threads = FFN_RING_THREADS,
                                 .shared_bytes = choice.shared_bytes,
                                 .cluster = plan.is_halved ? 2 : 1,
                                 .overlaps = true};
  ffn_product copy;
  return ffn_gpu_start(context, &launch, (const void *[]){ffn_product_after_norm(product, &plan.held, &copy), &plan});
}
