// The ways of the wgmma kernel to divide its work that only some sizes reach.
#include "gpu/wgmma/shape.h"
#include "tests/c/test.h"

static const struct {
  int64_t m, n, k;    // of a gated product
  bool tall, splits;  // without splits, it has a tail
  int pair;
} sizes[] = {
    {408, 8712, 520, true, false, 1}, {392, 6664, 1800, true, false, 2}, {1016, 11272, 1032, false, false, 2},
    {392, 648, 10248, true, true, 1}, {264, 776, 6152, true, true, 2},   {504, 392, 8200, false, true, 1},
};

TEST(host, an_h100_divides_those_sizes_as_listed, ONCE) {
  const ffn_wgmma_chip h100 = {1980, 3352320, 232448, {0, 132, 66, 39, 30, 22, 17, 15, 15}};
  for (int i = 0; i < COUNT(sizes); i++) {
    const ffn_product product = {.m = sizes[i].m,
                                 .n = sizes[i].n,
                                 .k = sizes[i].k,
                                 .x_dtype = FFN_BFLOAT16,
                                 .paired = true,
                                 .activates = true,
                                 .weight[0].format = ffn_format_of(FFN_BFLOAT16)};
    const ffn_wgmma_shape shape = ffn_wgmma_choose_shape(&h100, &product, (ffn_tile_layout){0});
    EXPECT_THAT(shape.tall == sizes[i].tall && shape.pair == sizes[i].pair &&
                    (sizes[i].splits ? shape.splits > 1 : shape.tail_columns > 0),
                "size %d no longer reaches its kind of tile; find one that does", i);
  }
}

TEST(host, the_model_follows_the_clock_and_the_memory, ONCE) {
  const ffn_wgmma_chip h100 = {1980, 3352320, 232448, {0, 132, 66, 39, 30, 22, 17, 15, 15}};
  FOR_EACH (int64_t, m, 32, 8192) {
    const ffn_product product = {
        .m = m, .n = 28672, .k = 8192, .x_dtype = FFN_FLOAT16, .weight[0].format = ffn_format_of(FFN_FLOAT16)};
    const ffn_wgmma_shape shape = ffn_wgmma_choose_shape(&h100, &product, (ffn_tile_layout){0});
    ffn_wgmma_chip slower = h100;
    *(m == 32 ? &slower.memory_bytes_per_us : &slower.clock_mhz) /= 2;
    const double ratio = ffn_wgmma_microseconds(&ffn_wgmma_fitted_costs, &slower, &product, &shape) /
                         ffn_wgmma_microseconds(&ffn_wgmma_fitted_costs, &h100, &product, &shape);
    EXPECT_THAT(ratio > 1.8 && ratio <= 2, "half the limit takes %.2f times as long", ratio);
  }
}

TEST(products, tails_and_splits, ON_GPU) {
  test_budget *= 10;
  for (int i = 0; i < COUNT(sizes); i++) {
    const problem_spec gated = {.op = OP_GATED_LINEAR,
                                .dtype = i % 2 ? FFN_FLOAT16 : FFN_BFLOAT16,
                                .m = sizes[i].m,
                                .n = sizes[i].n,
                                .k = sizes[i].k,
                                .activation.function = FFN_RELU,
                                .alpha = 1,
                                .integers = true};
    test_problem(gated);
    if (test_quick || test_context.max_tier != FFN_TIER_SM90) continue;

    problem_spec spec = gated;
    spec.layout = LAYOUT_TRANSPOSED_INTERLEAVED;
    spec.addend_dtype = FFN_FLOAT32;
    test_problem(spec);

    spec = gated;
    spec.op = OP_GEMM;
    spec.n *= 2;
    spec.layout = LAYOUT_TRANSPOSED;
    spec.transpose_a = !sizes[i].tall;  // which tall tiles do not take
    test_problem(spec);
  }
}
