// What latent attention and its indexer share: a run of entries times all the heads of one token.
//
// With one KV head, a single token has queries enough to fill the registers. So lanes run across heads, and an entry
// is widened once and then broadcast, wherever it lies. Tokens share nothing, so none can disturb another.
#pragma once
#include "entries.h"

enum {
  RUN = 64,
  HEAD_TILE_ROWS = MIN(6, TILE_ROWS),
  HEAD_TILE_VECTORS = ACCUMULATORS / HEAD_TILE_ROWS,
  ENTRIES_AHEAD = 4,
};

// The floats from one row of scratch to the next. The spare vector keeps rows out of each other's cache sets.
INLINE int padded_width(int width) { return ROUND_UP(width, 16) + 16; }

// out[row][0 .. width) = the sum over i < depth of x[row][i] * y[i][0 .. width), in whole vectors, one chain each.
typedef struct {
  int rows, depth, width;
  const float *x;
  int64_t x_row_stride, x_depth_stride;
  const float *y;
  int64_t y_stride;
  float *out;
  int64_t out_stride;
  const float *keep;  // if not NULL, each sum starts from out[row] * keep[row]
} HeadProduct;

INLINE void head_tile(const HeadProduct *product, int row, int column, const int height, const int vectors) {
  const int64_t x_row = product->x_row_stride, x_step = product->x_depth_stride, y_step = product->y_stride;
  const int64_t out_row = product->out_stride;
  const float *x = product->x + row * x_row, *y = product->y + column, *keep = product->keep;
  float *out = product->out + row * out_row + column;
  Floats sums[HEAD_TILE_ROWS][HEAD_TILE_VECTORS], values[HEAD_TILE_VECTORS];
#define EACH_SUM UNROLL for (int r = 0; r < height; r++) UNROLL for (int v = 0; v < vectors; v++)
  EACH_SUM sums[r][v] = keep ? v_load(out + r * out_row + v * LANES) * keep[row + r] : v_splat(0);
  for (int left = product->depth; left; left--, x += x_step, y += y_step) {
    UNROLL for (int v = 0; v < vectors; v++) values[v] = v_load(y + v * LANES);
    EACH_SUM sums[r][v] = v_fma(v_splat(x[r * x_row]), values[v], sums[r][v]);
  }
  EACH_SUM v_store(out + r * out_row + v * LANES, sums[r][v]);
#undef EACH_SUM
}

INLINE void head_tiles(const HeadProduct *product, int column, const int vectors) {
  int row = 0;
  for (; product->rows - row >= HEAD_TILE_ROWS; row += HEAD_TILE_ROWS)
    head_tile(product, row, column, HEAD_TILE_ROWS, vectors);
  for (; product->rows - row >= 2; row += 2) head_tile(product, row, column, 2, vectors);
  if (row < product->rows) head_tile(product, row, column, 1, vectors);
}

NOINLINE void multiply_heads(const HeadProduct *product) {
  int column = 0, end = ROUND_UP(product->width, LANES);
  if (HEAD_TILE_VECTORS == 4)
    for (; end - column >= 4 * LANES; column += 4 * LANES) head_tiles(product, column, HEAD_TILE_VECTORS);
  for (; end - column >= 2 * LANES; column += 2 * LANES) head_tiles(product, column, 2);
  if (column < end) head_tiles(product, column, 1);
}

// [heads][width] to [width][heads], scaled, with each row padded by zeros to whole vectors.
static void transpose_queries(const float *queries, int heads, int width, float scale, float *out) {
  int stride = ROUND_UP(heads, LANES);
  if (heads < stride) memset(out, 0, (size_t)width * stride * sizeof(float));
  for (int first = 0; first < width; first += 16)  // a cache line of each head at a time
    for (int head = 0; head < heads; head++)
      for (int i = first; i < MIN(width, first + 16); i++) out[i * stride + head] = queries[head * width + i] * scale;
}

// Up to RUN entries shaped like those of `state`, wherever they lie.
typedef struct {
  const Entries *state;
  const void *entries[RUN];
  int count;
} Run;

// Leaves the run in `widened` [entries][padded width], and its products with the transposed queries in `scores`
// [entries][heads in whole vectors].
static void score_run(const Run *run, const float *queries, int heads, float *widened, float *scores) {
  int width = run->state->width, stride = padded_width(width), lanes = ROUND_UP(heads, LANES);
  for (int i = 0; i < run->count; i++) {
    if (i + ENTRIES_AHEAD < run->count)
      for (int byte = 0; byte < run->state->entry_bytes; byte += 64)
        __builtin_prefetch((const char *)run->entries[i + ENTRIES_AHEAD] + byte);
    widen_entry(run->state, run->entries[i], widened + i * stride);
  }
  multiply_heads(&(HeadProduct){run->count, width, lanes, widened, stride, 1, queries, lanes, scores, lanes, NULL});
}
