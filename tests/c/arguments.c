// Bad input gets a status and a message that names the argument, and nothing is written.
#include <math.h>
#include <string.h>

#include "tests/c/test.h"

static problem subject;
static problem_arguments a;
static ffn_context context;

static void begin(operation op) { subject = problem_new(test_context.device, test_spec(op, 4, 24, 16)); }

static void restore(void) {
  problem_fill_arguments(&subject, &a);
  context = test_context;
}

static void expect_refusal(int line, ffn_status expected, const char *start) {
  const ffn_status status = problem_invoke(&a, &context, NULL);
  test_expect(status == expected && strncmp(ffn_last_error(), start, strlen(start)) == 0, __FILE__, line,
              "expected %s and '%s...', got %s and '%s'", ffn_status_name(expected), start, ffn_status_name(status),
              ffn_last_error());
  const buffer *out = &subject.buffers[OUT];
  buffer_download(out);
  for (size_t i = 0; i < out->bytes; i++)
    test_expect((unsigned char)out->host[i] == POISON, __FILE__, line, "out was written");
}

#define REFUSED_AS(status, change, start) (restore(), (change), expect_refusal(__LINE__, status, start))
#define REFUSED(change, start) REFUSED_AS(FFN_INVALID_ARGUMENT, change, start)

TEST(arguments, shapes_and_types, ON_BOTH) {
  begin(OP_MLP);
  REFUSED(a.weights[GATE].columns = 15, "gate: expected shape [24, 16] to match the columns of x, got [24, 15]");
  REFUSED(a.weights[UP].rows = 23, "up: expected shape [24, 16]");
  REFUSED(a.weights[DOWN].columns = 16, "down: expected shape [16, 24]");
  REFUSED(a.weights[DOWN].experts = 2, "down: expected 1 expert, got 2");
  REFUSED(a.weights[UP_ADDEND].rows = 5, "up_bias: expected length 24, got 5");
  REFUSED(a.weights[DOWN_ADDEND].columns = 2, "down_bias: expected 1 column");
  REFUSED(a.mlp.out.rows = 3, "out: expected shape [4, 16], got [3, 16]");
  REFUSED(a.mlp.x.rows = -1, "x: expected sizes of 0 or more");
  REFUSED(a.mlp.x.dtype = 0, "x: expected dtype");
  REFUSED(a.weights[UP].dtype = FFN_FLOAT16, "up: expected the input's dtype, bfloat16, got float16");
  REFUSED(a.weights[GATE_ADDEND].dtype = FFN_FLOAT16, "gate_bias: expected the input's dtype");
  REFUSED(a.weights[DOWN].dtype = FFN_FLOAT32, "down: expected the input's dtype");
  REFUSED(a.mlp.scale = NAN, "scale: expected a finite number");
  REFUSED(a.mlp.gate = NULL, "gate_bias: expected none in a layer without a gate");
  REFUSED((a.mlp.gate = a.mlp.gate_bias = NULL, a.mlp.activation.function = FFN_SWIGLU_OAI),
          "activation: expected no up_limit");
  REFUSED(a.mlp.x.rows = INT64_MAX, "x: expected at most 2^52 bytes");
  REFUSED(a.weights[DOWN].row_stride = INT64_MIN, "down: expected at most 2^52 bytes");
  REFUSED(a.weights[GATE].rows = INT64_MAX, "gate: expected at most 2^52 bytes");
  REFUSED(a.mlp.activation.function = 9, "activation.function");
  REFUSED(a.mlp.activation.up_limit = -1, "activation.up_limit");
  REFUSED(a.mlp.activation.gate_limit = NAN, "activation.gate_limit");
  REFUSED(a.mlp.activation.up_offset = INFINITY, "activation.up_offset");
  REFUSED(a.mlp.activation = ((ffn_activation){.function = FFN_GELU, .alpha = 2}), "activation.alpha");
  REFUSED(a.mlp.rounding = 2, "rounding");
  REFUSED_AS(FFN_UNSUPPORTED, a.mlp.x.reserved = 1, "x.reserved");
  problem_free(&subject);

  begin(OP_GEMM);
  REFUSED(a.gemm.b.columns = 15, "b: expected shape [24, 16], got [24, 15]");
  REFUSED(a.gemm.b.dtype = FFN_FLOAT32, "b: expected the input's dtype");
  REFUSED(a.gemm.c.columns = 1, "c: expected shape [4, 24]");
  REFUSED(a.gemm.c.data = NULL, "c: expected data, got NULL");
  REFUSED(a.gemm.transpose = 4, "transpose");
  problem_free(&subject);

  begin(OP_ACT_AND_MUL);
  REFUSED(a.act_and_mul.x.columns = 47, "x: expected an even last dimension");
  REFUSED(a.act_and_mul.out.columns = 23, "out: expected shape [4, 24]");
  REFUSED(a.act_and_mul.out.dtype = FFN_FLOAT16, "out: expected the input's dtype");
  REFUSED(a.act_and_mul.out.data = a.act_and_mul.x.data, "out: expected memory of its own");
  REFUSED(a.act_and_mul.interleaved = 2, "interleaved");
  REFUSED(a.act_and_mul.up = a.act_and_mul.out, "up: expected shape [4, 48]");
  REFUSED((a.act_and_mul.up = a.act_and_mul.x, a.act_and_mul.up.dtype = FFN_FLOAT16), "up: expected the input's dtype");
  REFUSED((a.act_and_mul.up = a.act_and_mul.x, a.act_and_mul.interleaved = 1), "up: expected none");
  problem_free(&subject);
}

