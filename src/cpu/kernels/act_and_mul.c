// The gate on its own, over part of one row or over several short ones. Tails go through the same arithmetic as the
// body.
#include "cpu/kernels.h"
#include "cpu/kernels/gate.h"

enum { VECTORS = 8, ROUND = VECTORS * LANES, AHEAD_BYTES = 1024 };
enum { STEP_VECTORS = 4, STEP = STEP_VECTORS * LANES, PASS = 8 * STEP };
enum { JOINED = 8 * FFN_CPU_SHORT_ROW };

// Where the gate, up and output start.
typedef struct {
  const char *gate, *up;
  char *out;
  bool streams;
} row;

// The gates or the ups from `column` on, of which there are `count`, or LANES if that is fewer.
FFN_INLINE vec operands(ffn_dtype dtype, bool interleaved, row r, bool of_up, int64_t column, int64_t count) {
  if (!interleaved) return vec_gather(dtype, ffn_element(of_up ? r.up : r.gate, dtype, column), 1, count);
  const char *pairs = ffn_element(r.gate, dtype, 2 * column);
  return vec_unzip(vec_gather(dtype, pairs, 1, 2 * count),
                   vec_gather(dtype, ffn_element(pairs, dtype, LANES), 1, 2 * count - LANES), of_up);
}

// Vector i of those from `column` on, in the order that vec_store_halves expects.
FFN_INLINE vec load_vector(ffn_dtype dtype, const char *p, int64_t column, int i) {
  return vec_load_half(dtype, ffn_element(p, dtype, column + i / 2 * 2 * LANES), i % 2);
}

FFN_INLINE void store_vectors(ffn_dtype dtype, row r, int64_t column, const vec *values, int count) {
  UNROLL
  for (int i = 0; i < count; i += 2)
    vec_store_halves(dtype, ffn_element(r.out, dtype, column + i * LANES), values[i], values[i + 1], r.streams);
}

FFN_INLINE void prefetch_ahead(ffn_dtype dtype, row r, int64_t column, int64_t count) {
  for (int64_t line = 0; line < count * ffn_dtype_bytes(dtype); line += CACHE_LINE) {
    prefetch_to_l2(ffn_element(r.gate, dtype, column) + AHEAD_BYTES + line);
    prefetch_to_l2(ffn_element(r.up, dtype, column) + AHEAD_BYTES + line);
  }
}

FFN_INLINE vec in_round(ffn_dtype dtype, bool interleaved, row r, bool of_up, int64_t column, int i) {
  if (interleaved) return operands(dtype, true, r, of_up, column + i * LANES, LANES);
  return load_vector(dtype, of_up ? r.up : r.gate, column, i);
}

// A round's vectors are computed side by side: one vector's chain is too long for the processor to overlap with the
// next.
FFN_INLINE void finish_round(ffn_dtype dtype, int function, bool interleaved, bool has_far, row r, int64_t column,
                             const vec *gates) {
  vec values[VECTORS];
  UNROLL
  for (int i = 0; i < VECTORS; i++) {
    const vec g = gates[i], u = in_round(dtype, interleaved, r, true, column, i);
    const vec power = smooth_power(function, has_far, smooth_exponent(function, has_far, g));
    values[i] = plain_gate(function, has_far, g, power, u);
  }
  if (interleaved) {
    UNROLL
    for (int i = 0; i < VECTORS; i++) vec_store(dtype, ffn_element(r.out, dtype, column + i * LANES), values[i]);
  } else {
    store_vectors(dtype, r, column, values, VECTORS);
    prefetch_ahead(dtype, r, column, ROUND);
  }
}

FFN_INLINE void gate_rounds(ffn_dtype dtype, int function, bool interleaved, row r, int64_t count) {
  for (int64_t column = 0; column < count; column += ROUND) {
    vec gates[VECTORS], farthest = vec_zero();
    UNROLL
    for (int i = 0; i < VECTORS; i++) {
      gates[i] = in_round(dtype, interleaved, r, false, column, i);
      farthest = farther_of(farthest, gates[i]);
    }
    if (is_far(function, farthest))
      finish_round(dtype, function, interleaved, true, r, column, gates);
    else
      finish_round(dtype, function, interleaved, false, r, column, gates);
  }
}

// With few registers a round spills. Here each step of a smooth function has a loop of its own, whose chain is short.
// Declines if it meets far gates that it was not told of.
FFN_INLINE bool try_pass(ffn_dtype dtype, int function, bool has_far, row r, int64_t first, int64_t steps) {
  vec held[PASS / STEP][STEP_VECTORS], farthest = vec_zero();
  for (int64_t s = 0, column = first; s < steps; s++, column += STEP) {
    prefetch_ahead(dtype, r, column, STEP);
    UNROLL
    for (int i = 0; i < STEP_VECTORS; i++) {
      const vec g = load_vector(dtype, r.gate, column, i);
      farthest = farther_of(farthest, g);
      held[s][i] = smooth_exponent(function, has_far, g);
    }
  }
  if (!has_far && is_far(function, farthest)) return false;
  for (int64_t s = 0; s < steps; s++) {
    UNROLL
    for (int i = 0; i < STEP_VECTORS; i++) held[s][i] = smooth_power(function, has_far, held[s][i]);
  }
  for (int64_t s = 0, column = first; s < steps; s++, column += STEP) {
    vec values[STEP_VECTORS];
    UNROLL
    for (int i = 0; i < STEP_VECTORS; i++) {
      const vec g = load_vector(dtype, r.gate, column, i), u = load_vector(dtype, r.up, column, i);
      values[i] = plain_gate(function, has_far, g, held[s][i], u);
    }
    store_vectors(dtype, r, column, values, STEP_VECTORS);
  }
  return true;
}

