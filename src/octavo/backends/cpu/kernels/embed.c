// Reads single rows back from a packed matrix, so that tied embeddings are held only once.
#include "integers.h"
#include "pool.h"

static float narrow_at(const uint8_t *line, int slot, Format format) {
  uint16_t lanes[LANES] = {0};
  memcpy(lanes, line + 2 * slot, 2);
  return load_narrow(lanes, format)[0];
}

INLINE int integer_at(const uint8_t *quad, const Format format, unsigned column, const int input) {
  int pair = input / 2, member = input % 2;
  if (format == FIXED16) return ((const int16_t *)quad)[(pair * PANEL + column) * 2 + member];
  int byte = column % HALF_PANEL * 4 + member * 2 + column / HALF_PANEL;
  return quad[pair * LINE + byte] * FIXED12_FACTORS[quad[2 * LINE + byte] >> 4 * pair & 15];
}

INLINE void read_fixed(const uint8_t *group, const Format format, int column, int count, float *out) {
  int32_t integers[GROUP] = {0};
  const uint8_t *quad = group + LINE;
  for (int i = 0; i < count; i += QUAD, quad += quad_bytes(format))
    UNROLL for (int k = 0; k < QUAD; k++) integers[i + k] = integer_at(quad, format, column, k);
  float scale = narrow_at(group, bfloat_slot(column), BFLOAT16);
  for (int i = 0; i < count; i += LANES)
    v_store_some(out + i, scale * __builtin_convertvector((Ints)v_load_words(integers + i), Floats), count - i);
}

static void read_column(const uint8_t *group, Format format, int column, int count, float *out) {
  if (format == FIXED16) {
    read_fixed(group, FIXED16, column, count, out);
  } else if (format == FIXED12) {
    read_fixed(group, FIXED12, column, count, out);
  } else if (format == FLOAT32) {
    for (int i = 0; i < count; i++) out[i] = ((const float *)group)[i * PANEL + column];
  } else if (format == BFLOAT16_QUADS) {
    for (int i = 0; i < count; i++)
      out[i] = narrow_at(group + i / QUAD * quad_bytes(format), column * QUAD + i % QUAD, BFLOAT16);
  } else {
    int slot = format == BFLOAT16 ? bfloat_slot(column) : column;
    for (int i = 0; i < count; i++) out[i] = narrow_at(group + i * LINE, slot, format);
  }
}

// Undoes what arrange_inputs does.
static void read_integers(const Matrix *table, const uint8_t *group, int column, int start, int count, float *out,
                          DecodedGroup *decoded) {
  float values[GROUP] = {0};
  dequantise_column(table, group, count, column, decoded, values);
  if (table->rotation > 1) hadamard(values, count, table->rotation);
  for (int i = 0; i < count; i++) out[table->input_order ? table->input_order[start + i] : start + i] = values[i];
}

static void embed_token(const void *job, int row, const Worker *worker) {
  const EmbedArguments *embed = job;
  const Matrix *table = &embed->table;
  int token = embed->batch->token_ids[row] - embed->first_token;
  float *out = row_at(&embed->out, row);
  if (token < 0 || token >= table->N) {
    memset(out, 0, table->K * sizeof(float));
    return;
  }
  for (int start = 0; start < table->K; start += GROUP) {
    const uint8_t *group = group_at(table, token / PANEL, start / GROUP);
    int count = MIN(GROUP, table->K - start);
    if (is_integer(table->format)) {
      read_integers(table, group, token % PANEL, start, count, out, worker->scratch);
    } else if (table->format == FP8) {
      dequantise_group(table, group, count, worker->scratch);
      read_column(worker->scratch, FLOAT32, token % PANEL, count, out + start);
    } else {
      read_column(group, table->format, token % PANEL, count, out + start);
    }
  }
  for (int i = 0; table->input_scales && i < table->K; i++) out[i] *= table->input_scales[i];
}

// token_ids [tokens] and a table [N][K] to out [tokens][K].
int octavo_embed(Pool *pool, const void *arguments) {
  const EmbedArguments *embed = arguments;
  pool_for(pool, embed->batch->tokens, embed_token, embed);
  return 0;
}
