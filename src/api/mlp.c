#include "api/products.h"

enum { HIDDEN_ROW_ALIGNMENT = 64 };  // elements: every row starts on a cache line of either device

// The hidden layer lies at the head of the workspace.
typedef struct {
  ffn_call call;
  ffn_product first, second;
} mlp_call;

static int64_t workspace(const ffn_call *call) {
  const mlp_call *mlp = (const mlp_call *)call;
  return ffn_inner_output_bytes(&mlp->first) +
         ffn_max(ffn_product_workspace(call, &mlp->first), ffn_product_workspace(call, &mlp->second));
}

static void run(ffn_call *call, char *memory) {
  mlp_call *mlp = (mlp_call *)call;
  char *scratch = memory ? memory + ffn_inner_output_bytes(&mlp->first) : NULL;
  mlp->second.x.data = mlp->first.out = memory;
  ffn_run_product(call, &mlp->first, scratch);
  ffn_run_product(call, &mlp->second, scratch);
}

static ffn_call *describe(mlp_call *mlp, const ffn_context *context, const ffn_mlp_args *given) {
  ffn_call *call = &mlp->call;
  ffn_mlp_args args;
  ffn_call_open(call, context, workspace, run);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_mlp_args, out));

  mlp->first = ffn_product_of(call, &args.x);
  ffn_set_gate_and_up(call, &mlp->first, &FFN_GATE_AND_UP_OF(args));
  ffn_set_inner_output(call, &mlp->first, HIDDEN_ROW_ALIGNMENT);
  mlp->second = ffn_down_product(call, &mlp->first, args.down, args.down_bias);
  ffn_set_output(call, &mlp->second, &args.out, args.x.dtype);
  return call;
}

ffn_status ffn_mlp(const ffn_context *context, const ffn_mlp_args *args) {
  mlp_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_mlp_workspace(const ffn_context *context, const ffn_mlp_args *args, size_t *bytes) {
  mlp_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
