/* ffnkit: the kernels of a language model's feed-forward layer, for CPUs and GPUs.
 *
 * Every operation is ffn_OP(context, args), with ffn_OP_workspace(context, args, &bytes) beside it.
 *
 * - A struct with a `size` field starts zeroed, with size = sizeof the struct. Such structs only grow, so a
 *   program built with this header runs with every later library. Zero in a field means the default. The factors
 *   `alpha` of ffn_gemm and `scale` of ffn_route and ffn_hadamard have none: a call that they would turn into zeros is
 *   refused, unless the factor is -0.0f.
 * - Sizes and strides count elements. Strides may be zero or negative, as long as no two elements of an output meet.
 *   Pointers need only the alignment of one element.
 * - Arguments are checked before anything is written. Unless stated, an output may not overlap an input or the
 * workspace.
 * - Sums are float32 throughout. The same input, build and device give the same bits at any thread count, and
 *   whatever the threads' rounding and flush-to-zero modes.
 * - Any thread may call any function at any time. On a GPU a call only queues work, and may be captured in a graph.
 */
#ifndef FFNKIT_H
#define FFNKIT_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define FFN_VERSION "0.2.0"
#define FFN_VERSION_NUMBER 200 /* major * 10000 + minor * 100 + patch */

#ifdef FFN_BUILDING_SHARED
#define FFN_API __attribute__((visibility("default")))
#else
#define FFN_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The most stack that a call takes on any thread, beyond what your callbacks and a GPU's driver do. */
enum { FFN_STACK_BYTES = 48 << 10 };

/* ---- Statuses ---- */

typedef enum ffn_status {
  FFN_OK = 0,
  FFN_INVALID_ARGUMENT = 1,
  FFN_UNSUPPORTED = 2, /* a valid request that this version or build cannot serve */
  FFN_WORKSPACE_TOO_SMALL = 3,
  FFN_OUT_OF_MEMORY = 4,
  FFN_NO_DEVICE = 5,
  FFN_DEVICE_ERROR = 6
} ffn_status;

FFN_API const char *ffn_status_name(ffn_status status);

/* Why this thread's last failed call failed: the argument, what was expected and what came. Never NULL. */
FFN_API const char *ffn_last_error(void);

/* ---- Where and how a call runs ---- */

typedef int32_t ffn_device;
enum { FFN_DEVICE_CPU = 0, FFN_DEVICE_GPU = 1 };

/* A family of kernels. On one device, a higher tier asks more of the hardware. */
typedef int32_t ffn_tier;
enum {
  FFN_TIER_BEST = 0,
  FFN_TIER_SCALAR = 100,
  FFN_TIER_NEON = 200,
  FFN_TIER_AVX2 = 300, /* with FMA and F16C */
  FFN_TIER_AVX512 = 400,
  FFN_TIER_AVX512_BF16 = 410,
  FFN_TIER_AMX = 500,
  FFN_TIER_PORTABLE = 1000, /* any GPU; this and the following are GPU tiers */
  FFN_TIER_SM80 = 1080,
  FFN_TIER_SM90 = 1090
};

enum {
  /* No work still in the stream writes the weights, so a GPU may start to read them before that work ends. */
  FFN_CONSTANT_WEIGHTS = 1,
  /* A token's result has the same bits whatever the number, order and values of the other tokens. */
  FFN_BATCH_INVARIANT = 2,
  /* Permits rounding x and the hidden layer to 8 bits where they meet a quantised weight, and from float32 to the type
   * of a 16-bit one. */
  FFN_QUANTIZE_X = 4,
  /* Weights may start off a 16-byte boundary. They work without this too, but with it a GPU asks for the workspace that
   * makes them faster. */
  FFN_UNALIGNED_WEIGHTS = 8
};

/* Calls task(begin, end, task_data) on ranges that cover [0, count) once, and returns when all have finished.
 * The ranges may run at once or one after another. */
typedef void (*ffn_task)(int64_t begin, int64_t end, void *task_data);
typedef void (*ffn_parallel_for)(void *user_data, int64_t count, ffn_task task, void *task_data);

