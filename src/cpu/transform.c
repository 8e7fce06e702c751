// Shares the Hadamard transform's runs among threads. The workspace holds M as floats, and then each worker's scratch.
#include "cpu/transform.h"

#include "cpu/choice.h"
#include "cpu/threads.h"

enum {
  MIN_SHARE = 8192,     // elements that pay for waking a thread
  MAX_SHARE = 1 << 18,  // and that keep the threads level
  SEGMENT = 4096,       // elements of short runs that are transformed together
};

typedef struct {
  const ffn_transform *job;
  const ffn_cpu_entry *entry;
  ffn_cpu_factors factors;
  int64_t share;  // runs in an item
  float *scratch;
} plan;

static int worker_count(const ffn_context *context, const ffn_transform *job) {
  const int64_t runs = job->m * job->runs_per_row;
  return (int)ffn_max(ffn_min(ffn_min(runs * ffn_run_length(job) / MIN_SHARE, runs), context->threads), 1);
}

static int64_t table_floats(const ffn_transform *job) {
  return FFN_SIGN_TABLE + ffn_round_up((int64_t)job->order * job->order, FFN_CPU_PADDING);  // enough for either kind
}

// Narrow runs meet M in groups, which fill two vectors.
static int64_t segment_runs(const ffn_transform *job) {
  const int64_t group = ffn_has_matrix(job) ? ffn_max(FFN_CPU_PADDING >> job->bits, 1) : 1;
  return ffn_max(SEGMENT / ffn_run_length(job) / group, 1) * group;
}

static int64_t scratch_floats(const ffn_transform *job) {
  return ffn_round_up(segment_runs(job) * ffn_run_length(job), FFN_CPU_HADAMARD_STEP) + FFN_CPU_HADAMARD_STEP +
         (int64_t)job->order * 5 * FFN_CPU_PADDING;
}

int64_t ffn_cpu_transform_workspace(const ffn_context *context, const ffn_transform *job) {
  // Rounded up, so that ten times the rows never need more than ten times the workspace.
  const int64_t runs = job->m * job->runs_per_row, shares = ffn_ceil_div(runs * ffn_run_length(job), MIN_SHARE);
  const int64_t workers = ffn_min(ffn_min(shares, runs), context->threads);
  return (table_floats(job) + workers * scratch_floats(job)) * (int64_t)sizeof(float);
}

static void transform_share(void *data, int64_t item, int worker) {
  const plan *p = data;
  const ffn_transform *job = p->job;
  const int64_t length = ffn_run_length(job), end = ffn_min((item + 1) * p->share, job->m * job->runs_per_row);
  const bool dense = job->x_stride == job->runs_per_row * length && job->out_stride == job->x_stride;
  for (int64_t run = item * p->share, runs = 0; run < end; run += runs) {
    runs = ffn_min(segment_runs(job), end - run);
    if (!dense) runs = ffn_min(runs, job->runs_per_row - run % job->runs_per_row);
    const int64_t next = run + runs < end ? run + runs : run;
    const ffn_cpu_segment segment = {
        .x = ffn_element(job->x, job->dtype, ffn_run_start(job, run, job->x_stride)),
        .next_x = ffn_element(job->x, job->dtype, ffn_run_start(job, next, job->x_stride)),
        .out = ffn_element(job->out, job->dtype, ffn_run_start(job, run, job->out_stride)),
        .count = runs * length,
        .streams = job->x != job->out && ffn_cpu_streams(job->m * job->runs_per_row * length, job->dtype),
        .is_last = next == run,
        .scratch = p->scratch + worker * scratch_floats(job)};
    p->entry->hadamard(job, &p->factors, &segment);
  }
}

static void spell_out_matrix(plan *p, float *table) {
  const ffn_transform *job = p->job;
  p->factors.table = table;
  for (int32_t i = 0; i < job->order; i++) {
    p->factors.row[i] = job->signs ? job->signs->row[i] : i * job->order;
    p->factors.column[i] = job->signs ? job->signs->column[i] : i;
  }
  if (!job->signs) {
    ffn_cpu_widen_scalar(job->matrix_dtype, job->matrix, job->order, job->order, table, job->order);
    return;
  }
  for (int i = 0; i < job->signs->entries; i++) table[i] = ffn_entry_is_negative(job->signs, i) ? -1 : 1;
  uint16_t *pick = (uint16_t *)(table + FFN_SIGN_TABLE);
  p->factors.picks = pick;
  for (int first = 0; first < job->order; first += 4)
    for (int b = 0; b < job->order; b += 4)
      for (int a = first; a < first + 4; a++, pick++) {
        *pick = 0;
        for (int i = 0; i < 4; i++) *pick |= (table[p->factors.row[a] + p->factors.column[b + i]] < 0) << i;
      }
}

ffn_status ffn_cpu_transform(const ffn_context *context, const ffn_transform *job, void *workspace) {
  const int workers = worker_count(context, job);
  const int64_t runs = job->m * job->runs_per_row;
  plan p = {.job = job,
            .entry = ffn_cpu_choose_for(context->max_tier, FFN_CPU_HADAMARD),
            .share = ffn_min(ffn_ceil_div(runs, workers), ffn_ceil_div(MAX_SHARE, ffn_run_length(job))),
            .scratch = (float *)workspace + table_floats(job)};
  if (ffn_has_matrix(job)) spell_out_matrix(&p, workspace);
  ffn_report_kernel(context, p.entry->name);
  ffn_cpu_parallel(context, workers, ffn_ceil_div(runs, p.share), transform_share, &p);
  return FFN_OK;
}
