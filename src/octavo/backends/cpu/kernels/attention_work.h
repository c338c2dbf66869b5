// A batch's attention, cut into items for the threads.
#pragma once
#include "attention.h"
#include "pool.h"

// Some queries of one sequence and KV head. Query q is of token q / queries_per_kv, and its head q % queries_per_kv.
typedef struct {
  int sequence, kv_head, first_query, queries;
  int first_segment, segments;
  float *partials;  // NULL if one thread takes all the segments; else [segment][query][partial_floats]
} QueryTile;

// A tile with partials has an item for each segment. In a cascade, that item also takes the tiles that follow it.
typedef struct {
  int tile, segment, queries;
} Item;

typedef struct {
  const AttentionArguments *attention;
  int queries_per_kv, partial_floats, tile_count, item_count, split_count;
  QueryTile *tiles;
  Item *items;
  int *split_tiles;
  uint8_t *strips;  // for each thread, `strips_bytes`
  size_t strips_bytes;
} Work;

// Its lists lie in the pool's scratch memory. Returns false if there is none.
bool plan_attention(Pool *pool, const AttentionArguments *attention, Work *work);

INLINE int row_of(const Work *work, const QueryTile *tile, int query) {
  return work->attention->batch->row_starts[tile->sequence] + (tile->first_query + query) / work->queries_per_kv;
}

INLINE int context_end(const Work *work, const QueryTile *tile, int query) {
  const Batch *batch = work->attention->batch;
  int row = row_of(work, tile, query);
  return batch->positions[row] + 1 + (work->attention->looks_ahead && batch->lookahead ? batch->lookahead[row] : 0);
}

INLINE int context_start(const Work *work, const QueryTile *tile, int query) {
  return MAX(0, work->attention->batch->positions[row_of(work, tile, query)] + 1 - work->attention->window);
}
