// Stands between the ops and their pool, for cores.py: the ops see many threads, but one runs and times every item.
// The linker's --wrap sends their calls here.
#include "system.h"

#include "pool.h"

#define PUBLIC __attribute__((visibility("default")))

// Each record is an op's address, the nanoseconds since the last record, a count of items, and each one's nanoseconds.
static int64_t *end, last_ns;
static intptr_t op;
static int threads = 1;

// NULL stops the trace. Returns where the previous one ended.
PUBLIC int64_t *trace_into(int64_t *records, int pretended_threads) {
  int64_t *previous = end;
  end = records;
  threads = pretended_threads;
  last_ns = now_ns();
  return previous;
}

static int64_t lap(void) {
  int64_t before = last_ns;
  return (last_ns = now_ns()) - before;
}

static void record(int count) {
  if (end) *end++ = op, *end++ = lap(), *end++ = count;
}

int __wrap_pool_threads(const Pool *pool) { return threads; }

void __real_pool_for(Pool *pool, int count, Task *task, const void *job);

void __wrap_pool_for(Pool *pool, int count, Task *task, const void *job) {
  static _Alignas(64) char scratch[WORKER_SCRATCH_BYTES];
  if (!end) return __real_pool_for(pool, count, task, job);
  record(count);
  for (int item = 0; item < count; item++) {
    task(job, item, &(Worker){0, scratch});
    *end++ = lap();
  }
}

// As octavo_run. What Python did before it counts as op 0.
PUBLIC int traced_run(Pool *pool, const Call *calls, int32_t count) {
  int error = 0;
  record(0);
  for (int i = 0; i < count && !error; i++) {
    op = (intptr_t)calls[i].op;
    error = calls[i].op(pool, calls[i].arguments);
    record(0);
  }
  op = 0;
  return error;
}
