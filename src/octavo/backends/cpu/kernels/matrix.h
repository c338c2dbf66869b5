// How weights lie in memory.
//
// An [N, K] matrix is cut along N into panels of 32 outputs ("columns"), and each panel along K into groups of 256
// inputs, so a product reads memory straight through. A "run" is the inputs that share a scale: a quantisation group.
// In a gated matrix, columns 0-15 of a panel are the gate's and 16-31 the up projection's. Within a group:
//
//   FLOAT32, FLOAT16   [input][column]
//   BFLOAT16           [input][16 words]: word c holds columns c and 16 + c, so a shift and a mask upcast it
//   BFLOAT16_QUADS     [input quad][column][4], for Arm's bfloat16 matrix products
//   FIXED16            each column's scale (a power of two, laid out as BFLOAT16), then int16 [input pair][column][2]
//   FIXED12            the same integers in 12 bits. Each four inputs take three 64-byte lines: the first pair's
//                      magnitudes, the second pair's, and a nibble for each that picks its factor from FIXED12_FACTORS.
//                      Even bytes belong to columns 0-15 and odd bytes to 16-31.
//   SPLIT16            scales as in FIXED16, then for each 64 inputs the tiles [half][high, low] of amx_split.c
//   FP8                float32 scales [run][column], then codes [input pair][16 words]. Byte 2i + h of word c is input
//                      i of column 16h + c.
//   INT2 and later     see integers.h
//
// The fixed formats serve integer dot products, which take twice as many terms an instruction as float32 does. A
// group's weights and activations are scaled to the Euclidean lengths below, so by Cauchy-Schwarz no sum leaves int32.
// A bfloat16 weight has 8 significant bits, and scaling by a power of two keeps them all unless the weight is tiny.
// So that no input's weights are all tiny, they are stored divided by its `input_scales`, a power of two, and its
// activations are multiplied by the same: see input_scales.c.
#pragma once
#include "octavo.h"
#include "vector.h"

enum { HALF_PANEL = PANEL / 2, LINE = 64 };
enum { QUAD = 4, STRIDE = 16 };  // the inputs that fill whole lines: in float and fixed formats, and in integer ones

#define WEIGHT_LENGTH 32750.0f
#define ACTIVATION_LENGTH 65400.0f
#define FIXED12_LARGEST (255.0f * 64)

// Folding adds an activation to a weight, within int16. It pays where adders outnumber multipliers.
#ifndef FOLDS
#define FOLDS false
#endif
#define FIXED16_LARGEST (FOLDS ? FIXED12_LARGEST : INT16_MAX)
#define ACTIVATION_LARGEST (FOLDS ? INT16_MAX - FIXED12_LARGEST : INT16_MAX)

static const int8_t FIXED12_FACTORS[16] = {1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0};

INLINE bool is_fixed(Format format) { return format == FIXED16 || format == FIXED12 || format == SPLIT16; }
INLINE bool is_integer(Format format) { return format >= INT2; }

INLINE int value_bits(Format format) {
  static const int bits[] = {[FLOAT32] = 32, [FLOAT16] = 16, [BFLOAT16] = 16, [FIXED16] = 16, [FIXED12] = 12,
                             [FP8] = 8,      [E8M0] = 8,     [INT2] = 2,      [INT3] = 3,     [INT4] = 4,
                             [INT5] = 5,     [INT6] = 6,     [INT8] = 8,      [LUT4] = 4,     [SPLIT16] = 16,
                             [BFLOAT16_QUADS] = 16, [SMALL_LUT4] = 4};
  return bits[format];
}
INLINE int value_bytes(Format format) { return value_bits(format) / 8; }
INLINE int quad_bytes(Format format) { return QUAD * PANEL * value_bits(format) / 8; }

// input / length, for a length that divides a group.
INLINE int runs_before(int input, int length) { return input >> __builtin_ctz(length); }

INLINE int bases_bytes(const RunLayout *layout, int inputs) {
  int bases = runs_before(inputs + layout->base_inputs - 1, layout->base_inputs);
  return ROUND_UP(bases * PANEL * value_bytes(layout->format), LINE);
}

// Of one run, in all of a panel's columns.
INLINE int step_bytes(const RunLayout *layout) { return layout->step_format == INT4 ? HALF_PANEL : PANEL; }

