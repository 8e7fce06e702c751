// Problems with quantised weights.
#pragma once

#include "harness/quantized.h"
#include "tests/c/random_specs.h"

// The format after this one, or 0 after the last. The first comes after 0.
ffn_dtype next_format(ffn_dtype format);
#define FOR_EACH_FORMAT(item) for (ffn_dtype item = next_format(0); item; (item) = next_format(item))
#define FOR_EACH_X_ROUNDING(item) FOR_EACH (x_rounding, item, X_KEPT, x_rounding_on(test_context.max_tier))

// The nearest number of columns, upwards, that a format can have.
int64_t whole_blocks(ffn_dtype format, int64_t columns);

// All weights in one format, as its checkpoints usually have it. The sizes grow to whole blocks where they must.
problem_spec quantized_spec(operation op, ffn_dtype format, int64_t m, int64_t n, int64_t k);

// Any scales, blocks, lists and rows.
weight_spec random_weight_spec(uint64_t *state, ffn_dtype format);

// Any of the operations that take a quantised weight, with gate in this format and the others in any.
problem_spec random_quantized_spec(uint64_t *state, ffn_dtype format);

// Dequantizes a problem's first weight to its out_dtype, and checks that. One case.
void test_dequantize(problem_spec spec);
