// What a problem is: one call of one operation, and where its operands lie.
#pragma once

#include "harness/buffer.h"
#include "reference/quantized_dot.h"

typedef enum {
  OP_LINEAR,
  OP_GATED_LINEAR,
  OP_MLP,
  OP_GEMM,
  OP_ACT_AND_MUL,
  OP_GROUPED_LINEAR,
  OP_MOE,
  OP_ROUTE,
  OP_HADAMARD,
  OP_MOE_BLOCK,
  OP_COUNT
} operation;

// How the weights are stored. GEMM's b is either transposed, as [K, N], or separate, as [N, K].
// act_and_mul's input is interleaved, or else in halves.
typedef enum {
  LAYOUT_SEPARATE,
  LAYOUT_STACKED,
  LAYOUT_INTERLEAVED,
  LAYOUT_TRANSPOSED,
  LAYOUT_TRANSPOSED_INTERLEAVED,
  LAYOUT_SCATTERED,  // no stride of 1
  LAYOUT_REVERSED,   // negative strides
  LAYOUT_COUNT
} weight_layout;

typedef enum {
  ROUTING_EVEN,
  ROUTING_WILD,  // uneven, repeated and out of range; for grouped_linear, counts with gaps and in reverse
  ROUTING_ONE,   // everything to one expert
  ROUTING_COUNT
} routing_pattern;

typedef enum {
  NO_NORM,
  NORM_RMS,
  NORM_OFFSET,  // an RMS norm with an offset of 1, a float32 weight and an epsilon that shows
  NORM_LAYER,   // with a weight and a bias
  NORM_BARE,    // a layer norm with neither
  NORM_COUNT
} norm_form;

enum { WHOLE = -1 };  // as a size of a block: all rows, or all columns

typedef enum {
  UNPERMUTED,
  PERMUTED,
  PERMUTED_BY_GATES_ARRAY,  // for up, if gate is PERMUTED
  PERMUTED_BY_GATES_VALUES  // the same, in an array of its own
} permutation_kind;

// How one weight is quantised. What the format does not have is ignored, and zero is what its checkpoints usually have.
// If gate and up have one format and are stacked or interleaved, they are rows of one weight, which gate describes.
typedef struct {
  ffn_dtype format;  // 0 for the type of x
  ffn_dtype scale_dtype, zeros_dtype;
  int64_t block_rows, block_columns;
  bool has_order, has_tensor_scale;
  permutation_kind permutation;
  int64_t first_row, row_step;
} weight_spec;

// What quantised weights hold. With `integers`, their scales are small whole numbers in the first two.
typedef enum {
  CODES_RANDOM,            // under scales that give outputs of about 1
  CODES_EXTREME,           // each row has one code throughout, and each token is all 127 or all -127
  CODES_AND_SCALES_RANDOM  // any bytes at all, so NaN and infinity too
} code_pattern;

typedef struct {
  operation op;
  ffn_dtype dtype;
  int64_t m, n, k;    // act_and_mul and hadamard have no k, and route has only m
  int64_t down_rows;  // 0 for k
  weight_layout layout;
  int64_t padding;         // poisoned elements between rows
  int64_t misalignment;    // poisoned elements before each operand
  ffn_dtype weight_dtype;  // of those that are not quantised; 0 for dtype
  ffn_dtype out_dtype;     // 0 for dtype
  ffn_dtype addend_dtype;  // of the biases, c or hadamard's own matrix; 0 for none
  ffn_activation activation;
  ffn_rounding rounding;
  bool ungated;  // a lone weight takes the activation, in linear or in place of gate and up
  norm_form norm;
  bool has_residual;
  float alpha, beta;  // GEMM's; alpha is also the scale of the others that have one
  bool transpose_a;   // GEMM's and hadamard's
  bool in_place;      // out is c, x or the residual, as far as the operation allows
  bool integers;      // operands of -1, 0 and 1, so that every sum is exact
  bool positive;      // operands of one sign, so that rounding errors are largest
  uint64_t seed;

  int64_t experts, top_k;
  routing_pattern routing;
  ffn_dtype index_dtype, weights_dtype;  // 0 for int64 and float32
  int32_t scoring, groups, top_groups, group_scoring;
  bool renormalize;
  int64_t shared_n;  // the width of a block's shared expert, or 0
  bool has_shared_gate;
  ffn_dtype router_dtype, logits_dtype;  // 0 for the weights' type, and for float32

  ffn_hadamard_family family;
  int64_t order, block;  // the order that the length should get
  bool forces_order;

  // For these the layouts start from the checkpoint's, and `padding` and `misalignment` count bytes of their data.
  weight_spec quantized[3];  // gate or the lone weight, up and down
  code_pattern codes;
  x_rounding x_rounding;  // any but X_KEPT adds FFN_QUANTIZE_X to the call
} problem_spec;

