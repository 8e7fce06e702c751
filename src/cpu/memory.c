// From FRESH_PAGES_BYTES on, glibc maps fresh pages for every call, and faulting them in can take several times as long
// as the product. Such workspaces get huge pages, and one of KEPT_BYTES is kept for later calls.
#include "cpu/memory.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "common.h"
#include "core/error.h"

enum { FRESH_PAGES_BYTES = 32 << 20, KEPT_BYTES = 64 << 20, HUGE_PAGE_BYTES = 2 << 20 };

static void *_Atomic kept;
static atomic_flag is_lent = ATOMIC_FLAG_INIT;

static void *in_huge_pages(size_t bytes) {
  bytes = (size_t)ffn_round_up((int64_t)bytes, HUGE_PAGE_BYTES);
  void *memory = aligned_alloc(HUGE_PAGE_BYTES, bytes);
#ifdef MADV_HUGEPAGE
  if (memory) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return memory;
}

// NULL if another call has it, or there is no room for it.
static void *borrow_kept(void) {
  if (atomic_flag_test_and_set(&is_lent)) return NULL;
  if (!kept) kept = in_huge_pages(KEPT_BYTES);
  if (kept) return kept;
  atomic_flag_clear(&is_lent);
  return NULL;
}

static void *allocate(size_t bytes) {
  if (bytes < FRESH_PAGES_BYTES) return malloc(bytes);
  void *borrowed = bytes <= KEPT_BYTES ? borrow_kept() : NULL;
  return borrowed ? borrowed : in_huge_pages(bytes);
}

ffn_status ffn_cpu_allocate(const ffn_context *context, size_t bytes, void **memory) {
  (void)context;
  *memory = allocate(bytes);
  return *memory ? FFN_OK : ffn_fail(FFN_OUT_OF_MEMORY, "could not allocate a workspace of %zu bytes", bytes);
}

void ffn_cpu_release(const ffn_context *context, void *memory) {
  (void)context;
  if (memory == kept)
    atomic_flag_clear(&is_lent);
  else
    free(memory);
}
