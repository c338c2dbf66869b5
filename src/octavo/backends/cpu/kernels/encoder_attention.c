// Attention both ways within each sequence, with no cache, in one pass of the threads.
//
// Everything is transposed, so that a vector's lanes are queries: scores [keys][queries] = keys @ queries.T, and
// results [head_dim][queries] = values.T @ weights. A softmax then needs no sum across lanes. Every cut is made from a
// sequence's own start, so its bits do not depend on the batch. With no reach, they do not depend on the cuts of the
// queries at all.
#include "amx.h"
#include "encoder_attention.h"
#include "pool.h"
#include "rows.h"

// The most queries of an item, which share one copy of the keys and values that they see.
enum { CHUNK = 384 };
// Shorter sequences would gain little, and have few weights over which the rounding can average.
enum { SHORTEST_PACKED = 33 };
_Static_assert(CHUNK % TILE_QUERIES == 0, "a chunk has whole tiles");

typedef struct {
  int first_row, length;  // of its sequence
  int first_query, queries;
} Chunk;

typedef struct {
  const EncoderAttentionArguments *attention;
  const Chunk *chunks;
  float *copies;  // for each thread, `copy_floats`
  size_t copy_floats;
  int items;
} Work;

_Static_assert(sizeof(QueryTile) <= WORKER_SCRATCH_BYTES, "a tile must fit");

INLINE float *result_at(const EncoderAttentionArguments *attention, int row) {
  return row_at(&attention->out, row - attention->first_query_row);
}

// Copies one head of a row, padded with zeros. Queries and keys are `positioned`: normalised and rotated.
INLINE void copy_head(const EncoderAttentionArguments *attention, int row, int head, const bool positioned,
                      float *out) {
  int dim = attention->head_dim;
  const float *x = row_at(&attention->qkv, row) + head * dim;
  for (int i = 0; i < padded_dim(dim); i += LANES) v_store(out + i, v_load_some(x + i, MAX(dim - i, 0)));
  if (!positioned) return;
  const float *norm = head < attention->heads ? attention->query_norm : attention->key_norm;
  if (norm) rms_normalise(out, norm, dim, attention->norm_eps, out);
  if (attention->cos_sin.data) rotate_halves(out, attention->cos_sin.width / 2, row_at(&attention->cos_sin, row));
}

// The scores come out in bits, for v_exp2.
static void load_queries(const EncoderAttentionArguments *attention, int row, int count, int head, QueryTile *tile) {
  int width = padded_dim(attention->head_dim);
  bool in_place = attention->head_dim == width && !attention->query_norm && !attention->cos_sin.data;
  size_t stride = in_place ? attention->qkv.stride : width;
  float scale = attention->scale * (float)M_LOG2E;
  for (int first = 0; first < count; first += LANES) {
    int rows = MIN(LANES, count - first);
    // The results' place is free until the first block of keys.
    float *heads = in_place ? row_at(&attention->qkv, row + first) + head * width : tile->results[0];
    for (int q = 0; !in_place && q < rows; q++) copy_head(attention, row + first + q, head, true, heads + q * width);
    for (int i = 0; i < width; i += LANES) {
      Floats block[LANES];
      UNROLL for (int q = 0; q < LANES; q++) block[q] = v_load(heads + MIN(q, rows - 1) * stride + i) * scale;
      v_transpose(block);
      UNROLL for (int d = 0; d < LANES; d++) v_store(&tile->queries[i + d][first], block[d]);
    }
  }
}

static void store_results(const EncoderAttentionArguments *attention, int row, int count, int head, QueryTile *tile) {
  int dim = attention->head_dim;
  size_t stride = attention->out.stride;
  for (int first = 0; first < count; first += LANES) {
    Floats inverse = 1.0f / tile->sums[first / LANES];
    for (int i = 0; i < dim; i += LANES) {
      Floats block[LANES];
      UNROLL for (int d = 0; d < LANES; d++) block[d] = v_load(&tile->results[i + d][first]) * inverse;
      v_transpose(block);
      float *out = result_at(attention, row + first) + head * dim + i;
      if (count - first >= LANES && dim - i >= LANES)  // The usual case stays in registers.
        UNROLL for (int q = 0; q < LANES; q++) v_store(out + q * stride, block[q]);
      else
        for (int q = 0; q < MIN(LANES, count - first); q++) v_store_some(out + q * stride, block[q], dim - i);
    }
  }
}

// What is added to a score, in bits, for `count` values of query - key from `first` on.
static void list_biases(const EncoderAttentionArguments *attention, int head, int first, int count, float *biases) {
  for (int i = 0, furthest = attention->bias_reach; i < count; i++) {
    int ahead = -(first + i);
    biases[i] = MAX(ahead, -ahead) > attention->reach ? -INFINITY : 0;
    if (!attention->bias_table) continue;
    int bucket = (int)attention->buckets[furthest + MAX(-furthest, MIN(ahead, furthest))];
    biases[i] += attention->bias_table[bucket * attention->bias_stride + head] * (float)M_LOG2E;
  }
}

