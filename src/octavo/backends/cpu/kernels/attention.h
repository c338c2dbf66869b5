// What attention asks of each kind of cache: the partial softmaxes of a tile of queries over one segment.
#pragma once
#include "activations.h"
#include "cache.h"
#include "softmax.h"

// The rows of queries, scores and weighted values all lie ROW_STRIDE floats apart, so a tile needs one address for
// each.
enum { SEGMENT = 256, ROW_STRIDE = MAX_HEAD_DIM + 16, MAX_QUERIES = 24 };
_Static_assert(SEGMENT + LANES <= ROW_STRIDE && (int)TILE_ROWS <= MAX_QUERIES, "a tile must fit");

// Positions [start, end) of one sequence and KV head, within one segment.
typedef struct {
  const int32_t *blocks;
  int kv_head, start, end;
} KvRange;

// Queries that read the same KV head, in the order of their ranges.
typedef struct {
  _Alignas(64) float queries[MAX_QUERIES][ROW_STRIDE], scores[MAX_QUERIES][ROW_STRIDE];
  float values[MAX_QUERIES][ROW_STRIDE];  // with `softmax`, the result
  Softmax softmax[MAX_QUERIES];
  float query_scales[MAX_QUERIES];  // for integers
  uint8_t *strips;                   // for integers: room for a segment, if the cache does not hold strips
  const LayerCache *cache;
  KvRange range, upcoming;  // what any of the queries reads, and what the thread is likely to read next
  int count, base;            // the queries, and the segment's first position
  int start[MAX_QUERIES], end[MAX_QUERIES];
  float soft_cap;  // or 0
} Tile;

INLINE uint8_t *part_at(const LayerCache *cache, const KvRange *range, int position) {
  return head_part(cache, range->blocks[position / cache->block_size], range->kv_head);
}

// Sets the scores before `start` and from `end` on to minus infinity, as far as they share a vector with the others.
INLINE void mask_scores(float *scores, int start, int end) {
  int first = start / LANES * LANES, last = (end - 1) / LANES * LANES;
  Floats nothing = v_splat(-INFINITY);
  v_store(scores + first, v_select(v_lane_indices() >= start - first, v_load(scores + first), nothing));
  v_store(scores + last, v_select(v_lane_indices() < end - last, v_load(scores + last), nothing));
}

INLINE void cap_scores(float *scores, int start, int end, float cap) {
  for (int i = start / LANES * LANES; i < end; i += LANES) v_store(scores + i, v_soft_cap(v_load(scores + i), cap));
}

void load_float_query(Tile *tile, int index, const float *query);
void attend_floats(Tile *tile);

void load_integer_query(Tile *tile, int index, const float *query);
void attend_integers(Tile *tile);
