// The interface of latent, sparse and compressed attention, which cpu/latent.py mirrors.
#pragma once
#include "octavo.h"

// One state in the cache. In each block its entries follow each other, `width` values in `entry_bytes` each.
typedef struct {
  uint8_t *data;  // NULL if the layer has no such state
  int64_t page_bytes;
  int32_t format, group, block_entries, width, tokens_per_entry, window;
  int32_t entry_bytes, rotated, byte_scales;  // the last two matter in 8 bits: see entry_codes.h
} Entries;

typedef struct {
  int32_t head_dim, first_column, pairs, adjacent, inverse;
} Rotation;

typedef struct {
  Rows x, out;
  int32_t head_dim, start, stop;
} SliceHeadsArguments;

typedef struct {
  Rows x, out;
  const float *weight, *bias;
  float eps;
} LayerNormArguments;

typedef struct {
  Rows x, turns, out;  // turns are the output of octavo_rotations
  Rotation rotation;
} RotateArguments;

typedef struct {
  Rows parts[2];  // the second may have no data
  Entries entries;
  const Batch *batch;
} StoreArguments;

typedef struct {
  Rows x;
  Entries carry, entries;
  const Batch *batch;
  const float *gate_bias, *norm, *inverse_frequencies;
  Rotation rotation;
  float norm_eps, magnitude;
} CompressArguments;

typedef struct {
  Rows queries, weights, out;
  Entries keys;
  const Batch *batch;
} IndexerArguments;

typedef struct {
  Rows queries[2], selection, out;  // the second part of the queries and the selection may have no data
  Entries window, history;
  const Batch *batch;
  const float *sinks;  // or NULL
  int32_t heads, value_dim;
  float scale;
} LatentArguments;

EXPORT int octavo_slice_heads(Pool *pool, const void *slice_heads_arguments);
EXPORT int octavo_layer_norm(Pool *pool, const void *layer_norm_arguments);
EXPORT int octavo_rotate(Pool *pool, const void *rotate_arguments);
EXPORT int octavo_store_entries(Pool *pool, const void *store_arguments);
EXPORT int octavo_compress(Pool *pool, const void *compress_arguments);
EXPORT int octavo_select_entries(Pool *pool, const void *indexer_arguments);
EXPORT int octavo_attend_latent(Pool *pool, const void *latent_arguments);