/* The caller owns it. NULL stands for the CPU with defaults. */
typedef struct ffn_context {
  uint32_t size;
  uint32_t flags; /* FFN_CONSTANT_WEIGHTS, FFN_BATCH_INVARIANT, FFN_QUANTIZE_X, FFN_UNALIGNED_WEIGHTS */
  ffn_device device;
  int32_t device_index; /* which GPU */
  ffn_tier max_tier;    /* use no kernel above this tier */
  int32_t threads;      /* most CPU threads; 0 is what the affinity mask, cgroup quota and OMP_NUM_THREADS allow */
  void *stream;         /* a cudaStream_t, or a hipStream_t */

  /* Memory on the call's device, with any alignment and contents, for one call at a time. With it, a call allocates
   * nothing. With NULL, a call allocates its own (in stream order on a GPU). */
  void *workspace;
  size_t workspace_bytes;

  ffn_parallel_for parallel_for;                        /* optional: your thread pool in place of ours */
  void (*on_kernel)(void *user_data, const char *name); /* optional: told of each kernel that a call chooses */
  void *user_data;                                      /* for both callbacks */
} ffn_context;

/* ---- Operands ---- */

typedef int32_t ffn_dtype;
enum {
  FFN_FLOAT32 = 1,
  FFN_FLOAT16 = 2,
  FFN_BFLOAT16 = 3,
  FFN_INT32 = 4, /* these two are for ids, offsets and counts, and the first for packed zero points */
  FFN_INT64 = 5,
  FFN_E8M0 = 6, /* for scales only: a byte s that stands for 2^(s - 127) */

  /* Quantised formats whose scales s and zero points z are arrays of their own. A pack is the smallest piece of `data`.
   * In a pack the earlier element has the lower bits, unless stated. Zero points that are int32 are packed along N. */
  FFN_INT4 = 16,        /* (q - z) s. A pack is 8 columns in an int32. z has 4 bits, and is 8 if absent. */
  FFN_INT8 = 17,        /* (q - z) s. A pack is a signed byte. z is one too, or packed as z + 128, or 0 if absent. */
  FFN_INT8_PACKED = 18, /* the same, but a pack is an int32 with q + 128 for 4 columns */
  FFN_GPTQ = 19,        /* FFN_INT4 with every array transposed, and 0x11111111 taken from each word of z */
  FFN_GPTQ_V2 = 20,     /* the same, with z as it is */
  FFN_AWQ = 21,         /* (q - z) s, transposed. A pack is an int32 with rows 0 2 4 6 1 3 5 7, as is a word of z. */
  FFN_FP8 = 22,         /* q s. A pack is a byte of E4M3. This is also the type of FFN_NVFP4's scales. */
  FFN_MXFP4 = 23,       /* q s. A pack is 2 columns of E2M1 in a byte, with a FFN_E8M0 scale for each 32. */
  FFN_NVFP4 = 24,       /* q (s tensor_scale). Likewise, with a FFN_FP8 scale for each 16. */
  FFN_NF4 = 25,         /* q s. A pack is 2 columns of NormalFloat4 in a byte, the earlier in the higher bits. */

  /* GGUF's formats. A pack is one of their blocks, which has its scales inside. The value is 256 + GGUF's number. */
  FFN_Q4_0 = 258,
  FFN_Q4_1 = 259,
  FFN_Q5_0 = 262,
  FFN_Q5_1 = 263,
  FFN_Q8_0 = 264,
  FFN_Q2_K = 266,
  FFN_Q3_K = 267,
  FFN_Q4_K = 268,
  FFN_Q5_K = 269,
  FFN_Q6_K = 270,
  FFN_IQ4_NL = 276,
  FFN_IQ4_XS = 279,
  FFN_GGUF_MXFP4 = 295
};

/* Activations, one token a row. Element (i, j) is data[i * row_stride + j]. Inputs are only read. */
typedef struct ffn_matrix {
  void *data;
  ffn_dtype dtype;
  int32_t reserved; /* zero */
  int64_t rows, columns, row_stride;
} ffn_matrix;

/* An array that comes with a quantised weight; absent if dtype is 0. Element (e, i, j) is
 * data[e * expert_stride + i * row_stride + j * column_stride], where i follows the weight's rows and j its columns.
 * If all three strides are zero, it lies as a checkpoint has it, without gaps. */
typedef struct ffn_array {
  const void *data;
  ffn_dtype dtype;
  int32_t reserved; /* zero */
  int64_t expert_stride, row_stride, column_stride;
} ffn_array;

/* A logical [experts, N, K] as in nn.Linear, read where it lies: element (e, n, k) is
 * data[e * expert_stride + n * row_stride + k * column_stride]. A bias is a weight with one column.
 *
 * In a quantised format these strides count the bytes from one pack to the next, and `data` needs no alignment. If all
 * three are zero, it lies as a checkpoint has it, without gaps. */
