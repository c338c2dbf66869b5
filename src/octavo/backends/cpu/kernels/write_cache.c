// The first half of attention: normalise and rotate queries and keys in place, scale the queries, and store keys and values.
#include "cache.h"
#include "norm.h"
#include "pool.h"

enum { ROWS_PER_ITEM = 32 };

static void prepare_head(float *head, int dim, const float *norm, float eps, const float *rotation, float scale) {
  if (norm) rms_normalise(head, norm, dim, eps, head);
  for (int i = 0, pairs = dim / 2; i < pairs; i += LANES) {
    int left = pairs - i;
    Floats cosine = v_load_some(rotation + i, left), sine = v_load_some(rotation + pairs + i, left);
    Floats low = v_load_some(head + i, left), high = v_load_some(head + pairs + i, left);
    v_store_some(head + i, v_fma(low, cosine, -high * sine) * scale, left);
    v_store_some(head + pairs + i, v_fma(high, cosine, low * sine) * scale, left);
  }
}

static void write_rows(const void *job, int item, const Worker *worker) {
  const AttentionArguments *attention = job;
  const LayerCache *cache = &attention->cache;
  const Batch *batch = attention->batch;
  int dim = cache->head_dim, sharers = attention->heads / cache->kv_heads, size = cache_value_bytes(cache);
  int kv_head = item % cache->kv_heads, first = item / cache->kv_heads * ROWS_PER_ITEM, sequence = 0;
  for (int row = first; row < MIN(batch->tokens, first + ROWS_PER_ITEM); row++) {
    while (row >= batch->row_starts[sequence + 1]) sequence++;
    float *qkv = row_at(&attention->qkv, row), *key = qkv + (attention->heads + kv_head) * dim;
    const float *rotation = row_at(&attention->rotations, row);
    for (int head = kv_head * sharers; head < (kv_head + 1) * sharers; head++)
      prepare_head(qkv + head * dim, dim, attention->query_norm, attention->norm_eps, rotation, attention->scale);
    prepare_head(key, dim, attention->key_norm, attention->norm_eps, rotation, 1);

    int position = batch->positions[row], slot = position % cache->block_size;
    uint8_t *keys = cache_keys(cache, block_table(cache, batch, sequence)[position / cache->block_size], kv_head);
    store_values(key, dim, cache->format, keys + slot * size, cache->block_size);
    uint8_t *values = keys + cache_keys_bytes(cache);
    store_values(key + cache->kv_heads * dim, dim, cache->format, values + slot * dim * size, 1);
  }
}

int octavo_write_cache(Pool *pool, const void *arguments) {
  const AttentionArguments *attention = arguments;
  pool_for(pool, CEIL_DIV(attention->batch->tokens, ROWS_PER_ITEM) * attention->cache.kv_heads, write_rows, attention);
  return 0;
}
