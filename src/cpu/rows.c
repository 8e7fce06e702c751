#include "cpu/rows.h"

#include "cpu/choice.h"
#include "cpu/threads.h"

enum {
  MIN_RUN = 4096,     // elements that pay for waking a thread
  MAX_RUN = 1 << 17,  // and that keep the threads level
  RUN_MULTIPLE = 64,
};

// An [m, n] output, cut into runs that ignore the ends of rows, so that one wide token uses many cores.
typedef struct {
  ffn_cpu_row_kernel *kernel;
  const void *job;
  int64_t m, n, run;
  bool joins_rows;  // then a run is whole rows, which the kernel takes at once
} runs;

static void compute_run(void *data, int64_t item, int worker) {
  (void)worker;
  const runs *r = data;
  int64_t token = item * r->run / r->n, column = item * r->run % r->n;
  if (r->joins_rows) {
    r->kernel(r->job, token, 0, ffn_min(r->run, (r->m - token) * r->n));
    return;
  }
  for (int64_t left = r->run; left > 0 && token < r->m; token++, column = 0) {
    const int64_t count = ffn_min(left, r->n - column);
    r->kernel(r->job, token, column, count);
    left -= count;
  }
}

static int worker_count(const ffn_context *context, int64_t elements) {
  return (int)ffn_max(ffn_min(elements / MIN_RUN, context->threads), 1);
}

static int64_t run_length(int64_t elements, int workers) { return ffn_min(ffn_ceil_div(elements, workers), MAX_RUN); }

static ffn_status share_rows(const ffn_context *context, ffn_cpu_job kind, const void *job, int64_t m, int64_t n,
                             bool joins_rows) {
  const ffn_cpu_entry *entry = ffn_cpu_choose_for(context->max_tier, kind);
  const int workers = worker_count(context, m * n);
  runs r = {entry->rows, job, m, n, ffn_round_up(run_length(m * n, workers), joins_rows ? n : RUN_MULTIPLE),
            joins_rows};
  ffn_report_kernel(context, entry->name);
  ffn_cpu_parallel(context, workers, ffn_ceil_div(m * n, r.run), compute_run, &r);
  return FFN_OK;
}

ffn_status ffn_cpu_gating(const ffn_context *context, const ffn_gating *job) {
  const bool joins_rows = job->n <= FFN_CPU_SHORT_ROW && job->out_stride == job->n && !job->interleaved;
  return share_rows(context, FFN_CPU_ACT_AND_MUL, job, job->m, job->n, joins_rows);
}

ffn_status ffn_cpu_mix(const ffn_context *context, const ffn_mixing *job) {
  return share_rows(context, FFN_CPU_MIX, job, job->m, job->n, false);
}

// Dequantising takes whole rows of one expert.
typedef struct {
  ffn_cpu_dequantizer *kernel;
  const ffn_decoding *job;
  int64_t rows_per_run, runs_per_expert;
} decoding_runs;

static void dequantize_run(void *data, int64_t item, int worker) {
  (void)worker;
  const decoding_runs *r = data;
  const int64_t row = item % r->runs_per_expert * r->rows_per_run;
  r->kernel(r->job, (int32_t)(item / r->runs_per_expert), row, ffn_min(r->rows_per_run, r->job->n - row));
}

ffn_status ffn_cpu_dequantize(const ffn_context *context, const ffn_decoding *job) {
  const ffn_cpu_entry *entry = ffn_cpu_choose_for(context->max_tier, FFN_CPU_DEQUANTIZE);
  const int64_t elements = job->experts * job->n * job->k;
  const int workers = worker_count(context, elements);
  const int64_t rows = ffn_round_up(ffn_ceil_div(run_length(elements, workers), job->k), 8);
  decoding_runs r = {entry->dequantize, job, rows, ffn_ceil_div(job->n, rows)};
  ffn_report_kernel(context, entry->name);
  ffn_cpu_parallel(context, workers, job->experts * r.runs_per_expert, dequantize_run, &r);
  return FFN_OK;
}

// Routing takes whole tokens, and each worker has its scratch in the workspace.
typedef struct {
  ffn_cpu_route_kernel *kernel;
  const ffn_routing *job;
  int64_t tokens_per_run;
  char *workspace;
} routing_runs;

// route_few visits every expert for each choice.
static bool has_few_experts(const ffn_routing *job) {
  enum { MOST_VISITS = 1024 };
  return job->experts <= FFN_CPU_FEW_EXPERTS && job->experts * job->top_k <= MOST_VISITS &&
         job->top_groups >= job->groups;
}

// In each array of the scratch.
static int64_t route_room(const ffn_routing *job) {
  enum { MOST_LANES = 16 };
  return ffn_round_up(job->experts * (has_few_experts(job) ? (int64_t)MOST_LANES : 1), FFN_CPU_PADDING);
}

static int64_t route_scratch_bytes(const ffn_routing *job) {
  return route_room(job) * (int64_t)(2 * sizeof(float) + 3 * sizeof(int32_t));
}

static void route_run(void *data, int64_t item, int worker) {
  const routing_runs *r = data;
  const int64_t room = route_room(r->job);
  ffn_cpu_route_scratch scratch = {.scores = (float *)(r->workspace + worker * route_scratch_bytes(r->job))};
  scratch.biased = scratch.scores + room;
  scratch.keys = (int32_t *)(scratch.biased + room);
  scratch.group_keys = scratch.keys + room;
  scratch.listed = scratch.group_keys + room;
  const int64_t end = ffn_min((item + 1) * r->tokens_per_run, r->job->m);
  r->kernel(r->job, item * r->tokens_per_run, end, scratch);
}

// Of one token, in elements. A choice takes longer than a score, and so does gathering the lanes of a token's own
// vectors.
static int64_t route_work(const ffn_routing *job) {
  return job->experts + 4 * job->top_k + (has_few_experts(job) ? 0 : 192);
}

// Rounded up, so that ten times the tokens never need more than ten times the workspace.
int64_t ffn_cpu_route_workspace(const ffn_context *context, const ffn_routing *job) {
  return worker_count(context, job->m * route_work(job) + MIN_RUN) * route_scratch_bytes(job);
}

ffn_status ffn_cpu_route(const ffn_context *context, const ffn_routing *job, void *workspace) {
  const ffn_cpu_entry *entry =
      ffn_cpu_choose_for(context->max_tier, has_few_experts(job) ? FFN_CPU_ROUTE_FEW : FFN_CPU_ROUTE);
  const int64_t elements = job->m * route_work(job);
  const int workers = worker_count(context, elements);
  routing_runs r = {entry->route, job, ffn_ceil_div(run_length(elements, workers), route_work(job)), workspace};
  ffn_report_kernel(context, entry->name);
  ffn_cpu_parallel(context, workers, ffn_ceil_div(job->m, r.tokens_per_run), route_run, &r);
  return FFN_OK;
}
