// Addresses in the paged cache of keys and values.
#pragma once
#include "octavo.h"
#include "vector.h"

INLINE int cache_value_bytes(const LayerCache *cache) { return cache->format == FLOAT32 ? 4 : 2; }

// The size of one head's keys in one block. Its values follow, and are as large.
INLINE int64_t cache_keys_bytes(const LayerCache *cache) {
  return (int64_t)cache->block_size * cache->head_dim * cache_value_bytes(cache);
}

INLINE const int32_t *block_table(const LayerCache *cache, const Batch *batch, int sequence) {
  return batch->block_tables + ((int64_t)cache->group * batch->sequences + sequence) * batch->table_width;
}

INLINE uint8_t *cache_keys(const LayerCache *cache, int block, int head) {
  return cache->data + block * cache->page_bytes + head * 2 * cache_keys_bytes(cache);
}
