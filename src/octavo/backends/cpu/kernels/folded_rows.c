// See folded_rows.h.
#include "folded_rows.h"

#include "integer_tile.h"
#include "tile.h"

#if FOLDS_ROWS

enum { VECTORS = PANEL / LANES, LONGEST_STEP = 8, FOLD_BYTES = 2 * PANEL * 4 };

// A product joins its sum this many products after it starts.
enum { LAG = 4 };

// Adds `count` folds to each sum. A fold takes a word of each column from two lots of PANEL words, and two words of x.
INLINE void add_folds(const bool of_bytes, const int count, const uint8_t *weights, const uint8_t *x,
                      Words sums[VECTORS], const uint8_t **prefetch, ptrdiff_t prefetch_step) {
  Words products[LONGEST_STEP * VECTORS];
  UNROLL_ALL for (int n = 0; n < count * VECTORS + LAG; n++) {
    if (n < count * VECTORS) {
      const int fold = n / VECTORS;
      if (n % VECTORS == 0) __builtin_prefetch(*prefetch += prefetch_step);
      const uint8_t *lots = weights + fold * FOLD_BYTES + n % VECTORS * sizeof(Words);
      Words w0 = v_load_words(lots), w1 = v_load_words(lots + PANEL * 4);
      Words x0 = v_splat_word(x + 8 * fold), x1 = v_splat_word(x + 8 * fold + 4);
      products[n] = v_in_order(of_bytes ? v_multiply_bytes(v_add_quads(w0, x1), v_add_quads(w1, x0))
                                        : (Words)v_multiply_pairs(v_add_pairs(w0, x1), v_add_pairs(w1, x0)));
    }
    if (n < LAG) continue;
    Words *sum = &sums[(n - LAG) % VECTORS];
    *sum = v_in_order(of_bytes ? v_add_pairs(*sum, products[n - LAG]) : *sum + products[n - LAG]);
  }
}

// int16

// Leaves the columns' cross terms in `decoded`, and FIXED12's weights too, as FIXED16.
INLINE void ready_group(const Format format, const uint8_t *quad, int quads, DecodedGroup *decoded) {
  Ints crosses[SLICES][2] = {0};
  for (uint8_t *out = decoded->bytes; quads--; quad += quad_bytes(format), out += quad_bytes(FIXED16)) {
    UNROLL for (int s = 0; s < SLICES; s++) {
      Words weights[2][2];
      UNROLL for (int pair = 0; pair < 2; pair++) load_fixed_slice(quad, format, pair, s, weights[pair]);
      UNROLL for (int h = 0; h < 2; h++) {
        crosses[s][h] = v_dot_pairs(crosses[s][h], weights[0][h], weights[1][h]);
        UNROLL for (int pair = 0; format == FIXED12 && pair < 2; pair++)
          v_store_words(out + (2 * pair + h) * LINE + s * sizeof(Words), weights[pair][h]);
      }
    }
  }
  EACH_COLUMN_VECTOR v_store_words(decoded->crosses + v * LANES, (Words)-crosses[v % SLICES][v / SLICES]);
}

