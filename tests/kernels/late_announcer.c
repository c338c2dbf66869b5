// Holds up the pool's caller just as it goes to wake a worker, until that worker has done the job and is asleep again.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>

static atomic_int waits;
static _Thread_local pthread_cond_t *wake_early;

static void await_waits(int count) {
  while (waits < count) sched_yield();
}

static int counted_wait(pthread_cond_t *condition, pthread_mutex_t *mutex) {
  waits++;
  return pthread_cond_wait(condition, mutex);
}

static int late_lock(pthread_mutex_t *mutex) {
  if (wake_early) {
    pthread_mutex_lock(mutex);
    int before = waits;
    pthread_cond_broadcast(wake_early);  // a spurious wake-up, which POSIX allows at any time
    pthread_mutex_unlock(mutex);
    wake_early = NULL;
    await_waits(before + 1);
  }
  return pthread_mutex_lock(mutex);
}

#define pthread_cond_wait counted_wait
#define pthread_mutex_lock late_lock
#include "pool.c"

static void count_item(const void *job, int item, const Worker *worker) { atomic_fetch_add((atomic_int *)job, 1); }

int main(void) {
  atomic_int items = 0;
  Pool *pool = octavo_pool_create(2);
  await_waits(1);
  wake_early = &pool->wake;
  pool_for(pool, 8, count_item, &items);
  await_waits(3);  // the late call woke it for nothing, and it sleeps once more
  octavo_pool_destroy(pool);
  return items != 8;
}
