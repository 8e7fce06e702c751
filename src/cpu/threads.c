#include "cpu/threads.h"

#include <stdatomic.h>

#include "common.h"
#include "cpu/float_mode.h"
#include "cpu/openmp.h"
#include "cpu/pool.h"

enum { MOST_SHARES = 16 };  // each takes a cache line of the stack, so more threads than this begin in groups

// Items that follow one another, and are taken from the front.
typedef struct {
  _Alignas(64) _Atomic int64_t next;
  int64_t end;
} share;

// A worker that has finished its own share helps with the others, so that a slow core holds nobody up.
typedef struct {
  ffn_cpu_work work;
  ffn_cpu_range_work range_work;  // in its place, with one share
  void *job;
  int64_t count, shortest;
  int workers, share_count;
  share shares[MOST_SHARES];
} item_queue;

// The workers begin at the shares in even groups. Each of these two functions is the other's inverse.
static int first_worker_of(const item_queue *queue, int number) { return queue->workers * number / queue->share_count; }

static int share_of(const item_queue *queue, int worker) {
  return ((worker + 1) * queue->share_count - 1) / queue->workers;
}

static int64_t first_item_of(const item_queue *queue, int number) {
  return queue->count * first_worker_of(queue, number) / queue->workers;
}

// A worker's first item is kept for it. So it begins at the same place in every call, and finds that data in its cache.
static void take_items(item_queue *queue, int worker) {
  const int own = share_of(queue, worker), place = worker - first_worker_of(queue, own);
  queue->work(queue->job, first_item_of(queue, own) + place, worker);
  if (queue->count == queue->workers) return;
  for (int i = 0; i < queue->share_count; i++) {
    share *s = &queue->shares[(own + i) % queue->share_count];
    while (s->next < s->end) {
      const int64_t item = atomic_fetch_add(&s->next, 1);
      if (item < s->end) queue->work(queue->job, item, worker);
    }
  }
}

// A range is two thirds of a fair part of what is left, so a worker may be slower by a third and still end in time.
static void take_ranges(item_queue *queue, int worker) {
  share *all = &queue->shares[0];
  for (int64_t left = all->end; left > 0; left = all->end - all->next) {
    const int64_t length = ffn_max(2 * left / (3 * (int64_t)queue->workers), queue->shortest);
    const int64_t begin = atomic_fetch_add(&all->next, length);
    if (begin < all->end) queue->range_work(queue->job, begin, ffn_min(begin + length, all->end), worker);
  }
}

static void drain(void *data, int worker) {
  item_queue *queue = data;
  const uintptr_t mode = ffn_enter_default_float_mode();
  if (queue->work)
    take_items(queue, worker);
  else
    take_ranges(queue, worker);
  ffn_restore_float_mode(mode);
}

static void drain_as_task(int64_t begin, int64_t end, void *queue) {
  for (int64_t worker = begin; worker < end; worker++) drain(queue, (int)worker);
}

static void drain_together(const ffn_context *context, item_queue *queue) {
  for (int i = 0; i < queue->share_count; i++) {
    const int kept = queue->work ? first_worker_of(queue, i + 1) - first_worker_of(queue, i) : 0;
    atomic_init(&queue->shares[i].next, first_item_of(queue, i) + kept);
    queue->shares[i].end = first_item_of(queue, i + 1);
  }
  if (context->parallel_for) {
    context->parallel_for(context->user_data, queue->workers, drain_as_task, queue);
  } else {
    // OpenMP's team is always whole, because libgomp ends and restarts threads whenever its size changes.
    if (!ffn_openmp_run(context->threads, queue->workers, drain, queue)) ffn_pool_run(queue->workers, drain, queue);
  }
}

static void run_items(const ffn_context *context, int workers, int most_shares, int64_t count, ffn_cpu_work work,
                      void *job) {
  item_queue queue;  // not zeroed, since small calls would notice
  queue.work = work;
  queue.job = job;
  queue.count = count;
  queue.workers = (int)ffn_min(workers, count);
  queue.share_count = (int)ffn_min(queue.workers, most_shares);
  if (queue.workers > 1)
    drain_together(context, &queue);
  else
    for (int64_t item = 0; item < count; item++) work(job, item, 0);
}

void ffn_cpu_parallel(const ffn_context *context, int workers, int64_t count, ffn_cpu_work work, void *job) {
  run_items(context, workers, MOST_SHARES, count, work, job);
}

void ffn_cpu_parallel_in_order(const ffn_context *context, int workers, int64_t count, ffn_cpu_work work, void *job) {
  run_items(context, workers, 1, count, work, job);
}

void ffn_cpu_parallel_ranges(const ffn_context *context, int workers, int64_t count, int64_t shortest,
                             ffn_cpu_range_work work, void *job) {
  item_queue queue;
  queue.work = NULL;
  queue.range_work = work;
  queue.job = job;
  queue.count = count;
  queue.shortest = shortest;
  queue.workers = (int)ffn_min(workers, ffn_ceil_div(count, shortest));
  queue.share_count = 1;
  if (queue.workers > 1)
    drain_together(context, &queue);
  else
    work(job, 0, count, 0);
}