void multiply_fixed_folded(const Matrix *matrix, const uint8_t *group, int inputs, const Operand *x, int slot, int rows,
                           float (*sums)[PANEL], DecodedGroup *decoded) {
  const int quads = CEIL_DIV(inputs, QUAD);
  const uint8_t *weights = group + scales_bytes(matrix, inputs);
  if (matrix->format == FIXED12) {
    ready_group(FIXED12, weights, quads, decoded);
    weights = decoded->bytes;
  } else {
    ready_group(FIXED16, weights, quads, decoded);
  }
  float scales[PANEL];
  UNROLL for (int s = 0; s < SLICES; s++) {
    Floats halves[2];
    load_float_slice(group, BFLOAT16, s, halves);
    EACH_HALF v_store(scales + h * HALF_PANEL + s * LANES, halves[h]);
  }

  const uint8_t *prefetch = group + group_bytes(matrix, GROUP);
  const ptrdiff_t prefetch_step = CEIL_DIV(group_bytes(matrix, inputs), rows * quads);
  for (int row = 0; row < rows; row++) {
    const FixedRow fixed = x->fixed_rows[slot + row];
    const uint8_t *values = x->data + (slot + row) * operand_row_bytes(true), *quad = weights;
    Words totals[VECTORS];
    EACH_COLUMN_VECTOR totals[v] = v_load_words(decoded->crosses + v * LANES) - fixed.cross;
    for (int left = quads / LONGEST_STEP; left; left--) {
      add_folds(false, LONGEST_STEP, quad, values, totals, &prefetch, prefetch_step);
      quad += LONGEST_STEP * quad_bytes(FIXED16), values += LONGEST_STEP * QUAD * 2;
    }
    for (int left = quads % LONGEST_STEP; left; left--, quad += quad_bytes(FIXED16), values += QUAD * 2)
      add_folds(false, 1, quad, values, totals, &prefetch, prefetch_step);
    EACH_COLUMN_VECTOR {
      Floats product = __builtin_convertvector((Ints)totals[v], Floats) * v_load(scales + v * LANES);
      v_store(sums[row] + v * LANES, v_fma(product, v_splat(fixed.scale), v_load(sums[row] + v * LANES)));
    }
  }
}

// Codes

// A start cancels what a run would add up to if all its codes were the zero.
static void find_byte_starts(const Matrix *matrix, int count, ByteRow *row) {
  Words is_first = (Words)((v_lane_indices() & 1) == 0);
  Words zeros = (matrix->zero + (is_first & folded_limit(matrix->format))) * 0x01010101;
  Words cross = v_multiply_bytes(zeros, v_swap_lanes(zeros, 1));
  for (int run = 0; run < count / FOLDED_RUN; run++) {
    Words joined = v_add_quads(zeros, v_swap_lanes(v_load_words(row->values + run * FOLDED_RUN), 1));
    Words start = v_subtract_pairs(cross, v_multiply_bytes(joined, v_swap_lanes(joined, 1)));
    UNROLL for (int distance = LANES / 2; distance > 1; distance /= 2)
      start = v_add_pairs(start, v_swap_lanes(start, distance));
    row->runs[run].folded_start = start[0];
  }
}

static void find_wide_starts(int count, int run_inputs, ByteRow *row) {
  for (int run = 0, i = 0; i < count; run++) {
    Ints crosses = {0};
    for (int end = i + run_inputs; i < end; i += 2 * LANES)
      crosses = add_row_crosses(crosses, v_load_byte_pairs(row->values + i));
    row->runs[run].folded_start = row->runs[run].start - total_row_cross(crosses);
  }
}

void find_folded_starts(const Matrix *matrix, int count, ByteRow *row) {
  if (fills_bytes(matrix->format))
    find_wide_starts(count, run_inputs(matrix, count), row);
  else
    find_byte_starts(matrix, count, row);
}

// Stores the two words of a fold for a vector of columns, and takes their product from `crosses`.
INLINE void store_fold(const bool of_bytes, Words w0, Words w1, uint8_t *out, Words *crosses) {
  v_store_words(out, w0);
  v_store_words(out + PANEL * 4, w1);
  if (of_bytes)
    *crosses = v_subtract_pairs(*crosses, v_multiply_bytes(w0, w1));
  else
    *crosses -= (Words)v_multiply_pairs(w0, w1);
}

// Two neighbouring bytes of each word, as int16.
INLINE Words widen_pair(Words quads, const int first) {
  Words places = 0x80018000 + 0x00010001 * (first + (Words)(v_lane_indices() % 4) * 4);
  return (Words)_mm256_shuffle_epi8((Register)quads, (Register)places);
}

