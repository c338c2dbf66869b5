// Weights of 2 to 8 bits, whose values are (code - zero) * scale + offset, and their products with 8-bit activations.
//
// A group opens with its scales and then its offsets, each as bases [base][column] and perhaps steps [run][column].
// Steps of 4 bits have column c in the low nibble of a byte, and column 16 + c in the high one.
//
// Codes follow, in one 64-byte line for each bit and each STRIDE inputs. Word c of a line belongs to columns c and
// 16 + c, and byte i of the word to input i of a quad. A code is cut into planes: its low 8, 4 or 2 bits, and then any
// others. A plane of w bits takes w lines. Quad q of half h is its field f = 2q + h, which starts at bit fw % 8 of each
// byte of line fw / 8.
//
//   INT8         has the top bit flipped if dots are signed
//   LUT4         lies as INT4 does. Each code picks one of the matrix's `levels`, and from there on it is INT8
//   SMALL_LUT4   the same for levels from -16 to 15, such as FP4's, which become INT5
#pragma once
#include <stddef.h>

#include "folded_rows.h"
#include "panel.h"

enum { MAX_RUNS = GROUP / STRIDE };

// Of a code as it is multiplied.
INLINE int code_bits(Format format) { return format == LUT4 ? 8 : format == SMALL_LUT4 ? 5 : value_bits(format); }
INLINE bool has_levels(Format format) { return format == LUT4 || format == SMALL_LUT4; }
INLINE bool fills_bytes(Format format) { return code_bits(format) == 8; }

// With 8-bit codes even a sum of two products could leave int16, so there activations are scaled until each pair of
// them adds up to at most 126, or 127 once rounded. That costs a third of a bit, where moving signs about would cost a
// quarter of the speed.
#define LARGEST_PAIR 126.0f

// Without a dot product of four bytes, x86 takes one step to sums of two, in int16, and another to sums of four. The
// second is needed only once for a run, where the codes are small enough: 32 of 4 or 5 bits, or 16 of 6.
INLINE bool sums_in_pairs(const Matrix *matrix) {
  if (!DOTS_BY_PAIRS || fills_bytes(matrix->format)) return false;
  int furthest = MAX(matrix->zero, (1 << code_bits(matrix->format)) - 1 - matrix->zero);
  return matrix->format == INT4 || MIN(matrix->scale_inputs, 32) / 2 * furthest * 127 <= INT16_MAX;
}

// The form of `--quantization int8`.
INLINE bool is_rotated_int8(const Matrix *matrix) {
  return matrix->format == INT8 && matrix->rotation == 64 && matrix->zero == 128 && matrix->scale_inputs == GROUP &&
         !matrix->offsets.base_inputs;
}

// Whether sixteenths.c or long_runs.c multiplies the matrix. These and folds_rows are macros, so that even an
// unoptimised build drops the calls that they guard, which it could not link.
#define sums_sixteenths(matrix) (DOTS_BY_PAIRS && is_rotated_int8(matrix))
#define has_long_runs(matrix) \
  (!DOTS_BY_PAIRS && is_rotated_int8(matrix) && !(matrix)->input_order && (matrix)->activation_bytes == 1)

// Whether folded_rows.c multiplies the matrix, given enough rows. Folding codes as bytes costs the activations of any
// number of rows 0.5 to 0.8 bit, so matrices that ask for activations of two bytes do not fold.
#define folds_rows(matrix) (FOLDS_ROWS && suits_folded_rows(matrix))
INLINE bool folds_format(Format format) { return code_bits(format) >= 4 && code_bits(format) != 6; }
INLINE bool suits_folded_rows(const Matrix *matrix) {
  if (!folds_format(matrix->format) || sums_sixteenths(matrix)) return false;
  if (matrix->K % FOLDED_RUN || matrix->scale_inputs < FOLDED_RUN) return false;
  return fills_bytes(matrix->format) || (sums_in_pairs(matrix) && matrix->activation_bytes == 1);
}

// How many of a group's `count` activations share a scale: a number that leaves no run short. Unless they are rotated,
// an outlier costs its whole run precision. Short runs also win back what bounding pairs loses.
INLINE int run_inputs(const Matrix *matrix, int count) {
  int padded = ROUND_UP(count, STRIDE);
  int longest = sums_in_pairs(matrix) ? 32 : matrix->rotation > 1 && !DOTS_BY_PAIRS ? GROUP : 64;
  longest = MIN(matrix->scale_inputs, longest);
  return longest == GROUP && padded % 64 == 0 ? padded : MIN(longest, padded & -padded);
}