#define EACH_VECTOR UNROLL for (int v = 0; v < vectors; v++)

// Adds any biases to a block's scores. Gives the peaks so far, and the factors that bring the earlier sums to them.
INLINE void raise_peaks(QueryTile *tile, const float *biases, int count, Floats *peaks, Floats *kept,
                        const int vectors) {
  EACH_VECTOR peaks[v] = tile->peaks[v];
  for (int key = 0; key < count; key++) {
    EACH_VECTOR {
      float *scores = &tile->scores[key][v * LANES];
      if (biases) v_store(scores, v_load(scores) + v_load(biases - key + v * LANES));
      peaks[v] = v_max(v_load(scores), peaks[v]);
    }
  }
  EACH_VECTOR {
    kept[v] = v_weight(tile->peaks[v] - peaks[v]);
    tile->peaks[v] = peaks[v];
  }
}

// out [ROWS][vectors] += x @ y [K][vectors], with x[m][k] at m * row_step + k * step.
// What `out` holds is first multiplied by `kept`, or else dropped.
INLINE void multiply_tile(const float *x, size_t row_step, size_t step, int K, const float *y, float *out,
                          const Floats *kept, const int vectors) {
  Floats sums[ROWS][VECTORS], columns[VECTORS];
#define EACH_SUM UNROLL for (int r = 0; r < ROWS; r++) EACH_VECTOR
  EACH_SUM sums[r][v] = kept ? v_load(out + r * TILE_QUERIES + v * LANES) * kept[v] : v_splat(0);
  for (int k = 0; k < K; k++, x += step, y += TILE_QUERIES) {
    EACH_VECTOR columns[v] = v_load(y + v * LANES);
    EACH_SUM sums[r][v] = v_fma(v_splat(x[r * row_step]), columns[v], sums[r][v]);
  }
  EACH_SUM v_store(out + r * TILE_QUERIES + v * LANES, sums[r][v]);
#undef EACH_SUM
}

INLINE void attend_vectors(const Context *context, int start, int end, QueryTile *tile, const int vectors) {
  int dim = context->dim, width = padded_dim(dim);
  for (int first = start; first < end; first += KEY_BLOCK) {
    int count = MIN(KEY_BLOCK, end - first);
    const float *keys = context->keys + (size_t)first * width, *values = context->values + (size_t)first * width;
    for (int key = 0; key < count; key += ROWS)
      multiply_tile(keys + key * width, width, 1, dim, tile->queries[0], tile->scores[key], NULL, vectors);
    Floats peaks[VECTORS], kept[VECTORS], sums[VECTORS];
    raise_peaks(tile, context->biases ? context->biases - first : NULL, count, peaks, kept, vectors);
    EACH_VECTOR sums[v] = tile->sums[v] * kept[v];
    for (int key = 0; key < count; key++) {
      prefetch_upcoming(&tile->upcoming);
      EACH_VECTOR {
        Floats weights = v_weight(v_load(&tile->scores[key][v * LANES]) - peaks[v]);
        v_store(&tile->scores[key][v * LANES], weights);
        sums[v] += weights;
      }
    }
    EACH_VECTOR tile->sums[v] = sums[v];
    const Floats *earlier = first > start ? kept : NULL;
    for (int i = 0; i < ROUND_UP(dim, LANES); i += ROWS)
      multiply_tile(values + i, 1, width, count, tile->scores[0], tile->results[i], earlier, vectors);
  }
}

// The tile's queries over keys [start, end) of the context.
NOINLINE void attend_floats(const Context *context, int start, int end, QueryTile *tile, int vectors) {
  WITH_VECTORS(vectors, attend_vectors, context, start, end, tile);
}

INLINE size_t copied_floats(size_t keys, int width) { return 2 * ROUND_UP(keys, 32) * width; }

// The keys and values of some rows. They are copied, unless they need no change and will be packed anyway.
static Context find_context(const EncoderAttentionArguments *attention, int row, int count, int kv_head, bool packs,
                            float *copies) {
  int dim = attention->head_dim, width = padded_dim(dim);
  int key_head = attention->heads + kv_head, value_head = key_head + attention->kv_heads;
  if (packs && dim == width && !attention->key_norm && !attention->cos_sin.data) {
    const float *heads = row_at(&attention->qkv, row);
    return (Context){heads + key_head * dim, heads + value_head * dim, .dim = dim, .stride = attention->qkv.stride};
  }
  float *keys = copies, *values = copies + copied_floats(count, width) / 2;
  for (size_t key = 0; key < (size_t)count; key++) {
    copy_head(attention, row + key, key_head, true, keys + key * width);
    copy_head(attention, row + key, value_head, false, values + key * width);
  }
  memset(keys + (size_t)count * width, 0, (ROUND_UP(count, ROWS) - count) * width * sizeof(float));  // a whole tile
  return (Context){keys, values, .dim = dim, .stride = width};
}

