// Chooses each token's experts, which lie along the lanes.
#include "cpu/kernels/operand.h"
#include "cpu/kernels/scores.h"

FFN_INLINE integers lane_indices(void) {
  static const int32_t indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return integers_at(indices);
}

// In every lane.
FFN_INLINE integers largest_lane(integers v) {
  UNROLL
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    const vec swapped = vec_swap(as_vec(v), distance);
    v = larger(v, integers_at(&swapped));
  }
  return v;
}

// Lanes from `count` on are TAKEN.
FFN_INLINE void store_keys(int32_t *to, vec scores, int32_t count) {
  const integers keys = choose(lane_indices() < count, keys_of(scores), (integers){0} + TAKEN);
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

// The places of keys [start, end): each is the number of keys that come before it. Inlined, GCC would count in memory.
static __attribute__((noinline)) integers places_of(const int32_t *keys, int32_t count, int32_t start, int32_t end) {
  const integers own = integers_at(keys + start), indices = start + lane_indices();
  integers places = {0};
  for (int32_t i = 0; i < start; i++) places -= keys[i] >= own;
  for (int32_t i = start; i < end; i++) places -= (keys[i] > own) | ((keys[i] == own) & (i < indices));
  for (int32_t i = end; i < count; i++) places -= keys[i] > own;
  return places;
}

FFN_INLINE void rank_all(const int32_t *keys, int32_t count, int32_t *order) {
  for (int32_t start = 0; start < count; start += LANES) {
    const int32_t end = (int32_t)ffn_min(start + LANES, count);
    const integers places = places_of(keys, count, start, end);
    for (int32_t i = 0; i < end - start; i++) order[places[i]] = start + i;
  }
}

// Each pass of take_best waits for the one before, for as long as this many vectors take to compare.
enum { COMPARISONS_IN_A_PASS = 24 };

// Begins `order` with the indices of the `wanted` largest keys.
static void find_best(int32_t *keys, int32_t count, int32_t wanted, int32_t *order) {
  if (count * ffn_ceil_div(count, LANES) <= (int64_t)wanted * COMPARISONS_IN_A_PASS)
    rank_all(keys, count, order);
  else
    for (int32_t place = 0; place < wanted; place++) order[place] = take_best(keys, count);
}

// A key that at least `wanted` keys reach, and usually few more: the wanted-th largest of the maxima of `groups`
// groups.
static int32_t find_threshold(const int32_t *keys, int32_t count, int32_t wanted, int32_t groups, int32_t *maxima) {
  const integers zero = {0};
  for (int32_t first = 0; first < groups; first += LANES) {
    integers best = zero + TAKEN;
    for (int32_t start = first; start < count; start += groups) best = larger(best, integers_at(keys + start));
    memcpy(maxima + first, &best, sizeof best);
  }
  integers threshold = zero + TAKEN;
  for (int32_t first = 0; first < groups; first += LANES) {
    const integers own = integers_at(maxima + first);
    integers reached_by = zero;
    for (int32_t i = 0; i < groups; i++) reached_by -= maxima[i] >= own;
    threshold = larger(threshold, choose(reached_by >= wanted, own, zero + TAKEN));
  }
  return largest_lane(threshold)[0];
}

// As find_best. Where few of many are wanted, it first lists those that stand a chance.
static void find_best_of_many(ffn_cpu_route_scratch scratch, int32_t count, int32_t wanted, int32_t *order) {
  int32_t *keys = scratch.keys;
  const int32_t groups = (int32_t)ffn_round_up(wanted + wanted / 2, LANES);
  if (wanted <= 6 || count < 2 * groups) {
    find_best(keys, count, wanted, order);
    return;
  }
  const int32_t threshold = find_threshold(keys, count, wanted, groups, order);
  int32_t listed = 0;
  for (int32_t i = 0; i < count; i++) {
    const int32_t key = keys[i];
    keys[listed] = key;
    scratch.listed[listed] = i;
    listed += key >= threshold;
  }
  for (int32_t i = listed; i % LANES; i++) keys[i] = TAKEN;
  find_best(keys, listed, wanted, order);
  for (int32_t place = 0; place < wanted; place++) order[place] = scratch.listed[order[place]];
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

static void route_token(const ffn_routing *job, int64_t token, ffn_cpu_route_scratch scratch) {
  float *scores = scratch.scores, *biased = scratch.biased;
  const ffn_operand logits = {ffn_element(job->logits, job->dtype, token * job->logits_stride), 1, 1};
  widen(job->dtype, logits, 1, job->experts, scores, 0);
  if (!job->sigmoid) softmax(scores, job->experts);
  for (int32_t i = 0; i < job->experts; i += LANES) {
    vec score = vec_load_floats(scores + i);
    if (job->sigmoid) score = sigmoid(score);
    vec_store_floats(scores + i, score);
    if (job->bias)
      score += WITH_DTYPE(vec_gather, job->bias_dtype, ffn_element(job->bias, job->bias_dtype, i * job->bias_stride),
                          job->bias_stride, job->experts - i);
    vec_store_floats(biased + i, score);
    store_keys(scratch.keys + i, score, job->experts - i);
  }
  if (job->top_groups < job->groups) close_other_groups(job, scratch);
  int32_t *order = scratch.group_keys;  // which have served
  find_best_of_many(scratch, job->experts, job->top_k, order);

  float sum = 0;
  for (int32_t place = 0; place < job->top_k; place++) {
    const int32_t expert = order[place];
    ffn_store_choice(job, token, place, expert, scores[expert]);
    sum += scores[expert];
  }
  ffn_scale_choices(job, token, sum);
}

void SIMD(ffn_cpu_route)(const ffn_routing *job, int64_t begin, int64_t end, ffn_cpu_route_scratch scratch) {
  for (int64_t token = begin; token < end; token++) route_token(job, token, scratch);
}
