// One call of one operation, with seeded operands in guarded memory: build it, run it, check it.
#pragma once

#include "harness/operands.h"

extern const char *const operation_names[OP_COUNT];
extern const char *const layout_names[LAYOUT_COUNT];

problem problem_new(ffn_device device, problem_spec spec);
void problem_free(problem *p);

enum { DESCRIPTION_BYTES = 800 };
void problem_describe(const problem_spec *spec, char *text, size_t size);

// Some of the problem's tokens as a batch of their own, in the same memory. Groups are not moved.
problem problem_window(problem p, int64_t first, int64_t count);

// The arguments of the public functions. They point into this struct, so it cannot be moved.
typedef struct {
  operation op;
  bool quantize_x;
  ffn_weight weights[ROLE_COUNT];
  ffn_norm norm;
  ffn_activation activation;  // linear's
  ffn_linear_args linear;
  ffn_gated_linear_args gated_linear;
  ffn_mlp_args mlp;
  ffn_gemm_args gemm;
  ffn_act_and_mul_args act_and_mul;
  ffn_grouped_linear_args grouped_linear;
  ffn_moe_args moe;
  ffn_route_args route;
  ffn_hadamard_args hadamard;
  ffn_moe_block_args moe_block;
} problem_arguments;

void problem_fill_arguments(const problem *p, problem_arguments *arguments);

// Runs the operation or, given `bytes`, asks for the size of its workspace.
ffn_status operation_invoke(operation op, const ffn_context *context, const void *args, size_t *bytes);
ffn_status problem_invoke(const problem_arguments *arguments, const ffn_context *context, size_t *bytes);
ffn_status problem_run(const problem *p, const ffn_context *context);
size_t problem_workspace(const problem *p, const ffn_context *context);

// Draws a layer's ids anew, or a block's router, in the host's copy.
void problem_draw_routing(const problem *p, uint64_t seed);

// Poisons the outputs, or refills one that is also an input.
void problem_reset_output(const problem *p);

// Checks that all of the output and nothing around it was written, and compares it with float64: all of it, or a spread
// of about `budget` multiply-adds if it is larger. Returns NULL, or what is wrong.
const char *problem_check(const problem *p, double budget);

// Compares a matrix in the host's memory with the values of the problem's first weight, one expert after another.
const char *problem_check_dequantized(const problem *p, const ffn_matrix *out);
