// An encoder's attention on AMX, in bfloat16. Sums and the softmax stay float32.
//
// An error in a score is an error in a weight's exponent, so queries and keys keep 16 bits: each is a high and a low
// bfloat16, and a score is three products. Weights and values are rounded once. A word pairs columns c and c + 16 of a
// head, or two neighbouring keys, so packing moves nothing across lanes.
#include "amx.h"
#include "encoder_attention.h"

#if HAS_AMX

enum { PAIRED = 2 * LANES, BLOCK = 256 };

typedef struct {
  union {
    Floats scores[BLOCK];
    Words weights[BLOCK / 2];  // They replace the scores as those are read, which keeps both in the L1 cache.
  };
  Floats products[PAIRED];
  Words queries[MAX_HEAD_DIM / PAIRED][2][LANES];
} Scratch;
_Static_assert(sizeof(Scratch) <= sizeof(((QueryTile *)0)->spare), "it lies in the tile");

INLINE Words v_round(Floats x) { return (Words)x + 0x8000; }
INLINE Words v_pair(Words first, Words second) { return first >> 16 | (second & 0xffff0000); }

INLINE void split(Floats first, Floats second, Words *high, Words *low) {
  *high = v_pair(v_round(first), v_round(second));
  *low = v_pair((Words)(first - v_low_bfloat(*high)), (Words)(second - v_high_bfloat(*high)));
}

// Keys become tiles [key / 16][dim / 32][high, low], and values tiles [key / 32][dim / 16] of their transpose.
void pack_for_amx(Context *context, int count, void *room) {
  int steps = padded_dim(context->dim) / PAIRED, padded = ROUND_UP(count, PAIRED);
  size_t stride = context->stride;
  Words *keys = room, *values = keys + (size_t)padded * 2 * steps;
  for (int key = 0; key < padded; key++) {
    const float *row = context->keys + MIN(key, count - 1) * stride;
    Words *out = keys + (size_t)(key / LANES) * steps * PAIRED + key % LANES;
    for (int step = 0; step < steps; step++, row += PAIRED, out += PAIRED)
      split(v_load(row), v_load(row + LANES), out, out + LANES);
  }
  Words *out = values;
  for (int first = 0; first < padded; first += PAIRED) {
    for (int column = 0; column < steps * PAIRED; column += LANES, out += LANES) {
      Floats block[LANES];
      UNROLL for (int pair = 0; pair < LANES; pair++) {
        const float *even = context->values + MIN(first + 2 * pair, count - 1) * stride + column;
        const float *odd = context->values + MIN(first + 2 * pair + 1, count - 1) * stride + column;
        block[pair] = (Floats)v_pair(v_round(v_load(even)), v_round(v_load(odd)));
      }
      v_transpose(block);
      UNROLL for (int row = 0; row < LANES; row++) out[row] = (Words)block[row];
    }
  }
  context->packed_keys = keys;
  context->packed_values = values;
  shape_tiles(AMX_M, AMX_K);
}

// Tiles are not renamed, so a load waits for the last product that read its tile. Both products therefore go round four
// tiles of keys or values, 2 to 5. Sums are in tiles 0 and 1, and queries or weights in 6 and 7.

static void score(const Words *keys, int count, int steps, Scratch *scratch) {
  for (int key = 0; key < count; key += PAIRED, keys += steps * PAIRED) {
    TILE_ZERO(0);
    TILE_ZERO(1);
    for (int step = 0; step < steps; step++, keys += PAIRED) {
      if (steps > 1 || !key) {
        TILE_LOAD(6, scratch->queries[step][0], LINE);
        TILE_LOAD(7, scratch->queries[step][1], LINE);
      }
      TILE_STREAM(2, keys, LINE);
      TILE_STREAM(3, keys + steps * PAIRED, LINE);
      TILE_STREAM(4, keys + LANES, LINE);
      TILE_STREAM(5, keys + steps * PAIRED + LANES, LINE);
      TILE_DOT_BFLOAT(0, 2, 6);
      TILE_DOT_BFLOAT(1, 3, 6);
      TILE_DOT_BFLOAT(0, 2, 7);
      TILE_DOT_BFLOAT(1, 3, 7);
      TILE_DOT_BFLOAT(0, 4, 6);
      TILE_DOT_BFLOAT(1, 5, 6);
    }
    TILE_STORE(0, scratch->scores + key, LINE);
    TILE_STORE(1, scratch->scores + key + LANES, LINE);
  }
}

