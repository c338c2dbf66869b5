// Addresses in the paged cache. backends/cache_formats.py gives the size of an entry in each format.
#pragma once
#include "octavo.h"
#include "vector.h"

typedef enum { CACHE_FLOAT32, CACHE_FLOAT16, CACHE_E4M3, CACHE_E5M2, CACHE_INT16, CACHE_INT8 } CacheFormat;

enum { MAX_HEAD_DIM = 512 };

INLINE bool holds_integers(CacheFormat format) { return format == CACHE_INT16 || format == CACHE_INT8; }

INLINE int value_bytes(CacheFormat format) {
  return format == CACHE_FLOAT32 ? 4 : format == CACHE_FLOAT16 || format == CACHE_INT16 ? 2 : 1;
}

INLINE const int32_t *group_table(const Batch *batch, int group, int sequence) {
  return batch->block_tables + ((int64_t)group * batch->sequences + sequence) * batch->table_width;
}

// One KV head's part of a block. cache_floats.h and cache_integers.h tell what it holds.
INLINE uint8_t *head_part(const LayerCache *cache, int block, int head) {
  return cache->data + block * cache->page_bytes + (int64_t)head * cache->block_size * cache->head_bytes;
}
