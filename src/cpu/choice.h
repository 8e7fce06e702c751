// The list of CPU kernels, and the choice among them.
#pragma once

#include "core/tiers.h"
#include "cpu/kernels.h"

// What a kernel needs of a product.
typedef enum {
  FFN_ANY_PRODUCT,
  FFN_ANY_NATIVE,            // weights of one type
  FFN_DENSE_ROWS,            // of native weights
  FFN_DENSE_COLUMNS,         // likewise
  FFN_BFLOAT16_COLUMNS,      // the same, with weights of that type, and an x that has it or may be rounded to it
  FFN_BFLOAT16_ROWS,         // likewise, with dense rows
  FFN_ANY_BFLOAT16,          // with any strides
  FFN_UNPACKED,              // both weights have an unpacker that suits their layout
  FFN_UNPACKED_INTEGERS,     // with integer codes, and x may be rounded
  FFN_UNPACKED_TO_BFLOAT16,  // x has that type, or may be rounded
  FFN_BFLOAT16_PAIRS,        // the weights can be read as float32 matrices of half the width; x is passed as such too
} ffn_cpu_need;

typedef enum {
  FFN_CPU_PRODUCT,
  FFN_CPU_ACT_AND_MUL,
  FFN_CPU_MIX,
  FFN_CPU_ROUTE,
  FFN_CPU_ROUTE_FEW,
  FFN_CPU_HADAMARD,
  FFN_CPU_DEQUANTIZE
} ffn_cpu_job;

typedef struct {
  const char *name;
  ffn_cpu_job job;
  ffn_features features;  // that it needs
  union {                 // by job
    const ffn_cpu_kernel *kernel;
    ffn_cpu_row_kernel *rows;
    ffn_cpu_route_kernel *route;
    ffn_cpu_hadamard_kernel *hadamard;
    ffn_cpu_dequantizer *dequantize;
  };

  // Of a product's.
  ffn_cpu_prologue *prologue;
  ffn_cpu_epilogue *epilogue;
  ffn_cpu_need need;
  int64_t fewest_tokens, most_tokens;                              // for which it is the fastest
  bool (*is_fastest)(const ffn_product *product, int64_t tokens);  // optional, where the tokens alone do not say
} ffn_cpu_entry;

// The type in which a product's kernel wants x.
FFN_INLINE ffn_dtype ffn_cpu_operand_dtype(const ffn_cpu_entry *entry, const ffn_product *product) {
  const ffn_cpu_need need = entry->need;
  const bool wants_bfloat16 = need == FFN_BFLOAT16_COLUMNS || need == FFN_BFLOAT16_ROWS || need == FFN_ANY_BFLOAT16 ||
                              need == FFN_BFLOAT16_PAIRS;
  return wants_bfloat16 ? FFN_BFLOAT16 : product->x_dtype;
}

// Whether threads had better share out the tokens than the outputs, which are few. A float32 x is multiplied where it
// lies, so there the blocks of a longer row repeat no work.
FFN_INLINE bool ffn_cpu_is_narrow(const ffn_product *product, int64_t tokens) {
  enum { ALWAYS_FEW = 2 * FFN_CPU_PADDING, MOST_IN_FLOAT32 = 1024, MOST_PER_TOKEN = 16 };
  const int64_t n = product->n;
  if (n <= ALWAYS_FEW || n <= ffn_min(tokens, FFN_CPU_MAX_ROWS)) return true;
  if (ffn_common_dtype(product) != FFN_FLOAT32 || product->groups.experts || product->batch_invariant) return false;
  return n <= MOST_IN_FLOAT32 && tokens > FFN_CPU_FEW_TOKENS && tokens > n / MOST_PER_TOKEN;
}

// The first is for any job but a product.
const ffn_cpu_entry *ffn_cpu_choose_for(ffn_tier tier, ffn_cpu_job job);
const ffn_cpu_entry *ffn_cpu_choose(ffn_tier tier, const ffn_product *product, int64_t tokens);
const char *ffn_cpu_kernel_name(int index, ffn_tier *tier);
