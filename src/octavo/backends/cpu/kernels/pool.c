// A thread pool for jobs of a few microseconds, on machines whose cores have other work too.
//
// Each thread starts with an equal share of a job's items and takes them from the front; when it runs out, it takes
// from the back of the others' shares, first those on its own NUMA node. A job is over when its items are, so a thread
// that is asleep or has lost its core holds nobody up.
//
// Packing a matrix and decoding with it are both jobs of one item a panel. So a thread mostly reads the panels that it
// was the first to touch, which the system has put on its node.
#include "system.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "turns.h"

// A waiting thread spins, then offers its core to others, then sleeps. It waits longer during octavo_run, where the
// next job follows within microseconds.
enum { PATIENCE_BETWEEN_RUNS_NS = 150000, PATIENCE_IN_RUN_NS = 2000000 };

typedef struct {
  _Alignas(128) _Atomic uint64_t share;  // the next item in the low half, the end in the high half
  _Alignas(128) atomic_uint finished;    // items of all jobs so far. Many threads would queue for a shared counter
  _Alignas(128) Worker worker;
  Pool *pool;
  pthread_t thread;
  atomic_int node_first, node_threads;  // the members on its NUMA node
} Member;

struct Pool {
  int threads;
  pid_t process;
  Member *members;
  void *scratch;
  size_t scratch_bytes;
  pthread_mutex_t mutex;
  pthread_cond_t wake;
  _Alignas(128) atomic_uint generation;
  atomic_bool running, closing;
  atomic_int sleepers;
  Task *task;
  const void *job;
  _Alignas(128) unsigned posted;  // items of all jobs so far
};

static bool claim(Member *owner, bool from_front, int *item) {
  uint64_t share = atomic_load_explicit(&owner->share, memory_order_relaxed), rest;
  do {
    uint32_t next = (uint32_t)share, end = (uint32_t)(share >> 32);
    if (next == end) return false;
    *item = (int)(from_front ? next : end - 1);
    rest = from_front ? share + 1 : share - (UINT64_C(1) << 32);
  } while (!atomic_compare_exchange_weak(&owner->share, &share, rest));
  return true;
}

static bool is_done(const Pool *pool) {
  unsigned finished = 0;
  for (int i = 0; i < pool->threads; i++) finished += atomic_load(&pool->members[i].finished);
  return finished == pool->posted;
}

// The job is read only after a claim: an unreported item keeps it from ending, so it cannot change meanwhile.
//
// Looking through many threads' shares takes microseconds, which the job's end must not wait for. So items are
// reported share by share, and the search stops once the caller sees them all done or a worker sees a later job.
static void work(Pool *pool, Member *member, unsigned generation) {
  const Worker *worker = &member->worker;
  int first = member->node_first, near = member->node_threads;
  for (int step = 0; step < pool->threads; step++) {
    int index = first + (step < near ? (worker->index - first + step) % near : step);
    Member *owner = &pool->members[index % pool->threads];
    int done = 0;
    for (int item; claim(owner, step == 0, &item); done++) pool->task(pool->job, item, worker);
    if (done) atomic_store_explicit(&member->finished, member->finished + done, memory_order_release);
    if (worker->index ? atomic_load(&pool->generation) != generation : is_done(pool)) return;
  }
}

static void await_job(Pool *pool, unsigned seen) {
  for (int64_t start = now_ns(), waited = 0; atomic_load(&pool->generation) == seen; waited = now_ns() - start) {
    if (waited < (atomic_load(&pool->running) ? PATIENCE_IN_RUN_NS : PATIENCE_BETWEEN_RUNS_NS)) {
      relax(waited);
      continue;
    }
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->sleepers, 1);
    // Each wait is counted afresh: the announcement of a job that is already seen may come late and clear the count.
    if (atomic_load(&pool->generation) == seen) pthread_cond_wait(&pool->wake, &pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
  }
}

static void announce_job(Pool *pool) {
  atomic_fetch_add(&pool->generation, 1);
  if (!atomic_load(&pool->sleepers)) return;
  pthread_mutex_lock(&pool->mutex);
  atomic_store(&pool->sleepers, 0);
  pthread_mutex_unlock(&pool->mutex);
  pthread_cond_broadcast(&pool->wake);
}

