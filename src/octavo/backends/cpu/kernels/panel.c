// Cuts a panel's product into tiles. While they compute, they prefetch the weights that come next.
#include "panel.h"

#include "amx.h"
#include "folded_rows.h"
#include "integers.h"
#include "mmla.h"
#include "tile.h"

// Of a group's tiles only the leading one decodes it and finds what folding needs, and leaves the results for the
// others. That takes registers, so it is shorter.
enum { FIXED_M = TILE_ROWS * 2 / 3, SCALED_M = 3 };
#define FOLDS_TILES (FOLDS && !FOLDS_ROWS)

// A massive activation leaves the rest of its group only small codes. Such a group of a row is multiplied a second
// time, with what rounding left over: at most half a step each, which this factor keeps within ACTIVATION_LENGTH.
#define COARSE_CODE 128.0f
#define REMAINDER_FACTOR 4096.0f

typedef struct {
  uint32_t cross;
  int fine_codes;  // those beyond COARSE_CODE
} CodeSums;

// As to_fixed_point, with the codes summed up in registers. Reading them back would wait for their lines to arrive.
INLINE CodeSums round_and_sum(const float *values, int count, float factor, int16_t *out) {
  typedef uint16_t Pairs __attribute__((vector_size(sizeof(Words))));
  Ints crosses = {0};
  Pairs fine = {0};
  for (int i = 0; i < count; i += 2 * LANES) {
    Floats first = v_load(values + i), second = i + LANES < count ? v_load(values + i + LANES) : v_splat(0);
    Words codes = v_join_low_halves((Ints)(first * factor + ROUNDER), (Ints)(second * factor + ROUNDER));
    v_store_words(out + i, codes);
    if (FOLDS) crosses = add_row_crosses(crosses, codes);
    fine -= (Pairs)((Pairs)codes + (uint16_t)COARSE_CODE > 2 * (uint16_t)COARSE_CODE);  // a true comparison is -1
  }
  uint32_t halves = v_sum_words((Words)fine);
  return (CodeSums){FOLDS ? total_row_cross(crosses) : 0, (int)((halves >> 16) + (halves & 0xffff))};
}

// Whether most of a group's values would keep fewer bits than bfloat16 gives them. Zeros lose nothing.
INLINE bool is_coarse(const float *values, int count, float factor) {
  Ints votes = {0};
  for (int i = 0; i < count; i += LANES) {
    Floats code = v_abs(v_load(values + i)) * factor;
    votes += 2 * (code >= COARSE_CODE) - (code > 0);  // a true comparison is -1
  }
  return v_sum_lanes(__builtin_convertvector(votes, Floats)) > 0;
}

static void keep_remainder(const float *values, int count, float factor, int16_t *out) {
  float rests[GROUP];
  for (int i = 0; i < count; i += LANES) {
    Floats code = v_load(values + i) * factor;
    v_store(rests + i, code - (code + ROUNDER - ROUNDER));
  }
  to_fixed_point(rests, count, REMAINDER_FACTOR, out);
}

void prepare_group(const Matrix *matrix, const float *values, int count, const Operand *operand, int group, int row) {
  float buffer[GROUP];
  if (matrix->input_scales) {
    const float *scales = matrix->input_scales + group * GROUP;
    int i = 0;
    for (; i + LANES <= count; i += LANES) v_store(buffer + i, v_load(values + i) * v_load(scales + i));
    if (i < count) v_store(buffer + i, v_load_some(values + i, count - i) * v_load_some(scales + i, count - i));
    values = buffer;
  } else if (count % 16) {
    memset(buffer + count / 16 * 16, 0, 16 * sizeof(float));
    values = memcpy(buffer, values, count * sizeof(float));
  }
  int64_t slot = (int64_t)group * operand->rows + row;
  void *out = operand->data + slot * operand_row_bytes(operand->fixed_rows);
  if (has_bfloat_quads(matrix)) return split_into_bfloats(values, count, out);
  if (!operand->fixed_rows) {
    memcpy(out, values, ROUND_UP(count, QUAD) * sizeof(float));
    return;
  }
  float factor = fixed_point_factor(values, count, ACTIVATION_LENGTH, ACTIVATION_LARGEST);
  CodeSums sums = round_and_sum(values, count, factor > 0 ? factor : 0, out);
  bool coarse = factor > 0 && 2 * sums.fine_codes < count && is_coarse(values, count, factor);
  if (coarse) keep_remainder(values, count, factor, operand->remainders[slot]);
  operand->fixed_rows[slot] = (FixedRow){factor == 0 ? 0 : 1 / factor, sums.cross, coarse};
  if (suits_amx(matrix, operand)) split_activations(out, count);
}

