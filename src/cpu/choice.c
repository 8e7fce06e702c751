#include "cpu/choice.h"

#include "cpu/features.h"
#include "cpu/unpackers.h"

// `base` is the instruction set of its prologue and epilogue.
#define PRODUCT(loop, isa, base, needed, NEED, ...)                                                          \
  {                                                                                                          \
    .name = #isa "_" #loop, .job = FFN_CPU_PRODUCT, .features = (needed), .kernel = &ffn_cpu_##loop##_##isa, \
    .prologue = ffn_cpu_prologue_##base, .epilogue = ffn_cpu_epilogue_##base, .need = (NEED), __VA_ARGS__    \
  }
#define FROM(tokens) .fewest_tokens = (tokens), .most_tokens = INT64_MAX
#define IF(condition) FROM(1), .is_fastest = (condition)
#define UP_TO(tokens) .fewest_tokens = 1, .most_tokens = (tokens)  // for dot, at most FFN_CPU_FEW_TOKENS

#define OTHER(function, isa, JOB, needed, member) \
  { .name = #isa "_" #function, .job = FFN_CPU_##JOB, .features = (needed), .member = ffn_cpu_##function##_##isa }
#define OTHERS(isa, features)                                                                       \
  OTHER(act_and_mul, isa, ACT_AND_MUL, features, rows), OTHER(mix, isa, MIX, features, rows),       \
      OTHER(route, isa, ROUTE, features, route), OTHER(route_few, isa, ROUTE_FEW, features, route), \
      OTHER(hadamard, isa, HADAMARD, features, hadamard), OTHER(dequantize, isa, DEQUANTIZE, features, dequantize)

enum { TOKENS_BEYOND_INTEGERS = 52 };

static bool has_pairs(const ffn_weight_view *w) {
  return w->column_stride == 1 && (w->row_stride | w->expert_stride) % 2 == 0;
}

static bool unpacks(const ffn_weight_view *weight) {
  return !ffn_native_dtype(weight->format) && ffn_unpacking_of(weight).exists;
}

static bool unpacks_to_integers(const ffn_weight_view *weight) {
  const ffn_unpacking unpacking = ffn_unpacking_of(weight);
  return unpacking.exists && (unpacking.codes == FFN_NARROW_CODES || unpacking.codes == FFN_WIDE_CODES);
}

// Gate and up share one packed x, whose order may follow their type.
static bool is_native(const ffn_product *p) {
  return ffn_native_dtype(p->weight[0].format) && p->weight[0].format.code == ffn_last_weight(p)->format.code;
}

static bool is_bfloat16(const ffn_product *p) {
  const bool x_suits = p->x_dtype == FFN_BFLOAT16 || (p->x_dtype == FFN_FLOAT32 && p->may_quantize_x);
  return x_suits && is_native(p) && ffn_native_dtype(p->weight[0].format) == FFN_BFLOAT16;
}

static bool has_dense_rows(const ffn_product *p) {
  return p->weight[0].column_stride == 1 && ffn_last_weight(p)->column_stride == 1;
}

static bool has_dense_columns(const ffn_product *p) {
  return (p->weight[0].row_stride == 1 && ffn_last_weight(p)->row_stride == 1) || ffn_columns_interleaved(p);
}

FFN_INLINE bool meets(const ffn_product *p, ffn_cpu_need need) {
  const ffn_weight_view *first = &p->weight[0], *last = ffn_last_weight(p);
  switch (need) {
    case FFN_ANY_PRODUCT: return true;
    case FFN_ANY_NATIVE: return is_native(p);
    case FFN_DENSE_ROWS: return is_native(p) && has_dense_rows(p);
    case FFN_DENSE_COLUMNS: return is_native(p) && has_dense_columns(p);
    case FFN_BFLOAT16_COLUMNS: return is_bfloat16(p) && has_dense_columns(p);
    case FFN_BFLOAT16_ROWS: return is_bfloat16(p) && has_dense_rows(p);
    case FFN_ANY_BFLOAT16: return is_bfloat16(p);
    case FFN_UNPACKED: return unpacks(first) && unpacks(last);
    case FFN_UNPACKED_INTEGERS: return p->may_quantize_x && unpacks_to_integers(first) && unpacks_to_integers(last);
    case FFN_UNPACKED_TO_BFLOAT16:
      return (p->x_dtype == FFN_BFLOAT16 || p->may_quantize_x) && unpacks(first) && unpacks(last);
    case FFN_BFLOAT16_PAIRS: return is_bfloat16(p) && p->k % 2 == 0 && has_pairs(first) && has_pairs(last);
  }
  return false;
}

// Where `outer` was measured to be the fastest, on a Zen 5.
static bool has_short_k(const ffn_product *p, int64_t tokens) {
  if (meets(p, FFN_DENSE_COLUMNS) && !meets(p, FFN_DENSE_ROWS)) return p->k <= 32 && tokens >= 8;
  return p->k <= (tokens < 3 ? 48 : FFN_CPU_SHORT_K);
}

#if defined(__x86_64__)
enum { MOST_AXPY_TOKENS = 14, MOST_DOT_TOKENS = 20, MOST_PANEL_TOKENS = 47 };  // with AVX-512; the second in pairs

// AMX pads k to 32, takes a while to set up, and cannot write the output itself.
static bool fills_tiles(const ffn_product *p, int64_t tokens) {
  return p->k > 16 && (double)tokens * (double)p->n * (double)p->k > 4096;
}

// Beyond these, `outer` is faster at a short k and `dot` at a long one.
static bool has_short_rows(const ffn_product *p, int64_t tokens) {
  return tokens <= 3 && p->k <= (tokens == 1 ? 384 : 192);
}

// With AVX-512, the other kernels need a long k to pay for adding up lanes or transposing their sums, and many outputs
// to pay for packing x.
static bool is_shallow_or_narrow(const ffn_product *p, int64_t tokens) {
  const bool is_narrow = ffn_cpu_is_narrow(p, tokens);
  if (has_dense_rows(p) || !has_dense_columns(p))
    return has_short_k(p, tokens) || (p->k <= 256 && ffn_ceil_div(p->k, 24) <= tokens) ||
           (is_narrow && tokens > FFN_CPU_FEW_TOKENS);
  return tokens >= 4 && (p->k <= FFN_CPU_SHORT_K || (is_narrow && tokens >= (p->n <= FFN_CPU_PADDING ? 5 : 12)));
}

// Its tile needs fewer loads than panel's, which on an Ice Lake outweighs transposing dense rows.
static bool suits_outer(const ffn_product *p, int64_t tokens) {
  return is_shallow_or_narrow(p, tokens) || (tokens > MOST_AXPY_TOKENS && meets(p, FFN_DENSE_COLUMNS)) ||
         (tokens > MOST_PANEL_TOKENS && meets(p, FFN_DENSE_ROWS));
}

// It makes its own pairs, and so takes any layout at twice the rate. `axpy` reads memory faster, but not a cache.
static bool suits_outer_in_pairs(const ffn_product *p, int64_t tokens) {
  enum { CACHED_WEIGHTS = 4 << 20 };
  if (is_shallow_or_narrow(p, tokens) || (tokens >= 8 && p->k <= (tokens < 64 ? 192 : 512))) return true;
  if (has_dense_rows(p)) return tokens > MOST_DOT_TOKENS && !meets(p, FFN_BFLOAT16_PAIRS);
  return tokens >= (p->n * p->k <= CACHED_WEIGHTS ? 10 : MOST_AXPY_TOKENS);
}
#endif

// The first entry that fits is taken. `dot` and `axpy` serve while memory is the limit, and each hands over at the
// number of tokens from which the next kernel was measured to be faster. `ffnkit-bench --tokens` shows the steps.
static const ffn_cpu_entry entries[] = {
#if defined(__x86_64__)
    // AMX pads the tokens to 16, and at 5 already takes no longer than dot at 4.
    PRODUCT(columns, amx, avx512_bf16, FFN_HAS_AMX, FFN_BFLOAT16_COLUMNS, FROM(5), .is_fastest = fills_tiles),
    PRODUCT(rows, amx, avx512_bf16, FFN_HAS_AMX, FFN_ANY_BFLOAT16, FROM(5), .is_fastest = fills_tiles),
    // Decoding to bfloat16 takes as long as 7 tokens in floats, or TOKENS_BEYOND_INTEGERS in integers.
    PRODUCT(decoded, amx, avx512, FFN_HAS_AMX, FFN_UNPACKED_TO_BFLOAT16, FROM(7)),
    PRODUCT(integers, avx512_vnni, avx512, FFN_HAS_AVX512_VNNI, FFN_UNPACKED_INTEGERS, FROM(1)),
    PRODUCT(integers, avx512, avx512, FFN_HAS_AVX512, FFN_UNPACKED_INTEGERS, FROM(1)),
    PRODUCT(floats, avx512_vnni, avx512, FFN_HAS_AVX512_VNNI, FFN_UNPACKED, UP_TO(12)),
    PRODUCT(floats, avx512, avx512, FFN_HAS_AVX512, FFN_UNPACKED, UP_TO(12)),
    PRODUCT(short_dot, avx512, avx512, FFN_HAS_AVX512, FFN_DENSE_ROWS, IF(has_short_rows)),
    PRODUCT(outer, avx512_bf16, avx512_bf16, FFN_HAS_AVX512_BF16, FFN_ANY_BFLOAT16, IF(suits_outer_in_pairs)),
    // The bfloat16 dot product makes panel 1.8 times as fast on a Zen 5, and 1.5 times as slow on a Xeon.
    PRODUCT(dot, avx512_bf16, avx512_bf16, FFN_HAS_AVX512_BF16, FFN_BFLOAT16_ROWS, UP_TO(MOST_DOT_TOKENS)),
    PRODUCT(panel, avx512_bf16, avx512_bf16, FFN_HAS_AVX512_BF16, FFN_BFLOAT16_PAIRS, FROM(1)),
    PRODUCT(outer, avx512, avx512, FFN_HAS_AVX512, FFN_ANY_NATIVE, IF(suits_outer)),
    // Here panel pads 25 tokens to 32, and is level with dot at 24.
    PRODUCT(dot, avx512, avx512, FFN_HAS_AVX512, FFN_DENSE_ROWS, UP_TO(24)),
    PRODUCT(axpy, avx512, avx512, FFN_HAS_AVX512, FFN_DENSE_COLUMNS, UP_TO(MOST_AXPY_TOKENS)),
    PRODUCT(panel, avx512, avx512, FFN_HAS_AVX512, FFN_ANY_PRODUCT, FROM(1)),
    OTHERS(avx512, FFN_HAS_AVX512),
    PRODUCT(integers, avx2, avx2, FFN_HAS_AVX2, FFN_UNPACKED_INTEGERS, FROM(1)),
    PRODUCT(floats, avx2, avx2, FFN_HAS_AVX2, FFN_UNPACKED, UP_TO(12)),
    PRODUCT(short_dot, avx2, avx2, FFN_HAS_AVX2, FFN_DENSE_ROWS, IF(has_short_rows)),
    PRODUCT(outer, avx2, avx2, FFN_HAS_AVX2, FFN_ANY_NATIVE, IF(has_short_k)),
    PRODUCT(dot, avx2, avx2, FFN_HAS_AVX2, FFN_DENSE_ROWS, UP_TO(13)),
    PRODUCT(axpy, avx2, avx2, FFN_HAS_AVX2, FFN_DENSE_COLUMNS, UP_TO(12)),
    PRODUCT(panel, avx2, avx2, FFN_HAS_AVX2, FFN_ANY_PRODUCT, FROM(1)),
    OTHERS(avx2, FFN_HAS_AVX2),
#elif defined(__aarch64__)
    // These thresholds are estimates: NEON has run only under emulation.
    PRODUCT(integers, neon_dot, neon, FFN_HAS_NEON_DOT, FFN_UNPACKED_INTEGERS, FROM(1)),
    PRODUCT(floats, neon_dot, neon, FFN_HAS_NEON_DOT, FFN_UNPACKED, UP_TO(12)),
    PRODUCT(floats, neon, neon, FFN_HAS_NEON, FFN_UNPACKED, UP_TO(12)),
    PRODUCT(outer, neon, neon, FFN_HAS_NEON, FFN_ANY_NATIVE, IF(has_short_k)),
    PRODUCT(dot, neon, neon, FFN_HAS_NEON, FFN_DENSE_ROWS, UP_TO(15)),
    PRODUCT(axpy, neon, neon, FFN_HAS_NEON, FFN_DENSE_COLUMNS, UP_TO(11)),
    PRODUCT(panel, neon, neon, FFN_HAS_NEON, FFN_ANY_PRODUCT, FROM(1)),
    OTHERS(neon, FFN_HAS_NEON),
#endif
    PRODUCT(outer, scalar, scalar, 0, FFN_ANY_NATIVE, IF(has_short_k)),
    PRODUCT(dot, scalar, scalar, 0, FFN_DENSE_ROWS, UP_TO(16)),
    PRODUCT(axpy, scalar, scalar, 0, FFN_DENSE_COLUMNS, UP_TO(8)),
    PRODUCT(panel, scalar, scalar, 0, FFN_ANY_PRODUCT, FROM(1)),
    OTHERS(scalar, 0),
};

static bool is_for(const ffn_cpu_entry *entry, ffn_cpu_job job, ffn_features present) {
  return entry->job == job && (entry->features & ~present) == 0;
}

const ffn_cpu_entry *ffn_cpu_choose_for(ffn_tier tier, ffn_cpu_job job) {
  const ffn_features present = ffn_cpu_features(tier);
  const ffn_cpu_entry *entry = entries;
  while (!is_for(entry, job, present)) entry++;
  return entry;
}

// For batch invariance, every count takes the kernel for this one: a kernel for few tokens where rows are dense or
// unpack, unless there is AMX, and else panel.
static int64_t invariant_tokens(const ffn_product *product) {
  return meets(product, FFN_DENSE_ROWS) || meets(product, FFN_UNPACKED) ? 8 : INT64_MAX;
}

static bool fits(const ffn_cpu_entry *entry, const ffn_product *product, int64_t tokens) {
  if (tokens < entry->fewest_tokens || tokens > entry->most_tokens || !meets(product, entry->need)) return false;
  if (entry->is_fastest && !entry->is_fastest(product, tokens)) return false;
  if (entry->need == FFN_UNPACKED_TO_BFLOAT16 && tokens < TOKENS_BEYOND_INTEGERS &&
      meets(product, FFN_UNPACKED_INTEGERS))
    return false;
  return !(entry->features & FFN_HAS_AMX) || ffn_cpu_claim_amx();
}

const ffn_cpu_entry *ffn_cpu_choose(ffn_tier tier, const ffn_product *product, int64_t tokens) {
  const ffn_features present = ffn_cpu_features(tier);
  if (product->batch_invariant) tokens = invariant_tokens(product);
  const ffn_cpu_entry *entry = entries;
  while (!is_for(entry, FFN_CPU_PRODUCT, present) || !fits(entry, product, tokens)) entry++;
  return entry;
}

// A kernel's tier is the lowest that allows all that it needs.
const char *ffn_cpu_kernel_name(int index, ffn_tier *tier) {
  if (index >= FFN_COUNT(entries)) return NULL;
  int lowest = 0;
  while (entries[index].features & ~ffn_tier_at(lowest)->features) lowest++;
  *tier = ffn_tier_at(lowest)->tier;
  return entries[index].name;
}
