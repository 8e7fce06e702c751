// GPU streams, graphs and overlapping launches.
#include <pthread.h>
#include <string.h>

#include "harness/routing.h"
#include "tests/c/test.h"

#if HAS_GPU
#include "tests/c/late_writer.h"

static problem_spec layer(int64_t tokens, uint64_t seed) {
  return (problem_spec){.op = OP_MLP,
                        .dtype = FFN_BFLOAT16,
                        .m = tokens,
                        .n = 512,
                        .k = 256,
                        .addend_dtype = FFN_BFLOAT16,
                        .alpha = 1,
                        .beta = 1,
                        .seed = seed,
                        .experts = 4,
                        .top_k = 2,
                        .order = 4};
}

static ffn_context on_new_stream(void) {
  ffn_context context = test_context;
  cuda_or_die(cudaStreamCreateWithFlags((cudaStream_t *)&context.stream, cudaStreamNonBlocking));
  return context;
}

static cudaGraph_t capture(const problem *p, const ffn_context *context) {
  cudaGraph_t graph = NULL;
  cuda_or_die(cudaStreamBeginCapture(context->stream, cudaStreamCaptureModeGlobal));
  EXPECT_OK(problem_run(p, context));
  cuda_or_die(cudaStreamEndCapture(context->stream, &graph));
  return graph;
}

// This comes first, so that when the suite runs alone nothing has been warmed up.
static void test_graphs(void) {
  for (int kind = 0; kind < 2 * OP_COUNT; kind++) {
    const ffn_context context = on_new_stream();
    problem_spec spec = layer(kind % 2 ? 4 : 100, 1), larger = layer(3 * spec.m, 2);
    spec.op = larger.op = (operation)(kind / 2);
    problem p = problem_new(FFN_DEVICE_GPU, spec), other = problem_new(FFN_DEVICE_GPU, larger);
    cudaGraph_t graph = capture(&p, &context);
    cudaGraphExec_t replay = NULL;
    cuda_or_die(cudaGraphInstantiate(&replay, graph, 0));
    for (size_t round = 0; round < 2; round++) {
      memcpy(p.buffers[X].host, other.buffers[X].host + round * p.buffers[X].bytes, p.buffers[X].bytes);
      routing_fill(&p, 10 + round);
      buffer_upload(&p.buffers[X]);
      buffer_upload(&p.buffers[IDS]);
      EXPECT_OK(problem_run(&other, &context));
      cuda_or_die(cudaGraphLaunch(replay, context.stream));
      expect_right(&p);
      expect_right(&other);
    }
    cudaGraphExecDestroy(replay);
    cudaGraphDestroy(graph);
    cudaStreamDestroy(context.stream);
    problem_free(&p);
    problem_free(&other);
  }
}

static void test_launch_counts(void) {
  FOR_EACH (int64_t, m, 1, 16, 100)
    for (int kind = 0; kind < 2 * OP_COUNT; kind++) {
      problem_spec spec = layer(m, 1);
      const operation op = spec.op = (operation)(kind / 2);
      spec.n = spec.k = 64;
      spec.experts = kind % 2 ? 2 : 200;
      ffn_context context = on_new_stream();
      problem p = problem_new(FFN_DEVICE_GPU, spec);
      buffer workspace = buffer_new(FFN_DEVICE_GPU, problem_workspace(&p, &context));
      context.workspace = workspace.data;
      context.workspace_bytes = workspace.bytes;
      cudaGraph_t graph = capture(&p, &context);
      size_t nodes = 0;  // an allocation would be one too
      cuda_or_die(cudaGraphGetNodes(graph, NULL, &nodes));
      const size_t for_experts = 3U + (m == 100) + (op == OP_MOE_BLOCK ? 2 : 0);
      EXPECT(nodes == (problem_mixes(&spec) ? for_experts : op == OP_MLP ? 2 : 1));
      cudaGraphDestroy(graph);
      cudaStreamDestroy(context.stream);
      buffer_free(&workspace);
      problem_free(&p);
    }
}

// Shows that the test below can fail: a kernel that does not wait reads the old value.
static void expect_the_writer_to_be_late(void) {
  const ffn_context context = on_new_stream();
  buffer bytes = buffer_new(FFN_DEVICE_GPU, 3);  // the new value, the operand, and what was read
  for (int round = 0; round < 2; round++) {      // the first loads the kernels
    memcpy(bytes.host, (char[]){1, 2, 3}, 3);
    buffer_upload(&bytes);
    queue_late_copy(context.stream, bytes.data + 1, bytes.data, 1);
    queue_hasty_copy(context.stream, bytes.data + 2, bytes.data + 1);
    buffer_download(&bytes);
  }
  EXPECT(bytes.host[1] == 1 && bytes.host[2] == 2);
  buffer_free(&bytes);
  cudaStreamDestroy(context.stream);
}

