// A norm of more than a block can hold. The first blocks each write one token to the workspace, and tell every block so
// through a mailbox of its own. The product then loads x from there, as if there were no norm.
//
// A workspace starts with any contents, so a message is a number that is not met by chance, and whoever comes second to
// a mailbox empties it. The GPU need not run all blocks at once, so one that has waited too long does all the work
// itself.
#pragma once

#include "gpu/device/held_norm.cuh"
#include "gpu/device/ptx_sm90.cuh"

constexpr uint64_t NO_MAIL = 0, TOKEN_IS_READY = 0xffd7a1c9ffb35e6d, READER_HAS_LEFT = 0xffe94b87ffc6f213;

DEVICE uint64_t *mailbox_of(const ffn_product &p, int block, int token) {
  return p.normalized.mailboxes + block * FFN_HELD_TOKENS + token;
}

// Returns whether the other had come first.
DEVICE bool meet_at(uint64_t *mailbox, uint64_t own, uint64_t other) {
  if (exchange_in_order(mailbox, own) != other) return false;
  *mailbox = NO_MAIL;
  return true;
}

// Called by a whole warp. Returns whether the lane's token is ready.
DEVICE bool await_tokens(const ffn_product &p) {
  constexpr int PATIENCE = 100;  // readings of a mailbox, each of up to a microsecond
  uint64_t *mailbox = mailbox_of(p, blockIdx.x, min((int)threadIdx.x, (int)p.m - 1));
  ROLLED
  for (int polls = 0; polls < PATIENCE; polls++) {
    if (__any_sync(~0U, load_in_order(mailbox) != TOKEN_IS_READY)) continue;
    if (threadIdx.x < p.m) *mailbox = NO_MAIL;
    return true;
  }
  return threadIdx.x >= p.m || meet_at(mailbox, READER_HAS_LEFT, TOKEN_IS_READY);
}

DEVICE void prefetch_vector(const ffn_addend &vector, int k, bool nearby) {
  constexpr int APART = 32;  // elements
  ROLLED
  for (int column = APART * threadIdx.x; vector.data && column < k; column += APART * HOLDING_THREADS)
    if (nearby)
      prefetch_nearby(ffn_element(vector.data, vector.dtype, column));
    else
      prefetch_line(ffn_element(vector.data, vector.dtype, column));
}

// Called by the block's first HOLDING_THREADS, before the earlier kernels have ended.
DEVICE void share_norm(const ffn_product &p, const ffn_held_x &held, char *shared, ffn_dtype dtype) {
  const int tokens = (int)p.m, k = (int)p.k;
  if (blockIdx.x < tokens) prefetch_vector(p.norm.gain, k, false);
  wait_for_earlier_kernels();
  if (blockIdx.x < tokens) prefetch_vector(p.norm.gain, k, true), prefetch_vector(p.norm.bias, k, true);

  ROLLED
  for (bool is_alone = false;; is_alone = true) {
    ROLLED
    for (int token = is_alone ? 0 : blockIdx.x; token < tokens; token += is_alone ? 1 : gridDim.x) {
      char *source = (char *)address_in(dtype, held.source, token, 0);
      const held_rows row = {p.norm, dtype, source, (const char *)p.norm.gain.data, (const char *)p.norm.bias.data,
                             0,      1,     k};
      row.normalize((float *)(shared + held.sums), (char *)address_in(dtype, p.x, token, 0));
      if (!is_alone && threadIdx.x < gridDim.x)
        meet_at(mailbox_of(p, threadIdx.x, token), TOKEN_IS_READY, READER_HAS_LEFT);
    }
    if (is_alone) break;
    const bool is_missing = warp_index() == 0 && !await_tokens(p);
    if (!any_of_some_threads(HOLDING_THREADS, is_missing)) break;
  }
  if (threadIdx.x < WARP) barrier_arrive(shared_address(shared) + held.barrier);
}

// Called by those who load x.
DEVICE void wait_for_shared_norm(const ffn_held_x &held, uint32_t shared) {
  barrier_wait(shared + held.barrier, 0);
#if __CUDA_ARCH__ >= 900
  fence_before_async_reading_of_memory();
#endif
}
