// See attention_work.h.
//
// Sequences that decode after one cached prefix would each read all of it. So neighbours' tiles go through the segments
// that they share together, as a cascade. A query's partials are the same in any company, so that changes no bit.
#include "attention_work.h"

enum { PARTIALS_BYTES = 16 << 20 };

typedef struct {
  Work *work;
  int tile_queries;
  bool splits_all;
  int *shared;        // [sequences + 1]: the segments that each has in common with the one before
  int *latest_items;  // [segment]: the item that took it for the tile before
  int cascade_queries;
  float *partials;
  int64_t spare_floats;
} Plan;

static int queries_of(const Work *work, int sequence) {
  const int32_t *row_starts = work->attention->batch->row_starts;
  return (row_starts[sequence + 1] - row_starts[sequence]) * work->queries_per_kv;
}

// How many positions all of a sequence's queries see, from 0 on.
static int seen_by_all(const Work *work, int sequence) {
  const Batch *batch = work->attention->batch;
  bool is_cut = batch->positions[batch->row_starts[sequence + 1] - 1] >= work->attention->window;
  return is_cut ? 0 : batch->positions[batch->row_starts[sequence]];
}

// It is 0 where they are so few that they would not pay for the partials of the others.
static int count_shared_segments(const Plan *plan, int sequence) {
  const Work *work = plan->work;
  int own = queries_of(work, sequence), others = queries_of(work, sequence - 1);
  if (!own || !others || own + others > plan->tile_queries) return 0;
  const LayerCache *cache = &work->attention->cache;
  const int32_t *blocks = group_table(work->attention->batch, cache->group, sequence);
  const int32_t *other_blocks = group_table(work->attention->batch, cache->group, sequence - 1);
  int seen = seen_by_all(work, sequence), seen_by_others = seen_by_all(work, sequence - 1);
  int common = 0, most = MIN(seen, seen_by_others) / cache->block_size;
  while (common < most && blocks[common] == other_blocks[common]) common++;
  int segments = common * cache->block_size / SEGMENT;
  return segments * SEGMENT >= MAX(seen, seen_by_others) / 4 ? segments : 0;
}

// Cascades are kept short enough for every thread to get one.
static void find_cascades(Plan *plan, const Pool *pool) {
  const AttentionArguments *attention = plan->work->attention;
  int sequences = attention->batch->sequences;
  int64_t partials = 0;
  plan->shared[0] = plan->shared[sequences] = 0;
  for (int sequence = 1; sequence < sequences; sequence++) {
    plan->shared[sequence] = count_shared_segments(plan, sequence);
    partials += (int64_t)plan->shared[sequence] * queries_of(plan->work, sequence) * attention->cache.kv_heads;
  }
  plan->cascade_queries = pool_grain(pool, partials, 1, plan->tile_queries);
}

// Gives a tile's segments items of their own, for as long as there is room for their partials.
static bool split(Plan *plan, int index) {
  Work *work = plan->work;
  QueryTile *tile = &work->tiles[index];
  int64_t floats = (int64_t)tile->segments * tile->queries * work->partial_floats;
  if (tile->segments == 1 || floats > plan->spare_floats) return false;
  tile->partials = plan->partials + (plan->spare_floats -= floats);
  work->split_tiles[work->split_count++] = index;
  int shared = plan->shared[tile->sequence] && tile[-1].partials ? plan->shared[tile->sequence] : 0;
  for (int segment = 0; segment < tile->segments; segment++) {
    Item *latest = segment < shared ? &work->items[plan->latest_items[segment]] : NULL;
    if (latest && latest->queries + tile->queries <= plan->cascade_queries) {
      latest->queries += tile->queries;
      continue;
    }
    plan->latest_items[segment] = work->item_count;
    work->items[work->item_count++] = (Item){index, segment, tile->queries};
  }
  return true;
}

static void list_tiles(Plan *plan, int sequence, int kv_head) {
  Work *work = plan->work;
  int queries = queries_of(work, sequence);
  bool splits = plan->splits_all || plan->shared[sequence] || plan->shared[sequence + 1];
  for (int first = 0, tiles = CEIL_DIV(queries, plan->tile_queries); tiles; tiles--) {
    int index = work->tile_count++;
    QueryTile *tile = &work->tiles[index];
    *tile = (QueryTile){sequence, kv_head, first, CEIL_DIV(queries - first, tiles)};
    first += tile->queries;
    tile->first_segment = context_start(work, tile, 0) / SEGMENT;
    tile->segments = CEIL_DIV(context_end(work, tile, tile->queries - 1), SEGMENT) - tile->first_segment;
    if (!splits || !split(plan, index)) work->items[work->item_count++] = (Item){index, 0, tile->queries};
  }
}

bool plan_attention(Pool *pool, const AttentionArguments *attention, Work *work) {
  const Batch *batch = attention->batch;
  const LayerCache *cache = &attention->cache;
  bool integers = holds_integers(cache->format);
  size_t threads = pool_threads(pool);
  *work = (Work){
      .attention = attention,
      .queries_per_kv = attention->heads / cache->kv_heads,
      .partial_floats = partial_floats(cache->head_dim),
      .strips_bytes = integers && !holds_strips(cache) ? SEGMENT * cache->head_bytes + 64 : 0,
  };
  Plan plan = {work, integers ? MAX_QUERIES : TILE_ROWS, .spare_floats = PARTIALS_BYTES / sizeof(float)};
  size_t max_tiles =
      ((size_t)batch->tokens * work->queries_per_kv / plan.tile_queries + batch->sequences) * cache->kv_heads;
  size_t max_partials = plan.spare_floats / work->partial_floats, max_items = max_tiles + max_partials;
  size_t ints = max_tiles + max_partials + batch->sequences + 1;
  plan.partials = pool_scratch(pool, PARTIALS_BYTES + threads * work->strips_bytes + max_tiles * sizeof(QueryTile) +
                                         max_items * sizeof(Item) + ints * sizeof(int));
  if (!plan.partials) return false;
  work->strips = (uint8_t *)plan.partials + PARTIALS_BYTES;
  work->tiles = (QueryTile *)(work->strips + threads * work->strips_bytes);
  work->items = (Item *)(work->tiles + max_tiles);
  work->split_tiles = (int *)(work->items + max_items);
  plan.shared = work->split_tiles + max_tiles;
  plan.latest_items = plan.shared + batch->sequences + 1;

  // Outside cascades, KV splits pay only while there are too few tiles to balance the threads.
  plan.splits_all = threads > 1 && max_tiles < 32 * threads;
  find_cascades(&plan, pool);
  // Head by head, so that neighbours share their keys.
  for (int kv_head = 0; kv_head < cache->kv_heads; kv_head++)
    for (int sequence = 0; sequence < batch->sequences; sequence++) list_tiles(&plan, sequence, kv_head);
  return true;
}