// A run of activations, rounded to bytes with a scale of their own, which is relative to the FixedRow's. Some scales
// take forms that save an instruction:
//   - for sums in int16, a whole number, which multiplies the two halves as they are added;
//   - otherwise for INT4, a power of two times ROUNDER. A sum starts from that float's bits and grows in its fraction,
//     so that one subtraction both converts and scales it.
typedef struct {
  uint32_t start, folded_start;  // what an integer sum begins with, so that the codes' zero counts as 0
  union {
    float scale;
    uint32_t multipliers;
  };
  float sum;  // of the run's values, for the weights' offsets
} ByteRun;

typedef struct ByteRow {
  int8_t values[GROUP];
  ByteRun runs[MAX_RUNS];
} ByteRow;
_Static_assert(sizeof(ByteRow) == GROUP * sizeof(int16_t), "an operand's rows hold either kind of integer");

// Folding (see tile.h) adds activations to 4-bit codes, within a byte. Of each two quads, the first gets a bias that
// keeps its sums unsigned.
enum { FOLD_BIAS = 0x70 };
INLINE bool folds_codes(Format format) { return FOLDS && !DOTS_BY_PAIRS && format == INT4; }
INLINE uint32_t quad_bias(Format format, int quad) {
  return folds_codes(format) && quad % 2 == 0 ? FOLD_BIAS * 0x01010101u : 0;
}

// The byte that a code becomes in a product, less any bias.
INLINE uint8_t code_byte(Format format, int code) {
  return (uint8_t)(fills_bytes(format) && !UNSIGNED_DOT && !DOTS_BY_PAIRS ? code ^ 0x80 : code);
}

INLINE int low_plane_bits(Format format) { return value_bits(format) == 8 ? 8 : value_bits(format) < 4 ? 2 : 4; }

// One slice of a field of a plane, moved to bit `place` of each byte. The other bits are cleared.
INLINE Words load_field(const uint8_t *plane, const int bits, const int field, const int place) {
  Words line = v_load_words(plane + field * bits / 8 * LINE);
  return v_byte_field(line, field * bits % 8 - place, (uint8_t)(((1 << bits) - 1) << place));
}

// For each half of a panel, the bytes that a LUT's codes become.
typedef struct {
  int8_t bytes[2][16];
} Levels;

INLINE Levels levels_of(const Matrix *matrix) {
  Levels levels;
  for (int i = 0; i < 32; i++)
    levels.bytes[i / 16][i % 16] = (int8_t)code_byte(matrix->format, matrix->levels[i] + matrix->zero);
  return levels;
}

// One slice of the bytes of one quad of a stride, for one half of the panel. Only a LUT needs `levels`.
INLINE Words load_codes(const uint8_t *stride, const Format format, int quad, int half, const Levels *levels) {
  const int low_bits = low_plane_bits(format), high_bits = value_bits(format) - low_bits;
  Words codes = load_field(stride, low_bits, 2 * quad + half, 0);
  if (high_bits) codes |= load_field(stride + low_bits * LINE, high_bits, 2 * quad + half, low_bits);
  return has_levels(format) ? v_lookup(levels->bytes[half], codes) : codes | quad_bias(format, quad);
}

// For loops that read weights once, and do little else.
INLINE void prefetch_stream(const Format format, const uint8_t *reading, const int bytes) {
  enum { SHORT_LEAD_BYTES = 1280, OLD_ZEN_LEAD_BYTES = 768 };
  if (TUNED_FOR_ZEN5)
    prefetch_in_order(reading + PREFETCH_BYTES, bytes);
  else if (TUNED_FOR_AMD && format != INT8)
    prefetch_in_order(reading + SHORT_LEAD_BYTES, bytes);
  else if (FOLDS_ROWS)
    prefetch_in_order(reading + OLD_ZEN_LEAD_BYTES, bytes);
  else
    prefetch_across_pages(reading + PREFETCH_BYTES, bytes);
}

// Runs `statement` with a constant FORMAT equal to `format`.
#define FORMAT_CASE(name, statement) \
  case name: {                       \
    const Format FORMAT = name;      \
    statement;                       \
  } break;
#define WITH_INTEGER_FORMAT(format, s)                                                  \
  switch (format) {                                                                     \
    FORMAT_CASE(INT2, s) FORMAT_CASE(INT3, s) FORMAT_CASE(INT4, s) FORMAT_CASE(INT5, s) \
    FORMAT_CASE(INT6, s) FORMAT_CASE(INT8, s) FORMAT_CASE(LUT4, s)                      \
    FORMAT_CASE(SMALL_LUT4, s)                                                          \
  }

