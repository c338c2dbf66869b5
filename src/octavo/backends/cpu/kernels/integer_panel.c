// Cuts a panel of integer weights into tiles, and decodes what the tiles share.
#include "integer_tile.h"
#include "mmla.h"

static void read_runs(const Matrix *matrix, const RunLayout *layout, const uint8_t *bases, int inputs,
                      float (*out)[PANEL]) {
  const RunReader reader = run_reader(matrix, layout, bases, inputs);
  for (int i = 0, length = run_inputs(matrix, inputs); i < inputs; i += length, out++) {
    Floats values[PANEL / LANES];
    load_run(&reader, i, values);
    EACH_COLUMN_VECTOR v_store(*out + v * LANES, values[v]);
  }
}

void read_factors(const Matrix *matrix, const uint8_t *group, int inputs, RunFactors *factors) {
  read_runs(matrix, &matrix->scales, group, inputs, factors->scales);
  if (matrix->offsets.base_inputs)
    read_runs(matrix, &matrix->offsets, group + runs_bytes(matrix, &matrix->scales, inputs), inputs, factors->offsets);
}

// Also finds what folding adds to each column's sums.
INLINE void unpack_as(const Format format, const Matrix *matrix, const uint8_t *codes, int inputs, UnpackedGroup *out) {
  const int length = run_inputs(matrix, inputs);
  const Levels levels = levels_of(matrix);
  for (int slice = 0; slice < BYTE_SLICES; slice++) {
    for (int run = 0, i = 0; i < inputs; run++) {
      Ints crosses[2] = {0};
      for (int end = i + length; i < end; i += STRIDE) {
        const uint8_t *stride = codes + i / STRIDE * value_bits(format) * LINE + slice * sizeof(Words);
        UNROLL for (int quad = 0; quad < STRIDE / QUAD; quad += 2) EACH_HALF {
          Words pair[2];
          UNROLL for (int k = 0; k < 2; k++) {
            pair[k] = load_codes(stride, format, quad + k, h, &levels);
            v_store_words(out->bytes + i * PANEL + (2 * (quad + k) + h) * LINE + slice * sizeof(Words), pair[k]);
          }
          if (folds_codes(format)) crosses[h] = v_dot_quads(crosses[h], pair[0], pair[1]);
        }
      }
      uint32_t *kept = out->crosses[run] + slice * LANES;
      if (folds_codes(format)) EACH_HALF v_store_words(kept + h * HALF_PANEL, (Words)crosses[h]);
    }
  }
}

const uint8_t *unpack_codes(const Matrix *matrix, const uint8_t *codes, int inputs, UnpackedGroup *out) {
  if (matrix->format == INT8) return codes;
  WITH_INTEGER_FORMAT(matrix->format, if (FORMAT != INT8) unpack_as(FORMAT, matrix, codes, inputs, out))
  return out->bytes;
}

#define DEFINE_TILE(name, format, layout, in_pairs)                                                          \
  NOINLINE void name(const ByteTile *tile, int tile_m) {                                                     \
    WITH_TILE_M(tile_m, if ((int)TILE_M <= BYTE_TILE_ROWS) byte_tile(tile, format, layout, in_pairs, TILE_M)) \
  }
DEFINE_TILE(run_nibble_tile, INT4, INT4, DOTS_BY_PAIRS)
DEFINE_TILE(run_unpacked_nibble_tile, INT4, INT8, DOTS_BY_PAIRS)
DEFINE_TILE(run_six_bit_tile, INT6, INT8, false)
DEFINE_TILE(run_byte_tile, INT8, INT8, false)

// For the tiles that leave the offsets out. Two rows at once share their loads, and have enough sums to hide the
// latency of a multiply-add.
INLINE void add_offsets_to(const ByteTile *tile, int first, const int count) {
  Floats sums[2][PANEL / LANES];
#define EACH_OFFSET_SUM UNROLL for (int r = 0; r < count; r++) EACH_COLUMN_VECTOR
  EACH_OFFSET_SUM sums[r][v] = v_load(tile->sums[first + r] + v * LANES);
  for (int run = 0, i = 0; i < tile->inputs; run++, i += tile->run_inputs) {
    const float *offsets = tile->unpacked->factors.offsets[run];
    const ByteRow *rows = tile->rows + first;
    EACH_OFFSET_SUM sums[r][v] = v_fma(v_load(offsets + v * LANES), v_splat(rows[r].runs[run].sum), sums[r][v]);
  }
  EACH_OFFSET_SUM v_store(tile->sums[first + r] + v * LANES, sums[r][v]);
#undef EACH_OFFSET_SUM
}

static void add_offsets(const ByteTile *tile, int tile_m) {
  for (int row = 0; row + 1 < tile_m; row += 2) add_offsets_to(tile, row, 2);
  if (tile_m % 2) add_offsets_to(tile, tile_m - 1, 1);
}

typedef void TileKernel(const ByteTile *tile, int tile_m);

static TileKernel *choose_tile(const Matrix *matrix, bool direct, bool folds) {
  Format format = matrix->format;
  if (FOLDS_ROWS && folds) return fills_bytes(format) ? run_folded_wide_rows : run_folded_byte_rows;
  if (format == INT4 || sums_in_pairs(matrix)) return direct ? run_nibble_tile : run_unpacked_nibble_tile;
  return DOTS_BY_PAIRS && !fills_bytes(format) ? run_six_bit_tile : run_byte_tile;
}

