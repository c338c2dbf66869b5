// An encoder's attention with both products on int16. Their sums are exact, and the softmax stays float32.
//
// Each column of a head's keys and values has a scale, which moves to the queries and to the results. Each query,
// and each query's weights in a block of keys, are then scaled so that their magnitudes add up to a limit, and no sum
// leaves int32. A word pairs two columns that are a vector apart, or two neighbouring keys, so packing moves nothing
// across lanes.
#include "encoder_attention.h"

enum { PAIRED = 2 * LANES };

#define LARGEST_VALUE 8192.0f
#define WEIGHT_TOTAL 262000.0f
#define LARGEST_CODE 32750.0f

// Keys and queries give up bits alike as heads grow. Rounding may add half a step to each value of a query.
INLINE float largest_key(int width) { return 92000 / sqrtf((float)width); }
INLINE float query_total(int width) { return 2.14e9f / largest_key(width) - (float)width / 2; }

typedef struct {
  union {
    Floats scores[KEY_BLOCK][VECTORS];
    Words weights[KEY_BLOCK / 2][VECTORS];  // They replace the scores as those are read.
  };
  Words queries[MAX_HEAD_DIM / 2][VECTORS];
} Scratch;
_Static_assert(sizeof(Scratch) <= sizeof(((QueryTile *)0)->spare), "it lies in the tile");

INLINE Words v_round_pair(Floats first, Floats first_factor, Floats second, Floats second_factor) {
  Floats rounder = v_splat(ROUNDER);
  return ((Words)v_fma(first, first_factor, rounder) & 0xffff) | (Words)v_fma(second, second_factor, rounder) << 16;
}

// Finds the steps of two vectors of columns, and their inverses. A step is not finite if any of its values is not.
INLINE void scale_columns(const float *rows, size_t stride, int count, float largest, float *steps, Floats factors[2]) {
  Words peaks[2] = {0};
  for (int row = 0; row < count; row++, rows += stride)
    UNROLL for (int v = 0; v < 2; v++) peaks[v] = v_max_words(peaks[v], (Words)v_abs(v_load(rows + v * LANES)));
  UNROLL for (int v = 0; v < 2; v++) {
    Floats step = v_max(v_splat(1e-20f), (Floats)peaks[v]) * (1 / largest);
    v_store(steps + v * LANES, step);
    factors[v] = 1.0f / step;
  }
}

// Keys become words [key][dim / 2], and values [key / 2][dim].
void pack_as_integers(Context *context, int count, void *room) {
  size_t stride = context->stride, width = padded_dim(context->dim), padded = ROUND_UP(count, ROWS);
  float *key_steps = room, *value_steps = key_steps + width;
  uint32_t *keys = (uint32_t *)(value_steps + width), *values = keys + padded * width / 2;
  for (size_t column = 0; column < width; column += PAIRED) {
    Floats factors[2];
    const float *row = context->keys + column;
    scale_columns(row, stride, count, largest_key((int)width), key_steps + column, factors);
    for (int key = 0; key < count; key++, row += stride) {
      Words pairs = v_round_pair(v_load(row), factors[0], v_load(row + LANES), factors[1]);
      v_store_words(keys + (key * width + column) / 2, pairs);
    }
    row = context->values + column;
    scale_columns(row, stride, count, LARGEST_VALUE, value_steps + column, factors);
    for (int key = 0; key < count; key += 2, row += 2 * stride) {
      const float *next = key + 1 < count ? row + stride : row;
      UNROLL for (int v = 0; v < 2; v++) {
        Words pairs = v_round_pair(v_load(row + v * LANES), factors[v], v_load(next + v * LANES), factors[v]);
        v_store_words(values + key / 2 * width + column + v * LANES, pairs);
      }
    }
  }
  context->key_steps = key_steps;
  context->value_steps = value_steps;
  context->packed_keys = (const Words *)keys;
  context->packed_values = (const Words *)values;
}

#define EACH_VECTOR UNROLL for (int v = 0; v < vectors; v++)
#define EACH_SUM UNROLL for (int r = 0; r < ROWS; r++) EACH_VECTOR

// Gives each query's step.
INLINE void round_queries(const Context *context, QueryTile *tile, Floats *steps, const int vectors) {
  Scratch *scratch = (Scratch *)tile->spare;
  int width = padded_dim(context->dim);
  Floats totals[VECTORS], peaks[VECTORS], factors[VECTORS];
  EACH_VECTOR totals[v] = peaks[v] = v_splat(0);
  for (int i = 0; i < width; i++) EACH_VECTOR {
    Floats query = v_load(&tile->queries[i][v * LANES]) * context->key_steps[i];
    v_store(&tile->queries[i][v * LANES], query);
    totals[v] += v_abs(query);
    peaks[v] = v_max(v_abs(query), peaks[v]);
  }
  EACH_VECTOR {  // In this order v_max passes a NaN on.
    steps[v] = v_max(v_splat(1e-30f), v_max(peaks[v] * (1 / LARGEST_CODE), totals[v] * (1 / query_total(width))));
    factors[v] = 1.0f / steps[v];
  }
  for (int pair = 0; pair < width / 2; pair++) {
    const float *first = tile->queries[pair / LANES * PAIRED + pair % LANES], *second = first + LANES * TILE_QUERIES;
    EACH_VECTOR scratch->queries[pair][v] =
        v_round_pair(v_load(first + v * LANES), factors[v], v_load(second + v * LANES), factors[v]);
  }
}

