// Lays out and fills a problem's operands.
#include "harness/problem.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness/quantized.h"
#include "harness/random.h"
#include "harness/routing.h"

const char *const operation_names[OP_COUNT] = {"linear",         "gated_linear", "mlp",   "gemm",     "act_and_mul",
                                               "grouped_linear", "moe",          "route", "hadamard", "moe_block"};
const char *const layout_names[LAYOUT_COUNT] = {
    "separate", "stacked", "interleaved", "transposed", "transposed-interleaved", "scattered", "reversed"};

static tensor lay_out(const problem_spec *spec, role home, ffn_dtype dtype, int64_t rows, int64_t columns,
                      weight_layout layout) {
  const int64_t gap = spec->padding, start = spec->misalignment;
  switch (layout) {
    case LAYOUT_TRANSPOSED:
    case LAYOUT_TRANSPOSED_INTERLEAVED: return (tensor){home, dtype, start, rows, columns, 1, rows + gap, 1, 0};
    case LAYOUT_SCATTERED: return (tensor){home, dtype, start, rows, columns, 3 * columns + gap, 3, 1, 0};
    case LAYOUT_REVERSED: {
      const int64_t last = rows && columns ? (rows - 1) * (columns + gap) + columns - 1 : 0;
      return (tensor){home, dtype, start + last, rows, columns, -columns - gap, -1, 1, 0};
    }
    default: return (tensor){home, dtype, start, rows, columns, columns + gap, 1, 1, 0};
  }
}

static size_t bytes_of(const tensor *t) {
  if (t->rows == 0 || t->columns == 0) return 0;
  const int64_t last = t->row_stride < 0 ? 0 : (t->rows - 1) * t->row_stride + (t->columns - 1) * t->column_stride;
  return (size_t)((t->offset + last + 1) * element_bytes(t->dtype));
}

static void add_tensor(problem *p, ffn_device device, tensor t) {
  size_t bytes = bytes_of(&t);
  if (problem_has_experts(&p->spec) && t.home >= GATE && t.home <= DOWN_ADDEND) {
    t.experts = p->spec.experts;
    t.expert_stride = bytes ? (int64_t)bytes / element_bytes(t.dtype) + p->spec.padding : 0;
    bytes += (size_t)((t.experts - 1) * t.expert_stride * element_bytes(t.dtype));
    if (p->spec.layout == LAYOUT_REVERSED) t.offset += (t.experts - 1) * t.expert_stride, t.expert_stride *= -1;
  }
  p->tensors[t.home] = t;
  p->buffers[t.home] = buffer_new(device, bytes);
}

static void add_weight(problem *p, ffn_device device, role which, int64_t rows, int64_t columns) {
  const problem_spec *s = &p->spec;
  if (s->quantized[which - GATE].format)
    quantized_add(p, device, which, rows, columns);
  else
    add_tensor(p, device, lay_out(s, which, s->weight_dtype, rows, columns, s->layout));
}

static void add_gate_and_up(problem *p, ffn_device device) {
  const problem_spec *s = &p->spec;
  const bool interleaved = s->layout == LAYOUT_INTERLEAVED || s->layout == LAYOUT_TRANSPOSED_INTERLEAVED;
  if ((!interleaved && s->layout != LAYOUT_STACKED) || s->quantized[0].format != s->quantized[1].format) {
    add_weight(p, device, GATE, s->n, s->k);
    add_weight(p, device, UP, s->n, s->k);
    return;
  }
  add_weight(p, device, GATE, 2 * s->n, s->k);
  if (problem_is_quantized(p, GATE)) {
    quantized_split_gate(p, interleaved);
    return;
  }
  tensor *gate = &p->tensors[GATE], *up = &p->tensors[UP];
  const int64_t distance = gate->row_stride * (interleaved ? 1 : s->n);
  gate->rows = s->n;
  gate->row_stride *= interleaved ? 2 : 1;
  *up = *gate;
  up->offset += distance;
}

