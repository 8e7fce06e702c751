// The ways of the wgmma kernel to divide its work that only some sizes reach, and its epilogue in every shape of tile.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/backend.h"
#include "gpu/splits/plan.h"
#include "gpu/wgmma/decoding_tiling.h"
#include "gpu/wgmma/given_shape.h"
#include "tests/c/h100.h"
#include "tests/c/quantized_specs.h"

static const struct {
  int64_t m, n, k;    // of a gated product
  bool tall, splits;  // without splits, it has a tail
  int pair;
} sizes[] = {
    {584, 4296, 520, false, false, 2}, {144, 72, 1288, false, true, 1},  {200, 200, 3144, false, true, 2},
    {312, 12680, 520, true, false, 1}, {264, 8712, 520, true, false, 2}, {288, 200, 3400, true, true, 2},
};

TEST(host, an_h100_divides_those_sizes_as_listed, ONCE) {
  for (int i = 0; i < COUNT(sizes); i++) {
    const ffn_product product = {
        .m = sizes[i].m,
        .n = sizes[i].n,
        .k = sizes[i].k,
        .x_dtype = FFN_BFLOAT16,
        .paired = true,
        .activates = true,
        .x = {NULL, sizes[i].k, 1},
        .weight[0] = {.format = ffn_format_of(FFN_BFLOAT16), .row_stride = sizes[i].k, .column_stride = 1}};
    const ffn_wgmma_shape shape = ffn_wgmma_choose_shape(&h100, &product, (ffn_tile_layout){0});
    EXPECT_THAT(shape.tall == sizes[i].tall && shape.pair == sizes[i].pair &&
                    (sizes[i].splits ? shape.splits > 1 : shape.tail_columns > 0),
                "size %d no longer reaches its kind of tile; find one that does", i);
  }
}