// The codes that a group's tiles read, where no leading tile unpacks them.
static const uint8_t *ready_group(const Matrix *matrix, const uint8_t *group, const ByteTile *tile, bool direct,
                                  bool folds, bool pairs) {
  const uint8_t *codes = group + scales_bytes(matrix, tile->inputs);
  read_factors(matrix, group, tile->inputs, &tile->unpacked->factors);
  if (FOLDS_ROWS && folds) return unpack_for_folding(matrix, codes, tile->inputs, tile->unpacked);
  if (!direct) codes = unpack_codes(matrix, codes, tile->inputs, tile->unpacked);
  return HAS_I8MM && pairs ? pair_codes(codes, tile->inputs, tile->unpacked->bytes) : codes;
}

void multiply_bytes(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows, float (*sums)[PANEL],
                    DecodedGroup *decoded) {
  if (stream_bytes(matrix, panel, x, first_row, rows, sums)) return;
  LeadingTile *lead = rows > BYTE_TILE_ROWS ? find_leading_tile(matrix) : NULL;
  int shared_rows = lead ? rows - LEADING_ROWS : rows, later_tiles = CEIL_DIV(shared_rows, BYTE_TILE_ROWS);
  int shortest = shared_rows / later_tiles, taller = shared_rows % later_tiles;
  int tiles = later_tiles + (lead != NULL);
  bool folds = folds_rows(matrix) && rows >= FEWEST_FOLDED_ROWS;
  bool direct = matrix->format == INT4 && tiles == 1 && !folds;
  TileKernel *run_tile = choose_tile(matrix, direct, folds);
  // The tiles share the prefetching of as many bytes as the group has, a group ahead if it takes several passes.
  int whole_bytes = group_bytes(matrix, GROUP);
  int step = CEIL_DIV(whole_bytes, tiles * BYTE_SLICES * GROUP / STRIDE);
  int lead_bytes = PREFETCH_BYTES + (tiles * BYTE_SLICES > 1 || !(direct || matrix->format == INT8) ? whole_bytes : 0);
  UnpackedGroup *unpacked = (UnpackedGroup *)decoded;
  ByteTile tile = {.unpacked = unpacked, .has_offsets = matrix->offsets.base_inputs, .prefetch_step = step};

  const uint8_t *group = group_at(matrix, panel, 0);
  for (int start = 0, slot = first_row; start < matrix->K; start += GROUP, slot += x->rows, group += whole_bytes) {
    tile.inputs = MIN(GROUP, matrix->K - start);
    tile.run_inputs = run_inputs(matrix, tile.inputs);
    tile.prefetch = group + lead_bytes;
    tile.codes = lead ? unpacked->bytes : ready_group(matrix, group, &tile, direct, folds, suits_i8mm(rows));
    for (int index = lead ? -1 : 0, row = 0; row < rows; index++) {
      int tile_m = index < 0 ? LEADING_ROWS : shortest + (index < taller);
      tile.rows = (const ByteRow *)x->data + slot + row;
      tile.fixed_rows = x->fixed_rows + slot + row;
      tile.sums = sums + row;
      if (index < 0)
        lead(matrix, group, &tile);
      else if (suits_i8mm(rows))
        run_i8mm_tile(&tile, matrix->format, tile_m);
      else
        run_tile(&tile, tile_m);
      if (tile.has_offsets && (folds || suits_i8mm(rows))) add_offsets(&tile, tile_m);
      row += tile_m;
      tile.prefetch += step * BYTE_SLICES * CEIL_DIV(tile.inputs, STRIDE);
    }
  }
}

INLINE uint32_t added_to_codes(Format format, int quad) {
  return code_byte(format, 0) * 0x01010101u | quad_bias(format, quad);
}

void dequantise_integers(const Matrix *matrix, const uint8_t *group, int inputs, DecodedGroup *decoded) {
  UnpackedGroup unpacked;
  float(*out)[PANEL] = (void *)decoded->bytes;
  Format format = matrix->format;
  read_factors(matrix, group, inputs, &unpacked.factors);
  const uint8_t *bytes = unpack_codes(matrix, group + scales_bytes(matrix, inputs), inputs, &unpacked);
  for (int i = 0; i < inputs; i++) {
    int run = i / run_inputs(matrix, inputs);
    uint32_t added = added_to_codes(format, i / QUAD);
    UNROLL for (int c = 0; c < PANEL; c += LANES) {
      Words codes = (v_load_words(bytes + (i / QUAD * PANEL + c) * QUAD) ^ added) >> i % QUAD * 8 & 0xff;
      Floats values =
          __builtin_convertvector((Ints)codes - matrix->zero, Floats) * v_load(unpacked.factors.scales[run] + c);
      v_store(out[i] + c, matrix->offsets.base_inputs ? values + v_load(unpacked.factors.offsets[run] + c) : values);
    }
  }
}

void dequantise_column(const Matrix *matrix, const uint8_t *group, int inputs, int column, DecodedGroup *decoded,
                       float *out) {
  UnpackedGroup *unpacked = (UnpackedGroup *)decoded;
  read_factors(matrix, group, inputs, &unpacked->factors);
  const uint8_t *bytes = unpack_codes(matrix, group + scales_bytes(matrix, inputs), inputs, unpacked);
  uint32_t quads[GROUP / QUAD];
  for (int quad = 0; quad < ROUND_UP(inputs, STRIDE) / QUAD; quad++) {
    memcpy(&quads[quad], bytes + (quad * PANEL + column) * QUAD, QUAD);
    quads[quad] ^= added_to_codes(matrix->format, quad) ^ 0x80808080;  // less 128, to load as signed
  }
  for (int i = 0, length = run_inputs(matrix, inputs); i < inputs; i += LANES) {
    Ints codes = v_load_signed_bytes((const uint8_t *)quads + i) + 128;
    float scale = unpacked->factors.scales[i / length][column];
    Floats values = __builtin_convertvector(codes - matrix->zero, Floats) * scale;
    v_store(out + i, matrix->offsets.base_inputs ? values + unpacked->factors.offsets[i / length][column] : values);
  }
}
