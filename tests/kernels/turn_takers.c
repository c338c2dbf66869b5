// Two threads, each with a pool, run tables of ops at once. Prints how often ops overlapped and the runs changed over.
#include "pool.c"

#include <stdio.h>

enum { OPS = 40 };

static atomic_int inside, overlaps, changes;
static Pool *_Atomic last;
static atomic_int started;

static int op(Pool *pool, const void *arguments) {
  (void)arguments;
  overlaps += inside++ > 0;
  changes += atomic_exchange(&last, pool) != pool;
  nanosleep(&(struct timespec){.tv_nsec = LONGEST_TURN_NS / 4}, NULL);
  inside--;
  return 0;
}

static void *run(void *unused) {
  Pool *pool = octavo_pool_create(1);
  Call calls[OPS];
  for (int i = 0; i < OPS; i++) calls[i] = (Call){op, NULL};
  for (started++; started < 2;) sched_yield();
  octavo_run(pool, calls, OPS);
  return unused;
}

int main(int count, char **words) {
  (void)words;
  if (count > 1) octavo_share_cores();
  pthread_t other;
  pthread_create(&other, NULL, run, NULL);
  run(NULL);
  pthread_join(other, NULL);
  printf("%d %d\n", overlaps, changes);
}