INLINE void unpack_as(const Format format, const Matrix *matrix, const uint8_t *codes, int inputs, UnpackedGroup *out) {
  const Levels levels = levels_of(matrix);
  const int length = run_inputs(matrix, inputs);
  uint8_t *fold = out->bytes;
  for (int run = 0; run * length < inputs; run++) {
    Words crosses[VECTORS] = {0};
    for (int i = 0; i < length; i += STRIDE, codes += value_bits(format) * LINE) {
      UNROLL for (int quad = 0; quad < STRIDE / QUAD; quad += fills_bytes(format) ? 1 : 2, fold += FOLD_BYTES) {
        EACH_COLUMN_VECTOR {
          const uint8_t *slice = codes + v % BYTE_SLICES * sizeof(Words);
          Words first = load_codes(slice, format, quad, v / BYTE_SLICES, &levels);
          Words next = load_codes(slice, format, quad | 1, v / BYTE_SLICES, &levels);
          if (fills_bytes(format))
            store_fold(false, widen_pair(first, 0), widen_pair(first, 2), fold + v * sizeof(Words), &crosses[v]);
          else
            store_fold(true, first + folded_limit(format) * 0x01010101, next, fold + v * sizeof(Words), &crosses[v]);
        }
      }
    }
    EACH_COLUMN_VECTOR v_store_words(out->crosses[run] + v * LANES, crosses[v]);
  }
}

const uint8_t *unpack_for_folding(const Matrix *matrix, const uint8_t *codes, int inputs, UnpackedGroup *out) {
  WITH_INTEGER_FORMAT(matrix->format, if (folds_format(FORMAT)) unpack_as(FORMAT, matrix, codes, inputs, out))
  return out->bytes;
}

INLINE void fold_rows(const bool of_bytes, const ByteTile *tile, int tile_m) {
  const int folds = FOLDED_RUN / (of_bytes ? 2 * QUAD : QUAD), steps = of_bytes ? 1 : tile->run_inputs / FOLDED_RUN;
  const int runs = tile->inputs / FOLDED_RUN / steps;
  const UnpackedGroup *unpacked = tile->unpacked;
  const uint8_t *prefetch = tile->prefetch;
  const ptrdiff_t prefetch_step = CEIL_DIV(tile->prefetch_step * BYTE_SLICES * FOLDED_RUN / STRIDE, folds * tile_m);
  for (int r = 0; r < tile_m; r++) {
    const ByteRow *row = &tile->rows[r];
    Words widened[GROUP / 2 / LANES];
    for (int i = 0; !of_bytes && i < tile->inputs; i += 2 * LANES)
      widened[i / (2 * LANES)] = v_load_byte_pairs(row->values + i);
    const uint8_t *weights = unpacked->bytes, *x = of_bytes ? (const uint8_t *)row->values : (const uint8_t *)widened;
    Floats totals[VECTORS] = {0};
    for (ptrdiff_t run = 0; run < runs; run++) {
      Words sums[VECTORS], start = v_splat_word(&row->runs[run].folded_start);
      EACH_COLUMN_VECTOR {
        Words crosses = v_load_words(unpacked->crosses[run] + v * LANES);
        sums[v] = of_bytes ? v_add_pairs(start, crosses) : start + crosses;
      }
      for (int left = steps; left; left--, weights += folds * FOLD_BYTES, x += folds * 8)
        add_folds(of_bytes, folds, weights, x, sums, &prefetch, prefetch_step);
      EACH_COLUMN_VECTOR {
        Floats sum = end_run(&row->runs[run], INT8, of_bytes, (Ints)sums[v]);
        totals[v] = v_fma(sum, v_load(unpacked->factors.scales[run] + v * LANES), totals[v]);
      }
    }
    float *out = tile->sums[r];
    Floats scale = v_splat(tile->fixed_rows[r].scale);
    EACH_COLUMN_VECTOR v_store(out + v * LANES, v_fma(totals[v], scale, v_load(out + v * LANES)));
  }
}

void run_folded_byte_rows(const ByteTile *tile, int tile_m) { fold_rows(true, tile, tile_m); }
void run_folded_wide_rows(const ByteTile *tile, int tile_m) { fold_rows(false, tile, tile_m); }

#endif