void prepare_row(const Matrix *matrix, const float *x, const Operand *operand, int row) {
  if (is_split(matrix)) return prepare_split_row(matrix, x, operand, row);
  prepare_inputs(matrix, x, 0, matrix->K, operand, row);
}

void prepare_inputs(const Matrix *matrix, const float *x, int first, int end, const Operand *operand, int row) {
  if (has_long_runs(matrix)) return round_long_runs(matrix, x, first, end, operand, row);
  for (int start = first; start < end; start += GROUP) {
    int count = MIN(GROUP, matrix->K - start);
    int group = start / GROUP;
    int slot = (group * operand->rows + row) * rows_per_entry(matrix);
    _Alignas(64) float buffer[GROUP];
    const float *values = is_integer(matrix->format) ? arrange_inputs(matrix, x, start, count, buffer) : x + start;
    if (!matrix->activation_bytes) prepare_group(matrix, values, count, operand, group, row);
    for (int byte = 0; byte < matrix->activation_bytes; byte++, slot++, values = buffer) {
      float *remainders = byte + 1 < matrix->activation_bytes ? buffer : NULL;
      ByteRow *bytes = (ByteRow *)operand->data + slot;
      round_to_bytes(matrix, values, count, bytes, operand->fixed_rows + slot, remainders);
      if (folds_rows(matrix) && operand->rows * rows_per_entry(matrix) >= FEWEST_FOLDED_ROWS)
        find_folded_starts(matrix, count, bytes);
    }
    if (suits_amx(matrix, operand) && has_nibble_runs(matrix)) pair_activations(operand, slot - 1, count);
  }
}

NOINLINE void run_tile(const Tile *tile, Format format, int tile_m) {
  switch (format) {
    case FLOAT32: WITH_TILE_M(tile_m, float_tile(tile, FLOAT32, TILE_M)) break;
    case FLOAT16: WITH_TILE_M(tile_m, float_tile(tile, FLOAT16, TILE_M)) break;
    case BFLOAT16: WITH_TILE_M(tile_m, float_tile(tile, BFLOAT16, TILE_M)) break;
    case FIXED16: WITH_TILE_M(tile_m, fixed_tile(tile, FIXED16, TILE_M, false, false, quad_bytes(FIXED16))) break;
    case FIXED12:
      WITH_TILE_M(tile_m, if ((int)TILE_M <= FIXED_M)
                              fixed_tile(tile, FIXED12, TILE_M, false, FOLDS_TILES && TILE_M > 4, quad_bytes(FIXED12)))
      break;
    case FP8: WITH_TILE_M(tile_m, if ((int)TILE_M <= SCALED_M) scaled_tile(tile, TILE_M, false)) break;
    default: break;
  }
}

NOINLINE void run_leading_tile(const Tile *tile, Format format) {
  if (format == FIXED12) fixed_tile(tile, FIXED12, FIXED_M, true, FOLDS_TILES, quad_bytes(FIXED12));
  if (format == FIXED16 && FOLDS_TILES) fixed_tile(tile, FIXED16, FIXED_M, true, true, quad_bytes(FIXED16));
  if (format == FP8) scaled_tile(tile, SCALED_M, true);
}

// Folding leaves few slots for loads, and among many tiles, which are tall, each needs to prefetch only a line a quad.
NOINLINE void run_folding_tile(const Tile *tile, int tile_m) {
  if (tile_m > FIXED_M && tile->prefetch_step <= LINE)
    WITH_TILE_M(tile_m, if ((int)TILE_M > FIXED_M) fixed_tile(tile, FIXED16, TILE_M, false, true, LINE))
  else
    WITH_TILE_M(tile_m, fixed_tile(tile, FIXED16, TILE_M, false, true, quad_bytes(FIXED16)))
}

static Format decoded_format(Format format) {
  return format == FIXED12 ? FIXED16 : format == FP8 ? FLOAT32 : format;
}

INLINE bool has_leading_tile(Format format) {
  return format != decoded_format(format) || (FOLDS_TILES && format == FIXED16);
}

