// Chooses one token's experts. Scores become integer keys, which are compared as vectors: a branch on a score would
// often be mispredicted.
#include "cpu/kernels.h"
#include "cpu/kernels/gate.h"
#include "cpu/kernels/operand.h"

// e^z for z ≤ 0, down to where it underflows.
FFN_INLINE vec exp_of_negative(vec z) {
  const vec t = vec_max(vec_splat(-158), z * vec_splat(FFN_LOG2_E));
  return vec_exp2(t, FFN_EXP2_SHIFT + 1) * vec_splat(FFN_EXP2_UNSHIFT / 2);
}

// For all lanes, whatever LANES is.
typedef int32_t integers __attribute__((vector_size(4 * LANES)));

FFN_INLINE integers integers_at(const void *p) {
  integers result;
  memcpy(&result, p, sizeof result);
  return result;
}

FFN_INLINE integers choose(integers mask, integers a, integers b) { return (a & mask) | (b & ~mask); }

FFN_INLINE integers lane_indices(void) {
  static const int32_t indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return integers_at(indices);
}

FFN_INLINE integers larger(integers a, integers b) {
  for (int i = 0; i < LANES; i++) a[i] = a[i] > b[i] ? a[i] : b[i];
  return a;
}

// In every lane.
FFN_INLINE integers largest_lane(integers v) {
  UNROLL
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    vec bits;
    memcpy(&bits, &v, sizeof bits);
    bits = vec_swap(bits, distance);
    v = larger(v, integers_at(&bits));
  }
  return v;
}

enum { TAKEN = INT32_MIN, NOT_A_NUMBER };  // the lowest keys

// They rise with the scores, as ffn_rank_key's do. Lanes from `count` on are TAKEN.
FFN_INLINE void store_keys(int32_t *to, vec scores, int32_t count) {
  scores += vec_zero();  // -0 ties with 0
  const integers bits = integers_at(&scores), zero = {0};
  const integers ordered =
      choose((bits & INT32_MAX) > 0x7f800000, zero + NOT_A_NUMBER, bits ^ (bits >> 31 & INT32_MAX));
  const integers keys = choose(lane_indices() < count, ordered, zero + TAKEN);
  memcpy(to, &keys, sizeof keys);
}

// The index of the largest key, or of the first such. It is then TAKEN.
FFN_INLINE int32_t take_best(int32_t *keys, int32_t count) {
  const integers zero = {0};
  integers best = zero + TAKEN, starts = zero;
  for (int32_t start = 0; start < count; start += LANES) {
    const integers next = integers_at(keys + start);
    starts = choose(next > best, zero + start, starts);
    best = larger(best, next);
  }
  const integers negated = choose(best == largest_lane(best), -(starts + lane_indices()), zero + TAKEN);
  const int32_t index = -largest_lane(negated)[0], start = index / LANES * LANES;
  // A whole vector, since the next pass could not load one straight after a narrower store.
  const integers rest = choose(lane_indices() == index - start, zero + TAKEN, integers_at(keys + start));
  memcpy(keys + start, &rest, sizeof rest);
  return index;
}

// Each key's place is the number of those that come before it.
FFN_INLINE void rank_all(const int32_t *keys, int32_t count, int32_t *order) {
  for (int32_t start = 0; start < count; start += LANES) {
    const integers own = integers_at(keys + start), indices = start + lane_indices();
    integers places = {0};
    for (int32_t i = 0; i < count; i++) places -= (keys[i] > own) | ((keys[i] == own) & (i < indices));
    int32_t stored[LANES];
    memcpy(stored, &places, sizeof stored);
    for (int32_t i = 0; i < LANES && start + i < count; i++) order[stored[i]] = start + i;
  }
}

// Each pass of take_best waits for the one before, for as long as this many vectors take to compare.
enum { COMPARISONS_IN_A_PASS = 48 };

// Begins `order` with the indices of the `wanted` largest keys.
static void find_best(int32_t *keys, int32_t count, int32_t wanted, int32_t *order) {
  if (count * ffn_ceil_div(count, LANES) <= (int64_t)wanted * COMPARISONS_IN_A_PASS)
    rank_all(keys, count, order);
  else
    for (int32_t place = 0; place < wanted; place++) order[place] = take_best(keys, count);
}

static void softmax(float *scores, int32_t count) {
  const int32_t last = (count - 1) / LANES * LANES;
  const vec lowest = vec_splat(-INFINITY);
  const integers tail = choose(lane_indices() < count - last, integers_at(scores + last), integers_at(&lowest));
  memcpy(scores + last, &tail, sizeof tail);
  vec largest = lowest;
  for (int32_t i = 0; i < count; i += LANES) largest = vec_max(vec_load_floats(scores + i), largest);
  UNROLL
  for (int distance = LANES / 2; distance > 0; distance /= 2) largest = vec_max(vec_swap(largest, distance), largest);

  vec sums = vec_zero(), lost = vec_zero();  // compensated, since a lane may add thousands of like terms
  for (int32_t i = 0; i < count; i += LANES) {
    const vec power = exp_of_negative(vec_load_floats(scores + i) - largest);
    vec_store_floats(scores + i, power);
    const vec term = power - lost, total = sums + term;
    lost = (total - sums) - term;
    sums = total;
  }
  const vec sum = vec_splat(vec_sum(sums));
  for (int32_t i = 0; i < count; i += LANES) vec_store_floats(scores + i, vec_load_floats(scores + i) / sum);
}

// Leaves only the experts of the best groups to choose from.
static void close_other_groups(const ffn_routing *job, ffn_cpu_route_scratch scratch) {
  const int32_t size = job->experts / job->groups;
  for (int32_t first = 0; first < job->groups; first += LANES) {
    float scores[LANES] = {0};
    for (int32_t i = 0; i < LANES && first + i < job->groups; i++)
      scores[i] = ffn_group_score(job, scratch.biased, first + i);
    store_keys(scratch.group_keys + first, vec_load_floats(scores), job->groups - first);
  }
  for (int32_t i = 0; i < job->top_groups; i++) take_best(scratch.group_keys, job->groups);
  for (int32_t group = 0; group < job->groups; group++)
    for (int32_t i = 0; scratch.group_keys[group] != TAKEN && i < size; i++) scratch.keys[group * size + i] = TAKEN;
}

void SIMD(ffn_cpu_route)(const ffn_routing *job, int64_t token, ffn_cpu_route_scratch scratch) {
  float *scores = scratch.scores, *biased = scratch.biased;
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
    store_keys(scratch.keys + i, score, job->experts - i);
  }
  if (job->top_groups < job->groups) close_other_groups(job, scratch);
  int32_t *order = scratch.group_keys;  // which have served
  find_best(scratch.keys, job->experts, job->top_k, order);

  float sum = 0;
  for (int32_t place = 0; place < job->top_k; place++) {
    const int32_t expert = order[place];
    ffn_store_choice(job, token, place, expert, scores[expert]);
    sum += scores[expert];
  }
  ffn_scale_choices(job, token, sum);
}
