// Very negative gates and subnormal weights on a CPU: what they give, and that Intel's cores take no longer over them.
#include <math.h>

#include "cpu/clock.h"
#include "tests/c/elements.h"

typedef struct {
  int32_t function;
  double subnormal;  // a gate whose activation is that
} tail;

static const tail TAILS[] = {{FFN_SILU, -95}, {FFN_GELU, -13.5}, {FFN_GELU_TANH, -10.25}, {FFN_GELU_QUICK, -56}};

// gelu's factor is right to 0.2%.
static bool is_close(ffn_dtype dtype, double got, double expected) {
  const bool is_float32 = dtype == FFN_FLOAT32;
  return fabs(got - expected) <= fabs(expected) * (is_float32 ? 0.003 : 0.007) + (is_float32 ? 0x1p-149 : 0x1p-133);
}

// Its gates and ups are x itself, or the biases of zero products.
static problem gating(operation op, ffn_dtype dtype, int64_t m, int64_t n, ffn_activation activation) {
  const problem_spec spec = {.op = op,
                             .dtype = dtype,
                             .m = m,
                             .n = n,
                             .k = 8,
                             .activation = activation,
                             .addend_dtype = op == OP_ACT_AND_MUL ? 0 : dtype};
  const problem p = problem_new(FFN_DEVICE_CPU, spec);
  fill_with(&p, X, 0);
  return p;
}

static void set_gate(const problem *p, int64_t column, double g, double u) {
  if (p->spec.op != OP_ACT_AND_MUL) {
    set(p, GATE_ADDEND, 0, column, g);
    set(p, UP_ADDEND, 0, column, u);
    return;
  }
  for (int64_t row = 0; row < p->spec.m; row++) {
    set(p, X, row, column, g);
    set(p, X, row, p->spec.n + column, u);
  }
}

TEST(numerics, very_negative_gates_keep_their_tail_beside_any_up, ON_CPU) {
  enum { N = 333 };
  for (const tail *t = TAILS; t < TAILS + COUNT(TAILS) - 1; t++)  // with an alpha, the sigmoid is rounded by itself
    FOR_EACH (operation, op, OP_GATED_LINEAR, OP_ACT_AND_MUL)
      FOR_EACH (double, u, 1, -0x1p-70, 0x1p40, 0x1p127) {
        problem p = gating(op, FFN_FLOAT32, 1, N, (ffn_activation){.function = t->function});
        for (int i = 0; i < N; i++) set_gate(&p, i, (float)(t->subnormal * (0.55 + 0.5 * i / N)), u);
        upload_and_run(&p);
        for (int i = 0; i < N; i++) {
          const double g = (float)(t->subnormal * (0.55 + 0.5 * i / N)), got = result(&p, 0, i);
          EXPECT_THAT(is_close(FFN_FLOAT32, got, reference_activation(t->function, g) * u),
                      "activation %d of %g, times %g, is %g", t->function, g, u, got);
        }
        problem_free(&p);
      }
}

TEST(numerics, far_gates_leave_their_neighbours_bits_alone, ON_CPU) {
  enum { N = 601, EVERY = 7 };
  for (const tail *t = TAILS; t < TAILS + COUNT(TAILS); t++)
    FOR_EACH (operation, op, OP_GATED_LINEAR, OP_ACT_AND_MUL)
      FOR_EACH (float, up_limit, 0, 100) {
        problem p = gating(op, FFN_FLOAT32, 1, N, (ffn_activation){.function = t->function, .up_limit = up_limit});
        for (int i = 0; i < N; i++) set_gate(&p, i, t->subnormal * 0.55 * sin(i), cos(i));
        upload_and_run(&p);
        double alone[N];
        for (int i = 0; i < N; i++) alone[i] = result(&p, 0, i);

        FOR_EACH (double, far, t->subnormal, -t->subnormal, -INFINITY, NAN) {
          for (int i = 0; i < N; i += EVERY) set_gate(&p, i, far, 1);
          upload_and_run(&p);
          for (int i = 0; i < N; i++)
            EXPECT_THAT(i % EVERY == 0 || result(&p, 0, i) == alone[i], "activation %d beside %g: %a became %a",
                        t->function, far, alone[i], result(&p, 0, i));
        }
        problem_free(&p);
      }
}

