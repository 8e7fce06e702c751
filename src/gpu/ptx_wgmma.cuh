// The warpgroup instructions of sm_90a, each wrapped once.
#pragma once

#include "gpu/ptx_sm90.cuh"

constexpr int WARPGROUP = 4 * WARP;

template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Keeps the compiler from moving any use of the sums across this point.
template <int COUNT>
DEVICE void pin_registers(float (&sums)[COUNT]) {
  UNROLL
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// Describes an operand in lines of 128 swizzled bytes. Groups of 8 lines are 1 KB apart, and the 64 × 64 squares of a
// transposed operand 8 KB.
DEVICE uint64_t wgmma_descriptor(uint32_t address) {
  constexpr uint64_t SWIZZLE_128 = 1;
  return (address & 0x3ffff) >> 4 | uint64_t{8192 >> 4} << 16 | uint64_t{1024 >> 4} << 32 | SWIZZLE_128 << 62;
}

// The instruction names every register of its sums, so each width needs its own list.
#define WGMMA_NAMES_32 "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18"
#define WGMMA_NAMES_64 WGMMA_NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define WGMMA_NAMES_96 WGMMA_NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50"
#define WGMMA_NAMES_128 \
  WGMMA_NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define WGMMA_NAMES_160 \
  WGMMA_NAMES_128 ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82"
#define WGMMA_NAMES_192 \
  WGMMA_NAMES_160 ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define WGMMA_NAMES_224 \
  WGMMA_NAMES_192 ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114"
#define WGMMA_NAMES_256 \
  WGMMA_NAMES_224 ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"

#define WGMMA_FOUR(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define WGMMA_SIXTEEN(i) WGMMA_FOUR(i), WGMMA_FOUR((i) + 4), WGMMA_FOUR((i) + 8), WGMMA_FOUR((i) + 12)
#define WGMMA_SUMS_32 WGMMA_SIXTEEN(0)
#define WGMMA_SUMS_64 WGMMA_SUMS_32, WGMMA_SIXTEEN(16)
#define WGMMA_SUMS_96 WGMMA_SUMS_64, WGMMA_SIXTEEN(32)
#define WGMMA_SUMS_128 WGMMA_SUMS_96, WGMMA_SIXTEEN(48)
#define WGMMA_SUMS_160 WGMMA_SUMS_128, WGMMA_SIXTEEN(64)
#define WGMMA_SUMS_192 WGMMA_SUMS_160, WGMMA_SIXTEEN(80)
#define WGMMA_SUMS_224 WGMMA_SUMS_192, WGMMA_SIXTEEN(96)
#define WGMMA_SUMS_256 WGMMA_SUMS_224, WGMMA_SIXTEEN(112)

// sums[64 × WIDTH] = a[64 × 16] · b[WIDTH × 16]ᵀ, plus the old sums if `accumulate`. Each warp holds 16 rows, and each
// four of its sums are laid out as in multiply_16x8.
template <ffn_dtype DTYPE, int WIDTH, bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void wgmma(float (&sums)[WIDTH / 2], uint64_t a, uint64_t b, int accumulate) {
#define WGMMA(width, type, transposes)                                                                                \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %2, 0; wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type \
               "." type " {" WGMMA_NAMES_##width "}, %0, %1, keep, 1, 1, " transposes "; }"                           \
               : "+l"(a), "+l"(b), "+r"(accumulate), WGMMA_SUMS_##width                                               \
               : "n"(int{A_TRANSPOSED}), "n"(int{B_TRANSPOSED}))
#define WGMMA_OF_WIDTH(width, transposes)                                                    \
  if constexpr (WIDTH == (width) && DTYPE == FFN_BFLOAT16) WGMMA(width, "bf16", transposes); \
  if constexpr (WIDTH == (width) && DTYPE == FFN_FLOAT16) WGMMA(width, "f16", transposes)
  WGMMA_OF_WIDTH(32, "%19, %20");
  WGMMA_OF_WIDTH(64, "%35, %36");
  WGMMA_OF_WIDTH(96, "%51, %52");
  WGMMA_OF_WIDTH(128, "%67, %68");
  WGMMA_OF_WIDTH(160, "%83, %84");
  WGMMA_OF_WIDTH(192, "%99, %100");
  WGMMA_OF_WIDTH(224, "%115, %116");
  WGMMA_OF_WIDTH(256, "%131, %132");
#undef WGMMA_OF_WIDTH
#undef WGMMA
}