TEST(host, the_model_follows_the_clock_and_the_memory, ONCE) {
  FOR_EACH (int64_t, m, 32, 8192) {
    const ffn_product product = {
        .m = m, .n = 28672, .k = 8192, .x_dtype = FFN_FLOAT16, .weight[0].format = ffn_format_of(FFN_FLOAT16)};
    const ffn_wgmma_shape shape = ffn_wgmma_choose_shape(&h100, &product, (ffn_tile_layout){0});
    ffn_wgmma_chip slower = h100;
    *(m == 32 ? &slower.memory_bytes_per_us : &slower.clock_mhz) /= 2;
    const double ratio = ffn_wgmma_microseconds(ffn_wgmma_costs_for(&product), &slower, &product, &shape) /
                         ffn_wgmma_microseconds(ffn_wgmma_costs_for(&product), &h100, &product, &shape);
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
    test_problem(gated);  // every second case has constant weights, and so other tiles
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

// Tokens, weight rows and inputs: with whole waves before the shared ones or none, with a k that ends within a segment,
// and with tiles that three blocks share.
static const int64_t shared_sizes[][3] = {{256, 9200, 8256}, {768, 6144, 2048}, {600, 11900, 4096}};

TEST(host, an_h100_shares_the_tiles_of_those_sizes, ONCE) {
  for (int i = 0; i < COUNT(shared_sizes); i++) {
    const int64_t *size = shared_sizes[i];
    const ffn_product product = {
        .m = size[0], .n = size[1], .k = size[2], .x_dtype = FFN_BFLOAT16, .weight[0].format = ffn_format_of(FFN_INT4)};
    EXPECT_THAT(ffn_choose_decoding_tiling(&h100, &product).shared_units > 0,
                "size %d is no longer shared; find one that is", i);
  }
}

TEST(formats, decoded_tiles_that_blocks_share, ON_HOPPER) {
  test_budget = 5e6;
  for (int i = 0; i < (test_quick ? 1 : 4) * COUNT(shared_sizes); i++) {
    const int64_t *size = shared_sizes[i % COUNT(shared_sizes)];
    const bool gated = i % 4 == 1 || i % 4 == 2, in_bytes = i == 4 || i == 8;
    problem_spec spec = quantized_spec(gated ? OP_GATED_LINEAR : OP_LINEAR, in_bytes ? FFN_Q8_0 : FFN_INT4, size[0],
                                       size[1] / (gated ? 2 : 1), size[2]);
    if (!in_bytes)
      spec.quantized[0] = spec.quantized[1] = (weight_spec){.format = FFN_INT4, .block_rows = 1, .block_columns = 64};
    spec.dtype = i % 5 < 3 ? FFN_BFLOAT16 : FFN_FLOAT16;
    spec.activation.function = FFN_RELU;
    spec.integers = true;
    spec.has_residual = i >= COUNT(shared_sizes);
    spec.out_dtype = gated || spec.has_residual ? 0 : FFN_FLOAT32;
    test_problem(spec);
  }
  EXPECT(test_avoided("sm90_packed") && test_avoided("portable_tile"));
}

typedef struct {
  ffn_context context;
  ffn_wgmma_chip chip;
  ffn_product product;
  buffer out, workspace;
  char *expected;
  int shapes[2];  // of either kind that have been compared
} comparison;

// `offset` is in bytes. In tall tiles, an output that is not aligned takes the slow epilogue, which other tests compare
// with float64.
static const char *run_in_shape(comparison *c, ffn_wgmma_shape shape, int offset) {
  memset(c->out.host, POISON, c->out.bytes);
  buffer_upload(&c->out);
  c->product.out = c->out.data + offset;
  EXPECT_OK(ffn_launch_wgmma(&c->context, "sm90_wgmma", &c->product, &c->chip, shape, c->workspace.data));
  buffer_download(&c->out);
  return c->out.host + offset;
}

static void find_the_slow_bits(void *user_data, const ffn_wgmma_shape *shape) {
  comparison *c = user_data;
  if (c->expected || !shape->tall || shape->splits > 1) return;
  const size_t bytes = c->out.bytes - FFN_OPERAND_BYTES;
  c->expected = memcpy(allocate_or_die(bytes), run_in_shape(c, *shape, FFN_OPERAND_BYTES), bytes);
}

// The kinds are wide and tall tiles.
static void compare_in_shape(void *user_data, const ffn_wgmma_shape *shape) {
  comparison *c = user_data;
  if (shape->splits > 1 || !c->expected) return;
  for (int offset = 0; offset <= (shape->tall ? 0 : FFN_OPERAND_BYTES); offset += FFN_OPERAND_BYTES)
    EXPECT_THAT(memcmp(run_in_shape(c, *shape, offset), c->expected, c->out.bytes - FFN_OPERAND_BYTES) == 0,
                "other bits in %s tiles of %d by %d, at offset %d", shape->tall ? "tall" : "wide", shape->tokens,
                shape->width, offset);
  c->shapes[shape->tall]++;
}

// The kinds are splits that meet in a cluster, and stored ones. Only exact sums have the same bits in any order.
static void compare_in_splits(void *user_data, const ffn_wgmma_shape *shape) {
  comparison *c = user_data;
  if (shape->splits == 1 || !c->expected) return;
  memset(c->workspace.host, POISON, c->workspace.bytes);
  buffer_upload(&c->workspace);
  EXPECT_THAT(memcmp(run_in_shape(c, *shape, 0), c->expected, c->out.bytes - FFN_OPERAND_BYTES) == 0,
              "other bits in %d splits of tiles of %d by %d", shape->splits, shape->tokens, shape->width);
  c->shapes[shape->stores_splits]++;
}

static void expect_the_slow_bits(const ffn_product *product, ffn_shape_visitor *compare) {
  comparison c = {.context = test_context, .product = *product};
  void *previous = NULL;
  if (!EXPECT_OK(ffn_gpu_backend.resolve(&c.context)) || !EXPECT_OK(ffn_gpu_backend.enter(&c.context, &previous)))
    return;
  c.chip = ffn_wgmma_chip_of(&c.context);
  c.out = buffer_new(FFN_DEVICE_GPU, (size_t)(product->m * product->n + 1) * FFN_OPERAND_BYTES);
  c.workspace = buffer_new(FFN_DEVICE_GPU, (size_t)ffn_split_workspace_bytes(product));
  ffn_wgmma_each_shape(&c.chip, product, ffn_tile_layout_of(product), find_the_slow_bits, &c);
  ffn_wgmma_each_shape(&c.chip, product, ffn_tile_layout_of(product), compare, &c);
  ffn_gpu_backend.leave(previous);
  buffer_download(&c.workspace);
  EXPECT(c.shapes[0] > 0 && c.shapes[1] > 0 && buffer_guards_intact(&c.out) && buffer_guards_intact(&c.workspace));
  buffer_free(&c.out);
  buffer_free(&c.workspace);
  free(c.expected);
}

static const void *data_of(const problem *p, role which) {
  const tensor *t = &p->tensors[which];
  return p->buffers[t->home].data + t->offset * element_bytes(t->dtype);
}

static ffn_weight_view weight_of(const problem *p, role which) {
  return (ffn_weight_view){
      .format = ffn_format_of(p->spec.dtype), .data = data_of(p, which), .row_stride = p->spec.k, .column_stride = 1};
}

enum { ALPHA = 1, GATE_BIAS = 2, UP_BIAS = 4, ADDEND = 8, STEPWISE = 16, LIMITS = 32, OFFSET = 64, SLOPE = 128 };

static ffn_gate gate_with(int options, ffn_function function, ffn_dtype dtype) {
  return (ffn_gate){.function = options & SLOPE ? FFN_FUNCTION_SILU : function,
                    .step_dtype = options & STEPWISE ? dtype : FFN_FLOAT32,
                    .plain = options < STEPWISE,
                    .alpha = options & SLOPE ? 1.702F : 1,
                    .gate_limit = options & LIMITS ? 0.7F : INFINITY,
                    .activated_limit = options & LIMITS ? 0.3F : INFINITY,
                    .up_limit = options & LIMITS ? 0.6F : INFINITY,
                    .up_offset = options & OFFSET ? 0.9F : 0};
}

// x is at least as wide as the output, so it does for the residual.
static ffn_product product_with(int options, const problem *p) {
  const problem_spec *s = &p->spec;
  const ffn_addend absent = {0}, residual = {data_of(p, X), s->k, 1, s->dtype};
  const ffn_addend gate_bias = {data_of(p, GATE_ADDEND), 0, 1, s->addend_dtype};
  const ffn_addend up_bias = {data_of(p, UP_ADDEND), 0, 1, s->addend_dtype};
  return (ffn_product){.m = s->m,
                       .n = s->n,
                       .k = s->k,
                       .x_dtype = s->dtype,
                       .x = {data_of(p, X), s->k, 1},
                       .weight = {weight_of(p, GATE), weight_of(p, UP)},
                       .groups.rows_per_x = 1,
                       .alpha = options & ALPHA ? 0.3F : 1,
                       .beta = -1.7F,
                       .bias = {options & GATE_BIAS ? gate_bias : absent, options & UP_BIAS ? up_bias : absent},
                       .residual = options & ADDEND ? residual : absent,
                       .out_dtype = s->dtype,
                       .out_stride = s->n};
}

// batch_invariant relies on this.
TEST(products, the_fast_epilogue_gives_the_bits_of_the_slow_one, ON_HOPPER) {
  int turn = 0;
  FOR_EACH (int, options, 0, ALPHA | GATE_BIAS, UP_BIAS | LIMITS, ADDEND | OFFSET, STEPWISE, GATE_BIAS | UP_BIAS, SLOPE,
            2 * SLOPE - 1)
    FOR_EACH (int, factors, 0, 1, 2) {  // of the gate: none, an activation, or up too
      if ((++turn % 4 != 1 && test_quick) || !test_next_case()) continue;
      problem_spec spec = test_spec(OP_GATED_LINEAR, 380, 328, 328);
      spec.dtype = turn % 2 ? FFN_FLOAT16 : FFN_BFLOAT16;
      spec.addend_dtype = turn % 4 < 2 ? FFN_FLOAT32 : spec.dtype;
      problem p = problem_new(FFN_DEVICE_GPU, spec);
      ffn_product product = product_with(options, &p);
      product.activates = factors > 0;
      product.paired = factors > 1;
      product.gate = gate_with(options, (ffn_function)((turn + 2) % FFN_FUNCTION_COUNT), spec.dtype);
      expect_the_slow_bits(&product, compare_in_shape);
      problem_free(&p);
    }
}

TEST(products, every_way_to_split_k_gives_the_exact_sums, ON_HOPPER) {
  FOR_EACH (bool, paired, false, true) {
    if (test_quick && !paired) continue;
    problem_spec spec = test_spec(OP_GATED_LINEAR, 203, 136, 8392);
    spec.dtype = spec.addend_dtype = paired ? FFN_BFLOAT16 : FFN_FLOAT16;
    spec.integers = true;
    problem p = problem_new(FFN_DEVICE_GPU, spec);
    ffn_product product = product_with(GATE_BIAS | ADDEND, &p);
    product.activates = product.paired = paired;
    product.gate = gate_with(0, FFN_FUNCTION_RELU, spec.dtype);
    expect_the_slow_bits(&product, compare_in_splits);
    problem_free(&p);
  }
}

// Groups of several pieces of tokens, each with its own biases.
TEST(experts, biases_and_clamped_gates_in_tall_tiles, ON_GPU) {
  FOR_EACH (ffn_rounding, rounding, FFN_ROUND_ONCE, FFN_ROUND_STEPWISE)
    FOR_EACH (ffn_dtype, addend, FFN_BFLOAT16, FFN_FLOAT32)
      FOR_EACH (int64_t, m, 90, 450) {
        problem_spec spec = test_spec(OP_MOE, m, 328, 264);
        spec.activation.function = FFN_SWIGLU_OAI;
        spec.rounding = rounding;
        spec.addend_dtype = addend;
        test_problem(spec);
      }
}
