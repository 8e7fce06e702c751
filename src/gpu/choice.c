#include "gpu/choice.h"

#include "gpu/plans.h"
#if FFN_NVIDIA
#include "gpu/cuda/plans.h"
#endif

typedef struct {
  const char *name;
  ffn_tier tier;
  bool (*accepts)(const ffn_product *product);
  ffn_gpu_runner *run;
} entry;

static bool accepts_few_tokens(const ffn_product *product) {
  return !product->batch_invariant && ffn_tokens_to_expect(product) <= 32;
}
static bool accepts_all(const ffn_product *product) { return product != NULL; }

// The first entry that accepts a product takes it.
static const entry entries[] = {
#if FFN_HOPPER
    {"sm90_ring", FFN_TIER_SM90, ffn_ring_accepts, ffn_run_ring},
    {"sm90_wgmma", FFN_TIER_SM90, ffn_tiles_accept, ffn_run_wgmma},
#endif
#if FFN_NVIDIA
    {"sm80_ring", FFN_TIER_SM80, ffn_ring_accepts, ffn_run_ring},
    {"sm80_mma", FFN_TIER_SM80, ffn_mma_accepts, ffn_run_mma},
#endif
    {"portable_dot", FFN_TIER_PORTABLE, accepts_few_tokens, ffn_run_portable_dot},
    {"portable_tile", FFN_TIER_PORTABLE, accepts_all, ffn_run_portable_tile},
};

enum { GATING, SORT, MIX, ROUTE, HADAMARD, TIDY, HADAMARD_SM80 };
static const struct {
  const char *name;
  ffn_tier tier;
} others[] = {
    [GATING] = {"portable_act_and_mul", FFN_TIER_PORTABLE},
    [SORT] = {"portable_sort", FFN_TIER_PORTABLE},
    [MIX] = {"portable_mix", FFN_TIER_PORTABLE},
    [ROUTE] = {"portable_route", FFN_TIER_PORTABLE},
    [HADAMARD] = {"portable_hadamard", FFN_TIER_PORTABLE},
    [TIDY] = {"sm80_tidy", FFN_TIER_SM80},
    [HADAMARD_SM80] = {"sm80_hadamard", FFN_TIER_SM80},
};

// For batch invariance, how x lies must not decide whether the tensor cores are used.
int64_t ffn_gpu_product_workspace(const ffn_context *context, const ffn_product *p) {
  const bool may_copy =
      p->batch_invariant && !p->inner_x && p->dtype != FFN_FLOAT32 && context->max_tier >= FFN_TIER_SM80;
  return may_copy ? p->m / p->groups.rows_per_x * ffn_round_up(p->k, 8) * 2 : 0;
}

ffn_status ffn_gpu_product(const ffn_context *context, const ffn_product *given, void *workspace) {
  ffn_product product = *given;
  if (ffn_gpu_product_workspace(context, given) && !ffn_has_tidy_x(given)) {
    const ffn_status status = ffn_run_tidy(context, others[TIDY].name, &product, workspace);
    if (status) return status;
  }
  const entry *choice = entries;
  while (choice->tier > context->max_tier || !choice->accepts(&product)) choice++;
  return choice->run(context, choice->name, &product);
}

ffn_status ffn_gpu_gating(const ffn_context *context, const ffn_gating *job) {
  return ffn_run_act_and_mul(context, others[GATING].name, job);
}

ffn_status ffn_gpu_sort(const ffn_context *context, const ffn_sorting *job) {
  return ffn_run_sort(context, others[SORT].name, job);
}

ffn_status ffn_gpu_mix(const ffn_context *context, const ffn_mixing *job) {
  return ffn_run_mix(context, others[MIX].name, job);
}

ffn_status ffn_gpu_route(const ffn_context *context, const ffn_routing *job, void *workspace) {
  (void)workspace;
  return ffn_run_route(context, others[ROUTE].name, job);
}

ffn_status ffn_gpu_transform(const ffn_context *context, const ffn_transform *job, void *workspace) {
  return ffn_run_hadamard(context, others[ffn_hadamard_needs_sm80(context, job) ? HADAMARD_SM80 : HADAMARD].name, job,
                          workspace);
}

const char *ffn_gpu_kernel_name(int index, ffn_tier *tier) {
  const int beyond = index - FFN_COUNT(entries);
  if (beyond >= (FFN_NVIDIA ? FFN_COUNT(others) : TIDY)) return NULL;
  *tier = beyond < 0 ? entries[index].tier : others[beyond].tier;
  return beyond < 0 ? entries[index].name : others[beyond].name;
}