FFN_INLINE void gate_passes(ffn_dtype dtype, int function, row r, int64_t count) {
  for (int64_t first = 0; first < count; first += PASS) {
    const int64_t steps = ffn_min(count - first, PASS) / STEP;
    if (!try_pass(dtype, function, false, r, first, steps)) try_pass(dtype, function, true, r, first, steps);
  }
}

// Any gate, from `column` up to `end`. The operands may have another type than the output.
FFN_INLINE void gate_fully(ffn_dtype dtype, ffn_dtype operand_dtype, bool interleaved, const ffn_gate *gate, row r,
                           int64_t column, int64_t end) {
  gate_operands o;
  while (column < end) {
    const int vectors = gate_vectors_for(end - column);
    for (int64_t i = 0, at = column; i < vectors; i++, at += LANES) {
      o.g[i] = operands(operand_dtype, interleaved, r, false, at, end - at);
      o.u[i] = operands(operand_dtype, interleaved, r, true, at, end - at);
    }
    apply_gate(gate, &o, vectors);
    for (int i = 0; i < vectors; i++, column += LANES)
      vec_store_first(dtype, ffn_element(r.out, dtype, column), o.g[i], end - column);
  }
}

FFN_INLINE void gate_row(ffn_dtype dtype, bool interleaved, const ffn_gate *gate, row r, int64_t count) {
  const int64_t whole = gate->plain ? count / ROUND * ROUND : 0;
  UNROLL
  for (int function = 0; function < FFN_FUNCTION_COUNT; function++) {
    if ((int)gate->function != function) continue;
    if (REGISTERS < 32 && is_smooth(function) && !interleaved)
      gate_passes(dtype, function, r, whole);
    else
      gate_rounds(dtype, function, interleaved, r, whole);
  }
  gate_fully(dtype, dtype, interleaved, gate, r, whole, count);
}

// Each row's last vector is partly overwritten by the next row.
FFN_INLINE void join_rows(ffn_dtype dtype, const void *first, int64_t stride, int64_t tokens, int64_t n,
                          float *joined) {
  for (int64_t token = 0; token < tokens; token++)
    for (int64_t column = 0; column < n; column += LANES)
      vec_store_floats(joined + token * n + column,
                       vec_gather(dtype, ffn_element(first, dtype, token * stride + column), 1, n - column));
  vec_store_floats(joined + tokens * n, vec_zero());
}

// Short rows would leave most lanes idle, so several are taken as one.
FFN_INLINE void gate_short_rows(ffn_dtype dtype, ffn_gating job, int64_t token, int64_t end, float *gates, float *ups) {
  for (const int64_t most = JOINED / job.n; token < end; token += most) {
    const int64_t tokens = ffn_min(most, end - token), count = tokens * job.n;
    join_rows(dtype, ffn_element(job.x, dtype, token * job.x_stride), job.x_stride, tokens, job.n, gates);
    join_rows(dtype, ffn_element(job.up, dtype, token * job.up_stride), job.up_stride, tokens, job.n, ups);
    const row joined = {(char *)gates, (char *)ups, ffn_element(job.out, dtype, token * job.n), false};
    gate_fully(dtype, FFN_FLOAT32, false, &job.gate, joined, 0, count);
  }
}

static __attribute__((noinline)) void gate_tokens(const ffn_gating *job, int64_t token, int64_t tokens) {
  float gates[JOINED + LANES], ups[JOINED + LANES];
  WITH_DTYPE(gate_short_rows, job->dtype, *job, token, token + tokens, gates, ups);
}

void SIMD(ffn_cpu_act_and_mul)(const void *gating, int64_t token, int64_t column, int64_t count) {
  const ffn_gating *job = gating;
  if (count > job->n) {
    gate_tokens(job, token, count / job->n);
    return;
  }
  char *out = ffn_element(job->out, job->dtype, token * job->out_stride + column);
  const bool streams = ffn_cpu_streams(job->m * job->n, job->dtype) && (uintptr_t)out % CACHE_LINE == 0;
  const ffn_gate gate = job->gate;
  const int64_t first = token * job->x_stride + column;
  const row r = {ffn_element(job->x, job->dtype, first + (job->interleaved ? column : 0)),
                 ffn_element(job->up, job->dtype, token * job->up_stride + column), out, streams};
  if (job->interleaved)
    WITH_DTYPE(gate_row, job->dtype, true, &gate, r, count);
  else
    WITH_DTYPE(gate_row, job->dtype, false, &gate, r, count);
  if (streams) finish_streaming();
}
