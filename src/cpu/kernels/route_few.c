// Chooses among few experts, for which gathering the lanes of each token's vectors would take most of the time. So
// tokens lie along the lanes, and each expert has a vector. A softmax adds its powers in the experts' order.
#include "cpu/kernels/operand.h"
#include "cpu/kernels/scores.h"

static void softmax(vec *scores, int32_t experts) {
  vec largest = vec_splat(-INFINITY), sum = vec_zero();
  for (int32_t i = 0; i < experts; i++) largest = vec_max(scores[i], largest);
  for (int32_t i = 0; i < experts; i++) {
    scores[i] = exp_of_negative(scores[i] - largest);
    sum += scores[i];
  }
  for (int32_t i = 0; i < experts; i++) scores[i] /= sum;
}

// In each lane, the expert with the largest key, or the first such. `last` was chosen before, and becomes TAKEN.
FFN_INLINE integers choose_next(integers *keys, int32_t experts, integers last) {
  const integers zero = {0};
  integers best = zero + TAKEN, chosen = zero;
  for (int32_t i = 0; i < experts; i++) {
    keys[i] = choose(last == i, zero + TAKEN, keys[i]);
    chosen = choose(keys[i] > best, zero + i, chosen);
    best = larger(best, keys[i]);
  }
  return chosen;
}

// Up to LANES tokens.
static void route_tokens(const ffn_routing *job, const float *biases, int64_t first, int64_t tokens,
                         ffn_cpu_route_scratch scratch) {
  vec *scores = (vec *)scratch.scores;
  const ffn_operand logits = {ffn_element(job->logits, job->dtype, first * job->logits_stride), job->logits_stride, 1};
  widen(job->dtype, ffn_transposed(logits), job->experts, tokens, (float *)scores, LANES);
  if (!job->sigmoid) softmax(scores, job->experts);

  integers *keys = (integers *)scratch.keys;
  for (int32_t i = 0; i < job->experts; i++) {
    if (job->sigmoid) scores[i] = sigmoid(scores[i]);
    keys[i] = keys_of(scores[i] + vec_splat(biases[i]));
  }

  float sums[LANES] = {0};
  integers chosen = (integers){0} - 1;
  for (int32_t place = 0; place < job->top_k; place++) {
    chosen = choose_next(keys, job->experts, chosen);
    for (int64_t lane = 0; lane < tokens; lane++) {
      const float score = ((const float *)&scores[chosen[lane]])[lane];
      ffn_store_choice(job, first + lane, place, chosen[lane], score);
      sums[lane] += score;
    }
  }
  for (int64_t lane = 0; lane < tokens; lane++) ffn_scale_choices(job, first + lane, sums[lane]);
}

void SIMD(ffn_cpu_route_few)(const ffn_routing *job, int64_t begin, int64_t end, ffn_cpu_route_scratch scratch) {
  float biases[FFN_CPU_FEW_EXPERTS] = {0};
  if (job->bias) widen(job->bias_dtype, (ffn_operand){job->bias, 0, job->bias_stride}, 1, job->experts, biases, 0);
  for (int64_t first = begin; first < end; first += LANES)
    route_tokens(job, biases, first, ffn_min(LANES, end - first), scratch);
}
