// The innermost loops of a product of bytes: a few rows times one group of one panel.
//
// A run's sum is an exact integer, whatever the tile. Runs are scaled and added in order, and then groups are.
#pragma once
#include "integers.h"

enum { BYTE_TILE_ROWS = LANES == 16 ? 6 : 4, BYTE_SLICES = HALF_PANEL / LANES };

// A group's scales and offsets, for each run of the activations.
typedef struct {
  _Alignas(64) float scales[MAX_RUNS][PANEL], offsets[MAX_RUNS][PANEL];
} RunFactors;

// A group's codes as bytes in INT8's order, for tiles that would otherwise each decode them.
typedef struct {
  _Alignas(64) uint8_t bytes[GROUP * PANEL];
  uint32_t crosses[MAX_RUNS][PANEL];
  RunFactors factors;
} UnpackedGroup;
_Static_assert(sizeof(UnpackedGroup) <= sizeof(WidenedGroup), "it takes a widened group's place");

typedef struct {
  const uint8_t *codes;
  const UnpackedGroup *unpacked;
  const ByteRow *rows;
  const FixedRow *fixed_rows;
  float (*sums)[PANEL];  // added to
  int inputs, run_inputs;
  const uint8_t *prefetch;  // weights that later tiles need
  int prefetch_lines, prefetch_step;  // for every stride
} ByteTile;

#define EACH_HALF UNROLL for (int h = 0; h < 2; h++)
#define EACH_BYTE_SUM UNROLL for (int r = 0; r < height; r++) EACH_HALF

// Two rows in three keep the adders and the multipliers about equally busy.
INLINE bool folds_byte_row(int row) { return row % 3; }

// `format` is the matrix's, and `layout` that of the tile's codes: the same, or INT8 once they are unpacked.
//
// The scales of INT4's activations are powers of two, and a sum starts from the bits of scale * ROUNDER. It so grows in
// that float's fraction, and one subtraction both converts and scales it.
INLINE void byte_tile(const ByteTile *tile, const Format format, const Format layout, const int height) {
  const bool folds = folds_codes(format) && layout == INT8;
  const bool in_pairs = DOTS_BY_PAIRS && format == INT4;  // see run_inputs
  const uint8_t *prefetch = tile->prefetch, *next_rows = (const uint8_t *)(tile->rows + height);
  for (int slice = 0; slice < BYTE_SLICES; slice++) {
    Floats totals[BYTE_TILE_ROWS][2];
    EACH_BYTE_SUM totals[r][h] = (Floats){0};
    const uint8_t *codes = tile->codes;
    for (int run = 0, i = 0; i < tile->inputs; run++) {
      Ints sums[BYTE_TILE_ROWS][2];
      EACH_BYTE_SUM {
        const ByteRun *own = &tile->rows[r].runs[run];
        Words cross = v_load_words(&tile->unpacked->crosses[run][h * HALF_PANEL + slice * LANES]);
        Words start = folds && folds_byte_row(r) ? v_splat_word(&own->folded_start) - cross : v_splat_word(&own->start);
        sums[r][h] = in_pairs ? (Ints){0} : (Ints)start;
      }
      for (int end = MIN(tile->inputs, i + tile->run_inputs); i < end; i += STRIDE, codes += value_bits(layout) * LINE) {
        if (slice == 0) {
          for (int line = 0; line < tile->prefetch_lines; line++) __builtin_prefetch(prefetch + line * LINE);
          prefetch += tile->prefetch_step;
          if (height > 3) UNROLL for (int line = 0; line < CEIL_DIV(height, 2); line++, next_rows += LINE) __builtin_prefetch(next_rows);
        }
        UNROLL for (int quad = 0; quad < STRIDE / QUAD; quad += 2) {
          Words first[2], second[2];
          EACH_HALF first[h] = load_codes(codes, layout, quad, h, slice), second[h] = load_codes(codes, layout, quad + 1, h, slice);
          EACH_BYTE_SUM {
            const int8_t *x = tile->rows[r].values + i + quad * QUAD;
            Words x0 = v_splat_word(x), x1 = v_splat_word(x + QUAD);
            if (in_pairs) {
              Words products = v_add_pairs(v_multiply_bytes(first[h], x0), v_multiply_bytes(second[h], x1));
              sums[r][h] = (Ints)v_add_pairs((Words)sums[r][h], products);
            } else if (folds && folds_byte_row(r)) {
              sums[r][h] = v_dot_quads(sums[r][h], v_add_quads(first[h], x1), v_add_quads(second[h], x0));
            } else {
              sums[r][h] = v_dot_quads(v_dot_quads(sums[r][h], first[h], x0), second[h], x1);
            }
          }
        }
      }
      EACH_BYTE_SUM {
        const ByteRun *own = &tile->rows[r].runs[run];
        Ints sum = in_pairs ? v_dot_pairs((Ints)v_splat_word(&own->start), (Words)sums[r][h], (Words){0} + 0x00010001) : sums[r][h];
        Floats scaled = format == INT4 ? (Floats)sum - own->scale : __builtin_convertvector(sum, Floats) * own->scale;
        totals[r][h] = v_fma(scaled, v_load(&tile->unpacked->factors.scales[run][h * HALF_PANEL + slice * LANES]), totals[r][h]);
      }
    }
    EACH_BYTE_SUM {
      float *sum = &tile->sums[r][h * HALF_PANEL + slice * LANES];
      v_store(sum, v_fma(totals[r][h], v_splat(tile->fixed_rows[r].scale), v_load(sum)));
    }
  }
}
