// Matrix products, with the bias, the residual and the gated activation fused in.
//
// The activations are first regrouped as [group][row][GROUP], in int16 for the fixed formats. Each item of work is then
// a block of rows times one panel, and while its tiles compute, they prefetch the weights that come next.
#include "pool.h"
#include "tile.h"

enum { BLOCK_ROWS = 256, PREFETCH_BYTES = 3072, DIRECT_HEIGHT = MIN(8, TILE_ROWS), DIRECT_ROWS = 2 * DIRECT_HEIGHT };
enum { PREPARE_ROWS = 4 };

typedef struct {
  _Alignas(64) uint8_t expanded[GROUP / QUAD * FIXED16_QUAD_BYTES];
  float sums[BLOCK_ROWS][PANEL];
} Scratch;
_Static_assert(sizeof(Scratch) <= WORKER_SCRATCH_BYTES, "a block's sums must fit a worker's scratch");

typedef struct {
  const LinearArguments *linear;
  int rows, groups, panels, block_rows;
  int row_bytes;  // of one group's activations
  uint8_t *activations;
  float *scales;  // [group][row]
} Product;

static void prepare_rows(const void *job, int item, const Worker *worker) {
  const Product *product = job;
  const Rows *x = &product->linear->x;
  for (int row = item * PREPARE_ROWS; row < MIN(product->rows, (item + 1) * PREPARE_ROWS); row++) {
    float *values = row_at(x, row);
    memset(values + x->width, 0, (x->stride - x->width) * sizeof(float));
    for (int group = 0; group < product->groups; group++, values += GROUP) {
      int count = MIN(GROUP, x->width - group * GROUP);
      int64_t slot = (int64_t)group * product->rows + row;
      void *out = product->activations + slot * product->row_bytes;
      if (is_fixed(product->linear->matrix.format)) {
        float factor = fixed_point_factor(values, count, ACTIVATION_LENGTH, FIXED16_LARGEST);
        to_fixed_point(values, count, factor > 0 ? factor : 0, out);
        product->scales[slot] = factor == 0 ? 0 : 1 / factor;
      } else {
        memcpy(out, values, count * sizeof(float));
      }
    }
  }
}

NOINLINE void run_tile(const Tile *tile, Format format, int height) {
  switch (format) {
    case FLOAT32: WITH_HEIGHT(height, float_tile(tile, FLOAT32, HEIGHT)) break;
    case FLOAT16: WITH_HEIGHT(height, float_tile(tile, FLOAT16, HEIGHT)) break;
    case BFLOAT16: WITH_HEIGHT(height, float_tile(tile, BFLOAT16, HEIGHT)) break;
    case FIXED16: WITH_HEIGHT(height, fixed_tile(tile, FIXED16, HEIGHT)) break;
    case FIXED12: WITH_HEIGHT(height, fixed_tile(tile, FIXED12, HEIGHT)) break;
  }
}

static void multiply_group(const Product *product, int panel, int group, int first_row, int rows, Scratch *scratch) {
  const Matrix *matrix = &product->linear->matrix;
  Format format = matrix->format;
  const uint8_t *start = group_at(matrix, panel, group);
  int inputs = MIN(GROUP, matrix->inputs - group * GROUP), tallest = TILE_ROWS;
  Tile tile = {.weights = start + (is_fixed(format) ? LINE : 0), .weight_scales = start, .inputs = inputs};
  if (format == FIXED12 && rows > DIRECT_ROWS) {
    expand_fixed12(tile.weights, inputs, scratch->expanded);
    tile.weights = scratch->expanded;
    format = FIXED16;
  } else if (format == FIXED12) {
    tallest = DIRECT_HEIGHT;
  }

  // The tiles share the prefetching of as many bytes as they read, which keeps memory busy at an even pace.
  int tiles = CEIL_DIV(rows, tallest), share = (int)group_bytes(matrix->format, inputs) / tiles;
  tile.prefetch = start + PREFETCH_BYTES + (tiles > 1 ? group_bytes(matrix->format, GROUP) : 0);
  tile.prefetch_step = share / CEIL_DIV(inputs, QUAD);
  for (int row = 0; tiles; tiles--, tile.prefetch += share) {
    int height = CEIL_DIV(rows - row, tiles);
    int64_t slot = (int64_t)group * product->rows + first_row + row;
    tile.activations = product->activations + slot * product->row_bytes;
    tile.activation_scales = product->scales + slot;
    tile.sums = scratch->sums + row;
    run_tile(&tile, format, height);
    row += height;
  }
}

static void finish_row(const LinearArguments *linear, int panel, int row, const float *sums) {
  int first = panel * panel_outputs(&linear->matrix);
  float *out = row_at(&linear->out, row) + first;
  if (linear->matrix.gated) {
    for (int c = 0; c < HALF_PANEL; c += LANES) {
      Floats gate = v_load(sums + c);
      v_store(out + c, gate / (1.0f + v_exp(-gate)) * v_load(sums + HALF_PANEL + c));
    }
  } else if (linear->residual.data) {
    const float *residual = row_at(&linear->residual, row) + first;
    for (int c = 0; c < PANEL; c += LANES) v_store(out + c, v_load(sums + c) + v_load(residual + c));
  } else {
    for (int c = 0; c < PANEL; c += LANES) v_store(out + c, v_load(sums + c));
  }
}

static void multiply_panel(const void *job, int item, const Worker *worker) {
  const Product *product = job;
  const float *bias = product->linear->matrix.bias;
  Scratch *scratch = worker->scratch;
  int panel = item % product->panels, first_row = item / product->panels * product->block_rows;
  int rows = MIN(product->block_rows, product->rows - first_row);
  for (int c = 0; c < PANEL; c += LANES) {
    Floats start = bias ? v_load(bias + panel * PANEL + c) : v_splat(0);
    for (int row = 0; row < rows; row++) v_store(&scratch->sums[row][c], start);
  }
  for (int group = 0; group < product->groups; group++) multiply_group(product, panel, group, first_row, rows, scratch);
  for (int row = 0; row < rows; row++) finish_row(product->linear, panel, first_row + row, scratch->sums[row]);
}

int octavo_linear(Pool *pool, const void *arguments) {
  const LinearArguments *linear = arguments;
  int rows = *linear->x.count;
  if (!rows) return 0;
  int blocks = CEIL_DIV(rows, BLOCK_ROWS);
  Product product = {
      .linear = linear,
      .rows = rows,
      .groups = CEIL_DIV(linear->matrix.inputs, GROUP),
      .panels = panel_count(&linear->matrix),
      .block_rows = CEIL_DIV(rows, blocks),
      .row_bytes = GROUP * (is_fixed(linear->matrix.format) ? sizeof(int16_t) : sizeof(float)),
  };
  size_t slots = (size_t)product.groups * rows;
  product.activations = pool_scratch(pool, slots * (product.row_bytes + sizeof(float)));
  if (!product.activations) return ENOMEM;
  product.scales = (float *)(product.activations + slots * product.row_bytes);
  pool_for(pool, CEIL_DIV(rows, PREPARE_ROWS), prepare_rows, &product);
  pool_for(pool, CEIL_DIV(rows, product.block_rows) * product.panels, multiply_panel, &product);
  return 0;
}
