// The microkernels of a matrix product: sums[tile_m][PANEL] += x[tile_m][GROUP] @ W[GROUP][PANEL], all in registers.
//
// Lanes run across columns, so the shape of a tile never changes a bit of the result. A slice is two vectors: LANES
// columns from the first half of the panel and their partners in the second. Short tiles take several slices at once.
#pragma once
#include "panel.h"

enum { SLICES = HALF_PANEL / LANES };

typedef struct {
  const uint8_t *weights;
  const uint8_t *weight_scales;
  const void *activations;         // [row][GROUP], float or int16
  const FixedRow *fixed_rows;      // fixed formats only
  float (*sums)[PANEL];            // added to
  int inputs, scale_inputs;
  DecodedGroup *decoded;    // where a tile with `stores` leaves its weights for later tiles, as FIXED16 or FLOAT32
  const uint8_t *prefetch;  // weights that later tiles need
  int prefetch_step;        // how far it moves on for every four inputs
} Tile;

#define EACH_VECTOR UNROLL for (int s = 0; s < slices; s++) UNROLL for (int h = 0; h < 2; h++)
#define EACH_SUM UNROLL for (int r = 0; r < tile_m; r++) EACH_VECTOR

// Tiles of integers, and of FP8 with its scales, leave half of the registers to their weights.
INLINE int slices_at_once(Format format, int tile_m) {
  int slices = SLICES, room = is_fixed(format) || format == FP8 ? ACCUMULATORS / 2 : ACCUMULATORS;
  while (slices > 1 && 2 * tile_m * slices > room) slices /= 2;
  return slices;
}

INLINE void load_float_slice(const uint8_t *line, Format format, int slice, Floats weights[2]) {
  if (format == BFLOAT16) {
    Words pairs = v_load_words(line + slice * sizeof(Words));
    weights[0] = v_low_bfloat(pairs);
    weights[1] = v_high_bfloat(pairs);
    return;
  }
  UNROLL for (int half = 0; half < 2; half++) {
    const uint8_t *from = line + (half * HALF_PANEL + slice * LANES) * value_bytes(format);
    weights[half] = format == FLOAT16 ? v_load_half(from) : v_load(from);
  }
}

// Each output is one chain of fused multiply-adds, in the order of the inputs.
INLINE void float_tile(const Tile *tile, const Format format, const int tile_m) {
  const int slices = slices_at_once(format, tile_m);
  const int line_bytes = PANEL * value_bytes(format);
  const float(*x)[GROUP] = tile->activations;
  const uint8_t *prefetch = tile->prefetch;
  const int prefetch_step = tile->prefetch_step * slices / SLICES / QUAD;
  for (int first = 0; first < SLICES; first += slices) {
    Floats sums[TILE_ROWS][SLICES][2], weights[2];
    EACH_SUM sums[r][s][h] = v_load(&tile->sums[r][h * HALF_PANEL + (first + s) * LANES]);
    for (int i = 0; i < tile->inputs; i++, prefetch += prefetch_step) {
      __builtin_prefetch(prefetch);
      if (format == FLOAT32) __builtin_prefetch(prefetch + LINE);
      UNROLL for (int s = 0; s < slices; s++) {
        load_float_slice(tile->weights + i * line_bytes, format, first + s, weights);
        UNROLL for (int r = 0; r < tile_m; r++) {
          UNROLL for (int h = 0; h < 2; h++) sums[r][s][h] = v_fma(v_splat(x[r][i]), weights[h], sums[r][s][h]);
        }
      }
    }
    EACH_SUM v_store(&tile->sums[r][h * HALF_PANEL + (first + s) * LANES], sums[r][s][h]);
  }
}

// The values of one of a quad's FP8 inputs: exactly the code times its scale, as a float32.
INLINE Floats load_scaled(const uint8_t *quad, int input, int slice, int half, Floats scales) {
  quad += slice * sizeof(Words);
  // The sign, exponent and fraction move to a float32's places, which leaves the exponent's bias 120 too large.
  Ints top = (Ints)(v_load_words(quad + input / 2 * LINE) << (24 - 8 * (input % 2 * 2 + half)));
  return (Floats)((Words)(top >> 4) & 0x87f00000) * 0x1p120f * scales;
}

