// A tile of an encoder's queries, and the keys that it meets: what the float, int16 and AMX kernels share.
#pragma once
#include <float.h>

#include "octavo.h"
#include "vector.h"

enum { ROWS = ACCUMULATORS >= 24 ? 8 : 4, VECTORS = ACCUMULATORS / ROWS };
enum { TILE_QUERIES = VECTORS * LANES, KEY_BLOCK = 64 };

// A head's columns are short and lie far apart, so the hardware does not prefetch them. While a thread works on one
// head, it fetches the next head's queries, keys, values and results, a line of each at a time.
typedef struct {
  const float *parts[3], *results;
  int stride, result_stride, dim, column, rows;
} Upcoming;

INLINE void prefetch_upcoming(Upcoming *next) {
  if (!next->rows) return;
  size_t row = next->rows - 1;
  UNROLL for (int part = 0; part < 3; part++)
    __builtin_prefetch(next->parts[part] + row * next->stride + next->column, 0, 2);
  __builtin_prefetch(next->results + row * next->result_stride + next->column, 0, 2);
  next->column += 16;
  if (next->column >= next->dim) next->column = 0, next->rows--;
}

typedef struct {
  union {
    _Alignas(64) float scores[KEY_BLOCK][TILE_QUERIES];
    uint8_t spare[60 << 10];  // for the kernels that pack
  };
  Floats peaks[VECTORS], sums[VECTORS];
  Upcoming upcoming;
  _Alignas(64) float queries[MAX_HEAD_DIM][TILE_QUERIES], results[MAX_HEAD_DIM][TILE_QUERIES];
} QueryTile;

// One head's keys and values, each [keys][padded_dim] with rows `stride` apart.
typedef struct {
  const float *keys, *values;
  const float *biases;  // for key k and the tile's query q, at q - k; or NULL
  int dim, stride;
  const Words *packed_keys, *packed_values;
  const float *key_steps, *value_steps;  // for int16: what a code of 1 stands for, in each column
} Context;

// These pack `count` keys and values into the `room` that they would take as floats, with their count rounded up to 32.
void pack_as_integers(Context *context, int count, void *room);
void pack_for_amx(Context *context, int count, void *room);

// The tile's queries over keys [start, end) of a packed context.
void attend_on_integers(const Context *context, int start, int end, QueryTile *tile, int vectors);
void attend_on_amx(const Context *context, int start, int end, QueryTile *tile, int vectors);

// Calls `function` with one more argument: a constant equal to `count`.
#define WITH_VECTORS(count, function, ...) \
  ((count) == 1 ? function(__VA_ARGS__, 1) : (count) == 2 ? function(__VA_ARGS__, 2) : function(__VA_ARGS__, VECTORS))

INLINE int padded_dim(int dim) { return ROUND_UP(dim, 32); }

// A masked score thus weighs 2^-50, which changes no sum. Less would make products subnormal, and slow.
#define LEAST_BITS -50.0f
INLINE Floats v_weight(Floats bits) { return v_exp2(v_max(v_splat(LEAST_BITS), bits)); }

// To 1e-4, for weights that are then rounded to 16 bits.
INLINE Floats v_rough_weight(Floats bits) {
  bits = v_max(v_splat(LEAST_BITS), bits);
  return v_scale(V_POLYNOMIAL(v_fraction(bits), 0.07706934f, 0.22764249f, 0.69511735f, 1), bits);
}

// Swaps rows and lanes. Each round rotates the bits of a value's index by one.
INLINE void v_transpose(Floats block[LANES]) {
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    Floats next[LANES];
    UNROLL for (int i = 0; i < LANES; i++)
      next[i] = (Floats)v_alternate_lanes((Words)block[2 * i % LANES], (Words)block[2 * i % LANES + 1], 2 * i / LANES);
    UNROLL for (int i = 0; i < LANES; i++) block[i] = next[i];
  }
}
