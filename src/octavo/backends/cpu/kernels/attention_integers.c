// A segment of attention over an int16 or int8 cache. Queries and weights are rounded to int16.
//
// Integer sums are exact, so they do not depend on how tiles cut them up. And a weight of 0 cancels any code, so all
// queries of a tile read the same strips, whatever lies there. Only scales can be NaN, and a select masks those.
#include "attention.h"

// The strips that a tile reads (see cache.h), and the prefetching of those that come next.

enum { STRIPS = SEGMENT / LANES, STREAMS = 4, MAX_CHUNKS = 2 * SEGMENT * MAX_HEAD_DIM / 128 + 2 * STRIPS };

typedef struct {
  const uint8_t *at[STRIPS];
  int first, count;  // `first` is the first strip's place in the segment, counted in strips
} Strips;

static void list_stored_strips(const LayerCache *cache, const KvRange *range, Strips *strips) {
  int first = range->start / LANES;
  int per_block = cache->block_size / LANES;
  int bytes = LANES * cache->head_bytes;
  int count = strips->count = CEIL_DIV(range->end, LANES) - first;
  const int32_t *block = range->blocks + first / per_block;
  for (int i = 0, place = first % per_block; i < count; place = 0) {
    const uint8_t *part = head_part(cache, *block++, range->kv_head);
    while (place < per_block && i < count) strips->at[i++] = part + (int64_t)place++ * bytes;
  }
}

static void gather_strips(const Tile *tile, Strips *strips) {
  const LayerCache *cache = tile->cache;
  int first = tile->range.start / LANES, bytes = LANES * cache->head_bytes;
  strips->count = CEIL_DIV(tile->range.end, LANES) - first;
  for (int i = 0; i < strips->count; i++) strips->at[i] = tile->strips + i * bytes;
  for (int position = tile->range.start; position < tile->range.end; position++) {
    const uint8_t *token = part_at(cache, &tile->range, position) + position % cache->block_size * cache->head_bytes;
    place_token(cache, token, tile->strips + (position / LANES - first) * bytes, position % LANES);
  }
}

static void list_strips(const Tile *tile, Strips *strips) {
  strips->first = (tile->range.start - tile->base) / LANES;
  if (holds_strips(tile->cache))
    list_stored_strips(tile->cache, &tile->range, strips);
  else
    gather_strips(tile, strips);
}

// Decoding is bound by memory. So while the products read, they prefetch a chunk for every 128 codes.
typedef struct {
  const uint8_t *const *next, *const *end;
} Chunks;

INLINE int chunk_bytes(int code_size) { return 128 * code_size + 64; }  // one line more, for the scales

// The upcoming range, from several places in turn, since a core gets more bandwidth from a few sequential reads than
// from one.
static Chunks list_far_chunks(const LayerCache *cache, const Strips *upcoming, const uint8_t *room[MAX_CHUNKS]) {
  int bytes = LANES * cache->head_bytes;
  int step = chunk_bytes(value_bytes(cache->format));
  int per_stream = CEIL_DIV(upcoming->count, STREAMS);
  const uint8_t **end = room;
  for (int first = 0; first < per_stream; first++)
    for (int byte = 0; byte < bytes; byte += step)
      for (int i = first; i < upcoming->count; i += per_stream) *end++ = upcoming->at[i] + byte;
  return (Chunks){room, end};
}

// Adds the same `count` chunks of each of some strips.
INLINE const uint8_t **add_chunks(const uint8_t **end, const Strips *strips, int first, int last, int offset, int step,
                                  int count) {
  for (int i = first; i < MIN(last, strips->count); i++)
    for (int chunk = 0; chunk < count; chunk++) *end++ = strips->at[i] + offset + chunk * step;
  return end;
}

// What the products read a few strips later: the keys with the scales, then the values, then the upcoming keys.
static Chunks list_near_chunks(const LayerCache *cache, const Strips *strips, const Strips *upcoming,
                               const uint8_t *room[MAX_CHUNKS]) {
  enum { LEAD = 4 };
  int count = CEIL_DIV(LANES * cache->head_dim, 128), values = values_in_strip(cache);
  int key_step = CEIL_DIV(values, count);
  const uint8_t **end = add_chunks(room, strips, LEAD, STRIPS, 0, key_step, count);
  end = add_chunks(end, strips, 0, STRIPS, values, 128 * value_bytes(cache->format), count);
  return (Chunks){room, add_chunks(end, upcoming, 0, LEAD, 0, key_step, count)};
}

