// Paged attention, with the same arithmetic for prompts and for decoding.
//
// The context is cut into segments at fixed positions. Each gives a query a partial softmax, and the partials are
// merged in order, so it changes nothing whether one thread computes them or several. Queries that read the same KV
// head go through a segment together, as a tile. A query never touches a value outside its own range, which may be NaN.
#include "attention_tile.h"
#include "cache.h"
#include "pool.h"
#include "softmax.h"

enum { SEGMENT = 256, PARTIALS_BYTES = 16 << 20 };

// Up to TILE_ROWS queries of one sequence and KV head. Query q is token q / sharers and head q % sharers of the group.
typedef struct {
  int sequence, kv_head, first_query, queries;
  int first_segment, segments;
  float *partials;  // NULL if one thread takes all the segments; else [segment][query][partial_floats]
} QueryTile;

typedef struct {
  int tile, segment;  // the segment counts only for a tile with partials
} Item;

typedef struct {
  const AttentionArguments *attention;
  int sharers, partial_floats, tile_count, item_count, split_count;
  QueryTile *tiles;
  Item *items;
  int *split_tiles;
} Work;

typedef struct {
  _Alignas(64) float queries[TILE_ROWS][ROW_STRIDE], scores[TILE_ROWS][ROW_STRIDE];
  float values[TILE_ROWS][ROW_STRIDE], merged_values[TILE_ROWS][ROW_STRIDE];
  Softmax softmax[TILE_ROWS], merged[TILE_ROWS];
  int start[TILE_ROWS], end[TILE_ROWS];  // each query's range of positions in the current segment
} Scratch;
_Static_assert(sizeof(Scratch) <= WORKER_SCRATCH_BYTES && SEGMENT + LANES <= ROW_STRIDE, "a tile must fit");

static int row_of(const Work *work, const QueryTile *tile, int query) {
  return work->attention->batch->row_starts[tile->sequence] + (tile->first_query + query) / work->sharers;
}

static float *head_of(const Work *work, const QueryTile *tile, int query, const Rows *rows) {
  int head = tile->kv_head * work->sharers + (tile->first_query + query) % work->sharers;
  return row_at(rows, row_of(work, tile, query)) + head * work->attention->cache.head_dim;
}

static int context_end(const Work *work, const QueryTile *tile, int query) {
  return work->attention->batch->positions[row_of(work, tile, query)] + 1;
}

static int context_start(const Work *work, int end) { return MAX(0, end - work->attention->window); }

// Walks the blocks of positions [start, end): scores from their keys, or else weighted sums of their values.
// `afterwards` is what to prefetch during the last block.
static void read_blocks(const Work *work, const QueryTile *tile, bool keys, int first_query, int queries, int start,
                        int end, const uint8_t *afterwards, Scratch *scratch) {
  const LayerCache *cache = &work->attention->cache;
  const int32_t *block = block_table(cache, work->attention->batch, tile->sequence) + start / cache->block_size;
  int size = cache_value_bytes(cache), dim = cache->head_dim, slot = start % cache->block_size;
  int64_t part = keys ? 0 : cache_keys_bytes(cache);
  for (int position = start, count; position < end; position += count, slot = 0, block++) {
    count = MIN(end - position, cache->block_size - slot);
    const uint8_t *data = cache_keys(cache, *block, tile->kv_head) + part;
    const uint8_t *next = position + count < end ? cache_keys(cache, block[1], tile->kv_head) + part : afterwards;
    float *scores = &scratch->scores[first_query][position % SEGMENT];
    CacheProduct product =
        keys ? (CacheProduct){scratch->queries[first_query], data + slot * size, cache->block_size * size, dim, count,
                              scores, false, next ? next : data}
             : (CacheProduct){scores, data + slot * dim * size, dim * size, count, dim, scratch->values[first_query],
                              true, next ? next : data};
    multiply_cache(&product, cache->format, queries);
  }
}

