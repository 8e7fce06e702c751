// What compiled programs depend on: layouts, constants, and structs from older and newer headers.
// The numbers are those of 64-bit Linux. A struct may gain fields at its end; nothing else here may change.
#include <string.h>

#include "tests/c/argument_map.h"

typedef struct {
  const char *name;
  size_t offset, size, pinned_offset, pinned_size;
} field;

// Padding would be bytes that a caller need not zero, and so could never become a field.
static void expect_layout(const char *name, size_t size, size_t pinned_size, const field *fields) {
  size_t end = 0;
  for (const field *f = fields; f->name; end = f->offset + f->size, f++) {
    EXPECT_THAT(f->offset == f->pinned_offset && f->size == f->pinned_size, "%s.%s has %zu bytes at %zu", name, f->name,
                f->size, f->offset);
    EXPECT_THAT(f->offset == end, "%s has padding, or a field that is not pinned, before %s", name, f->name);
  }
  EXPECT_THAT(size == pinned_size && size == end, "%s has %zu bytes, and its pinned fields end at %zu", name, size,
              end);
}

// NOLINTBEGIN(bugprone-sizeof-expression): some fields are pointers to structs.
#define FIELD(name, offset, size) \
  { #name, offsetof(pinned, name), sizeof(((pinned *)0)->name), offset, size }
#define LAYOUT(type, size, ...)                                                    \
  do {                                                                             \
    typedef type pinned;                                                           \
    expect_layout(#type, sizeof(pinned), size, (const field[]){__VA_ARGS__, {0}}); \
  } while (0)

TEST(abi, layouts_are_pinned_and_have_no_padding, ONCE) {
  LAYOUT(ffn_context, 72, FIELD(size, 0, 4), FIELD(flags, 4, 4), FIELD(device, 8, 4), FIELD(device_index, 12, 4),
         FIELD(max_tier, 16, 4), FIELD(threads, 20, 4), FIELD(stream, 24, 8), FIELD(workspace, 32, 8),
         FIELD(workspace_bytes, 40, 8), FIELD(parallel_for, 48, 8), FIELD(on_kernel, 56, 8), FIELD(user_data, 64, 8));
  LAYOUT(ffn_matrix, 40, FIELD(data, 0, 8), FIELD(dtype, 8, 4), FIELD(reserved, 12, 4), FIELD(rows, 16, 8),
         FIELD(columns, 24, 8), FIELD(row_stride, 32, 8));
  LAYOUT(ffn_array, 40, FIELD(data, 0, 8), FIELD(dtype, 8, 4), FIELD(reserved, 12, 4), FIELD(expert_stride, 16, 8),
         FIELD(row_stride, 24, 8), FIELD(column_stride, 32, 8));
  LAYOUT(ffn_weight, 304, FIELD(size, 0, 4), FIELD(dtype, 4, 4), FIELD(data, 8, 8), FIELD(experts, 16, 8),
         FIELD(rows, 24, 8), FIELD(columns, 32, 8), FIELD(expert_stride, 40, 8), FIELD(row_stride, 48, 8),
         FIELD(column_stride, 56, 8), FIELD(scales, 64, 40), FIELD(zeros, 104, 40), FIELD(block_rows, 144, 8),
         FIELD(block_columns, 152, 8), FIELD(tensor_scale, 160, 40), FIELD(order, 200, 40), FIELD(permutation, 240, 40),
         FIELD(groups, 280, 8), FIELD(first_row, 288, 8), FIELD(row_step, 296, 8));
  LAYOUT(ffn_activation, 24, FIELD(function, 0, 4), FIELD(alpha, 4, 4), FIELD(gate_limit, 8, 4),
         FIELD(activated_limit, 12, 4), FIELD(up_limit, 16, 4), FIELD(up_offset, 20, 4));
  LAYOUT(ffn_norm, 32, FIELD(size, 0, 4), FIELD(kind, 4, 4), FIELD(weight, 8, 8), FIELD(bias, 16, 8),
         FIELD(epsilon, 24, 4), FIELD(offset, 28, 4));
  LAYOUT(ffn_linear_args, 208, FIELD(size, 0, 4), FIELD(reserved, 4, 4), FIELD(x, 8, 40), FIELD(weight, 48, 8),
         FIELD(bias, 56, 8), FIELD(out, 64, 40), FIELD(activation, 104, 8), FIELD(norm, 112, 8),
         FIELD(residual, 120, 40), FIELD(rounding, 160, 4), FIELD(reserved_too, 164, 4), FIELD(ids, 168, 40));
  LAYOUT(ffn_gated_linear_args, 232, FIELD(size, 0, 4), FIELD(rounding, 4, 4), FIELD(x, 8, 40), FIELD(gate, 48, 8),
         FIELD(up, 56, 8), FIELD(gate_bias, 64, 8), FIELD(up_bias, 72, 8), FIELD(activation, 80, 24),
         FIELD(out, 104, 40), FIELD(norm, 144, 8), FIELD(residual, 152, 40), FIELD(ids, 192, 40));
  LAYOUT(ffn_mlp_args, 216, FIELD(size, 0, 4), FIELD(rounding, 4, 4), FIELD(x, 8, 40), FIELD(gate, 48, 8),
         FIELD(up, 56, 8), FIELD(down, 64, 8), FIELD(gate_bias, 72, 8), FIELD(up_bias, 80, 8), FIELD(down_bias, 88, 8),
         FIELD(activation, 96, 24), FIELD(out, 120, 40), FIELD(norm, 160, 8), FIELD(residual, 168, 40),
         FIELD(scale, 208, 4), FIELD(reserved, 212, 4));
  LAYOUT(ffn_gemm_args, 176, FIELD(size, 0, 4), FIELD(transpose, 4, 4), FIELD(a, 8, 40), FIELD(b, 48, 40),
         FIELD(c, 88, 40), FIELD(alpha, 128, 4), FIELD(beta, 132, 4), FIELD(out, 136, 40));
  LAYOUT(ffn_act_and_mul_args, 160, FIELD(size, 0, 4), FIELD(rounding, 4, 4), FIELD(x, 8, 40),
         FIELD(activation, 48, 24), FIELD(interleaved, 72, 4), FIELD(reserved, 76, 4), FIELD(out, 80, 40),
         FIELD(up, 120, 40));
  LAYOUT(ffn_grouped_linear_args, 184, FIELD(size, 0, 4), FIELD(reserved, 4, 4), FIELD(x, 8, 40), FIELD(weight, 48, 8),
         FIELD(bias, 56, 8), FIELD(offsets, 64, 40), FIELD(counts, 104, 40), FIELD(out, 144, 40));
  LAYOUT(ffn_route_args, 160, FIELD(size, 0, 4), FIELD(scoring, 4, 4), FIELD(logits, 8, 40), FIELD(bias, 48, 8),
         FIELD(groups, 56, 4), FIELD(top_groups, 60, 4), FIELD(group_scoring, 64, 4), FIELD(renormalize, 68, 4),
         FIELD(scale, 72, 4), FIELD(reserved, 76, 4), FIELD(weights, 80, 40), FIELD(ids, 120, 40));
  LAYOUT(ffn_moe_args, 280, FIELD(size, 0, 4), FIELD(rounding, 4, 4), FIELD(x, 8, 40), FIELD(gate, 48, 8),
         FIELD(up, 56, 8), FIELD(down, 64, 8), FIELD(gate_bias, 72, 8), FIELD(up_bias, 80, 8), FIELD(down_bias, 88, 8),
         FIELD(activation, 96, 24), FIELD(ids, 120, 40), FIELD(weights, 160, 40), FIELD(out, 200, 40),
         FIELD(residual, 240, 40));
  LAYOUT(ffn_moe_block_args, 296, FIELD(size, 0, 4), FIELD(rounding, 4, 4), FIELD(x, 8, 40), FIELD(norm, 48, 8),
         FIELD(router, 56, 8), FIELD(router_bias, 64, 8), FIELD(logits_dtype, 72, 4), FIELD(top_k, 76, 4),
         FIELD(scoring, 80, 4), FIELD(groups, 84, 4), FIELD(top_groups, 88, 4), FIELD(group_scoring, 92, 4),
         FIELD(renormalize, 96, 4), FIELD(scale, 100, 4), FIELD(score_bias, 104, 8), FIELD(gate, 112, 8),
         FIELD(up, 120, 8), FIELD(down, 128, 8), FIELD(gate_bias, 136, 8), FIELD(up_bias, 144, 8),
         FIELD(down_bias, 152, 8), FIELD(activation, 160, 24), FIELD(shared_expert_gate, 184, 8),
         FIELD(shared_expert_up, 192, 8), FIELD(shared_expert_down, 200, 8), FIELD(shared_gate, 208, 8),
         FIELD(residual, 216, 40), FIELD(out, 256, 40));
  LAYOUT(ffn_hadamard_args, 120, FIELD(size, 0, 4), FIELD(family, 4, 4), FIELD(x, 8, 40), FIELD(scale, 48, 4),
         FIELD(transpose, 52, 4), FIELD(block, 56, 8), FIELD(order, 64, 8), FIELD(matrix, 72, 8), FIELD(out, 80, 40));
  LAYOUT(ffn_dequantize_args, 56, FIELD(size, 0, 4), FIELD(reserved, 4, 4), FIELD(weight, 8, 8), FIELD(out, 16, 40));
  LAYOUT(ffn_quantize_args, 24, FIELD(size, 0, 4), FIELD(reserved, 4, 4), FIELD(weight, 8, 8), FIELD(out, 16, 8));
  LAYOUT(ffn_pack, 12, FIELD(rows, 0, 4), FIELD(columns, 4, 4), FIELD(bytes, 8, 4));
  LAYOUT(ffn_device_info, 144, FIELD(size, 0, 4), FIELD(tier, 4, 4), FIELD(cores, 8, 8), FIELD(name, 16, 128));
}
// NOLINTEND(bugprone-sizeof-expression)

TEST(abi, constants_are_pinned, ONCE) {
  EXPECT(sizeof(ffn_status) == 4 && FFN_OK == 0 && FFN_INVALID_ARGUMENT == 1 && FFN_UNSUPPORTED == 2);
  EXPECT(FFN_WORKSPACE_TOO_SMALL == 3 && FFN_OUT_OF_MEMORY == 4 && FFN_NO_DEVICE == 5 && FFN_DEVICE_ERROR == 6);
  EXPECT(FFN_DEVICE_CPU == 0 && FFN_DEVICE_GPU == 1);
  EXPECT(FFN_TIER_BEST == 0 && FFN_TIER_SCALAR == 100 && FFN_TIER_NEON == 200 && FFN_TIER_AVX2 == 300);
  EXPECT(FFN_TIER_AVX512 == 400 && FFN_TIER_AVX512_BF16 == 410 && FFN_TIER_AMX == 500);
  EXPECT(FFN_TIER_PORTABLE == 1000 && FFN_TIER_SM80 == 1080 && FFN_TIER_SM90 == 1090);
  EXPECT(FFN_CONSTANT_WEIGHTS == 1 && FFN_BATCH_INVARIANT == 2 && FFN_QUANTIZE_X == 4 && FFN_UNALIGNED_WEIGHTS == 8);
  EXPECT(FFN_FLOAT32 == 1 && FFN_FLOAT16 == 2 && FFN_BFLOAT16 == 3 && FFN_INT32 == 4 && FFN_INT64 == 5);
  EXPECT(FFN_E8M0 == 6 && FFN_INT4 == 16 && FFN_INT8 == 17 && FFN_INT8_PACKED == 18 && FFN_GPTQ == 19);
  EXPECT(FFN_GPTQ_V2 == 20 && FFN_AWQ == 21 && FFN_FP8 == 22 && FFN_MXFP4 == 23 && FFN_NVFP4 == 24 && FFN_NF4 == 25);
  EXPECT(FFN_Q4_0 == 258 && FFN_Q4_1 == 259 && FFN_Q5_0 == 262 && FFN_Q5_1 == 263 && FFN_Q8_0 == 264);
  EXPECT(FFN_Q2_K == 266 && FFN_Q3_K == 267 && FFN_Q4_K == 268 && FFN_Q5_K == 269 && FFN_Q6_K == 270);
  EXPECT(FFN_IQ4_NL == 276 && FFN_IQ4_XS == 279 && FFN_GGUF_MXFP4 == 295 && FFN_DTYPE_LIMIT == 512);
  EXPECT(FFN_SILU == 0 && FFN_GELU == 1 && FFN_GELU_TANH == 2 && FFN_RELU == 3 && FFN_SWIGLU_OAI == 4);
  EXPECT(FFN_RELU2 == 5 && FFN_GELU_QUICK == 6);
  EXPECT(FFN_ROUND_ONCE == 0 && FFN_ROUND_STEPWISE == 1 && FFN_RMS_NORM == 0 && FFN_LAYER_NORM == 1);
  EXPECT(FFN_TRANSPOSE_A == 1 && FFN_TRANSPOSE_B == 2);
  EXPECT(FFN_SOFTMAX == 0 && FFN_SIGMOID == 1 && FFN_GROUP_TOP2 == 0 && FFN_GROUP_MAX == 1);
  EXPECT(FFN_FAMILY_FHT == 0 && FFN_FAMILY_QUAROT == 1);
  EXPECT(FFN_MAX_EXPERTS == 4096 && FFN_MAX_HADAMARD_LENGTH == 1048576);
  EXPECT(ffn_dense_weight(NULL, FFN_FLOAT32, 1, 1).size == sizeof(ffn_weight));
}

// The sizes in the first release. They stay as they are when the structs grow.
enum { FIRST_CONTEXT_SIZE = 72, FIRST_WEIGHT_SIZE = 64, FIRST_NORM_SIZE = 32, FIRST_DEVICE_INFO_SIZE = 144 };
static const uint32_t first_args_sizes[OP_COUNT] = {
    [OP_LINEAR] = 104,         [OP_GATED_LINEAR] = 144, [OP_MLP] = 160,   [OP_GEMM] = 176,     [OP_ACT_AND_MUL] = 120,
    [OP_GROUPED_LINEAR] = 184, [OP_MOE] = 240,          [OP_ROUTE] = 160, [OP_HADAMARD] = 120, [OP_MOE_BLOCK] = 296};

typedef enum {
  FIRST_RELEASE,
  NEWER_UNUSED,
  NEWER_FIRST_BYTE_SET,
  NEWER_LAST_BYTE_SET,
  TOO_SHORT,
  ONLY_A_SIZE,
  VERSION_COUNT
} version;

static ffn_status status_for(version v) {
  return v <= NEWER_UNUSED ? FFN_OK : v <= NEWER_LAST_BYTE_SET ? FFN_UNSUPPORTED : FFN_INVALID_ARGUMENT;
}

// The struct as a program built with another header would pass it, ending against a page that cannot be touched.
static buffer as_version(version v, const void *original, uint32_t first_size) {
  const uint32_t current = *(const uint32_t *)original;
  const uint32_t size = v == FIRST_RELEASE ? first_size
                        : v == TOO_SHORT   ? first_size - 4
                        : v == ONLY_A_SIZE ? 4
                                           : current + 24;
  const buffer copy = buffer_new(FFN_DEVICE_CPU, size);
  memset(copy.host, 0, size);
  memcpy(copy.host, original, size < current ? size : current);
  memcpy(copy.host, &size, sizeof size);
  if (status_for(v) == FFN_UNSUPPORTED) copy.host[v == NEWER_FIRST_BYTE_SET ? current : size - 1] = 1;
  return copy;
}

static void expect_status(const char *function, const char *name, version v, ffn_status status) {
  EXPECT_THAT(status == status_for(v), "%s with version %d of %s: %s (%s)", function, v, name, ffn_status_name(status),
              ffn_last_error());
  // An empty name matches any message.
  if (status)
    EXPECT_THAT(strncmp(ffn_last_error(), name, strlen(name)) == 0 &&
                    strstr(ffn_last_error(), v < TOO_SHORT ? ": byte " : ".size: "),
                "%s said: %s", function, ffn_last_error());
}

// What the call does with structs of this header's sizes.
typedef struct {
  const problem *p;
  size_t workspace_bytes;
  uint64_t untouched, result;
} baseline;

static uint64_t outputs_of(const problem *p) { return buffers_digest(&p->buffers[IDS], ROLE_COUNT - IDS); }

static void expect_as_usual(const baseline *usual, const char *name, version v, const void *context, const void *args) {
  const operation op = usual->p->spec.op;
  size_t bytes = SIZE_MAX;
  expect_status(operation_names[op], name, v, operation_invoke(op, context, args, &bytes));
  EXPECT(bytes == (status_for(v) ? SIZE_MAX : usual->workspace_bytes));
  problem_reset_output(usual->p);
  expect_status(operation_names[op], name, v, operation_invoke(op, context, args, NULL));
  EXPECT_THAT(outputs_of(usual->p) == (status_for(v) ? usual->untouched : usual->result),
              "%s with version %d of %s wrote the wrong thing", operation_names[op], v, name);
}

static void try_each_struct(const baseline *usual, version v) {
  problem_arguments arguments;
  const argument_map map = map_arguments(usual->p, &arguments);
  buffer context = as_version(v, &test_context, FIRST_CONTEXT_SIZE),
         args = as_version(v, map.args, first_args_sizes[arguments.op]);
  expect_as_usual(usual, "context", v, context.host, map.args);
  expect_as_usual(usual, "args", v, &test_context, args.host);
  buffer_free(&context);
  buffer_free(&args);
  if (arguments.op == OP_MOE_BLOCK) {
    buffer norm = as_version(v, &arguments.norm, FIRST_NORM_SIZE);
    arguments.moe_block.norm = (const void *)norm.host;
    expect_as_usual(usual, "norm", v, &test_context, map.args);
    arguments.moe_block.norm = &arguments.norm;
    buffer_free(&norm);
  }
  for (role which = X; which < ROLE_COUNT; which++) {
    if (!map.weights[which]) continue;
    buffer weight = as_version(v, &arguments.weights[which], FIRST_WEIGHT_SIZE);
    *map.weights[which] = (const void *)weight.host;
    expect_as_usual(usual, "", v, &test_context, map.args);
    *map.weights[which] = &arguments.weights[which];
    buffer_free(&weight);
  }
}

TEST(abi, every_operation_takes_older_and_newer_structs, ON_BOTH) {
  for (operation op = 0; op < OP_COUNT; op++) {
    if (!test_next_case()) continue;
    problem p = problem_new(test_context.device, test_spec(op, 4, 24, 16));
    baseline usual = {.p = &p, .workspace_bytes = problem_workspace(&p, &test_context), .untouched = outputs_of(&p)};
    if (EXPECT_OK(problem_run(&p, &test_context))) expect_right(&p);
    usual.result = outputs_of(&p);
    for (version v = 0; v < VERSION_COUNT; v++) try_each_struct(&usual, v);
    problem_free(&p);
  }
}

TEST(abi, describe_device_takes_older_and_newer_structs, ON_BOTH) {
  const ffn_device_info blank = {.size = sizeof blank};
  ffn_device_info usual = blank;
  EXPECT_OK(ffn_describe_device(&test_context, &usual));
  for (version v = 0; v < VERSION_COUNT; v++) {
    buffer context = as_version(v, &test_context, FIRST_CONTEXT_SIZE),
           info = as_version(v, &blank, FIRST_DEVICE_INFO_SIZE);
    buffer expected = as_version(v, status_for(v) ? &blank : &usual, FIRST_DEVICE_INFO_SIZE);
    expect_status("describe_device", "info", v, ffn_describe_device(&test_context, (void *)info.host));
    EXPECT(memcmp(info.host, expected.host, info.bytes) == 0);

    ffn_device_info given = blank;
    expect_status("describe_device", "context", v, ffn_describe_device((const void *)context.host, &given));
    EXPECT(memcmp(&given, status_for(v) ? &blank : &usual, sizeof given) == 0);
    buffer_free(&context);
    buffer_free(&info);
    buffer_free(&expected);
  }
}
