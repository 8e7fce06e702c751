// Products whose x a GPU prepares first: gathered for a permutation, or rounded to E4M3 for the FP8 tensor cores.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "harness/check.h"
#include "harness/routing.h"
#include "tests/c/quantized_specs.h"
#if HAS_GPU
#include "tests/c/late_writer.h"
#endif

static bool on_hopper(void) { return test_context.max_tier == FFN_TIER_SM90; }

// Few rows and many, sorted slots and unsorted, and rows too long for shared memory.
TEST(formats, a_shared_permutation_is_gathered, ON_GPU) {
  test_budget = test_quick ? 5e4 : 1e6;
  int turn = 0;
  FOR_EACH (operation, op, OP_LINEAR, OP_MLP, OP_GROUPED_LINEAR, OP_MOE)
    FOR_EACH (int64_t, m, 3, 70)
      FOR_EACH (int64_t, k, 77, 2304, 31000) {
        if (k > 1000 && op != OP_LINEAR && (test_quick || k > 10000)) continue;
        problem_spec spec = quantized_spec(op, FFN_INT4, m, 72, k);
        spec.dtype = FFN_BFLOAT16;
        spec.quantized[0].permutation = spec.quantized[2].permutation = PERMUTED;
        spec.quantized[1].permutation = PERMUTED_BY_GATES_ARRAY;
        spec.routing = ++turn % 3 ? ROUTING_WILD : ROUTING_EVEN;
        spec.integers = !problem_has_down(&spec);
        test_problem(spec);
      }
  EXPECT(test_context.max_tier < FFN_TIER_SM80 || test_reached("sm80_tidy"));
}

// On Hopper its bounds hold only if x is rounded. For that k, and the n of a layer, must be multiples of 16.
static problem_spec fp8_spec(operation op, int64_t m, int64_t n, int64_t k) {
  problem_spec spec = quantized_spec(op, FFN_FP8, m, n, k);
  spec.dtype = FFN_BFLOAT16;
  spec.out_dtype = op == OP_LINEAR ? FFN_FLOAT32 : 0;
  spec.x_rounding = on_hopper() ? X_IS_E4M3 : x_rounding_on(test_context.max_tier);
  return spec;
}

// Other tiers have only one way to go, so they take a few of the cases.
static bool is_wanted(int turn) { return turn % (!on_hopper() ? 16 : test_quick ? 5 : 1) == 0; }

static void vary_scales(uint64_t *state, problem_spec *spec) {
  static const int64_t blocks[][2] = {{128, 128}, {128, 128}, {1, WHOLE}, {WHOLE, WHOLE}, {256, 384}};
  for (int i = 0; i < 3; i++) {
    const int64_t *block = blocks[random_between(state, 0, COUNT(blocks) - 1)];
    spec->quantized[i].block_rows = block[0];
    spec->quantized[i].block_columns = block[1];
    spec->quantized[i].scale_dtype = (ffn_dtype)PICK(state, FFN_FLOAT32, FFN_FLOAT16, FFN_BFLOAT16, FFN_E8M0);
    spec->quantized[i].first_row = PICK(state, 0, 0, 64, 192);
  }
}

// Both sides of a warpgroup, a tile and a pair, with k in one piece and split.
TEST(formats, fp8_tensor_cores_are_exact_on_whole_numbers, ON_GPU) {
  test_budget = test_quick ? 3e5 : 6e6;
  uint64_t state = 1;
  int turn = 0;
  FOR_EACH (operation, op, OP_LINEAR, OP_GATED_LINEAR, OP_GROUPED_LINEAR)
    FOR_EACH (int64_t, m, 33, 64, 65, 128, 129, 256, 300, 1100)
      FOR_EACH (int64_t, k, 16, 400, 1152, 4224) {
        const int64_t n = PICK(&state, 1, 24, 128, 131, 256, 520);
        problem_spec spec = fp8_spec(op, op == OP_GROUPED_LINEAR ? 2 * m : m, n, k);
        vary_scales(&state, &spec);
        spec.integers = true;
        spec.activation.function = FFN_RELU;
        spec.addend_dtype = (ffn_dtype)PICK(&state, 0, FFN_BFLOAT16, FFN_FLOAT32);
        spec.routing = (routing_pattern)random_between(&state, 0, ROUTING_COUNT - 1);
        if (op == OP_LINEAR) spec.out_dtype = (ffn_dtype)PICK(&state, FFN_FLOAT32, FFN_FLOAT32, FFN_BFLOAT16);
        if (is_wanted(turn++)) test_problem(spec);
      }
  EXPECT(!on_hopper() || test_reached("sm90_fp8"));
}

