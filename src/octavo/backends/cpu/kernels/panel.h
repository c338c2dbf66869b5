// sums[rows][PANEL] += x[rows][K] @ W[K][PANEL]: one thread's item of work, which calls the microkernels of tile.h.
#pragma once
#include "epilogue.h"
#include "matrix.h"

enum { PREFETCH_BYTES = TUNED_FOR_ZEN5 ? 6144 : 3072 };

// A core that reads straight through memory gets about three quarters of what it gets from four pages at once, because
// the hardware's prefetcher runs only so far ahead within a page. So while a window of four pages is read in order, the
// next is fetched across: a line of each page in turn. This asks for the share that goes with `bytes` of reading.
// `ahead` is PREFETCH_BYTES past what is being read, as for a plain prefetch, and no line comes later than with one.
INLINE void prefetch_across_pages(const uint8_t *ahead, const int bytes) {
  enum { PAGE = 4096, PAGES = 4, WINDOW = PAGES * PAGE };
  UNROLL for (int i = 0; i < bytes; i += PAGES * LINE) {
    uintptr_t at = (uintptr_t)ahead + i + WINDOW - PAGE;
    const uint8_t *line = (const uint8_t *)(at / WINDOW * WINDOW + at % WINDOW / PAGES);
    UNROLL for (int page = 0; page < PAGES; page++) __builtin_prefetch(line + page * PAGE);
  }
}

INLINE void prefetch_in_order(const uint8_t *ahead, const int bytes) {
  UNROLL for (int i = 0; i < bytes; i += LINE) __builtin_prefetch(ahead + i);
}

// On AMD's cores, going across pages pays only in loops that do little else.
INLINE void prefetch_beside_arithmetic(const uint8_t *ahead, const int bytes) {
  if (TUNED_FOR_AMD)
    prefetch_in_order(ahead, bytes);
  else
    prefetch_across_pages(ahead, bytes);
}

// What goes with a row's group of integer activations.
typedef struct {
  float scale;
  uint32_t cross;  // for folding: see tile.h
  bool has_remainder;
} FixedRow;

// Activations regrouped as [group][row][GROUP], as floats or as int16, or as [group][row] of ByteRow.
typedef struct {
  uint8_t *data;
  FixedRow *fixed_rows;  // [group][row]; NULL for floats
  int16_t (*remainders)[GROUP];  // [group][row], for int16: what rounding left over, where a row has that
  int rows;
  float (*run_sums)[GROUP / 32];  // [group][row], for amx_nibbles.c, which may read 16 rows past the last
} Operand;

// Room for one group of weights, dequantised to float32 or unpacked to whole integers.
typedef struct {
  _Alignas(64) uint8_t bytes[GROUP * PANEL * sizeof(float)];
  uint32_t crosses[PANEL];
} DecodedGroup;

INLINE size_t operand_row_bytes(bool fixed) { return GROUP * (fixed ? sizeof(int16_t) : sizeof(float)); }

INLINE bool takes_integers(const Matrix *matrix) { return is_fixed(matrix->format) || matrix->activation_bytes; }

// An activation of two bytes is its rounded value and its rounded remainder, which multiply as two neighbouring rows.
INLINE int rows_per_entry(const Matrix *matrix) { return MAX(1, matrix->activation_bytes); }

// Takes a row of the matrix's inputs.
void prepare_row(const Matrix *matrix, const float *x, const Operand *operand, int row);

// Takes the row's whole groups from input `first` up to `end`, unless the matrix is SPLIT16.
void prepare_inputs(const Matrix *matrix, const float *x, int first, int end, const Operand *operand, int row);

// Takes one group of them, `count` values, unless the matrix is of an integer format.
void prepare_group(const Matrix *matrix, const float *values, int count, const Operand *operand, int group, int row);

// Adds the products of the operand's rows from `first_row` on to `sums`, group after group.
void multiply_panel(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows, float (*sums)[PANEL],
                    DecodedGroup *decoded);

// The same for all its rows, with the whole epilogue, which tiles let begin before the product ends.
void multiply_and_finish(const Matrix *matrix, int panel, const Operand *x, DecodedGroup *decoded,
                         const Epilogue *epilogue);

// The FLOAT32 form of a group of FP8 weights.
void dequantise_group(const Matrix *matrix, const uint8_t *group, int inputs, DecodedGroup *decoded);
