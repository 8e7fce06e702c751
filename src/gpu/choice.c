#include "gpu/choice.h"

#include "gpu/device/held_plan.h"
#include "gpu/device/token_tiles.h"
#include "gpu/direct/plan.h"
#include "gpu/experts/plan.h"
#include "gpu/fp8/plan.h"
#include "gpu/general/plan.h"
#include "gpu/hadamard/plan.h"
#include "gpu/light/plan.h"
#include "gpu/mma/plan.h"
#include "gpu/packed/plan.h"
#include "gpu/portable/parameters.h"
#include "gpu/portable/plan.h"
#include "gpu/ring/plan.h"
#include "gpu/runtime/device.h"
#include "gpu/shallow/plan.h"
#include "gpu/splits/plan.h"
#include "gpu/thin/plan.h"
#include "gpu/wgmma/plan.h"

typedef struct {
  const char *name;
  ffn_tier tier;
  // Of a product's kernel.
  bool applies_norm;
  bool takes_any_x;  // as fast as a tidy one
  bool (*accepts)(const ffn_product *product);
  ffn_status (*run)(const ffn_context *context, const char *name, const ffn_product *product);
  ffn_status (*run_in)(const ffn_context *context, const char *name, const ffn_product *product, void *workspace);
} entry;

static bool accepts_few_tokens(const ffn_product *product) {
  return !product->batch_invariant && ffn_common_dtype(product) && ffn_tokens_to_expect(product) <= 32;
}
static bool accepts_all(const ffn_product *product) { return product != NULL; }

enum {
  GATING,
  DECODE,
  NORMALIZE,
  SORT,
  MIX,
  ROUTE,
  ROUTE_SM80,
  HADAMARD,
  HADAMARD_SM80,
  HADAMARD_POWERS,
  TIDY,
  NARROW,
  PRODUCTS = NARROW + FFN_HOPPER
};
static const entry kernels[] = {
    [GATING] = {.name = "portable_act_and_mul", .tier = FFN_TIER_PORTABLE},
    [DECODE] = {.name = "portable_dequantize", .tier = FFN_TIER_PORTABLE},
    [NORMALIZE] = {.name = "portable_normalize", .tier = FFN_TIER_PORTABLE},
    [SORT] = {.name = "portable_sort", .tier = FFN_TIER_PORTABLE},
    [MIX] = {.name = "portable_mix", .tier = FFN_TIER_PORTABLE},
    [ROUTE] = {.name = "portable_route", .tier = FFN_TIER_PORTABLE},
    [ROUTE_SM80] = {.name = "sm80_route", .tier = FFN_TIER_SM80},
    [HADAMARD] = {.name = "portable_hadamard", .tier = FFN_TIER_PORTABLE},
    [HADAMARD_SM80] = {.name = "sm80_hadamard", .tier = FFN_TIER_SM80},
    [HADAMARD_POWERS] = {.name = "sm80_hadamard_powers", .tier = FFN_TIER_SM80},
    [TIDY] = {.name = "sm80_tidy", .tier = FFN_TIER_SM80},
#if FFN_HOPPER
    [NARROW] = {.name = "sm90_narrow", .tier = FFN_TIER_SM90},
#endif

// The first of these that accepts a product takes it.
#if FFN_NVIDIA
    {"sm80_thin", FFN_TIER_SM80, .accepts = ffn_thin_is_best, .run = ffn_run_thin, .takes_any_x = true},
    {"sm80_light", FFN_TIER_SM80, .accepts = ffn_light_is_best, .run = ffn_run_light, .takes_any_x = true},
    {"sm80_outer", FFN_TIER_SM80, .accepts = ffn_shallow_is_best, .run = ffn_run_shallow, .takes_any_x = true},
    {"sm80_small", FFN_TIER_SM80, .accepts = ffn_direct_is_best, .run = ffn_run_direct, .takes_any_x = true},
#if FFN_HOPPER
    {"sm90_slender", FFN_TIER_SM90, .accepts = ffn_wgmma_is_best, .run_in = ffn_run_wgmma},
#endif
    {"sm80_slender", FFN_TIER_SM80, .accepts = ffn_general_is_best, .run_in = ffn_run_general},
#endif
#if FFN_HOPPER
    {"sm90_fp8", FFN_TIER_SM90, .accepts = ffn_has_narrow_x, .run = ffn_run_fp8},
    {"sm90_ring", FFN_TIER_SM90, .accepts = ffn_ring_beats_wgmma, .run = ffn_run_ring, .applies_norm = true},
    {"sm90_wgmma", FFN_TIER_SM90, .accepts = ffn_can_load_tiles, .run_in = ffn_run_wgmma},
    {"sm90_copying", FFN_TIER_SM90, .accepts = ffn_copying_accepts, .run_in = ffn_run_copying},
    {"sm90_packed_few", FFN_TIER_SM90, .accepts = ffn_few_tokens_accepts, .run = ffn_run_few_tokens,
     .applies_norm = true},
    {"sm90_decoding", FFN_TIER_SM90, .accepts = ffn_decoding_accepts, .run_in = ffn_run_decoding},
    {"sm90_packed", FFN_TIER_SM90, .accepts = ffn_any_tokens_accepts, .run = ffn_run_any_tokens},
#endif
#if FFN_NVIDIA
    {"sm80_ring", FFN_TIER_SM80, .accepts = ffn_ring_accepts, .run = ffn_run_ring, .applies_norm = true},
    {"sm80_mma", FFN_TIER_SM80, .accepts = ffn_mma_accepts, .run = ffn_run_mma},
    {"sm80_packed_few", FFN_TIER_SM80, .accepts = ffn_few_tokens_accepts, .run = ffn_run_few_tokens,
     .applies_norm = true},
    {"sm80_packed", FFN_TIER_SM80, .accepts = ffn_any_tokens_accepts, .run = ffn_run_any_tokens},
    {"sm80_shallow", FFN_TIER_SM80, .accepts = ffn_shallow_is_better, .run = ffn_run_shallow, .takes_any_x = true},
    {"sm80_direct", FFN_TIER_SM80, .accepts = ffn_direct_is_better, .run = ffn_run_direct, .takes_any_x = true},
    {"sm80_general", FFN_TIER_SM80, .accepts = ffn_general_accepts, .run_in = ffn_run_general},
#endif
    {"portable_dot", FFN_TIER_PORTABLE, .accepts = accepts_few_tokens, .run = ffn_run_portable_dot},
    {"portable_tile", FFN_TIER_PORTABLE, .accepts = accepts_all, .run = ffn_run_portable_tile},
};

