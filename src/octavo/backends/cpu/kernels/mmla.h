// Arm's matrix instructions, which add x[2][K] @ W[2][K].T to four sums: K is 8 bytes (i8mm) or 4 bfloat16 values.
#pragma once
#include "panel.h"

#ifdef __ARM_FEATURE_MATMUL_INT8
#define HAS_I8MM true
#else
#define HAS_I8MM false
#endif

#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#define HAS_BF16 true
#else
#define HAS_BF16 false
#endif

// With fewer rows, pairing the codes does not pay.
enum { FEWEST_I8MM_ROWS = 8 };

// Macros, so that even an unoptimised build without the instructions drops the calls that they guard.
#define suits_i8mm(rows) (HAS_I8MM && (rows) >= FEWEST_I8MM_ROWS)
#define has_bfloat_quads(matrix) (HAS_BF16 && (matrix)->format == BFLOAT16_QUADS)

// Takes a group's codes in INT8's order, and returns `out` with them in that of run_i8mm_tile. `out` may be `codes`.
const uint8_t *pair_codes(const uint8_t *codes, int inputs, uint8_t *out);

// As byte_tile in integer_tile.h, with the same bits.
struct ByteTile;
void run_i8mm_tile(const struct ByteTile *tile, Format format, int tile_m);

// Takes `count` activations, padded with zeros to a whole quad. Each quad keeps its 16 bytes.
void split_into_bfloats(const float *values, int count, void *out);

// As multiply_panel, for BFLOAT16_QUADS.
void multiply_bfloat_quads(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows,
                           float (*sums)[PANEL]);