// Every block has several tiles, and groups are large enough for pairs.
TEST(formats, fp8_tensor_cores_over_many_tiles, ON_GPU | NATIVE) {
  test_budget = 2e7;
  FOR_EACH (operation, op, OP_LINEAR, OP_GROUPED_LINEAR)
    FOR_EACH (int64_t, m, 600, 2400)
      FOR_EACH (int64_t, k, 128, 720) {
        problem_spec spec = fp8_spec(op, m, on_hopper() ? 8200 : 300, k);
        if (k == 128) spec.quantized[0].block_rows = 1;
        spec.out_dtype = 0;
        spec.integers = true;
        test_problem(spec);
      }
}

TEST(formats, fp8_tensor_cores_in_every_layout_and_gate, ON_GPU) {
  test_budget = test_quick ? 3e5 : 1e7;
  uint64_t state = 2;
  int turn = 0;
  for (int32_t function = 0; ffn_activation_name(function, NULL); function++)
    FOR_EACH (operation, op, OP_GATED_LINEAR, OP_MLP, OP_MOE)
      FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_STACKED, LAYOUT_INTERLEAVED) {
        const int64_t m = PICK(&state, 50, 150);
        problem_spec spec = fp8_spec(op, m, layout == LAYOUT_STACKED ? 192 : 144, PICK(&state, 208, 1040));
        if (layout == LAYOUT_SEPARATE) vary_scales(&state, &spec);
        if (layout == LAYOUT_INTERLEAVED && turn % 2)
          spec.quantized[0].block_rows = 1, spec.quantized[0].block_columns = WHOLE;
        spec.layout = layout;
        spec.dtype = (ffn_dtype)PICK(&state, FFN_BFLOAT16, FFN_FLOAT16);
        spec.addend_dtype = (ffn_dtype)PICK(&state, 0, spec.dtype);
        spec.activation.function = function;
        spec.rounding = (ffn_rounding)PICK(&state, FFN_ROUND_ONCE, FFN_ROUND_STEPWISE);
        spec.padding = PICK(&state, 0, 16);
        spec.routing = (routing_pattern)PICK(&state, ROUTING_EVEN, ROUTING_WILD);
        if (is_wanted(turn++)) test_problem(spec);
      }
}

TEST(formats, fp8_tensor_cores_with_a_scale_a_residual_or_no_gate, ON_GPU) {
  test_budget = test_quick ? 3e5 : 1e7;
  uint64_t state = 3;
  int turn = 0;
  FOR_EACH (operation, op, OP_LINEAR, OP_GATED_LINEAR, OP_MLP, OP_MOE)
    FOR_EACH (int64_t, m, 150, 300)
      FOR_EACH (int64_t, n, 48, 144, 272)
        FOR_EACH (int64_t, k, 208, 2064) {
          problem_spec spec = fp8_spec(op, m, n, k);
          vary_scales(&state, &spec);
          spec.ungated = op != OP_GATED_LINEAR && PICK(&state, false, true, true);
          spec.activation.function = FFN_GELU;
          spec.has_residual = PICK(&state, false, true, true);
          spec.in_place = spec.has_residual && PICK(&state, false, true);
          spec.alpha = op == OP_MLP ? 0.375F : 1;
          spec.out_dtype = 0;
          if (is_wanted(turn++)) test_problem(spec);
        }
  EXPECT(!on_hopper() || (test_avoided("sm90_decoding") && test_avoided("sm90_packed")));
}

