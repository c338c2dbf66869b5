// Readies activations for integer weights: reordered and rotated as the weights were, and rounded to bytes.
#include "byte_rounding.h"
#include "hadamard.h"

static void hadamard_64(const float *values, int count, float *out) {
  for (int start = 0; start < count; start += ROTATION) {
    Floats x[ROTATED_VECTORS];
    rotate_64(values + start, x);
    UNROLL for (int v = 0; v < ROTATED_VECTORS; v++) v_store(out + start + v * LANES, x[v]);
  }
}

void hadamard(float *values, int count, int size) {
  float norm = 1 / sqrtf((float)size);
  for (int i = 0; i < count; i += LANES) v_store(values + i, hadamard_lanes(v_load(values + i) * norm, size));
  for (int distance = LANES; distance < size; distance *= 2) {
    for (int pair = 0; pair < count / 2; pair += LANES) {
      float *low = values + pair + (pair & -distance);
      float *high = low + distance;
      Floats a = v_load(low), b = v_load(high);
      v_store(low, a + b);
      v_store(high, a - b);
    }
  }
}

const float *arrange_inputs(const Matrix *matrix, const float *x, int start, int count, float *buffer) {
  if (!matrix->input_order && matrix->rotation <= 1 && count % STRIDE == 0) return x + start;
  if (!matrix->input_order && matrix->rotation == ROTATION) return hadamard_64(x + start, count, buffer), buffer;
  if (count % STRIDE) memset(buffer + count / STRIDE * STRIDE, 0, STRIDE * sizeof(float));
  if (matrix->input_order)
    for (int i = 0; i < count; i++) buffer[i] = x[matrix->input_order[start + i]];
  else
    for (int i = 0; i < count; i += LANES) v_store(buffer + i, v_load_some(x + start + i, count - i));
  if (matrix->rotation > 1) hadamard(buffer, count, matrix->rotation);
  return buffer;
}

// Between two int16 halves and the number low + 65536 * high, in which form plain additions add each half.
INLINE Words join_halves(Words halves) { return halves - ((halves & 0x8000) << 1); }
INLINE uint32_t part_halves(uint32_t number) { return number + ((number & 0x8000) << 1); }

// Gives each lane the sum of those that are in one run of `quads` with it, and a multiple of `first` lanes away.
INLINE Words sum_quads(Words x, const int first, int quads) {
  UNROLL for (int distance = first; distance < LANES; distance *= 2)
    if (distance < quads) x += v_swap_lanes(x, distance);
  return x;
}

// Fills in all but the scales of a row's runs.
INLINE void sum_runs(const Matrix *matrix, Format format, int count, int length, ByteRow *row, const float *steps) {
  const bool in_pairs = sums_in_pairs(matrix), has_offsets = matrix->offsets.base_inputs;
  const int quads = length / QUAD;
  uint32_t zero = code_byte(format, matrix->zero) * 0x01010101u;
  uint32_t biased = zero | quad_bias(format, 0);
  Words is_even = (Words)((v_lane_indices() & 1) == 0);
  Words zeros = (is_even & biased) | (~is_even & zero);
  Ints zeros_cross = v_dot_quads((Ints){0}, zeros, v_swap_lanes(zeros, 1));
  uint32_t plain[GROUP / QUAD], folded[GROUP / QUAD], sums[GROUP / QUAD];
  for (int quad = 0; quad < count / QUAD; quad += LANES) {
    Words x = v_load_words(row->values + QUAD * quad);
    Words joined = v_add_quads(zeros, v_swap_lanes(x, 1));
    Words of_zeros = in_pairs ? join_halves(v_multiply_bytes(zeros, x)) : (Words)v_dot_codes((Ints){0}, zeros, x);
    v_store_words(plain + quad, sum_quads(of_zeros, 1, quads));
    if (folds_codes(format)) {
      Words crosses = (Words)v_dot_quads(-zeros_cross, joined, v_swap_lanes(joined, 1));
      v_store_words(folded + quad, sum_quads(crosses, 2, quads));
    }
    if (has_offsets)
      v_store_words(sums + quad, sum_quads((Words)v_dot_quads((Ints){0}, (Words){0} + 0x01010101, x), 1, quads));
  }
  for (int run = 0; run * length < count; run++) {
    uint32_t start = 0, folded_start = 0, sum = 0;
    for (int quad = 0; quad < quads; quad += LANES) {
      start -= plain[run * quads + quad];
      if (folds_codes(format)) folded_start -= folded[run * quads + quad];
      if (has_offsets) sum += sums[run * quads + quad];
    }
    ByteRun *own = &row->runs[run];
    uint32_t origin = format == INT4 ? own->multipliers : 0;
    own->start = in_pairs ? part_halves(start) : origin + start;
    own->folded_start = origin + folded_start;
    own->sum = (float)(int32_t)sum * steps[run];
  }
}

