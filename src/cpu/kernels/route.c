// Chooses one token's experts. Scores are vectors; the choice keeps a short sorted list, which most experts miss at the
// first comparison.
#include "cpu/kernels.h"
#include "cpu/kernels/gate.h"
#include "cpu/kernels/operand.h"

// e^z for z ≤ 0, down to where it underflows.
FFN_INLINE vec exp_of_negative(vec z) {
  const vec t = vec_max(vec_splat(-158), z * vec_splat(FFN_LOG2_E));
  return vec_exp2(t, FFN_EXP2_SHIFT + 1) * vec_splat(FFN_EXP2_UNSHIFT / 2);
}

static void softmax(float *scores, int32_t count) {
  for (int64_t i = count; i % LANES; i++) scores[i] = -INFINITY;
  float largest = -INFINITY;
  for (int32_t i = 0; i < count; i++) largest = scores[i] > largest ? scores[i] : largest;
  vec sums = vec_zero(), lost = vec_zero();  // compensated, since a lane may add thousands of like terms
  for (int32_t i = 0; i < count; i += LANES) {
    const vec power = exp_of_negative(vec_load_floats(scores + i) - vec_splat(largest));
    vec_store_floats(scores + i, power);
    const vec term = power - lost, total = sums + term;
    lost = (total - sums) - term;
    sums = total;
  }
  const vec sum = vec_splat(vec_sum(sums));
  for (int32_t i = 0; i < count; i += LANES) vec_store_floats(scores + i, vec_load_floats(scores + i) / sum);
}

// `best` holds the largest keys so far, in descending order, and zeros.
static void offer(uint64_t *best, int32_t count, uint64_t key) {
  int32_t place = count;
  for (; place > 0 && best[place - 1] < key; place--)
    if (place < count) best[place] = best[place - 1];
  if (place < count) best[place] = key;
}

void SIMD(ffn_cpu_route)(const ffn_routing *job, int64_t token, ffn_cpu_route_scratch scratch) {
  float *scores = scratch.scores, *biased = scratch.biased;
  uint64_t *best = scratch.best;
  const ffn_operand logits = {ffn_element(job->logits, job->dtype, token * job->logits_stride), 1, 1};
  widen(job->dtype, logits, 1, job->experts, scores, 0);
  if (!job->sigmoid) softmax(scores, job->experts);
  for (int32_t i = 0; i < job->experts; i += LANES) {
    vec score = vec_load_floats(scores + i);
    if (job->sigmoid) score = vec_logistic(score * vec_splat(-FFN_LOG2_E));
    vec_store_floats(scores + i, score);
    if (job->bias)
      score += WITH_DTYPE(vec_gather, job->bias_dtype, ffn_element(job->bias, job->bias_dtype, i * job->bias_stride),
                          job->bias_stride, job->experts - i);
    vec_store_floats(biased + i, score);
  }

  int32_t *groups = scratch.groups;
  memset(best, 0, (size_t)job->top_groups * sizeof *best);
  for (int32_t i = 0; i < job->groups; i++)
    offer(best, job->top_groups, ffn_rank_key(job->top_groups < job->groups ? ffn_group_score(job, biased, i) : 0, i));
  for (int32_t i = 0; i < job->top_groups; i++) groups[i] = ffn_index_of_key(best[i]);

  const int32_t size = job->experts / job->groups;
  memset(best, 0, (size_t)job->top_k * sizeof *best);
  for (int32_t i = 0; i < job->top_groups; i++)
    for (int32_t expert = groups[i] * size; expert < (groups[i] + 1) * size; expert++)
      offer(best, job->top_k, ffn_rank_key(biased[expert], expert));

  float sum = 0;
  for (int32_t place = 0; place < job->top_k; place++) {
    const int32_t expert = ffn_index_of_key(best[place]);
    ffn_store_choice(job, token, place, expert, scores[expert]);
    sum += scores[expert];
  }
  ffn_scale_choices(job, token, sum);
}