// Turns scores [start, end) into weights. Lanes sit at fixed positions, so the sum's order depends on the range alone.
static Softmax exponentiate(float *scores, int start, int end) {
  int first = start / LANES * LANES, last = (end - 1) / LANES * LANES;
  Floats nothing = v_splat(-INFINITY), peaks = nothing, sums = {0};
  v_store(scores + first, v_select(v_lane_indices() >= start - first, v_load(scores + first), nothing));
  v_store(scores + last, v_select(v_lane_indices() < end - last, v_load(scores + last), nothing));
  for (int i = first; i < end; i += LANES) peaks = v_max(v_load(scores + i), peaks);
  float peak = v_max_lanes(peaks);
  for (int i = first; i < end; i += LANES) {
    Floats weights = v_exp(v_load(scores + i) - peak);
    v_store(scores + i, weights);
    sums += weights;
  }
  return (Softmax){peak, v_sum_lanes(sums)};
}

static const uint8_t *keys_at(const Work *work, const QueryTile *tile, int position) {
  const LayerCache *cache = &work->attention->cache;
  int block = block_table(cache, work->attention->batch, tile->sequence)[position / cache->block_size];
  return cache_keys(cache, block, tile->kv_head);
}

// Leaves each query's partial in `softmax` and `values`.
static void attend_segment(const Work *work, const QueryTile *tile, int segment, Scratch *scratch) {
  const LayerCache *cache = &work->attention->cache;
  int base = segment * SEGMENT, last = tile->queries - 1, *start = scratch->start, *end = scratch->end;
  for (int q = 0; q <= last; q++) {
    int own_end = context_end(work, tile, q);
    start[q] = MIN(base + SEGMENT, MAX(base, context_start(work, own_end)));
    end[q] = MAX(base, MIN(base + SEGMENT, own_end));
  }
  const uint8_t *first_values = keys_at(work, tile, start[0]) + cache_keys_bytes(cache);
  const uint8_t *next_keys = end[last] < context_end(work, tile, last) ? keys_at(work, tile, end[last]) : NULL;
  read_blocks(work, tile, true, 0, tile->queries, start[0], end[last], first_values, scratch);
  for (int q = 0; q <= last; q++) {
    bool empty = start[q] >= end[q];
    scratch->softmax[q] = empty ? (Softmax){0} : exponentiate(scratch->scores[q], start[q] - base, end[q] - base);
    for (int i = 0; i < cache->head_dim; i += LANES) v_store(&scratch->values[q][i], v_splat(0));
  }

  // In the order of positions: what a query alone reads first, what all of them read, and what it alone reads last.
  int shared_start = start[last], shared_end = MAX(shared_start, end[0]);
  for (int q = 0; q <= last; q++)
    if (start[q] < shared_start) read_blocks(work, tile, false, q, 1, start[q], MIN(shared_start, end[q]), NULL, scratch);
  read_blocks(work, tile, false, 0, tile->queries, shared_start, shared_end, next_keys, scratch);
  for (int q = 0; q <= last; q++)
    if (shared_end < end[q]) read_blocks(work, tile, false, q, 1, shared_end, end[q], NULL, scratch);
}

static void write_output(const Work *work, const QueryTile *tile, int query, Softmax total, const float *values) {
  write_mean(total, values, work->attention->cache.head_dim, head_of(work, tile, query, &work->attention->out));
}

static float *partial_at(const Work *work, const QueryTile *tile, int segment, int query) {
  return tile->partials + ((int64_t)segment * tile->queries + query) * work->partial_floats;
}

static void attend(const void *job, int index, const Worker *worker) {
  const Work *work = job;
  Item item = work->items[index];
  const QueryTile *tile = &work->tiles[item.tile];
  Scratch *scratch = worker->scratch;
  int dim = work->attention->cache.head_dim;
  for (int q = 0; q < tile->queries; q++) {
    memcpy(scratch->queries[q], head_of(work, tile, q, &work->attention->qkv), dim * sizeof(float));
    scratch->merged[q] = (Softmax){0};
  }
  if (tile->partials) {
    attend_segment(work, tile, tile->first_segment + item.segment, scratch);
    for (int q = 0; q < tile->queries; q++) {
      float *partial = partial_at(work, tile, item.segment, q);
      memcpy(partial, scratch->values[q], ROUND_UP(dim, LANES) * sizeof(float));
      *softmax_of(partial, work->partial_floats) = scratch->softmax[q];
    }
    return;
  }
  for (int segment = 0; segment < tile->segments; segment++) {
    attend_segment(work, tile, tile->first_segment + segment, scratch);
    for (int q = 0; q < tile->queries; q++)
      merge(&scratch->merged[q], scratch->merged_values[q], scratch->softmax[q], scratch->values[q], dim);
  }
  for (int q = 0; q < tile->queries; q++) write_output(work, tile, q, scratch->merged[q], scratch->merged_values[q]);
}

