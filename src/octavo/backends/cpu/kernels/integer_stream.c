// A panel of integer weights times a few rows: sums[rows][PANEL] += x[rows][K] @ W[K][PANEL], as in decoding.
//
// A core has about ten cycles for each line that memory delivers, and tiles spend more than that on finding their way
// through a group. So each common form of weights has a loop of its own, in which the whole layout is constant and
// scales and codes are decoded in registers. The bits are those of byte_tile.
#include "integer_tile.h"

enum { STREAM_ROWS = LANES == 16 ? 4 : 2, VECTORS = PANEL / LANES };

#define EACH_STREAM_SUM UNROLL for (int r = 0; r < tile_m; r++) EACH_COLUMN_VECTOR

// Adds the products of one stride, whose activations start at `input`.
INLINE void add_stride(const Matrix *form, const int tile_m, const bool leads, const ByteTile *tile,
                       const uint8_t *codes, const Levels *levels, ptrdiff_t input, Ints sums[][VECTORS],
                       Ints crosses[VECTORS]) {
  const Format format = form->format;
  Words weights[STRIDE / QUAD][VECTORS];
  UNROLL for (int quad = 0; quad < STRIDE / QUAD; quad++) EACH_COLUMN_VECTOR {
    Words own = load_codes(codes + v % BYTE_SLICES * sizeof(Words), format, quad, v / BYTE_SLICES, levels);
    weights[quad][v] = own;
    if (leads) v_store_words(tile->unpacked->bytes + (input + quad * QUAD) * PANEL + v * sizeof(Words), own);
    if (leads && folds_codes(format) && quad % 2) crosses[v] = v_dot_quads(crosses[v], weights[quad ^ 1][v], own);
    UNROLL for (int r = 0; r < tile_m; r++) {
      Words x = v_splat_word(tile->rows[r].values + input + quad * QUAD);
      sums[r][v] = add_quad(sums_in_pairs(form), sums[r][v], own, x);
    }
  }
}

// `form` is a constant with the matrix's layout. A tile that `leads` also fills in what later ones read.
INLINE void stream_group(const Matrix *form, const int tile_m, const bool leads, const Levels *levels,
                         const uint8_t *group, const ByteTile tile) {
  const Format format = form->format;
  const int length = run_inputs(form, GROUP), unrolled = MIN(length, 2 * STRIDE), inputs = tile.inputs;
  const int step_bytes = group_bytes(form, GROUP) / (GROUP / unrolled);
  const bool has_offsets = form->offsets.base_inputs;
  const uint8_t *offset_bases = group + runs_bytes(form, &form->scales, inputs);
  const RunReader scales = run_reader(form, &form->scales, group, inputs);
  const RunReader offsets = has_offsets ? run_reader(form, &form->offsets, offset_bases, inputs) : scales;
  const uint8_t *codes = group + scales_bytes(form, inputs), *prefetch = tile.prefetch;
  const ByteRow *rows = tile.rows;

  Floats totals[STREAM_ROWS][VECTORS], factors[VECTORS];
  EACH_STREAM_SUM totals[r][v] = (Floats){0};
  for (ptrdiff_t run = 0; run * length < inputs; run++) {
    Ints sums[STREAM_ROWS][VECTORS], crosses[VECTORS] = {0};
    EACH_STREAM_SUM sums[r][v] = begin_run(&rows[r].runs[run], false, NULL);
    for (int i = 0; i < (length == GROUP ? inputs : length); i += unrolled) {
      if (leads)
        prefetch_beside_arithmetic(prefetch, step_bytes / 2);
      else
        prefetch_stream(format, prefetch, step_bytes);
      prefetch += leads ? tile.prefetch_step * (unrolled / STRIDE) : step_bytes;
      UNROLL for (int k = 0; k < unrolled; k += STRIDE, codes += value_bits(format) * LINE)
        add_stride(form, tile_m, leads, &tile, codes, levels, run * length + i + k, sums, crosses);
    }
    load_run(&scales, run * length, factors);
    if (leads) EACH_COLUMN_VECTOR {
      v_store(tile.unpacked->factors.scales[run] + v * LANES, factors[v]);
      if (folds_codes(format)) v_store_words(tile.unpacked->crosses[run] + v * LANES, (Words)crosses[v]);
    }
    EACH_STREAM_SUM {
      Floats sum = end_run(&rows[r].runs[run], format, sums_in_pairs(form), sums[r][v]);
      totals[r][v] = v_fma(sum, factors[v], totals[r][v]);
    }
  }

  const FixedRow *fixed = tile.fixed_rows;
  EACH_STREAM_SUM totals[r][v] = v_fma(totals[r][v], v_splat(fixed[r].scale), v_load(&tile.sums[r][v * LANES]));
  for (ptrdiff_t run = 0; has_offsets && run * length < inputs; run++) {
    load_run(&offsets, run * length, factors);
    if (leads) EACH_COLUMN_VECTOR v_store(tile.unpacked->factors.offsets[run] + v * LANES, factors[v]);
    EACH_STREAM_SUM totals[r][v] = v_fma(factors[v], v_splat(rows[r].runs[run].sum), totals[r][v]);
  }
  EACH_STREAM_SUM v_store(&tile.sums[r][v * LANES], totals[r][v]);
}

INLINE void stream(const Matrix *form, const int tile_m, const Matrix *matrix, const uint8_t *group, const Operand *x,
                   int slot, float (*sums)[PANEL]) {
  const Levels levels = levels_of(matrix);
  for (int left = matrix->K; left > 0; left -= GROUP, slot += x->rows, group += group_bytes(form, GROUP)) {
    ByteTile tile = {.rows = (const ByteRow *)x->data + slot,
                     .fixed_rows = x->fixed_rows + slot,
                     .sums = sums,
                     .inputs = MIN(GROUP, left),
                     .prefetch = group};
    stream_group(form, tile_m, false, &levels, group, tile);
  }
}

