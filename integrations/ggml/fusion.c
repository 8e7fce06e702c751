#include "fusion.h"

enum { MOST_NODES = 4 };  // a merged product, two views of it and the GLU

static bool is_some_columns_of(const struct ggml_tensor *view, const struct ggml_tensor *whole) {
  for (int i = 1; i < GGML_MAX_DIMS; i++)
    if (view->ne[i] != whole->ne[i] || (view->ne[i] > 1 && view->nb[i] != whole->nb[i])) return false;
  return view->view_offs % whole->nb[0] == 0 &&
         view->view_offs / whole->nb[0] + (size_t)view->ne[0] <= (size_t)whole->ne[0];
}

static glu_half through_view(glu_half half) {
  const struct ggml_tensor *view = half.tensor, *whole = view->src[0];
  if (view->op != GGML_OP_VIEW || whole != view->view_src || !is_some_columns_of(view, whole)) return half;
  return (glu_half){whole, half.first + (int64_t)(view->view_offs / whole->nb[0])};
}

static bool is_among(const struct ggml_tensor *node, const struct ggml_tensor *const *nodes, int count) {
  while (count > 0 && nodes[count - 1] != node) count--;
  return count > 0;
}

static bool have_one_input(const struct ggml_tensor *a, const struct ggml_tensor *b) {
  return is_product(a) && a->op == b->op && a->src[1] == b->src[1] && a->src[2] == b->src[2];
}

int fuse_gate(const struct ggml_cgraph *graph, int first, kernel_call *call) {
  const struct ggml_tensor *const *nodes = (const struct ggml_tensor *const *)graph->nodes + first;
  enum ggml_op ops[MOST_NODES];
  int count = 0;
  do {
    if (count == MOST_NODES || first + count == graph->n_nodes) return 0;
    ops[count] = nodes[count]->op;
  } while (ops[count++] != GGML_OP_GLU);

  const struct ggml_tensor *glu = nodes[count - 1];
  const glu_half gate = through_view(half_of(glu, false)), up = through_view(half_of(glu, true));
  if (!have_one_input(gate.tensor, up.tensor)) return 0;

  // The nodes must be these and no others, and nothing else may read them.
  enum { PARTS = 4 };
  const struct ggml_tensor *parts[PARTS] = {gate.tensor, up.tensor, glu->src[0], glu->src[1]};
  for (int i = 0; i < count - 1; i++)
    if (!is_among(nodes[i], parts, PARTS)) return 0;
  if (!is_among(gate.tensor, nodes, count) || !is_among(up.tensor, nodes, count)) return 0;
  const int last = first + count - 1;
  return ggml_can_fuse_subgraph(graph, first, count, ops, &last, 1) && call_for_fused_gate(glu, gate, up, call) ? count
                                                                                                                : 0;
}
