#include "backend.h"

#include <stdlib.h>

#include "fusion.h"
#include "team.h"

typedef struct {
  struct ggml_backend base;
  ffn_context context;
} our_backend;

static ffn_context *context_of(ggml_backend_t backend) { return &((our_backend *)backend)->context; }

static ffn_status grow_workspace(ffn_context *context, const kernel_call *call) {
  size_t bytes = 0;
  const ffn_status status = call_invoke(call, *context, &bytes);
  if (status) return status;
  void *larger = malloc(bytes);
  if (!larger) return FFN_OUT_OF_MEMORY;
  free(context->workspace);
  context->workspace = larger;
  context->workspace_bytes = bytes;
  return FFN_OK;
}

static ffn_status run(ffn_context *context, const kernel_call *call) {
  ffn_status status = call_invoke(call, *context, NULL);
  if (status != FFN_WORKSPACE_TOO_SMALL) return status;
  status = grow_workspace(context, call);
  return status ? status : call_invoke(call, *context, NULL);
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
  for (int i = 0; i < graph->n_nodes; i++) {
    const struct ggml_tensor *node = graph->nodes[i];
    if (ggml_op_is_empty(node->op) || ggml_is_empty(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) continue;

    // A fused call is refused, with nothing written, where ggml has given the gate's result the memory of x.
    kernel_call call;
    const int fused_nodes = fuse_gate(graph, i, &call);
    if (fused_nodes && run(context_of(backend), &call) == FFN_OK) {
      i += fused_nodes - 1;
      continue;
    }

    const ffn_status status = call_for_node(node, &call) ? run(context_of(backend), &call) : FFN_UNSUPPORTED;
    if (status == FFN_OK) continue;
    const char *reason = status == FFN_INVALID_ARGUMENT ? ffn_last_error() : ffn_status_name(status);
    GGML_LOG_ERROR("ffnkit: cannot run %s for %s: %s\n", ggml_op_desc(node), node->name, reason);
    return status == FFN_OUT_OF_MEMORY ? GGML_STATUS_ALLOC_FAILED : GGML_STATUS_FAILED;
  }
  return GGML_STATUS_SUCCESS;
}

static const char *name(ggml_backend_t backend) { return ggml_backend_dev_name(backend->device); }

static void release(ggml_backend_t backend) {
  free(context_of(backend)->workspace);
  free(backend);
}

ggml_backend_t backend_new(ggml_backend_dev_t device) {
  static ggml_guid guid = {0x9e, 0x41, 0x7c, 0x0b, 0xd3, 0x58, 0x4f, 0x26,
                           0xb1, 0x6a, 0xe7, 0x35, 0x82, 0xcd, 0x19, 0xf4};
  our_backend *backend = malloc(sizeof *backend);
  void *workspace = malloc(1);  // with none, each call would allocate its own
  if (!backend || !workspace) {
    free(backend);
    free(workspace);
    return NULL;
  }
  backend->base = (struct ggml_backend){
      .guid = &guid, .iface = {.get_name = name, .free = release, .graph_compute = compute}, .device = device};
  backend->context = (ffn_context){.size = sizeof(ffn_context),
                                   .threads = GGML_DEFAULT_N_THREADS,
                                   .workspace = workspace,
                                   .workspace_bytes = 1,
                                   .parallel_for = team_run,
                                   .user_data = &backend->context.threads};
  return &backend->base;
}

void backend_set_threads(ggml_backend_t backend, int threads) {
  context_of(backend)->threads = threads > 0 ? threads : GGML_DEFAULT_N_THREADS;
}