typedef struct ffn_weight {
  uint32_t size;
  ffn_dtype dtype;
  const void *data;
  int64_t experts; /* 0 or 1 in a dense layer */
  int64_t rows;    /* N, the outputs */
  int64_t columns; /* K, the inputs */
  int64_t expert_stride, row_stride, column_stride;

  /* The rest is for quantised formats. A scale is float32, float16, bfloat16 or, for FFN_FP8, FFN_E8M0 too. */
  ffn_array scales, zeros;
  /* What one scale covers; the last may cover less. Zero rows mean 1. Zero columns mean 32 for FFN_MXFP4 and 16 for
   * FFN_NVFP4, and are refused elsewhere unless there is an `order`. Zero points cover the same, which must be one row
   * or, if they are FFN_INT8, all rows. */
  int64_t block_rows, block_columns;
  ffn_array tensor_scale; /* optional, for FFN_NVFP4: one float32 for each expert */

  /* Both are optional, and are one row of K int32 for each expert. A CPU checks their values, and a GPU clamps them. */
  ffn_array order;       /* GPTQ's g_idx: which column of the scales each column takes, from 0 to groups - 1 */
  ffn_array permutation; /* stored column j is the weight's column permutation[j] */
  int64_t groups;        /* with `order`: the columns of the scales */

  /* Row n is stored row first_row + n * row_step of every array, whose strides must then be given. A zero step is 1. */
  int64_t first_row, row_step;
} ffn_weight;

static inline ffn_matrix ffn_dense_matrix(const void *data, ffn_dtype dtype, int64_t rows, int64_t columns) {
  const ffn_matrix matrix = {(void *)(uintptr_t)data, dtype, 0, rows, columns, columns};
  return matrix;
}

/* A quantised [experts, N, K] as a checkpoint has it. Where scales are an array of their own, add them and the block.
 */
static inline ffn_weight ffn_packed_weight(const void *data, ffn_dtype format, int64_t experts, int64_t rows,
                                           int64_t columns) {
  ffn_weight weight;
  memset(&weight, 0, sizeof weight);
  weight.size = sizeof weight;
  weight.dtype = format;
  weight.data = data;
  weight.experts = experts;
  weight.rows = rows;
  weight.columns = columns;
  return weight;
}

static inline ffn_weight ffn_dense_weight(const void *data, ffn_dtype dtype, int64_t rows, int64_t columns) {
  ffn_weight weight = ffn_packed_weight(data, dtype, 1, rows, columns);
  weight.row_stride = columns;
  weight.column_stride = 1;
  return weight;
}

static inline ffn_weight ffn_dense_bias(const void *data, ffn_dtype dtype, int64_t length) {
  return ffn_dense_weight(data, dtype, length, 1);
}

/* [experts, N, K] without gaps. For the experts' biases, `columns` is 1. */
static inline ffn_weight ffn_dense_experts(const void *data, ffn_dtype dtype, int64_t experts, int64_t rows,
                                           int64_t columns) {
  ffn_weight weight = ffn_dense_weight(data, dtype, rows, columns);
  weight.experts = experts;
  weight.expert_stride = rows * columns;
  return weight;
}

/* A tensor of a GGUF file, with the type's number that the file gives. A call refuses a type that is not listed here.
 */
static inline ffn_weight ffn_gguf_weight(const void *data, uint32_t type, int64_t experts, int64_t rows,
                                         int64_t columns) {
  const ffn_dtype native = type == 0 ? FFN_FLOAT32 : type == 1 ? FFN_FLOAT16 : type == 30 ? FFN_BFLOAT16 : 0;
  if (native) return ffn_dense_experts(data, native, experts, rows, columns);
  return ffn_packed_weight(data, type < 256 ? 256 + (ffn_dtype)type : 0, experts, rows, columns);
}

/* ---- The gate ---- */

enum {
  FFN_SILU = 0, /* g * sigmoid(alpha * g) */
  FFN_GELU = 1, /* the erf form */
  FFN_GELU_TANH = 2,
  FFN_RELU = 3,
  FFN_SWIGLU_OAI = 4, /* FFN_SILU with the defaults alpha 1.702, gate_limit 7, up_limit 7 and up_offset 1 */
  FFN_RELU2 = 5,      /* the square of ReLU */
  FFN_GELU_QUICK = 6  /* FFN_SILU with the default alpha 1.702 */
};