// The same chains as float_tile computes on the dequantised weights.
INLINE void scaled_tile(const Tile *tile, const int tile_m, const bool stores) {
  const int slices = slices_at_once(FP8, tile_m);
  float(*decoded)[PANEL] = (void *)tile->decoded->bytes;
  const float(*x)[GROUP] = tile->activations;
  const uint8_t *prefetch = tile->prefetch;
  const int prefetch_step = tile->prefetch_step * slices / SLICES;
  for (int first = 0; first < SLICES; first += slices) {
    Floats sums[TILE_ROWS][SLICES][2], scales[SLICES][2], weights[SLICES][2];
    EACH_SUM sums[r][s][h] = v_load(&tile->sums[r][h * HALF_PANEL + (first + s) * LANES]);
    const uint8_t *quad = tile->weights;
    for (int run = 0, i = 0; i < tile->inputs; run++) {
      const uint8_t *run_scales = tile->weight_scales + run * sizeof(float[PANEL]);
      UNROLL for (int s = 0; s < slices; s++) load_float_slice(run_scales, FLOAT32, first + s, scales[s]);
      for (int end = MIN(tile->inputs, i + tile->scale_inputs); i < end; i += QUAD, quad += quad_bytes(FP8)) {
        UNROLL for (int line = 0; line < quad_bytes(FP8); line += LINE) __builtin_prefetch(prefetch + line);
        prefetch += prefetch_step;
        UNROLL for (int k = 0; k < QUAD; k++) {
          EACH_VECTOR weights[s][h] = load_scaled(quad, k, first + s, h, scales[s][h]);
          if (stores) EACH_VECTOR v_store(&decoded[i + k][h * HALF_PANEL + (first + s) * LANES], weights[s][h]);
          EACH_SUM sums[r][s][h] = v_fma(v_splat(x[r][i + k]), weights[s][h], sums[r][s][h]);
        }
      }
    }
    EACH_SUM v_store(&tile->sums[r][h * HALF_PANEL + (first + s) * LANES], sums[r][s][h]);
  }
}

// One slice of the int16 weights for the first or second pair of a quad's inputs.
INLINE void load_fixed_slice(const uint8_t *quad, Format format, int pair, int slice, Words weights[2]) {
  quad += slice * sizeof(Words);
  if (format == FIXED16) {
    UNROLL for (int half = 0; half < 2; half++) weights[half] = v_load_words(quad + (2 * pair + half) * LINE);
    return;
  }
  Words magnitudes = v_load_words(quad + pair * LINE);
  Words factors = v_lookup(FIXED12_FACTORS, v_load_words(quad + 2 * LINE) >> 4 * pair & 0x0f0f0f0f);
  Words even_factors = factors & 0x00ff00ff;
  weights[0] = v_multiply_bytes(magnitudes, even_factors);
  weights[1] = v_multiply_bytes(magnitudes, factors ^ even_factors);
}

// Folding, after Winograd: (w0 + x1)(w1 + x0) = w0 x0 + w1 x1 + w0 w1 + x0 x1. The last two terms belong to the column
// and to the row alone, so one multiplication and two additions do the work of two multiplications, and in integers the
// result is the very same. A tile folds as many rows as keeps the adders and the multipliers equally busy.
INLINE bool folds_row(Format format, int row) { return format == FIXED12 ? row % 2 : row % 3; }

// A row's cross term is the sum, over its quads, of the first pair of inputs times the second. Even lanes gather it.
INLINE Ints add_row_crosses(Ints sums, Words pairs) {
  typedef uint64_t Quads __attribute__((vector_size(sizeof(Words))));
  return v_dot_pairs(sums, pairs, (Words)((Quads)pairs >> 32));
}

INLINE uint32_t total_row_cross(Ints sums) { return v_sum_words((Words)(sums & (v_lane_indices() % 2 == 0))); }

