// Hyper-connections. A row is one item of work, and its few weights are worked out where they are used.
#include "streams.h"

#include "pool.h"
#include "vector.h"

INLINE Floats scaled_logits(const Gates *gates, int row, int part, int first, int count) {
  Floats logits = v_load_some(row_at(&gates->logits, row) + first, count);
  return v_fma(logits, v_splat(gates->scale[part]), v_load_some(gates->base + first, count));
}

// out = factor * sigmoid + offset, for the reading (0) or the writing (1) part.
static void sigmoid_gates(const Gates *gates, int row, int part, float factor, float offset, float *out) {
  int n = gates->streams;
  for (int i = 0; i < n; i += LANES) {
    Floats logits = scaled_logits(gates, row, part, part * n + i, n - i);
    v_store_some(out + i, factor / (1.0f + v_exp(-logits)) + offset, n - i);
  }
}

// Divides `count` values, `step` apart, by their sum + eps.
INLINE void normalise(float *values, int count, int step, float eps) {
  float sum = 0;
  for (int i = 0; i < count; i++) sum += values[i * step];
  for (int i = 0; i < count; i++) values[i * step] /= sum + eps;
}

static void mixing_weights(const Gates *gates, int row, float *square) {
  int n = gates->streams;
  for (int i = 0; i < n; i++) {
    float *line = square + i * n, largest = -INFINITY;
    for (int j = 0; j < n; j += LANES)
      v_store_some(line + j, scaled_logits(gates, row, 2, (2 + i) * n + j, n - j), n - j);
    for (int j = 0; j < n; j++) largest = MAX(largest, line[j]);
    for (int j = 0; j < n; j += LANES) v_store_some(line + j, v_exp(v_load_some(line + j, n - j) - largest), n - j);
    normalise(line, n, 1, 0);
    for (int j = 0; j < n; j++) line[j] += gates->eps;
  }
  for (int round = 0; round < gates->sinkhorn_rounds; round++) {
    for (int i = 0; round > 0 && i < n; i++) normalise(square + i * n, n, 1, gates->eps);
    for (int j = 0; j < n; j++) normalise(square + j, n, n, gates->eps);
  }
}

// sum + the streams' columns from `column` on, by weights that lie `step` apart.
INLINE Floats add_streams(Floats sum, const float *streams, int n, int width, int column, const float *weights,
                          int step) {
  for (int i = 0; i < n; i++)
    sum = v_fma(v_splat(weights[i * step]), v_load_some(streams + i * width + column, width - column), sum);
  return sum;
}

static void spread_row(const void *job, int row, const Worker *worker) {
  const SpreadArguments *spread = job;
  for (int column = 0; column < spread->out.width; column += spread->x.width)
    memcpy(row_at(&spread->out, row) + column, row_at(&spread->x, row), spread->x.width * sizeof(float));
}

static void collapse_row(const void *job, int row, const Worker *worker) {
  const CollapseArguments *collapse = job;
  int n = collapse->gates.streams, width = collapse->out.width;
  const float *streams = row_at(&collapse->streams, row);
  float reading[MAX_STREAMS], *out = row_at(&collapse->out, row);
  sigmoid_gates(&collapse->gates, row, 0, 1, collapse->gates.eps, reading);
  for (int column = 0; column < width; column += LANES)
    v_store_some(out + column, add_streams((Floats){0}, streams, n, width, column, reading, 1), width - column);
}

static void merge_row(const void *job, int row, const Worker *worker) {
  const MergeArguments *merge = job;
  int n = merge->gates.streams, width = merge->update.width;
  const float *streams = row_at(&merge->streams, row), *update = row_at(&merge->update, row);
  float writing[MAX_STREAMS], *mixing = worker->scratch, *out = row_at(&merge->out, row);
  sigmoid_gates(&merge->gates, row, 1, 2, 0, writing);
  mixing_weights(&merge->gates, row, mixing);
  for (int column = 0; column < width; column += LANES) {
    Floats added = v_load_some(update + column, width - column);
    for (int j = 0; j < n; j++) {
      Floats sum = add_streams(added * writing[j], streams, n, width, column, mixing + j, n);
      v_store_some(out + j * width + column, sum, width - column);
    }
  }
}

int octavo_spread_streams(Pool *pool, const void *arguments) {
  const SpreadArguments *spread = arguments;
  pool_for(pool, *spread->x.count, spread_row, spread);
  return 0;
}

int octavo_collapse_streams(Pool *pool, const void *arguments) {
  const CollapseArguments *collapse = arguments;
  pool_for(pool, *collapse->streams.count, collapse_row, collapse);
  return 0;
}

int octavo_merge_streams(Pool *pool, const void *arguments) {
  const MergeArguments *merge = arguments;
  pool_for(pool, *merge->streams.count, merge_row, merge);
  return 0;
}