// Draws from a table of ready-made elements, because a large layer has hundreds of millions.
static void fill(const problem *p, role which) {
  enum { TABLE_BITS = 10, TABLE = 1 << TABLE_BITS, DRAWS = 4 };
  const tensor *t = &p->tensors[which];
  const bool is_weight = is_weight_role(which), wide = t->dtype == FFN_FLOAT32;
  const bool integers = p->spec.integers && which != ROUTER;  // whose logits would tie
  const double scale = is_weight && t->columns ? 1 / sqrt((double)t->columns) : 1;
  uint64_t state = p->spec.seed * ROLE_COUNT + which, bits = 0;
  union {
    float wide[TABLE];
    uint16_t narrow[TABLE];
  } table;
  for (int i = 0; i < TABLE; i++) {
    const double value = integers ? i % 3 - 1 : scale * random_normal(&state);
    write_element(t->dtype, &table, i, p->spec.positive ? fabs(value) : value);
  }

  const bool by_rows = llabs(t->column_stride) <= llabs(t->row_stride);  // follow the order in memory
  const int64_t lines = by_rows ? t->rows : t->columns, length = by_rows ? t->columns : t->rows;
  const int64_t step = by_rows ? t->column_stride : t->row_stride;
  for (int64_t expert = 0; expert < t->experts && length; expert++)
    for (int64_t line = 0; line < lines && !routing_avoids(&p->spec, expert); line++) {
      void *target = problem_expert_element(p, which, expert, by_rows ? line : 0, by_rows ? 0 : line);
      for (int64_t i = 0; i < length; i++) {
        bits = i % DRAWS ? bits >> TABLE_BITS : random_bits(&state);
        if (wide)
          ((float *)target)[i * step] = table.wide[bits % TABLE];
        else
          ((uint16_t *)target)[i * step] = table.narrow[bits % TABLE];
      }
    }
}

// Gives every run of x a 127 or a -127, so that rounding it to int8 changes nothing. Most of the rest are small, which
// keeps the sums exact, unless a permutation may take them away from their run.
static void fill_x_with_int8(const problem *p) {
  const problem_spec *s = &p->spec;
  const bool permuted = s->quantized[0].permutation || s->quantized[1].permutation;
  uint64_t state = s->seed;
  for (int64_t token = 0; token < s->m; token++)
    for (int64_t i = 0; i < s->k; i++) {
      const int64_t limit = random_bits(&state) % 8 ? 2 : 127, sign = random_bits(&state) % 2 ? 1 : -1;
      int64_t value = random_between(&state, -limit, limit);
      if (permuted) value = value ? 127 * sign : 0;
      if (i % X_RUN == (token + i / X_RUN) % X_RUN || i == s->k - 1) value = 127 * sign;
      if (s->codes == CODES_EXTREME) value = token % 2 ? 127 : -127;
      write_element(s->dtype, problem_element(p, X, token, i), 0, (double)value);
    }
}

// The same for E4M3: a run is -1, 0 and 1 and at least one 7, or twice that, so that the scales differ.
static void fill_x_with_e4m3(const problem *p) {
  uint64_t state = p->spec.seed;
  for (int64_t token = 0; token < p->spec.m; token++)
    for (int64_t i = 0, factor = 1; i < p->spec.k; i++) {
      if (i % E4M3_RUN == 0) factor = random_between(&state, 1, 2);
      const bool is_largest = i % E4M3_RUN == (token + i / E4M3_RUN) % E4M3_RUN || i == p->spec.k - 1;
      const int64_t value = is_largest ? (random_bits(&state) % 2 ? 7 : -7) : random_between(&state, -1, 1);
      write_element(p->spec.dtype, problem_element(p, X, token, i), 0, (double)(factor * value));
    }
}

static void add_addends(problem *p, ffn_device device) {
  const problem_spec *s = &p->spec;
  if (s->op == OP_GEMM) {
    add_tensor(p, device, lay_out(s, GATE_ADDEND, s->addend_dtype, s->m, s->n, LAYOUT_SEPARATE));
    return;
  }
  for (role weight = GATE; weight <= DOWN; weight++)
    if (p->tensors[weight].dtype)
      add_tensor(p, device,
                 lay_out(s, weight - GATE + GATE_ADDEND, s->addend_dtype, p->tensors[weight].rows, 1, LAYOUT_SEPARATE));
}

static void add_rows(problem *p, ffn_device device, role which, ffn_dtype dtype, int64_t rows, int64_t columns) {
  add_tensor(p, device, lay_out(&p->spec, which, dtype, rows, columns, LAYOUT_SEPARATE));
}

static void add_weights(problem *p, ffn_device device) {
  const problem_spec *s = &p->spec;
  if (problem_has_pair(s))
    add_gate_and_up(p, device);
  else
    add_weight(p, device, GATE, s->n, s->k);
  if (problem_has_down(s)) add_weight(p, device, DOWN, s->down_rows, s->n);
  if (s->addend_dtype) add_addends(p, device);
}

