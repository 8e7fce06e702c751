// Random problems of every kind, which between them must reach every kernel of the tier.
#include <string.h>
#include <sys/auxv.h>

#include "tests/c/quantized_specs.h"

// Some kernels need a feature that their tier does not promise, and where it is present they replace another.
static bool suits_this_chip(const char *kernel) {
#if defined(__x86_64__)
  if (strstr(kernel, "vnni")) return __builtin_cpu_supports("avx512vnni");
  if (strcmp(kernel, "avx512_integers") == 0 || strcmp(kernel, "avx512_floats") == 0)
    return !__builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__)
  const bool has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (strcmp(kernel, "neon_dot_integers") == 0 || strcmp(kernel, "neon_dot_floats") == 0) return has_dot;
  if (strcmp(kernel, "neon_floats") == 0) return !has_dot;
#endif
  return kernel != NULL;
}

TEST(products, random_problems_reach_every_kernel, ON_BOTH) {
  uint64_t state = 1;
  for (int i = 0; i < (test_quick ? 360 : 1800); i++) test_problem(random_spec(&state, (operation)(i % OP_COUNT)));

  FOR_EACH_X_ROUNDING (rounding)
    FOR_EACH (int64_t, m, 1, 40, 41, 42) {
      problem_spec spec = quantized_spec(OP_LINEAR, m == 41 ? FFN_FP8 : m == 42 ? FFN_Q5_K : FFN_Q4_0, m, 16, 256);
      spec.dtype = FFN_BFLOAT16;
      spec.x_rounding = rounding;
      test_problem(spec);
    }
  FOR_EACH (int64_t, k, 2100, 33000)
    FOR_EACH (int64_t, m, 3, 6, 7)
      test_problem((problem_spec){.op = OP_LINEAR, .dtype = FFN_FLOAT32, .m = m, .n = 5, .k = k});
  FOR_EACH (int64_t, m, 32, 33)
    test_problem((problem_spec){.op = OP_LINEAR, .dtype = FFN_BFLOAT16, .m = m, .n = 24, .k = 200});
  FOR_EACH (ffn_dtype, dtype, FFN_FLOAT32, FFN_BFLOAT16)
    FOR_EACH (int64_t, k, 4, 41, 42, 131, 132)
      test_problem(
          (problem_spec){.op = OP_LINEAR, .dtype = dtype, .m = k < 100 ? 800 : 40, .n = k < 100 ? 800 : 8000, .k = k});
  FOR_EACH (int64_t, m, 200, 201)
    test_problem((problem_spec){.op = OP_LINEAR, .dtype = FFN_FLOAT16, .m = m, .n = 512, .k = 1001});
  test_problem((problem_spec){.op = OP_LINEAR, .dtype = FFN_BFLOAT16, .m = 32, .n = 72, .k = 600});
  test_problem((problem_spec){.op = OP_LINEAR, .dtype = FFN_BFLOAT16, .m = 24, .n = 16, .k = 16384});
  test_dequantize(quantized_spec(OP_LINEAR, FFN_Q4_0, 1, 16, 256));

  ffn_tier tier = 0;
  for (int i = 0; ffn_kernel_name(i, &tier); i++) {
    const char *kernel = ffn_kernel_name(i, NULL);
    if (tier == test_context.max_tier)
      EXPECT_THAT(test_reached(kernel) || !suits_this_chip(kernel), "%s was never reached", kernel);
  }
}
