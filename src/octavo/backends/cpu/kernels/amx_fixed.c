// int16 products on AMX, which multiplies only bytes.
//
// An int16 is 256 * high + low, with a signed high byte and an unsigned low one. So a sum of products is
// 65536 * sum(high * high) + 256 * sum(high * low + low * high) + sum(low * low). The whole fits int32 (see matrix.h),
// so it does no harm that its terms wrap around.
#include "amx.h"
#include "tile.h"

#if HAS_AMX

enum { HIGH_SUMS, MIXED_SUMS, LOW_SUMS, SUM_TILES };
enum { HIGH_X = FIRST_X_TILE, LOW_X, HIGH_WEIGHTS = FIRST_WEIGHT_TILE, LOW_WEIGHTS };

// A quad's bytes lie in the order of inputs 0, 2, 1, 3, which is the cheapest to make from two pairs.
typedef uint8_t SplitWeights[2][2][GROUP / QUAD][LINE];  // [half of the panel][high or low][quad][column, input]
_Static_assert(sizeof(SplitWeights) <= sizeof(DecodedGroup), "it is kept in a DecodedGroup's memory");

void split_activations(int16_t *row, int count) {
  int padded = ROUND_UP(count, AMX_K);
  Words pairs[GROUP / 2 / LANES];
  if (count < padded) memset(row + count, 0, (padded - count) * sizeof(int16_t));
  for (int i = 0; i < padded / 2 / LANES; i++) pairs[i] = v_load_words(row + i * 2 * LANES);
  uint8_t(*out)[GROUP] = (void *)row;
  for (int i = 0; i < padded / QUAD / LANES; i++) {
    Words first = v_alternate_lanes(pairs[2 * i], pairs[2 * i + 1], 0);
    Words second = v_alternate_lanes(pairs[2 * i], pairs[2 * i + 1], 1);
    v_store_words(out[HIGH] + i * sizeof(Words), high_bytes(first, second));
    v_store_words(out[LOW] + i * sizeof(Words), low_bytes(first, second));
  }
}

// Quads past the end keep whatever was there, which the activations' zeros cancel.
INLINE void split_weights(const uint8_t *codes, const Format format, int inputs, SplitWeights out, Prefetch *prefetch,
                          int share) {
  for (int quad = 0; quad < CEIL_DIV(inputs, QUAD); quad++, codes += quad_bytes(format)) {
    prefetch_share(prefetch, share);
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      Words first[2], second[2];
      load_fixed_slice(codes, format, 0, slice, first);
      load_fixed_slice(codes, format, 1, slice, second);
      UNROLL for (int half = 0; half < 2; half++) {
        v_store_words(out[half][HIGH][quad] + slice * sizeof(Words), high_bytes(first[half], second[half]));
        v_store_words(out[half][LOW][quad] + slice * sizeof(Words), low_bytes(first[half], second[half]));
      }
    }
  }
}

// One tile's sums, which vectors scale and add to the totals while the next tile multiplies.
typedef struct {
  _Alignas(64) uint32_t parts[SUM_TILES][AMX_M][AMX_N];
  Floats weight_scales[SLICES];
  const FixedRow *fixed_rows;
  float *totals;  // [row][PANEL]
  int row, end;   // those of the tile that are still to be added
} Finished;

// The same roundings as fixed_tile's.
INLINE void add_finished(Finished *tile, int rows) {
  int row = tile->row;
  float *restrict totals = tile->totals;
  const FixedRow *restrict fixed_rows = tile->fixed_rows;
  for (int end = MIN(tile->end, row + rows); row < end; row++) {
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      Words sum = v_load_words(&tile->parts[HIGH_SUMS][row][slice * LANES]) << 8;
      sum = (sum + v_load_words(&tile->parts[MIXED_SUMS][row][slice * LANES])) << 8;
      sum += v_load_words(&tile->parts[LOW_SUMS][row][slice * LANES]);
      Floats product = __builtin_convertvector((Ints)sum, Floats) * tile->weight_scales[slice];
      float *total = totals + row * PANEL + slice * LANES;
      v_store(total, v_fma(product, v_splat(fixed_rows[row].scale), v_load(total)));
    }
  }
  tile->row = row;
}

void multiply_fixed_on_amx(const Matrix *matrix, const uint8_t *group, int inputs, const Operand *x, int slot, int rows,
                           float (*sums)[PANEL], DecodedGroup *decoded) {
  const int height = tile_height(rows);
  const int steps = CEIL_DIV(inputs, AMX_K);
  const int tiles = CEIL_DIV(rows, height);
  Prefetch prefetch = prefetch_after(matrix, group);
  // Splitting takes about as long as one row of tiles.
  const int quad_share = CEIL_DIV(quad_bytes(matrix->format), 1 + tiles);
  const int step_share = CEIL_DIV(group_bytes(matrix, inputs), (1 + tiles) * 2 * steps);

  SplitWeights *weights = (void *)decoded->bytes;
  if (matrix->format == FIXED12)
    split_weights(group + LINE, FIXED12, inputs, *weights, &prefetch, quad_share);
  else
    split_weights(group + LINE, FIXED16, inputs, *weights, &prefetch, quad_share);
  Floats scales[SLICES][2];
  UNROLL for (int slice = 0; slice < SLICES; slice++) load_float_slice(group, BFLOAT16, slice, scales[slice]);

  shape_tiles(height, AMX_K);
  Finished finished;
  finished.row = finished.end = 0;
  for (int done = 0; done < rows; done += height) {
    int first = MIN(done, rows - height);
    const SplitRow *activations = (const SplitRow *)x->data + slot + first;
    for (int half = 0; half < 2; half++) {
      TILE_ZERO(HIGH_SUMS);
      TILE_ZERO(MIXED_SUMS);
      TILE_ZERO(LOW_SUMS);
      for (int i = 0; i < inputs; i += AMX_K) {
        TILE_LOAD(HIGH_X, &(*activations)[HIGH][i], sizeof(SplitRow));
        TILE_LOAD(HIGH_WEIGHTS, (*weights)[half][HIGH][i / QUAD], LINE);
        TILE_DOT(ss, HIGH_SUMS, HIGH_X, HIGH_WEIGHTS);
        TILE_LOAD(LOW_WEIGHTS, (*weights)[half][LOW][i / QUAD], LINE);
        TILE_DOT(su, MIXED_SUMS, HIGH_X, LOW_WEIGHTS);
        TILE_LOAD(LOW_X, &(*activations)[LOW][i], sizeof(SplitRow));
        TILE_DOT(us, MIXED_SUMS, LOW_X, HIGH_WEIGHTS);
        TILE_DOT(uu, LOW_SUMS, LOW_X, LOW_WEIGHTS);
        prefetch_share(&prefetch, step_share);
        add_finished(&finished, AMX_M * AMX_K / GROUP);
      }
      add_finished(&finished, AMX_M);
      TILE_STORE(HIGH_SUMS, finished.parts[HIGH_SUMS], LINE);
      TILE_STORE(MIXED_SUMS, finished.parts[MIXED_SUMS], LINE);
      TILE_STORE(LOW_SUMS, finished.parts[LOW_SUMS], LINE);
      UNROLL for (int slice = 0; slice < SLICES; slice++) finished.weight_scales[slice] = scales[slice][half];
      finished.fixed_rows = x->fixed_rows + slot + first;
      finished.totals = sums[first] + half * HALF_PANEL;
      finished.row = done - first;
      finished.end = height;
    }
  }
  add_finished(&finished, AMX_M);
}

#endif