static Chunks list_chunks(const Tile *tile, const Strips *strips, const uint8_t *room[MAX_CHUNKS]) {
  if (!holds_strips(tile->cache)) return (Chunks){0};
  Strips upcoming;
  list_stored_strips(tile->cache, &tile->upcoming, &upcoming);
  return TUNED_FOR_ZEN5 ? list_near_chunks(tile->cache, strips, &upcoming, room)
                        : list_far_chunks(tile->cache, &upcoming, room);
}

INLINE void prefetch_chunk(Chunks *chunks, const int code_size) {
  if (chunks->next == chunks->end) return;
  const uint8_t *chunk = *chunks->next++;
  UNROLL for (int byte = 0; byte < chunk_bytes(code_size); byte += 64)
    __builtin_prefetch(chunk + byte, 0, TUNED_FOR_ZEN5 ? 3 : 2);
}

// The two products, and the softmax between them.

enum { ROWS = MIN(6, TILE_ROWS), VECTORS = ACCUMULATORS / ROWS, WEIGHED_VECTORS = 2 };
enum { STEPS_A_CHUNK = 128 / (2 * VECTORS * LANES) };

// Smaller weights count as this power of two. They add to no sum, and their squares would be slow subnormals.
#define LEAST_POWER -40

INLINE Words v_load_pairs(const uint8_t *codes, const int size) {
  return size == 2 ? v_load_words(codes) : v_load_byte_pairs(codes);
}

#define EACH_VECTOR UNROLL for (int v = 0; v < vectors; v++)
#define EACH_SUM UNROLL for (int r = 0; r < tile_m; r++) EACH_VECTOR

// Some queries times the keys of strips `first` to `end` - 1. The scores still lack the queries' scales.
INLINE void score_tiles(Tile *tile, const Strips *strips, Chunks *upcoming, int row, int first, int end, const int size,
                        const int tile_m, const int vectors) {
  const size_t pairs = tile->cache->head_dim / 2;
  const size_t scales_offset = scales_in_strip(tile->cache);
  const float *queries = tile->queries[row];
  float *scores = tile->scores[row] + (strips->first + first) * LANES;
  Chunks chunks = *upcoming;
  for (int strip = first; strip < end; strip += vectors, scores += vectors * LANES) {
    Ints sums[ROWS][VECTORS];
    Words keys[VECTORS];
    EACH_SUM sums[r][v] = (Ints){0};
    size_t pair = 0;
    do {
      if (pair % STEPS_A_CHUNK == 0) prefetch_chunk(&chunks, size);
      EACH_VECTOR keys[v] = v_load_pairs(strips->at[strip + v] + pair * 2 * LANES * size, size);
      EACH_SUM sums[r][v] = v_dot_pairs(sums[r][v], v_splat_word(queries + r * ROW_STRIDE + pair), keys[v]);
    } while (++pair < pairs);
    Floats scales[VECTORS];
    EACH_VECTOR scales[v] = v_load(strips->at[strip + v] + scales_offset);
    EACH_SUM v_store(scores + r * ROW_STRIDE + v * LANES, __builtin_convertvector(sums[r][v], Floats) * scales[v]);
  }
  *upcoming = chunks;
}

// Some queries' weights times some columns of all the strips' values.
INLINE void value_tile(Tile *tile, const Strips *strips, Chunks *upcoming, const float *scales, int row, int column,
                       const int size, const int tile_m, const int vectors) {
  const size_t stride = 2 * tile->cache->head_dim * size;
  const size_t offset = values_in_strip(tile->cache) + 2 * column * size;
  const float *weights = tile->scores[row] + strips->first * LANES / 2;
  const uint8_t *const *strip = strips->at;
  const uint8_t *const *end = strip + strips->count;
  Chunks chunks = *upcoming;
  Ints sums[ROWS][VECTORS];
  Words values[VECTORS];
  EACH_SUM sums[r][v] = (Ints){0};
  do {
    const uint8_t *codes = *strip + offset;
    UNROLL for (int pair = 0; pair < LANES / 2; pair++, weights++, codes += stride) {
      if (pair % STEPS_A_CHUNK == 0) prefetch_chunk(&chunks, size);
      EACH_VECTOR values[v] = v_load_pairs(codes + v * 2 * LANES * size, size);
      EACH_SUM sums[r][v] = v_dot_pairs(sums[r][v], v_splat_word(weights + r * ROW_STRIDE), values[v]);
    }
  } while (++strip < end);
  *upcoming = chunks;
  float *out = tile->values[row] + column;
  EACH_SUM v_store(out + r * ROW_STRIDE + v * LANES, __builtin_convertvector(sums[r][v], Floats) * scales[row + r]);
}