TEST(arguments, ids_of_one_projection, ON_BOTH) {
  begin(OP_LINEAR);
  buffer memory = buffer_new(test_context.device, 64);
  const ffn_matrix ids = ffn_dense_matrix(memory.data, FFN_INT32, 2, 2);
  REFUSED((a.linear.ids = ids, a.linear.ids.dtype = FFN_FLOAT32), "ids: expected dtype");
  REFUSED((a.linear.ids = ids, a.linear.ids.columns = 0), "ids: expected 1 to 4096 choices");
  REFUSED((a.linear.ids = ids, a.linear.ids.rows = 3), "x: expected 3 or 6 rows to match ids, got 4");
  REFUSED((a.linear.ids = ids, a.linear.ids.rows = 4), "out: expected shape [8, 24]");
  REFUSED((a.linear.ids = ids, a.linear.residual = a.linear.out), "residual: expected none with ids");
  REFUSED((a.linear.ids = ids, a.linear.norm = &a.norm), "norm: expected none with ids");
  REFUSED((a.linear.ids = ids, a.weights[GATE].experts = 0), "weight: expected 1 to 4096 experts");
  buffer_free(&memory);
  problem_free(&subject);
}

TEST(arguments, pointers_and_overlap, ON_BOTH) {
  begin(OP_MLP);
  REFUSED(a.mlp.up = NULL, "up: expected a pointer, got NULL");
  REFUSED(a.mlp.x.data = NULL, "x: expected data, got NULL");
  REFUSED(a.weights[DOWN].data = subject.buffers[DOWN].data + 1, "down: expected data aligned to 2 bytes");
  REFUSED(a.mlp.out.row_stride = 15, "out: expected a row stride of at least 16");
  REFUSED(a.mlp.x.data = (char *)a.mlp.out.data + 2, "out: expected memory of its own, but it overlaps x");
  REFUSED(a.weights[DOWN_ADDEND].data = subject.buffers[OUT].data + 64,
          "out: expected memory of its own, but it overlaps down_bias");
  if (test_context.device == FFN_DEVICE_GPU)
    REFUSED(a.weights[UP].data = subject.buffers[UP].host, "up: expected memory that GPU 0 can reach");
  problem_free(&subject);

  begin(OP_GEMM);
  REFUSED((a.gemm.c = a.gemm.out, a.gemm.c.row_stride = 0), "out: expected memory of its own, but it overlaps c");
  problem_free(&subject);
}

TEST(arguments, column_slices_of_one_buffer_do_not_overlap, ON_BOTH) {
  begin(OP_LINEAR);
  restore();
  buffer wide = buffer_new(context.device, (size_t)4 * 40 * 2);
  a.linear.x = (ffn_matrix){wide.data, FFN_BFLOAT16, 0, 4, 16, 40};
  a.linear.out = (ffn_matrix){wide.data + 32, FFN_BFLOAT16, 0, 4, 24, 40};
  EXPECT_OK(ffn_linear(&context, &a.linear));
  a.linear.out.data = wide.data + 30;
  EXPECT(ffn_linear(&context, &a.linear) == FFN_INVALID_ARGUMENT);
  buffer_free(&wide);
  problem_free(&subject);
}

TEST(arguments, contexts_and_workspaces, ON_BOTH) {
  begin(OP_MLP);
  buffer workspace = buffer_new(test_context.device, problem_workspace(&subject, &test_context));
  REFUSED_AS(FFN_WORKSPACE_TOO_SMALL,
             (context.workspace = workspace.data, context.workspace_bytes = workspace.bytes - 1),
             "context.workspace_bytes: expected at least");
  REFUSED((context.workspace = a.mlp.x.data, context.workspace_bytes = workspace.bytes),
          "context.workspace: expected memory of its own");
  REFUSED(context.workspace_bytes = 1, "context.workspace: expected a pointer");
  REFUSED(context.device = 7, "context.device");
  REFUSED(context.threads = -1, "context.threads");
  REFUSED(context.max_tier = context.device == FFN_DEVICE_GPU ? FFN_TIER_AVX2 : FFN_TIER_SM80, "context.max_tier");
  REFUSED_AS(FFN_UNSUPPORTED, context.flags = 1U << 31, "context.flags");
  REFUSED_AS(context.device == FFN_DEVICE_GPU ? FFN_NO_DEVICE : FFN_INVALID_ARGUMENT, context.device_index = 99,
             "context.device_index");
  EXPECT(ffn_mlp(&test_context, NULL) == FFN_INVALID_ARGUMENT);
  EXPECT(ffn_mlp_workspace(&test_context, &a.mlp, NULL) == FFN_INVALID_ARGUMENT);
  buffer_free(&workspace);
  problem_free(&subject);
}

