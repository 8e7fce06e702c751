#include "cpu/rows.h"

#include "cpu/choice.h"
#include "cpu/threads.h"

enum { MIN_RUN = 4096, MAX_RUN = 1 << 17 };  // elements that pay for waking a thread, and that keep the threads level

// An [m, n] output, cut into runs that ignore the ends of rows, so that one wide token uses many cores.
typedef struct {
  ffn_cpu_row_kernel *kernel;
  const void *job;
  int64_t m, n, run;
} runs;

static void compute_run(void *data, int64_t item, int worker) {
  (void)worker;
  const runs *r = data;
  int64_t token = item * r->run / r->n, column = item * r->run % r->n;
  for (int64_t left = r->run; left > 0 && token < r->m; token++, column = 0) {
    const int64_t count = ffn_min(left, r->n - column);
    r->kernel(r->job, token, column, count);
    left -= count;
  }
}

// Runs are a multiple of `unit` elements.
static ffn_status share_rows(const ffn_context *context, ffn_cpu_row_operation operation, const void *job, int64_t m,
                             int64_t n, int64_t unit) {
  const ffn_cpu_row_entry *entry = ffn_cpu_choose_rows(context->max_tier);
  const int workers = (int)ffn_max(ffn_min(m * n / MIN_RUN, context->threads), 1);
  runs r = {entry->kernels[operation], job, m, n, ffn_round_up(ffn_min(ffn_ceil_div(m * n, workers), MAX_RUN), unit)};
  ffn_report_kernel(context, entry->names[operation]);
  ffn_cpu_parallel(context, workers, ffn_ceil_div(m * n, r.run), compute_run, &r);
  return FFN_OK;
}

ffn_status ffn_cpu_gating(const ffn_context *context, const ffn_gating *job) {
  return share_rows(context, FFN_CPU_ACT_AND_MUL, job, job->m, job->n, 64);
}

ffn_status ffn_cpu_mix(const ffn_context *context, const ffn_mixing *job) {
  return share_rows(context, FFN_CPU_MIX, job, job->m, job->n, 64);
}

ffn_status ffn_cpu_route(const ffn_context *context, const ffn_routing *job) {
  return share_rows(context, FFN_CPU_ROUTE, job, job->m, job->experts, job->experts);
}
