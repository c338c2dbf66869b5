// The microkernel of an int8 product: sums[tile_m][PANEL] += x[tile_m][GROUP] @ W[GROUP][PANEL].
//
// A run's sum is the same integer, whatever the tile. Runs are scaled and added in order, and then groups are.
#pragma once
#include "integers.h"

enum { BYTE_TILE_ROWS = LANES == 16 ? 6 : 4, BYTE_SLICES = HALF_PANEL / LANES };

// A group's scales and offsets, for each run of the activations.
typedef struct {
  _Alignas(64) float scales[MAX_RUNS][PANEL], offsets[MAX_RUNS][PANEL];
} RunFactors;

// A group's codes as bytes in INT8's order, for tiles that would otherwise each decode them.
typedef struct UnpackedGroup {
  _Alignas(64) uint8_t bytes[GROUP * PANEL * (FOLDS_ROWS ? 2 : 1)];  // folded_rows.c widens 8-bit codes
  uint32_t crosses[MAX_RUNS][PANEL];
  RunFactors factors;
} UnpackedGroup;
_Static_assert(sizeof(UnpackedGroup) <= sizeof(DecodedGroup), "it is kept in a DecodedGroup's memory");

void read_factors(const Matrix *matrix, const uint8_t *group, int inputs, RunFactors *factors);

// A group's codes in INT8's order: `codes` themselves, or `out->bytes`.
const uint8_t *unpack_codes(const Matrix *matrix, const uint8_t *codes, int inputs, UnpackedGroup *out);

typedef struct ByteTile {
  const uint8_t *codes;
  UnpackedGroup *unpacked;
  const ByteRow *rows;
  const FixedRow *fixed_rows;
  float (*sums)[PANEL];  // added to
  int inputs, run_inputs;
  bool has_offsets;
  const uint8_t *prefetch;  // weights that later tiles need
  int prefetch_step;        // how far it moves on for every stride of a slice
} ByteTile;

// Multiplies a group's first LEADING_ROWS rows, and meanwhile unpacks it for the other tiles, with its factors.
// Its products leave adders idle, which do the unpacking. It is NULL but for common forms on 16 lanes.
enum { LEADING_ROWS = 4 };
typedef void LeadingTile(const Matrix *matrix, const uint8_t *group, const ByteTile *tile);
LeadingTile *find_leading_tile(const Matrix *matrix);

#define EACH_HALF UNROLL for (int h = 0; h < 2; h++)
#define EACH_BYTE_SUM UNROLL for (int r = 0; r < tile_m; r++) EACH_HALF

// Two rows in three keep the adders and the multipliers about equally busy.
INLINE bool folds_byte_row(int row) { return row % 3; }

INLINE Ints begin_run(const ByteRun *run, const bool folded, const uint32_t *crosses) {
  return (Ints)(folded ? v_splat_word(&run->folded_start) - v_load_words(crosses) : v_splat_word(&run->start));
}

INLINE Ints add_quad(const bool in_pairs, Ints sum, Words codes, Words x) {
  return in_pairs ? (Ints)v_dot_byte_pairs((Words)sum, codes, x) : v_dot_codes(sum, codes, x);
}

// With codes of up to 6 bits, two quads' sums of pairs fit int16 together, so they take the second step as one.
INLINE Ints add_two_quads(Ints sum, Words codes, Words x, Words more_codes, Words more_x) {
  Words pairs = v_dot_byte_pairs(v_multiply_bytes(codes, x), more_codes, more_x);
  return v_dot_pairs(sum, pairs, (Words){0} + 0x00010001);
}

// A run's sum times the scale of its activations, in the ways that ByteRun describes.
INLINE Floats end_run(const ByteRun *run, const Format format, const bool in_pairs, Ints sum) {
  if (in_pairs) return __builtin_convertvector(v_multiply_pairs((Words)sum, v_splat_word(&run->multipliers)), Floats);
  return format == INT4 ? (Floats)sum - run->scale : __builtin_convertvector(sum, Floats) * run->scale;
}