TEST(arguments, grouped_linear, ON_BOTH) {
  begin(OP_GROUPED_LINEAR);
  REFUSED(a.weights[GATE].experts = 0, "weight: expected 1 to 4096 experts, got 0");
  REFUSED(a.weights[GATE].experts = INT64_MAX, "weight: expected 1 to 4096 experts");
  REFUSED(a.weights[GATE].expert_stride = INT64_MIN, "weight: expected at most 2^52 bytes");
  REFUSED(a.weights[GATE_ADDEND].experts = 1, "bias: expected 6 experts, got 1");
  REFUSED(a.grouped_linear.offsets.columns = 6, "offsets: expected length 7");
  REFUSED(a.grouped_linear.offsets.dtype = FFN_FLOAT32, "offsets: expected dtype int32 or int64, got float32");
  REFUSED(a.grouped_linear.offsets.data = NULL, "offsets: expected data");
  REFUSED(a.grouped_linear.offsets.data = (char *)a.grouped_linear.offsets.data + 4,
          "offsets: expected data aligned to 8");
  REFUSED(a.grouped_linear.counts = a.grouped_linear.offsets, "offsets: expected length 6");
  REFUSED(a.grouped_linear.x.dtype = FFN_INT32, "x: expected dtype float32, float16 or bfloat16, got int32");
  REFUSED(a.grouped_linear.x.rows = 1 << 30, "x: expected 0 to 536870912 rows");
  REFUSED(a.grouped_linear.out.data = (char *)a.weights[GATE].data + 5 * 24 * 16 * 2,
          "out: expected memory of its own");
  problem_free(&subject);
}

TEST(arguments, gemm_needs_a_factor_to_run_but_not_to_size_its_workspace, ON_BOTH) {
  begin(OP_GEMM);
  REFUSED(a.gemm.alpha = a.gemm.beta = 0, "alpha: expected a factor");
  size_t bytes = 0;
  EXPECT_OK(problem_invoke(&a, &context, &bytes));
  subject.spec.alpha = -0.0F;
  subject.spec.beta = 0;
  if (EXPECT_OK(problem_run(&subject, &context))) expect_right(&subject);
  problem_free(&subject);
}

TEST(arguments, groups_that_overlap_on_a_cpu, ON_CPU) {
  begin(OP_GROUPED_LINEAR);
  int64_t boundaries[] = {0, 3, 2, 4, 4, 4, 4}, offsets[] = {3, 0, 9, 1, 1, -2}, counts[] = {1, 1, 5, 0, 2, 3};
  REFUSED(a.grouped_linear.offsets.data = boundaries, "offsets: expected groups that do not overlap, but 0 and 2");
  REFUSED((a.grouped_linear.offsets = ffn_dense_matrix(offsets, FFN_INT64, 1, 6),
           a.grouped_linear.counts = ffn_dense_matrix(counts, FFN_INT64, 1, 6)),
          "offsets: expected groups that do not overlap, but 1 and 5 both have row 0");
  counts[5] = 2;
  EXPECT_OK(problem_invoke(&a, &context, NULL));
  problem_free(&subject);
}

TEST(arguments, moe, ON_BOTH) {
  begin(OP_MOE);
  REFUSED(a.weights[DOWN].experts = 5, "down: expected 6 experts, got 5");
  REFUSED(a.moe.ids.rows = 3, "ids: expected shape [4, 2], got [3, 2]");
  REFUSED(a.moe.ids.columns = 5000, "ids: expected 0 to 4096 choices");
  REFUSED(a.moe.ids.columns = INT64_MAX, "ids: expected at most 2^52 bytes");
  REFUSED(a.moe.weights.columns = 1, "weights: expected shape [4, 2]");
  REFUSED(a.moe.weights.dtype = FFN_FLOAT16, "weights: expected the input's dtype");
  REFUSED(a.moe.out.data = a.moe.ids.data, "out: expected memory of its own");
  REFUSED(a.moe.up = NULL, "up: expected a pointer");
  problem_free(&subject);
}