TEST(formats, a_norm_and_e4m3_take_one_launch, ON_GPU) {
  test_budget = 3e5;
  FOR_EACH (operation, op, OP_LINEAR, OP_MLP)
    FOR_EACH (norm_form, norm, NORM_RMS, NORM_LAYER)
      FOR_EACH (int64_t, k, 16, 1040, 4240) {
        problem_spec spec = fp8_spec(op, 37, 48, k);
        spec.x_rounding = x_rounding_on(test_context.max_tier);
        spec.norm = norm;
        problem p = problem_new(FFN_DEVICE_GPU, spec);
        if (test_next_case() && EXPECT_OK(problem_run(&p, &test_context))) expect_right(&p);
        problem_free(&p);
      }
  EXPECT(!on_hopper() || (test_reached("sm90_fp8") && test_avoided("portable_normalize")));
}

static char *result_of(const problem *p, uint32_t flags) {
  ffn_context context = test_context;
  context.flags = flags;
  buffer_upload(&p->buffers[X]);
  problem_reset_output(p);
  EXPECT_OK(problem_run(p, &context));
  buffer_download(&p->buffers[OUT]);
  return memcpy(allocate_or_die(p->buffers[OUT].bytes), p->buffers[OUT].host, p->buffers[OUT].bytes);
}

static bool same_token(const problem *p, const char *earlier, int64_t token) {
  const char *row = problem_element(p, OUT, token, 0);
  const size_t bytes = (size_t)(p->tensors[OUT].columns * element_bytes(p->spec.out_dtype));
  return memcmp(row, earlier + (row - p->buffers[OUT].host), bytes) == 0;
}

static void run_as_two_products(const problem *p, uint32_t flags) {
  const problem_spec *s = &p->spec;
  ffn_context context = test_context;
  context.flags = flags;
  // Rows that are not aligned, to take the other way into E4M3.
  buffer hidden = buffer_new(FFN_DEVICE_GPU, (size_t)(s->m * (s->n + 1) * element_bytes(s->dtype)));
  problem_arguments a;
  problem_fill_arguments(p, &a);
  a.linear.x = a.gated_linear.out = (ffn_matrix){hidden.data, s->dtype, 0, s->m, s->n, s->n + 1};
  a.linear.weight = a.mlp.down;
  a.linear.bias = a.mlp.down_bias;
  problem_reset_output(p);
  FOR_EACH (operation, op, OP_GATED_LINEAR, OP_LINEAR) {
    a.op = op;
    EXPECT_OK(problem_invoke(&a, &context, NULL));
  }
  buffer_download(&p->buffers[OUT]);
  buffer_free(&hidden);
}

// A layer's bounds are wide, and those of its products narrow. So this is what checks the epilogue that rounds.
TEST(formats, the_hidden_layer_is_rounded_as_x_is, ON_GPU) {
  int turn = 0;
  FOR_EACH (ffn_dtype, dtype, FFN_BFLOAT16, FFN_FLOAT16)
    FOR_EACH (int64_t, m, 40, 250)
      FOR_EACH (int64_t, n, 48, 400)
        FOR_EACH (int64_t, k, 128, 2048) {
          if (!is_wanted(turn++) || !test_next_case()) continue;
          problem_spec spec = fp8_spec(OP_MLP, m, n, k);
          spec.dtype = spec.addend_dtype = dtype;
          problem p = problem_new(FFN_DEVICE_GPU, spec);
          char *as_one = result_of(&p, FFN_CONSTANT_WEIGHTS);
          run_as_two_products(&p, 0);
          EXPECT(memcmp(as_one, p.buffers[OUT].host, p.buffers[OUT].bytes) == 0);
          free(as_one);
          problem_free(&p);
        }
}

