#include "bench/fit/measure.h"

#include <math.h>

#include "core/backend.h"
#include "gpu/device/caching.h"
#include "gpu/wgmma/given_shape.h"
#include "harness/buffer.h"

enum { CHAIN = 6, REPLAYS = 2, CACHED_PRODUCTS = 600, WEIGHT_BYTES = 2000 << 20, ROW_BYTES = 256 << 20 };
enum { GATED = 1, TRANSPOSED = 2, ACTIVATED = 4 };
static const double HOPELESS = 1.6;  // times the best estimate
static const int64_t token_counts[] = {17, 48, 96, 160, 256, 400, 704, 1024, 2048, 4099};

#define MODEL(name, hidden, intermediate, activation, experts, top_k) {hidden, intermediate, experts},
static const struct {
  int64_t hidden, intermediate, experts;
} models[] = {
#include "bench/models.inc"
};

typedef struct {
  ffn_context context;
  ffn_wgmma_chip chip;
  char *weights, *x, *out, *workspace;
  int64_t next_weights;  // they rotate, so that no cache holds them
  cudaEvent_t start, end;
  timed_product *current;
  double best_estimate;
} bench;

// The power that the tensor cores draw, and so their clock, depends on the values.
static char *random_bfloat16(int64_t bytes) {
  static uint16_t block[1 << 20];
  uint32_t state = 1;
  for (int i = 0; i < FFN_COUNT(block); i++) {
    state = state * 1664525 + 1013904223;
    block[i] = (uint16_t)ffn_to_bfloat16((float)(int32_t)state * 0x1p-33F);
  }
  char *memory = NULL;
  cuda_or_die(cudaMalloc((void **)&memory, (size_t)bytes));
  for (int64_t at = 0; at < bytes; at += sizeof block)
    cuda_or_die(cudaMemcpy(memory + at, block, sizeof block, cudaMemcpyDefault));
  return memory;
}

static void launch(bench *b, const ffn_wgmma_shape *shape) {
  ffn_product product = b->current->product;
  const int64_t bytes = ffn_weight_bytes(&product);
  if (!product.constant_weights || b->next_weights + bytes > WEIGHT_BYTES) b->next_weights = 0;
  product.weight[0].data = b->weights + b->next_weights;
  product.weight[1].data = b->weights + b->next_weights + bytes / 2;
  b->next_weights += bytes;
  if (ffn_launch_wgmma(&b->context, "sm90_wgmma", &product, &b->chip, *shape, b->workspace))
    die("%s", ffn_last_error());
}

