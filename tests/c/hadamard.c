// The Hadamard transform: its matrices, and every length.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/c/test.h"

// The odd parts of the orders up to 256 that have a matrix, each with the smallest such order.
static const int smallest_orders[] = {1,   12,  20,  28,  36,  44,  52,  60,  68,  76,  84,  200, 108, 124,
                                      132, 140, 148, 156, 164, 172, 180, 196, 204, 212, 220, 228, 252};

static int64_t smallest_order_for(int64_t length) {
  for (int i = 0; i < COUNT(smallest_orders); i++) {
    const int64_t power = length / smallest_orders[i];
    if (length % smallest_orders[i] == 0 && (power & (power - 1)) == 0) return smallest_orders[i];
  }
  return 0;
}

static problem_spec transform(ffn_dtype dtype, int64_t rows, int64_t length, int64_t order) {
  return (problem_spec){
      .op = OP_HADAMARD, .dtype = dtype, .m = rows, .n = length, .order = order, .alpha = 1, .integers = true};
}

static ffn_status transform_rows(float *rows, int64_t count, int64_t length, ffn_hadamard_args args) {
  args.size = sizeof args;
  args.scale = 1;
  args.x = args.out = ffn_dense_matrix(rows, FFN_FLOAT32, count, length);
  return ffn_hadamard(&test_context, &args);
}

// The hash covers every sign of every order of both families. tests/python/test_hadamard.py checks the published ones.
TEST(hadamard, matrices_are_orthogonal_and_never_change, ONCE) {
  static float rows[256 * 256];
  uint64_t hash = 0;
  FOR_EACH (ffn_hadamard_family, family, FFN_FAMILY_FHT, FFN_FAMILY_QUAROT)
    for (int64_t order = 1; order <= 256; order++) {
      for (int64_t i = 0; i < order * order; i++) rows[i] = i / order == i % order;
      if (transform_rows(rows, order, order, (ffn_hadamard_args){.family = family, .order = order})) continue;
      for (int64_t i = 0; i < order * order; i++) hash = (hash ^ (uint64_t)(2 + (int)rows[i])) * 0x100000001b3;
      EXPECT_OK(
          transform_rows(rows, order, order, (ffn_hadamard_args){.family = family, .order = order, .transpose = 1}));
      for (int64_t i = 0; i < order * order; i++) EXPECT(rows[i] == (float)(i / order == i % order ? order : 0));
    }
  EXPECT_THAT(hash == 0xf6e58a6513544cfe, "the hash is %#" PRIx64, hash);
}

TEST(hadamard, every_length_to_1024, ON_BOTH) {
  for (int64_t length = 1; length <= 1024; length++) {
    const int64_t order = smallest_order_for(length);
    problem_spec spec = transform((ffn_dtype)(FFN_FLOAT32 + length % 7 % 3), 3, length, order);
    if (!order) {  // refused, with a block that works
      problem p = problem_new(test_context.device, spec);
      char named[64];
      snprintf(named, sizeof named, "got %" PRId64 "; block=", length);
      const char *advice =
          problem_run(&p, &test_context) == FFN_INVALID_ARGUMENT ? strstr(ffn_last_error(), named) : NULL;
      problem_free(&p);
      if (!EXPECT(advice) || !advice || (test_quick && length % 16)) continue;
      spec.block = strtol(advice + strlen(named), NULL, 10);
      spec.order = smallest_order_for(spec.block);
    }
    test_problem(spec);
  }
}