static const entry *kernel_for(const ffn_context *context, const ffn_product *product) {
  const entry *choice = &kernels[PRODUCTS];
  while (choice->tier > context->max_tier || !choice->accepts(product)) choice++;
  return choice;
}

bool ffn_gpu_applies_norm(const ffn_context *context, const ffn_product *product) {
  return ffn_can_apply_norm(product, ffn_gpu_facts_of(context)->multiprocessors) &&
         kernel_for(context, product)->applies_norm;
}

static bool copies_weights(const ffn_context *context, const ffn_product *p) {
  return FFN_HOPPER && context->max_tier == FFN_TIER_SM90 && ffn_copying_pays(p);
}

// Rows that are worth a copy: the kernels that take them as they lie neither gather them nor decode weights, and are
// slower than those that the weights would suit.
static bool has_awkward_rows(const ffn_context *context, const ffn_product *p) {
  if (p->x.column_stride != 1) return p->x.row_stride != 1 || p->groups.experts || ffn_has_quantized_weight(p);
  const int64_t pitch = p->x.row_stride | p->k;  // one row has no stride, but its workspace should be like that of two
  if (pitch == ffn_tidy_stride(p->x_dtype, pitch)) return false;
  if (copies_weights(context, p)) return true;
  const bool weight_has_whole_chunks = (p->weight[0].column_stride == 1 ? p->k : p->n) % FFN_CHUNK_ELEMENTS == 0;
  return p->groups.experts || ffn_has_quantized_weight(p) || (ffn_suits_tensor_cores(p) && weight_has_whole_chunks);
}