// Every hidden value is the same, and the output is the first of them.
static double hidden_value(ffn_dtype dtype, ffn_activation activation, double g, double u) {
  problem p = gating(OP_MLP, dtype, 1, 64, activation);
  for (int i = 0; i < p.spec.n; i++) set_gate(&p, i, g, u);
  fill_with(&p, DOWN, 0);
  fill_with(&p, DOWN_ADDEND, 0);
  set(&p, DOWN, 0, 0, 1);
  upload_and_run(&p);
  const double value = result(&p, 0, 0);
  problem_free(&p);
  return value;
}

TEST(numerics, a_hidden_layer_loses_only_what_a_very_negative_gate_makes_tiny, ON_CPU) {
  for (const tail *t = TAILS; t < TAILS + COUNT(TAILS); t++)
    FOR_EACH (ffn_dtype, dtype, FFN_FLOAT32, FFN_BFLOAT16)
      FOR_EACH (float, gate_limit, 0, 100)
        FOR_EACH (double, share, 0, 0.875, 1) {
          const ffn_activation activation = {.function = t->function, .gate_limit = gate_limit};
          const double g = round_to(dtype, share ? share * t->subnormal : -1);
          const double activated = reference_activation(t->function, g);
          FOR_EACH (int, exponent, -122, -120, -20) {
            const double u = ldexp(1, exponent - ilogb(activated)), got = hidden_value(dtype, activation, g, u);
            const bool is_dropped = share && exponent < -120;
            EXPECT_THAT(is_dropped ? got == 0 : is_close(dtype, got, activated * u),
                        "activation %d of %g, times %g, gave %g", t->function, g, u, got);
          }
        }
}

TEST(numerics, subnormal_weights_are_zero_only_for_the_bfloat16_instructions_tiers, ON_CPU) {
  FOR_EACH (ffn_dtype, dtype, FFN_BFLOAT16, FFN_FLOAT32)
    FOR_EACH (int64_t, m, 1, 4, 40)
      FOR_EACH (int64_t, k, 16, 512)
        FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED) {
          problem p =
              problem_new(FFN_DEVICE_CPU,
                          (problem_spec){.op = OP_LINEAR, .dtype = dtype, .m = m, .n = 48, .k = k, .layout = layout});
          fill_with(&p, X, 0x1p100);
          fill_with(&p, GATE, 0x1p-130);
          upload_and_run(&p);
          const bool flushes = dtype == FFN_BFLOAT16 && test_context.max_tier >= FFN_TIER_AVX512_BF16;
          for (int64_t i = 0; i < m * 48; i++)
            EXPECT(result(&p, i / 48, i % 48) == (flushes ? 0 : (double)k * 0x1p-30));
          problem_free(&p);
        }
}

static double fastest_run(const problem *p) {
  ffn_context alone = test_context;
  alone.threads = 1;
  double best = INFINITY;
  for (int run = 0; run < 20; run++) {
    const int64_t start = ffn_nanoseconds(CLOCK_MONOTONIC);
    EXPECT_OK(problem_run(p, &alone));
    best = fmin(best, (double)(ffn_nanoseconds(CLOCK_MONOTONIC) - start));
  }
  return best;
}

// Subnormal numbers would make these 10 to 50 times as slow on Intel's cores.
TEST(numerics, very_negative_gates_are_no_cliff, ON_CPU | NATIVE) {
  enum { N = 4096, MOST_RATIO = 5 };
  for (const tail *t = TAILS; t < TAILS + COUNT(TAILS); t++)
    FOR_EACH (operation, op, OP_GATED_LINEAR, OP_ACT_AND_MUL, OP_MLP) {
      problem p = gating(op, FFN_FLOAT32, 16, N, (ffn_activation){.function = t->function});
      for (int i = 0; i < N; i++) set_gate(&p, i, -1, 1);
      const double ordinary = fastest_run(&p);
      for (int i = 0; i < N; i++) set_gate(&p, i, t->subnormal, 1);
      const double ratio = fastest_run(&p) / ordinary;
      EXPECT_THAT(ratio < MOST_RATIO, "%s with activation %d took %.1f times as long", operation_names[op], t->function,
                  ratio);
      problem_free(&p);
    }
}
