#include "cpu/features.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

static ffn_features hardware;
static bool is_amd, amx_permitted;
static pthread_once_t detected = PTHREAD_ONCE_INIT, asked = PTHREAD_ONCE_INIT;

static bool has_all(unsigned word, unsigned bits) { return (word & bits) == bits; }

static void detect(void) {
  enum { YMM_STATE = 0x6, ZMM_STATE = 0xe0, TILE_STATE = 0x60000, AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24 };
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0, saved_state = 0;
  is_amd = __get_cpuid(0, &eax, &ebx, &ecx, &edx) && ebx == signature_AMD_ebx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return;
  __asm__("xgetbv" : "=a"(saved_state), "=d"(edx) : "c"(0));  // the registers that the system saves
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !has_all(saved_state, YMM_STATE) || !has_all(ebx, bit_AVX2))
    return;
  hardware |= FFN_HAS_AVX2;
  if (!has_all(saved_state, ZMM_STATE) || !has_all(ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL))
    return;
  hardware |= FFN_HAS_AVX512 | (has_all(ecx, bit_AVX512VNNI) ? FFN_HAS_AVX512_VNNI : 0);
  const bool has_tiles = has_all(saved_state, TILE_STATE) && has_all(edx, AMX_BF16 | AMX_TILE);
  if (eax < 1 || !__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) || !has_all(eax, bit_AVX512BF16)) return;
  hardware |= FFN_HAS_AVX512_BF16 | (has_tiles ? FFN_HAS_AMX : 0);
}

// Linux refuses if, for one, a thread's signal stack is too small for the tile registers.
static void ask_for_amx(void) {
#ifdef __linux__
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  amx_permitted = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#endif
}

static ffn_features hardware_features(void) {
  pthread_once(&detected, detect);
  // Without AMX, Intel's bfloat16 dot product would be the best tier, but it is slower than widening.
  return !is_amd && !(hardware & FFN_HAS_AMX) ? hardware & ~(ffn_features)FFN_HAS_AVX512_BF16 : hardware;
}

bool ffn_cpu_streams_to_l1(void) {
  pthread_once(&detected, detect);
  return is_amd;
}

bool ffn_cpu_claim_amx(void) {
  pthread_once(&asked, ask_for_amx);
  return amx_permitted;
}

void ffn_cpu_name(char *name, size_t size) {
  unsigned brand[13] = {0};
  for (size_t i = 0; i < 3; i++)
    __get_cpuid(0x80000002 + (unsigned)i, &brand[4 * i], &brand[4 * i + 1], &brand[4 * i + 2], &brand[4 * i + 3]);
  const char *text = (const char *)brand + strspn((const char *)brand, " ");
  int length = (int)strlen(text);
  while (length > 0 && text[length - 1] == ' ') length--;
  snprintf(name, size, "%.*s", length, text);
}

#elif defined(__aarch64__)
#ifdef __linux__
#include <sys/auxv.h>
#endif

static ffn_features hardware_features(void) {
#if defined(__ARM_FEATURE_DOTPROD)
  return FFN_HAS_NEON | FFN_HAS_NEON_DOT;
#elif defined(HWCAP_ASIMDDP)
  return FFN_HAS_NEON | (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? FFN_HAS_NEON_DOT : 0);
#else
  return FFN_HAS_NEON;
#endif
}

bool ffn_cpu_streams_to_l1(void) { return false; }
bool ffn_cpu_claim_amx(void) { return false; }
void ffn_cpu_name(char *name, size_t size) { snprintf(name, size, "AArch64"); }

#else

static ffn_features hardware_features(void) { return 0; }
bool ffn_cpu_streams_to_l1(void) { return false; }
bool ffn_cpu_claim_amx(void) { return false; }
void ffn_cpu_name(char *name, size_t size) { snprintf(name, size, "CPU"); }

#endif

ffn_tier ffn_cpu_tier(ffn_tier ceiling) {
  const ffn_features present = hardware_features();
  ffn_tier best = FFN_TIER_SCALAR;
  const ffn_tier_row *row = NULL;
  for (int i = 0; (row = ffn_tier_at(i))->device == FFN_DEVICE_CPU && (!ceiling || row->tier <= ceiling); i++)
    if ((row->features & ~(present | FFN_OPTIONAL_FEATURES)) == 0) best = row->tier;
  return best;
}

ffn_features ffn_cpu_features(ffn_tier tier) { return ffn_find_tier(tier)->features & hardware_features(); }
