#include "gpu/splits/plan.h"

#include "gpu/runtime/launch.h"

enum {
  SLENDER_K = 8192,
  SLENDER_ROWS = 512,
  MOST_SPLITS = 128,
  SHORTEST_SPLIT = 128,
  MOST_BYTES = 20 << 20,
  ROW_MULTIPLE = 128,  // the sums are those of whole tiles
  SPLITS_OF_AN_ADDER = 8,
};

bool ffn_may_split(const ffn_product *p) { return !p->batch_invariant && !p->groups.experts; }

bool ffn_is_slender(const ffn_product *p) {
  return ffn_may_split(p) && p->k >= SLENDER_K && ffn_weight_rows(p) <= SLENDER_ROWS;
}

static int64_t most_useful_splits(const ffn_product *p) { return ffn_min(p->k / SHORTEST_SPLIT, MOST_SPLITS); }

// A call with a workspace costs the host more, so a product has one only if its types or sizes are likely to bring it
// to a kernel that needs it.
int64_t ffn_split_workspace_bytes(const ffn_product *p) {
  const bool ragged = (p->weight[0].column_stride == 1 ? p->k : p->n) % FFN_CHUNK_ELEMENTS;
  const bool is_awkward = ragged || p->may_be_unaligned || ffn_is_slender(p);
  const bool is_likely = ffn_suits_planes(p) || (ffn_suits_tensor_cores(p) && is_awkward);
  const int64_t splits = most_useful_splits(p);
  if (!is_likely || !ffn_may_split(p) || splits < 2 || ffn_weight_rows(p) > MOST_BYTES) return 0;
  const int64_t token_bytes = splits * ffn_round_up(ffn_weight_rows(p), ROW_MULTIPLE) * (int64_t)sizeof(float);
  return ffn_min(ffn_min(p->m, MOST_BYTES) * token_bytes, MOST_BYTES);
}

int64_t ffn_most_stored_splits(const ffn_product *p, int64_t tiles, int width) {
  return ffn_min(ffn_split_workspace_bytes(p) / ffn_split_bytes(p, tiles, width), most_useful_splits(p));
}

ffn_status ffn_add_stored_splits(const ffn_context *context, const char *name, const ffn_product *product,
                                 const ffn_stored_splits *splits) {
  uint32_t adder_bits = 0;
  while ((uint32_t)SPLITS_OF_AN_ADDER << adder_bits < splits->count) adder_bits++;
  const int64_t items = product->m * splits->tiles * splits->half_width / 4;
  const int64_t blocks = ffn_ceil_div(items << adder_bits, FFN_ADDING_THREADS);
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_add_splits_kernel(),
                                 .blocks = blocks,
                                 .threads = FFN_ADDING_THREADS,
                                 .shared_bytes = ffn_gpu_spreading_bytes(context, blocks),
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){product, splits, &adder_bits});
}
