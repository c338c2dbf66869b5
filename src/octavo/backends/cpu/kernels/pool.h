// Threads and scratch memory for the ops.
#pragma once
#include <errno.h>
#include <stddef.h>

#include "octavo.h"

enum { WORKER_SCRATCH_BYTES = 256 << 10 };

typedef struct {
  int index;
  void *scratch;  // WORKER_SCRATCH_BYTES of its own, aligned to 64
} Worker;

typedef void Task(const void *job, int item, const Worker *worker);

// Runs task(job, item) for each item below `count`, and returns when all are done. A thread mostly gets consecutive
// items, so a task may prefetch for the next. What an item computes must not depend on the thread that runs it.
void pool_for(Pool *pool, int count, Task *task, const void *job);

int pool_threads(const Pool *pool);

// How many of a job's `units` to put in an item: `most`, or as few as `least` if some thread would otherwise get none.
static inline int pool_grain(const Pool *pool, int64_t units, int least, int most) {
  int64_t threads = pool_threads(pool), each = (units + threads - 1) / threads;
  return each < least ? least : each > most ? most : (int)each;
}

// Memory that the threads share, aligned to 64 and valid until the next call; NULL if there is none to be had.
void *pool_scratch(Pool *pool, size_t bytes);