// The tensor-core kernels take no permutation. And for batch invariance, how x lies must not decide whether they run.
bool ffn_gpu_needs_tidy_x(const ffn_context *context, const ffn_product *product) {
  const bool takes_portable = product->x_dtype == FFN_FLOAT32 && ffn_has_quantized_weight(product);
  if (context->max_tier < FFN_TIER_SM80 || takes_portable) return false;
  return product->batch_invariant || product->weight[0].permuted || has_awkward_rows(context, product);
}

bool ffn_gpu_takes_any_x(const ffn_context *context, const ffn_product *product) {
  ffn_product tidied = *product;
  tidied.x = (ffn_operand){NULL, ffn_tidy_stride(product->x_dtype, product->k), 1};
  return kernel_for(context, &tidied)->takes_any_x;
}

ffn_status ffn_gpu_normalize(const ffn_context *context, const ffn_normalizing *job) {
#if FFN_HOPPER
  if (job->narrow_out.codes) return ffn_run_narrow_norm(context, kernels[NARROW].name, job);
#endif
  return ffn_run_normalize(context, kernels[NORMALIZE].name, ffn_normalize_kernel, job);
}

ffn_status ffn_gpu_tidy(const ffn_context *context, const ffn_tidying *job) {
  return ffn_run_tidy(context, kernels[TIDY].name, job);
}

#if FFN_HOPPER
ffn_status ffn_gpu_narrow(const ffn_context *context, const ffn_narrowing *job) {
  return ffn_run_narrow(context, kernels[NARROW].name, job);
}
#endif

#if FFN_NVIDIA
int64_t ffn_gpu_product_workspace(const ffn_context *context, const ffn_product *product) {
  if (context->max_tier < FFN_TIER_SM80) return 0;
  const int64_t bytes = ffn_split_workspace_bytes(product);
#if FFN_HOPPER
  const int64_t for_wgmma =
      ffn_max(ffn_decoding_workspace_bytes(context, product), ffn_copying_workspace_bytes(product));
  if (context->max_tier == FFN_TIER_SM90) return ffn_max(bytes, for_wgmma);
#endif
  return bytes;
}
#endif

ffn_status ffn_gpu_product(const ffn_context *context, const ffn_product *product, void *workspace) {
  const entry *choice = kernel_for(context, product);
  if (choice->run_in) return choice->run_in(context, choice->name, product, workspace);
  return choice->run(context, choice->name, product);
}

ffn_status ffn_gpu_gating(const ffn_context *context, const ffn_gating *job) {
  return ffn_run_act_and_mul(context, kernels[GATING].name, job);
}

ffn_status ffn_gpu_decode(const ffn_context *context, const ffn_decoding *job) {
  return ffn_run_dequantize(context, kernels[DECODE].name, job);
}

ffn_status ffn_gpu_sort(const ffn_context *context, const ffn_sorting *job) {
  return ffn_run_sort(context, kernels[SORT].name, job);
}

ffn_status ffn_gpu_mix(const ffn_context *context, const ffn_mixing *job) {
  return ffn_run_mix(context, kernels[MIX].name, job);
}

ffn_status ffn_gpu_route(const ffn_context *context, const ffn_routing *job, void *workspace) {
  (void)workspace;
#if FFN_NVIDIA
  if (ffn_routes_by_warps(context, job)) return ffn_run_route_by_warps(context, kernels[ROUTE_SM80].name, job);
#endif
  return ffn_run_route(context, kernels[ROUTE].name, job);
}

ffn_status ffn_gpu_transform(const ffn_context *context, const ffn_transform *job, void *workspace) {
#if FFN_NVIDIA
  if (ffn_hadamard_is_a_power(context, job))
    return ffn_run_hadamard_of_a_power(context, kernels[HADAMARD_POWERS].name, job);
#endif
  return ffn_run_hadamard(context, kernels[ffn_hadamard_needs_sm80(context, job) ? HADAMARD_SM80 : HADAMARD].name, job,
                          workspace);
}

const char *ffn_gpu_kernel_name(int index, ffn_tier *tier) {
  for (const entry *kernel = kernels; kernel < kernels + FFN_COUNT(kernels); kernel++) {
    const bool built = FFN_NVIDIA || kernel->tier == FFN_TIER_PORTABLE;
    if (!built || index-- > 0) continue;
    *tier = kernel->tier;
    return kernel->name;
  }
  return NULL;
}
