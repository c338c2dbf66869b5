// Cuts a panel's product into tiles. While they compute, they prefetch the weights that come next.
#include "panel.h"

#include "tile.h"

// Tiles decode compressed weights in their registers, unless so many would that it pays to decode them once.
enum { FIXED12_HEIGHT = MIN(8, TILE_ROWS), FIXED12_DIRECT_ROWS = 2 * FIXED12_HEIGHT, SCALED_DIRECT_ROWS = 3 };
enum { PREFETCH_BYTES = 3072 };

void prepare_group(const float *values, int count, const Operand *operand, int group, int row) {
  float padded[GROUP];
  if (count % 16) {
    memset(padded + count / 16 * 16, 0, 16 * sizeof(float));
    values = memcpy(padded, values, count * sizeof(float));
  }
  int64_t slot = (int64_t)group * operand->rows + row;
  void *out = operand->data + slot * operand_row_bytes(operand->scales);
  if (operand->scales) {
    float factor = fixed_point_factor(values, count, ACTIVATION_LENGTH, FIXED16_LARGEST);
    to_fixed_point(values, count, factor > 0 ? factor : 0, out);
    operand->scales[slot] = factor == 0 ? 0 : 1 / factor;
  } else {
    memcpy(out, values, ROUND_UP(count, QUAD) * sizeof(float));
  }
}

NOINLINE void run_tile(const Tile *tile, Format format, int height) {
  switch (format) {
    case FLOAT32: WITH_HEIGHT(height, float_tile(tile, FLOAT32, HEIGHT)) break;
    case FLOAT16: WITH_HEIGHT(height, float_tile(tile, FLOAT16, HEIGHT)) break;
    case BFLOAT16: WITH_HEIGHT(height, float_tile(tile, BFLOAT16, HEIGHT)) break;
    case FIXED16: WITH_HEIGHT(height, fixed_tile(tile, FIXED16, HEIGHT)) break;
    case FIXED12: WITH_HEIGHT(height, if ((int)HEIGHT <= FIXED12_HEIGHT) fixed_tile(tile, FIXED12, HEIGHT)) break;
    case FP8: WITH_HEIGHT(height, if ((int)HEIGHT <= SCALED_DIRECT_ROWS) scaled_tile(tile, FP8, HEIGHT)) break;
    case FP4: WITH_HEIGHT(height, if ((int)HEIGHT <= SCALED_DIRECT_ROWS) scaled_tile(tile, FP4, HEIGHT)) break;
  }
}

static Tile tile_of(const Matrix *matrix, const uint8_t *group, int inputs) {
  return (Tile){.weights = group + scales_bytes(matrix, inputs),
                .weight_scales = group,
                .inputs = inputs,
                .scale_inputs = matrix->scale_inputs};
}

void widen_group(const Matrix *matrix, const uint8_t *group, int inputs, WidenedGroup *widened) {
  Tile tile = tile_of(matrix, group, inputs);
  if (matrix->format == FP8)
    widen_scaled(&tile, FP8, (float(*)[PANEL])widened->bytes);
  else
    widen_scaled(&tile, FP4, (float(*)[PANEL])widened->bytes);
}

void multiply_panel(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows, float (*sums)[PANEL],
                    WidenedGroup *widened) {
  Format format = matrix->format;
  if (format == FIXED12 && rows > FIXED12_DIRECT_ROWS) format = FIXED16;
  if (is_scaled(format) && rows > SCALED_DIRECT_ROWS) format = FLOAT32;
  int tiles = format == FIXED12 ? CEIL_DIV(rows, FIXED12_HEIGHT) : CEIL_DIV(rows, TILE_ROWS);
  int shortest = rows / tiles, taller = rows % tiles, whole_bytes = group_bytes(matrix, GROUP);
  bool widens = format != (Format)matrix->format;
  // A group that is read in a burst must have arrived whole, so its prefetching runs a group further ahead.
  int lead_bytes = PREFETCH_BYTES + (tiles > 1 || widens ? whole_bytes : 0);

  const uint8_t *group = group_at(matrix, panel, 0);
  for (int start = 0, slot = first_row; start < matrix->inputs; start += GROUP, slot += x->rows, group += whole_bytes) {
    Tile tile = tile_of(matrix, group, MIN(GROUP, matrix->inputs - start));
    if (widens) {
      if (format == FIXED16)
        widen_fixed12(&tile, widened->bytes);
      else
        widen_group(matrix, group, tile.inputs, widened);
      tile.weights = widened->bytes;
    }
    // The tiles share the prefetching of as many bytes as they read, which keeps memory busy at an even pace.
    int share = group_bytes(matrix, tile.inputs) / tiles;
    tile.prefetch = group + lead_bytes;
    tile.prefetch_step = share / CEIL_DIV(tile.inputs, QUAD);
    for (int index = 0, row = 0; index < tiles; index++, tile.prefetch += share) {
      int height = shortest + (index < taller);
      tile.activations = x->data + (slot + row) * operand_row_bytes(x->scales);
      tile.activation_scales = x->scales ? x->scales + slot + row : NULL;
      tile.sums = sums + row;
      run_tile(&tile, format, height);
      row += height;
    }
  }
}
