// Paged attention, with the same arithmetic for prompts and for decoding.
//
// The context is cut into segments at fixed positions. Each gives a query a partial softmax, and the partials are
// merged in order, so the bits are the same whether one thread computes them or several do, as KV splits. Queries that
// read the same KV head go through a segment together, as a tile.
#include "attention_work.h"
#include "rows.h"

typedef struct {
  Tile tile;
  _Alignas(64) float merged_values[MAX_QUERIES][ROW_STRIDE];
  Softmax merged[MAX_QUERIES];
  int context_starts[MAX_QUERIES], context_ends[MAX_QUERIES];
} Scratch;
_Static_assert(sizeof(Scratch) <= WORKER_SCRATCH_BYTES, "a tile must fit");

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

// Adds to the queries that the worker's tile has.
static void load_queries(const Work *work, const QueryTile *source, Scratch *scratch) {
  const LayerCache *cache = &work->attention->cache;
  for (int q = 0; q < source->queries; q++) {
    const float *query = query_at(work, source, q);
    const float *out = output_at(work, source, q);
    for (int i = 0; i < cache->head_dim; i += 16) __builtin_prefetch(query + i), __builtin_prefetch(out + i, 1);
  }
  for (int q = 0; q < source->queries; q++) {
    int place = scratch->tile.count++;
    const float *query = query_at(work, source, q);
    (holds_integers(cache->format) ? load_integer_query : load_float_query)(&scratch->tile, place, query);
    scratch->context_starts[place] = context_start(work, source, q);
    scratch->context_ends[place] = context_end(work, source, q);
    scratch->merged[place] = (Softmax){0};
  }
}

static void load_tile(const Work *work, Item item, const Worker *worker) {
  Scratch *scratch = worker->scratch;
  Tile *tile = &scratch->tile;
  tile->cache = &work->attention->cache;
  tile->count = 0;
  tile->soft_cap = work->attention->soft_cap;
  tile->strips = work->strips + worker->index * work->strips_bytes;
  for (int index = item.tile; tile->count < item.queries; index++) load_queries(work, &work->tiles[index], scratch);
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
  load_tile(work, item, worker);
  if (tile->partials) {
    attend_segment(work, index, item.segment, scratch);
    for (int place = 0; place < item.queries; tile++) {
      for (int q = 0; q < tile->queries; q++, place++) {
        float *partial = partial_at(work, tile, item.segment, q);
        memcpy(partial, scratch->tile.values[place], ROUND_UP(dim, LANES) * sizeof(float));
        *softmax_of(partial, work->partial_floats) = scratch->tile.softmax[place];
      }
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

// qkv [tokens][heads + 2 kv_heads][head_dim], as octavo_write_cache left it, to out [tokens][heads][head_dim].
int octavo_attend(Pool *pool, const void *arguments) {
  Work work;
  if (!plan_attention(pool, arguments, &work)) return ENOMEM;
  pool_for(pool, work.item_count, attend, &work);
  pool_for(pool, work.split_count, merge_partials, &work);
  return 0;
}
