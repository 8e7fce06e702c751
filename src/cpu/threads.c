#include "cpu/threads.h"

#include <stdatomic.h>

#include "common.h"
#include "cpu/float_mode.h"
#include "cpu/openmp.h"
#include "cpu/pool.h"

// Each worker takes the next items that nobody has, so that a slow core holds nobody up.
typedef struct {
  ffn_cpu_work work;
  ffn_cpu_range_work range_work;  // in its place
  void *job;
  int64_t count, shortest;
  int workers;
  _Atomic int64_t next_item;
  _Atomic int next_worker;
} item_queue;

static void take_items(item_queue *queue, int worker) {
  for (int64_t item = 0; (item = atomic_fetch_add(&queue->next_item, 1)) < queue->count;)
    queue->work(queue->job, item, worker);
}

// A range is two thirds of a fair share of what is left, so a worker may be slower by a third and still end in time.
static void take_ranges(item_queue *queue, int worker) {
  for (int64_t left = queue->count; left > 0; left = queue->count - queue->next_item) {
    const int64_t length = ffn_max(2 * left / (3 * (int64_t)queue->workers), queue->shortest);
    const int64_t begin = atomic_fetch_add(&queue->next_item, length);
    if (begin < queue->count) queue->range_work(queue->job, begin, ffn_min(begin + length, queue->count), worker);
  }
}

static void drain(void *data) {
  item_queue *queue = data;
  const int worker = atomic_fetch_add(&queue->next_worker, 1);
  if (worker >= queue->workers) return;
  const uintptr_t mode = ffn_enter_default_float_mode();
  (queue->work ? take_items : take_ranges)(queue, worker);
  ffn_restore_float_mode(mode);
}

static void drain_as_task(int64_t begin, int64_t end, void *queue) {
  if (begin < end) drain(queue);
}

static void drain_together(const ffn_context *context, item_queue *queue) {
  if (context->parallel_for) {
    context->parallel_for(context->user_data, queue->workers, drain_as_task, queue);
  } else {
    // OpenMP's team is always whole, because libgomp ends and restarts threads whenever its size changes.
    if (!ffn_openmp_run(context->threads, drain, queue)) ffn_pool_run(queue->workers - 1, drain, queue);
  }
}

void ffn_cpu_parallel(const ffn_context *context, int workers, int64_t count, ffn_cpu_work work, void *job) {
  item_queue queue = {.work = work, .job = job, .count = count, .workers = (int)ffn_min(workers, count)};
  if (queue.workers > 1)
    drain_together(context, &queue);
  else
    for (int64_t item = 0; item < count; item++) work(job, item, 0);
}

void ffn_cpu_parallel_ranges(const ffn_context *context, int workers, int64_t count, int64_t shortest,
                             ffn_cpu_range_work work, void *job) {
  item_queue queue = {.range_work = work, .job = job, .count = count, .shortest = shortest};
  queue.workers = (int)ffn_min(workers, ffn_ceil_div(count, shortest));
  if (queue.workers > 1)
    drain_together(context, &queue);
  else
    work(job, 0, count, 0);
}
