// SPLIT16 products: sums[rows][PANEL] += x[rows][K] @ W[K][PANEL] in three byte products, where int16 takes four.
//
// Each value is 256 * high + low with both bytes signed, so low * low has no bias, and is left out. Each span of inputs
// is scaled by its peak. The error is then at most a third of bfloat16's, and typically a twentieth.
//
// Vectors could find these sums only slowly, so this is for matrices that never serve a decoding step, and any number
// of rows runs on tiles. The vector units work beside the tiles, on the sums and the epilogue of the rows before.
#include "amx.h"
#include "tile.h"

bool octavo_has_tiles(void) { return HAS_AMX; }

#if HAS_AMX

#define LARGEST_CODE (127.0f * 256 + 127)
enum { SPAN = 2 * GROUP, STEP_BYTES = 4 * AMX_N * AMX_K };
enum { HIGH_SUMS, MIXED_SUMS, HIGH_X = FIRST_X_TILE, LOW_X, HIGH_WEIGHTS = FIRST_WEIGHT_TILE, LOW_WEIGHTS };

// NaN if any value is not finite.
INLINE float peak_of(const float *values, int count) {
  Floats peaks[2] = {0}, faults = {0};
  for (int i = 0; i < count; i += 2 * LANES) {
    Floats first = v_load(values + i), second = v_load(values + i + LANES);
    peaks[0] = v_max(v_abs(first), peaks[0]);
    peaks[1] = v_max(v_abs(second), peaks[1]);
    faults = (Floats)((Words)faults | (Words)v_fma(first, v_splat(0), second * 0));
  }
  return v_any(faults != 0) ? NAN : v_max_lanes(v_max(peaks[0], peaks[1]));
}

// Rounds AMX_K values to a line of high bytes and one of low. Word i has values i, i + 32, i + 16 and i + 48: any order
// serves that both sides share, and this one moves nothing across lanes.
INLINE void split_step(const float *values, float factor, uint8_t *high, uint8_t *low) {
  UNROLL for (int i = 0; i < AMX_K / QUAD; i += LANES) {
    Words codes[QUAD];  // Each is 128 too large, which makes its upper byte the high one.
    UNROLL for (int k = 0; k < QUAD; k++)
      codes[k] = (Words)v_fma(v_load(values + k * AMX_K / QUAD + i), v_splat(factor), v_splat(ROUNDER + 128));
    Words first = (codes[0] & 0xffff) | codes[1] << 16, second = (codes[2] & 0xffff) | codes[3] << 16;
    v_store_words(high + i * QUAD, high_bytes(first, second));
    v_store_words(low + i * QUAD, low_bytes(first, second) ^ 0x80808080);
  }
}

void prepare_split_row(const Matrix *matrix, const float *x, const Operand *operand, int row) {
  for (int start = 0; start < matrix->K; start += SPAN) {
    int count = MIN(SPAN, matrix->K - start);
    _Alignas(64) float scaled[SPAN];
    const float *values = matrix->input_scales ? scaled : x + start;
    for (int i = 0; matrix->input_scales && i < count; i += LANES)
      v_store(scaled + i, v_load(x + start + i) * v_load(matrix->input_scales + start + i));
    float peak = peak_of(values, count), factor = peak > 1e-30f ? LARGEST_CODE / peak : 0;
    operand->fixed_rows[start / GROUP * operand->rows + row].scale = peak / LARGEST_CODE;
    for (int i = 0; i < count; i += AMX_K) {
      SplitRow *out = (SplitRow *)operand->data + (start + i) / GROUP * operand->rows + row;
      split_step(values + i, factor, (*out)[HIGH] + i % GROUP, (*out)[LOW] + i % GROUP);
    }
  }
}

INLINE uint8_t *step_at(const Matrix *matrix, int panel, int input) {
  return group_at(matrix, panel, input / GROUP) + LINE + input % GROUP / AMX_K * STEP_BYTES;
}

static void pack_column(const PackArguments *pack, int panel, int column, int start, int count) {
  const Matrix *matrix = &pack->matrix;
  _Alignas(64) float values[SPAN] = {0};
  int row;
  if (find_row(matrix, panel, column, &row)) {
    for (int i = 0; i < count; i += LANES) {
      Floats value = load_narrow((const uint16_t *)pack->rows[row] + start + i, pack->source_format);
      v_store(values + i, matrix->input_scales ? value / v_load(matrix->input_scales + start + i) : value);
    }
  }
  // The scale is rounded up, to a bfloat16.
  Words scale = ((Words)v_splat(peak_of(values, count) / LARGEST_CODE) + 0xffff) & 0xffff0000;
  float step = ((Floats)scale)[0];
  ((uint16_t *)group_at(matrix, panel, start / GROUP))[bfloat_slot(column)] = (uint16_t)(scale[0] >> 16);
  for (int i = 0; i < count; i += AMX_K) {
    uint32_t words[2][AMX_K / QUAD];
    split_step(values + i, step > 1e-35f ? 1 / step : 0, (uint8_t *)words[HIGH], (uint8_t *)words[LOW]);
    uint32_t(*tiles)[2][AMX_K / QUAD][AMX_N] = (void *)step_at(matrix, panel, start + i);
    for (int byte = 0; byte < 2; byte++)
      UNROLL for (int quad = 0; quad < AMX_K / QUAD; quad++)
        tiles[column / AMX_N][byte][quad][column % AMX_N] = words[byte][quad];
  }
}

void pack_split_panel(const PackArguments *pack, int panel) {
  for (int start = 0; start < pack->matrix.K; start += SPAN) {
    for (int column = 0; column < PANEL; column++)
      pack_column(pack, panel, column, start, MIN(SPAN, pack->matrix.K - start));
  }
}

