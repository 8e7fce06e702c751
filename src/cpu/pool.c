// The caller offers each helper a task, works, and then takes back those that are still on offer. So it never waits
// for a helper to wake up.
#define _GNU_SOURCE  // for sched_getaffinity
#include "cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "core/backend.h"
#include "cpu/clock.h"

enum {
  SPIN_NANOSECONDS = 1000000,  // long enough for a model's other work between two layers
  PAUSES_PER_YIELD = 64,
};

enum { IDLE, OFFERED, WORKING };

// Each has a cache line, since one that all threads write would pass through them in turn.
typedef struct {
  _Alignas(64) _Atomic int state;
  _Atomic bool sleeps;
  ffn_thread_task *task;
  void *data;
} helper;

typedef struct {
  _Alignas(64) _Atomic bool stopping;

  _Alignas(64) _Atomic int sleepers;
  pthread_mutex_t mutex;
  pthread_cond_t alarm;
  int64_t spin_nanoseconds;
  cpu_set_t cores;  // the caller's, which the helpers inherited
  int size;
  _Atomic int numbered;  // helpers that have taken their place
  pthread_t threads[FFN_MAX_THREADS];
  helper helpers[FFN_MAX_THREADS];
} pool;

// Yields now and then, in case the thread that it waits for needs this core.
static void pause_briefly(unsigned round) {
  if (round % PAUSES_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static bool is_called(const pool *p, const helper *h) { return h->state == OFFERED || p->stopping; }

static bool take_offer(helper *h) {
  int offered = OFFERED;
  return h->state == OFFERED && atomic_compare_exchange_strong(&h->state, &offered, WORKING);
}

static bool spin_until_called(const pool *p, const helper *h) {
  const int64_t deadline = ffn_nanoseconds(CLOCK_MONOTONIC) + p->spin_nanoseconds;
  for (unsigned round = 1; !is_called(p, h); round++) {
    if (round % PAUSES_PER_YIELD == 0 && ffn_nanoseconds(CLOCK_MONOTONIC) > deadline) return false;
    pause_briefly(round);
  }
  return true;
}

// A helper that wakes too late for a task goes back to spinning, and is in time for the next.
static void sleep_once(pool *p, helper *h) {
  pthread_mutex_lock(&p->mutex);
  h->sleeps = true;
  p->sleepers++;
  if (!is_called(p, h)) pthread_cond_wait(&p->alarm, &p->mutex);  // NOLINT(bugprone-spuriously-wake-up-functions)
  p->sleepers--;
  h->sleeps = false;
  pthread_mutex_unlock(&p->mutex);
}

static bool any_sleeps(pool *p, int helpers) {
  if (atomic_fetch_add(&p->sleepers, 0) == 0) return false;  // a plain load could overtake the offers
  for (int place = 0; place < helpers; place++)
    if (p->helpers[place].sleeps) return true;
  return false;
}

static void wake_sleepers(pool *p) {
  pthread_mutex_lock(&p->mutex);
  pthread_cond_broadcast(&p->alarm);
  pthread_mutex_unlock(&p->mutex);
}

static void *help(void *data) {
  pool *p = data;
  const int place = p->numbered++;
  helper *h = &p->helpers[place];
  while (!p->stopping) {
    if (!spin_until_called(p, h)) {
      sleep_once(p, h);
    } else if (take_offer(h)) {
      h->task(h->data, place + 1);
      h->state = IDLE;
    }
  }
  return NULL;
}

static void stop_helpers(pool *p) {
  p->stopping = true;
  wake_sleepers(p);
  while (p->size > 0) pthread_join(p->threads[--p->size], NULL);
  p->numbered = 0;
  p->stopping = false;
}

static void start_helpers(pool *p, int count) {
  // Helpers follow the caller to other cores, unless those are too few: then it has pinned only itself.
  cpu_set_t cores;
  const bool moved = sched_getaffinity(0, sizeof cores, &cores) == 0 && !CPU_EQUAL(&cores, &p->cores);
  if (moved && CPU_COUNT(&cores) > count) stop_helpers(p);
  if (moved && p->size == 0) p->cores = cores;
  while (p->size < count && pthread_create(&p->threads[p->size], NULL, help, p) == 0) p->size++;
}

static void destroy(void *data) {
  pool *p = data;
  stop_helpers(p);
  pthread_cond_destroy(&p->alarm);
  pthread_mutex_destroy(&p->mutex);
  free(p);
}

static pthread_key_t own_pool_key;
static bool has_key;
static pthread_once_t prepared = PTHREAD_ONCE_INIT;

// The helpers stayed in the parent, and one of them may have held the mutex.
static void abandon_in_child(void) {
  free(pthread_getspecific(own_pool_key));
  pthread_setspecific(own_pool_key, NULL);
}

static void prepare(void) {
  has_key = pthread_key_create(&own_pool_key, destroy) == 0 && pthread_atfork(NULL, NULL, abandon_in_child) == 0;
}

// NULL if there is no memory for one.
static pool *own_pool(void) {
  pthread_once(&prepared, prepare);
  if (!has_key) return NULL;
  pool *p = pthread_getspecific(own_pool_key);
  if (p) return p;
  p = aligned_alloc(_Alignof(pool), sizeof *p);
  if (!p) return NULL;
  const char *policy = getenv("OMP_WAIT_POLICY");
  memset(p, 0, sizeof *p);  // a literal of this size might pass through the stack
  pthread_mutex_init(&p->mutex, NULL);
  pthread_cond_init(&p->alarm, NULL);
  p->spin_nanoseconds = policy && strcasecmp(policy, "passive") == 0 ? 0 : SPIN_NANOSECONDS;
  if (pthread_setspecific(own_pool_key, p) == 0) return p;
  free(p);
  return NULL;
}

static void offer(pool *p, int helpers, ffn_thread_task *task, void *data) {
  for (helper *h = p->helpers; h < p->helpers + helpers; h++) {
    h->task = task;
    h->data = data;
    atomic_store_explicit(&h->state, OFFERED, memory_order_release);  // a full barrier would wait for each line in turn
  }
  if (any_sleeps(p, helpers)) wake_sleepers(p);
}

void ffn_pool_run(int workers, ffn_thread_task *task, void *data) {
  pool *p = own_pool();
  if (!p) {
    for (int worker = 0; worker < workers; worker++) task(data, worker);
    return;
  }
  const int helpers = workers - 1;
  start_helpers(p, helpers);
  offer(p, helpers, task, data);
  task(data, 0);
  for (int place = 0; place < helpers; place++) {
    if (!take_offer(&p->helpers[place])) continue;
    task(data, place + 1);
    p->helpers[place].state = IDLE;
  }
  for (int place = 0; place < helpers; place++)
    for (unsigned round = 1; p->helpers[place].state != IDLE; round++) pause_briefly(round);
}

bool ffn_pool_has_room_for(int threads) {
  pool *p = own_pool();
  if (!p) return false;
  start_helpers(p, threads);
  if (p->size < threads) return false;
  stop_helpers(p);
  return true;
}