// Finds the scales, or the offsets, of a group's runs.
typedef struct {
  RunLayout layout;
  const uint8_t *bases, *steps;
  int base_shift, step_shift;  // from an input to its base, and to its step
} RunReader;

INLINE RunReader run_reader(const Matrix *matrix, const RunLayout *layout, const uint8_t *bases, int inputs) {
  return (RunReader){*layout, bases, bases + bases_bytes(layout, inputs), __builtin_ctz(layout->base_inputs),
                     __builtin_ctz(matrix->scale_inputs)};
}

// E4M3's bits, moved to a float16's places, stand for 2^-8 of its value.
INLINE Floats load_e4m3(const uint8_t *from) {
  Halves halves = (Halves)v_load_bytes_as_shorts(from) << 7 & 0xbf80;
  return v_load_half(&halves) * 256.0f;
}

#define EACH_COLUMN_VECTOR UNROLL for (int v = 0; v < PANEL / LANES; v++)

// The value of each column, in the run that has this input. Each branch goes one way for a whole matrix.
INLINE void load_run(const RunReader *reader, ptrdiff_t input, Floats values[PANEL / LANES]) {
  const RunLayout *layout = &reader->layout;
  ptrdiff_t first = (input >> reader->base_shift) * PANEL;
  const uint8_t *bases = reader->bases;
  if (layout->format == FLOAT16)
    EACH_COLUMN_VECTOR values[v] = v_load_half(bases + (first + v * LANES) * 2);
  else if (layout->format == E8M0)
    EACH_COLUMN_VECTOR values[v] = (Floats)((Words)v_load_signed_bytes(bases + first + v * LANES) << 23 & 0x7f800000);
  else if (layout->format == BFLOAT16)
    EACH_COLUMN_VECTOR values[v] = load_narrow(bases + (first + v * LANES) * 2, BFLOAT16);
  else
    EACH_COLUMN_VECTOR values[v] = v_load(bases + (first + v * LANES) * 4);
  if (!layout->has_steps) return;

  ptrdiff_t run = input >> reader->step_shift;
  const uint8_t *steps = reader->steps;
  if (layout->step_format == INT8) {
    EACH_COLUMN_VECTOR values[v] *=
        __builtin_convertvector(v_load_signed_bytes(steps + run * PANEL + v * LANES), Floats);
  } else if (layout->step_format == INT4) {
    EACH_COLUMN_VECTOR {
      Ints pairs = v_load_signed_bytes(steps + run * HALF_PANEL + v * LANES % HALF_PANEL);
      values[v] *= __builtin_convertvector(pairs >> v * LANES / HALF_PANEL * 4 & 15, Floats);
    }
  } else {
    EACH_COLUMN_VECTOR values[v] *= load_e4m3(steps + run * PANEL + v * LANES);
  }
}

// A group's inputs in the order and the basis of the codes: `x + start` itself, or `buffer` if they had to change.
const float *arrange_inputs(const Matrix *matrix, const float *x, int start, int count, float *buffer);

// The orthonormal Hadamard transform of each `size` values, in whole vectors.
void hadamard(float *values, int count, int size);

// Takes `count` values, padded with zeros to a whole stride. `remainders` gets what rounding left over, unless it is
// NULL, and may be `values`.
void round_to_bytes(const Matrix *matrix, const float *values, int count, ByteRow *row, FixedRow *fixed,
                    float *remainders);

// As round_to_bytes and multiply_bytes, where sums_sixteenths holds.
void round_for_sixteenths(const float *values, int count, ByteRow *row, FixedRow *fixed);
void multiply_sixteenths(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows,
                         float (*sums)[PANEL]);

// As prepare_inputs and multiply_bytes, where has_long_runs holds. With an epilogue, sums start from its
// bias, and rows finish with their tiles.
void round_long_runs(const Matrix *matrix, const float *x, int first, int end, const Operand *operand, int row);
void multiply_long_runs(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows,
                        float (*sums)[PANEL], const Epilogue *epilogue);

// As multiply_panel, for an operand of bytes.
void multiply_bytes(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows, float (*sums)[PANEL],
                    DecodedGroup *decoded);

// The same, faster, for a few rows of the common forms of weights. For others it does nothing, and returns false.
bool stream_bytes(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows, float (*sums)[PANEL]);

void dequantise_integers(const Matrix *matrix, const uint8_t *group, int inputs, DecodedGroup *decoded);

// The same values for one column. `decoded` is only room to work in.
void dequantise_column(const Matrix *matrix, const uint8_t *group, int inputs, int column, DecodedGroup *decoded,
                       float *out);

void pack_integers(const PackArguments *pack, int panel, int start, int count, uint8_t *out);