// One span's sums for a tile of rows, which vectors scale and add to the totals while the next span multiplies.
typedef struct {
  _Alignas(64) int32_t parts[2][AMX_M][PANEL];
  float weight_scales[PANEL];
  const FixedRow *fixed_rows;
  float (*totals)[PANEL];
  const Epilogue *epilogue;  // if the span is the last
  int first, row, end;       // the tile's first row, and those that are still to be added
} Finished;

INLINE void add_finished(Finished *span, int rows) {
  int start = span->row, end = MIN(span->end, start + rows);
  for (int row = start; row < end; row++) {
    UNROLL for (int c = 0; c < PANEL; c += LANES) {
      Floats high = __builtin_convertvector((Ints)v_load_words(&span->parts[HIGH_SUMS][row - span->first][c]), Floats);
      Floats mixed =
          __builtin_convertvector((Ints)v_load_words(&span->parts[MIXED_SUMS][row - span->first][c]), Floats);
      Floats product = v_fma(high, v_splat(256), mixed) * v_load(span->weight_scales + c);
      float *total = &span->totals[row][c];
      v_store(total, v_fma(product, v_splat(span->fixed_rows[row].scale), v_load(total)));
    }
  }
  span->row = end;
  if (span->epilogue && start < end) finish_rows(span->epilogue, start, end);
}

// Each load follows the last product that read its tile by at least one other, since tiles are not renamed.
#define MULTIPLY_HALF(half, weights, between)                                     \
  TILE_LOAD(HIGH_WEIGHTS, (weights) + (half) * STEP_BYTES / 2, LINE);             \
  TILE_DOT(ss, 2 * (half) + MIXED_SUMS, LOW_X, HIGH_WEIGHTS);                     \
  between;                                                                        \
  TILE_DOT(ss, 2 * (half) + HIGH_SUMS, HIGH_X, HIGH_WEIGHTS);                     \
  TILE_LOAD(LOW_WEIGHTS, (weights) + (2 * (half) + 1) * STEP_BYTES / 4, LINE);    \
  TILE_DOT(ss, 2 * (half) + MIXED_SUMS, HIGH_X, LOW_WEIGHTS);

void multiply_split(const Matrix *matrix, int panel, const Operand *x, int rows, float (*sums)[PANEL],
                    const Epilogue *epilogue) {
  const int height = tile_height(rows), tiles = CEIL_DIV(rows, height);
  // The first tile reads the whole panel, so with others to follow, prefetching runs a panel further ahead.
  const uint8_t *ahead = group_at(matrix, panel + (tiles > 1), 0) + PREFETCH_BYTES;
  Prefetch prefetch = {ahead, ahead};
  const int share = CEIL_DIV(STEP_BYTES + LINE, 2 * tiles);
  Finished finished;
  finished.totals = sums;
  finished.epilogue = NULL;
  finished.row = finished.end = 0;
  shape_tiles(height, AMX_K);
  for (int done = 0; done < rows; done += height) {
    const int first = MIN(done, rows - height);
    for (int start = 0; start < matrix->K; start += SPAN) {
      const int end = MIN(matrix->K, start + SPAN);
      const int pace = CEIL_DIV(height, (end - start) / AMX_K * 2);
      TILE_ZERO(HIGH_SUMS);
      TILE_ZERO(MIXED_SUMS);
      TILE_ZERO(2 + HIGH_SUMS);
      TILE_ZERO(2 + MIXED_SUMS);
      for (int group = start; group < end; group += GROUP) {
        const SplitRow *activations = (const SplitRow *)x->data + group / GROUP * x->rows + first;
        const uint8_t *weights = step_at(matrix, panel, group);
        for (int i = 0; i < MIN(GROUP, end - group); i += AMX_K, weights += STEP_BYTES) {
          TILE_STREAM(LOW_X, &(*activations)[LOW][i], sizeof(SplitRow));
          MULTIPLY_HALF(0, weights, TILE_STREAM(HIGH_X, &(*activations)[HIGH][i], sizeof(SplitRow)))
          prefetch_share(&prefetch, share);
          add_finished(&finished, pace);
          MULTIPLY_HALF(1, weights, )
          prefetch_share(&prefetch, share);
          add_finished(&finished, pace);
        }
      }
      TILE_STORE(HIGH_SUMS, &finished.parts[HIGH_SUMS][0][0], sizeof finished.parts[0][0]);
      TILE_STORE(MIXED_SUMS, &finished.parts[MIXED_SUMS][0][0], sizeof finished.parts[0][0]);
      TILE_STORE(2 + HIGH_SUMS, &finished.parts[HIGH_SUMS][0][AMX_N], sizeof finished.parts[0][0]);
      TILE_STORE(2 + MIXED_SUMS, &finished.parts[MIXED_SUMS][0][AMX_N], sizeof finished.parts[0][0]);
      for (int slice = 0; slice < SLICES; slice++) {
        Floats scales[2];
        load_float_slice(group_at(matrix, panel, start / GROUP), BFLOAT16, slice, scales);
        UNROLL for (int h = 0; h < 2; h++) v_store(finished.weight_scales + h * AMX_N + slice * LANES, scales[h] * 256);
      }
      finished.fixed_rows = x->fixed_rows + start / GROUP * x->rows;
      finished.epilogue = end == matrix->K ? epilogue : NULL;
      finished.first = first;
      finished.row = done;
      finished.end = first + height;
    }
  }
  add_finished(&finished, AMX_M);
}

#endif