static void surround(problem_spec *spec) {
  spec->norm = spec->op == OP_MOE ? NO_NORM : NORM_LAYER;
  spec->has_residual = spec->has_shared_gate = true;
  spec->shared_n = spec->op == OP_MOE_BLOCK ? 64 : 0;
}

static void test_late_writes(void) {
  // The quick suite is for sanitizers, which run one kernel at a time.
  if (test_context.max_tier == FFN_TIER_SM90 && !test_quick) expect_the_writer_to_be_late();
  for (int kind = 0; kind < 3 * OP_COUNT; kind++)
    for (role late = X; late <= OUT; late++) {
      problem_spec spec = layer(kind % 3 ? 4 : 100, 1);
      spec.op = (operation)(kind / 3);
      if (kind % 3 == 2) {  // large enough for the ring kernel, whose warps each wait for themselves
        if (test_quick || !problem_takes_residual(&spec)) continue;
        spec.m = 6, spec.n = problem_mixes(&spec) ? 512 : 3072, spec.k = 1024;
      }
      if (problem_takes_residual(&spec) && late >= NORM_WEIGHT && late <= RESIDUAL) surround(&spec);
      if (late == COUNTS) spec.routing = ROUTING_WILD;  // the pattern that has them
      if (!test_next_case()) continue;
      problem p = problem_new(FFN_DEVICE_GPU, spec);
      if (!p.buffers[late].bytes) {
        problem_free(&p);
        continue;
      }
      ffn_context context = on_new_stream();
      if (late >= WEIGHTS || problem_has_row_per_token(&spec, late)) context.flags = FFN_CONSTANT_WEIGHTS;
      buffer workspace = buffer_new(FFN_DEVICE_GPU, problem_workspace(&p, &context)),
             values = buffer_clone(&p.buffers[late]);
      context.workspace = workspace.data;
      context.workspace_bytes = workspace.bytes;
      EXPECT_OK(problem_run(&p, &context));  // loads the kernels, which would otherwise wait for the writer
      problem_reset_output(&p);  // or groups that were read too early, and so are empty, would leave a right result
      cuda_or_die(cudaMemsetAsync(p.buffers[late].data, POISON, values.bytes, context.stream));
      queue_late_copy(context.stream, p.buffers[late].data, values.data, values.bytes);
      EXPECT_OK(problem_run(&p, &context));
      expect_right(&p);
      cudaStreamDestroy(context.stream);
      buffer_free(&values);
      buffer_free(&workspace);
      problem_free(&p);
    }
}

// A new thread has no CUDA context until the library finds it one.
static void *call_repeatedly(void *p) {
  ffn_context context = test_context;
  context.stream = cudaStreamPerThread;
  for (int i = 0; i < 20; i++)
    if (problem_run(p, &context)) return p;
  return cudaStreamSynchronize(cudaStreamPerThread) ? p : NULL;
}

static void test_concurrent_streams(void) {
  test_budget = 3e5;
  problem problems[2 * OP_COUNT];
  pthread_t callers[COUNT(problems)];
  for (int i = 0; i < COUNT(problems); i++) {
    problem_spec spec = layer(i % 2 ? 8 : 200, (uint64_t)i);
    spec.op = (operation)(i / 2);
    problems[i] = problem_new(FFN_DEVICE_GPU, spec);
  }
  for (int i = 0; i < COUNT(problems); i++)
    EXPECT(pthread_create(&callers[i], NULL, call_repeatedly, &problems[i]) == 0);
  for (int i = 0; i < COUNT(problems); i++) {
    void *failed = NULL;
    EXPECT(pthread_join(callers[i], &failed) == 0 && !failed);
    expect_right(&problems[i]);
    problem_free(&problems[i]);
  }
}
#define GPU_TEST(name, body) \
  TEST(streams, name, ON_GPU) { body(); }
#else
// Registered all the same, so that they are counted as skipped.
#define GPU_TEST(name, body) \
  TEST(streams, name, ON_GPU) {}
#endif

GPU_TEST(graphs_need_no_warm_up_and_follow_new_input, test_graphs)
GPU_TEST(launch_counts_do_not_depend_on_the_experts, test_launch_counts)
GPU_TEST(operands_written_late_by_the_previous_kernel, test_late_writes)
GPU_TEST(threads_with_their_own_streams, test_concurrent_streams)
