#include "cpu/choice.h"

#include "cpu/features.h"

#define ENTRY(kernel, isa, epilogue, tier, need, tokens) \
  { #isa "_" #kernel, tier, need, tokens, &ffn_cpu_##kernel##_##isa, ffn_cpu_epilogue_##epilogue }
#define FROM(tokens) tokens, INT64_MAX
#define UP_TO(tokens) 1, tokens  // for dot, at most FFN_CPU_FEW_TOKENS

// The first entry that fits is taken.
static const ffn_cpu_entry entries[] = {
#if defined(__x86_64__)
    ENTRY(columns, amx, avx512, FFN_TIER_AMX, FFN_BFLOAT16_COLUMNS, FROM(5)),
    ENTRY(rows, amx, avx512, FFN_TIER_AMX, FFN_ANY_BFLOAT16, FROM(5)),
    ENTRY(dot, avx512_bf16, avx512, FFN_TIER_AVX512_BF16, FFN_BFLOAT16_PAIRS, UP_TO(15)),
    ENTRY(panel, avx512_bf16, avx512, FFN_TIER_AVX512_BF16, FFN_BFLOAT16_PAIRS, FROM(1)),
    ENTRY(dot, avx512, avx512, FFN_TIER_AVX512, FFN_DENSE_ROWS, UP_TO(24)),
    ENTRY(axpy, avx512, avx512, FFN_TIER_AVX512, FFN_DENSE_COLUMNS, UP_TO(32)),
    ENTRY(panel, avx512, avx512, FFN_TIER_AVX512, FFN_ANY_PRODUCT, FROM(1)),
    ENTRY(dot, avx2, avx2, FFN_TIER_AVX2, FFN_DENSE_ROWS, UP_TO(13)),
    ENTRY(axpy, avx2, avx2, FFN_TIER_AVX2, FFN_DENSE_COLUMNS, UP_TO(12)),
    ENTRY(panel, avx2, avx2, FFN_TIER_AVX2, FFN_ANY_PRODUCT, FROM(1)),
#elif defined(__aarch64__)
    ENTRY(dot, neon, neon, FFN_TIER_NEON, FFN_DENSE_ROWS, UP_TO(15)),
    ENTRY(axpy, neon, neon, FFN_TIER_NEON, FFN_DENSE_COLUMNS, UP_TO(11)),
    ENTRY(panel, neon, neon, FFN_TIER_NEON, FFN_ANY_PRODUCT, FROM(1)),
#endif
    ENTRY(dot, scalar, scalar, FFN_TIER_SCALAR, FFN_DENSE_ROWS, UP_TO(16)),
    ENTRY(axpy, scalar, scalar, FFN_TIER_SCALAR, FFN_DENSE_COLUMNS, UP_TO(8)),
    ENTRY(panel, scalar, scalar, FFN_TIER_SCALAR, FFN_ANY_PRODUCT, FROM(1)),
};

#define ROW_ENTRY(isa, tier)                                                                        \
  {                                                                                                 \
    tier, {#isa "_act_and_mul", #isa "_mix", #isa "_route", #isa "_hadamard"},                      \
        {ffn_cpu_act_and_mul_##isa, ffn_cpu_mix_##isa}, ffn_cpu_route_##isa, ffn_cpu_hadamard_##isa \
  }

static const ffn_cpu_row_entry row_entries[] = {
#if defined(__x86_64__)
    ROW_ENTRY(avx512, FFN_TIER_AVX512),
    ROW_ENTRY(avx2, FFN_TIER_AVX2),
#elif defined(__aarch64__)
    ROW_ENTRY(neon, FFN_TIER_NEON),
#endif
    ROW_ENTRY(scalar, FFN_TIER_SCALAR),
};

const ffn_cpu_row_entry *ffn_cpu_choose_rows(ffn_tier tier) {
  const ffn_cpu_row_entry *entry = row_entries;
  while (entry->tier > tier) entry++;
  return entry;
}

static bool has_pairs(const ffn_operand *matrix) { return matrix->column_stride == 1 && matrix->row_stride % 2 == 0; }

static bool has_dense_columns(const ffn_product *p) {
  return (p->weight[0].row_stride == 1 && p->weight[ffn_weight_count(p) - 1].row_stride == 1) ||
         ffn_columns_interleaved(p);
}

static bool meets(const ffn_product *p, ffn_cpu_need need) {
  const ffn_operand *first = &p->weight[0], *last = &p->weight[ffn_weight_count(p) - 1];
  switch (need) {
    case FFN_DENSE_ROWS: return first->column_stride == 1 && last->column_stride == 1;
    case FFN_DENSE_COLUMNS: return has_dense_columns(p);
    case FFN_BFLOAT16_COLUMNS: return p->dtype == FFN_BFLOAT16 && has_dense_columns(p);
    case FFN_ANY_BFLOAT16: return p->dtype == FFN_BFLOAT16;
    case FFN_BFLOAT16_PAIRS:
      return p->dtype == FFN_BFLOAT16 && (p->k | p->expert_stride[0] | p->expert_stride[1]) % 2 == 0 &&
             has_pairs(&p->x) && has_pairs(first) && has_pairs(last);
    default: return true;
  }
}

// For batch invariance, every count takes the kernel for this one: dot for dense rows, unless there is AMX, and else
// panel.
static int64_t invariant_tokens(const ffn_product *product) { return meets(product, FFN_DENSE_ROWS) ? 8 : INT64_MAX; }

static bool fits(const ffn_cpu_entry *entry, ffn_tier tier, const ffn_product *product, int64_t tokens) {
  if (entry->tier > tier || tokens < entry->fewest_tokens || tokens > entry->most_tokens) return false;
  // On chips with AMX, the bfloat16 dot product is slower than widening. It also depends on how x lies.
  if (entry->need == FFN_BFLOAT16_PAIRS && (tier == FFN_TIER_AMX || product->batch_invariant)) return false;
  return meets(product, entry->need) && (entry->tier != FFN_TIER_AMX || ffn_cpu_claim_amx());
}

const ffn_cpu_entry *ffn_cpu_choose(ffn_tier tier, const ffn_product *product, int64_t tokens) {
  if (product->batch_invariant) tokens = invariant_tokens(product);
  const ffn_cpu_entry *entry = entries;
  while (!fits(entry, tier, product, tokens)) entry++;
  return entry;
}

const char *ffn_cpu_kernel_name(int index, ffn_tier *tier) {
  const int beyond = index - FFN_COUNT(entries), set = beyond / FFN_CPU_ROW_OPERATIONS;
  if (set >= FFN_COUNT(row_entries)) return NULL;
  *tier = beyond < 0 ? entries[index].tier : row_entries[set].tier;
  return beyond < 0 ? entries[index].name : row_entries[set].names[beyond % FFN_CPU_ROW_OPERATIONS];
}
