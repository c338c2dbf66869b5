// Packs a checkpoint's weight rows into the layout of matrix.h.
#include "amx.h"
#include "integers.h"
#include "pool.h"

// One group of a panel in the FIXED16 layout, each word a pair of inputs.
typedef uint32_t Pairs[GROUP / 2][PANEL];

int64_t octavo_matrix_bytes(const Matrix *matrix) { return panel_count(matrix) * panel_bytes(matrix); }

// Copies a column's part of a group, with zeros wherever the matrix has ended.
static void read_source(const PackArguments *pack, int panel, int column, int start, int count, uint8_t *out) {
  int bits = value_bits(pack->source_format), row, bytes = 0;
  if (find_row(&pack->matrix, panel, column, &row)) {
    bytes = count * bits / 8;
    memcpy(out, (const uint8_t *)pack->rows[row] + start / 8 * bits, bytes);
  }
  memset(out + bytes, 0, GROUP / 8 * bits - bytes);
}

static void pack_scales(const PackArguments *pack, int panel, int start, int count, uint8_t *out) {
  for (int column = 0, row; column < PANEL; column++) {
    bool exists = find_row(&pack->matrix, panel, column, &row);
    for (int i = 0, slot = column; i < count; i += pack->matrix.scale_inputs, slot += PANEL) {
      float scale = exists ? pack->scale_rows[row][(start + i) / pack->block_inputs] : 0;
      memcpy(out + 4 * slot, &scale, 4);
    }
  }
}

// Moves two bytes apart, so that another column's fit between them.
INLINE uint32_t space_out(uint32_t codes) { return (codes | codes << 8) & 0x00ff00ff; }

static void pack_codes(const PackArguments *pack, int panel, int start, int count, uint8_t *out) {
  int lines = CEIL_DIV(count, QUAD) * quad_bytes(FP8) / LINE;
  for (int column = 0; column < HALF_PANEL; column++) {
    uint16_t low[GROUP / 2], high[GROUP / 2];
    read_source(pack, panel, column, start, count, (uint8_t *)low);
    read_source(pack, panel, HALF_PANEL + column, start, count, (uint8_t *)high);
    for (int line = 0; line < lines; line++) {
      uint32_t word = space_out(low[line]) | space_out(high[line]) << 8;
      memcpy(out + line * LINE + column * 4, &word, 4);
    }
  }
}

static void pack_floats(const PackArguments *pack, int panel, int start, int count, uint8_t *out) {
  Format format = pack->matrix.format;
  for (int column = 0; column < PANEL; column++) {
    uint8_t source[GROUP * sizeof(float)];
    read_source(pack, panel, column, start, count, source);
    int slot = format == BFLOAT16 ? bfloat_slot(column) : column;
    if (format == FLOAT32)
      for (int i = 0; i < count; i++) memcpy(out + (i * PANEL + slot) * 4, source + i * 4, 4);
    else if (format == BFLOAT16_QUADS)
      for (int i = 0; i < count; i += QUAD) memcpy(out + (i * PANEL + slot * QUAD) * 2, source + i * 2, QUAD * 2);
    else
      for (int i = 0; i < count; i++) memcpy(out + (i * PANEL + slot) * 2, source + i * 2, 2);
  }
}

// Rounds a column to integers, and returns their scale as a bfloat16.
static uint16_t fix_column(const PackArguments *pack, const uint16_t *source, const float *factors, int count,
                           int16_t *out) {
  Format format = pack->matrix.format;
  float values[GROUP];
  for (int i = 0; i < count; i += LANES)
    v_store(values + i, load_narrow(source + i, pack->source_format) * v_load(factors + i));
  float factor =
      fixed_point_factor(values, count, WEIGHT_LENGTH, format == FIXED12 ? FIXED12_LARGEST : FIXED16_LARGEST);
  bool usable = factor > 0;
  // The scale is rounded up: to a power of two where that keeps most weights exact, and otherwise just to bfloat16.
  uint32_t dropped_bits = format == FIXED12 && usable ? 0x7fffff : 0xffff;
  Words scale = ((Words)v_splat(usable ? 1 / factor : factor == 0 ? 0 : NAN) + dropped_bits) & ~dropped_bits;
  to_fixed_point(values, count, usable ? 1 / ((Floats)scale)[0] : 0, out);
  return (uint16_t)(scale[0] >> 16);
}

