#include "gpu/hadamard/plan.h"
#include "gpu/hadamard/parameters.h"
#include "gpu/runtime/launch.h"

enum {
  // Elements in a tile, unless one run is longer. A larger M gives a warp more to do for each strip, and needs more
  // strips to occupy them all.
  PLAIN_TILE = 4096,
  SMALL_ORDER_TILE = 8192,
  LARGE_ORDER_TILE = 24576,
  SMALL_ORDER = 32,
  LONG_RUN = 32768,  // from which a multiprocessor has room for only one block
  THREAD_ELEMENTS = 64,
  ONE_PASS_BITS = 9,
  MOST_SLICE_BITS = 3,  // with more slices, reading the run for each is slower than spilling it
  MOST_CLUSTER_BITS = 1,
  MAX_SPILLED_BYTES = 256 << 20,
  PORTABLE_SHARED_BYTES = 64 << 10,
};

// The portable tier keeps to what sm_75 and AMD's chips have, so that forcing it on another GPU tests their plans.
static int shared_limit(const ffn_context *context) {
  const int bytes = ffn_gpu_facts_of(context)->shared_bytes;
  return context->max_tier == FFN_TIER_PORTABLE ? (int)ffn_min(bytes, PORTABLE_SHARED_BYTES) : bytes;
}

bool ffn_hadamard_is_aligned(const ffn_transform *job) {
  return ((uintptr_t)job->x | (uintptr_t)job->out) % 16 == 0 &&
         (job->x_stride | job->out_stride) * ffn_dtype_bytes(job->dtype) % 16 == 0;
}

static int matrix_bytes(const ffn_transform *job, bool as_fragments) {
  const int64_t side = as_fragments ? ffn_round_up(job->order, 16) : 0;
  return ffn_has_matrix(job) ? (int)(ffn_round_up(sizeof(ffn_signs), 16) + 2 * side * side) : 0;
}

static int tile_runs(const ffn_context *context, const ffn_transform *job) {
  // An element takes 7 bytes at most, staged and widened.
  const int64_t room = (shared_limit(context) - matrix_bytes(job, true)) / 7;
  const int64_t elements = !ffn_has_matrix(job)        ? PLAIN_TILE
                           : job->order <= SMALL_ORDER ? SMALL_ORDER_TILE
                                                       : ffn_max(ffn_min(LARGE_ORDER_TILE, room), PLAIN_TILE);
  return (int)ffn_max(elements / ffn_run_length(job), 1);
}

static int tile_elements(const ffn_context *context, const ffn_transform *job) {
  return tile_runs(context, job) * ffn_run_length(job);
}

static int64_t tile_bytes(const ffn_context *context, const ffn_transform *job) {
  return ffn_padded_index((int)ffn_round_up(tile_elements(context, job), FFN_HADAMARD_SPAN)) * (int64_t)sizeof(float);
}

// Whether tensor cores would apply M, given aligned operands. A caller's matrix of another type would be rounded.
static bool suits_tensor_cores(const ffn_context *context, const ffn_transform *job) {
  return context->max_tier >= FFN_TIER_SM80 && job->dtype != FFN_FLOAT32 && job->bits >= FFN_LOAD_PRODUCTS &&
         (job->signs || job->matrix_dtype == job->dtype) && matrix_bytes(job, true) <= shared_limit(context);
}

static bool fits(const ffn_context *context, const ffn_transform *job) {
  return matrix_bytes(job, suits_tensor_cores(context, job)) + tile_bytes(context, job) <= shared_limit(context);
}

// Blocks that have a tile's room in the workspace, or 0 if a tile fits shared memory.
static int64_t spilling_blocks(const ffn_context *context, const ffn_transform *job) {
  if (fits(context, job)) return 0;
  return ffn_min(ffn_min(job->m * job->runs_per_row, ffn_gpu_facts_of(context)->multiprocessors),
                 MAX_SPILLED_BYTES / tile_bytes(context, job));
}

int64_t ffn_hadamard_workspace_bytes(const ffn_context *context, const ffn_transform *job) {
  return spilling_blocks(context, job) * tile_bytes(context, job);
}

static ffn_hadamard_load load_for(const ffn_context *context, const ffn_transform *job) {
  if (!ffn_hadamard_is_aligned(job) || job->bits < FFN_LOAD_VECTORS) return FFN_LOAD_ELEMENTS;
  return suits_tensor_cores(context, job) ? FFN_LOAD_PRODUCTS : FFN_LOAD_VECTORS;
}

static ffn_transform slice_of(ffn_transform job, int slice_bits) {
  job.bits -= slice_bits;
  job.runs_per_row <<= slice_bits;
  return job;
}

// Zero if the run fits, or if no slices would serve.
static int choose_slice_bits(const ffn_context *context, const ffn_transform *job) {
  const ffn_hadamard_load load = load_for(context, job);
  for (int bits = 0; load != FFN_LOAD_ELEMENTS && bits <= ffn_min(MOST_SLICE_BITS, job->bits - (int)load); bits++) {
    const ffn_transform slice = slice_of(*job, bits);
    if (fits(context, &slice)) return tile_runs(context, &slice) == 1 ? bits : 0;
  }
  return 0;
}

// Short-lived blocks of the plain transform hide each other's loads. Others need their input staged, if it fits.
static int staging_bytes(const ffn_context *context, const ffn_transform *job, ffn_hadamard_load load) {
  const int64_t bytes = 2 * (int64_t)tile_elements(context, job);
  const bool wanted = load == FFN_LOAD_PRODUCTS || (load == FFN_LOAD_VECTORS && ffn_run_length(job) >= LONG_RUN &&
                                                    job->dtype != FFN_FLOAT32 && context->max_tier >= FFN_TIER_SM80);
  const int64_t total = tile_bytes(context, job) + bytes + matrix_bytes(job, load == FFN_LOAD_PRODUCTS);
  return wanted && total <= shared_limit(context) ? (int)bytes : 0;
}

