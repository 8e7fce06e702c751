#include "bench/timing.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "harness/quantized.h"
#include "harness/routing.h"

enum { MAX_COPIES = 256, ROUTINGS = 16, MAX_SAMPLES = 8192 };
static const double COLD_BYTES = 600e6;

double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static bool is_product(const problem_spec *s) {
  return s->op != OP_ACT_AND_MUL && s->op != OP_ROUTE && s->op != OP_HADAMARD;
}

// Of one expert.
static double weight_count(const problem_spec *s) {
  return (double)s->n * (double)s->k * (1 + problem_has_pair(s) + problem_has_down(s));
}

double operation_count(const problem_spec *s) {
  const int64_t experts = problem_mixes(s) ? s->top_k + (s->shared_n > 0) : 1;
  return is_product(s) ? 2 * (double)s->m * (double)experts * weight_count(s) : 0;
}

// A block chooses for itself, and a random router chooses evenly.
static double experts_used(const problem *p) {
  const double experts = (double)p->spec.experts;
  if (p->spec.op == OP_MOE_BLOCK) return experts * (1 - pow(1 - (double)p->spec.top_k / experts, (double)p->spec.m));
  return p->spec.experts ? (double)routing_experts_used(p) : 1;
}

double streamed_bytes(const rotation *r) {
  const problem *p = r->copies;
  if (!is_product(&p->spec)) return (double)(p->buffers[X].bytes + p->buffers[OUT].bytes);
  double experts = 0;
  for (int i = 0; i < r->count; i++) experts += experts_used(&r->copies[i]);
  double bytes = 0, of_block = 0;
  for (role weight = ROUTER; weight <= SHARED_GATE; weight++) of_block += (double)p->buffers[weight].bytes;
  for (role weight = GATE; weight <= DOWN; weight++) {
    const tensor *t = &p->tensors[weight];
    bytes += problem_is_quantized(p, weight) ? quantized_bytes(p, weight)
                                             : (double)(t->rows * t->columns * element_bytes(t->dtype));
  }
  return experts / r->count * bytes + of_block;
}

enum { PART_BUFFERS = 3 * PART_COUNT, WEIGHT_BUFFERS = PART_BUFFERS + 6 };

// Numbers every buffer that may hold a large weight or a part of one.
static buffer *weight_buffer(problem *p, int index) {
  if (index < PART_BUFFERS) return &p->quantized[GATE + index % 3].buffers[index / 3];
  return &p->buffers[(index < PART_BUFFERS + 3 ? GATE : SHARED_EXPERT_GATE) + index % 3];
}

// What decides a layer's choices. Each copy draws it anew.
static role routing_role(const problem_spec *s) { return s->op == OP_MOE ? IDS : ROUTER; }

rotation rotation_new(const problem *p) {
  double bytes = 0;
  problem original = *p;
  for (int i = 0; i < WEIGHT_BUFFERS; i++) bytes += (double)weight_buffer(&original, i)->bytes;
  rotation r = {.weight_sets = is_product(&p->spec) ? (int)fmin(COLD_BYTES / bytes + 1, MAX_COPIES) : 1};
  r.count = problem_mixes(&p->spec) ? (ROUTINGS + r.weight_sets - 1) / r.weight_sets * r.weight_sets : r.weight_sets;
  r.copies = allocate_or_die((size_t)r.count * sizeof *r.copies);
  for (int i = 0; i < r.count; i++) {
    problem *copy = &r.copies[i];
    *copy = i < r.weight_sets ? *p : r.copies[i % r.weight_sets];
    for (int j = 0; i > 0 && i < r.weight_sets && j < WEIGHT_BUFFERS; j++)
      if (weight_buffer(copy, j)->data) *weight_buffer(copy, j) = buffer_clone(weight_buffer(copy, j));
    if (!problem_mixes(&p->spec)) continue;
    buffer *routing = &copy->buffers[routing_role(&p->spec)];
    *routing = buffer_new(routing->device, routing->bytes);
    problem_draw_routing(copy, (uint64_t)i);
    buffer_upload(routing);
  }
  return r;
}

void rotation_free(rotation *r) {
  for (int i = 1; i < r->weight_sets; i++)
    for (int j = 0; j < WEIGHT_BUFFERS; j++) buffer_free(weight_buffer(&r->copies[i], j));
  for (int i = 0; i < r->count && problem_mixes(&r->copies->spec); i++)
    buffer_free(&r->copies[i].buffers[routing_role(&r->copies->spec)]);
  free(r->copies);
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *samples, int count) {
  qsort(samples, (size_t)count, sizeof *samples, ascending);
  return samples[count / 2];
}

static void call(const rotation *r, const ffn_context *context, int number) {
  if (problem_run(&r->copies[number % r->count], context)) die("%s", ffn_last_error());
}

#if HAS_GPU
static double gpu_microseconds(const rotation *r, ffn_context context, double seconds) {
  enum { REPLAYS = 9, FEW_TOKENS = 128, LONG_CHAIN = 24, SHORT_CHAIN = 4 };
  // A long chain of large products would measure the power limit.
  const int calls = r->copies->spec.m <= FEW_TOKENS ? (LONG_CHAIN + r->count - 1) / r->count * r->count : SHORT_CHAIN;
  cudaStream_t stream = NULL;
  cudaGraph_t graph = NULL;
  cudaGraphExec_t replay = NULL;
  cudaEvent_t start = NULL, end = NULL;
  cuda_or_die(cudaStreamCreate(&stream));
  cuda_or_die(cudaEventCreate(&start));
  cuda_or_die(cudaEventCreate(&end));
  context.stream = stream;
  cuda_or_die(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int i = 0; i < calls; i++) call(r, &context, i);
  cuda_or_die(cudaStreamEndCapture(stream, &graph));
  cuda_or_die(cudaGraphInstantiate(&replay, graph, 0));

  nanosleep(&(struct timespec){.tv_nsec = (long)(fmin(seconds, 1) * 2e8)}, NULL);  // lets the chip cool
  double samples[REPLAYS];
  for (int i = 0; i < REPLAYS; i++) {
    float milliseconds = 0;
    cuda_or_die(cudaEventRecord(start, stream));
    cuda_or_die(cudaGraphLaunch(replay, stream));
    cuda_or_die(cudaEventRecord(end, stream));
    cuda_or_die(cudaEventSynchronize(end));
    cuda_or_die(cudaEventElapsedTime(&milliseconds, start, end));
    samples[i] = 1e3 * milliseconds / calls;
  }
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
  cudaEventDestroy(start);
  cudaEventDestroy(end);
  cudaStreamDestroy(stream);
  return median(samples, REPLAYS);
}
#endif

double rotation_microseconds(const rotation *r, const ffn_context *context, double seconds) {
#if HAS_GPU
  if (context->device == FFN_DEVICE_GPU) return gpu_microseconds(r, *context, seconds);
#endif
  static double samples[MAX_SAMPLES];
  const double deadline = seconds_now() + seconds;
  int count = 0;
  for (; count < 3 || (count < MAX_SAMPLES && seconds_now() < deadline); count++) {
    const double start = seconds_now();
    call(r, context, count + 1);
    samples[count] = 1e6 * (seconds_now() - start);
  }
  return median(samples, count);
}