static void *serve(void *argument) {
  Member *member = argument;
  Pool *pool = member->pool;
  prefer_fast_cores();
  for (;;) {
    unsigned seen = atomic_load(&pool->generation);
    if (atomic_load(&pool->closing)) return NULL;
    work(pool, member, seen);
    await_job(pool, seen);
  }
}

void pool_for(Pool *pool, int count, Task *task, const void *job) {
  const Worker *caller = &pool->members[0].worker;
  if (count <= 1 || pool->threads == 1) {
    for (int item = 0; item < count; item++) task(job, item, caller);
    return;
  }
  pool->task = task;
  pool->job = job;
  pool->posted += count;
  for (int i = 0; i < pool->threads; i++) {
    uint64_t next = (uint64_t)count * i / pool->threads;
    uint64_t end = (uint64_t)count * (i + 1) / pool->threads;
    atomic_store_explicit(&pool->members[i].share, end << 32 | next, memory_order_release);
  }
  announce_job(pool);
  work(pool, &pool->members[0], 0);
  for (int64_t start = now_ns(); !is_done(pool);) relax(now_ns() - start);
}

int pool_threads(const Pool *pool) { return pool->threads; }

static void *allocate(size_t bytes) { return aligned_alloc(128, (bytes + 127) / 128 * 128); }

void *pool_scratch(Pool *pool, size_t bytes) {
  if (bytes >= pool->scratch_bytes) {
    size_t roomy = bytes + bytes / 2 + 1;
    free(pool->scratch);
    pool->scratch = allocate(roomy);
    pool->scratch_bytes = pool->scratch ? roomy : 0;
  }
  return pool->scratch;
}

// Ends the threads of members 1 to `started` - 1. A forked child has none to end.
static void dismantle(Pool *pool, int started) {
  if (pool->process != getpid()) return;
  atomic_store(&pool->closing, true);
  announce_job(pool);
  for (int i = 1; i < started; i++) pthread_join(pool->members[i].thread, NULL);
  free(pool->scratch);
  free(pool);
}

Pool *octavo_pool_create(int32_t threads) {
  size_t header_bytes = sizeof(Pool) + threads * sizeof(Member);
  Pool *pool = allocate(header_bytes + (size_t)threads * WORKER_SCRATCH_BYTES);
  if (!pool) return NULL;
  memset(pool, 0, header_bytes);
  pool->threads = threads;
  pool->process = getpid();
  pool->members = (Member *)(pool + 1);
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->wake, NULL);
  for (int i = 0; i < threads; i++) {
    pool->members[i].pool = pool;
    pool->members[i].node_threads = threads;
    pool->members[i].worker = (Worker){i, (char *)pool + header_bytes + (size_t)i * WORKER_SCRATCH_BYTES};
  }

  // Signals belong to the program's own threads, and new threads inherit the mask.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int started = 1;
  while (started < threads && !pthread_create(&pool->members[started].thread, NULL, serve, &pool->members[started]))
    started++;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (started == threads) return pool;
  dismantle(pool, started);
  return NULL;
}

void octavo_pool_destroy(Pool *pool) { dismantle(pool, pool->threads); }

// The caller's thread is the program's own, and stays free.
int octavo_pool_bind(Pool *pool, int32_t first, int32_t end, const int32_t *processors, int32_t count) {
  for (int i = first; i < end; i++) {
    int error = i ? bind_thread(pool->members[i].thread, processors, count) : 0;
    if (error) return error;
    pool->members[i].node_first = first;
    pool->members[i].node_threads = end - first;
  }
  return 0;
}

int octavo_run(Pool *pool, const Call *calls, int32_t count) {
  int error = 0;
  prefer_fast_cores();
  bool takes_turns = turns.are_taken;
  for (int i = 0; i < count && !error;) {
    if (takes_turns) await_turn();
    atomic_store(&pool->running, true);
    do {
      error = calls[i].op(pool, calls[i].arguments);
    } while (++i < count && !error && !(takes_turns && is_turn_over()));
    atomic_store(&pool->running, false);
    if (takes_turns) end_turn();
  }
  return error;
}
