#include "core/steps.h"

void ffn_steps_begin(ffn_steps *list, const ffn_backend *backend, const ffn_context *context, void *workspace) {
  list->backend = backend;
  list->context = context;
  list->runs = true;
  list->workspace = (uintptr_t)workspace;
  list->taken = list->needed = list->count = 0;
  list->status = FFN_OK;
  list->owes_norm = false;
}

void ffn_steps_begin_sizing(ffn_steps *list, const ffn_backend *backend, const ffn_context *context) {
  ffn_steps_begin(list, backend, context, NULL);
  list->runs = false;
}

void *ffn_steps_take(ffn_steps *list, int64_t bytes) {
  void *memory = (void *)(list->workspace + (uintptr_t)list->taken);
  list->taken += ffn_round_up(bytes, FFN_WORKSPACE_ALIGNMENT);
  return memory;
}

static ffn_step *add(ffn_steps *list, ffn_step_kind kind) {
  ffn_step *step = &list->steps[list->count++];
  step->kind = kind;
  return step;
}

// The memory is taken either way, so that the workspace never shrinks as the tokens grow.
ffn_groups ffn_steps_group(ffn_steps *list, ffn_choices choices, int64_t tokens, int32_t experts) {
  const int32_t slots = (int32_t)tokens * choices.top_k;
  int32_t *offsets = ffn_steps_take(list, ((int64_t)slots + experts + 1) * (int64_t)sizeof(int32_t));
  ffn_groups groups = {
      .experts = experts, .rows_per_x = (int32_t)ffn_max(choices.top_k, 1), .most_rows = (int32_t)tokens};
  if (slots <= list->backend->unsorted_slots) {
    groups.unsorted = choices;
    return groups;
  }
  int32_t *order = (int32_t *)((uintptr_t)offsets + ((size_t)experts + 1) * sizeof(int32_t));
  add(list, FFN_STEP_SORT)->sorting = (ffn_sorting){choices, slots, experts, offsets, order};
  groups.offsets = (ffn_indices){offsets, FFN_INT32, 0};
  groups.order = order;
  return groups;
}

static bool is_empty(const ffn_product *product) { return product->m == 0 || product->n == 0; }

static bool needs_tidy_x(const ffn_steps *list, const ffn_product *product) {
  return list->backend->needs_tidy_x && list->backend->needs_tidy_x(list->context, product);
}

static int64_t tidy_row_bytes(const ffn_product *p) {
  return ffn_tidy_stride(p->x_dtype, p->k) * ffn_dtype_bytes(p->x_dtype);
}

// Again the memory is taken either way, since the size of a workspace may not depend on a pointer.
static void tidy_x(ffn_steps *list, ffn_product *p) {
  const bool by_expert = p->groups.experts && p->weight[0].permuted;
  ffn_tidying job = {.from = p->x,
                     .rows = p->m / p->groups.rows_per_x,
                     .columns = p->k,
                     .dtype = p->x_dtype,
                     .to_stride = ffn_tidy_stride(p->x_dtype, p->k)};
  job.to = ffn_steps_take(list, (by_expert ? p->m : job.rows) * tidy_row_bytes(p));
  const bool permutes =
      p->weight[0].permutation.data && ffn_is_same_list(&p->weight[0].permutation, &ffn_last_weight(p)->permutation);
  if (is_empty(p) || p->k == 0 || p->narrow_x.codes || (!permutes && ffn_is_tidy(&job))) return;
  if (!permutes && list->backend->takes_any_x(list->context, p)) return;
  if (permutes) {
    job.permutation = p->weight[0].permutation;
    job.settled = p->constant_weights && (!by_expert || p->groups.settled);
    for (int i = 0; i < ffn_weight_count(p); i++)
      p->weight[i].permutation = (ffn_list){0}, p->weight[i].permuted = false;
  }
  if (permutes && by_expert) {
    job.groups = p->groups;
    job.rows = p->m;
    p->groups.rows_per_x = 1;
  }
  add(list, FFN_STEP_TIDY)->tidying = job;
  p->x = (ffn_operand){job.to, job.to_stride, 1};
}

