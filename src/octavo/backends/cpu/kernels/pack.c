// Packs a checkpoint's weight rows into the layout of matrix.h, and reads single rows back for embeddings.
#include "matrix.h"
#include "pool.h"

// One group of a panel in the FIXED16 layout, each word a pair of inputs.
typedef uint32_t Pairs[GROUP / 2][PANEL];

int64_t octavo_matrix_bytes(const Matrix *matrix) { return panel_count(matrix) * panel_bytes(matrix); }

// Copies a column's part of a group, with zeros wherever the matrix has ended.
static void read_source(const PackArguments *pack, int panel, int column, int start, int count, uint8_t *out) {
  const Matrix *matrix = &pack->matrix;
  int per_panel = panel_outputs(matrix), size = value_bytes(pack->source_format);
  int output = panel * per_panel + column % per_panel;
  if (output < matrix->outputs) {
    const uint8_t *row = pack->rows[column / per_panel * matrix->outputs + output];
    memcpy(out, row + start * size, count * size);
  } else {
    count = 0;
  }
  memset(out + count * size, 0, (GROUP - count) * size);
}

static void pack_floats(const PackArguments *pack, int panel, int start, int count, uint8_t *out) {
  Format format = pack->matrix.format;
  for (int column = 0; column < PANEL; column++) {
    uint8_t source[GROUP * sizeof(float)];
    read_source(pack, panel, column, start, count, source);
    int slot = format == BFLOAT16 ? bfloat_slot(column) : column;
    if (format == FLOAT32)
      for (int i = 0; i < count; i++) memcpy(out + (i * PANEL + slot) * 4, source + i * 4, 4);
    else
      for (int i = 0; i < count; i++) memcpy(out + (i * PANEL + slot) * 2, source + i * 2, 2);
  }
}

INLINE Floats load_narrow(const void *from, Format format) {
  if (format == FLOAT16) return v_load_half(from);
  Halves halves;
  memcpy(&halves, from, sizeof halves);
  return v_low_bfloat(__builtin_convertvector(halves, Words));
}

// Rounds a column to integers, and returns their scale as a bfloat16.
static uint16_t fix_column(const uint16_t *source, Format source_format, Format format, int16_t *out) {
  float values[GROUP];
  for (int i = 0; i < GROUP; i += LANES) v_store(values + i, load_narrow(source + i, source_format));
  float factor = fixed_point_factor(values, GROUP, WEIGHT_LENGTH, format == FIXED12 ? FIXED12_LARGEST : FIXED16_LARGEST);
  bool usable = factor > 0;
  // The scale is rounded up: to a power of two where that keeps most weights exact, and otherwise just to bfloat16.
  uint32_t dropped_bits = format == FIXED12 && usable ? 0x7fffff : 0xffff;
  Words scale = ((Words)v_splat(usable ? 1 / factor : factor == 0 ? 0 : NAN) + dropped_bits) & ~dropped_bits;
  to_fixed_point(values, GROUP, usable ? 1 / ((Floats)scale)[0] : 0, out);
  return (uint16_t)(scale[0] >> 16);
}

// Splits each int16, which has at most 8 significant bits, into a magnitude below 256 and an index of FIXED12_FACTORS.
INLINE void split_fixed12(Words values, Words *magnitudes, Words *factors) {
  typedef int16_t Signed __attribute__((vector_size(sizeof(Words))));
  Signed negative = (Signed)values >> 15, magnitude = ((Signed)values ^ negative) - negative, factor = negative & 8;
  UNROLL for (int shift = 4; shift; shift /= 2) {
    Signed large = magnitude >= (int16_t)(128 << shift);
    magnitude = (large & (magnitude >> shift)) | (~large & magnitude);
    factor += large & (int16_t)shift;
  }
  *magnitudes = (Words)magnitude;
  *factors = (Words)factor;
}

static void encode_fixed12(Pairs pairs, int quads, uint8_t *out) {
  for (int quad = 0; quad < quads; quad++, out += FIXED12_QUAD_BYTES) {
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
  for (int column = 0; column < PANEL; column++) {
    read_source(pack, panel, column, start, count, (uint8_t *)source);
    scales[bfloat_slot(column)] = fix_column(source, pack->source_format, pack->matrix.format, integers);
    UNROLL for (int pair = 0; pair < GROUP / 2; pair++) memcpy(&pairs[pair][column], integers + 2 * pair, 4);
  }
  memcpy(out, scales, LINE);
  int quads = CEIL_DIV(count, QUAD);
  if (pack->matrix.format == FIXED12)
    encode_fixed12(pairs, quads, out + LINE);
  else
    memcpy(out + LINE, pairs, quads * FIXED16_QUAD_BYTES);
}

static void pack_panel(const void *job, int panel, const Worker *worker) {
  const PackArguments *pack = job;
  for (int start = 0; start < pack->matrix.inputs; start += GROUP) {
    int count = MIN(GROUP, pack->matrix.inputs - start);
    uint8_t *out = group_at(&pack->matrix, panel, start / GROUP);
    if (is_fixed(pack->matrix.format))
      pack_fixed(pack, panel, start, count, out, worker->scratch);
    else
      pack_floats(pack, panel, start, count, out);
  }
}

int octavo_pack(Pool *pool, const void *arguments) {
  const PackArguments *pack = arguments;
  pool_for(pool, panel_count(&pack->matrix), pack_panel, pack);
  return 0;
}

static float narrow_at(const uint8_t *line, int slot, Format format) {
  uint16_t lanes[LANES] = {0};
  memcpy(lanes, line + 2 * slot, 2);
  return load_narrow(lanes, format)[0];
}

static int integer_at(const uint8_t *quad, Format format, int column, int input) {
  int pair = input / 2, member = input % 2;
  if (format == FIXED16) return ((const int16_t *)quad)[(pair * PANEL + column) * 2 + member];
  int byte = column % HALF_PANEL * 4 + member * 2 + column / HALF_PANEL;
  return quad[pair * LINE + byte] * FIXED12_FACTORS[quad[2 * LINE + byte] >> 4 * pair & 15];
}

static void read_column(const uint8_t *group, Format format, int column, int count, float *out) {
  if (is_fixed(format)) {
    float scale = narrow_at(group, bfloat_slot(column), BFLOAT16);
    for (int i = 0; i < count; i++)
      out[i] = scale * (float)integer_at(group + LINE + i / QUAD * quad_bytes(format), format, column, i % QUAD);
  } else if (format == FLOAT32) {
    for (int i = 0; i < count; i++) out[i] = ((const float *)group)[i * PANEL + column];
  } else {
    int slot = format == BFLOAT16 ? bfloat_slot(column) : column;
    for (int i = 0; i < count; i++) out[i] = narrow_at(group + i * LINE, slot, format);
  }
}

static void embed_token(const void *job, int row, const Worker *worker) {
  const EmbedArguments *embed = job;
  const Matrix *table = &embed->table;
  int token = embed->batch->token_ids[row];
  float *out = row_at(&embed->out, row);
  for (int start = 0; start < table->inputs; start += GROUP) {
    const uint8_t *group = group_at(table, token / PANEL, start / GROUP);
    read_column(group, table->format, token % PANEL, MIN(GROUP, table->inputs - start), out + start);
  }
}

int octavo_embed(Pool *pool, const void *arguments) {
  const EmbedArguments *embed = arguments;
  pool_for(pool, embed->batch->tokens, embed_token, embed);
  return 0;
}