static void merge_partials(const void *job, int index, const Worker *worker) {
  const Work *work = job;
  const QueryTile *tile = &work->tiles[work->split_tiles[index]];
  float *values = ((Scratch *)worker->scratch)->merged_values[0];
  for (int q = 0; q < tile->queries; q++) {
    Softmax total = {0};
    for (int segment = 0; segment < tile->segments; segment++) {
      float *partial = partial_at(work, tile, segment, q);
      merge(&total, values, *softmax_of(partial, work->partial_floats), partial, work->attention->cache.head_dim);
    }
    write_output(work, tile, q, total, values);
  }
}

// Cuts the batch into tiles, head by head so that neighbours share their keys. With `split`, a tile's segments become
// items of their own, for as long as there is room for their partials.
static void list_items(Work *work, bool split, float *partials) {
  const Batch *batch = work->attention->batch;
  int64_t room = PARTIALS_BYTES / sizeof(float);
  for (int kv_head = 0; kv_head < work->attention->cache.kv_heads; kv_head++) {
    for (int sequence = 0; sequence < batch->sequences; sequence++) {
      int queries = (batch->row_starts[sequence + 1] - batch->row_starts[sequence]) * work->sharers;
      for (int first = 0, tiles = CEIL_DIV(queries, TILE_ROWS); tiles; tiles--) {
        int index = work->tile_count++;
        QueryTile *tile = &work->tiles[index];
        *tile = (QueryTile){sequence, kv_head, first, CEIL_DIV(queries - first, tiles)};
        first += tile->queries;
        tile->first_segment = context_start(work, context_end(work, tile, 0)) / SEGMENT;
        tile->segments = CEIL_DIV(context_end(work, tile, tile->queries - 1), SEGMENT) - tile->first_segment;
        int64_t floats = (int64_t)tile->segments * tile->queries * work->partial_floats;
        if (split && tile->segments > 1 && floats <= room) {
          tile->partials = partials + (room -= floats);
          work->split_tiles[work->split_count++] = index;
        }
        for (int segment = 0; segment < (tile->partials ? tile->segments : 1); segment++)
          work->items[work->item_count++] = (Item){index, segment};
      }
    }
  }
}

int octavo_attend(Pool *pool, const void *arguments) {
  const AttentionArguments *attention = arguments;
  const Batch *batch = attention->batch;
  Work work = {
      .attention = attention,
      .sharers = attention->heads / attention->cache.kv_heads,
      .partial_floats = partial_floats(attention->cache.head_dim),
  };
  size_t most_tiles = ((size_t)batch->tokens * work.sharers / TILE_ROWS + batch->sequences) * attention->cache.kv_heads;
  size_t most_items = most_tiles + PARTIALS_BYTES / sizeof(float) / work.partial_floats;
  float *partials =
      pool_scratch(pool, PARTIALS_BYTES + most_tiles * (sizeof(QueryTile) + sizeof(int)) + most_items * sizeof(Item));
  if (!partials) return ENOMEM;
  work.tiles = (QueryTile *)(partials + PARTIALS_BYTES / sizeof(float));
  work.items = (Item *)(work.tiles + most_tiles);
  work.split_tiles = (int *)(work.items + most_items);

  // Plenty of tiles balance the threads by themselves.
  int threads = pool_threads(pool);
  list_items(&work, threads > 1 && most_tiles < 32 * (size_t)threads, partials);
  pool_for(pool, work.item_count, attend, &work);
  pool_for(pool, work.split_count, merge_partials, &work);
  return 0;
}