// If the back end wants x in E4M3, the step that makes x writes it so, if it has a `narrow_out`. Or else a new step
// does. The memory is taken either way.
static void narrow_x(ffn_steps *list, ffn_product *p, ffn_e4m3_rows *narrow_out) {
  const ffn_backend *backend = list->backend;
  if (!backend->may_narrow_x || !backend->may_narrow_x(list->context, p)) return;
  const int64_t rows = p->m / p->groups.rows_per_x, runs = ffn_ceil_div(p->k, FFN_E4M3_RUN);
  ffn_e4m3_rows to = {.code_stride = runs * FFN_E4M3_RUN, .scale_stride = ffn_round_up(rows, 4)};
  to.codes = ffn_steps_take(list, rows * to.code_stride);
  to.scales = ffn_steps_take(list, runs * to.scale_stride * (int64_t)sizeof(float));
  if (is_empty(p) || !backend->narrows_x(p)) return;
  p->narrow_x = to;
  const bool follows_sort = list->count && list->steps[list->count - 1].kind == FFN_STEP_SORT;
  if (narrow_out)
    *narrow_out = to;
  else
    add(list, FFN_STEP_NARROW)->narrowing = (ffn_narrowing){p->x, rows, p->k, p->x_dtype, to, follows_sort};
}

static ffn_product *add_product(ffn_steps *list, const ffn_product *product) {
  ffn_product *copy = &add(list, FFN_STEP_PRODUCT)->product;
  *copy = *product;
  return copy;
}

ffn_input ffn_steps_input(ffn_steps *list, const ffn_product *p, int64_t first_token, int64_t tokens) {
  ffn_input input = {.x = p->x, .norm = p->norm};
  if (first_token && p->x.data) input.x.data = ffn_element(p->x.data, p->x_dtype, first_token * p->x.row_stride);
  if (!p->norm.is_present || !list->backend->normalize) return input;

  const int64_t stride = ffn_tidy_stride(p->x_dtype, p->k);
  void *copy = ffn_steps_take(list, tokens * tidy_row_bytes(p));
  list->owes_norm = p->k > 0;
  list->owed_norm = (ffn_normalizing){p->norm, input.x, tokens, p->k, p->x_dtype, copy, stride, {0}};
  return (ffn_input){.x = {copy, stride, 1}};
}

// The first product that reads a normalised x makes it if it can, and else a step does, which is returned.
static ffn_normalizing *settle_norm(ffn_steps *list, const ffn_input *input, ffn_product *p) {
  const ffn_normalizing *job = &list->owed_norm;
  ffn_product with_norm = *p;
  with_norm.x = job->from;
  with_norm.norm = job->norm;
  with_norm.normalized.rows = job->to;
  with_norm.normalized.mailboxes = ffn_steps_take(list, list->backend->norm_mailbox_bytes);
  with_norm.normalized.is_wanted = input->has_several_readers;
  list->owes_norm = false;
  if (list->runs && !is_empty(p) && list->backend->applies_norm(list->context, &with_norm)) {
    *p = with_norm;
    return NULL;
  }
  ffn_normalizing *step = &add(list, FFN_STEP_NORMALIZE)->normalizing;
  *step = *job;
  return step;
}

ffn_product *ffn_steps_multiply(ffn_steps *list, const ffn_product *product, const ffn_input *input, int64_t rows) {
  ffn_product part = *product;
  part.m = rows;
  part.x = input->x;
  part.norm = input->norm;
  ffn_normalizing *norm = list->owes_norm ? settle_norm(list, input, &part) : NULL;
  narrow_x(list, &part, norm && !input->has_several_readers ? &norm->narrow_out : NULL);
  // A product that applies the norm takes x as it lies, and no room was counted for a copy of that.
  if (!part.norm.is_present && needs_tidy_x(list, &part)) tidy_x(list, &part);
  return add_product(list, &part);
}

