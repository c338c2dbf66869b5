// Exchanges between the ranks of one machine, through memory that they all map.
//
// Each rank has a mailbox that only it writes. Values go in rounds of up to a slot: a rank fills a slot, counts the
// round, waits until the others have counted it too, and reads their slots. Rounds take two slots in turn. That is
// safe, as a rank counts a round only after it has read the one before.
//
// A wait has no limit. The engine sees a rank's death or silence, and then ends the others.
#include "system.h"

#include "pool.h"
#include "vector.h"

enum { SLOT_VALUES = 1 << 19, PIPE_SLOTS = 4, ITEM_VALUES = 8192, PATIENCE_NS = 2000000 };

// From this size on, each of more than two ranks adds up only its own part: a second round, but far fewer bytes.
enum { SCATTER_VALUES = 1 << 16 };

typedef struct {
  _Alignas(128) atomic_uint value;
  atomic_uint sleepers;
} Counter;

typedef struct {
  Counter rounds, sent, received;
  _Alignas(4096) float slots[2][SLOT_VALUES], pipe[PIPE_SLOTS][SLOT_VALUES];
} Mailbox;
_Static_assert(sizeof(Mailbox) <= MAILBOX_BYTES, "a rank's part of the shared memory holds its mailbox");

// Some of an exchange's values, which are numbered row after row, `width` to a row.
typedef struct {
  const ExchangeArguments *exchange;
  int width, count;
  int64_t first;
  unsigned number;  // of the round, counted from the start of the process
  float *slot;      // the one to fill, or in a pipe the one to read
} Round;

static unsigned count_of(Counter *counter) { return atomic_load_explicit(&counter->value, memory_order_acquire); }

static void count_one(Counter *counter) {
  atomic_fetch_add(&counter->value, 1);
  if (atomic_load(&counter->sleepers)) wake_all_on(&counter->value);
}

// Counters wrap around.
static void await_count(Counter *counter, unsigned wanted) {
  unsigned seen;
  for (int64_t start = now_ns(), waited = 0; (int)((seen = count_of(counter)) - wanted) < 0;
       waited = now_ns() - start) {
    if (waited < PATIENCE_NS) {
      relax(waited);
      continue;
    }
    atomic_fetch_add(&counter->sleepers, 1);
    sleep_on(&counter->value, seen);
    atomic_fetch_sub(&counter->sleepers, 1);
  }
}

// Ranks are numbered from the first of this stage, so the previous stage's are negative.
static Mailbox *mailbox_of(const ExchangeArguments *exchange, int rank) {
  return (Mailbox *)(exchange->mailboxes + (int64_t)rank * MAILBOX_BYTES);
}

static const float *slot_of(const Round *round, int rank) {
  return mailbox_of(round->exchange, rank)->slots[round->number % 2];
}

static int item_count(const Round *round) { return CEIL_DIV(round->count, ITEM_VALUES); }

// The values of an item that lie in one row: `count` of them, from `at` in a slot and from `column` in the row.
typedef struct {
  int at, count, row, column;
} Span;

static Span span_at(const Round *round, int item, int at) {
  int64_t value = round->first + at;
  int column = (int)(value % round->width), end = MIN(round->count, (item + 1) * ITEM_VALUES);
  return (Span){at, MIN(end - at, round->width - column), (int)(value / round->width), column};
}

#define EACH_SPAN                                                        \
  for (Span span = span_at(round, item, item * ITEM_VALUES); span.count; \
       span = span_at(round, item, span.at + span.count))

// x may be narrower than the round, for the last rank of a gather.
static void fill_slot(const void *job, int item, const Worker *worker) {
  const Round *round = job;
  const Rows *x = &round->exchange->x;
  EACH_SPAN {
    int count = MIN(span.count, x->width - span.column);
    if (count > 0) memcpy(round->slot + span.at, row_at(x, span.row) + span.column, count * sizeof(float));
  }
}

// Copies a slot's values to the columns of `out` from `first_column` on, as far as there are any.
static void read_slot(const Round *round, int item, const float *slot, int first_column) {
  const Rows *out = &round->exchange->out;
  EACH_SPAN {
    int column = first_column + span.column, count = MIN(span.count, out->width - column);
    if (count > 0) memcpy(row_at(out, span.row) + column, slot + span.at, count * sizeof(float));
  }
}

// ((rank 0's + rank 1's) + rank 2's) + ...
static void add_slots(const Round *round, int at, int count, float *out) {
  const float *so_far = slot_of(round, 0) + at;
  for (int rank = 1; rank < round->exchange->ranks; rank++, so_far = out) {
    const float *term = slot_of(round, rank) + at;
    for (int i = 0; i < count; i += LANES)
      v_store_some(out + i, v_load_some(so_far + i, count - i) + v_load_some(term + i, count - i), count - i);
  }
}

