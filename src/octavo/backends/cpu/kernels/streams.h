// Hyper-connections, as backends/streams.py defines them. cpu/streams.py mirrors these structures.
#pragma once
#include "octavo.h"

enum { MAX_STREAMS = 64 };

typedef struct {
  Rows x, out;
} SpreadArguments;

typedef struct {
  Rows logits;
  const float *scale, *base;
  int32_t streams, sinkhorn_rounds;
  float eps;
} Gates;

typedef struct {
  Rows streams, out;
  Gates gates;
} CollapseArguments;

typedef struct {
  Rows streams, update, out;
  Gates gates;
} MergeArguments;

EXPORT int octavo_spread_streams(Pool *pool, const void *spread_arguments);
EXPORT int octavo_collapse_streams(Pool *pool, const void *collapse_arguments);
EXPORT int octavo_merge_streams(Pool *pool, const void *merge_arguments);
