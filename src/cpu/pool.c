// The caller opens a number of seats, works, and then withdraws those that nobody took. So it never waits for a helper
// to wake up.
#define _GNU_SOURCE  // for sched_getaffinity
#include "cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <strings.h>

#include "core/backend.h"
#include "cpu/clock.h"

enum {
  SPIN_NANOSECONDS = 1000000,  // long enough for a model's other work between two layers
  PAUSES_PER_YIELD = 64,
};

typedef struct {
  _Alignas(64) _Atomic int open_seats;  // below zero if more helpers came than there were seats
  _Atomic bool stopping;
  ffn_thread_task *task;
  void *data;
  _Alignas(64) _Atomic int finished;

  _Alignas(64) _Atomic int sleepers;
  pthread_mutex_t mutex;
  pthread_cond_t alarm;
  int64_t spin_nanoseconds;
  cpu_set_t cores;  // the caller's, which the helpers inherited
  int size;
  _Atomic int numbered;  // helpers that have taken their number
  pthread_t helpers[FFN_MAX_THREADS];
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

static bool is_called(const pool *p) { return p->open_seats > 0 || p->stopping; }

static bool spin_until_called(const pool *p) {
  const int64_t deadline = ffn_nanoseconds(CLOCK_MONOTONIC) + p->spin_nanoseconds;
  for (unsigned round = 1; !is_called(p); round++) {
    if (round % PAUSES_PER_YIELD == 0 && ffn_nanoseconds(CLOCK_MONOTONIC) > deadline) return false;
    pause_briefly(round);
  }
  return true;
}

// A helper that wakes too late for a seat goes back to spinning, and is in time for the next.
static void sleep_once(pool *p) {
  pthread_mutex_lock(&p->mutex);
  p->sleepers++;
  if (!is_called(p)) pthread_cond_wait(&p->alarm, &p->mutex);  // NOLINT(bugprone-spuriously-wake-up-functions)
  p->sleepers--;
  pthread_mutex_unlock(&p->mutex);
}

static void wake_sleepers(pool *p) {
  if (p->sleepers == 0) return;
  pthread_mutex_lock(&p->mutex);
  pthread_cond_broadcast(&p->alarm);
  pthread_mutex_unlock(&p->mutex);
}

static void *help(void *data) {
  pool *p = data;
  const int number = ++p->numbered;
  while (!p->stopping) {
    if (!spin_until_called(p)) {
      sleep_once(p);
    } else if (atomic_fetch_sub(&p->open_seats, 1) > 0) {
      p->task(p->data, number);
      p->finished++;
    }
  }
  return NULL;
}

static void stop_helpers(pool *p) {
  p->stopping = true;
  wake_sleepers(p);
  while (p->size > 0) pthread_join(p->helpers[--p->size], NULL);
  p->numbered = 0;
  p->stopping = false;
}

static void start_helpers(pool *p, int count) {
  // Helpers follow the caller to other cores, unless those are too few: then it has pinned only itself.
  cpu_set_t cores;
  const bool moved = sched_getaffinity(0, sizeof cores, &cores) == 0 && !CPU_EQUAL(&cores, &p->cores);
  if (moved && CPU_COUNT(&cores) > count) stop_helpers(p);
  if (moved && p->size == 0) p->cores = cores;
  while (p->size < count && pthread_create(&p->helpers[p->size], NULL, help, p) == 0) p->size++;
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
  *p = (pool){.mutex = PTHREAD_MUTEX_INITIALIZER,
              .alarm = PTHREAD_COND_INITIALIZER,
              .spin_nanoseconds = policy && strcasecmp(policy, "passive") == 0 ? 0 : SPIN_NANOSECONDS};
  if (pthread_setspecific(own_pool_key, p) == 0) return p;
  free(p);
  return NULL;
}

void ffn_pool_run(int helpers, ffn_thread_task *task, void *data) {
  pool *p = own_pool();
  if (!p) {
    task(data, 0);
    return;
  }
  start_helpers(p, helpers);
  p->task = task;
  p->data = data;
  p->finished = 0;
  p->open_seats = helpers;
  wake_sleepers(p);
  task(data, 0);
  const int seated = helpers - (int)ffn_max(atomic_exchange(&p->open_seats, 0), 0);
  for (unsigned round = 1; p->finished < seated; round++) pause_briefly(round);
}

bool ffn_pool_has_room_for(int threads) {
  pool *p = own_pool();
  if (!p) return false;
  start_helpers(p, threads);
  if (p->size < threads) return false;
  stop_helpers(p);
  return true;
}
