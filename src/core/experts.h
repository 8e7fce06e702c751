// The steps of an expert layer that are not products. The API layer has validated them.
#pragma once

#include <math.h>

#include "core/groups.h"
#include "core/operand.h"

// Lists the slots by expert, in any order within each. Slots of no expert are left out.
typedef struct {
  ffn_choices choices;
  int32_t slots, experts;
  int32_t *offsets;  // [experts + 1]
  int32_t *order;    // [slots]
} ffn_sorting;

// out[t] = Σ weights[t][j] · rows[t · top_k + j], in order of j, over the slots that name an expert.
// Then come sigmoid(shared_logits[t]) · shared[t], and residual[t].
typedef struct {
  int64_t m, n;
  ffn_choices choices;
  int32_t experts;
  ffn_dtype dtype, weights_dtype;
  const void *weights, *rows;  // each of the rows starts on a 16-byte boundary, and is padded to the next
  void *out;
  int64_t weights_stride, rows_stride, out_stride;
  const void *shared;          // optional, and laid out as the rows are
  const float *shared_logits;  // optional
  ffn_addend residual;         // with dense rows
} ffn_mixing;

typedef struct {
  int64_t m;
  int32_t experts, top_k, groups, top_groups;
  bool sigmoid, renormalize, groups_by_best;
  float scale;
  ffn_dtype dtype, bias_dtype, ids_dtype;
  const void *logits, *bias;
  float *weights;
  void *ids;
  int64_t logits_stride, bias_stride, weights_stride, ids_stride;
} ffn_routing;

#define FFN_RENORMALIZE_EPSILON 1e-20F

// Orders scores, with NaN last. It is never zero.
FFN_INLINE uint32_t ffn_rank_of(float score) {
  uint32_t bits = 0;
  score += 0.0F;  // -0 ties with 0
  __builtin_memcpy(&bits, &score, sizeof bits);
  return score != score ? 1 : bits >> 31 ? ~bits : bits | 0x80000000U;
}

// Orders candidates by score and then by lower index, so that no two are equal.
FFN_INLINE uint64_t ffn_rank_key(float score, int32_t index) {
  return (uint64_t)ffn_rank_of(score) << 32 | ~(uint32_t)index;
}

// The best of a group's scores, or the sum of its two best. NaN is passed over.
FFN_INLINE float ffn_group_score(const ffn_routing *job, const float *scores, int32_t group) {
  const int32_t size = job->experts / job->groups;
  float best = -INFINITY, second = -INFINITY;
  for (int32_t i = group * size; i < (group + 1) * size; i++) {
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): it loses track of vector stores
    if (scores[i] > second) second = scores[i] > best ? best : scores[i];
    if (scores[i] > best) best = scores[i];
  }
  return job->groups_by_best || size == 1 ? best : best + second;
}

FFN_INLINE void ffn_store_choice(const ffn_routing *job, int64_t token, int32_t place, int32_t expert, float score) {
  job->weights[token * job->weights_stride + place] = score;
  if (job->ids_dtype == FFN_INT64)
    ((int64_t *)job->ids)[token * job->ids_stride + place] = expert;
  else
    ((int32_t *)job->ids)[token * job->ids_stride + place] = expert;
}

// `sum` is that of the token's chosen scores.
FFN_INLINE float ffn_weight_of_score(const ffn_routing *job, float score, float sum) {
  return (job->renormalize ? score / (sum + FFN_RENORMALIZE_EPSILON) : score) * job->scale;
}

// Turns a token's stored scores into its weights.
FFN_INLINE void ffn_scale_choices(const ffn_routing *job, int64_t token, float sum) {
  float *weights = job->weights + token * job->weights_stride;
  for (int32_t place = 0; place < job->top_k; place++) weights[place] = ffn_weight_of_score(job, weights[place], sum);
}
