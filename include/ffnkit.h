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
 * - Arguments are checked before anything is written. An output may not overlap an input or the workspace.
 * - Sums are float32 throughout. The same input, build and device give the same bits at any thread count, and
 *   whatever the threads' rounding and flush-to-zero modes.
 * - Any thread may call any function at any time. On a GPU a call only queues work, and may be captured in a graph.
 */
#ifndef FFNKIT_H
#define FFNKIT_H

#include <stddef.h>
#include <stdint.h>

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
enum { FFN_STACK_BYTES = 24 << 10 };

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
  FFN_BATCH_INVARIANT = 2
};

/* Calls task(begin, end, task_data) on ranges that cover [0, count) once, and returns when all have finished.
 * The ranges may run at once or one after another. */
typedef void (*ffn_task)(int64_t begin, int64_t end, void *task_data);
typedef void (*ffn_parallel_for)(void *user_data, int64_t count, ffn_task task, void *task_data);

/* The caller owns it. NULL stands for the CPU with defaults. */
typedef struct ffn_context {
  uint32_t size;
  uint32_t flags; /* FFN_CONSTANT_WEIGHTS, FFN_BATCH_INVARIANT */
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
  FFN_INT32 = 4, /* these two are for ids, offsets and counts only */
  FFN_INT64 = 5
};

/* Activations, one token a row. Element (i, j) is data[i * row_stride + j]. Inputs are only read. */
typedef struct ffn_matrix {
  void *data;
  ffn_dtype dtype;
  int32_t reserved; /* zero */
  int64_t rows, columns, row_stride;
} ffn_matrix;

/* A logical [experts, N, K] as in nn.Linear, read where it lies: element (e, n, k) is
 * data[e * expert_stride + n * row_stride + k * column_stride]. A bias is a weight with one column. */
typedef struct ffn_weight {
  uint32_t size;
  ffn_dtype dtype;
  const void *data;
  int64_t experts; /* 0 or 1 in a dense layer */
  int64_t rows;    /* N, the outputs */
  int64_t columns; /* K, the inputs */
  int64_t expert_stride, row_stride, column_stride;
} ffn_weight;

static inline ffn_matrix ffn_dense_matrix(const void *data, ffn_dtype dtype, int64_t rows, int64_t columns) {
  const ffn_matrix matrix = {(void *)(uintptr_t)data, dtype, 0, rows, columns, columns};
  return matrix;
}

static inline ffn_weight ffn_dense_weight(const void *data, ffn_dtype dtype, int64_t rows, int64_t columns) {
  const ffn_weight weight = {sizeof(ffn_weight), dtype, data, 1, rows, columns, 0, columns, 1};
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

/* ---- Operations ----
 * Weights have the type of x. Biases are optional (NULL), and have that type or float32. "Any type" is float32,
 * float16 or bfloat16.
 *
 * ffn_OP_workspace does not look at data pointers, which may be NULL. Its answer also serves any call that differs
 * only in having fewer rows of x. */

/* out = x weightᵀ + bias */
typedef struct ffn_linear_args {
  uint32_t size;
  uint32_t reserved; /* zero */
  ffn_matrix x;      /* [M, K] */
  const ffn_weight *weight, *bias;
  ffn_matrix out; /* [M, N], of any type */
} ffn_linear_args;

FFN_API ffn_status ffn_linear(const ffn_context *context, const ffn_linear_args *args);
FFN_API ffn_status ffn_linear_workspace(const ffn_context *context, const ffn_linear_args *args, size_t *bytes);

/* out = activation(x gateᵀ + gate_bias) * (x upᵀ + up_bias) */
typedef struct ffn_gated_linear_args {
  uint32_t size;
  ffn_rounding rounding;
  ffn_matrix x; /* [M, K] */
  const ffn_weight *gate, *up, *gate_bias, *up_bias;
  ffn_activation activation;
  ffn_matrix out; /* [M, N], of the type of x */
} ffn_gated_linear_args;

FFN_API ffn_status ffn_gated_linear(const ffn_context *context, const ffn_gated_linear_args *args);
FFN_API ffn_status ffn_gated_linear_workspace(const ffn_context *context, const ffn_gated_linear_args *args,
                                              size_t *bytes);

/* out = hidden downᵀ + down_bias, where hidden is the result of ffn_gated_linear. */
typedef struct ffn_mlp_args {
  uint32_t size;
  ffn_rounding rounding;
  ffn_matrix x; /* [M, K] */
  const ffn_weight *gate, *up, *down, *gate_bias, *up_bias, *down_bias;
  ffn_activation activation;
  ffn_matrix out; /* [M, rows of down], of the type of x */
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

/* out[t] = Σ weights[t][j] · (expert ids[t][j]'s MLP of x[t]), summed in float32 in order of j. An id outside [0, E) is
 * skipped, and a repeated one counts twice. */
typedef struct ffn_moe_args {
  uint32_t size;
  ffn_rounding rounding;
  ffn_matrix x; /* [M, K] */
  const ffn_weight *gate, *up, *down, *gate_bias, *up_bias, *down_bias;
  ffn_activation activation;
  ffn_matrix ids;     /* [M, top_k], int32 or int64 */
  ffn_matrix weights; /* [M, top_k], float32 or of the type of x */
  ffn_matrix out;     /* [M, rows of down], of the type of x */
} ffn_moe_args;

FFN_API ffn_status ffn_moe(const ffn_context *context, const ffn_moe_args *args);
FFN_API ffn_status ffn_moe_workspace(const ffn_context *context, const ffn_moe_args *args, size_t *bytes);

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

/* "float32", "int64" and so on; NULL for a value that is no type. `bits`, of one element, may be NULL. */
FFN_API const char *ffn_dtype_name(ffn_dtype dtype, int32_t *bits);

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