INLINE int runs_bytes(const Matrix *matrix, const RunLayout *layout, int inputs) {
  if (!layout->base_inputs) return 0;
  int steps = layout->has_steps ? runs_before(inputs + matrix->scale_inputs - 1, matrix->scale_inputs) : 0;
  return bases_bytes(layout, inputs) + ROUND_UP(steps * step_bytes(layout), LINE);
}

// The size of the scales that open a group of this many inputs.
INLINE int scales_bytes(const Matrix *matrix, int inputs) {
  if (is_integer(matrix->format))
    return runs_bytes(matrix, &matrix->scales, inputs) + runs_bytes(matrix, &matrix->offsets, inputs);
  if (matrix->format != FP8) return is_fixed(matrix->format) && inputs ? LINE : 0;
  return CEIL_DIV(inputs, matrix->scale_inputs) * sizeof(float[PANEL]);
}

INLINE int group_bytes(const Matrix *matrix, int inputs) {
  int quads = CEIL_DIV(is_integer(matrix->format) ? ROUND_UP(inputs, STRIDE) : inputs, QUAD);
  return scales_bytes(matrix, inputs) + quads * quad_bytes(matrix->format);
}

INLINE int64_t panel_bytes(const Matrix *matrix) {
  return (int64_t)(matrix->K / GROUP) * group_bytes(matrix, GROUP) + group_bytes(matrix, matrix->K % GROUP);
}

INLINE int panel_outputs(const Matrix *matrix) { return matrix->gated ? HALF_PANEL : PANEL; }
INLINE int panel_count(const Matrix *matrix) { return CEIL_DIV(matrix->N, panel_outputs(matrix)); }

// Which of the source's rows a column holds; false beyond the matrix's end.
INLINE bool find_row(const Matrix *matrix, int panel, int column, int *row) {
  int per_panel = panel_outputs(matrix);
  int output = panel * per_panel + column % per_panel;
  *row = column / per_panel * matrix->N + output;
  return output < matrix->N;
}

INLINE uint8_t *group_at(const Matrix *matrix, int panel, int group) {
  return matrix->data + panel * panel_bytes(matrix) + group * group_bytes(matrix, GROUP);
}

// Where a column's value lies among the 32 of a BFLOAT16 line.
INLINE int bfloat_slot(int column) { return column % HALF_PANEL * 2 + column / HALF_PANEL; }

// A vector of float16 or bfloat16 values.
INLINE Floats load_narrow(const void *from, Format format) {
  if (format == FLOAT16) return v_load_half(from);
  Halves halves;
  memcpy(&halves, from, sizeof halves);
  return v_low_bfloat(__builtin_convertvector(halves, Words));
}

// The largest of `count` values times `scale`, and the sum of their squares. Two chains halve the wait.
INLINE void measure_group(const float *values, int count, float scale, float *peak, float *squares) {
  Floats peaks[2] = {0}, sums[2] = {0};
  for (int i = 0; i < count; i += 2 * LANES) {
    UNROLL for (int v = 0; v < 2; v++) {
      if (i + v * LANES >= count) break;
      Floats value = v_load(values + i + v * LANES) * scale;
      peaks[v] = v_max(v_abs(value), peaks[v]);
      sums[v] = v_fma(value, value, sums[v]);
    }
  }
  *peak = v_max_lanes(v_max(peaks[0], peaks[1]));
  *squares = v_sum_lanes(sums[0] + sums[1]);
}

// The factor that brings a group of `count` values (padded with zeros to whole vectors) to `length`, with none beyond
// `largest`. It is 0 for a group of zeros, and NaN for one that is not finite.
INLINE float fixed_point_factor(const float *values, int count, float length, float largest) {
  float scale = 1, peak, squares;
  measure_group(values, count, 1, &peak, &squares);
  if (peak < 1e-30f) return squares * 0;
  if (__builtin_expect(peak < 1e-15f || peak > 1e15f, false))  // The squares may have vanished or overflowed.
    measure_group(values, count, scale = 1 / peak, &peak, &squares);
  float by_peak = largest / peak, by_length = length / sqrtf(squares);
  return scale * MIN(by_peak, by_length);
}

// Rounds values times `factor` to int16, in whole vectors.
INLINE void to_fixed_point(const float *values, int count, float factor, int16_t *out) {
  for (int i = 0; i < count; i += LANES) {
    Shorts rounded = v_round_to_shorts(v_load(values + i) * factor);
    memcpy(out + i, &rounded, sizeof rounded);
  }
}
