#include "cpu/choice.h"

#define ENTRY(kernel, isa, epilogue, tier, need, token_counts) \
  { #isa "_" #kernel, tier, need, token_counts, &ffn_cpu_##kernel##_##isa, ffn_cpu_epilogue_##epilogue }
#define FROM(tokens) (~UINT32_C(0) << (tokens))
#define UP_TO(tokens) (~FROM((tokens) + 1))

// The first entry that fits is taken. The panel kernel pads tokens to whole vectors, so the dot kernel keeps the counts
// that would leave much of a vector empty. None may go beyond FFN_CPU_FEW_TOKENS.
static const ffn_cpu_entry entries[] = {
#if defined(__x86_64__)
    ENTRY(tile, amx, avx512, FFN_TIER_AMX, FFN_ANY_BFLOAT16, FROM(5)),
    ENTRY(dot, avx512_bf16, avx512, FFN_TIER_AVX512_BF16, FFN_BFLOAT16_PAIRS, UP_TO(15) | (FROM(17) & UP_TO(22))),
    ENTRY(panel, avx512_bf16, avx512, FFN_TIER_AVX512_BF16, FFN_BFLOAT16_PAIRS, FROM(1)),
    ENTRY(dot, avx512, avx512, FFN_TIER_AVX512, FFN_DENSE_ROWS, UP_TO(15) | (FROM(17) & UP_TO(22))),
    ENTRY(axpy, avx512, avx512, FFN_TIER_AVX512, FFN_DENSE_COLUMNS, UP_TO(16)),
    ENTRY(panel, avx512, avx512, FFN_TIER_AVX512, FFN_ANY_PRODUCT, FROM(1)),
    ENTRY(dot, avx2, avx2, FFN_TIER_AVX2, FFN_DENSE_ROWS, UP_TO(13) | (FROM(17) & UP_TO(21))),
    ENTRY(axpy, avx2, avx2, FFN_TIER_AVX2, FFN_DENSE_COLUMNS, UP_TO(10)),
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

static const ffn_cpu_gating_entry gating_entries[] = {
#if defined(__x86_64__)
    {"avx512_act_and_mul", FFN_TIER_AVX512, ffn_cpu_act_and_mul_avx512},
    {"avx2_act_and_mul", FFN_TIER_AVX2, ffn_cpu_act_and_mul_avx2},
#elif defined(__aarch64__)
    {"neon_act_and_mul", FFN_TIER_NEON, ffn_cpu_act_and_mul_neon},
#endif
    {"scalar_act_and_mul", FFN_TIER_SCALAR, ffn_cpu_act_and_mul_scalar},
};

const ffn_cpu_gating_entry *ffn_cpu_choose_gating(ffn_tier tier) {
  const ffn_cpu_gating_entry *entry = gating_entries;
  while (entry->tier > tier) entry++;
  return entry;
}

static bool has_pairs(const ffn_operand *matrix) { return matrix->column_stride == 1 && matrix->row_stride % 2 == 0; }

static bool meets(const ffn_product *p, ffn_cpu_need need) {
  const ffn_operand *first = &p->weight[0], *last = &p->weight[ffn_weight_count(p) - 1];
  switch (need) {
    case FFN_DENSE_ROWS: return first->column_stride == 1 && last->column_stride == 1;
    case FFN_DENSE_COLUMNS: return (first->row_stride == 1 && last->row_stride == 1) || ffn_columns_interleaved(p);
    case FFN_ANY_BFLOAT16: return p->dtype == FFN_BFLOAT16;
    case FFN_BFLOAT16_PAIRS:
      return p->dtype == FFN_BFLOAT16 && p->k % 2 == 0 && has_pairs(&p->x) && has_pairs(first) && has_pairs(last);
    default: return true;
  }
}

const ffn_cpu_entry *ffn_cpu_choose(ffn_tier tier, const ffn_product *product) {
  const ffn_cpu_entry *entry = entries;

  // On chips with AMX, the bfloat16 dot product is slower than widening.
  while (entry->tier > tier || (entry->tier == FFN_TIER_AVX512_BF16 && tier == FFN_TIER_AMX) ||
         !meets(product, entry->need) || !(entry->token_counts >> ffn_min(product->m, 31) & 1))
    entry++;
  return entry;
}

const char *ffn_cpu_kernel_name(int index, ffn_tier *tier) {
  const int beyond = index - FFN_COUNT(entries);
  if (beyond >= FFN_COUNT(gating_entries)) return NULL;
  *tier = beyond < 0 ? entries[index].tier : gating_entries[beyond].tier;
  return beyond < 0 ? entries[index].name : gating_entries[beyond].name;
}
