// The product of rotated int8 weights, on x86 without a dot product of four bytes.
//
// Sums of two products are shifted right by four, so that a run of 64 adds up in int16 and is widened once. Codes and
// activations are both bell-shaped, so the lost bits add about 2% to the error of rounding them. Odd quads' activations
// are negated and their products subtracted, so that the shifts' biases cancel. A run's scale is a whole number, which
// makes a group's sum one integer, whatever the tile.
#include "byte_rounding.h"

#if DOTS_BY_PAIRS

enum { RUN = 64, ZERO = 128, VECTORS = PANEL / LANES, SUMS = 8, ROWS = SUMS / VECTORS };

// A group has eight int16 sums, and their total must fit int32.
enum { LARGEST_MULTIPLIER = 8191 };

// A product is shifted, and added, this many products after it starts.
enum { SHIFT_LAG = 2, ADD_LAG = 3 };

typedef int16_t Pairs __attribute__((vector_size(sizeof(Words))));

void round_for_sixteenths(const float *values, int count, ByteRow *row, FixedRow *fixed) {
  float peaks[MAX_RUNS], peak = find_peaks(values, count, RUN, true, peaks);
  bool usable = is_usable(peak);
  float scale = row_scale(peak, LARGEST_PAIR * LARGEST_MULTIPLIER);
  Floats signs = v_select((v_lane_indices() & QUAD) != 0, v_splat(-1), v_splat(1));
  for (int run = 0, i = 0; i < count; run++) {
    ByteRun *own = &row->runs[run];
    float step = set_multiplier(usable ? peaks[run] / peak : 1, LARGEST_MULTIPLIER, own) * scale;
    Floats factors = signs * (usable ? 1 / step : 0);
    Words sums = {0};
    UNROLL for (int end = i + RUN; i < end; i += 4 * LANES) {
      Words bytes = round_vectors(values + i, factors);
      v_store_words(row->values + i, bytes);
      sums = v_dot_byte_pairs(sums, (Words){0} + 0x01010101, bytes);
    }
    UNROLL for (int distance = LANES / 2; distance > 1; distance /= 2)
      sums = v_add_pairs(sums, v_swap_lanes(sums, distance));
    own->start = ((Words)((Pairs)v_subtract_pairs(sums, v_swap_lanes(sums, 1)) * (-ZERO / 16)))[0];
  }
  fixed->scale = 16 * scale;
}

typedef struct {
  const uint8_t *codes;
  Floats scales[VECTORS];
  int runs;
  const uint8_t *prefetch;  // weights that later tiles need
  int prefetch_step;        // how far it moves on for every quad
} Group;

#define EACH_SUM UNROLL for (int r = 0; r < tile_m; r++) EACH_COLUMN_VECTOR

// A panel's only tile streams it from memory. Where there are several, they share the prefetching of the next group.
INLINE void add_run(const int tile_m, const bool streams, Group *group, const ByteRow *rows, ptrdiff_t run,
                    Words sums[][VECTORS]) {
  const uint8_t *codes = group->codes + run * RUN * PANEL;
  const int each_quad = VECTORS * tile_m, count = RUN / QUAD * each_quad;
  Words weights, x[ROWS], products[RUN / QUAD * SUMS];
  UNROLL_ALL for (int n = 0; n < count + ADD_LAG; n++) {
    if (n < count) {
      const int r = n % tile_m, quad = n / each_quad;
      if (streams && n % (2 * each_quad) == 0) prefetch_stream(INT8, codes + quad * QUAD * PANEL, 2 * QUAD * PANEL);
      if (!streams && n % each_quad == 0) __builtin_prefetch(group->prefetch += group->prefetch_step);
      if (r == 0) weights = v_in_order(v_load_words(codes + n / tile_m * sizeof(Words)));
      if (n % each_quad == r) x[r] = v_splat_word(rows[r].values + run * RUN + quad * QUAD);
      products[n] = v_in_order(v_multiply_bytes(weights, x[r]));
    }
    const int shifted = n - SHIFT_LAG, added = n - ADD_LAG;
    if (shifted >= 0 && shifted < count) products[shifted] = v_in_order((Words)((Pairs)products[shifted] >> 4));
    if (added < 0) continue;
    Words *sum = &sums[added % tile_m][added / tile_m % VECTORS], product = products[added];
    *sum = v_in_order(added / each_quad % 2 ? v_subtract_pairs(*sum, product) : v_add_pairs(*sum, product));
  }
}

INLINE void multiply_tile(const int tile_m, const bool streams, Group *group, const ByteRow *rows,
                          const FixedRow *fixed_rows, float (*out)[PANEL]) {
  Ints totals[ROWS][VECTORS];
  EACH_SUM totals[r][v] = (Ints){0};
  for (ptrdiff_t run = 0; run < group->runs; run++) {
    Words sums[ROWS][VECTORS];
    EACH_SUM sums[r][v] = v_splat_word(&rows[r].runs[run].start);
    add_run(tile_m, streams, group, rows, run, sums);
    EACH_SUM totals[r][v] += v_multiply_pairs(sums[r][v], v_splat_word(&rows[r].runs[run].multipliers));
  }
  EACH_SUM {
    Floats product = __builtin_convertvector(totals[r][v], Floats) * group->scales[v];
    v_store(out[r] + v * LANES, v_fma(product, v_splat(fixed_rows[r].scale), v_load(out[r] + v * LANES)));
  }
}

#define WITH_ROWS(rows, statement) WITH_TILE_M(rows, if ((int)TILE_M <= ROWS) statement)

void multiply_sixteenths(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows,
                         float (*sums)[PANEL]) {
  const int whole_bytes = group_bytes(matrix, GROUP), tiles = CEIL_DIV(rows, ROWS);
  const uint8_t *bytes = group_at(matrix, panel, 0);
  Group group = {.prefetch_step = CEIL_DIV(whole_bytes, tiles * GROUP / QUAD)};
  for (int start = 0, slot = first_row; start < matrix->K; start += GROUP, slot += x->rows, bytes += whole_bytes) {
    const int inputs = MIN(GROUP, matrix->K - start);
    const RunReader scales = run_reader(matrix, &matrix->scales, bytes, inputs);
    load_run(&scales, 0, group.scales);
    group.codes = bytes + scales_bytes(matrix, inputs);
    group.runs = inputs / RUN;
    group.prefetch = bytes + whole_bytes + PREFETCH_BYTES;
    const ByteRow *values = (const ByteRow *)x->data + slot;
    const FixedRow *fixed = x->fixed_rows + slot;
    if (tiles == 1) WITH_ROWS(rows, multiply_tile(TILE_M, true, &group, values, fixed, sums))
    for (int row = 0; tiles > 1 && row < rows; row += ROWS)
      WITH_ROWS(MIN(ROWS, rows - row), multiply_tile(TILE_M, false, &group, values + row, fixed + row, sums + row))
  }
}

#endif
