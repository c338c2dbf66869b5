// Paged attention, with the same arithmetic for prompts and for decoding.
//
// The context is cut into segments at fixed positions. Each gives a query a partial softmax, and the partials are
// merged in order, so the bits are the same whether one thread computes them or several do, as KV splits. Queries that
// read the same KV head go through a segment together, as a tile.
#include "attention.h"
#include "pool.h"
#include "rows.h"

enum { PARTIALS_BYTES = 16 << 20 };

// Some queries of one sequence and KV head. Query q is of token q / queries_per_kv, and its head q % queries_per_kv.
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
  int queries_per_kv, tile_queries, partial_floats, tile_count, item_count, split_count;
  QueryTile *tiles;
  Item *items;
  int *split_tiles;
  uint8_t *strips;  // for each thread, `strips_bytes`
  size_t strips_bytes;
} Work;

typedef struct {
  Tile tile;
  _Alignas(64) float merged_values[MAX_QUERIES][ROW_STRIDE];
  Softmax merged[MAX_QUERIES];
  int context_starts[MAX_QUERIES], context_ends[MAX_QUERIES];
} Scratch;
_Static_assert(sizeof(Scratch) <= WORKER_SCRATCH_BYTES, "a tile must fit");

static int row_of(const Work *work, const QueryTile *tile, int query) {
  return work->attention->batch->row_starts[tile->sequence] + (tile->first_query + query) / work->queries_per_kv;
}

static int head_of(const Work *work, const QueryTile *tile, int query) {
  return tile->kv_head * work->queries_per_kv + (tile->first_query + query) % work->queries_per_kv;
}

static const float *query_at(const Work *work, const QueryTile *tile, int query) {
  const AttentionArguments *attention = work->attention;
  return row_at(&attention->qkv, row_of(work, tile, query)) + head_of(work, tile, query) * query_stride(attention);
}

static float *output_at(const Work *work, const QueryTile *tile, int query) {
  const AttentionArguments *attention = work->attention;
  return row_at(&attention->out, row_of(work, tile, query)) + head_of(work, tile, query) * attention->cache.head_dim;
}

static int context_end(const Work *work, const QueryTile *tile, int query) {
  const Batch *batch = work->attention->batch;
  int row = row_of(work, tile, query);
  return batch->positions[row] + 1 + (work->attention->looks_ahead && batch->lookahead ? batch->lookahead[row] : 0);
}

static int context_start(const Work *work, const QueryTile *tile, int query) {
  return MAX(0, work->attention->batch->positions[row_of(work, tile, query)] + 1 - work->attention->window);
}

static void load_tile(const Work *work, const QueryTile *source, const Worker *worker) {
  const AttentionArguments *attention = work->attention;
  Scratch *scratch = worker->scratch;
  Tile *tile = &scratch->tile;
  tile->cache = &attention->cache;
  tile->count = source->queries;
  tile->soft_cap = attention->soft_cap;
  tile->strips = work->strips + worker->index * work->strips_bytes;
  for (int q = 0; q < tile->count; q++) {
    const float *query = query_at(work, source, q);
    const float *out = output_at(work, source, q);
    for (int i = 0; i < attention->cache.head_dim; i += 16)
      __builtin_prefetch(query + i), __builtin_prefetch(out + i, 1);
  }
  for (int q = 0; q < tile->count; q++) {
    const float *query = query_at(work, source, q);
    (holds_integers(attention->cache.format) ? load_integer_query : load_float_query)(tile, q, query);
    scratch->context_starts[q] = context_start(work, source, q);
    scratch->context_ends[q] = context_end(work, source, q);
    scratch->merged[q] = (Softmax){0};
  }
}

static KvRange range_of(const Work *work, const QueryTile *tile, int segment) {
  const int32_t *blocks = group_table(work->attention->batch, work->attention->cache.group, tile->sequence);
  int base = (tile->first_segment + segment) * SEGMENT;
  int start = context_start(work, tile, 0);
  int end = context_end(work, tile, tile->queries - 1);
  return (KvRange){blocks, tile->kv_head, MAX(base, start), MIN(base + SEGMENT, end)};
}

