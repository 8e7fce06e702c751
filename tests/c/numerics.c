// Range, special values and rounding.
#include <math.h>
#include <stdio.h>

#include "tests/c/elements.h"

static double unit_in_last_place(ffn_dtype dtype, double value) {
  const int exponent = value == 0 ? -1000 : ilogb(value);
  return dtype == FFN_FLOAT16 ? fmax(ldexp(1, exponent - 10), 0x1p-24) : fmax(ldexp(1, exponent - 7), 0x1p-133);
}

// Every bit pattern reaches the gate, with an up value of 1: through the biases of zero products, or straight from x.
static problem every_gate(operation op, ffn_dtype dtype) {
  const bool fused = op == OP_GATED_LINEAR;
  problem p = problem_new(test_context.device,
                          (problem_spec){.op = op, .dtype = dtype, .m = 1, .n = 65536, .k = 8, .addend_dtype = dtype});
  fill_with(&p, X, fused ? 0 : 1);
  if (fused) fill_with(&p, UP_ADDEND, 1);
  for (int bits = 0; bits < 65536; bits++) ((uint16_t *)p.buffers[fused ? GATE_ADDEND : X].host)[bits] = (uint16_t)bits;
  return p;
}

// In units in the last place.
static double gate_error(ffn_dtype dtype, int32_t function, double g, double got) {
  const double expected = reference_activation(function, g), rounded = round_to(dtype, expected);
  if (!isfinite(rounded)) return interval_contains(exactly(rounded), got) ? 0 : INFINITY;
  return fabs(got - expected) / unit_in_last_place(dtype, expected);
}

TEST(numerics, every_16_bit_gate_is_within_one_unit, ON_BOTH) {
  double worst[FFN_ACTIVATION_COUNT] = {0};
  FOR_EACH (operation, op, OP_GATED_LINEAR, OP_ACT_AND_MUL)
    FOR_EACH (ffn_dtype, dtype, FFN_BFLOAT16, FFN_FLOAT16) {
      problem p = every_gate(op, dtype);
      for (int32_t function = FFN_SILU; function < FFN_ACTIVATION_COUNT; function++) {
        p.spec.activation.function = function;
        upload_and_run(&p);
        for (int bits = 0; bits < 65536; bits++) {
          const double g = read_element(dtype, &(uint16_t){(uint16_t)bits}, 0), got = result(&p, 0, bits);
          const double error = gate_error(dtype, function, g, got);
          EXPECT_THAT(error <= 1, "%s activation %d of %.9g is %.9g", dtype_name(dtype), function, g, got);
          worst[function] = fmax(worst[function], error);
        }
      }
      problem_free(&p);
    }
  printf("worst units in the last place:");
  for (int32_t i = 0; i < FFN_ACTIVATION_COUNT; i++) printf(" %s %.3f", ffn_activation_name(i, NULL), worst[i]);
  printf("\n");
}

// Widths that end in the body and in the tail, and one that several threads share.
TEST(numerics, a_gate_does_not_depend_on_its_column, ON_BOTH) {
  for (int32_t function = FFN_SILU; function < FFN_ACTIVATION_COUNT; function++) {
    double first = NAN;
    FOR_EACH (int64_t, n, 1, 64, 77, 20001)
      FOR_EACH (weight_layout, layout, LAYOUT_STACKED, LAYOUT_INTERLEAVED) {
        problem p = problem_new(test_context.device, (problem_spec){.op = OP_ACT_AND_MUL,
                                                                    .dtype = FFN_FLOAT32,
                                                                    .m = 2,
                                                                    .n = n,
                                                                    .layout = layout,
                                                                    .activation.function = function});
        fill_with(&p, X, -0.7123);
        upload_and_run(&p);
        expect_right(&p);
        if (isnan(first)) first = result(&p, 0, 0);
        for (int64_t i = 0; i < 2 * n; i++) EXPECT(result(&p, i / n, i % n) == first);
        problem_free(&p);
      }
  }
}

