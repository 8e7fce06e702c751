// A strip is up to FFN_CPU_MAX_TOKENS tokens of one expert, with the kernel that suits so many. Its x is packed, and
// then multiplied by one block of the weight's rows after another.
#pragma once

#include "cpu/choice.h"
#include "cpu/room.h"

// What all strips of a product have in common.
typedef struct {
  const ffn_context *context;
  const ffn_product *product;
  const ffn_product *unswapped;  // the caller's, if `product` is its transpose; else NULL
  int workers;
  bool interleaved;  // gate and up are multiplied as one weight
  int packings;      // of x: one, or one for each weight
  ffn_cpu_room room;
  ffn_cpu_moments *moments;
  float *packed, *worker_memory;
} ffn_cpu_plan;

typedef struct {
  int64_t first;
  int32_t tokens, expert;
  const ffn_cpu_entry *entry;
  float *packed;  // NULL if each worker packs it, or nobody does
  int64_t column_blocks, first_item;
} ffn_cpu_strip;

FFN_INLINE float *ffn_cpu_memory_of(const ffn_cpu_plan *plan, int worker) {
  return plan->worker_memory + worker * plan->room.worker_floats;
}

// The blocks that a strip of so many tokens needs, at the least.
int64_t ffn_cpu_fewest_blocks(const ffn_cpu_plan *plan, const ffn_cpu_kernel *kernel, int64_t tokens);

// The tokens whose room so many take when they are packed.
int64_t ffn_cpu_packed_tokens(const ffn_cpu_kernel *kernel, int64_t tokens);

// Whether each worker has room to pack so many tokens for itself, and had better do so.
bool ffn_cpu_workers_pack(const ffn_cpu_plan *plan, const ffn_cpu_kernel *kernel, int64_t tokens);

// Whether the kernel takes x where it lies, so that nothing is packed.
bool ffn_cpu_skips_packing(const ffn_cpu_plan *plan, const ffn_cpu_entry *entry);

// Whether the kernel writes the output itself, with no epilogue.
bool ffn_cpu_skips_epilogue(const ffn_cpu_plan *plan, const ffn_cpu_kernel *kernel);

// FFN_CPU_PACKING_STEP columns from `begin` on, for weight `slot`.
void ffn_cpu_pack_piece(const ffn_cpu_plan *plan, const ffn_cpu_strip *strip, int slot, int64_t begin, int worker);
void ffn_cpu_pack_strip(const ffn_cpu_plan *plan, const ffn_cpu_strip *strip, int worker);

// Computes the output of column blocks [begin, end), as one block.
void ffn_cpu_multiply_strip(const ffn_cpu_plan *plan, const ffn_cpu_strip *strip, int64_t begin, int64_t end,
                            int worker);