// Gives a run the least scale of its format's kind that is at least `share` of the largest, and returns it.
INLINE float set_scale(Format format, bool in_pairs, float share, ByteRun *run) {
  if (in_pairs) return set_multiplier(share, INT16_MAX, run);
  share = MAX(share, 0x1p-24f);
  if (format == INT4) share = ((Floats)(((Words)v_splat(share) + 0x7fffff) & 0x7f800000))[0];
  run->scale = format == INT4 ? share * ROUNDER : share;
  return share;
}

INLINE void round_runs(const Matrix *matrix, Format format, int length, const float *values, int count, ByteRow *row,
                       FixedRow *fixed, float *remainders) {
  bool in_pairs = sums_in_pairs(matrix), bounds_pairs = DOTS_BY_PAIRS && (fills_bytes(format) || folds_rows(matrix));
  float largest = !bounds_pairs ? 127 : fills_bytes(format) ? LARGEST_PAIR : folded_limit(format);
  if (folds_codes(format)) largest = FOLD_BIAS;
  count = ROUND_UP(count, STRIDE);
  float peaks[MAX_RUNS], steps[MAX_RUNS], peak = find_peaks(values, count, length, bounds_pairs, peaks);
  bool usable = is_usable(peak);
  fixed->scale = row_scale(peak, in_pairs ? largest * INT16_MAX : largest);
  float factors[MAX_RUNS];  // in a loop of their own, where the runs' divisions overlap
  for (int run = 0; run * length < count; run++) {
    steps[run] = set_scale(format, in_pairs, usable ? peaks[run] / peak : 1, &row->runs[run]) * fixed->scale;
    factors[run] = usable ? 1 / steps[run] : 0;
  }
  // Whole vectors of codes where it can, which sum_runs reads back without waiting for their lines to arrive.
  int i = 0, run_shift = 32 - __builtin_clz(length - 1);
  for (; !remainders && i + 4 * LANES <= count; i += 4 * LANES) {
    Ints codes[4];
    UNROLL for (int v = 0, at = i; v < 4; v++, at += LANES)
      codes[v] = (Ints)v_fma(v_load(values + at), v_splat(factors[at >> run_shift]), v_splat(ROUNDER));
    v_store_words(row->values + i, v_join_low_bytes(codes));
  }
  for (; i < count; i += LANES) {
    Floats value = v_load(values + i), rounded = v_fma(value, v_splat(factors[i >> run_shift]), v_splat(ROUNDER));
    LaneBytes codes = v_low_bytes((Ints)rounded);
    memcpy(row->values + i, &codes, sizeof codes);
    if (remainders) v_store(remainders + i, v_fma(ROUNDER - rounded, v_splat(steps[i >> run_shift]), value));
  }
  sum_runs(matrix, format, count, length, row, steps);
}

void round_to_bytes(const Matrix *matrix, const float *values, int count, ByteRow *row, FixedRow *fixed,
                    float *remainders) {
  if (sums_sixteenths(matrix)) return round_for_sixteenths(values, count, row, fixed);
  int length = run_inputs(matrix, count);
  // The commonest kind gets a copy with constants, and so without short loops.
  if (matrix->format == INT4 && length == 32 && !remainders)
    round_runs(matrix, INT4, 32, values, count, row, fixed, NULL);
  else
    round_runs(matrix, matrix->format, length, values, count, row, fixed, remainders);
}
