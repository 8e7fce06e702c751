#include "gpu/choice.h"

#include "gpu/plans.h"

typedef struct {
  const char *name;
  ffn_tier tier;
  bool (*accepts)(const ffn_product *product);
  ffn_gpu_runner *run;
} entry;

static bool accepts_few_tokens(const ffn_product *product) { return product->m <= 32; }
static bool accepts_all(const ffn_product *product) { return product != NULL; }

// The first entry that accepts a product takes it.
static const entry entries[] = {
    {"sm90_ring", FFN_TIER_SM90, ffn_ring_accepts, ffn_run_ring},
    {"sm90_wgmma", FFN_TIER_SM90, ffn_tiles_accept, ffn_run_wgmma},
    {"sm80_ring", FFN_TIER_SM80, ffn_ring_accepts, ffn_run_ring},
    {"sm80_mma", FFN_TIER_SM80, ffn_mma_accepts, ffn_run_mma},
    {"portable_dot", FFN_TIER_PORTABLE, accepts_few_tokens, ffn_run_portable_dot},
    {"portable_tile", FFN_TIER_PORTABLE, accepts_all, ffn_run_portable_tile},
};

ffn_status ffn_gpu_product(const ffn_context *context, const ffn_product *product, void *workspace) {
  (void)workspace;
  const entry *choice = entries;
  while (choice->tier > context->max_tier || !choice->accepts(product)) choice++;
  return choice->run(context, choice->name, product);
}

static const char GATING_KERNEL[] = "portable_act_and_mul";

ffn_status ffn_gpu_gating(const ffn_context *context, const ffn_gating *gating) {
  return ffn_run_act_and_mul(context, GATING_KERNEL, gating);
}

const char *ffn_gpu_kernel_name(int index, ffn_tier *tier) {
  if (index > FFN_COUNT(entries)) return NULL;
  *tier = index < FFN_COUNT(entries) ? entries[index].tier : FFN_TIER_PORTABLE;
  return index < FFN_COUNT(entries) ? entries[index].name : GATING_KERNEL;
}