static void add_norm(problem *p, ffn_device device) {
  const problem_spec *s = &p->spec;
  if (s->norm != NORM_BARE)
    add_rows(p, device, NORM_WEIGHT, s->norm == NORM_OFFSET ? FFN_FLOAT32 : s->weight_dtype, s->k, 1);
  if (s->norm == NORM_LAYER) add_rows(p, device, NORM_BIAS, s->dtype, s->k, 1);
}

static void add_router_and_shared_expert(problem *p, ffn_device device) {
  const problem_spec *s = &p->spec;
  add_tensor(p, device, lay_out(s, ROUTER, s->router_dtype, s->experts, s->k, s->layout));
  if (s->addend_dtype) add_rows(p, device, ROUTER_BIAS, s->addend_dtype, s->experts, 1);
  if (s->addend_dtype) add_rows(p, device, SCORE_BIAS, s->addend_dtype, s->experts, 1);
  if (!s->shared_n) return;
  add_tensor(p, device, lay_out(s, SHARED_EXPERT_GATE, s->weight_dtype, s->shared_n, s->k, s->layout));
  if (!s->ungated) add_tensor(p, device, lay_out(s, SHARED_EXPERT_UP, s->weight_dtype, s->shared_n, s->k, s->layout));
  add_tensor(p, device, lay_out(s, SHARED_EXPERT_DOWN, s->weight_dtype, s->down_rows, s->shared_n, s->layout));
  if (s->has_shared_gate) add_rows(p, device, SHARED_GATE, s->router_dtype, 1, s->k);
}

static void add_operands(problem *p, ffn_device device) {
  const problem_spec *s = &p->spec;
  const bool counted = s->routing == ROUTING_WILD;
  if (s->op == OP_HADAMARD && s->addend_dtype)
    add_tensor(p, device, lay_out(s, GATE, s->addend_dtype, s->order, s->order, s->layout));
  if (s->op == OP_ROUTE && s->addend_dtype) add_rows(p, device, GATE_ADDEND, s->addend_dtype, s->experts, 1);
  if (s->op != OP_ACT_AND_MUL && s->op != OP_HADAMARD && s->op != OP_ROUTE) add_weights(p, device);
  if (s->norm) add_norm(p, device);
  if (s->op == OP_MOE_BLOCK) add_router_and_shared_expert(p, device);
  if (s->op == OP_MOE) add_rows(p, device, WEIGHTS, s->weights_dtype, s->m, s->top_k);
  if (s->op == OP_MOE || s->op == OP_ROUTE) add_rows(p, device, IDS, s->index_dtype, s->m, s->top_k);
  if (s->op == OP_GROUPED_LINEAR) add_rows(p, device, IDS, s->index_dtype, 1, s->experts + !counted);
  if (s->op == OP_GROUPED_LINEAR && counted) add_rows(p, device, COUNTS, s->index_dtype, 1, s->experts);
}

static problem_spec with_defaults(problem_spec spec) {
  if (spec.op == OP_ACT_AND_MUL) spec.k = 2 * spec.n, spec.addend_dtype = 0;
  if (spec.op == OP_HADAMARD) spec.k = spec.n;
  if (spec.op == OP_ROUTE) spec.k = spec.experts, spec.n = spec.top_k, spec.out_dtype = FFN_FLOAT32;
  if (spec.in_place && problem_has_down(&spec)) spec.down_rows = spec.k, spec.out_dtype = spec.dtype;
  if (spec.in_place && (spec.op == OP_LINEAR || spec.op == OP_GATED_LINEAR)) spec.has_residual = true;
  if (!spec.out_dtype) spec.out_dtype = spec.dtype;
  if (!spec.weight_dtype) spec.weight_dtype = spec.dtype;
  if (!spec.router_dtype) spec.router_dtype = spec.weight_dtype;
  if (!spec.down_rows) spec.down_rows = spec.k;
  if (!spec.index_dtype) spec.index_dtype = FFN_INT64;
  if (!spec.weights_dtype) spec.weights_dtype = FFN_FLOAT32;
  if (!spec.groups) spec.groups = spec.top_groups = 1;
  if (spec.in_place && spec.op == OP_GEMM) spec.addend_dtype = spec.out_dtype;
  return spec;
}

