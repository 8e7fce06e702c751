#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "bench/limits.h"
#include "bench/timing.h"

enum { RUNS = 3, STREAMS = 8, LINE = 64, AHEAD = 512, CHAINS = 14, ROUNDS = 1 << 22 };

typedef struct share {
  pthread_t thread;
  double (*work)(const struct share *);  // returns how much it did
  const char *data;
  size_t bytes;
  double amount;
} share;

static void *do_share(void *data) {
  share *s = data;
  s->amount = s->work(s);
  return NULL;
}

// The best rate of all threads together, each on its own part of `data`. A second is long enough to catch a quiet
// moment on a shared machine.
static double best_rate(int threads, double (*work)(const share *), const char *data, size_t bytes, double seconds) {
  share *shares = allocate_or_die((size_t)threads * sizeof *shares);
  const size_t part = bytes / (size_t)threads / LINE * LINE;
  double best = 0;
  const double deadline = seconds_now() + fmin(seconds, 1);
  for (int run = 0; run < RUNS || seconds_now() < deadline; run++) {
    const double start = seconds_now();
    double amount = 0;
    for (int i = 0; i < threads; i++) {
      shares[i] = (share){.work = work, .data = data ? data + (size_t)i * part : NULL, .bytes = part};
      if (pthread_create(&shares[i].thread, NULL, do_share, &shares[i])) die("could not start a thread");
    }
    for (int i = 0; i < threads; i++) {
      pthread_join(shares[i].thread, NULL);
      amount += shares[i].amount;
    }
    best = fmax(best, amount / (seconds_now() - start));
  }
  free(shares);
  return best;
}

// One byte brings a whole line. Several streams, in different cache sets, keep the prefetchers busy.
static double read_lines(const share *s) {
  const size_t length = (s->bytes / STREAMS / LINE - 131) * LINE;
  const volatile char *data = s->data;
  for (size_t i = 0; i < length; i += LINE)
    for (size_t stream = 0; stream < STREAMS; stream++) {
      __builtin_prefetch(s->data + stream * length + i + AHEAD, 0, 2);
      (void)data[stream * length + i];
    }
  return (double)length * STREAMS;
}

double cpu_read_limit(int threads, double seconds) {
  buffer memory = buffer_new(FFN_DEVICE_CPU, (size_t)(threads > 4 ? 2 : 1) << 30);
  const double rate = best_rate(threads, read_lines, memory.data, memory.bytes, seconds);
  buffer_free(&memory);
  return rate;
}

// Enough independent chains of multiply-adds to hide their latency.
#define DEFINE_FMA_LOOP(name, attribute, type, fma)                                                     \
  attribute static double name(const share *s) {                                                        \
    volatile type seed = {(float)s->bytes};                                                             \
    type sums[CHAINS], factor = seed;                                                                   \
    _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; i++) sums[i] = seed;                           \
    for (int round = 0; round < ROUNDS; round++)                                                        \
      _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; i++) sums[i] = fma(sums[i], factor, factor); \
    _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; i++) seed = sums[i];                           \
    return 2.0 * ROUNDS * CHAINS * sizeof(type) / sizeof(float);                                        \
  }

#define MULTIPLY_THEN_ADD(a, b, c) ((a) * (b) + (c))
DEFINE_FMA_LOOP(scalar_loop, , float, MULTIPLY_THEN_ADD)
#if defined(__x86_64__)
DEFINE_FMA_LOOP(avx2_loop, __attribute__((target("avx2,fma"))), __m256, _mm256_fmadd_ps)
DEFINE_FMA_LOOP(avx512_loop, __attribute__((target("avx512f"))), __m512, _mm512_fmadd_ps)
#define ADD_PAIRS(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
DEFINE_FMA_LOOP(avx512_pairs_loop, __attribute__((target("avx512f,avx512bf16"))), __m512, ADD_PAIRS)
static double avx512_bf16_loop(const share *s) { return 2 * avx512_pairs_loop(s); }

// The library has already asked Linux for the tiles, or the tier would not be amx.
__attribute__((target("amx-tile,amx-bf16"))) static double amx_loop(const share *s) {
  enum { TILE_ROUNDS = ROUNDS / 16 };
  (void)s;
  static const uint8_t every_tile_16_by_64[64] = {1, [16] = 64, 0, 64, 0,         64, 0,  64, 0,  64, 0,  64,
                                                  0, 64,        0, 64, [48] = 16, 16, 16, 16, 16, 16, 16, 16};
  _tile_loadconfig(every_tile_16_by_64);
  for (int round = 0; round < TILE_ROUNDS; round++) {
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_release();
  return 4.0 * TILE_ROUNDS * 2 * 16 * 16 * 32;
}
#elif defined(__aarch64__)
DEFINE_FMA_LOOP(neon_loop, , float32x4_t, vfmaq_f32)
#endif

double cpu_arithmetic_limit(int threads, ffn_tier tier, ffn_dtype dtype, double seconds) {
  double (*loop)(const share *) = scalar_loop;
#if defined(__x86_64__)
  if (tier >= FFN_TIER_AVX2) loop = tier >= FFN_TIER_AVX512 ? avx512_loop : avx2_loop;
  if (tier == FFN_TIER_AVX512_BF16 && dtype == FFN_BFLOAT16) loop = avx512_bf16_loop;
  if (tier == FFN_TIER_AMX && dtype == FFN_BFLOAT16) loop = amx_loop;
#elif defined(__aarch64__)
  if (tier == FFN_TIER_NEON) loop = neon_loop;
#endif
  (void)tier, (void)dtype;
  return best_rate(threads, loop, NULL, 0, seconds);
}