// sums [ROWS][vectors] = x @ y [K][vectors], with x[m][k] at m * row_step + k * step.
INLINE void multiply_pairs(const uint32_t *x, size_t row_step, size_t step, int K, Words (*y)[VECTORS],
                           Ints sums[ROWS][VECTORS], const int vectors) {
  EACH_SUM sums[r][v] = (Ints){0};
  do {
    EACH_SUM sums[r][v] = v_dot_pairs(sums[r][v], v_splat_word(x + r * row_step), (*y)[v]);
    x += step, y++;
  } while (--K);
}

// Turns a block's scores into codes. Gives the factors for the earlier blocks' results, and for this one's sums.
INLINE void weigh(QueryTile *tile, const float *biases, int count, Floats *kept, Floats *steps, const int vectors) {
  Scratch *scratch = (Scratch *)tile->spare;
  Floats peaks[VECTORS], sums[VECTORS], factors[VECTORS];
  EACH_VECTOR peaks[v] = v_splat(-FLT_MAX), sums[v] = v_splat(0);
  for (int key = 0; biases && key < count; key++)
    EACH_VECTOR scratch->scores[key][v] += v_load(biases - key + v * LANES);
  for (int key = 0; key < count; key++) EACH_VECTOR peaks[v] = v_max(scratch->scores[key][v], peaks[v]);
  // Against the block's own peak, so that the many small weights of a long sequence keep their share.
  for (int key = 0; key < count; key++) {
    prefetch_upcoming(&tile->upcoming);
    EACH_VECTOR sums[v] += scratch->scores[key][v] = v_rough_weight(scratch->scores[key][v] - peaks[v]);
  }
  EACH_VECTOR {
    Floats highest = v_max(peaks[v], tile->peaks[v]), share = v_weight(peaks[v] - highest);
    Floats step = v_max(v_splat(1 / LARGEST_CODE), sums[v] * (1 / WEIGHT_TOTAL));
    factors[v] = 1.0f / step;
    steps[v] = step * share;
    kept[v] = v_weight(tile->peaks[v] - highest);
    tile->peaks[v] = highest;
    tile->sums[v] = v_fma(tile->sums[v], kept[v], sums[v] * share);
    if (count % 2) scratch->scores[count][v] = v_splat(0);
  }
  for (int key = 0; key < count; key += 2) EACH_VECTOR {
    Floats first = scratch->scores[key][v], second = scratch->scores[key + 1][v];
    scratch->weights[key / 2][v] = v_round_pair(first, factors[v], second, factors[v]);
  }
}

INLINE void attend_vectors(const Context *context, int start, int end, QueryTile *tile, const int vectors) {
  Scratch *scratch = (Scratch *)tile->spare;
  size_t width = padded_dim(context->dim);
  Floats query_steps[VECTORS], kept[VECTORS], steps[VECTORS];
  Ints sums[ROWS][VECTORS];
  round_queries(context, tile, query_steps, vectors);
  for (int first = start; first < end; first += KEY_BLOCK) {
    int count = MIN(KEY_BLOCK, end - first);
    const uint32_t *keys = (const uint32_t *)context->packed_keys + first * width / 2;
    const uint32_t *values = (const uint32_t *)context->packed_values + first * width / 2;
    for (int key = 0; key < count; key += ROWS) {
      multiply_pairs(keys + key * width / 2, width / 2, 1, (int)width / 2, scratch->queries, sums, vectors);
      EACH_SUM scratch->scores[key + r][v] = __builtin_convertvector(sums[r][v], Floats) * query_steps[v];
    }
    weigh(tile, context->biases ? context->biases - first : NULL, count, kept, steps, vectors);
    for (int i = 0; i < ROUND_UP(context->dim, LANES); i += ROWS) {
      multiply_pairs(values + i, 1, width, CEIL_DIV(count, 2), scratch->weights, sums, vectors);
      EACH_SUM {
        float *result = &tile->results[i + r][v * LANES];
        Floats added = __builtin_convertvector(sums[r][v], Floats) * steps[v] * context->value_steps[i + r];
        v_store(result, first == start ? added : v_fma(v_load(result), kept[v], added));
      }
    }
  }
}

void attend_on_integers(const Context *context, int start, int end, QueryTile *tile, int vectors) {
  start = start / 2 * 2;  // The biases mask the key that this adds.
  WITH_VECTORS(vectors, attend_vectors, context, start, end, tile);
}