// Splits each int16, which has at most 8 significant bits, into a magnitude below 256 and an index of FIXED12_FACTORS.
INLINE void split_fixed12(Words values, Words *magnitudes, Words *factors) {
  typedef int16_t Signed __attribute__((vector_size(sizeof(Words))));
  Signed negative = (Signed)values >> 15;
  Signed magnitude = ((Signed)values ^ negative) - negative;
  Signed factor = negative & 8;
  UNROLL for (int shift = 4; shift; shift /= 2) {
    Signed large = magnitude >= (int16_t)(128 << shift);
    magnitude = (large & (magnitude >> shift)) | (~large & magnitude);
    factor += large & (int16_t)shift;
  }
  *magnitudes = (Words)magnitude;
  *factors = (Words)factor;
}

static void encode_fixed12(Pairs pairs, int quads, uint8_t *out) {
  for (int quad = 0; quad < quads; quad++, out += quad_bytes(FIXED12)) {
    for (int column = 0; column < HALF_PANEL; column += LANES) {
      Words nibbles = {0}, magnitudes[2], factors[2];
      UNROLL for (int pair = 0; pair < 2; pair++) {
        UNROLL for (int half = 0; half < 2; half++) {
          Words values = v_load_words(&pairs[2 * quad + pair][half * HALF_PANEL + column]);
          split_fixed12(values, &magnitudes[half], &factors[half]);
        }
        v_store_words(out + pair * LINE + column * 4, magnitudes[0] | magnitudes[1] << 8);
        nibbles |= (factors[0] | factors[1] << 8) << 4 * pair;
      }
      v_store_words(out + 2 * LINE + column * 4, nibbles);
    }
  }
}

static void pack_fixed(const PackArguments *pack, int panel, int start, int count, uint8_t *out, Pairs pairs) {
  uint16_t scales[PANEL], source[GROUP];
  int16_t integers[GROUP];
  int quads = CEIL_DIV(count, QUAD);
  const float *input_scales = pack->matrix.input_scales;
  float factors[GROUP];
  for (int i = 0; i < GROUP; i++) factors[i] = input_scales && i < count ? 1 / input_scales[start + i] : 1;
  for (int column = 0; column < PANEL; column++) {
    read_source(pack, panel, column, start, count, (uint8_t *)source);
    scales[bfloat_slot(column)] = fix_column(pack, source, factors, quads * QUAD, integers);
    UNROLL for (int pair = 0; pair < 2 * quads; pair++) memcpy(&pairs[pair][column], integers + 2 * pair, 4);
  }
  memcpy(out, scales, LINE);
  if (pack->matrix.format == FIXED12)
    encode_fixed12(pairs, quads, out + LINE);
  else
    memcpy(out + LINE, pairs, quads * quad_bytes(FIXED16));
}

static void pack_panel(const void *job, int panel, const Worker *worker) {
  const PackArguments *pack = job;
  if (is_split(&pack->matrix)) return pack_split_panel(pack, panel);
  for (int start = 0; start < pack->matrix.K; start += GROUP) {
    int count = MIN(GROUP, pack->matrix.K - start);
    uint8_t *out = group_at(&pack->matrix, panel, start / GROUP);
    if (is_integer(pack->matrix.format)) {
      pack_integers(pack, panel, start, count, out);
    } else if (is_fixed(pack->matrix.format)) {
      pack_fixed(pack, panel, start, count, out, worker->scratch);
    } else if (pack->matrix.format == FP8) {
      pack_scales(pack, panel, start, count, out);
      pack_codes(pack, panel, start, count, out + scales_bytes(&pack->matrix, count));
    } else {
      pack_floats(pack, panel, start, count, out);
    }
  }
}

// N rows [K], or 2 N if gated, to `octavo_matrix_bytes` of packed data.
int octavo_pack(Pool *pool, const void *arguments) {
  const PackArguments *pack = arguments;
  pool_for(pool, panel_count(&pack->matrix), pack_panel, pack);
  return 0;
}