TEST(numerics, float32_results_round_to_nearest_even, ON_BOTH) {
  FOR_EACH (ffn_dtype, dtype, FFN_BFLOAT16, FFN_FLOAT16) {
    // Each finite value's midpoint with the next, and the floats on either side of it.
    const int count = dtype == FFN_FLOAT16 ? 0x7c00 : 0x7f80;
    problem p = problem_new(
        test_context.device,
        (problem_spec){
            .op = OP_LINEAR, .dtype = dtype, .m = 1, .n = 3 * (int64_t)count + 1, .addend_dtype = FFN_FLOAT32});
    float *bias = problem_element(&p, GATE_ADDEND, 0, 0);
    for (int i = 0; i < 3 * count; i++) {
      const double value = read_element(dtype, &(uint16_t){(uint16_t)(i / 3)}, 0);
      const float tie = (float)(value + unit_in_last_place(dtype, value) / 2) * (i % 2 ? -1.0F : 1.0F);
      bias[i] = i % 3 == 0 ? tie : nextafterf(tie, i % 3 == 1 ? INFINITY : -INFINITY);
    }
    ((uint32_t *)bias)[p.spec.n - 1] = 0x7fffffff;  // a NaN that adding a rounding constant would turn into zero
    upload_and_run(&p);
    for (int i = 0; i < p.spec.n; i++)
      EXPECT_THAT(interval_contains(exactly(round_to(dtype, bias[i])), result(&p, 0, i)), "%.9g became %.9g", bias[i],
                  result(&p, 0, i));
    problem_free(&p);
  }
}

// Rows of 256s and then as many -256s.
static void fill_to_cancel(const problem *p, role which) {
  const tensor *t = &p->tensors[which];
  for (int64_t i = 0; i < t->experts * t->rows * t->columns; i++)
    write_element(t->dtype, p->buffers[which].host, i, i % t->columns < t->columns / 2 ? 256 : -256);
}

static problem float16_problem(operation op, int64_t m) {
  problem_spec spec = test_spec(op, m, 64, 64);
  spec.dtype = FFN_FLOAT16;
  spec.addend_dtype = 0;
  spec.beta = 0;
  spec.activation.function = FFN_RELU;
  spec.order = 1;
  return problem_new(test_context.device, spec);
}

static void expect_zeros(const problem *p) {
  upload_and_run(p);
  for (int64_t i = 0; i < p->spec.m * 64; i++)
    EXPECT_THAT(result(p, i / 64, i % 64) == 0, "%s gave %g", operation_names[p->spec.op], result(p, i / 64, i % 64));
}

TEST(numerics, float16_products_do_not_overflow, ON_BOTH) {
  FOR_EACH (operation, op, OP_LINEAR, OP_GATED_LINEAR, OP_MLP, OP_GEMM, OP_GROUPED_LINEAR, OP_MOE)
    FOR_EACH (int64_t, m, 1, 40) {
      problem p = float16_problem(op, m);
      fill_with(&p, X, 256);
      FOR_EACH (role, which, GATE, UP) fill_to_cancel(&p, which);
      expect_zeros(&p);
      if (problem_has_down(&p.spec)) {  // and again in the second product, from a hidden layer of 256s
        FOR_EACH (role, which, GATE, UP)
          for (size_t i = 0; i < p.buffers[which].bytes / 2; i++)
            write_element(FFN_FLOAT16, p.buffers[which].host, (int64_t)i, 0x1p-10);
        fill_to_cancel(&p, DOWN);
        problem_reset_output(&p);
        expect_zeros(&p);
      }
      problem_free(&p);
    }
}

// The results fit in float16, but sums before the scale, exponentials of the logits, and u + up_offset do not.
TEST(numerics, float16_steps_of_other_operations_do_not_overflow, ON_BOTH) {
  FOR_EACH (operation, op, OP_HADAMARD, OP_ROUTE, OP_ACT_AND_MUL) {
    problem p = float16_problem(op, 3);
    p.spec.alpha = 0x1p-6F;
    p.spec.activation = (ffn_activation){.gate_limit = 0.5F, .up_offset = 32768};
    fill_with(&p, X, 49152);
    upload_and_run(&p);
    EXPECT_THAT(isfinite(result(&p, 0, 0)), "%s gave %g", operation_names[op], result(&p, 0, 0));
    expect_right(&p);
    problem_free(&p);
  }
}