INLINE bool are_alike(const RunLayout *a, const RunLayout *b) {
  return a->base_inputs == b->base_inputs && a->format == b->format && a->has_steps == b->has_steps &&
         a->step_format == b->step_format;
}

// The last group of a matrix may have more and shorter runs than its inputs call for, which no loop here allows for.
INLINE bool has_form(const Matrix *matrix, const Matrix *form) {
  const int length = run_inputs(form, GROUP);
  return matrix->format == form->format && matrix->scale_inputs == form->scale_inputs &&
         are_alike(&matrix->scales, &form->scales) && are_alike(&matrix->offsets, &form->offsets) &&
         run_inputs(matrix, GROUP) == length && matrix->K % MIN(length, 64) == 0 &&
         sums_in_pairs(matrix) == sums_in_pairs(form);
}

#define PLAIN(format, inputs) {format, false, inputs}
#define STEPPED(format, inputs, step_format) {format, true, inputs, step_format}
#define K_TYPE STEPPED(FLOAT16, GROUP, INT8)
#define SMALL_K_TYPE STEPPED(FLOAT16, GROUP, INT4)

// Each has a name, its most rows, a format, the inputs that share a scale, and the other fields that decide its
// loop. Every loop takes time to compile, so only the forms that make up most of popular files have one for each number
// of rows.
#define EACH_FORM(FORM)                                                                \
  FORM(q4_k, STREAM_ROWS, INT4, 32, .scales = K_TYPE, .offsets = K_TYPE)               \
  FORM(q6_k, STREAM_ROWS, INT6, 16, .scales = K_TYPE, .zero = 32)                      \
  FORM(q4_0, STREAM_ROWS, INT4, 32, .scales = PLAIN(FLOAT16, 32))                      \
  FORM(mxfp4, STREAM_ROWS, SMALL_LUT4, 32, .scales = PLAIN(E8M0, 32), .zero = 16)      \
  FORM(int4, STREAM_ROWS, INT4, 64, .scales = PLAIN(BFLOAT16, 64))                     \
  FORM(int5, 1, INT5, 64, .scales = PLAIN(BFLOAT16, 64), .zero = 16)                   \
  FORM(int6, 1, INT6, 64, .scales = PLAIN(BFLOAT16, 64))                               \
  FORM(int8, 1, INT8, GROUP, .scales = PLAIN(BFLOAT16, GROUP), .rotation = 64)         \
  FORM(w8, 1, INT8, GROUP, .scales = PLAIN(BFLOAT16, GROUP))                           \
  FORM(q8_0, 1, INT8, 32, .scales = PLAIN(FLOAT16, 32))                                \
  FORM(q5_k, 1, INT5, 32, .scales = K_TYPE, .offsets = K_TYPE)                         \
  FORM(q3_k, 1, INT3, 16, .scales = K_TYPE)                                            \
  FORM(q2_k, 1, INT2, 16, .scales = SMALL_K_TYPE, .offsets = SMALL_K_TYPE)             \
  FORM(q5_0, 1, INT5, 32, .scales = PLAIN(FLOAT16, 32), .zero = 16)                    \
  FORM(q5_1, 1, INT5, 32, .scales = PLAIN(FLOAT16, 32), .offsets = PLAIN(FLOAT16, 32)) \
  FORM(iq4_nl, 1, LUT4, 32, .scales = PLAIN(FLOAT16, 32))                              \
  FORM(iq4_xs, 1, LUT4, 32, .scales = K_TYPE)                                          \
  FORM(nvfp4, 2, SMALL_LUT4, 16, .scales = STEPPED(FLOAT32, GROUP, FP8), .zero = 16)   \
  FORM(gptq, 1, INT4, 128, .scales = PLAIN(FLOAT16, 128))                              \
  FORM(awq, 1, INT4, 128, .scales = PLAIN(FLOAT16, 128), .offsets = STEPPED(FLOAT16, 128, INT8))

#define DEFINE_FORM(name, most_rows, codes, inputs, ...)                                                     \
  static const Matrix name = {.format = codes, .scale_inputs = inputs, __VA_ARGS__};                         \
  NOINLINE void stream_##name(const Matrix *matrix, const uint8_t *group, const Operand *x, int slot, int m, \
                              float(*sums)[PANEL]) {                                                         \
    WITH_TILE_M(m, if ((int)TILE_M <= most_rows) stream(&name, TILE_M, matrix, group, x, slot, sums))        \
  }                                                                                                          \
  static void lead_##name(const Matrix *matrix, const uint8_t *group, const ByteTile *tile) {                \
    const Levels levels = levels_of(matrix);                                                                 \
    if ((int)most_rows == LEADING_ROWS) stream_group(&name, most_rows, true, &levels, group, *tile);         \
  }
EACH_FORM(DEFINE_FORM)

LeadingTile *find_leading_tile(const Matrix *matrix) {
#define TRY_LEADING(name, most_rows, ...) \
  if ((int)most_rows == LEADING_ROWS && has_form(matrix, &name)) return lead_##name;
  EACH_FORM(TRY_LEADING)
  return NULL;
}

bool stream_bytes(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows, float (*sums)[PANEL]) {
  if (rows > STREAM_ROWS) return false;
  const uint8_t *group = group_at(matrix, panel, 0);
#define TRY_FORM(name, most_rows, ...)                      \
  if (rows <= most_rows && has_form(matrix, &name)) {       \
    stream_##name(matrix, group, x, first_row, rows, sums); \
    return true;                                            \
  }
  EACH_FORM(TRY_FORM)
  return false;
}
