// Runs small graphs on the back end whose path it is given, and on ggml's CPU. llama.cpp's own tests go node by node,
// so they never see a fused gate.
#define _GNU_SOURCE  // for RTLD_NEXT
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"

enum { INPUTS = 256, WIDTH = 40, EXPERTS = 5, CHOICES = 3, POISON = 0xff };

typedef enum {
  SEPARATE,
  MERGED,
  MERGED_AND_SWAPPED,
  MERGED_IN_VIEWS,
  GATE_IS_KEPT,  // these last may not be fused
  GATE_IS_USED_AGAIN,
  TWO_INPUTS,
  RESULT_OVER_X,
  FORM_COUNT
} form;

typedef struct {
  form form;
  enum ggml_type type;
  enum ggml_glu_op function;
  bool has_experts;
  int64_t tokens;
} layer_spec;

typedef struct ggml_tensor tensor;
typedef struct {
  tensor *x, *gate, *glu, *result;
} layer;

static tensor *project(struct ggml_context *context, layer_spec spec, int64_t rows, tensor *x, tensor *ids) {
  tensor *weight = ggml_new_tensor_3d(context, spec.type, INPUTS, rows, ids ? EXPERTS : 1);
  return ids ? ggml_mul_mat_id(context, weight, x, ids) : ggml_mul_mat(context, weight, x);
}

static tensor *half(struct ggml_context *context, tensor *both, size_t which) {
  return ggml_view_3d(context, both, WIDTH, both->ne[1], both->ne[2], both->nb[1], both->nb[2],
                      which * WIDTH * sizeof(float));
}

static tensor *apply_gate(struct ggml_context *context, enum ggml_glu_op function, tensor *gate, tensor *up) {
  if (function == GGML_GLU_OP_SWIGLU_OAI) return ggml_swiglu_oai(context, gate, up, 1.5F, 0.5F);
  if (function == GGML_GLU_OP_SWIGLU_CLAMP) return ggml_swiglu_clamp(context, gate, up, 0.5F);
  return ggml_glu_split(context, gate, up, function);
}

static layer build(struct ggml_context *context, layer_spec spec) {
  tensor *ids = spec.has_experts ? ggml_new_tensor_2d(context, GGML_TYPE_I32, CHOICES, spec.tokens) : NULL;
  layer l = {.x = ggml_new_tensor_3d(context, GGML_TYPE_F32, INPUTS, 1, spec.tokens)};
  const bool is_merged = spec.form >= MERGED && spec.form <= MERGED_IN_VIEWS;
  l.gate = project(context, spec, is_merged ? 2 * WIDTH : WIDTH, l.x, ids);
  if (spec.form == MERGED_IN_VIEWS) {
    l.glu = apply_gate(context, spec.function, half(context, l.gate, 0), half(context, l.gate, 1));
  } else if (is_merged) {
    l.glu = ggml_glu(context, l.gate, GGML_GLU_OP_SWIGLU, spec.form == MERGED_AND_SWAPPED);
  } else {
    tensor *second = spec.form == TWO_INPUTS ? ggml_dup_tensor(context, l.x) : l.x;
    l.glu = apply_gate(context, spec.function, l.gate, project(context, spec, WIDTH, second, ids));
  }
  if (spec.form == GATE_IS_KEPT) ggml_set_output(l.gate);
  l.result = spec.form == GATE_IS_USED_AGAIN ? ggml_reglu_split(context, l.gate, l.glu) : l.glu;
  return l;
}

static float next_value(uint32_t *state) {
  *state = *state * 1664525 + 1013904223;
  return (float)(*state >> 8) / (1 << 23) - 1;
}

// Each token's second choice is no expert.
static void fill(tensor *leaf, uint32_t *state) {
  const int64_t count = ggml_nelements(leaf);
  if (leaf->type == GGML_TYPE_I32) {
    for (int32_t i = 0; i < count; i++) ((int32_t *)leaf->data)[i] = i % CHOICES == 1 ? -1 : i % EXPERTS;
    return;
  }
  float row[INPUTS];
  for (int64_t i = 0; i < count / INPUTS; i++) {
    for (int j = 0; j < INPUTS; j++) row[j] = next_value(state) / 2;
    ggml_quantize_chunk(leaf->type, row, (char *)leaf->data + i * leaf->nb[1], 0, 1, INPUTS, NULL);
  }
}

