// The list of CPU kernels, and the choice among them.
#pragma once

#include "cpu/kernels.h"

// What a kernel needs of a product.
typedef enum {
  FFN_ANY_PRODUCT,
  FFN_DENSE_ROWS,     // of the weights
  FFN_DENSE_COLUMNS,  // likewise
  FFN_ANY_BFLOAT16,
  FFN_BFLOAT16_PAIRS,  // x and the weights can be read as float32 matrices of half the width, and are passed as such
} ffn_cpu_need;

typedef struct {
  const char *name;
  ffn_tier tier;
  ffn_cpu_need need;
  uint32_t token_counts;  // bit m is set if it is the fastest for m tokens; bit 31 stands for all larger counts too
  const ffn_cpu_kernel *kernel;
  ffn_cpu_epilogue *epilogue;
} ffn_cpu_entry;

typedef struct {
  const char *name;
  ffn_tier tier;
  ffn_cpu_gating_kernel *kernel;
} ffn_cpu_gating_entry;

const ffn_cpu_gating_entry *ffn_cpu_choose_gating(ffn_tier tier);
const ffn_cpu_entry *ffn_cpu_choose(ffn_tier tier, const ffn_product *product);
const char *ffn_cpu_kernel_name(int index, ffn_tier *tier);
