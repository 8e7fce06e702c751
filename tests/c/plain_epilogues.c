// The short cuts that a GPU's kernels take at the end of a plain product: one with no more than SwiGLU or a residual.
#include "gpu/wgmma/decoding_tiling.h"
#include "tests/c/h100.h"
#include "tests/c/quantized_specs.h"

// The last two are not plain, so they must not take a short cut that would leave something out.
enum { BARE, RESIDUAL_APART, RESIDUAL_IN_PLACE, SWIGLU, WITH_A_BIAS, GEGLU, WAYS };

// `rows` are those of all its weights.
static problem_spec plain_spec(int way, ffn_dtype format, int64_t m, int64_t rows, int64_t k) {
  const bool gated = way == SWIGLU || way == GEGLU;
  const operation op = gated ? OP_GATED_LINEAR : OP_LINEAR;
  const int64_t n = gated ? rows / 2 : rows;
  problem_spec spec = format ? quantized_spec(op, format, m, n, k) : test_spec(op, m, n, k);
  spec.dtype = (way + m) % 2 ? FFN_FLOAT16 : FFN_BFLOAT16;
  spec.out_dtype = 0;
  spec.addend_dtype = way == WITH_A_BIAS ? spec.dtype : 0;
  spec.activation.function = way == GEGLU ? FFN_GELU : FFN_SILU;
  spec.has_residual = way == RESIDUAL_APART || way == RESIDUAL_IN_PLACE;
  spec.in_place = way == RESIDUAL_IN_PLACE;
  return spec;
}

// A thread has from less than one output to more than it takes singly.
TEST(blocks, plain_epilogues_of_few_tokens, ON_GPU | NATIVE) {
  const int64_t shapes[][2] = {{1002, 2048}, {6140, 2048}, {16000, 512}, {33000, 256}};
  int turn = 0;
  test_budget = 5e5;
  FOR_EACH (ffn_dtype, format, 0, FFN_INT4, FFN_FP8)
    FOR_EACH (int64_t, m, 1, 5, 8, 11, 16)
      for (int i = 0; i < WAYS * COUNT(shapes); i++) {
        if (++turn % (test_quick ? 13 : 5)) continue;
        problem_spec spec = plain_spec(i % WAYS, format, m, shapes[i / WAYS][0], shapes[i / WAYS][1]);
        if (turn % 7 < 3) spec.norm = NORM_RMS;
        test_problem(spec);
      }
}

// Every way for a block's only tile of decoded weights to add up its sums. The last tiles lack tokens and rows.
static const struct {
  int64_t m, rows, k;
  bool is_long, has_phases;
  int splits;
} sizes[] = {
    {100, 28016, 256, false, false, 1}, {37, 12016, 512, false, true, 1},  {250, 4016, 1280, false, true, 1},
    {61, 4016, 4352, false, true, 2},   {60, 9904, 8448, false, false, 3}, {250, 8016, 4352, true, false, 2},
    {200, 4912, 8448, true, false, 3},  {300, 4016, 8448, true, false, 2},
};

TEST(host, an_h100_gives_each_block_one_tile_of_those_sizes, ONCE) {
  for (int i = 0; i < COUNT(sizes); i++) {
    const ffn_product product = {.m = sizes[i].m,
                                 .n = sizes[i].rows,
                                 .k = sizes[i].k,
                                 .x_dtype = FFN_BFLOAT16,
                                 .weight[0].format = ffn_format_of(FFN_INT4)};
    const ffn_decoding_tiling t = ffn_choose_decoding_tiling(&h100, &product);
    EXPECT_THAT(ffn_has_one_tile(&product, &t) && ffn_is_long_tile(&t.shape) == sizes[i].is_long &&
                    (t.phases > 1) == sizes[i].has_phases && t.shape.splits == sizes[i].splits,
                "size %d now has %d splits of tiles of %d by %d; find another", i, t.shape.splits, t.shape.tokens,
                t.shape.width);
  }
}

TEST(blocks, plain_epilogues_of_a_decoded_tile, ON_HOPPER) {
  test_budget = 2e6;
  for (int i = 0; i < COUNT(sizes); i++)
    for (int way = 0; way < WAYS; way++)
      if (!test_quick || way == i % WAYS)
        test_problem(plain_spec(way, FFN_INT4, sizes[i].m, sizes[i].rows, sizes[i].k));
  EXPECT(test_avoided("sm90_packed") && test_avoided("portable_tile"));
}
