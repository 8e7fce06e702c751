// The CUDA contexts and GPUs that a call may meet: none yet, part of a GPU, one that was reset, one without pools.
#include <cudaTypedefs.h>
#include <pthread.h>
#include <string.h>

#include "gpu/runtime/device.h"
#include "tests/c/test.h"

static void *driver_function(const char *name, unsigned version) {
  void *address = NULL;
  cuda_or_die(cudaGetDriverEntryPointByVersion(name, &address, version, cudaEnableLegacyStream, NULL));
  return address;
}

#define DRIVER(name, version, ...)                       \
  do {                                                   \
    PFN_##name##_v##version function = NULL;             \
    *(void **)&function = driver_function(#name, 12050); \
    if (function(__VA_ARGS__)) die("%s failed", #name);  \
  } while (0)

static CUcontext current_context(void) {
  CUcontext context = NULL;
  DRIVER(cuCtxGetCurrent, 4000, &context);
  return context;
}

static CUgreenCtx new_green_context(unsigned multiprocessors, unsigned flags) {
  CUdevResource whole, part;
  CUdevResourceDesc description = NULL;
  CUgreenCtx green = NULL;
  unsigned parts = 1;
  DRIVER(cuDeviceGetDevResource, 12040, 0, &whole, CU_DEV_RESOURCE_TYPE_SM);
  DRIVER(cuDevSmResourceSplitByCount, 12040, &part, &parts, &whole, NULL, flags, multiprocessors);
  DRIVER(cuDevResourceGenerateDesc, 12040, &description, &part, 1);
  DRIVER(cuGreenCtxCreate, 12040, &green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
  return green;
}

static cudaGraph_t capture(const problem *p, const ffn_context *context, ffn_status expected) {
  cudaGraph_t graph = NULL;
  cuda_or_die(cudaStreamBeginCapture(context->stream, cudaStreamCaptureModeGlobal));
  EXPECT_THAT(problem_run(p, context) == expected, "in a capture: %s", ffn_last_error());
  cuda_or_die(cudaStreamEndCapture(context->stream, &graph));
  return graph;
}

// Of the one kernel that a problem takes.
static unsigned blocks_launched(const problem *p, const ffn_context *context) {
  cudaGraph_t graph = capture(p, context, FFN_OK);
  cudaGraphNode_t node = NULL;
  size_t count = 1;
  CUDA_KERNEL_NODE_PARAMS launch;
  cuda_or_die(cudaGraphGetNodes(graph, &node, &count));
  DRIVER(cuGraphKernelNodeGetParams, 12000, node, &launch);
  cudaGraphDestroy(graph);
  return launch.gridDimX;
}

static const problem_spec long_transform = {
    .op = OP_HADAMARD, .dtype = FFN_BFLOAT16, .m = 2, .n = 65536, .order = 1, .alpha = 1};

static void run_in(const ffn_context *context, problem_spec spec) {
  problem p = problem_new(FFN_DEVICE_GPU, spec);
  if (EXPECT_OK(problem_run(&p, context))) {
    cuda_or_die(cudaStreamSynchronize(context->stream));
    expect_right(&p);
  }
  problem_free(&p);
}

// A long k and few outputs ask for the largest clusters.
static void run_sizes(const ffn_context *context) {
  FOR_EACH (operation, op, OP_LINEAR, OP_MLP, OP_GROUPED_LINEAR, OP_MOE, OP_HADAMARD)
    FOR_EACH (int64_t, m, 4, 40, 400)
      run_in(context, test_spec(op, m, op == OP_LINEAR ? 96 : 768, op == OP_LINEAR ? 8192 : 512));
  FOR_EACH (int64_t, m, 1, 8) run_in(context, test_spec(OP_LINEAR, m, 6, 8192));
  run_in(context, long_transform);
}

TEST(contexts, a_green_context_and_the_whole_gpu_take_turns, ON_GPU | NATIVE) {
  test_budget = 3e5;
  ffn_context whole = test_context, part = test_context;
  cuda_or_die(cudaStreamCreateWithFlags((cudaStream_t *)&whole.stream, cudaStreamNonBlocking));
  problem wide = problem_new(FFN_DEVICE_GPU, test_spec(OP_LINEAR, 4, 8192, 1024));  // for the ring
  const unsigned usual_blocks = blocks_launched(&wide, &whole);
  CUcontext primary = current_context(), converted = NULL;

  FOR_EACH (unsigned, multiprocessors, 16, 8) {
    CUgreenCtx green = new_green_context(multiprocessors, 0);
    DRIVER(cuGreenCtxStreamCreate, 12050, (CUstream *)&part.stream, green, CU_STREAM_NON_BLOCKING, 0);
    run_sizes(&part);
    EXPECT(current_context() == primary);
    if (test_context.max_tier >= FFN_TIER_SM80) EXPECT(blocks_launched(&wide, &part) == multiprocessors);

    DRIVER(cuCtxFromGreenCtx, 12040, &converted, green);
    DRIVER(cuCtxSetCurrent, 4000, converted);
    run_sizes(&test_context);
    DRIVER(cuCtxSetCurrent, 4000, primary);

    run_sizes(&whole);
    EXPECT(blocks_launched(&wide, &whole) == usual_blocks);
    cudaStreamDestroy(part.stream);
    DRIVER(cuGreenCtxDestroy, 12040, green);
  }
  problem_free(&wide);
  cudaStreamDestroy(whole.stream);
}

TEST(contexts, a_green_context_too_scattered_for_large_clusters, ON_HOPPER | NATIVE) {
  test_budget = 3e5;
  ffn_context part = test_context;
  FOR_EACH (unsigned, multiprocessors, 2, 16) {
    CUgreenCtx green = new_green_context(multiprocessors, CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING);
    DRIVER(cuGreenCtxStreamCreate, 12050, (CUstream *)&part.stream, green, CU_STREAM_NON_BLOCKING, 0);
    run_sizes(&part);
    cudaStreamDestroy(part.stream);
    DRIVER(cuGreenCtxDestroy, 12040, green);
  }
}

static void *call_with_no_context(void *p) {
  EXPECT(current_context() == NULL);
  EXPECT_OK(problem_run(p, &test_context));
  EXPECT(current_context() == NULL);
  return NULL;
}

TEST(contexts, a_thread_that_had_no_context_is_left_with_none, ON_GPU) {
  problem p = problem_new(FFN_DEVICE_GPU, test_spec(OP_MLP, 4, 96, 64));
  pthread_t thread = 0;
  EXPECT(pthread_create(&thread, NULL, call_with_no_context, &p) == 0 && pthread_join(thread, NULL) == 0);
  expect_right(&p);
  problem_free(&p);
}

static void *ask_for_workspace(void *p) {
  EXPECT(problem_workspace(p, &test_context) > 0);
  EXPECT(current_context() == NULL);
  return NULL;
}

static void ask_in_a_new_thread(problem_spec spec) {
  problem p = problem_new(FFN_DEVICE_GPU, spec);
  pthread_t thread = 0;
  EXPECT(pthread_create(&thread, NULL, ask_for_workspace, &p) == 0 && pthread_join(thread, NULL) == 0);
  problem_free(&p);
}

TEST(contexts, the_first_call_of_a_thread_may_ask_for_a_workspace, ON_GPU) {
  ask_in_a_new_thread(test_spec(OP_MLP, 40, 96, 8192));
  ask_in_a_new_thread(test_spec(OP_MOE, 40, 96, 64));
  ask_in_a_new_thread(long_transform);
}

TEST(contexts, a_gpu_without_memory_pools, ON_GPU) {
  ffn_gpu_facts *facts = (ffn_gpu_facts *)ffn_gpu_facts_of(&test_context);
  const ffn_gpu_facts real = *facts;
  facts->has_memory_pools = false;
  ffn_context context = test_context;
  cuda_or_die(cudaStreamCreate((cudaStream_t *)&context.stream));
  problem p = problem_new(FFN_DEVICE_GPU, test_spec(OP_MLP, 4, 96, 64));
  if (EXPECT_OK(problem_run(&p, &context))) expect_right(&p);
  cudaGraphDestroy(capture(&p, &context, FFN_UNSUPPORTED));
  EXPECT(strncmp(ffn_last_error(), "context.workspace", strlen("context.workspace")) == 0);
  problem_free(&p);
  cudaStreamDestroy(context.stream);
  *facts = real;
}

TEST(contexts, a_gpu_that_was_reset, ON_GPU | NATIVE) {
  for (int round = 0; round < 2; round++) {
    problem p = problem_new(FFN_DEVICE_GPU, test_spec(OP_MLP, 40, 96, 64));
    pthread_t thread = 0;
    EXPECT(pthread_create(&thread, NULL, call_with_no_context, &p) == 0 && pthread_join(thread, NULL) == 0);
    expect_right(&p);
    problem_free(&p);
    cuda_or_die(cudaDeviceReset());
  }
}