static int first_tile_m(Format format, int rows) {
  if (!has_leading_tile(format)) return CEIL_DIV(rows, CEIL_DIV(rows, TILE_ROWS));
  return MIN(rows, is_fixed(format) ? FIXED_M : SCALED_M);
}

static Tile tile_of(const Matrix *matrix, const uint8_t *group, int inputs, DecodedGroup *decoded) {
  return (Tile){.weights = group + scales_bytes(matrix, inputs),
                .weight_scales = group,
                .inputs = inputs,
                .scale_inputs = matrix->scale_inputs,
                .decoded = decoded,
                .prefetch = group};
}

void dequantise_group(const Matrix *matrix, const uint8_t *group, int inputs, DecodedGroup *decoded) {
  float zeros[SCALED_M][GROUP] = {0}, sums[SCALED_M][PANEL] = {0};
  Tile tile = tile_of(matrix, group, inputs, decoded);
  tile.activations = zeros;
  tile.sums = sums;
  run_leading_tile(&tile, matrix->format);
}

// Takes a tile with the group's weights, in `format`.
static void add_remainders(Tile tile, Format format, const Operand *x, int slot, int rows, float (*sums)[PANEL]) {
  bool has_any = false;
  UNROLL for (int row = 0; row < rows; row++) has_any |= x->fixed_rows[slot + row].has_remainder;
  tile.prefetch_step = 0;
  for (int row = 0; has_any && row < rows; row++) {
    if (!x->fixed_rows[slot + row].has_remainder) continue;
    FixedRow remainder = {x->fixed_rows[slot + row].scale / REMAINDER_FACTOR};
    tile.activations = x->remainders[slot + row];
    tile.fixed_rows = &remainder;
    tile.sums = sums + row;
    run_tile(&tile, format, 1);
  }
}

// For the kernels of fixed formats that take all the rows of a group at once.
INLINE void multiply_fixed_groups(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows,
                                  float (*sums)[PANEL], DecodedGroup *decoded) {
  for (int start = 0, slot = first_row; start < matrix->K; start += GROUP, slot += x->rows) {
    const uint8_t *group = group_at(matrix, panel, start / GROUP);
    int inputs = MIN(GROUP, matrix->K - start);
    if (HAS_AMX) multiply_fixed_on_amx(matrix, group, inputs, x, slot, rows, sums, decoded);
    if (FOLDS_ROWS) multiply_fixed_folded(matrix, group, inputs, x, slot, rows, sums, decoded);
    add_remainders(tile_of(matrix, group, inputs, decoded), matrix->format, x, slot, rows, sums);
  }
}

#define takes_long_tiles(matrix, x, rows) \
  (has_long_runs(matrix) && (rows) > 1 && !suits_amx(matrix, x) && !suits_i8mm(rows))

INLINE void multiply_one_byte(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows,
                              float (*sums)[PANEL], DecodedGroup *decoded, const Epilogue *epilogue) {
  if (suits_amx(matrix, x) && has_nibble_runs(matrix))
    return multiply_nibbles_on_amx(matrix, panel, x, rows, sums, decoded, epilogue);
  if (suits_amx(matrix, x)) return multiply_bytes_on_amx(matrix, panel, x, first_row, rows, sums, decoded, epilogue);
  if (sums_sixteenths(matrix))
    multiply_sixteenths(matrix, panel, x, first_row, rows, sums);
  else
    multiply_bytes(matrix, panel, x, first_row, rows, sums, decoded);
  if (epilogue) finish_rows(epilogue, 0, rows);
}

static void multiply_two_bytes(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows,
                               float (*sums)[PANEL], DecodedGroup *decoded) {
  enum { ROWS_AT_ONCE = 128 };
  _Alignas(64) float parts[2 * ROWS_AT_ONCE][PANEL];
  Operand doubled = {x->data, x->fixed_rows, .rows = 2 * x->rows};
  for (int done = 0; done < rows; done += ROWS_AT_ONCE) {
    int count = MIN(ROWS_AT_ONCE, rows - done);
    memset(parts, 0, 2 * count * sizeof parts[0]);
    multiply_one_byte(matrix, panel, &doubled, 2 * (first_row + done), 2 * count, parts, decoded, NULL);
    for (int row = 0; row < count; row++) {
      UNROLL for (int c = 0; c < PANEL; c += LANES) {
        float *sum = &sums[done + row][c];
        v_store(sum, v_load(sum) + (v_load(&parts[2 * row][c]) + v_load(&parts[2 * row + 1][c])));
      }
    }
  }
}