/* min(function(min(g, gate_limit)), activated_limit) * (clamp(u, -up_limit, up_limit) + up_offset).
 * All zeros is SwiGLU: a zero limit is no limit, and a zero alpha is 1. */
typedef struct ffn_activation {
  int32_t function; /* FFN_SILU and so on */
  float alpha;      /* only for FFN_SILU and those that are made from it */
  float gate_limit, activated_limit, up_limit, up_offset;
} ffn_activation;

typedef int32_t ffn_rounding;
enum {
  FFN_ROUND_ONCE = 0,    /* activation and product in float32 */
  FFN_ROUND_STEPWISE = 1 /* round each projection, the activation and the product, as eager PyTorch does */
};

/* ---- The norm ---- */

enum {
  FFN_RMS_NORM = 0,
  FFN_LAYER_NORM = 1 /* takes the row's mean from x first */
};

/* x / sqrt(mean(x²) + epsilon) * (weight + offset) + bias along each row, in float32, and then rounded to the type of
 * x. With FFN_ROUND_STEPWISE, an RMS norm that has no offset also rounds before the weight, as Llama's does. */
typedef struct ffn_norm {
  uint32_t size;
  int32_t kind;                    /* FFN_RMS_NORM or FFN_LAYER_NORM */
  const ffn_weight *weight, *bias; /* optional, of length K and any type */
  float epsilon;                   /* zero is 1e-6, and -0.0f is none */
  float offset;                    /* Gemma's is 1; it needs a weight */
} ffn_norm;

/* ---- Operations ----
 * Weights have the type of x, or any quantised format. Biases are optional (NULL), and have x's type or float32. Where
 * x is float32, both may have any type. "Any type" is float32, float16 or bfloat16.
 *
 * A `norm` is optional, and is applied to x first. A `residual` is optional (all zeros), has the shape and type of out,
 * and is added last, before the one rounding. It may be x, and out may be the residual itself.
 *
 * `ids` are optional (all zeros) in ffn_linear and ffn_gated_linear, and make them one projection of ffn_moe. They are
 * [T, top_k], and every weight and bias then has experts. Row t * top_k + j of out meets expert ids[t][j], or is left
 * alone if there is none such. x has a row for each of the T tokens, or for each row of out. There is then no norm or
 * residual.
 *
 * ffn_OP_workspace does not look at data pointers, which may be NULL. Its answer also serves any call that differs
 * only in having fewer rows of x. */

/* out = activation(x weightᵀ + bias) + residual */
typedef struct ffn_linear_args {
  uint32_t size;
  uint32_t reserved; /* zero */
  ffn_matrix x;      /* [M, K] */
  const ffn_weight *weight, *bias;
  ffn_matrix out;                   /* [M, N], of any type */
  const ffn_activation *activation; /* NULL for none. It has no up_limit or up_offset, since there is no u. */
  const ffn_norm *norm;
  ffn_matrix residual;
  ffn_rounding rounding;
  uint32_t reserved_too; /* zero */
  ffn_matrix ids;
} ffn_linear_args;

FFN_API ffn_status ffn_linear(const ffn_context *context, const ffn_linear_args *args);
FFN_API ffn_status ffn_linear_workspace(const ffn_context *context, const ffn_linear_args *args, size_t *bytes);

/* out = activation(x gateᵀ + gate_bias) * (x upᵀ + up_bias) + residual */
typedef struct ffn_gated_linear_args {
  uint32_t size;
  ffn_rounding rounding;
  ffn_matrix x; /* [M, K] */
  const ffn_weight *gate, *up, *gate_bias, *up_bias;
  ffn_activation activation;
  ffn_matrix out; /* [M, N], of the type of x */
  const ffn_norm *norm;
  ffn_matrix residual;
  ffn_matrix ids;
} ffn_gated_linear_args;

FFN_API ffn_status ffn_gated_linear(const ffn_context *context, const ffn_gated_linear_args *args);
FFN_API ffn_status ffn_gated_linear_workspace(const ffn_context *context, const ffn_gated_linear_args *args,
                                              size_t *bytes);

/* out = scale · hidden downᵀ + down_bias + residual, where hidden has the type of x. It is the result of
 * ffn_gated_linear or, if gate is NULL, of ffn_linear with up and the activation. Where out is float32, down may be
 * too. On a CPU, values below 7.5e-37 that come from a very negative gate are zero in hidden. */