// Leaves each query's partial over one of an item's segments in the tile.
static void attend_segment(const Work *work, int index, int segment, Scratch *scratch) {
  const QueryTile *source = &work->tiles[work->items[index].tile];
  Item next = work->items[MIN(index + 1, work->item_count - 1)];
  Tile *tile = &scratch->tile;
  tile->range = range_of(work, source, segment);
  tile->upcoming = segment + 1 < source->segments ? range_of(work, source, segment + 1)
                                                  : range_of(work, &work->tiles[next.tile], next.segment);
  int base = tile->base = (source->first_segment + segment) * SEGMENT;
  for (int q = 0; q < tile->count; q++) {
    tile->start[q] = MIN(base + SEGMENT, MAX(base, scratch->context_starts[q]));
    tile->end[q] = MAX(base, MIN(base + SEGMENT, scratch->context_ends[q]));
  }
  (holds_integers(tile->cache->format) ? attend_integers : attend_floats)(tile);
}

static void write_output(const Work *work, const QueryTile *tile, int query, Softmax total, const float *values) {
  const AttentionArguments *attention = work->attention;
  int dim = attention->cache.head_dim;
  float *out = output_at(work, tile, query);
  if (attention->sinks) total.sum += v_exp(v_splat(attention->sinks[head_of(work, tile, query)] - total.peak))[0];
  write_mean(total, values, dim, out);
  if (attention->equalisers) multiply_by(out, equalisers_of(attention, RESULTS, tile->kv_head), dim, out);
  if (!attention->output_gate) return;
  const float *gates = query_at(work, tile, query) + dim;
  for (int i = 0; i < dim; i += LANES)
    v_store_some(out + i, v_load_some(out + i, dim - i) * v_sigmoid(v_load_some(gates + i, dim - i)), dim - i);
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
  load_tile(work, tile, worker);
  if (tile->partials) {
    attend_segment(work, index, item.segment, scratch);
    for (int q = 0; q < tile->queries; q++) {
      float *partial = partial_at(work, tile, item.segment, q);
      memcpy(partial, scratch->tile.values[q], ROUND_UP(dim, LANES) * sizeof(float));
      *softmax_of(partial, work->partial_floats) = scratch->tile.softmax[q];
    }
    return;
  }
  for (int segment = 0; segment < tile->segments; segment++) {
    attend_segment(work, index, segment, scratch);
    for (int q = 0; q < tile->queries; q++)
      merge(&scratch->merged[q], scratch->merged_values[q], scratch->tile.softmax[q], scratch->tile.values[q], dim);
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
      int queries = (batch->row_starts[sequence + 1] - batch->row_starts[sequence]) * work->queries_per_kv;
      for (int first = 0, tiles = CEIL_DIV(queries, work->tile_queries); tiles; tiles--) {
        int index = work->tile_count++;
        QueryTile *tile = &work->tiles[index];
        *tile = (QueryTile){sequence, kv_head, first, CEIL_DIV(queries - first, tiles)};
        first += tile->queries;
        tile->first_segment = context_start(work, tile, 0) / SEGMENT;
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

// qkv [tokens][heads + 2 kv_heads][head_dim], as octavo_write_cache left it, to out [tokens][heads][head_dim].
int octavo_attend(Pool *pool, const void *arguments) {
  const AttentionArguments *attention = arguments;
  const Batch *batch = attention->batch;
  bool integers = holds_integers(attention->cache.format);
  int threads = pool_threads(pool);
  Work work = {
      .attention = attention,
      .queries_per_kv = attention->heads / attention->cache.kv_heads,
      .tile_queries = integers ? MAX_QUERIES : TILE_ROWS,
      .partial_floats = partial_floats(attention->cache.head_dim),
      .strips_bytes = integers && !holds_strips(&attention->cache) ? SEGMENT * attention->cache.head_bytes + 64 : 0,
  };
  size_t max_tiles =
      ((size_t)batch->tokens * work.queries_per_kv / work.tile_queries + batch->sequences) * attention->cache.kv_heads;
  size_t max_items = max_tiles + PARTIALS_BYTES / sizeof(float) / work.partial_floats;
  float *partials = pool_scratch(pool, PARTIALS_BYTES + threads * work.strips_bytes +
                                           max_tiles * (sizeof(QueryTile) + sizeof(int)) + max_items * sizeof(Item));
  if (!partials) return ENOMEM;
  work.strips = (uint8_t *)partials + PARTIALS_BYTES;
  work.tiles = (QueryTile *)(work.strips + threads * work.strips_bytes);
  work.items = (Item *)(work.tiles + max_tiles);
  work.split_tiles = (int *)(work.items + max_items);

  // KV splits pay only while there are too few tiles to balance the threads.
  list_items(&work, threads > 1 && max_tiles < 32 * (size_t)threads, partials);
  pool_for(pool, work.item_count, attend, &work);
  pool_for(pool, work.split_count, merge_partials, &work);
  return 0;
}
