#include "cpu/threads.h"

#include <stdatomic.h>

#include "common.h"
#include "cpu/float_mode.h"
#include "cpu/openmp.h"
#include "cpu/pool.h"

// Each worker takes the next item that nobody has, so that a slow core holds nobody up.
typedef struct {
  ffn_cpu_work work;
  void *job;
  int64_t count;
  int workers;
  _Atomic int64_t next_item;
  _Atomic int next_worker;
} item_queue;

static void drain(void *data) {
  item_queue *queue = data;
  const int worker = atomic_fetch_add(&queue->next_worker, 1);
  if (worker >= queue->workers) return;
  const uintptr_t mode = ffn_enter_default_float_mode();
  for (int64_t item = 0; (item = atomic_fetch_add(&queue->next_item, 1)) < queue->count;)
    queue->work(queue->job, item, worker);
  ffn_restore_float_mode(mode);
}

static void drain_as_task(int64_t begin, int64_t end, void *queue) {
  if (begin < end) drain(queue);
}

void ffn_cpu_parallel(const ffn_context *context, int workers, int64_t count, ffn_cpu_work work, void *job) {
  item_queue queue = {.work = work, .job = job, .count = count, .workers = (int)ffn_min(workers, count)};
  if (queue.workers <= 1) {
    for (int64_t item = 0; item < count; item++) work(job, item, 0);
  } else if (context->parallel_for) {
    context->parallel_for(context->user_data, queue.workers, drain_as_task, &queue);
  } else {
    // OpenMP's team is always whole, because libgomp ends and restarts threads whenever its size changes.
    if (!ffn_openmp_run(context->threads, drain, &queue)) ffn_pool_run(queue.workers - 1, drain, &queue);
  }
}
