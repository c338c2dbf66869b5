// Products for Zen and Zen 2, whose AVX2 has three adders to one multiplier. Every row folds (see tile.h).
//
// Rows go one at a time, and the additions read the weights straight from L1. That takes fewer instructions than a tile
// does, and leaves registers for the products in flight. The sums are the same integers as those of the other kernels.
#pragma once
#include "panel.h"

#define FOLDS_ROWS (FOLDS && DOTS_BY_PAIRS && LANES == 8)

// With fewer, the pass that readies a group does not pay.
enum { FEWEST_FOLDED_ROWS = 4 };

// Adds the products of one group of FIXED12 or FIXED16 weights to `sums`, and prefetches the next group's.
void multiply_fixed_folded(const Matrix *matrix, const uint8_t *group, int inputs, const Operand *x, int slot, int rows,
                           float (*sums)[PANEL], DecodedGroup *decoded);

// Codes fold too, this many at a time. Those of 4 or 5 bits fold as bytes, and those of 8 are widened to int16.
enum { FOLDED_RUN = 32 };

// For folding as bytes: the bias of a fold's first code, and the most that an activation, or a pair's sum, may be.
// Rounding may add 1 to a pair's sum. With codes up to c, two products then add up to at most
// (c + 2 limit) (2c + limit + 1), which fits int16.
INLINE int folded_limit(Format format) { return format == INT4 ? 108 : 90; }

struct ByteRow;
struct ByteTile;
struct UnpackedGroup;
void find_folded_starts(const Matrix *matrix, int count, struct ByteRow *row);
const uint8_t *unpack_for_folding(const Matrix *matrix, const uint8_t *codes, int inputs, struct UnpackedGroup *out);
void run_folded_byte_rows(const struct ByteTile *tile, int tile_m);
void run_folded_wide_rows(const struct ByteTile *tile, int tile_m);