TEST(hadamard, every_supported_length_above_1024, ON_BOTH) {
  const int64_t limit = test_quick ? 8192 : FFN_MAX_HADAMARD_LENGTH;
  int turn = 0;
  for (int i = 0; i < COUNT(smallest_orders); i++)
    for (int64_t length = smallest_orders[i]; length <= (i < 4 && test_quick ? 65536 : limit); length *= 2) {
      if (length <= 1024) continue;
      // Beyond 65536 all lengths take one path, so the slower tiers are spared the large orders.
      if (length > 65536 && i >= 4 && test_context.max_tier != FFN_TIER_AVX2 && test_context.max_tier != FFN_TIER_SM90)
        continue;
      const ffn_dtype dtype = i < 4 ? FFN_BFLOAT16 : (ffn_dtype)(FFN_FLOAT32 + turn++ % 3);
      problem_spec spec = transform(dtype, 1 + 20000 / length, length, smallest_orders[i]);
      spec.in_place = turn % 2;
      test_problem(spec);
      if (i >= 4) continue;
      spec.dtype = FFN_FLOAT32;
      spec.integers = false;
      spec.misalignment = length % 3;
      test_problem(spec);
    }
}

// A GPU takes them in slices, each of which needs all of the input.
TEST(hadamard, runs_too_long_for_shared_memory, ON_GPU) {
  int turn = 0;
  FOR_EACH (int64_t, length, 53248, 57344, 65536, 172 * 512, 131072, 12 * 32768)
    FOR_EACH_DTYPE (dtype)
      FOR_EACH (bool, in_place, false, true) {
        if (test_quick && ++turn % 5) continue;
        problem_spec spec = transform(dtype, 2, 2 * length, smallest_order_for(length));
        spec.block = length;
        spec.padding = 8;
        spec.in_place = in_place;
        test_problem(spec);
      }
}

// Rows with gaps, whose runs are no power of two in number, and a last tile that is not full.
TEST(hadamard, powers_of_two_in_blocks, ON_GPU) {
  int turn = 0;
  for (int64_t length = 16; length <= 32768; length *= 2)
    FOR_EACH (int64_t, runs, 1, 3, 37)
      FOR_EACH (int64_t, padding, 0, 8) {
        if (++turn % 5 && test_quick) continue;
        problem_spec spec = transform(turn % 4 < 2 ? FFN_BFLOAT16 : FFN_FLOAT16, 3 + 9000 / length, runs * length, 1);
        spec.block = length;
        spec.padding = padding;
        spec.in_place = turn % 3 == 0;
        spec.integers = turn % 7 < 4;
        test_problem(spec);
      }
  EXPECT(test_context.max_tier < FFN_TIER_SM80 || test_reached("sm80_hadamard_powers"));
}

TEST(hadamard, quarot_takes_its_own_orders, ON_BOTH) {
  FOR_EACH (int64_t, order, 172, 156, 140, 108, 60, 52, 36, 28, 40, 12, 44, 1) {
    problem_spec spec = transform(FFN_FLOAT16, 2, order * 16, order);
    spec.family = FFN_FAMILY_QUAROT;
    test_problem(spec);
  }
  problem_spec bare = transform(FFN_FLOAT16, 2, 20, 20);
  bare.family = FFN_FAMILY_QUAROT;
  test_problem(bare);
}

// A CPU transposes such runs, two vectors of them at a time.
TEST(hadamard, runs_as_long_as_their_matrix, ON_CPU) {
  FOR_EACH (int64_t, order, 12, 20, 28, 172)
    FOR_EACH (int64_t, rows, 32, 75) test_problem(transform(FFN_FLOAT32, rows, order, order));
}

// Enough rows for each block or thread to take several tiles, with a part of one left over.
TEST(hadamard, many_rows, ON_BOTH) {
  const int64_t elements = test_quick ? 150000 : test_context.max_tier == FFN_TIER_SCALAR ? 1000000 : 17000000;
  FOR_EACH (int64_t, length, 2, 64, 2880, 4096, 14336, 65536)
    FOR_EACH (int64_t, padding, 0, 8) {
      problem_spec spec = transform(FFN_BFLOAT16, elements / length + 1, length, smallest_order_for(length));
      spec.padding = length > 2 ? padding : padding / 8;
      spec.in_place = padding;
      test_problem(spec);
    }
}
