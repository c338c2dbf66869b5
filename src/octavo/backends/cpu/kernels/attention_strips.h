// The strips of an integer cache that a tile reads, and the prefetching of those that come next.
#pragma once
#include "attention.h"
#include "cache_integers.h"

enum { STRIPS = SEGMENT / LANES, STREAMS = 4, MOST_CHUNKS = 2 * SEGMENT * MAX_HEAD_DIM / 128 + 2 * STRIPS };

typedef struct {
  const uint8_t *at[STRIPS];
  int first, count;  // `first` is the first strip's place in the segment, counted in strips
} Strips;

static void list_stored_strips(const LayerCache *cache, const Stretch *stretch, Strips *strips) {
  int first = stretch->start / LANES, per_block = cache->block_size / LANES, bytes = LANES * cache->head_bytes;
  int count = strips->count = CEIL_DIV(stretch->end, LANES) - first;
  const int32_t *block = stretch->blocks + first / per_block;
  for (int i = 0, place = first % per_block; i < count; place = 0) {
    const uint8_t *part = head_part(cache, *block++, stretch->kv_head);
    while (place < per_block && i < count) strips->at[i++] = part + (int64_t)place++ * bytes;
  }
}

static void gather_strips(const Tile *tile, Strips *strips) {
  const LayerCache *cache = tile->cache;
  int first = tile->stretch.start / LANES, bytes = LANES * cache->head_bytes;
  strips->count = CEIL_DIV(tile->stretch.end, LANES) - first;
  for (int i = 0; i < strips->count; i++) strips->at[i] = tile->strips + i * bytes;
  for (int position = tile->stretch.start; position < tile->stretch.end; position++) {
    const uint8_t *token = part_at(cache, &tile->stretch, position) + position % cache->block_size * cache->head_bytes;
    place_token(cache, token, tile->strips + (position / LANES - first) * bytes, position % LANES);
  }
}

static void list_strips(const Tile *tile, Strips *strips) {
  strips->first = (tile->stretch.start - tile->base) / LANES;
  if (holds_strips(tile->cache))
    list_stored_strips(tile->cache, &tile->stretch, strips);
  else
    gather_strips(tile, strips);
}

// Decoding is bound by memory. So while the products read one stretch, they prefetch the upcoming one, a chunk for
// every 128 codes. The chunks come from several places in turn, since a core gets more out of a few streams than out of
// one.
typedef struct {
  const uint8_t *const *next, *const *end;
} Chunks;

INLINE int chunk_bytes(int code_size) { return 128 * code_size + 64; }  // the last line keeps pace with the scales

static Chunks list_chunks(const Tile *tile, const uint8_t *room[MOST_CHUNKS]) {
  if (!holds_strips(tile->cache)) return (Chunks){0};
  Strips strips;
  list_stored_strips(tile->cache, &tile->upcoming, &strips);
  int bytes = LANES * tile->cache->head_bytes, step = chunk_bytes(value_bytes(tile->cache->format));
  int per_stream = CEIL_DIV(strips.count, STREAMS);
  const uint8_t **end = room;
  for (int first = 0; first < per_stream; first++)
    for (int byte = 0; byte < bytes; byte += step)
      for (int i = first; i < strips.count; i += per_stream) *end++ = strips.at[i] + byte;
  return (Chunks){room, end};
}

INLINE void prefetch_chunk(Chunks *chunks, const int code_size) {
  if (chunks->next == chunks->end) return;
  const uint8_t *chunk = *chunks->next++;
  UNROLL for (int byte = 0; byte < chunk_bytes(code_size); byte += 64) __builtin_prefetch(chunk + byte, 0, 2);
}
