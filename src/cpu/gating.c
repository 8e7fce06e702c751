// Shares the gate's outputs among threads in runs that ignore the ends of rows, so one wide token uses many cores.
#include "cpu/gating.h"

#include "core/backend.h"
#include "cpu/choice.h"
#include "cpu/threads.h"

enum { MIN_RUN = 4096, MAX_RUN = 1 << 17 };  // outputs that pay for waking a thread, and that keep the threads level

typedef struct {
  const ffn_gating *gating;
  ffn_cpu_gating_kernel *kernel;
  int64_t run;
} runs;

static void gate_run(void *job, int64_t item, int worker) {
  (void)worker;
  const runs *r = job;
  const int64_t n = r->gating->n;
  int64_t token = item * r->run / n, column = item * r->run % n;
  for (int64_t left = r->run; left > 0 && token < r->gating->m; token++, column = 0) {
    const int64_t count = ffn_min(left, n - column);
    r->kernel(r->gating, token, column, count);
    left -= count;
  }
}

ffn_status ffn_cpu_gating(const ffn_context *context, const ffn_gating *gating) {
  const ffn_cpu_gating_entry *entry = ffn_cpu_choose_gating(context->max_tier);
  const int64_t outputs = gating->m * gating->n;
  const int workers = (int)ffn_max(ffn_min(outputs / MIN_RUN, context->threads), 1);
  runs job = {gating, entry->kernel, ffn_min(ffn_round_up(ffn_ceil_div(outputs, workers), 64), MAX_RUN)};
  ffn_report_kernel(context, entry->name);
  ffn_cpu_parallel(context, workers, ffn_ceil_div(outputs, job.run), gate_run, &job);
  return FFN_OK;
}
