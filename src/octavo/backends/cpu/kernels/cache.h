// Addresses in the paged cache, and the rounding of what goes into it.
#pragma once
#include "octavo.h"
#include "vector.h"

#define HALF_LARGEST 65504.0f

INLINE int value_bytes(Format format) { return format == FLOAT32 ? 4 : 2; }
INLINE int cache_value_bytes(const LayerCache *cache) { return value_bytes(cache->format); }

// The size of one head's keys in one block. Its values follow, and are as large.
INLINE int64_t cache_keys_bytes(const LayerCache *cache) {
  return (int64_t)cache->block_size * cache->head_dim * cache_value_bytes(cache);
}

INLINE const int32_t *group_table(const Batch *batch, int group, int sequence) {
  return batch->block_tables + ((int64_t)group * batch->sequences + sequence) * batch->table_width;
}

INLINE const int32_t *block_table(const LayerCache *cache, const Batch *batch, int sequence) {
  return group_table(batch, cache->group, sequence);
}

INLINE uint8_t *cache_keys(const LayerCache *cache, int block, int head) {
  return cache->data + block * cache->page_bytes + head * 2 * cache_keys_bytes(cache);
}

// Stores values `stride` places apart. float16 saturates, so that one outlier cannot turn into NaN.
static inline void store_values(const float *values, int width, Format format, void *out, int stride) {
  if (format == FLOAT32) {
    for (int i = 0; i < width; i++) ((float *)out)[i * stride] = values[i];
    return;
  }
  for (int i = 0; i < width; i += LANES) {
    int count = MIN(LANES, width - i);
    uint16_t halves[LANES], *to = (uint16_t *)out + i * stride;
    Floats above_lowest = v_max(v_splat(-HALF_LARGEST), v_load_some(values + i, count));
    Floats clamped = -v_max(v_splat(-HALF_LARGEST), -above_lowest);
    if (stride == 1 && count == LANES) {
      v_store_half(to, clamped);
    } else {
      v_store_half(halves, clamped);
      for (int lane = 0; lane < count; lane++) to[lane * stride] = halves[lane];
    }
  }
}
