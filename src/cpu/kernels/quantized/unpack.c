// Unpacks a whole band into the cache.
#include "cpu/kernels/quantized/steps.h"

void SIMD(ffn_cpu_pad_rows)(const uint8_t *rows[LANES], int64_t at, int64_t bytes, uint8_t *padded) {
  for (int i = 0; i < LANES; i++, padded += MOST_UNIT_BYTES) {
    UNROLL
    for (size_t j = 0; j < MOST_UNIT_BYTES; j += sizeof(vec)) vec_store_floats((float *)(padded + j), vec_zero());
    rows[i] = memcpy(padded, rows[i] + at, (size_t)bytes);
  }
}

FFN_INLINE void visit_unit(void *units, unpacker *unpack, source from, int64_t index, int vector) {
  unpack(from, (unit *)units + index * BAND_VECTORS + vector);
}

#define DEFINE_UNPACKING(NAME, name, ...)                                      \
  FLAT void unpack_band_of_##NAME(const band *b) {                             \
    visit_units(ffn_format_of(FFN_##NAME), unpack_##name, false, b, b->units); \
  }
FFN_UNPACKERS(DEFINE_UNPACKING)

void SIMD(ffn_cpu_unpack)(const band *b) {
#define UNPACK_CASE(NAME, ...) \
  case FFN_FORMAT_##NAME: unpack_band_of_##NAME(b); break;
  switch (b->weight->format.code) {
    FFN_UNPACKERS(UNPACK_CASE)
    default: __builtin_unreachable();
  }
  if (b->weight->scales.data) SIMD(ffn_cpu_unpack_scales)(b);
}
