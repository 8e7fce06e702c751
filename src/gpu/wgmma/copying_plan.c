// The copy engine cannot load weights whose lines do not all start on a chunk. With enough tokens, it pays to copy them
// into the workspace first.
#include "gpu/device/layouts.h"
#include "gpu/portable/plan.h"
#include "gpu/splits/plan.h"
#include "gpu/thin/parameters.h"
#include "gpu/wgmma/plan.h"

enum {
  MOST_WEIGHTS = 32 << 20,
  FEWEST_TOKENS = 48,
  WEIGHTS_FOR_A_TOKEN = 64 << 10,  // that it pays to copy
  SHORTEST_K = 48,
  FEWEST_ROWS_TO_TIDY_X = 96,
  FEWEST_TRANSPOSED_ROWS = 64,  // that the copy leaves so

  // A copy that stays in the L2 cache pays with fewer tokens.
  MOST_CACHED_WEIGHTS = 1 << 23,
  FEWEST_TOKENS_IF_CACHED = 17,
  FEWEST_CACHED_WEIGHTS = 3 << 18,  // that pay for the launch that copies them
  TIDYING_WEIGHTS = 3 << 19,        // so many more pay for the one that copies x
  SHALLOW_K = 128,                  // up to which the shallow kernel is as fast without a copy
};

static bool has_ragged_lines(const ffn_weight_view *w) {
  return (w->column_stride == 1 ? w->row_stride : w->column_stride) % FFN_CHUNK_ELEMENTS != 0;
}

static bool stays_transposed(const ffn_product *p) {
  return p->weight[0].row_stride == 1 && p->weight[0].column_stride != 1 && p->n >= FEWEST_TRANSPOSED_ROWS;
}

static ffn_tidying job_for(const ffn_product *p, const ffn_weight_view *w) {
  ffn_tidying job = {.from = {w->data, w->row_stride, w->column_stride}, .rows = p->n, .columns = p->k};
  if (stays_transposed(p))
    job = (ffn_tidying){.from = {w->data, w->column_stride, w->row_stride}, .rows = p->k, .columns = p->n};
  job.dtype = p->x_dtype;
  job.to_stride = ffn_round_up(job.columns, FFN_TILE_DEPTH);
  return job;
}

static int64_t bytes_of(const ffn_tidying *job) { return job->rows * job->to_stride * FFN_OPERAND_BYTES; }

int64_t ffn_copying_workspace_bytes(const ffn_product *p) {
  if (p->batch_invariant || p->groups.experts || !ffn_suits_tensor_cores(p)) return 0;
  if (p->k < SHORTEST_K || !(has_ragged_lines(p->weight) || p->may_be_unaligned)) return 0;
  const int64_t rows = ffn_weight_rows(p);
  if (rows > MOST_WEIGHTS / p->k) return 0;
  if (p->k % FFN_CHUNK_ELEMENTS && rows < FEWEST_ROWS_TO_TIDY_X) return 0;
  const ffn_tidying job = job_for(p, p->weight);
  return ffn_weight_count(p) * bytes_of(&job) + (ffn_is_slender(p) ? ffn_split_workspace_bytes(p) : 0);
}

bool ffn_copying_pays(const ffn_product *p) {
  if (!ffn_copying_workspace_bytes(p)) return false;
  const int64_t weights = ffn_weight_rows(p) * p->k;
  if (p->m >= FEWEST_TOKENS && weights / WEIGHTS_FOR_A_TOKEN <= p->m) return true;
  if (weights > MOST_CACHED_WEIGHTS) return false;
  if (ffn_is_slender(p) && p->weight[0].column_stride != 1) return p->m > FFN_THIN_MOST_VECTORS;
  const int64_t fewest = FEWEST_CACHED_WEIGHTS + (p->k % FFN_CHUNK_ELEMENTS ? TIDYING_WEIGHTS : 0);
  return p->m >= FEWEST_TOKENS_IF_CACHED && p->k > SHALLOW_K && weights >= fewest;
}

bool ffn_copying_accepts(const ffn_product *p) {
  return ffn_copying_pays(p) && p->m <= FFN_MAX_TILED_SIZE && ffn_can_load_x(p, p->x.column_stride != 1);
}

ffn_status ffn_run_copying(const ffn_context *context, const char *name, const ffn_product *p, void *workspace) {
  ffn_product with_copies = *p;
  with_copies.constant_weights = with_copies.has_model_weights = false;
  char *room = workspace;
  for (int i = 0; i < ffn_weight_count(p); i++) {
    ffn_tidying job = job_for(p, &p->weight[i]);
    job.to = room;
    room += bytes_of(&job);
    const ffn_status status = ffn_run_tidy(context, name, &job);
    if (status) return status;
    ffn_weight_view *copy = &with_copies.weight[i];
    copy->data = job.to;
    copy->row_stride = stays_transposed(p) ? 1 : job.to_stride;
    copy->column_stride = stays_transposed(p) ? job.to_stride : 1;
  }
  return ffn_run_wgmma(context, name, &with_copies, room);
}
