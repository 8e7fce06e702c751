// What lies where in a product's workspace: the moments of x's rows, the packed x, and then each worker's own memory.
#pragma once

#include "cpu/kernels.h"

enum {
  FFN_CPU_OWN_PACKING = 1 << 16,  // floats of a worker's memory, for an x that it packs for itself
  FFN_CPU_WIDE_SUMS = 8192,       // floats of sums in a wide block, which must stay in the first-level cache
};

// In floats, unless the name says otherwise.
typedef struct {
  int64_t moments_bytes;

  int packings;            // of x that there is room for
  int64_t tokens;          // in each of them
  int64_t token_floats;    // of one token's packed x
  int64_t packing_floats;  // of one packing

  // A worker's memory, in order. While it packs, the prologue borrows all that lies before its own packing.
  int64_t sums_floats;     // for each of two weights
  int64_t units, scratch;  // where these begin
  int64_t packing_end;     // of an x that it packs for itself; the number of that x's strip follows
  int64_t worker_floats;
} ffn_cpu_room;

FFN_INLINE int64_t ffn_cpu_padded(int64_t count) { return ffn_round_up(count, FFN_CPU_PADDING); }

// For the product as it is, or with its operands swapped.
ffn_cpu_room ffn_cpu_room_for(const ffn_product *product, bool is_swapped);
int64_t ffn_cpu_room_bytes(const ffn_cpu_room *room, int workers);
