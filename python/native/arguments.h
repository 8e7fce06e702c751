// An operation's arguments as a table, from which they are read and its torch schema is made.
#pragma once

#include "call.h"

// X(NAME, its type in a schema). A Weight is a Tensor in one operator, and the parts of a Packed in another.
#define ARGUMENT_KINDS(X)                                                                                    \
  X(ROWS, "Tensor")          /* an ffn_matrix, whose leading dimensions become its rows */                   \
  X(TOKEN_ROWS, "Tensor")    /* the same, with the leading dimensions of the first argument */               \
  X(TOKEN_INDICES, "Tensor") /* the same, of integers */                                                     \
  X(RESIDUAL, "Tensor?")     /* the same, of floats; it may be the output */                                 \
  X(INDICES, "Tensor")       /* an ffn_matrix of one row */                                                  \
  X(MAYBE_INDICES, "Tensor?")                                                                                \
  X(TENSOR, "Tensor") /* a pointer to the view, for the operation to make something of */                    \
  X(MAYBE_TENSOR, "Tensor?")                                                                                 \
  X(WEIGHT, "Weight")      /* this and the next nine: a pointer to an ffn_weight */                          \
  X(PACKED, "Weight")      /* with or without experts */                                                     \
  X(GATE_WEIGHT, "Weight") /* None is taken, though released schemas cannot say so: see has_gate */          \
  X(EXPERT_GATE_WEIGHT, "Weight")                                                                            \
  X(MAYBE_WEIGHT, "Weight?")                                                                                 \
  X(MAYBE_EXPERT_WEIGHT, "Weight?")                                                                          \
  X(MAYBE_MATRIX, "Tensor?")                                                                                 \
  X(BIAS, "Tensor?")                                                                                         \
  X(EXPERT_WEIGHT, "Weight")                                                                                 \
  X(EXPERT_BIAS, "Tensor?")                                                                                  \
  X(GATE, "float[]")        /* an ffn_activation; its rounding has a field of its own */                     \
  X(MAYBE_GATE, "float[]?") /* a pointer to one */                                                           \
  X(NORM, "float[]?")       /* a pointer to an ffn_norm, whose weight and bias are arguments of their own */ \
  X(NUMBER, "float")                                                                                         \
  X(FACTOR, "float") /* whose zero is meant */                                                               \
  X(TRUTH, "bool")   /* this and the next two: an int32_t */                                                 \
  X(CODE, "int")                                                                                             \
  X(EXPERTS, "int")                                                                                          \
  X(LENGTH, "int") /* an int64_t */

#define KIND_NAME(NAME, type) NAME,
typedef enum { ARGUMENT_KINDS(KIND_NAME) } argument_kind;

typedef struct {
  const char *name;  // NULL after the last
  argument_kind kind;
  size_t offset;      // in `values`
  const char *usual;  // the default in the schema, of an argument that older programs do not pass
} argument;

// What the arguments are read into: the library's struct, and what it has no field for.
typedef struct {
  union {
    size_t size;
    ffn_linear_args linear;
    ffn_gated_linear_args gated_linear;
    ffn_mlp_args mlp;
    ffn_gemm_args gemm;
    ffn_act_and_mul_args act_and_mul;
    ffn_grouped_linear_args grouped_linear;
    ffn_route_args route;
    ffn_moe_args moe;
    ffn_moe_block_args moe_block;
    ffn_hadamard_args hadamard;
    ffn_dequantize_args dequantize;
  };
  int32_t flags, out_dtype, top_k, has_gate;
  ffn_activation activation;
  ffn_norm norm;
  ffn_rounding rounding;
  const tensor *a, *b, *c;
} values;

void read_argument(call *c, const argument *described, PyObject *object, values *into);
const char *schema_type(argument_kind kind);