typedef struct ffn_mlp_args {
  uint32_t size;
  ffn_rounding rounding;
  ffn_matrix x; /* [M, K] */
  const ffn_weight *gate, *up, *down, *gate_bias, *up_bias, *down_bias;
  ffn_activation activation;
  ffn_matrix out; /* [M, rows of down], of any type. It may be x itself. */
  const ffn_norm *norm;
  ffn_matrix residual;
  float scale;       /* zero is 1, and -0.0f is zero */
  uint32_t reserved; /* zero */
} ffn_mlp_args;

FFN_API ffn_status ffn_mlp(const ffn_context *context, const ffn_mlp_args *args);
FFN_API ffn_status ffn_mlp_workspace(const ffn_context *context, const ffn_mlp_args *args, size_t *bytes);

enum { FFN_TRANSPOSE_A = 1, FFN_TRANSPOSE_B = 2 };

/* out = alpha a b + beta c, all row-major. With alpha = 0, a and b are not read. With beta = 0, c is ignored. */
typedef struct ffn_gemm_args {
  uint32_t size;
  uint32_t transpose; /* FFN_TRANSPOSE_A, FFN_TRANSPOSE_B, both or neither */
  ffn_matrix a;       /* [M, K]; [K, M] if transposed */
  ffn_matrix b;       /* [K, N]; [N, K] if transposed. Of the type of a. */
  ffn_matrix c;       /* [M, N], of any type */
  float alpha, beta;  /* alpha has no default: set it to 1 for a plain product */
  ffn_matrix out;     /* [M, N], of any type. It may be c itself. */
} ffn_gemm_args;

FFN_API ffn_status ffn_gemm(const ffn_context *context, const ffn_gemm_args *args);
FFN_API ffn_status ffn_gemm_workspace(const ffn_context *context, const ffn_gemm_args *args, size_t *bytes);

/* out = activation(gate) * up, for callers who keep their own matrix products. It needs no workspace today. */
typedef struct ffn_act_and_mul_args {
  uint32_t size;
  ffn_rounding rounding;
  ffn_matrix x; /* [M, 2N]: the gate half and then the up half */
  ffn_activation activation;
  int32_t interleaved; /* 1 if even columns are the gate and odd columns up */
  int32_t reserved;    /* zero */
  ffn_matrix out;      /* [M, N], of the type of x */
  ffn_matrix up;       /* optional (all zeros), [M, N] and of the type of x, which is then the gate alone */
} ffn_act_and_mul_args;

FFN_API ffn_status ffn_act_and_mul(const ffn_context *context, const ffn_act_and_mul_args *args);
FFN_API ffn_status ffn_act_and_mul_workspace(const ffn_context *context, const ffn_act_and_mul_args *args,
                                             size_t *bytes);

/* ---- Experts ----
 * Every weight and bias has the same number of experts. Offsets, counts and ids are on the call's device, and any
 * values in them are safe. */

enum { FFN_MAX_EXPERTS = 4096 };

/* out[i] = x[i] weight[e]ᵀ + bias[e] for each row i of group e. Groups may be empty and in any order, but may not
 * overlap, which a CPU checks. They are clamped to the rows that exist. Rows in no group are left alone. */
typedef struct ffn_grouped_linear_args {
  uint32_t size;
  uint32_t reserved; /* zero */
  ffn_matrix x;      /* [M, K], with M at most 2^29 */
  const ffn_weight *weight, *bias;
  ffn_matrix offsets; /* [1, E], where each group starts; without counts, [1, E + 1], with the end of the last */
  ffn_matrix counts;  /* [1, E], or all zeros for none */
  ffn_matrix out;     /* [M, N], of the type of x */
} ffn_grouped_linear_args;

FFN_API ffn_status ffn_grouped_linear(const ffn_context *context, const ffn_grouped_linear_args *args);
FFN_API ffn_status ffn_grouped_linear_workspace(const ffn_context *context, const ffn_grouped_linear_args *args,
                                                size_t *bytes);

enum { FFN_SOFTMAX = 0, FFN_SIGMOID = 1 };
enum {
  FFN_GROUP_TOP2 = 0, /* a group scores the sum of its two best, as in DeepSeek-V3 */
  FFN_GROUP_MAX = 1   /* or its best, as in DeepSeek-V2 */
};

