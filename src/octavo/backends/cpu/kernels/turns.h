// Lets the pools of several engines share the cores: one runs at a time, in the order in which they asked.
//
// It is off until octavo_share_cores is called. Only pool.c includes this file.
#pragma once
#include "system.h"

#include "octavo.h"

// A run that others wait for passes the turn on between two ops, so a short query never waits for a long prompt. It
// may keep it twice as long as the last holder did: long runs thus change over rarely, as that wakes every thread, and
// a model that is loading, with hundreds of tiny runs, gets through them soon.
enum { SHORTEST_TURN_NS = 1000000, LONGEST_TURN_NS = 10000000 };

static struct {
  atomic_bool are_taken;
  pthread_mutex_t mutex;
  pthread_cond_t changed;
  atomic_uint next, current;  // tickets
  int64_t start_ns, last_length_ns;
} turns = {.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

void octavo_share_cores(void) { turns.are_taken = true; }

static void await_turn(void) {
  pthread_mutex_lock(&turns.mutex);
  for (unsigned ticket = turns.next++; ticket != turns.current;) pthread_cond_wait(&turns.changed, &turns.mutex);
  pthread_mutex_unlock(&turns.mutex);
  turns.start_ns = now_ns();
}

static void end_turn(void) {
  turns.last_length_ns = now_ns() - turns.start_ns;
  pthread_mutex_lock(&turns.mutex);
  turns.current++;
  pthread_mutex_unlock(&turns.mutex);
  pthread_cond_broadcast(&turns.changed);
}

static bool is_turn_over(void) {
  if (turns.next - turns.current == 1) return false;
  int64_t length_ns = now_ns() - turns.start_ns;
  return length_ns >= LONGEST_TURN_NS || (length_ns >= SHORTEST_TURN_NS && length_ns >= 2 * turns.last_length_ns);
}
