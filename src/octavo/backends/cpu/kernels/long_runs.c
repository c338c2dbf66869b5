// The product of rotated int8 weights, where there is a dot product of four bytes.
//
// Rotated activations have no outliers, so a whole group is one run. A tile then keeps no float totals in registers,
// and can be taller than byte_tile, whose bits it gives.
#include "byte_rounding.h"
#include "hadamard.h"
#include "integer_tile.h"

#if !DOTS_BY_PAIRS

enum { GROUPS_AT_ONCE = 4 };

// Rounding waits for a group's peak and two divisions, so other groups are rotated meanwhile.
void round_long_runs(const Matrix *matrix, const float *x, int first, int end, const Operand *operand, int row) {
  const int32_t zero = UNSIGNED_DOT ? matrix->zero : matrix->zero - 128;
  for (; first < end; first += GROUPS_AT_ONCE * GROUP) {
    const int count = MIN(end - first, GROUPS_AT_ONCE * GROUP), slot = first / GROUP * operand->rows + row;
    _Alignas(64) float rotated[GROUPS_AT_ONCE * GROUP];
    float factors[GROUPS_AT_ONCE];
    for (int group = 0, i = 0; i < count; group++) {
      Words peaks = {0};
      for (int stop = MIN(count, i + GROUP); i < stop; i += ROTATION) {
        Floats values[ROTATED_VECTORS];
        rotate_64(x + first + i, values);
        Words own = (Words)v_abs(values[0]);
        UNROLL for (int v = 1; v < ROTATED_VECTORS; v++) own = v_max_words(own, (Words)v_abs(values[v]));
        UNROLL for (int v = 0; v < ROTATED_VECTORS; v++) v_store(rotated + i + v * LANES, values[v]);
        peaks = v_max_words(peaks, own);
      }
      float peak = highest_peak(peaks), scale = row_scale(peak, 127);
      operand->fixed_rows[slot + group * operand->rows].scale = scale;
      factors[group] = is_usable(peak) ? 1 / scale : 0;
    }
    for (int group = 0; group * GROUP < count; group++) {
      ByteRow *out = (ByteRow *)operand->data + slot + group * operand->rows;
      Ints sums = {0};
      for (int i = 0; i < MIN(GROUP, count - group * GROUP); i += 4 * LANES) {
        Words bytes = round_vectors(rotated + group * GROUP + i, v_splat(factors[group]));
        v_store_words(out->values + i, bytes);
        sums = v_dot_quads(sums, (Words){0} + 0x01010101, bytes);
      }
      out->runs[0] = (ByteRun){.start = (uint32_t)-zero * v_sum_words((Words)sums), .scale = 1};
    }
  }
}

typedef struct {
  const uint8_t *codes;
  Floats scales[PANEL / LANES];
  int inputs;
  const float *bias;        // which replaces the sums so far, unless it is NULL
  const uint8_t *prefetch;  // weights that later tiles need
  int prefetch_step;        // how far it moves on for every stride of a slice
} Group;

INLINE void multiply_tile(const int tile_m, Group *group, const ByteRow *rows, const FixedRow *restrict fixed_rows,
                          float (*out)[PANEL]) {
  const float *addends = group->bias ? group->bias : out[0];
  const ptrdiff_t addend_stride = group->bias ? 0 : PANEL;
  const uint8_t *prefetch = group->prefetch, *next_rows = (const uint8_t *)(rows + tile_m);
  const int prefetch_step = group->prefetch_step, inputs = group->inputs;
  for (int slice = 0; slice < BYTE_SLICES; slice++) {
    Ints sums[TILE_ROWS][2];
    EACH_BYTE_SUM sums[r][h] = begin_run(rows[r].runs, false, NULL);
    const uint8_t *codes = group->codes + slice * sizeof(Words);
    ptrdiff_t i = 0;
    do {
      prefetch_in_stride(INT8, tile_m, prefetch, prefetch_step, &next_rows);
      UNROLL for (int quad = 0; quad < STRIDE / QUAD; quad++) {
        Words weights[2];
        EACH_HALF weights[h] = load_codes(codes, INT8, quad, h, NULL);
        EACH_BYTE_SUM sums[r][h] = v_dot_quads(sums[r][h], weights[h], v_splat_word(rows[r].values + i + quad * QUAD));
      }
      codes += STRIDE * PANEL;
      prefetch += prefetch_step;
    } while ((i += STRIDE) < inputs);
    EACH_BYTE_SUM {
      const int column = h * HALF_PANEL + slice * LANES;
      Floats scales = group->scales[h * BYTE_SLICES + slice];
      Floats total = v_fma(__builtin_convertvector(sums[r][h], Floats), scales, v_splat(0));  // which is never -0
      Floats addend = v_load(addends + r * addend_stride + column);
      v_store(out[r] + column, v_fma(total, v_splat(fixed_rows[r].scale), addend));
    }
  }
  group->prefetch = prefetch;
}

void multiply_long_runs(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows,
                        float (*sums)[PANEL], const Epilogue *epilogue) {
  // A lone tall tile keeps memory less busy than two short ones do.
  const int tiles = rows <= BYTE_TILE_ROWS ? 1 : MAX(2, CEIL_DIV(rows, TILE_ROWS));
  const int shortest = rows / tiles, taller = rows % tiles;
  const int whole_bytes = group_bytes(matrix, GROUP);
  const int lead_bytes = PREFETCH_BYTES + (tiles * BYTE_SLICES > 1 ? whole_bytes : 0);
  const uint8_t *bytes = group_at(matrix, panel, 0);
  Group group = {.prefetch_step = CEIL_DIV(whole_bytes, tiles * BYTE_SLICES * GROUP / STRIDE)};
  for (int start = 0, slot = first_row; start < matrix->K; start += GROUP, slot += x->rows, bytes += whole_bytes) {
    group.inputs = MIN(GROUP, matrix->K - start);
    group.bias = epilogue && start == 0 ? epilogue->bias : NULL;
    const RunReader scales = run_reader(matrix, &matrix->scales, bytes, group.inputs);
    load_run(&scales, 0, group.scales);
    group.codes = bytes + scales_bytes(matrix, group.inputs);
    group.prefetch = bytes + lead_bytes;
    const ByteRow *values = (const ByteRow *)x->data + slot;
    for (int index = 0, row = 0; row < rows; index++) {
      int tile_m = shortest + (index < taller);
      WITH_TILE_M(tile_m, multiply_tile(TILE_M, &group, values + row, x->fixed_rows + slot + row, sums + row))
      if (epilogue && start + GROUP >= matrix->K) finish_rows(epilogue, row, row + tile_m);
      row += tile_m;
    }
  }
}

#endif