// Runs `tile_of(..., size, tile_m, vectors)` with constants for the last three.
#define WITH_SIZE(size, tile_of, ...)                                                           \
  WITH_TILE_M(tile_m, if (TILE_M <= (int)ROWS) wide ? tile_of(__VA_ARGS__, size, TILE_M, VECTORS) \
                                                    : tile_of(__VA_ARGS__, size, TILE_M, 1))
#define WITH_SHAPE(...)                   \
  if (tile->cache->format == CACHE_INT16) \
    WITH_SIZE(2, __VA_ARGS__)             \
  else                                    \
    WITH_SIZE(1, __VA_ARGS__)

NOINLINE void multiply_keys(Tile *tile, const Strips *strips, Chunks *upcoming, int row, int first, int end, int tile_m,
                            bool wide) {
  WITH_SHAPE(score_tiles, tile, strips, upcoming, row, first, end)
}

NOINLINE void multiply_values(Tile *tile, const Strips *strips, Chunks *upcoming, const float *scales, int row,
                              int column, int tile_m, bool wide) {
  WITH_SHAPE(value_tile, tile, strips, upcoming, scales, row, column)
}

// One query's softmax: constants that turn its scores into weights, and the sums of its weights and scaled squares.
typedef struct {
  Floats peak, floor, to_twos, sums, squares;
} Weighing;

// Turns scores into weights times the values' scales. A vector at an `edge` of the query's range may have masked lanes.
// The powers of two are good to 3e-6, far below the rounding that follows. Vectors take each step together, since the
// chain of steps is too long for a processor to overlap by itself.
INLINE void weigh_vectors(Weighing *weighing, float *scores, const Floats *value_scales, const int vectors,
                          const bool edge) {
  const float terms[] = {5.59064246e-2f, 2.40240986e-1f, 6.93124193e-1f, 1.0f};
  Floats rests[WEIGHED_VECTORS], rounded[WEIGHED_VECTORS], weights[WEIGHED_VECTORS], rounder = v_splat(ROUNDER + 127);
  EACH_VECTOR rests[v] = v_max(weighing->floor, v_load(scores + v * LANES) - weighing->peak);
  EACH_VECTOR rounded[v] = v_fma(rests[v], weighing->to_twos, rounder);
  EACH_VECTOR rests[v] = v_fma(rests[v], weighing->to_twos, rounder - rounded[v]);
  EACH_VECTOR weights[v] = v_splat(9.58285298e-3f);
  UNROLL for (int i = 0; i < 4; i++) EACH_VECTOR weights[v] = v_fma(weights[v], rests[v], v_splat(terms[i]));
  EACH_VECTOR weights[v] *= (Floats)((Words)rounded[v] << 23);
  EACH_VECTOR {
    Floats scaled = weights[v] * value_scales[v];
    if (edge) scaled = v_select(v_load(scores + v * LANES) == -INFINITY, v_splat(0), scaled);
    v_store(scores + v * LANES, scaled);
    weighing->sums += weights[v];
    weighing->squares = v_fma(scaled, scaled, weighing->squares);
  }
}