static inline bool problem_mixes(const problem_spec *s) { return s->op == OP_MOE || s->op == OP_MOE_BLOCK; }
static inline bool problem_has_down(const problem_spec *s) { return s->op == OP_MLP || problem_mixes(s); }
static inline bool problem_has_experts(const problem_spec *s) { return s->op == OP_GROUPED_LINEAR || problem_mixes(s); }
static inline bool problem_has_pair(const problem_spec *s) {
  return s->op == OP_GATED_LINEAR || (problem_has_down(s) && !s->ungated);
}
static inline bool problem_takes_residual(const problem_spec *s) {
  return s->op == OP_LINEAR || s->op == OP_GATED_LINEAR || problem_has_down(s);
}

// A lone weight is GATE, and offsets are IDS. route's outputs are IDS and OUT.
typedef enum {
  X,
  GATE,
  UP,
  DOWN,
  GATE_ADDEND,
  UP_ADDEND,
  DOWN_ADDEND,
  NORM_WEIGHT,
  NORM_BIAS,
  ROUTER,
  ROUTER_BIAS,
  SCORE_BIAS,
  SHARED_EXPERT_GATE,
  SHARED_EXPERT_UP,
  SHARED_EXPERT_DOWN,
  SHARED_GATE,
  RESIDUAL,
  WEIGHTS,
  IDS,
  COUNTS,
  OUT,
  ROLE_COUNT
} role;

static inline bool is_weight_role(role which) {
  return (which >= GATE && which <= DOWN) || which == ROUTER || (which >= SHARED_EXPERT_GATE && which <= SHARED_GATE);
}

static inline bool problem_has_row_per_token(const problem_spec *s, role which) {
  return which == X || which == RESIDUAL || which == WEIGHTS || which == OUT ||
         (which == IDS && s->op != OP_GROUPED_LINEAR) || (which == GATE_ADDEND && s->op == OP_GEMM);
}

// Of NORM_OFFSET. The others have the default.
#define UNUSUAL_EPSILON 0.25F

typedef struct {
  role home;  // whose buffer holds it
  ffn_dtype dtype;
  int64_t offset, rows, columns, row_stride, column_stride, experts, expert_stride;
} tensor;

typedef enum { DATA, SCALES, ZEROS, TENSOR_SCALE, ORDER, PERMUTATION, PART_COUNT } weight_part;

// One of a quantised weight's arrays; absent if its dtype is 0. Here the offset and the strides count bytes.
typedef struct {
  role home;
  ffn_dtype dtype;
  int64_t element_bytes, offset, rows, columns, row_stride, column_stride, expert_stride;
} part_layout;

typedef struct {
  weight_spec spec;  // with its defaults filled in
  part_layout parts[PART_COUNT];
  buffer buffers[PART_COUNT];
} quantized_weight;

// The tensor of a quantised weight has only its format and its logical shape, and no buffer.
typedef struct {
  problem_spec spec;
  tensor tensors[ROLE_COUNT];
  buffer buffers[ROLE_COUNT];
  quantized_weight quantized[DOWN + 1];
} problem;

static inline bool problem_is_quantized(const problem *p, role which) {
  return which <= DOWN && p->quantized[which].spec.format;
}

// An element's address in the host's copy.
static inline void *problem_expert_element(const problem *p, role which, int64_t expert, int64_t row, int64_t column) {
  const tensor *t = &p->tensors[which];
  const int64_t index = t->offset + expert * t->expert_stride + row * t->row_stride + column * t->column_stride;
  return p->buffers[t->home].host + index * element_bytes(t->dtype);
}

static inline void *problem_element(const problem *p, role which, int64_t row, int64_t column) {
  return problem_expert_element(p, which, 0, row, column);
}
