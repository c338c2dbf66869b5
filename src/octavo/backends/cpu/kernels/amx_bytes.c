// Products of integer weights and 8-bit activations on AMX, with the roundings of integer_tile.h.
//
// Tiles find each run's integer sums, products[run][rows][PANEL], and vectors then scale and add them in order.
#include "amx.h"
#include "integer_tile.h"

#if HAS_AMX

enum { VECTORS = PANEL / LANES, ROWS_AT_ONCE = 4 };

typedef uint32_t Products[AMX_M][PANEL];

// One group of weights, and the rows that it multiplies.
typedef struct {
  const uint8_t *codes;  // [quad][column][input]
  const RunFactors *factors;
  const ByteRow *x;
  const FixedRow *fixed_rows;
  float (*sums)[PANEL];
  int runs, run_inputs;
  bool has_offsets;
  const Epilogue *epilogue;  // if the group is the last
} Group;

// Macros, since an instruction holds its tiles' numbers. Runs take turns with two pairs of tiles of sums, so that one
// run is stored while the next multiplies.
#define MULTIPLY_STEP(group, row, input, turn)                                       \
  TILE_LOAD(FIRST_X_TILE + (turn), (group)->x[row].values + (input), sizeof(ByteRow)); \
  TILE_LOAD(FIRST_WEIGHT_TILE, (group)->codes + (input) * PANEL, 2 * LINE);            \
  TILE_DOT(su, 2 * (turn), FIRST_X_TILE + (turn), FIRST_WEIGHT_TILE);                  \
  TILE_LOAD(FIRST_WEIGHT_TILE + 1, (group)->codes + (input) * PANEL + LINE, 2 * LINE); \
  TILE_DOT(su, 2 * (turn) + 1, FIRST_X_TILE + (turn), FIRST_WEIGHT_TILE + 1)

#define MULTIPLY_RUN(group, row, run, turn)                                                         \
  do {                                                                                              \
    TILE_ZERO(2 * (turn));                                                                          \
    TILE_ZERO(2 * (turn) + 1);                                                                      \
    for (int i = (run) * (group)->run_inputs, end = i + (group)->run_inputs; i < end; i += AMX_K) { \
      MULTIPLY_STEP(group, row, i, turn);                                                           \
    }                                                                                               \
  } while (0)

INLINE void multiply_runs(const Group *group, int row, Products *products) {
  for (int run = 0; run <= group->runs; run += 2) {
    if (run < group->runs) MULTIPLY_RUN(group, row, run, 0);
    if (run) STORE_SUMS(1, products[run - 1]);
    if (run + 1 < group->runs) MULTIPLY_RUN(group, row, run + 1, 1);
    if (run < group->runs) STORE_SUMS(0, products[run]);
  }
}

#define EACH_TOTAL UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++)

// Takes the group's rows from `row` on, which are those of the products from `place` on.
INLINE void add_runs(const Group *group, const Format format, Products *products, int row, int place, const int rows) {
  const ByteRow *x = group->x + row;
  float(*sums)[PANEL] = group->sums + row;
  Floats totals[ROWS_AT_ONCE][VECTORS];
  EACH_TOTAL totals[r][v] = (Floats){0};
  for (int run = 0; run < group->runs; run++) EACH_TOTAL {
    Words sum = v_load_words(products[run][place + r] + v * LANES) + x[r].runs[run].start;
    Floats scales = v_load(group->factors->scales[run] + v * LANES);
    totals[r][v] = v_fma(end_run(&x[r].runs[run], format, false, (Ints)sum), scales, totals[r][v]);
  }
  EACH_TOTAL totals[r][v] = v_fma(totals[r][v], v_splat(group->fixed_rows[row + r].scale), v_load(sums[r] + v * LANES));
  for (int run = 0; group->has_offsets && run < group->runs; run++) EACH_TOTAL {
    totals[r][v] = v_fma(v_load(group->factors->offsets[run] + v * LANES), v_splat(x[r].runs[run].sum), totals[r][v]);
  }
  EACH_TOTAL v_store(sums[r] + v * LANES, totals[r][v]);
}