static Upcoming find_upcoming(const Work *work, int item) {
  const EncoderAttentionArguments *attention = work->attention;
  const Chunk *chunk = &work->chunks[item / attention->heads];
  int dim = attention->head_dim, head = item % attention->heads, row = chunk->first_row + chunk->first_query;
  const float *qkv = row_at(&attention->qkv, row);
  const float *key = qkv + (attention->heads + head / (attention->heads / attention->kv_heads)) * dim;
  return (Upcoming){.parts = {qkv + head * dim, key, key + attention->kv_heads * dim},
                    .results = result_at(attention, row) + head * dim,
                    .stride = attention->qkv.stride,
                    .result_stride = attention->out.stride,
                    .dim = dim,
                    .rows = chunk->queries};
}

static void attend_chunk(const void *job, int item, const Worker *worker) {
  const Work *work = job;
  const EncoderAttentionArguments *attention = work->attention;
  const Chunk chunk = work->chunks[item / attention->heads];
  int head = item % attention->heads, kv_head = head / (attention->heads / attention->kv_heads);
  int width = padded_dim(attention->head_dim), reach = MIN(attention->reach, chunk.length);
  int queries = chunk.queries;
  int before = MIN(chunk.first_query, reach);  // keys, ahead of the chunk's first query
  int count = before + MIN(queries + reach, chunk.length - chunk.first_query);
  int query_row = chunk.first_row + chunk.first_query;

  bool packs = !attention->exact && chunk.length >= SHORTEST_PACKED;
  float *copies = work->copies + worker->index * work->copy_floats;
  float *packed = copies + copied_floats(count, width), *biases = packed + copied_floats(count, width);
  Context context = find_context(attention, query_row - before, count, kv_head, packs, copies);
  if (packs) (HAS_AMX ? pack_for_amx : pack_as_integers)(&context, count, packed);
  bool biased = attention->bias_table || reach < chunk.length - 1;
  if (biased) list_biases(attention, head, before - count, count + ROUND_UP(queries, LANES), biases);

  QueryTile *tile = worker->scratch;
  tile->upcoming = item + 1 < work->items ? find_upcoming(work, item + 1) : (Upcoming){0};
  for (int first = 0; first < queries; first += TILE_QUERIES) {
    int size = MIN(TILE_QUERIES, queries - first);
    context.biases = biased ? biases + count + first : NULL;
    load_queries(attention, query_row + first, size, head, tile);
    for (int v = 0; v < VECTORS; v++) tile->peaks[v] = v_splat(-FLT_MAX), tile->sums[v] = v_splat(0);
    int start = MAX(0, before + first - reach), end = MIN(count, before + first + size + reach);
    if (packs)
      (HAS_AMX ? attend_on_amx : attend_on_integers)(&context, start, end, tile, CEIL_DIV(size, LANES));
    else
      attend_floats(&context, start, end, tile, CEIL_DIV(size, LANES));
    store_results(attention, query_row + first, size, head, tile);
  }
}

// A range of queries makes only a few chunks, so they shrink until all threads have as many.
static int chunk_size(const EncoderAttentionArguments *attention, int threads) {
  if (!attention->query_rows) return CHUNK;
  int queries = attention->query_rows * attention->heads, chunks = threads * CEIL_DIV(queries, threads * CHUNK);
  return ROUND_UP(CEIL_DIV(queries, chunks), TILE_QUERIES);
}

// qkv [tokens][heads + 2 kv_heads][head_dim] and cos_sin [tokens][2 pairs] to out [tokens][heads][head_dim].
int octavo_encoder_attention(Pool *pool, const void *arguments) {
  const EncoderAttentionArguments *attention = arguments;
  const Batch *batch = attention->batch;
  size_t longest = 0;
  for (int s = 0; s < batch->sequences; s++)
    longest = MAX(longest, (size_t)(batch->row_starts[s + 1] - batch->row_starts[s]));
  size_t copy_floats = 2 * copied_floats(longest, padded_dim(attention->head_dim)) + longest + CHUNK;
  Work work = {attention, .copy_floats = ROUND_UP(copy_floats, 16)};
  size_t all_floats = pool_threads(pool) * work.copy_floats;
  int size = chunk_size(attention, pool_threads(pool));
  size_t max_chunks = batch->tokens / size + batch->sequences;
  work.copies = pool_scratch(pool, all_floats * sizeof(float) + max_chunks * sizeof(Chunk));
  if (!work.copies) return ENOMEM;
  Chunk *chunks = (Chunk *)(work.copies + all_floats);
  int count = 0, end_row = attention->query_rows ? attention->first_query_row + attention->query_rows : batch->tokens;
  for (int s = 0; s < batch->sequences; s++) {
    int row = batch->row_starts[s], length = batch->row_starts[s + 1] - row, end = MIN(length, end_row - row);
    for (int first = MAX(attention->first_query_row - row, 0); first < end; first += size)
      chunks[count++] = (Chunk){row, length, first, MIN(size, end - first)};
  }
  work.chunks = chunks;
  work.items = count * attention->heads;
  pool_for(pool, work.items, attend_chunk, &work);
  return 0;
}