// Turns scores into weights, in pairs of keys and padded with zeros. Returns the factor for the earlier keys' sums.
static Floats weigh(Scratch *scratch, Upcoming *upcoming, const float *biases, int count, Floats *peak, Floats *sum) {
  Floats *scores = scratch->scores, peaks[4] = {*peak, *peak, *peak, *peak}, sums[2] = {0};
  for (int key = 0; biases && key < count; key++) scores[key] += v_load(biases - key);
  for (int key = count; key % 4; key++) scores[key] = v_splat(-INFINITY);
  for (int key = 0; key < count; key += 4)
    UNROLL for (int i = 0; i < 4; i++) peaks[i] = v_max(scores[key + i], peaks[i]);
  Floats highest = v_max(v_max(peaks[0], peaks[1]), v_max(peaks[2], peaks[3])), kept = v_weight(*peak - highest);
  int key = 0;
  for (; key < count; key += 4) {
    prefetch_upcoming(upcoming);
    UNROLL for (int i = 0; i < 2; i++) {
      Floats even = v_rough_weight(scores[key + 2 * i] - highest);
      Floats odd = v_rough_weight(scores[key + 2 * i + 1] - highest);
      scratch->weights[key / 2 + i] = v_pair(v_round(even), v_round(odd));
      sums[i] += even + odd;
    }
  }
  for (; key % PAIRED; key += 2) scratch->weights[key / 2] = (Words){0};
  *peak = highest;
  *sum = v_fma(*sum, kept, sums[0] + sums[1]);
  return kept;
}

#define ADD_VALUES(key, first, second, weights_tile)             \
  TILE_LOAD(weights_tile, scratch->weights + (key) / 2, LINE); \
  TILE_STREAM(first, values + (key) * steps, LINE);              \
  TILE_STREAM(second, values + (key) * steps + LANES, LINE);     \
  TILE_DOT_BFLOAT(0, first, weights_tile);                     \
  TILE_DOT_BFLOAT(1, second, weights_tile);

// 32 columns of the values, times the weights, into tiles 0 and 1.
INLINE void multiply_values(const Words *values, int count, int steps, const Scratch *scratch) {
  TILE_ZERO(0);
  TILE_ZERO(1);
  for (int key = 0; key < count; key += 2 * PAIRED) {
    ADD_VALUES(key, 2, 3, 6)
    if (key + PAIRED >= count) break;
    ADD_VALUES(key + PAIRED, 4, 5, 7)
  }
}

void attend_on_amx(const Context *context, int start, int end, QueryTile *tile, int vectors) {
  Scratch *scratch = (Scratch *)tile->spare;
  int steps = padded_dim(context->dim) / PAIRED;
  start = start / PAIRED * PAIRED;  // The biases mask the keys that this adds.
  for (int v = 0, lane = 0; v < vectors; v++, lane += LANES) {
    for (int step = 0; step < steps; step++) {
      for (int i = 0, column = step * PAIRED; i < LANES; i++, column++)
        split(v_load(&tile->queries[column][lane]), v_load(&tile->queries[column + LANES][lane]),
              &scratch->queries[step][0][i], &scratch->queries[step][1][i]);
    }
    for (int first = start; first < end; first += BLOCK) {
      int count = MIN(BLOCK, end - first);
      score(context->packed_keys + (size_t)first * 2 * steps, count, steps, scratch);
      const float *biases = context->biases ? context->biases + lane - first : NULL;
      Floats kept = weigh(scratch, &tile->upcoming, biases, count, &tile->peaks[v], &tile->sums[v]);
      for (int column = 0; column < steps * PAIRED; column += PAIRED) {
        multiply_values(context->packed_values + (size_t)first * steps + column, count, steps, scratch);
        if (first == start) {
          TILE_STORE(0, &tile->results[column][lane], sizeof tile->results[0]);
          TILE_STORE(1, &tile->results[column + LANES][lane], sizeof tile->results[0]);
          continue;
        }
        TILE_STORE(0, scratch->products, LINE);
        TILE_STORE(1, scratch->products + LANES, LINE);
        for (int i = 0; i < PAIRED; i++) {
          float *result = &tile->results[column + i][lane];
          v_store(result, v_fma(v_load(result), kept, scratch->products[i]));
        }
      }
    }
  }
}

#endif