/* Chooses each token's top_k experts, best first. Ties go to the lower id and NaN comes last, so ids are distinct and
 * in range for any input. */
typedef struct ffn_route_args {
  uint32_t size;
  int32_t scoring;        /* FFN_SOFTMAX or FFN_SIGMOID */
  ffn_matrix logits;      /* [M, E] */
  const ffn_weight *bias; /* optional, of length E and any type: added to the scores for choosing only */
  /* The experts form `groups` equal runs, and only the best `top_groups` are chosen from. Zero means 1. */
  int32_t groups, top_groups, group_scoring;
  int32_t renormalize; /* 1 to divide the chosen scores by their sum + 1e-20 */
  float scale;         /* of the weights. It has no default: set it to 1 for none. */
  int32_t reserved;    /* zero */
  ffn_matrix weights;  /* output: [M, top_k], float32 */
  ffn_matrix ids;      /* output: [M, top_k], int32 or int64 */
} ffn_route_args;

FFN_API ffn_status ffn_route(const ffn_context *context, const ffn_route_args *args);
FFN_API ffn_status ffn_route_workspace(const ffn_context *context, const ffn_route_args *args, size_t *bytes);

/* out[t] = Σ weights[t][j] · (expert ids[t][j]'s MLP of x[t]) + residual[t], summed in float32 in order of j. An id
 * outside [0, E) is skipped, and a repeated one counts twice. As in ffn_mlp, gate may be NULL. */
typedef struct ffn_moe_args {
  uint32_t size;
  ffn_rounding rounding;
  ffn_matrix x; /* [M, K] */
  const ffn_weight *gate, *up, *down, *gate_bias, *up_bias, *down_bias;
  ffn_activation activation;
  ffn_matrix ids;     /* [M, top_k], int32 or int64 */
  ffn_matrix weights; /* [M, top_k], float32 or of the type of x */
  ffn_matrix out;     /* [M, rows of down], of any type. It may be x itself. */
  ffn_matrix residual;
} ffn_moe_args;

FFN_API ffn_status ffn_moe(const ffn_context *context, const ffn_moe_args *args);
FFN_API ffn_status ffn_moe_workspace(const ffn_context *context, const ffn_moe_args *args, size_t *bytes);

/* A whole layer of experts: the norm, the router's product, ffn_route, ffn_moe, a shared expert and the residual. */
typedef struct ffn_moe_block_args {
  uint32_t size;
  ffn_rounding rounding;
  ffn_matrix x; /* [M, K] */
  const ffn_norm *norm;

  const ffn_weight *router, *router_bias; /* [E, K], and optionally [E]; both of any type */
  ffn_dtype logits_dtype;                 /* that their result is rounded to; zero is float32 */
  int32_t top_k;                          /* at least 1 */
  int32_t scoring, groups, top_groups, group_scoring, renormalize; /* as in ffn_route_args */
  float scale;                                                     /* likewise, but zero is 1 */
  const ffn_weight *score_bias;                                    /* its `bias` */

  const ffn_weight *gate, *up, *down, *gate_bias, *up_bias, *down_bias; /* as in ffn_moe_args */
  ffn_activation activation;

  /* Optional: a dense MLP with the same activation, whose result is added to every token's. */
  const ffn_weight *shared_expert_gate, *shared_expert_up, *shared_expert_down;
  const ffn_weight
      *shared_gate; /* optional, [1, K], of any type: that result is multiplied by sigmoid(x shared_gateᵀ) */

  ffn_matrix residual;
  ffn_matrix out; /* [M, rows of down], of any type. It may be x itself. */
} ffn_moe_block_args;

FFN_API ffn_status ffn_moe_block(const ffn_context *context, const ffn_moe_block_args *args);
FFN_API ffn_status ffn_moe_block_workspace(const ffn_context *context, const ffn_moe_block_args *args, size_t *bytes);

/* ---- Quantising ---- */

/* Writes the values of a weight of any format, one expert after another. */
typedef struct ffn_dequantize_args {
  uint32_t size;
  uint32_t reserved; /* zero */
  const ffn_weight *weight;
  ffn_matrix out; /* [experts * N, K], of any type */
} ffn_dequantize_args;

FFN_API ffn_status ffn_dequantize(const ffn_context *context, const ffn_dequantize_args *args);
FFN_API ffn_status ffn_dequantize_workspace(const ffn_context *context, const ffn_dequantize_args *args, size_t *bytes);

