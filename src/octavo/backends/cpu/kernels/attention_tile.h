// The innermost loop of attention, which serves both queries times keys and weights times values.
#pragma once
#include "octavo.h"
#include "vector.h"

// The rows of queries, scores and weighted values all lie this many floats apart, so a tile needs one address for each.
enum { MAX_HEAD_DIM = 512, ROW_STRIDE = MAX_HEAD_DIM + 16 };

// out[row][0 .. width) = (or +=) the sum over i < depth of x[row][i] * cached[i][0 .. width), in whole vectors.
typedef struct {
  const float *x;
  const uint8_t *cached;
  int stride_bytes, depth, width;
  float *out;
  bool accumulate;
  const uint8_t *prefetch;  // a part of the cache that is shaped like `cached` and needed soon
} CacheProduct;

INLINE void cache_tile(const CacheProduct *product, int column, const Format format, const int height, const int vectors) {
  const int size = format == FLOAT32 ? 4 : 2;
  const uint8_t *cached = product->cached + column * size;
  const intptr_t ahead = product->prefetch - product->cached, stride = product->stride_bytes;
  float *out = product->out + column;
  Floats sums[TILE_ROWS][4], values[4];
#define EACH_SUM UNROLL for (int r = 0; r < height; r++) UNROLL for (int v = 0; v < vectors; v++)
  EACH_SUM sums[r][v] = product->accumulate ? v_load(out + r * ROW_STRIDE + v * LANES) : v_splat(0);
  for (const float *x = product->x, *end = x + product->depth; x < end; x++, cached += stride) {
    UNROLL for (int byte = 0; byte < vectors * LANES * size; byte += 64) __builtin_prefetch(cached + ahead + byte);
    UNROLL for (int v = 0; v < vectors; v++) {
      values[v] = format == FLOAT32 ? v_load(cached + v * LANES * size) : v_load_half(cached + v * LANES * size);
    }
    EACH_SUM sums[r][v] = v_fma(v_splat(x[r * ROW_STRIDE]), values[v], sums[r][v]);
  }
  EACH_SUM v_store(out + r * ROW_STRIDE + v * LANES, sums[r][v]);
#undef EACH_SUM
}

INLINE void cache_tiles(const CacheProduct *product, const Format format, const int height) {
  int column = 0;
  if (4 * height <= ACCUMULATORS)
    for (; product->width - column > 3 * LANES; column += 4 * LANES) cache_tile(product, column, format, height, 4);
  for (; product->width - column > LANES; column += 2 * LANES) cache_tile(product, column, format, height, 2);
  if (column < product->width) cache_tile(product, column, format, height, 1);
}

NOINLINE void multiply_cache(const CacheProduct *product, Format format, int height) {
  if (format == FLOAT32)
    WITH_HEIGHT(height, cache_tiles(product, FLOAT32, HEIGHT))
  else
    WITH_HEIGHT(height, cache_tiles(product, FLOAT16, HEIGHT))
}