TEST(numerics, float32_inputs_keep_every_bit, ON_BOTH) {
  FOR_EACH (int64_t, m, 1, 40) {
    problem p = problem_new(test_context.device,
                            (problem_spec){.op = OP_LINEAR, .dtype = FFN_FLOAT32, .m = m, .n = 8, .k = 64});
    fill_with(&p, X, 1 + 0x1p-23);
    for (int64_t i = 0; i < p.spec.n * p.spec.k; i++) set(&p, GATE, i / 64, i % 64, i % 64 == 9);
    upload_and_run(&p);
    for (int64_t i = 0; i < m * 8; i++) EXPECT(result(&p, i / 8, i % 8) == 1 + 0x1p-23);
    problem_free(&p);
  }
}

// Kernels pad with zeros and repeated rows, and Inf · 0 must not leak out of the padding.
TEST(numerics, infinities_stay_in_their_own_row_and_column, ON_BOTH) {
  FOR_EACH_DTYPE (dtype)
    FOR_EACH (int64_t, m, 3, 13, 40)
      FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED) {
        problem p =
            problem_new(test_context.device,
                        (problem_spec){.op = OP_LINEAR, .dtype = dtype, .m = m, .n = 40, .k = 72, .layout = layout});
        fill_with(&p, X, 1);
        fill_with(&p, GATE, 1);
        set(&p, X, m - 1, 71, INFINITY);
        set(&p, GATE, 39, 71, INFINITY);
        upload_and_run(&p);
        for (int64_t i = 0; i < m * 40; i++)
          EXPECT(result(&p, i / 40, i % 40) == (i / 40 == m - 1 || i % 40 == 39 ? INFINITY : 72));
        problem_free(&p);
      }
}

TEST(numerics, the_check_notices_wrong_results, ONCE) {
  problem p = problem_new(FFN_DEVICE_CPU,
                          (problem_spec){.op = OP_MLP, .dtype = FFN_BFLOAT16, .m = 2, .n = 64, .k = 64, .padding = 1});
  EXPECT(problem_check(&p, 1e9));  // unwritten
  upload_and_run(&p);
  EXPECT(!problem_check(&p, 1e9));
  uint16_t *element = problem_element(&p, OUT, 1, 5);
  *element += 2;
  EXPECT(problem_check(&p, 1e9));
  *element -= 2;
  set(&p, OUT, 0, 64, 0);  // in a gap
  EXPECT(problem_check(&p, 1e9));
  problem_free(&p);
}

// Terms of one sign never cancel, so every partial sum is nearly as large as the bound's scale.
TEST(numerics, sums_of_one_sign_stay_within_the_bound, ON_BOTH) {
  const bool has_tensor_cores = test_context.max_tier >= FFN_TIER_SM80;
  FOR_EACH (int64_t, k, 100, 250, 700, 14336)
    FOR_EACH (int64_t, m, 1, 7, 17, 40)
      FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED)
        FOR_EACH (ffn_dtype, dtype, FFN_FLOAT32, FFN_FLOAT16, FFN_BFLOAT16) {
          if ((dtype != FFN_FLOAT32 && has_tensor_cores) || (test_quick && (k > 700 || m > 7))) continue;
          test_budget = test_quick ? 1e5 : 1e6;
          test_problem((problem_spec){.op = OP_LINEAR,
                                      .dtype = dtype,
                                      .m = m,
                                      .n = k > 700 || test_quick ? 48 : 1024,
                                      .k = k,
                                      .layout = layout,
                                      .out_dtype = FFN_FLOAT32,
                                      .positive = true});
        }
}
