// The warpgroup instructions of sm_90a, each wrapped once.
#pragma once

#include "gpu/device/ptx_sm90.cuh"

constexpr int WARPGROUP = 4 * WARP;

template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// A consumer warpgroup waits until the one before it has passed the turn.
constexpr int FIRST_TURN_BARRIER = 5;

DEVICE void pass_turn(int warpgroup) {
  asm volatile("bar.arrive %0, %1;" ::"r"(FIRST_TURN_BARRIER + warpgroup), "n"(2 * WARPGROUP) : "memory");
}

DEVICE void wait_for_turn(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(FIRST_TURN_BARRIER + warpgroup - 1), "n"(2 * WARPGROUP) : "memory");
}

DEVICE void sync_all_consumers(int threads) { asm volatile("bar.sync 8, %0;" ::"r"(threads) : "memory"); }

DEVICE void sync_own_warpgroup() {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / WARPGROUP), "n"(WARPGROUP) : "memory");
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

template <int COUNT>
DEVICE void pin_registers(uint32_t (&operands)[COUNT]) {
  UNROLL
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(operands[i])::"memory");
}

// Tells the compiler that the old values are no longer wanted. It costs no instruction. An empty asm would not reach
// ptxas, which would then keep them, and so could not change sums in place without spilling.
template <int COUNT>
DEVICE void forget_registers(float (&sums)[COUNT]) {
  UNROLL
  for (int i = 0; i < COUNT; i++) asm volatile("{ .reg .f32 nothing; mov.f32 %0, nothing; }" : "=f"(sums[i]));
}

// Describes an operand in lines of 128 swizzled bytes. Groups of 8 lines are 1 KB apart, and the 64 × 64 squares of a
// transposed operand 8 KB. Only the lower word varies, and it counts chunks.
DEVICE uint64_t wgmma_descriptor_from(uint32_t lower_word) {
  constexpr uint64_t SWIZZLE_128 = 1;
  return lower_word | uint64_t{1024 >> 4} << 32 | SWIZZLE_128 << 62;
}

DEVICE uint64_t wgmma_descriptor(uint32_t address) {
  return wgmma_descriptor_from((address & 0x3ffff) >> 4 | 8192 >> 4 << 16);
}

// The instruction names every register of its sums, so each width needs its own list of operands. The first four,
// %3 to %6, are written out below.
#define WGMMA_SUMS_8(F)
#define WGMMA_SUMS_16(F) WGMMA_SUMS_8(F) F(7, 8, 9, 10)
#define WGMMA_SUMS_24(F) WGMMA_SUMS_16(F) F(11, 12, 13, 14)
#define WGMMA_SUMS_32(F) WGMMA_SUMS_24(F) F(15, 16, 17, 18)
#define WGMMA_SUMS_40(F) WGMMA_SUMS_32(F) F(19, 20, 21, 22)
#define WGMMA_SUMS_48(F) WGMMA_SUMS_40(F) F(23, 24, 25, 26)
#define WGMMA_SUMS_56(F) WGMMA_SUMS_48(F) F(27, 28, 29, 30)
#define WGMMA_SUMS_64(F) WGMMA_SUMS_56(F) F(31, 32, 33, 34)
#define WGMMA_SUMS_72(F) WGMMA_SUMS_64(F) F(35, 36, 37, 38)
#define WGMMA_SUMS_80(F) WGMMA_SUMS_72(F) F(39, 40, 41, 42)
#define WGMMA_SUMS_88(F) WGMMA_SUMS_80(F) F(43, 44, 45, 46)
#define WGMMA_SUMS_96(F) WGMMA_SUMS_88(F) F(47, 48, 49, 50)
#define WGMMA_SUMS_104(F) WGMMA_SUMS_96(F) F(51, 52, 53, 54)
#define WGMMA_SUMS_112(F) WGMMA_SUMS_104(F) F(55, 56, 57, 58)
#define WGMMA_SUMS_120(F) WGMMA_SUMS_112(F) F(59, 60, 61, 62)
#define WGMMA_SUMS_128(F) WGMMA_SUMS_120(F) F(63, 64, 65, 66)
#define WGMMA_SUMS_136(F) WGMMA_SUMS_128(F) F(67, 68, 69, 70)
#define WGMMA_SUMS_144(F) WGMMA_SUMS_136(F) F(71, 72, 73, 74)
#define WGMMA_SUMS_152(F) WGMMA_SUMS_144(F) F(75, 76, 77, 78)
#define WGMMA_SUMS_160(F) WGMMA_SUMS_152(F) F(79, 80, 81, 82)
#define WGMMA_SUMS_168(F) WGMMA_SUMS_160(F) F(83, 84, 85, 86)
#define WGMMA_SUMS_176(F) WGMMA_SUMS_168(F) F(87, 88, 89, 90)
#define WGMMA_SUMS_184(F) WGMMA_SUMS_176(F) F(91, 92, 93, 94)
#define WGMMA_SUMS_192(F) WGMMA_SUMS_184(F) F(95, 96, 97, 98)
#define WGMMA_SUMS_200(F) WGMMA_SUMS_192(F) F(99, 100, 101, 102)
#define WGMMA_SUMS_208(F) WGMMA_SUMS_200(F) F(103, 104, 105, 106)
#define WGMMA_SUMS_216(F) WGMMA_SUMS_208(F) F(107, 108, 109, 110)
#define WGMMA_SUMS_224(F) WGMMA_SUMS_216(F) F(111, 112, 113, 114)
#define WGMMA_SUMS_232(F) WGMMA_SUMS_224(F) F(115, 116, 117, 118)
#define WGMMA_SUMS_240(F) WGMMA_SUMS_232(F) F(119, 120, 121, 122)
#define WGMMA_SUMS_248(F) WGMMA_SUMS_240(F) F(123, 124, 125, 126)
#define WGMMA_SUMS_256(F) WGMMA_SUMS_248(F) F(127, 128, 129, 130)
#define WGMMA_NAME(a, b, c, d) ", %" #a ", %" #b ", %" #c ", %" #d
#define WGMMA_OPERAND(a, b, c, d) , "+f"(sums[(a)-3]), "+f"(sums[(b)-3]), "+f"(sums[(c)-3]), "+f"(sums[(d)-3])