// Turns each query's scores, in place, into codes of its weights times the values' scales, and gives the codes' scales.
// Lanes sit at fixed positions, so a sum's order depends on the query's range alone. Each pass takes all the queries,
// so that one's reduction overlaps the next one's work.
NOINLINE void weigh(Tile *tile, const Strips *strips, float *scales) {
  const int origin = strips->first;
  const int scales_offset = scales_in_strip(tile->cache) + sizeof(Floats);
  int from[MAX_QUERIES], to[MAX_QUERIES];  // in vectors
  float peaks[MAX_QUERIES];
  Floats value_scales[STRIPS];
  for (int i = 0; i < strips->count; i++) value_scales[origin + i] = v_load(strips->at[i] + scales_offset);
  for (int q = 0; q < tile->count; q++) {
    int start = tile->start[q] - tile->base;
    int end = tile->end[q] - tile->base;
    from[q] = start < end ? start / LANES : origin;
    to[q] = start < end ? CEIL_DIV(end, LANES) : origin;
    if (tile->soft_cap) cap_scores(tile->scores[q], start, end, tile->soft_cap / tile->query_scales[q]);
    if (start < end && (start | end) % LANES) mask_scores(tile->scores[q], start, end);
    Floats peak = v_splat(-INFINITY);
    for (int i = from[q]; i < to[q]; i++) peak = v_max(v_load(tile->scores[q] + i * LANES), peak);
    peaks[q] = v_max_lanes(peak);
  }
  for (int q = 0; q < tile->count; q++) {
    float *scores = tile->scores[q];
    float to_twos = tile->query_scales[q] * (float)M_LOG2E;
    Weighing weighing = {v_splat(peaks[q]), v_splat(LEAST_POWER / to_twos), v_splat(to_twos)};
    int i = from[q];
    int end = to[q];
    int whole_end = (tile->end[q] - tile->base) / LANES;
    if (i < end && tile->start[q] % LANES) {
      weigh_vectors(&weighing, scores + i * LANES, value_scales + i, 1, true);
      i++;
    }
    for (; i + WEIGHED_VECTORS <= MIN(end, whole_end); i += WEIGHED_VECTORS)
      weigh_vectors(&weighing, scores + i * LANES, value_scales + i, WEIGHED_VECTORS, false);
    for (; i < end; i++) weigh_vectors(&weighing, scores + i * LANES, value_scales + i, 1, true);
    tile->softmax[q] = (Softmax){peaks[q] * tile->query_scales[q], v_sum_lanes(weighing.sums)};
    scales[q] = sqrtf(v_sum_lanes(weighing.squares)) * (1 / LONGEST_WEIGHTS);
  }
  for (int q = 0; q < tile->count; q++) {
    const float *scaled = tile->scores[q], inverse = 1 / scales[q];
    int16_t *codes = (int16_t *)tile->scores[q];
    int i = origin;
    for (; i < from[q]; i++) v_store_codes(codes + i * LANES, v_splat(0), CACHE_INT16);
    for (int end = to[q]; i < end; i++)
      v_store_codes(codes + i * LANES, v_load(scaled + i * LANES) * inverse, CACHE_INT16);
    for (; i < origin + strips->count; i++) v_store_codes(codes + i * LANES, v_splat(0), CACHE_INT16);
  }
}

void load_integer_query(Tile *tile, int index, const float *query) {
  uint8_t *codes = (uint8_t *)tile->queries[index];
  tile->query_scales[index] = encode_head(query, tile->cache->head_dim, CACHE_INT16, false, codes);
}

void attend_integers(Tile *tile) {
  Strips strips;
  list_strips(tile, &strips);
  const uint8_t *room[MAX_CHUNKS];
  Chunks upcoming = list_chunks(tile, &strips, room);

  for (int row = 0, in_tiles = strips.count / VECTORS * VECTORS; row < tile->count; row += ROWS) {
    multiply_keys(tile, &strips, &upcoming, row, 0, in_tiles, MIN(ROWS, tile->count - row), true);
    multiply_keys(tile, &strips, &upcoming, row, in_tiles, strips.count, MIN(ROWS, tile->count - row), false);
  }
  float scales[MAX_QUERIES];
  weigh(tile, &strips, scales);
  for (int column = 0, step, dim = tile->cache->head_dim; column < dim; column += step) {
    step = dim - column > (VECTORS - 1) * LANES ? VECTORS * LANES : LANES;
    for (int row = 0; row < tile->count; row += ROWS)
      multiply_values(tile, &strips, &upcoming, scales, row, column, MIN(ROWS, tile->count - row), step > LANES);
  }
}
