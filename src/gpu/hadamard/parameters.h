// The Hadamard kernels, as the host sees them. Each takes an ffn_transform, an ffn_hadamard_plan and an ffn_signs.
#pragma once

#include "core/transform.h"

enum {
  FFN_HADAMARD_MAX_THREADS = 512,
  FFN_HADAMARD_LAST_LOW = 8,  // the middle pass takes the bits up to this one, and the last pass up to four from it on
  FFN_HADAMARD_LAST_BITS = 4,
  FFN_HADAMARD_SPAN = 1024,  // a tile's memory is a multiple of this many elements
};

// How a tile is loaded. Each has dealt with this many of the lowest bits by the time that it is in memory.
typedef enum { FFN_LOAD_ELEMENTS = 0, FFN_LOAD_VECTORS = 3, FFN_LOAD_PRODUCTS = 4 } ffn_hadamard_load;

// Where a run lies while it is transformed.
typedef enum { FFN_RUN_FITS, FFN_RUN_IN_SLICES, FFN_RUN_IN_A_CLUSTER, FFN_RUN_SPILLS } ffn_hadamard_room;

typedef struct {
  int64_t tiles;
  int tile_runs, tile_floats;
  int slab, top_bits;  // a thread loads 8 vectors `slab` apart, which takes care of so many of the highest bits
  int ahead;           // from a tile to the one that its block fetches
  int staging_bytes;   // of shared memory, if the input passes through it
  int swizzle;         // see staged_input
  bool prefetches;
  bool one_pass;         // a single pass takes all the bits that the load leaves, at the price of shorter stores
  int slice_bits;        // see slices.cuh
  float *spilled_tiles;  // if a tile does not fit shared memory: one for each block
} ffn_hadamard_plan;

// Where an element lies in a tile. The padding spreads every pass's accesses over the banks.
FFN_CONSTEXPR int ffn_padded_index(int element) { return element + (element >> 5) * 4 + (element >> 8) * 8; }

FFN_EXTERN_C const void *ffn_hadamard_kernel(ffn_dtype dtype, ffn_hadamard_load load, ffn_hadamard_room room);
FFN_EXTERN_C const void *ffn_hadamard_kernel_sm80(ffn_dtype dtype, ffn_hadamard_load load, bool staged,
                                                  ffn_hadamard_room room);