static void add_to_rows(const void *job, int item, const Worker *worker) {
  const Round *round = job;
  EACH_SPAN add_slots(round, span.at, span.count, row_at(&round->exchange->out, span.row) + span.column);
}

// In a scattered sum, the ranks take the items in turn.
static void add_own_part(const void *job, int index, const Worker *worker) {
  const Round *round = job;
  int at = (index * round->exchange->ranks + round->exchange->rank) * ITEM_VALUES;
  if (at < round->count) add_slots(round, at, MIN(ITEM_VALUES, round->count - at), round->slot + at);
}

static void read_parts(const void *job, int item, const Worker *worker) {
  const Round *round = job;
  read_slot(round, item, slot_of(round, item % round->exchange->ranks), 0);
}

static void read_columns(const void *job, int index, const Worker *worker) {
  const Round *round = job;
  int rank = index % round->exchange->ranks;
  read_slot(round, index / round->exchange->ranks, slot_of(round, rank), rank * round->width);
}

static void read_pipe(const void *job, int item, const Worker *worker) {
  read_slot(job, item, ((const Round *)job)->slot, 0);
}

// Has `items` of the task fill this rank's next slot, and waits until all ranks have filled theirs.
static void post(Pool *pool, Round *round, int items, Task *task) {
  const ExchangeArguments *exchange = round->exchange;
  Mailbox *own = mailbox_of(exchange, exchange->rank);
  unsigned number = count_of(&own->rounds) + 1;
  round->slot = own->slots[number % 2];
  pool_for(pool, items, task, round);
  round->number = number;
  count_one(&own->rounds);
  for (int rank = 0; rank < exchange->ranks; rank++) await_count(&mailbox_of(exchange, rank)->rounds, number);
}

static bool next_round(Round *round, const Rows *rows) {
  round->first += round->count;
  round->count = (int)MIN(SLOT_VALUES, (int64_t)*rows->count * round->width - round->first);
  return round->count > 0;
}

// x [rows][width] of two or more ranks to their sum in out, which may be x.
int octavo_sum_ranks(Pool *pool, const void *arguments) {
  const ExchangeArguments *exchange = arguments;
  for (Round round = {exchange, exchange->x.width}; next_round(&round, &exchange->x);) {
    bool scatters = exchange->ranks > 2 && round.count >= SCATTER_VALUES;
    post(pool, &round, item_count(&round), fill_slot);
    if (scatters) post(pool, &round, CEIL_DIV(item_count(&round), exchange->ranks), add_own_part);
    pool_for(pool, item_count(&round), scatters ? read_parts : add_to_rows, &round);
  }
  return 0;
}

// Each rank's x [rows][ceil(width / ranks)], or for the last one fewer, to out [rows][width].
int octavo_gather_ranks(Pool *pool, const void *arguments) {
  const ExchangeArguments *exchange = arguments;
  for (Round round = {exchange, CEIL_DIV(exchange->out.width, exchange->ranks)}; next_round(&round, &exchange->x);) {
    post(pool, &round, item_count(&round), fill_slot);
    pool_for(pool, item_count(&round) * exchange->ranks, read_columns, &round);
  }
  return 0;
}

// x [rows][width] to the next stage. It waits only while the pipe is full.
int octavo_send_to_stage(Pool *pool, const void *arguments) {
  const ExchangeArguments *exchange = arguments;
  Mailbox *own = mailbox_of(exchange, exchange->rank), *next = mailbox_of(exchange, exchange->rank + exchange->ranks);
  for (Round round = {exchange, exchange->x.width}; next_round(&round, &exchange->x); count_one(&own->sent)) {
    unsigned sent = count_of(&own->sent);
    await_count(&next->received, sent + 1 - PIPE_SLOTS);
    round.slot = own->pipe[sent % PIPE_SLOTS];
    pool_for(pool, item_count(&round), fill_slot, &round);
  }
  return 0;
}

// The previous stage's oldest rows to out [rows][width].
int octavo_receive_from_stage(Pool *pool, const void *arguments) {
  const ExchangeArguments *exchange = arguments;
  Mailbox *own = mailbox_of(exchange, exchange->rank), *last = mailbox_of(exchange, exchange->rank - exchange->ranks);
  for (Round round = {exchange, exchange->out.width}; next_round(&round, &exchange->out); count_one(&own->received)) {
    unsigned received = count_of(&own->received);
    await_count(&last->sent, received + 1);
    round.slot = last->pipe[received % PIPE_SLOTS];
    pool_for(pool, item_count(&round), read_pipe, &round);
  }
  return 0;
}
