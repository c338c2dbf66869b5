// The first half of attention: normalise and rotate queries and keys in place, scale the queries, and store keys and
// values.
#include "cache.h"
#include "pool.h"
#include "rows.h"

enum { FEWEST_ROWS = 2, MOST_ROWS = 32 };  // of an item, which is some rows of one KV head

typedef struct {
  const AttentionArguments *attention;
  int rows_per_item;
} Job;

// Moves adjacent pairs to the two halves of the rotated columns. Queries and keys move alike, so no score changes.
static void separate_pairs(float *head, int pairs) {
  float seconds[MAX_HEAD_DIM / 2];
  for (int i = 0; i < pairs; i++) {
    seconds[i] = head[2 * i + 1];
    head[i] = head[2 * i];
  }
  memcpy(head + pairs, seconds, pairs * sizeof(float));
}

// The Walsh-Hadamard transform, over runs of the largest power of two that divides `dim`. It changes no product of a
// query and a key, and it evens out a key's outliers, which would leave its other channels only a few int8 levels.
static void hadamard_head(float *head, int dim) {
  int run = dim & -dim;
  for (int i = 0; i < dim; i += LANES) {
    Floats x = v_load_some(head + i, dim - i) * (1 / sqrtf((float)run));
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
      Floats other = (Floats)v_swap_lanes((Words)x, distance);
      if (distance < run) x = other + v_select((v_lane_indices() & distance) == 0, x, -x);
    }
    v_store_some(head + i, x, dim - i);
  }
  for (int distance = LANES; distance < run; distance *= 2) {
    for (int i = 0; i < dim; i += LANES) {
      if (i & distance) continue;
      Floats low = v_load(head + i), high = v_load(head + i + distance);
      v_store(head + i, low + high);
      v_store(head + i + distance, low - high);
    }
  }
}

// One head of a row's QUERIES or KEYS.
static void prepare_head(const AttentionArguments *attention, int row, Part part, int index, int kv_head, float *head) {
  int dim = attention->cache.head_dim, pairs = attention->cos_sin.width / 2;
  const float *norm = part == KEYS ? attention->key_norm : attention->query_norm;
  const float *equalisers = equalisers_of(attention, part, kv_head);
  const Rows *mean_squares = &attention->mean_squares;
  if (mean_squares->data)
    divide_by_rms(head, norm + index * dim, dim, row_at(mean_squares, row)[part], attention->norm_eps, head);
  else if (norm)
    rms_normalise(head, norm, dim, attention->norm_eps, head);
  if (equalisers) multiply_by(head, equalisers, dim, head);
  if (attention->adjacent_pairs) separate_pairs(head, pairs);
  if (pairs) rotate_halves(head, pairs, row_at(&attention->cos_sin, row));
  for (int i = 0; part == QUERIES && i < dim; i += LANES)
    v_store_some(head + i, v_load_some(head + i, dim - i) * attention->scale, dim - i);
  if (attention->cache.format == CACHE_INT8) hadamard_head(head, dim);
}

static void store_float_token(const LayerCache *cache, const float *key, const float *value, uint8_t *part, int slot) {
  int dim = cache->head_dim, size = value_bytes(cache->format);
  store_floats(key, dim, cache->format, part + slot * size, cache->block_size);
  store_floats(value, dim, cache->format, part + float_keys_bytes(cache) + slot * dim * size, 1);
}

static void store_integer_token(const LayerCache *cache, const float *key, const float *value, uint8_t *part,
                                int slot) {
  uint8_t token[4 * MAX_HEAD_DIM + SCALES_BYTES], *scales = token + code_bytes(cache);
  float key_scale = encode_head(key, cache->head_dim, cache->format, false, token);
  float value_scale = encode_head(value, cache->head_dim, cache->format, true, scales + SCALES_BYTES);
  memcpy(scales, (float[]){key_scale, value_scale}, SCALES_BYTES);
  int lane = slot % LANES;
  if (holds_strips(cache))
    place_token(cache, token, part + (slot - lane) * cache->head_bytes, lane);
  else
    memcpy(part + slot * cache->head_bytes, token, cache->head_bytes);
}

static void write_rows(const void *argument, int item, const Worker *worker) {
  const Job *job = argument;
  const AttentionArguments *attention = job->attention;
  const LayerCache *cache = &attention->cache;
  const Batch *batch = attention->batch;
  int dim = cache->head_dim;
  int queries_per_kv = attention->heads / cache->kv_heads;
  int kv_head = item % cache->kv_heads;
  int first = item / cache->kv_heads * job->rows_per_item;
  int sequence = 0;
  for (int row = first; row < MIN(batch->tokens, first + job->rows_per_item); row++) {
    while (row >= batch->row_starts[sequence + 1]) sequence++;
    float *qkv = row_at(&attention->qkv, row);
    for (int head = kv_head * queries_per_kv; head < (kv_head + 1) * queries_per_kv; head++)
      prepare_head(attention, row, QUERIES, head, kv_head, qkv + head * query_stride(attention));
    if (attention->shares_state) continue;

    float *key = qkv + attention->heads * query_stride(attention) + kv_head * dim;
    float *value = key + cache->kv_heads * dim;
    prepare_head(attention, row, KEYS, kv_head, kv_head, key);
    if (attention->normalises_values) rms_normalise(value, NULL, dim, attention->norm_eps, value);
    if (attention->equalisers) multiply_by(value, equalisers_of(attention, VALUES, kv_head), dim, value);

    int position = batch->positions[row];
    int block = group_table(batch, cache->group, sequence)[position / cache->block_size];
    (holds_integers(cache->format) ? store_integer_token : store_float_token)(
        cache, key, value, head_part(cache, block, kv_head), position % cache->block_size);
  }
}

// Takes qkv [tokens][heads + 2 kv_heads][head_dim], less or more as the options say, and cos_sin [tokens][2 pairs].
int octavo_write_cache(Pool *pool, const void *arguments) {
  const AttentionArguments *attention = arguments;
  int tokens = attention->batch->tokens, kv_heads = attention->cache.kv_heads;
  Job job = {attention, pool_grain(pool, tokens * kv_heads, FEWEST_ROWS, MOST_ROWS)};
  pool_for(pool, CEIL_DIV(tokens, job.rows_per_item) * kv_heads, write_rows, &job);
  return 0;
}