/* Rounds a weight to nearest, on a CPU. `out` describes the result as any other call will take it, and its `data` and
 * `scales` are written. Both lie as a checkpoint has them, and it has no other array. Its format is FFN_INT4, FFN_INT8,
 * FFN_FP8, FFN_MXFP4, FFN_Q8_0 or FFN_Q4_0. A value that is not finite, or too large for a float16 scale, is refused.
 */
typedef struct ffn_quantize_args {
  uint32_t size;
  uint32_t reserved;        /* zero */
  const ffn_weight *weight; /* of any type */
  const ffn_weight *out;    /* of the same shape */
} ffn_quantize_args;

FFN_API ffn_status ffn_quantize(const ffn_context *context, const ffn_quantize_args *args);
FFN_API ffn_status ffn_quantize_workspace(const ffn_context *context, const ffn_quantize_args *args, size_t *bytes);

/* ---- The Hadamard transform ---- */

enum { FFN_MAX_HADAMARD_LENGTH = 1 << 20 };

/* A rotated checkpoint works only with the family that it was made with. */
typedef int32_t ffn_hadamard_family;
enum { FFN_FAMILY_FHT = 0, /* the fast-hadamard-transform package's */ FFN_FAMILY_QUAROT = 1 };

/* out = scale · (M ⊗ S) x for each run of K · P elements, where M is K × K and S is Sylvester's matrix of order P, a
 * power of two. A length that has no such form is refused, never padded. */
typedef struct ffn_hadamard_args {
  uint32_t size;
  ffn_hadamard_family family; /* decides K and M */
  ffn_matrix x;
  float scale;              /* has no default: 1 / sqrt(K · P) makes the transform a rotation */
  int32_t transpose;        /* 1 to use Mᵀ, as the inverse and the gradient do */
  int64_t block;            /* the length of a run; 0 for the whole row */
  int64_t order;            /* forces K; 0 leaves it to the family */
  const ffn_weight *matrix; /* optional: M itself, of any type and values, up to 256 × 256 */
  ffn_matrix out;           /* of the shape and type of x. It may be x itself. */
} ffn_hadamard_args;

FFN_API ffn_status ffn_hadamard(const ffn_context *context, const ffn_hadamard_args *args);
FFN_API ffn_status ffn_hadamard_workspace(const ffn_context *context, const ffn_hadamard_args *args, size_t *bytes);

/* ---- What is present ---- */

/* The version of the library that was loaded, to compare with FFN_VERSION. */
FFN_API const char *ffn_version(void);

/* Which GPUs this build has kernels for, or why it has none, in words for people: "with CUDA 13.0 for sm_90". */
FFN_API const char *ffn_build_description(void);

typedef struct ffn_device_info {
  uint32_t size;
  ffn_tier tier; /* the highest that the hardware, this build and context.max_tier allow */
  int64_t cores; /* threads that a large call would use, or multiprocessors */
  char name[128];
} ffn_device_info;

/* Describes the context's device. If it is absent, returns FFN_NO_DEVICE and ffn_last_error() says why. Like any
 * CUDA call, asking about a GPU starts its driver, which a child that is forked afterwards cannot use. */
FFN_API ffn_status ffn_describe_device(const ffn_context *context, ffn_device_info *info);

/* "avx2", "sm90" and so on; NULL for a value that is no tier. */
FFN_API const char *ffn_tier_name(ffn_tier tier);

/* The smallest piece of an array of some type: one element, or a pack of a quantised format. */
typedef struct ffn_pack {
  int32_t rows, columns, bytes;
} ffn_pack;

enum { FFN_DTYPE_LIMIT = 512 }; /* every ffn_dtype is below it */

/* "float32", "int64", "q4_k" and so on; NULL for a value that is no type. `pack` may be NULL. */
FFN_API const char *ffn_dtype_name(ffn_dtype dtype, ffn_pack *pack);

/* "silu" and so on, for FFN_SILU and the constants that follow it; NULL past the last. `defaults` may be NULL. It gets
 * what the constant stands for: a function that is made from no other, and the values for the fields left at zero. */
FFN_API const char *ffn_activation_name(int32_t function, ffn_activation *defaults);

/* The name of this build's kernel number `index`, or NULL past the last. `tier` may be NULL. Names are for people and
 * tests, and may change between versions. */
FFN_API const char *ffn_kernel_name(int32_t index, ffn_tier *tier);

#ifdef __cplusplus
}
#endif

#endif