static void copy_values(const problem *p, role from, role to) {
  const tensor *t = &p->tensors[to];
  for (int64_t row = 0; row < t->rows && t->columns; row++)
    memcpy(problem_element(p, to, row, 0), problem_element(p, from, row, 0),
           (size_t)(t->columns * element_bytes(t->dtype)));
}

problem problem_new(ffn_device device, problem_spec spec) {
  problem p = {.spec = spec = with_defaults(spec)};
  const bool transposed = spec.transpose_a && spec.op == OP_GEMM;
  add_tensor(&p, device,
             lay_out(&spec, X, spec.dtype, spec.m, spec.k, transposed ? LAYOUT_TRANSPOSED : LAYOUT_SEPARATE));
  add_operands(&p, device);
  add_rows(&p, device, OUT, spec.out_dtype, spec.m, problem_has_down(&spec) ? spec.down_rows : spec.n);
  if (spec.has_residual) add_rows(&p, device, RESIDUAL, spec.out_dtype, spec.m, p.tensors[OUT].columns);

  for (role which = X; which <= WEIGHTS; which++)
    if (problem_is_quantized(&p, which))
      quantized_fill(&p, which);
    else if (p.tensors[which].dtype)
      fill(&p, which);
  if (spec.codes != CODES_EXTREME && spec.integers && permits_e4m3(spec.x_rounding))
    fill_x_with_e4m3(&p);
  else if (spec.codes == CODES_EXTREME || (spec.integers && spec.x_rounding != X_KEPT))
    fill_x_with_int8(&p);
  if (spec.in_place && spec.has_residual && problem_has_down(&spec)) copy_values(&p, X, RESIDUAL);
  routing_fill(&p, spec.seed);
  for (role which = X; which < OUT; which++) buffer_upload(&p.buffers[which]);
  if (spec.in_place) problem_reset_output(&p);
  return p;
}

void problem_draw_routing(const problem *p, uint64_t seed) {
  problem reseeded = *p;
  reseeded.spec.seed = seed;
  if (p->spec.op == OP_MOE_BLOCK) fill(&reseeded, ROUTER);
  routing_fill(p, seed);
}

void problem_reset_output(const problem *p) {
  memset(p->buffers[OUT].host, POISON, p->buffers[OUT].bytes);
  if (p->spec.in_place) copy_values(p, p->spec.op == OP_GEMM ? GATE_ADDEND : p->spec.has_residual ? RESIDUAL : X, OUT);
  buffer_upload(&p->buffers[OUT]);
  if (p->spec.op != OP_ROUTE) return;
  memset(p->buffers[IDS].host, POISON, p->buffers[IDS].bytes);
  buffer_upload(&p->buffers[IDS]);
}

problem problem_window(problem p, int64_t first, int64_t count) {
  p.spec.m = count;
  for (role which = X; which < ROLE_COUNT; which++) {
    if (!p.tensors[which].dtype || !problem_has_row_per_token(&p.spec, which)) continue;
    p.tensors[which].offset += first * p.tensors[which].row_stride;
    p.tensors[which].rows = count;
  }
  return p;
}

void problem_free(problem *p) {
  for (role which = X; which < ROLE_COUNT; which++) buffer_free(&p->buffers[which]);
  for (role which = GATE; which <= DOWN; which++)
    for (weight_part i = DATA; i < PART_COUNT; i++) buffer_free(&p->quantized[which].buffers[i]);
}

void problem_describe(const problem_spec *s, char *text, size_t size) {
  snprintf(text, size,
           "%s %s m=%" PRId64 " n=%" PRId64 " k=%" PRId64 " %s padding=%" PRId64 " misalignment=%" PRId64
           " out=%d addend=%d activation=%d rounding=%d transpose_a=%d integers=%d"
           " experts=%" PRId64 " top_k=%" PRId64 " routing=%d order=%" PRId64 " block=%" PRId64
           " weights=%d ungated=%d norm=%d residual=%d in_place=%d shared=%" PRId64,
           operation_names[s->op], dtype_name(s->dtype), s->m, s->n, s->k, layout_names[s->layout], s->padding,
           s->misalignment, s->out_dtype, s->addend_dtype, s->activation.function, s->rounding, s->transpose_a,
           s->integers, s->experts, s->top_k, s->routing, s->order, s->block, s->weight_dtype, s->ungated, s->norm,
           s->has_residual, s->in_place, s->shared_n);
  quantized_describe(s, text + strlen(text), size - strlen(text));
}