// What a slice of a tile fetches for each stride: weights, which move on by `step`, and the next tile's rows.
INLINE void prefetch_in_stride(const Format format, const int tile_m, const uint8_t *weights, int step,
                               const uint8_t **next_rows) {
  const int weight_lines = value_bits(format) / BYTE_SLICES + 1;
  const int row_lines = tile_m > 3 ? CEIL_DIV(tile_m, 2 * BYTE_SLICES) : 0;
  // Among many tiles one line is enough, and Intel's cores have no slots to spare for the rest.
  if (tile_m <= 3 || __builtin_expect(step > LINE, false))
    prefetch_beside_arithmetic(weights, weight_lines * LINE);
  else
    __builtin_prefetch(weights);
  UNROLL for (int line = 0; line < row_lines; line++, *next_rows += LINE) __builtin_prefetch(*next_rows);
}

// `format` is the matrix's, and `layout` that of the tile's codes: the same, or INT8 once they are unpacked.
INLINE void byte_tile(const ByteTile *tile, const Format format, const Format layout, const bool in_pairs,
                      const int tile_m) {
  const bool folds = folds_codes(format) && layout == INT8;
  const bool joins_quads = DOTS_BY_PAIRS && format == INT6;
  const int inputs = tile->inputs;
  const int strides = tile->run_inputs / STRIDE;
  const int prefetch_step = tile->prefetch_step;
  const ByteRow *rows = tile->rows;
  const uint8_t *prefetch = tile->prefetch;
  const uint8_t *next_rows = (const uint8_t *)(rows + tile_m);
  for (int slice = 0; slice < BYTE_SLICES; slice++) {
    Floats totals[BYTE_TILE_ROWS][2];
    EACH_BYTE_SUM totals[r][h] = (Floats){0};
    const uint8_t *codes = tile->codes + slice * sizeof(Words);
    const float *scales = tile->unpacked->factors.scales[0] + slice * LANES;
    const uint32_t *crosses = tile->unpacked->crosses[0] + slice * LANES;
    for (ptrdiff_t run = 0, i = 0; i < inputs; run++, scales += PANEL, crosses += PANEL) {
      Ints sums[BYTE_TILE_ROWS][2];
      EACH_BYTE_SUM sums[r][h] = begin_run(&rows[r].runs[run], folds && folds_byte_row(r), crosses + h * HALF_PANEL);
      int left = strides;
      do {
        prefetch_in_stride(format, tile_m, prefetch, prefetch_step, &next_rows);
        UNROLL for (int quad = 0; quad < STRIDE / QUAD; quad++) {
          Words weights[2], partners[2];
          EACH_HALF weights[h] = load_codes(codes, layout, quad, h, NULL);
          EACH_HALF partners[h] = load_codes(codes, layout, quad ^ 1, h, NULL);
          EACH_BYTE_SUM {
            Words x = v_splat_word(rows[r].values + i + quad * QUAD);
            Words partner = v_splat_word(rows[r].values + i + (quad ^ 1) * QUAD);
            if (!joins_quads && !(folds && folds_byte_row(r)))
              sums[r][h] = add_quad(in_pairs, sums[r][h], weights[h], x);
            else if (quad % 2 == 0 && joins_quads)
              sums[r][h] = add_two_quads(sums[r][h], weights[h], x, partners[h], partner);
            else if (quad % 2 == 0)
              sums[r][h] = v_dot_quads(sums[r][h], v_add_quads(weights[h], partner), v_add_quads(partners[h], x));
          }
        }
        codes += value_bits(layout) * LINE;
        prefetch += prefetch_step;
        i += STRIDE;
      } while (--left);
      EACH_BYTE_SUM {
        Floats sum = end_run(&rows[r].runs[run], format, in_pairs, sums[r][h]);
        totals[r][h] = v_fma(sum, v_load(scales + h * HALF_PANEL), totals[r][h]);
      }
    }
    float(*restrict out)[PANEL] = tile->sums;
    const FixedRow *restrict fixed_rows = tile->fixed_rows;
    EACH_BYTE_SUM {
      Floats sum = v_load(&out[r][h * HALF_PANEL + slice * LANES]);
      totals[r][h] = v_fma(totals[r][h], v_splat(fixed_rows[r].scale), sum);
    }
    for (ptrdiff_t run = 0, i = 0; tile->has_offsets && i < inputs; run++, i += strides * STRIDE) {
      const float *offsets = tile->unpacked->factors.offsets[run] + slice * LANES;
      EACH_BYTE_SUM totals[r][h] =
          v_fma(v_load(offsets + h * HALF_PANEL), v_splat(rows[r].runs[run].sum), totals[r][h]);
    }
    EACH_BYTE_SUM v_store(&out[r][h * HALF_PANEL + slice * LANES], totals[r][h]);
  }
}