TEST(arguments, norms_and_residuals, ON_BOTH) {
  problem_spec spec = test_spec(OP_LINEAR, 4, 16, 16);
  spec.norm = NORM_LAYER;
  spec.has_residual = true;
  subject = problem_new(test_context.device, spec);
  REFUSED(a.weights[NORM_WEIGHT].rows = 15, "norm.weight: expected length 16, got 15");
  REFUSED(a.weights[NORM_BIAS].dtype = FFN_INT32, "norm.bias: expected dtype");
  REFUSED(a.norm.kind = 2, "norm.kind");
  REFUSED(a.norm.epsilon = -1, "norm.epsilon: expected 0 or more");
  REFUSED((a.norm.weight = NULL, a.norm.offset = 1), "norm.offset: expected 0");
  REFUSED(a.linear.residual.columns = 15, "residual: expected shape [4, 16], got [4, 15]");
  REFUSED(a.linear.residual.dtype = FFN_FLOAT32, "residual: expected the result's dtype, bfloat16, got float32");
  REFUSED(a.linear.residual.data = NULL, "residual: expected data");
  REFUSED(a.linear.x = a.linear.residual = a.linear.out, "out: expected memory of its own, but it overlaps x");
  REFUSED(a.linear.rounding = 2, "rounding");
  problem_free(&subject);
}

TEST(arguments, moe_block, ON_BOTH) {
  begin(OP_MOE_BLOCK);
  REFUSED(a.moe_block.top_k = 0, "top_k: expected 1 to");
  REFUSED(a.moe_block.top_k = 7, "top_k: expected 0 to 6, the experts to choose from");
  REFUSED(a.moe_block.router = NULL, "router: expected a pointer");
  REFUSED((a.weights[ROUTER].rows = 5, a.moe_block.router_bias = NULL), "router: expected 6 rows, got 5");
  REFUSED(a.weights[ROUTER].columns = 15, "router: expected shape [6, 16]");
  REFUSED(a.weights[SCORE_BIAS].rows = 5, "score_bias: expected length 6");
  REFUSED(a.moe_block.logits_dtype = FFN_INT32, "logits_dtype: expected dtype");
  REFUSED(a.moe_block.shared_expert_down = NULL, "shared_expert_down: expected a pointer");
  REFUSED(a.weights[SHARED_EXPERT_DOWN].rows = 15, "shared_expert_down: expected 16 rows, like down, got 15");
  REFUSED(a.weights[SHARED_GATE].rows = 2, "shared_gate: expected 1 row, got 2");
  REFUSED(a.moe_block.shared_expert_gate = a.moe_block.shared_expert_up = a.moe_block.shared_expert_down = NULL,
          "shared_gate: expected none");
  problem_free(&subject);
}

TEST(arguments, route, ON_BOTH) {
  begin(OP_ROUTE);
  REFUSED(a.route.scoring = 2, "scoring");
  REFUSED(a.route.scale = 0, "scale: expected a factor");
  REFUSED(a.route.group_scoring = -1, "group_scoring");
  REFUSED(a.route.renormalize = 2, "renormalize: expected 0 or 1");
  REFUSED(a.route.groups = 4, "groups: expected a divisor of the 6 experts");
  REFUSED(a.route.groups = -1, "groups");
  REFUSED(a.route.groups = 6, "top_k: expected 0 to 1");
  REFUSED(a.route.top_groups = 2, "top_groups: expected 1, got 2");
  REFUSED(a.route.logits.columns = 0, "logits: expected 1 to 4096 experts");
  REFUSED(a.route.weights.dtype = FFN_BFLOAT16, "weights: expected dtype float32");
  REFUSED(a.route.ids.data = a.route.weights.data, "ids: expected memory of its own, but it overlaps weights");
  REFUSED(a.route.ids.row_stride = 1, "ids: expected a row stride of at least 2");
  problem_free(&subject);
}

TEST(arguments, hadamard, ON_BOTH) {
  begin(OP_HADAMARD);
  REFUSED(a.hadamard.family = 2, "family");
  REFUSED(a.hadamard.transpose = 2, "transpose");
  REFUSED(a.hadamard.scale = INFINITY, "scale");
  REFUSED(a.hadamard.scale = 0, "scale: expected a factor");
  REFUSED((a.hadamard.scale = 0, a.hadamard.x = a.hadamard.out), "scale: expected a factor");
  REFUSED(a.hadamard.block = -8, "block: expected a divisor");
  REFUSED(a.hadamard.block = 8, "block: expected a length of 12 times a power of two, got 8; block=24 would work");
  REFUSED(a.weights[GATE].rows = 11, "matrix: expected a square");
  REFUSED((a.hadamard.matrix = NULL, a.hadamard.order = -12), "order");
  REFUSED(a.hadamard.out.columns = 12, "out: expected shape [4, 24]");
  REFUSED(a.hadamard.x.data = (char *)a.hadamard.out.data + 2, "out: expected memory of its own");
  problem_free(&subject);
}