// Each replay is a graph of its own, with other weights.
static double time_chain(bench *b, const ffn_wgmma_shape *shape) {
  cudaStream_t stream = b->context.stream;
  cudaGraph_t graph = NULL;
  cudaGraphExec_t replay = NULL;
  cuda_or_die(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  launch(b, shape);  // which hides the graph's own start
  cuda_or_die(cudaEventRecordWithFlags(b->start, stream, cudaEventRecordExternal));
  for (int i = 0; i < CHAIN; i++) launch(b, shape);
  cuda_or_die(cudaEventRecordWithFlags(b->end, stream, cudaEventRecordExternal));
  cuda_or_die(cudaStreamEndCapture(stream, &graph));
  cuda_or_die(cudaGraphInstantiate(&replay, graph, 0));
  cuda_or_die(cudaGraphLaunch(replay, stream));
  cuda_or_die(cudaStreamSynchronize(stream));
  float milliseconds = 0;
  cuda_or_die(cudaEventElapsedTime(&milliseconds, b->start, b->end));
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
  return 1e3 * milliseconds / CHAIN;
}

static void time_shape(void *user_data, const ffn_wgmma_shape *shape) {
  bench *b = user_data;
  timed_product *timed = b->current;
  const double estimate =
      ffn_wgmma_microseconds(ffn_wgmma_costs_for(&timed->product), &b->chip, &timed->product, shape);
  const double launch_time = ffn_wgmma_costs_for(&timed->product)->launch_us;
  if (estimate - launch_time > HOPELESS * (b->best_estimate - launch_time)) return;
  if (timed->count == MAX_SHAPES) die("expected at most %d shapes", MAX_SHAPES);
  double best = INFINITY;
  for (int i = 0; i < REPLAYS; i++) best = fmin(best, time_chain(b, shape));
  timed->shapes[timed->count] = *shape;
  timed->microseconds[timed->count++] = best;
}

static void time_product(bench *b, timed_product *timed, int64_t m, int64_t n, int64_t k, int options) {
  const bool gated = options & GATED, transposed = options & TRANSPOSED;
  const ffn_weight_view weight = {
      .format = ffn_format_of(FFN_BFLOAT16), .row_stride = transposed ? 1 : k, .column_stride = transposed ? n : 1};
  timed->count = 0;
  timed->product = (ffn_product){.m = m,
                                 .n = n,
                                 .k = k,
                                 .x_dtype = FFN_BFLOAT16,
                                 .paired = gated,
                                 .activates = options & (GATED | ACTIVATED),
                                 .constant_weights = b->context.flags & FFN_CONSTANT_WEIGHTS,
                                 .has_model_weights = b->context.flags & FFN_CONSTANT_WEIGHTS,
                                 .x = {b->x, k, 1},
                                 .weight = {weight, weight},
                                 .groups.rows_per_x = 1,
                                 .alpha = 1,
                                 .gate = {.function = gated ? FFN_FUNCTION_SILU : FFN_FUNCTION_GELU, .plain = true},
                                 .out_dtype = FFN_BFLOAT16,
                                 .out = b->out,
                                 .out_stride = n};
  const ffn_tile_layout layout = ffn_tile_layout_of(&timed->product);
  const ffn_wgmma_shape chosen = ffn_wgmma_choose_shape(&b->chip, &timed->product, layout);
  b->current = timed;
  b->best_estimate = ffn_wgmma_microseconds(ffn_wgmma_costs_for(&timed->product), &b->chip, &timed->product, &chosen);
  ffn_wgmma_each_shape(&b->chip, &timed->product, layout, time_shape, b);
}

static void time_models(bench *b, timings *all) {
  for (int i = 0; i < FFN_COUNT(models); i++)
    for (int j = 0; j < FFN_COUNT(token_counts) && !models[i].experts; j++) {
      time_product(b, &all->products[all->count++], token_counts[j], models[i].intermediate, models[i].hidden, GATED);
      time_product(b, &all->products[all->count++], token_counts[j], models[i].hidden, models[i].intermediate, 0);
    }
}

static double next_fraction(uint32_t *state) {
  *state = *state * 1664525 + 1013904223;
  return *state * 0x1p-32;
}

// Evenly in the logarithm. Half of them are whole lines of the cache.
static int64_t draw_size(uint32_t *state, double least, double most) {
  const int64_t size = (int64_t)(least * pow(most / least, next_fraction(state)));
  return ffn_round_up(size, next_fraction(state) < 0.5 ? FFN_TILE_DEPTH : FFN_CHUNK_ELEMENTS);
}

static void time_random_sizes(bench *b, timings *all) {
  const double most_work = 7e10;
  uint32_t state = 1;
  while (all->count < CACHED_PRODUCTS) {
    const int64_t m = draw_size(&state, 16, 8192), n = draw_size(&state, 16, 32768), k = draw_size(&state, 48, 32768);
    const double kind = next_fraction(&state);
    const int epilogue = kind < 0.25 ? GATED : kind < 0.4 ? ACTIVATED : 0;
    const int options = epilogue | (next_fraction(&state) < 0.35 ? TRANSPOSED : 0);
    const bool is_cached = n * k * FFN_OPERAND_BYTES * (options & GATED ? 2 : 1) <= FFN_MOST_CACHED_BYTES;
    const bool fits = m * ffn_max(n, k) * FFN_OPERAND_BYTES <= ROW_BYTES && (double)(m * n * k) <= most_work;
    if (is_cached && fits) time_product(b, &all->products[all->count++], m, n, k, options);
  }
}

timings measure_all(bool cached) {
  bench b = {
      .context = {.size = sizeof b.context, .device = FFN_DEVICE_GPU, .flags = cached ? 0 : FFN_CONSTANT_WEIGHTS}};
  if (ffn_gpu_backend.resolve(&b.context)) die("%s", ffn_last_error());
  if (b.context.max_tier != FFN_TIER_SM90) die("expected a Hopper GPU");
  cuda_or_die(cudaStreamCreate((cudaStream_t *)&b.context.stream));
  cuda_or_die(cudaEventCreate(&b.start));
  cuda_or_die(cudaEventCreate(&b.end));
  b.weights = random_bfloat16(WEIGHT_BYTES);
  b.x = random_bfloat16(ROW_BYTES);
  b.out = random_bfloat16(ROW_BYTES);
  b.workspace = random_bfloat16(ROW_BYTES);
  void *previous = NULL;
  if (ffn_gpu_backend.enter(&b.context, &previous)) die("%s", ffn_last_error());
  b.chip = ffn_wgmma_chip_of(&b.context);

  const size_t most = cached ? CACHED_PRODUCTS : 2 * FFN_COUNT(models) * FFN_COUNT(token_counts);
  timings all = {b.chip, 0, allocate_or_die(sizeof(timed_product) * most)};
  (cached ? time_random_sizes : time_models)(&b, &all);
  ffn_gpu_backend.leave(previous);
  return all;
}