// Returns the length of the result, or 0 if the graph failed.
static size_t compute(ggml_backend_t backend, layer_spec spec, float *result, bool *is_fused) {
  struct ggml_context *context = ggml_init((struct ggml_init_params){1 << 20, NULL, true});
  const layer l = build(context, spec);
  ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(context, backend);
  ggml_backend_buffer_clear(buffer, POISON);
  uint32_t state = 1;
  for (tensor *t = ggml_get_first_tensor(context); t; t = ggml_get_next_tensor(context, t))
    if (t->op == GGML_OP_NONE) fill(t, &state);
  if (spec.form == RESULT_OVER_X) l.glu->data = l.x->data;

  struct ggml_cgraph *graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, l.result);
  const bool ran = ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS;
  const size_t length = (size_t)ggml_nelements(l.result);
  memcpy(result, l.result->data, length * sizeof(float));
  *is_fused = isnan(*(const float *)l.gate->data);
  ggml_backend_buffer_free(buffer);
  ggml_free(context);
  return ran ? length : 0;
}

enum { MOST_TOKENS = 20 };

static bool agrees_with_ggml(ggml_backend_t ours, ggml_backend_t cpu, layer_spec spec) {
  float result[MOST_TOKENS * CHOICES * WIDTH], expected[MOST_TOKENS * CHOICES * WIDTH];
  bool is_fused = false;
  const size_t length = compute(cpu, spec, expected, &is_fused);
  const bool ran = compute(ours, spec, result, &is_fused) == length;
  double error = 0, size = 0;
  for (size_t i = 0; ran && i < length; i++) {
    error += pow(result[i] - expected[i], 2);
    size += pow(expected[i], 2);
  }
  const double tolerance = 5e-4;  // what llama.cpp's tests allow one product, since each side rounds x in its own way
  if (size > 0 && error <= tolerance * size && is_fused == (spec.form < GATE_IS_KEPT)) return true;
  printf("form %d, %s, %s, experts %d, %d tokens: fused %d, error %g\n", spec.form, ggml_type_name(spec.type),
         ggml_glu_op_name(spec.function), spec.has_experts, (int)spec.tokens, is_fused, error / size);
  return false;
}

// The back end finds this one before ggml's.
static const char *pretended_commit;
const char *ggml_commit(void) {
  const union {
    void *address;
    const char *(*function)(void);
  } real = {dlsym(RTLD_NEXT, "ggml_commit")};
  return pretended_commit ? pretended_commit : real.function();
}

static bool declines_another_commit(const char *path) {
  pretended_commit = "0123abc";
  const bool declined = !ggml_backend_load(path);
  pretended_commit = NULL;
  return declined;
}

int main(int count, char **arguments) {
  ggml_backend_load_all();
  if (count != 2 || !declines_another_commit(arguments[1]) || !ggml_backend_load(arguments[1])) return EXIT_FAILURE;
  ggml_backend_t ours = ggml_backend_init_by_name("ffnkit", NULL), cpu = ggml_backend_init_by_name("CPU", NULL);

  const enum ggml_type types[] = {GGML_TYPE_F32, GGML_TYPE_BF16, GGML_TYPE_Q4_K, GGML_TYPE_Q8_0};
  const int type_count = sizeof types / sizeof *types;
  int cases = 0, passed = 0;
  for (form shape = 0; shape < FORM_COUNT; shape++)
    for (int type = 0; type < type_count; type++)
      for (int has_experts = 0; has_experts < 2; has_experts++)
        for (int64_t tokens = 1; tokens <= MOST_TOKENS; tokens += MOST_TOKENS - 1, cases++)
          passed += agrees_with_ggml(ours, cpu,
                                     (layer_spec){shape, types[type], cases % GGML_GLU_OP_COUNT, has_experts, tokens});
  printf("%d of %d graphs agree\n", passed, cases);
  ggml_backend_free(ours);
  ggml_backend_free(cpu);
  return passed == cases ? EXIT_SUCCESS : EXIT_FAILURE;
}