// A group's sums are exact integers, and groups are added in order. A group's first tile finds the columns' cross
// terms, if it folds. With `stores` it leaves them for the others, and so it does the weights that it decodes.
INLINE void fixed_tile(const Tile *tile, const Format format, const int tile_m, const bool stores, const bool folds,
                       const int prefetch_bytes) {
  const bool finds_crosses = stores || format == FIXED12;
  const int slices = slices_at_once(format, tile_m);
  const int quads = CEIL_DIV(tile->inputs, QUAD);
  DecodedGroup *decoded = tile->decoded;
  const uint8_t *prefetch = tile->prefetch;
  const int prefetch_step = tile->prefetch_step * slices / SLICES;
  for (int first = 0; first < SLICES; first += slices) {
    Ints sums[TILE_ROWS][SLICES][2], crosses[SLICES][2];
    EACH_SUM sums[r][s][h] = crosses[s][h] = (Ints){0};
    const uint8_t *quad = tile->weights;
    const uint8_t *next_rows = (const uint8_t *)tile->activations + tile_m * GROUP * 2;
    const int16_t *x = tile->activations;
    for (int q = 0; q < quads; q++, quad += quad_bytes(format), x += QUAD, prefetch += prefetch_step) {
      prefetch_beside_arithmetic(prefetch, prefetch_bytes);
      if (tile_m > 3) {
        __builtin_prefetch(next_rows);
        if (tile_m > 8) __builtin_prefetch(next_rows + LINE);
        next_rows += tile_m * QUAD * 2;
      }
      Words weights[2][SLICES][2];
      UNROLL for (int pair = 0; pair < 2; pair++) {
        UNROLL for (int s = 0; s < slices; s++) load_fixed_slice(quad, format, pair, first + s, weights[pair][s]);
        uint8_t *out = decoded->bytes + q * quad_bytes(FIXED16) + 2 * pair * LINE + first * sizeof(Words);
        if (stores && format == FIXED12)
          EACH_VECTOR v_store_words(out + h * LINE + s * sizeof(Words), weights[pair][s][h]);
        EACH_SUM {
          if (folds && folds_row(format, r)) continue;
          sums[r][s][h] = v_dot_pairs(sums[r][s][h], v_splat_word(x + r * GROUP + 2 * pair), weights[pair][s][h]);
        }
      }
      if (!folds) continue;
      if (finds_crosses) EACH_VECTOR crosses[s][h] = v_dot_pairs(crosses[s][h], weights[0][s][h], weights[1][s][h]);
      EACH_SUM {
        if (!folds_row(format, r)) continue;
        Words left = v_add_pairs(weights[0][s][h], v_splat_word(x + r * GROUP + 2));
        sums[r][s][h] = v_dot_pairs(sums[r][s][h], left, v_add_pairs(weights[1][s][h], v_splat_word(x + r * GROUP)));
      }
    }

    Floats scales[SLICES][2];
    float(*restrict totals)[PANEL] = tile->sums;
    const FixedRow *restrict rows = tile->fixed_rows;
    UNROLL for (int s = 0; s < slices; s++) load_float_slice(tile->weight_scales, BFLOAT16, first + s, scales[s]);
    if (folds) EACH_VECTOR {
      uint32_t *kept = &decoded->crosses[h * HALF_PANEL + (first + s) * LANES];
      if (stores) v_store_words(kept, (Words)crosses[s][h]);
      if (!finds_crosses) crosses[s][h] = (Ints)v_load_words(kept);
    }
    EACH_SUM {
      Words sum = (Words)sums[r][s][h];  // a folded sum may have wrapped around, and wraps back here
      if (folds && folds_row(format, r)) sum -= (Words)crosses[s][h] + rows[r].cross;
      float *total = &totals[r][h * HALF_PANEL + (first + s) * LANES];
      Floats product = __builtin_convertvector((Ints)sum, Floats) * scales[s][h];
      v_store(total, v_fma(product, v_splat(rows[r].scale), v_load(total)));
    }
  }
}