// Likewise for experts: with one choice of weight 1, a token's result is that of its expert's MLP.
TEST(formats, an_fp8_expert_is_an_mlp_bit_for_bit, ON_GPU) {
  problem_spec spec = fp8_spec(OP_MOE, 333, 272, 384);
  spec.top_k = 1;
  problem p = problem_new(FFN_DEVICE_GPU, spec);
  for (int64_t token = 0; token < spec.m; token++) *(float *)problem_element(&p, WEIGHTS, token, 0) = 1;
  buffer_upload(&p.buffers[WEIGHTS]);
  char *of_experts = result_of(&p, FFN_BATCH_INVARIANT);
  problem first_expert = p;
  first_expert.spec.op = OP_MLP;
  for (role weight = GATE; weight <= DOWN; weight++) first_expert.tensors[weight].experts = 1;
  free(result_of(&first_expert, FFN_BATCH_INVARIANT));
  for (int64_t token = 0; token < spec.m; token++)
    EXPECT(same_token(&p, of_experts, token) == (routing_expert(&p, token, 0) == 0));
  free(of_experts);
  problem_free(&p);
}

TEST(formats, e4m3_does_not_depend_on_the_batch_if_asked, ON_GPU) {
  FOR_EACH (operation, op, OP_LINEAR, OP_MLP, OP_MOE) {
    problem p = problem_new(FFN_DEVICE_GPU, fp8_spec(op, 300, 1040, 1152));
    char *of_all = result_of(&p, FFN_BATCH_INVARIANT);
    FOR_EACH (int64_t, count, 1, 9, 64, 130) {
      const problem part = problem_window(p, count, count);
      free(result_of(&part, FFN_BATCH_INVARIANT));
      for (int64_t token = count; token < 2 * count; token++) EXPECT(same_token(&p, of_all, token));
    }
    free(of_all);
    problem_free(&p);
  }
}

static void scale_x(const problem *p, int64_t token, int64_t first, int64_t count, double factor) {
  for (int64_t i = first; i < first + count; i++)
    write_element(p->spec.dtype, problem_element(p, X, token, i), 0, factor * value_at(p, X, token, i));
}

TEST(formats, outliers_zeros_and_extremes_survive_e4m3, ON_GPU) {
  enum { M = 70, K = 512 };
  test_budget = 2e7;
  problem p = problem_new(FFN_DEVICE_GPU, fp8_spec(OP_LINEAR, M, 40, K));
  for (int64_t token = 0; token < M; token++) switch (token % 6) {
      case 0: scale_x(&p, token, 0, K, 0); break;
      case 1: scale_x(&p, token, 7 * token, 1, 3000); break;
      case 2: scale_x(&p, token, E4M3_RUN, 2 * E4M3_RUN, 0); break;
      case 3: scale_x(&p, token, E4M3_RUN, E4M3_RUN, 0x1p-128); break;
      default: scale_x(&p, token, 0, K, token % 2 ? 0x1p100 : 0x1p-100);
    }
  free(result_of(&p, 0));
  expect_right(&p);
  problem_free(&p);
}

TEST(formats, nan_infinity_and_zeros_keep_to_their_own_tokens_in_e4m3, ON_GPU) {
  enum { WITH_NAN = 0, WITH_INFINITY = 9, OF_ZEROS = 69 };
  FOR_EACH (operation, op, OP_LINEAR, OP_MLP, OP_MOE)
    FOR_EACH (int64_t, k, 144, 1040) {
      problem p = problem_new(FFN_DEVICE_GPU, fp8_spec(op, 70, 144, k));
      char *before = result_of(&p, 0);
      scale_x(&p, WITH_NAN, 45, 1, NAN);
      scale_x(&p, WITH_INFINITY, k - 1, 1, INFINITY);
      scale_x(&p, OF_ZEROS, 0, k, 0);
      free(result_of(&p, 0));
      for (int64_t token = 0; token < OF_ZEROS; token++)
        EXPECT(token == WITH_NAN || token == WITH_INFINITY || same_token(&p, before, token));
      for (int64_t i = 0; i < p.tensors[OUT].columns; i++)
        EXPECT(isnan(value_at(&p, OUT, WITH_NAN, i)) && !isfinite(value_at(&p, OUT, WITH_INFINITY, i)) &&
               value_at(&p, OUT, OF_ZEROS, i) == 0);
      free(before);
      problem_free(&p);
    }
}