static ffn_hadamard_room room_for(const ffn_context *context, const ffn_transform *job) {
  const int slice_bits = choose_slice_bits(context, job);
  if (!slice_bits) return fits(context, job) ? FFN_RUN_FITS : FFN_RUN_SPILLS;
  const ffn_transform slice = slice_of(*job, slice_bits);
  const void *any_kernel = ffn_hadamard_kernel(job->dtype, FFN_LOAD_VECTORS, FFN_RUN_FITS);
  const bool has_clusters =
      slice_bits <= MOST_CLUSTER_BITS && 1 << slice_bits <= ffn_gpu_largest_cluster(context, any_kernel);
  return has_clusters && staging_bytes(context, &slice, load_for(context, job)) ? FFN_RUN_IN_A_CLUSTER
                                                                                : FFN_RUN_IN_SLICES;
}

bool ffn_hadamard_needs_sm80(const ffn_context *context, const ffn_transform *job) {
  const ffn_hadamard_load load = load_for(context, job);
  return load == FFN_LOAD_PRODUCTS || staging_bytes(context, job, load) ||
         room_for(context, job) == FFN_RUN_IN_A_CLUSTER;
}

// Shares the bits among the passes.
static ffn_hadamard_plan plan_passes(const ffn_context *context, const ffn_transform *job, ffn_hadamard_load load) {
  ffn_hadamard_plan plan = {.tile_runs = tile_runs(context, job)};
  plan.tiles = ffn_ceil_div(job->m * job->runs_per_row, plan.tile_runs);
  plan.slab = (int)ffn_round_up(ffn_ceil_div(plan.tile_runs * ffn_run_length(job), 8), 8);
  const bool plain_vectors = load == FFN_LOAD_VECTORS && !ffn_has_matrix(job);
  while (plain_vectors && plan.slab << plan.top_bits < 1 << job->bits) plan.top_bits++;
  plan.tile_floats = (int)(tile_bytes(context, job) / (int64_t)sizeof(float));
  return plan;
}

static const void *kernel_for(const ffn_transform *job, const ffn_hadamard_plan *plan, ffn_hadamard_load load,
                              ffn_hadamard_room room) {
  if (load != FFN_LOAD_PRODUCTS && !plan->staging_bytes) return ffn_hadamard_kernel(job->dtype, load, room);
#if FFN_NVIDIA
  return ffn_hadamard_kernel_sm80(job->dtype, load, plan->staging_bytes, room);
#else
  return NULL;  // no other GPU has the tier
#endif
}

ffn_status ffn_run_hadamard(const ffn_context *context, const char *name, const ffn_transform *whole, void *workspace) {
  static const ffn_signs no_signs;
  const ffn_hadamard_load load = load_for(context, whole);
  const int64_t spilling = spilling_blocks(context, whole);
  const int slice_bits = choose_slice_bits(context, whole);
  const ffn_hadamard_room room = room_for(context, whole);
  const ffn_transform slice = slice_of(*whole, slice_bits), *job = &slice;
  ffn_hadamard_plan plan = plan_passes(context, job, load);
  plan.slice_bits = slice_bits;
  plan.tiles >>= slice_bits;
  plan.spilled_tiles = workspace;
  plan.staging_bytes = spilling && room != FFN_RUN_IN_A_CLUSTER ? 0 : staging_bytes(context, job, load);
  plan.swizzle = plan.staging_bytes && load == FFN_LOAD_PRODUCTS && job->bits >= 6 ? 48 : 0;
  plan.prefetches = load != FFN_LOAD_ELEMENTS && ffn_run_length(job) < LONG_RUN;

  const int shared_bytes = (room == FFN_RUN_SPILLS ? 0 : (int)tile_bytes(context, job)) + plan.staging_bytes +
                           matrix_bytes(job, load == FFN_LOAD_PRODUCTS);
  const bool alone = spilling || 2 * shared_bytes > shared_limit(context);  // on its multiprocessor
  const int64_t wanted = ffn_ceil_div(tile_elements(context, job), THREAD_ELEMENTS);
  const int64_t threads = ffn_round_up(wanted, wanted > 64 ? 128 : 64);
  ffn_gpu_launch launch = {
      .name = name,
      .kernel = kernel_for(job, &plan, load, room),
      .threads = alone ? FFN_HADAMARD_MAX_THREADS : (int)ffn_min(threads, FFN_HADAMARD_MAX_THREADS),
      .shared_bytes = shared_bytes,
      .overlaps = true};
  const int64_t resident =
      spilling ? ffn_min(spilling, ffn_gpu_multiprocessors(context)) : ffn_gpu_resident_blocks(context, &launch);
  // A block stays only if it has something to keep, since blocks that come and go even out the multiprocessors.
  const bool persistent = spilling || plan.staging_bytes || ffn_has_matrix(job);
  launch.blocks = ffn_min(plan.tiles, persistent ? resident * (alone ? 1 : 2) : INT32_MAX);
  plan.ahead = (int)(persistent ? launch.blocks : resident);
  if (room == FFN_RUN_IN_A_CLUSTER) {
    launch.cluster = 1 << slice_bits;
    launch.blocks = launch.cluster * ffn_min(plan.tiles, ffn_max(ffn_gpu_multiprocessors(context) / launch.cluster, 1));
  }
  plan.one_pass = job->bits <= ONE_PASS_BITS;
  return ffn_gpu_start(context, &launch, (const void *[]){job, &plan, job->signs ? job->signs : &no_signs});
}