// Adds up rows [row, end) of a tile that begins at `first`.
INLINE void add_rows(const Group *group, const Format format, Products *products, int first, int row, int end) {
  for (; row + ROWS_AT_ONCE <= end; row += ROWS_AT_ONCE)
    add_runs(group, format, products, row, row - first, ROWS_AT_ONCE);
  for (; row < end; row++) add_runs(group, format, products, row, row - first, 1);
}

INLINE void multiply_group(const Group group, const Format format, int rows, Prefetch prefetch, int prefetch_bytes) {
  _Alignas(64) Products products[MAX_RUNS];
  const int height = tile_height(rows);
  const int share = CEIL_DIV(prefetch_bytes, rows) * ROWS_AT_ONCE;
  shape_tiles(height, MIN(group.run_inputs, AMX_K));
  for (int done = 0; done < rows; done += height) {
    int first = MIN(done, rows - height), end = first + height;
    multiply_runs(&group, first, products);
    for (int row = done; row < end; row += ROWS_AT_ONCE) {
      prefetch_share(&prefetch, share);
      add_rows(&group, format, products, first, row, MIN(end, row + ROWS_AT_ONCE));
    }
  }
  if (group.epilogue) finish_rows(group.epilogue, 0, rows);
}

// A group that is one run leaves vectors little to do, so they add up each tile of rows while the next multiplies.
// With more runs, two tiles' products would crowd the L1 cache.
NOINLINE void multiply_long_run(const Group group, int rows, Prefetch prefetch, int prefetch_bytes) {
  _Alignas(64) Products products;
  const int height = tile_height(rows), steps = group.run_inputs / AMX_K;
  const int share = CEIL_DIV(prefetch_bytes, CEIL_DIV(rows, height) * steps), pace = CEIL_DIV(AMX_M, steps);
  shape_tiles(height, AMX_K);
  int stored = 0, added = 0, end = 0;  // the rows of `products` are those from `stored` to `end`
  for (int done = 0; done < rows; done += height) {
    const int first = MIN(done, rows - height);
    TILE_ZERO(0);
    TILE_ZERO(1);
    for (int i = 0; i < group.run_inputs; i += AMX_K, added = MIN(end, added + pace)) {
      MULTIPLY_STEP(&group, first, i, 0);
      prefetch_share(&prefetch, share);
      add_rows(&group, INT8, &products, stored, added, MIN(end, added + pace));
      if (group.epilogue) finish_rows(group.epilogue, added, MIN(end, added + pace));
    }
    STORE_SUMS(0, products);
    stored = first, end = first + height;
  }
  add_rows(&group, INT8, &products, stored, added, end);
  if (group.epilogue) finish_rows(group.epilogue, added, end);
}

void multiply_bytes_on_amx(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows,
                           float (*sums)[PANEL], DecodedGroup *decoded, const Epilogue *epilogue) {
  UnpackedGroup *unpacked = (UnpackedGroup *)decoded;
  Group group = {.factors = &unpacked->factors, .sums = sums, .has_offsets = matrix->offsets.base_inputs};
  const int whole_bytes = group_bytes(matrix, GROUP);
  const uint8_t *stored = group_at(matrix, panel, 0);
  for (int start = 0, slot = first_row; start < matrix->K; start += GROUP, slot += x->rows, stored += whole_bytes) {
    int inputs = MIN(GROUP, matrix->K - start);
    read_factors(matrix, stored, inputs, &unpacked->factors);
    group.codes = unpack_codes(matrix, stored + scales_bytes(matrix, inputs), inputs, unpacked);
    group.x = (const ByteRow *)x->data + slot;
    group.fixed_rows = x->fixed_rows + slot;
    group.run_inputs = run_inputs(matrix, inputs);
    group.runs = CEIL_DIV(inputs, group.run_inputs);
    group.epilogue = start + inputs == matrix->K ? epilogue : NULL;
    Prefetch prefetch = prefetch_after(matrix, stored);
    if (matrix->format == INT4)
      multiply_group(group, INT4, rows, prefetch, group_bytes(matrix, inputs));
    else if (group.runs == 1 && group.run_inputs >= AMX_K)
      multiply_long_run(group, rows, prefetch, group_bytes(matrix, inputs));
    else
      multiply_group(group, INT8, rows, prefetch, group_bytes(matrix, inputs));
  }
}

#endif