TEST(formats, a_nan_in_an_fp8_weight_keeps_to_its_own_outputs, ON_GPU) {
  enum { M = 40, N = 200, BY_CODE = 9, BY_SCALE = 128 };
  problem p = problem_new(FFN_DEVICE_GPU, fp8_spec(OP_LINEAR, M, N, 384));
  *quantized_element(&p, GATE, DATA, 0, BY_CODE, 300) = 0xff;
  quantized_set_scale(&p, GATE, BY_SCALE, 0, NAN);
  quantized_upload(&p, GATE);
  free(result_of(&p, 0));
  for (int64_t i = 0; i < M * N; i++)
    EXPECT(!isnan(value_at(&p, OUT, i / N, i % N)) == (i % N != BY_CODE && i % N < BY_SCALE));
  problem_free(&p);
}

#if HAS_GPU
// The preparing kernels start early, and so do the products after them. In a graph, too.
static void expect_right_after_a_late_write(const problem *p, const buffer *late, uint32_t flags) {
  ffn_context context = test_context;
  context.flags = flags;
  cuda_or_die(cudaStreamCreateWithFlags((cudaStream_t *)&context.stream, cudaStreamNonBlocking));
  buffer workspace = buffer_new(FFN_DEVICE_GPU, problem_workspace(p, &context)), values = buffer_clone(late);
  context.workspace = workspace.data;
  context.workspace_bytes = workspace.bytes;
  EXPECT_OK(problem_run(p, &context));  // loads the kernels, which would otherwise wait for the writer
  cuda_or_die(cudaStreamSynchronize(context.stream));
  problem_reset_output(p);
  buffer_upload(&workspace);  // poison

  cudaGraph_t graph = NULL;
  cudaGraphExec_t replay = NULL;
  cuda_or_die(cudaStreamBeginCapture(context.stream, cudaStreamCaptureModeGlobal));
  cuda_or_die(cudaMemsetAsync(late->data, POISON, late->bytes, context.stream));
  queue_late_copy(context.stream, late->data, values.data, late->bytes);
  EXPECT_OK(problem_run(p, &context));
  cuda_or_die(cudaStreamEndCapture(context.stream, &graph));
  cuda_or_die(cudaGraphInstantiate(&replay, graph, 0));
  cuda_or_die(cudaGraphLaunch(replay, context.stream));
  expect_right(p);
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(context.stream);
  buffer_free(&values);
  buffer_free(&workspace);
}

TEST(streams, x_is_prepared_after_late_writes, ON_GPU) {
  test_budget = 1e6;
  FOR_EACH (bool, permuted, false, true)
    FOR_EACH (operation, op, OP_LINEAR, OP_MLP, OP_GROUPED_LINEAR, OP_MOE) {
      problem_spec spec = fp8_spec(op, 100, 128, 256);
      if (permuted) spec.x_rounding = X_KEPT, spec.quantized[1].permutation = PERMUTED_BY_GATES_ARRAY;
      if (permuted) spec.quantized[0].permutation = spec.quantized[2].permutation = PERMUTED;
      problem p = problem_new(FFN_DEVICE_GPU, spec);
      FOR_EACH (role, late, X, IDS)
        if (p.buffers[late].bytes) expect_right_after_a_late_write(&p, &p.buffers[late], FFN_CONSTANT_WEIGHTS);
      FOR_EACH (weight_part, part, DATA, permuted ? PERMUTATION : SCALES)
        expect_right_after_a_late_write(&p, &p.quantized[problem_has_down(&spec) ? DOWN : GATE].buffers[part], 0);
      problem_free(&p);
    }
}

