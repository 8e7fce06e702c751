// Loads, stores and roundings of the three element types. A dtype that is constant at the call folds away.
#pragma once

#include "core/product.h"
#include "gpu/device/macros.cuh"

#ifdef __HIP__
#include "gpu/device/arithmetic_hip.cuh"
#else
#include "gpu/device/arithmetic_cuda.cuh"
#endif

// Four neighbouring elements, widened.
struct alignas(16) four {
  float at[4];
};

DEVICE float widen(ffn_dtype dtype, uint32_t low_half) {
  return dtype == FFN_BFLOAT16 ? __uint_as_float(low_half << 16) : from_float16((uint16_t)low_half);
}

DEVICE float2 widen_pair(ffn_dtype dtype, uint32_t pair) {
  if (dtype == FFN_BFLOAT16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  return {from_float16((uint16_t)pair), from_float16((uint16_t)(pair >> 16))};
}

DEVICE uint32_t narrow_pair(ffn_dtype dtype, float low, float high) {
  return dtype == FFN_BFLOAT16 ? to_bfloat16_pair(low, high) : to_float16_pair(low, high);
}

DEVICE float round_to(ffn_dtype dtype, float value) {
  return dtype == FFN_FLOAT32 ? value : widen(dtype, narrow_pair(dtype, value, 0));
}

DEVICE float load_element(ffn_dtype dtype, const void *data, int64_t index) {
  return dtype == FFN_FLOAT32 ? ((const float *)data)[index] : widen(dtype, ((const uint16_t *)data)[index]);
}

DEVICE void store_element(ffn_dtype dtype, void *data, int64_t index, float value) {
  if (dtype == FFN_FLOAT32)
    ((float *)data)[index] = value;
  else
    ((uint16_t *)data)[index] = (uint16_t)narrow_pair(dtype, value, 0);
}

DEVICE bool holds_aligned_four(ffn_dtype dtype, const void *p) {
  return (uintptr_t)p % (4 * ffn_dtype_bytes(dtype)) == 0;
}

DEVICE four load_aligned_four(ffn_dtype dtype, const void *p) {
  if (dtype == FFN_FLOAT32) return *(const four *)p;
  const uint2 pairs = *(const uint2 *)p;
  return {{widen(dtype, pairs.x), widen(dtype, pairs.x >> 16), widen(dtype, pairs.y), widen(dtype, pairs.y >> 16)}};
}

// The first `count` of four elements that lie `stride` apart, and zeros for the rest.
DEVICE four load_four(ffn_dtype dtype, const void *p, int64_t stride, int64_t count) {
  if (count >= 4 && stride == 1 && holds_aligned_four(dtype, p)) return load_aligned_four(dtype, p);
  four values;
  UNROLL
  for (int i = 0; i < 4; i++) values.at[i] = i < count ? load_element(dtype, p, i * stride) : 0;
  return values;
}

DEVICE void store_aligned_four(ffn_dtype dtype, void *p, four values) {
  if (dtype == FFN_FLOAT32)
    *(four *)p = values;
  else
    *(uint2 *)p = {narrow_pair(dtype, values.at[0], values.at[1]), narrow_pair(dtype, values.at[2], values.at[3])};
}

DEVICE void store_four(ffn_dtype dtype, void *p, four values, int64_t count) {
  if (count >= 4 && holds_aligned_four(dtype, p)) return store_aligned_four(dtype, p, values);
  UNROLL
  for (int i = 0; i < 4; i++)
    if (i < count) store_element(dtype, p, i, values.at[i]);
}

// The 16 aligned bytes that hold COUNT elements.
template <ffn_dtype DTYPE, int COUNT>
DEVICE void load_run(const void *data, int64_t index, float *values) {
  const uint4 bits = *(const uint4 *)ffn_element(data, DTYPE, index);
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  UNROLL
  for (int i = 0; i < COUNT; i++)
    values[i] = DTYPE == FFN_FLOAT32 ? __uint_as_float(words[i % 4]) : widen(DTYPE, words[i / 2] >> i % 2 * 16);
}

template <ffn_dtype DTYPE, int COUNT>
DEVICE void store_run(void *data, int64_t index, const float *values) {
  const auto word = [&](int i) {
    return DTYPE == FFN_FLOAT32 ? __float_as_uint(values[i]) : narrow_pair(DTYPE, values[2 * i], values[2 * i + 1]);
  };
  *(uint4 *)ffn_element(data, DTYPE, index) = {word(0), word(1), word(2), word(3)};
}

// One expert's matrix of a weight.
struct expert_weight : ffn_weight_view {
  int32_t expert;
};

DEVICE const char *address_in(ffn_dtype dtype, const ffn_operand &matrix, int64_t row, int64_t column) {
  return ffn_element(matrix.data, dtype, row * matrix.row_stride + column * matrix.column_stride);
}

DEVICE const char *address_in(ffn_dtype dtype, const expert_weight &weight, int64_t row, int64_t column) {
  return ffn_native_address(dtype, &weight, {weight.expert, row, column});
}

// For copies, to which the two 16-bit types are alike.
template <class Matrix>
DEVICE const char *address_of_16_bits(const Matrix &matrix, int64_t row, int64_t column) {
  return address_in(FFN_FLOAT16, matrix, row, column);
}

// Whether a matrix is made of aligned fours: along its rows, or down its columns if it is transposed.
template <class Matrix>
DEVICE bool has_aligned_fours(ffn_dtype dtype, const Matrix &matrix, bool transposed) {
  return holds_aligned_four(dtype, address_in(dtype, matrix, 0, 0)) &&
         (transposed ? matrix.row_stride : matrix.column_stride) == 1 &&
         (transposed ? matrix.column_stride : matrix.row_stride) % 4 == 0;
}

// Carries a constant into a generic lambda.
template <int VALUE>
struct constant {
  static constexpr int value = VALUE;
};

// Calls visit(constant<value>()), with the value clamped to [LOW, HIGH].
template <int LOW, int HIGH, class Visit>
DEVICE void with_constant(int value, Visit visit) {
  if constexpr (LOW == HIGH)
    visit(constant<LOW>());
  else if (value <= (LOW + HIGH) / 2)
    with_constant<LOW, (LOW + HIGH) / 2>(value, visit);
  else
    with_constant<(LOW + HIGH) / 2 + 1, HIGH>(value, visit);
}

// Host code: choose(constant<dtype>()).
template <class Choose>
static const void *instance_for(ffn_dtype dtype, Choose choose) {
  return dtype == FFN_BFLOAT16  ? (const void *)choose(constant<FFN_BFLOAT16>())
         : dtype == FFN_FLOAT16 ? (const void *)choose(constant<FFN_FLOAT16>())
                                : (const void *)choose(constant<FFN_FLOAT32>());
}