ffn_product *ffn_steps_multiply_result(ffn_steps *list, const ffn_product *product) {
  ffn_product *first = &list->steps[list->count - 1].product, second = *product;
  second.m = first->m;
  second.x = (ffn_operand){first->out, first->out_stride, 1};
  second.groups = first->groups;
  second.groups.rows_per_x = 1;
  first->gate.is_hidden = true;
  first->next.weight = second.weight[0];
  first->next.n = second.n;
  // A back end starts what follows a product only when all work before that product has ended, unless its weights were
  // declared constant. So nothing can still be writing the second one's weights or groups.
  second.constant_weights |= !is_empty(first);
  second.groups.settled = second.groups.experts && !is_empty(first);
  narrow_x(list, &second, first->narrow_x.codes ? &first->narrow_out : NULL);
  if (second.weight[0].permuted && needs_tidy_x(list, &second)) tidy_x(list, &second);  // it is aligned already
  return add_product(list, &second);
}

static int64_t narrow_row_bytes(const ffn_product *p) {
  const bool may = p->may_quantize_x && p->weight[0].format.code == FFN_FORMAT_FP8;
  return may ? ffn_ceil_div(p->k, FFN_E4M3_RUN) * (FFN_E4M3_RUN + (int64_t)sizeof(float)) : 0;
}

int64_t ffn_steps_copy_bytes(const ffn_product *first, const ffn_product *second) {
  const int64_t slots = first->groups.rows_per_x;
  const int64_t pitch = first->x.row_stride | first->k;
  const bool is_ragged = first->x.column_stride != 1 || pitch != ffn_tidy_stride(first->x_dtype, pitch);
  const bool may_be_tidied = first->batch_invariant || is_ragged;
  const int64_t tidy_rows = first->norm.is_present + (first->weight[0].permuted ? slots : may_be_tidied);
  const int64_t x_bytes = narrow_row_bytes(first) + tidy_rows * tidy_row_bytes(first);
  if (!second) return x_bytes;
  return x_bytes + slots * (narrow_row_bytes(second) + (second->weight[0].permuted ? tidy_row_bytes(second) : 0));
}

void ffn_steps_route(ffn_steps *list, const ffn_routing *routing) { add(list, FFN_STEP_ROUTE)->routing = *routing; }
void ffn_steps_mix(ffn_steps *list, const ffn_mixing *mixing) { add(list, FFN_STEP_MIX)->mixing = *mixing; }

static int64_t scratch_bytes(const ffn_steps *list, const ffn_step *step) {
  const ffn_backend *backend = list->backend;
  if (step->kind == FFN_STEP_PRODUCT && backend->product_workspace && !is_empty(&step->product))
    return backend->product_workspace(list->context, &step->product);
  if (step->kind == FFN_STEP_ROUTE && backend->route_workspace)
    return backend->route_workspace(list->context, &step->routing);
  return 0;
}

static ffn_status run_step(const ffn_steps *list, const ffn_step *step, void *scratch) {
  const ffn_backend *backend = list->backend;
  switch (step->kind) {
    case FFN_STEP_NORMALIZE: return backend->normalize(list->context, &step->normalizing);
    case FFN_STEP_TIDY: return backend->tidy(list->context, &step->tidying);
    case FFN_STEP_NARROW: return backend->narrow(list->context, &step->narrowing);
    case FFN_STEP_ROUTE: return backend->route(list->context, &step->routing, scratch);
    case FFN_STEP_SORT: return backend->sort(list->context, &step->sorting);
    case FFN_STEP_PRODUCT:
      return is_empty(&step->product) ? FFN_OK : backend->product(list->context, &step->product, scratch);
    case FFN_STEP_MIX: return backend->mix(list->context, &step->mixing);
  }
  __builtin_unreachable();
}

void ffn_steps_end_stage(ffn_steps *list) {
  void *scratch = ffn_steps_take(list, 0);
  for (const ffn_step *step = list->steps; step < list->steps + list->count && !list->status; step++) {
    if (list->runs)
      list->status = run_step(list, step, scratch);
    else
      list->needed = ffn_max(list->needed, list->taken + scratch_bytes(list, step));
  }
  list->count = 0;
}