// The last rows of x, of the weight or its experts, and of out all lie 5 GiB from the first.
TEST(large, fp8_offsets_beyond_32_bits, ON_GPU) {
  enum { N = 129, K = 256, EXPERTS = 3, OF_WEIGHT = 1 << 10, ROOM = 1 << 20 };
  const int64_t span = INT64_C(5) << 30;
  char *far = NULL, *far_out = NULL;
  cuda_or_die(cudaMalloc((void **)&far, (size_t)span + ROOM));
  cuda_or_die(cudaMalloc((void **)&far_out, (size_t)span + ROOM));
  FOR_EACH (operation, op, OP_LINEAR, OP_GROUPED_LINEAR)
    FOR_EACH (int64_t, m, 9, 65, 129) {
      const int64_t pitch = span / (m - 1);
      problem_spec spec = fp8_spec(op, m, N, K);
      if (m < 129) spec.x_rounding = X_KEPT;  // for the kernels that decode the weights
      problem p = problem_new(FFN_DEVICE_GPU, spec);
      problem_arguments a;
      problem_fill_arguments(&p, &a);
      ffn_weight *w = &a.weights[GATE];
      const bool grouped = op == OP_GROUPED_LINEAR;
      const int64_t parts = grouped ? EXPERTS : N, part_bytes = grouped ? N * K : K, part_pitch = span / (parts - 1);
      for (int64_t i = 0; i < parts; i++)
        cuda_or_die(cudaMemcpy(far + OF_WEIGHT + i * part_pitch, (const char *)w->data + i * part_bytes,
                               (size_t)part_bytes, cudaMemcpyDefault));
      w->data = far + OF_WEIGHT;
      w->expert_stride = grouped ? part_pitch : 0;
      w->row_stride = grouped ? K : part_pitch;
      w->column_stride = 1;
      cuda_or_die(cudaMemcpy2D(far, (size_t)pitch, p.buffers[X].data, 2 * K, 2 * K, m, cudaMemcpyDefault));
      const ffn_dtype type = p.spec.out_dtype;
      a.linear.x = a.grouped_linear.x = (ffn_matrix){far, FFN_BFLOAT16, 0, m, K, pitch / 2};
      a.linear.out = a.grouped_linear.out = (ffn_matrix){far_out, type, 0, m, N, pitch / element_bytes(type)};
      EXPECT_OK(problem_invoke(&a, &test_context, NULL));
      const size_t row_bytes = (size_t)(N * element_bytes(type));
      cuda_or_die(
          cudaMemcpy2D(p.buffers[OUT].data, row_bytes, far_out, (size_t)pitch, row_bytes, m, cudaMemcpyDefault));
      expect_right(&p);
      problem_free(&p);
    }
  cuda_or_die(cudaFree(far));
  cuda_or_die(cudaFree(far_out));
}
#endif

// A CPU keeps the x of an FP8 weight. That is within the liberty, but not within the bounds of E4M3 alone; and the
// liberty does not stretch to one wrong code.
TEST(formats, the_bounds_of_e4m3_can_fail, ONCE) {
  problem_spec spec = quantized_spec(OP_LINEAR, FFN_FP8, 8, 8, 256);
  spec.dtype = FFN_BFLOAT16;
  spec.x_rounding = X_MAY_BE_E4M3;
  problem p = problem_new(FFN_DEVICE_CPU, spec);
  free(result_of(&p, 0));
  expect_right(&p);
  p.spec.x_rounding = X_IS_E4M3;
  EXPECT(problem_check(&p, test_budget));
  p.spec.x_rounding = X_MAY_BE_E4M3;
  uint8_t *code = quantized_element(&p, GATE, DATA, 0, 0, 0);
  *code = (*code & 0x80) ^ 0xfe;
  EXPECT(problem_check(&p, test_budget));
  problem_free(&p);
}