// sums[64 × WIDTH] = a[64 × 16] · b[WIDTH × 16]ᵀ, plus the old sums if `accumulate`. Each warp holds 16 rows, and each
// four of its sums are laid out as in multiply_16x8.
template <ffn_dtype DTYPE, int WIDTH, bool A_TRANSPOSED, bool B_TRANSPOSED, int COUNT>
DEVICE void wgmma(float (&sums)[COUNT], uint64_t a, uint64_t b, int accumulate) {
  // clang-format off
#define WGMMA(width, type, transposes) \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %2, 0; wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." \
               type "." type " {%3, %4, %5, %6" WGMMA_SUMS_##width(WGMMA_NAME) "}, %0, %1, keep, 1, 1, " transposes "; }" \
               : "+l"(a), "+l"(b), "+r"(accumulate) WGMMA_OPERAND(3, 4, 5, 6) WGMMA_SUMS_##width(WGMMA_OPERAND) \
               : "n"(int{A_TRANSPOSED}), "n"(int{B_TRANSPOSED}))
#define WGMMA_OF_WIDTH(width, i, j) \
  if constexpr (WIDTH == (width) && DTYPE == FFN_BFLOAT16) WGMMA(width, "bf16", "%" #i ", %" #j); \
  if constexpr (WIDTH == (width) && DTYPE == FFN_FLOAT16) WGMMA(width, "f16", "%" #i ", %" #j)
  WGMMA_OF_WIDTH(8, 7, 8); WGMMA_OF_WIDTH(16, 11, 12); WGMMA_OF_WIDTH(24, 15, 16);
  WGMMA_OF_WIDTH(32, 19, 20); WGMMA_OF_WIDTH(40, 23, 24); WGMMA_OF_WIDTH(48, 27, 28);
  WGMMA_OF_WIDTH(56, 31, 32); WGMMA_OF_WIDTH(64, 35, 36); WGMMA_OF_WIDTH(72, 39, 40);
  WGMMA_OF_WIDTH(80, 43, 44); WGMMA_OF_WIDTH(88, 47, 48); WGMMA_OF_WIDTH(96, 51, 52);
  WGMMA_OF_WIDTH(104, 55, 56); WGMMA_OF_WIDTH(112, 59, 60); WGMMA_OF_WIDTH(120, 63, 64);
  WGMMA_OF_WIDTH(128, 67, 68); WGMMA_OF_WIDTH(136, 71, 72); WGMMA_OF_WIDTH(144, 75, 76);
  WGMMA_OF_WIDTH(152, 79, 80); WGMMA_OF_WIDTH(160, 83, 84); WGMMA_OF_WIDTH(168, 87, 88);
  WGMMA_OF_WIDTH(176, 91, 92); WGMMA_OF_WIDTH(184, 95, 96); WGMMA_OF_WIDTH(192, 99, 100);
  WGMMA_OF_WIDTH(224, 115, 116); WGMMA_OF_WIDTH(256, 131, 132);
#undef WGMMA_OF_WIDTH
#undef WGMMA
  // clang-format on
}

// The same with `a` in registers as for multiply_16x8. They must not change until it has ended.
template <ffn_dtype DTYPE, int WIDTH, int COUNT>
DEVICE void wgmma_from_registers(float (&sums)[COUNT], uint4 a, uint64_t b, int accumulate) {
  int unused;  // so that the sums have the same numbers as above
  // clang-format off
#define WGMMA(width, type, fragment) \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %2, 0; wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." \
               type "." type " {%3, %4, %5, %6" WGMMA_SUMS_##width(WGMMA_NAME) "}, {" fragment "}, %1, keep, 1, 1, 0; }" \
               : "=r"(unused), "+l"(b), "+r"(accumulate) WGMMA_OPERAND(3, 4, 5, 6) WGMMA_SUMS_##width(WGMMA_OPERAND) \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w))
#define WGMMA_OF_WIDTH(width, i, j, k, l) \
  if constexpr (WIDTH == (width) && DTYPE == FFN_BFLOAT16) WGMMA(width, "bf16", "%" #i WGMMA_THREE(j, k, l)); \
  if constexpr (WIDTH == (width) && DTYPE == FFN_FLOAT16) WGMMA(width, "f16", "%" #i WGMMA_THREE(j, k, l))
#define WGMMA_THREE(j, k, l) ", %" #j ", %" #k ", %" #l
  static_assert(WIDTH == 32 || WIDTH == 64 || WIDTH == 128 || WIDTH == 256);
  WGMMA_OF_WIDTH(32, 19, 20, 21, 22); WGMMA_OF_WIDTH(64, 35, 36, 37, 38);
  WGMMA_OF_WIDTH(128, 67, 68, 69, 70); WGMMA_OF_WIDTH(256, 131, 132, 133, 134);
#undef WGMMA_THREE
#undef WGMMA_OF_WIDTH
#undef WGMMA
  // clang-format on
}