void multiply_panel(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows, float (*sums)[PANEL],
                    DecodedGroup *decoded) {
  if (takes_long_tiles(matrix, x, rows)) return multiply_long_runs(matrix, panel, x, first_row, rows, sums, NULL);
  if (is_split(matrix)) return multiply_split(matrix, panel, x, rows, sums, NULL);
  if (matrix->activation_bytes == 2) return multiply_two_bytes(matrix, panel, x, first_row, rows, sums, decoded);
  if (matrix->activation_bytes) return multiply_one_byte(matrix, panel, x, first_row, rows, sums, decoded, NULL);
  if (suits_amx(matrix, x) || (FOLDS_ROWS && is_fixed(matrix->format) && rows >= FEWEST_FOLDED_ROWS))
    return multiply_fixed_groups(matrix, panel, x, first_row, rows, sums, decoded);
  if (has_bfloat_quads(matrix)) return multiply_bfloat_quads(matrix, panel, x, first_row, rows, sums);
  Format format = is_integer(matrix->format) ? FLOAT32 : matrix->format;
  Format later_format = decoded_format(format);
  int first = first_tile_m(format, rows);
  int later_tiles = CEIL_DIV(rows - first, TILE_ROWS);
  int shortest = later_tiles ? (rows - first) / later_tiles : 0;
  int taller = rows - first - shortest * later_tiles;
  // The first pass reads the whole group. With other tiles or slices to follow, prefetching runs a group further ahead.
  bool is_one_pass = !later_tiles && slices_at_once(format, first) == SLICES;
  int whole_bytes = group_bytes(matrix, GROUP);
  int lead_bytes = PREFETCH_BYTES + (is_one_pass ? 0 : whole_bytes);
  float pace = 1.0f / (float)(1 + later_tiles);

  const uint8_t *group = group_at(matrix, panel, 0);
  for (int start = 0, slot = first_row; start < matrix->K; start += GROUP, slot += x->rows, group += whole_bytes) {
    Tile tile = tile_of(matrix, group, MIN(GROUP, matrix->K - start), decoded);
    if (is_integer(matrix->format)) {
      dequantise_integers(matrix, group, tile.inputs, decoded);
      tile.weights = decoded->bytes;
    }
    // The tiles share the prefetching of as many bytes as the group has, which keeps memory busy at an even pace.
    int share = (int)((float)group_bytes(matrix, tile.inputs) * pace);
    tile.prefetch += lead_bytes;
    tile.prefetch_step = (int)((float)quad_bytes(matrix->format) * pace);
    for (int index = 0, row = 0; row < rows; index++, tile.prefetch += share) {
      int tile_m = index ? shortest + (index <= taller) : first;
      tile.activations = x->data + (slot + row) * operand_row_bytes(x->fixed_rows);
      tile.fixed_rows = x->fixed_rows ? x->fixed_rows + slot + row : NULL;
      tile.sums = sums + row;
      if (index == 0 && later_tiles && has_leading_tile(format)) {
        run_leading_tile(&tile, format);
        if (later_format != format) tile.weights = decoded->bytes;
      } else if (FOLDS_TILES && index && is_fixed(format)) {
        run_folding_tile(&tile, tile_m);
      } else {
        run_tile(&tile, index ? later_format : format, tile_m);
      }
      row += tile_m;
    }
    if (is_fixed(format)) add_remainders(tile, later_tiles ? later_format : format, x, slot, rows, sums);
  }
}

void multiply_and_finish(const Matrix *matrix, int panel, const Operand *x, DecodedGroup *decoded,
                         const Epilogue *epilogue) {
  if (takes_long_tiles(matrix, x, x->rows))
    return multiply_long_runs(matrix, panel, x, 0, x->rows, epilogue->sums, epilogue);
  start_sums(epilogue);
  if (is_split(matrix)) return multiply_split(matrix, panel, x, x->rows, epilogue->sums, epilogue);
  if (matrix->activation_bytes == 1)
    return multiply_one_byte(matrix, panel, x, 0, x->rows, epilogue->sums, decoded, epilogue);
  multiply_panel(matrix, panel, x, 0, x->rows, epilogue->sums, decoded);
  finish_rows(epilogue, 0, x->rows);
}
