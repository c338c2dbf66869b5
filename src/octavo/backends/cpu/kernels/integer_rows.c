// Readies activations for integer weights: reordered and rotated as the weights were, and rounded to bytes.
#include "integers.h"

// The transform's steps within a vector.
INLINE Floats hadamard_lanes(Floats x, const int size) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
    Floats signs = v_select((v_lane_indices() & distance) != 0, v_splat(-1), v_splat(1));
    if (distance < size) x = v_fma(x, signs, (Floats)v_swap_lanes((Words)x, distance));
  }
  return x;
}

// The usual size, in registers. `out` may be `values`.
static void hadamard_64(const float *values, int count, float *out) {
  enum { SIZE = 64, VECTORS = SIZE / LANES };
  for (int start = 0; start < count; start += SIZE) {
    Floats x[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) x[v] = hadamard_lanes(v_load(values + start + v * LANES) * 0.125f, SIZE);
    UNROLL for (int distance = 1; distance < VECTORS; distance *= 2) {
      UNROLL for (int v = 0; v < VECTORS; v++) {
        if (v & distance) continue;
        Floats low = x[v], high = x[v + distance];
        x[v] = low + high;
        x[v + distance] = low - high;
      }
    }
    UNROLL for (int v = 0; v < VECTORS; v++) v_store(out + start + v * LANES, x[v]);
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
  if (!matrix->input_order && matrix->rotation == 64) return hadamard_64(x + start, count, buffer), buffer;
  if (count % STRIDE) memset(buffer + count / STRIDE * STRIDE, 0, STRIDE * sizeof(float));
  if (matrix->input_order)
    for (int i = 0; i < count; i++) buffer[i] = x[matrix->input_order[start + i]];
  else
    for (int i = 0; i < count; i += LANES) v_store(buffer + i, v_load_some(x + start + i, count - i));
  if (matrix->rotation > 1) hadamard(buffer, count, matrix->rotation);
  return buffer;
}

// The largest magnitude, among the sums of pairs too if asked, or infinity if any value is not finite.
INLINE float peak_of(const float *values, int count, bool of_pairs) {
  Words peaks = {0};  // The bits of magnitudes sort as they do, with NaN above infinity.
  for (int i = 0; i < count; i += LANES) {
    Floats x = v_load(values + i);
    peaks = v_max_words(peaks, (Words)v_abs(x));
    if (of_pairs) peaks = v_max_words(peaks, (Words)v_abs(x + (Floats)v_swap_lanes((Words)x, 1)));
  }
  return v_max_lanes(v_select((Floats)peaks < INFINITY, (Floats)peaks, v_splat(INFINITY)));
}

// Between two int16 halves and the number low + 65536 * high, in which form plain additions add each half.
INLINE Words join_halves(Words halves) { return halves - ((halves & 0x8000) << 1); }
INLINE uint32_t part_halves(uint32_t number) { return number + ((number & 0x8000) << 1); }

// Fills in all but the scales of a row's runs.
INLINE void sum_runs(const Matrix *matrix, int count, int length, ByteRow *row, const float *steps) {
  Format format = matrix->format;
  bool in_pairs = summing_of(matrix) == IN_PAIRS;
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
    v_store_words(plain + quad, of_zeros);
    if (folds_codes(format))
      v_store_words(folded + quad, (Words)v_dot_quads(-zeros_cross, joined, v_swap_lanes(joined, 1)));
    if (matrix->offsets.base_inputs)
      v_store_words(sums + quad, (Words)v_dot_quads((Ints){0}, (Words){0} + 0x01010101, x));
  }
  for (int run = 0, quad = 0; quad < count / QUAD; run++) {
    uint32_t start = 0, folded_start = 0, sum = 0;
    for (int end = quad + length / QUAD; quad < end; quad += 4) {
      start -= plain[quad] + plain[quad + 1] + plain[quad + 2] + plain[quad + 3];
      if (folds_codes(format)) folded_start -= folded[quad] + folded[quad + 2];
      if (matrix->offsets.base_inputs) sum += sums[quad] + sums[quad + 1] + sums[quad + 2] + sums[quad + 3];
    }
    ByteRun *own = &row->runs[run];
    uint32_t origin = format == INT4 ? own->multipliers : 0;
    own->start = in_pairs ? part_halves(start) : origin + start;
    own->folded_start = origin + folded_start;
    own->sum = (float)(int32_t)sum * steps[run];
  }
}

// Gives a run the least scale of its format's kind that is at least `share` of the largest, and returns it.
INLINE float set_scale(Format format, Summing summing, float share, ByteRun *run) {
  if (summing != IN_QUADS) {
    uint32_t multiplier = MIN((uint32_t)(share * INT16_MAX) + 1, INT16_MAX);
    run->multipliers = multiplier * 0x00010001;
    return (float)multiplier;
  }
  share = MAX(share, 0x1p-24f);
  if (format == INT4) share = ((Floats)(((Words)v_splat(share) + 0x7fffff) & 0x7f800000))[0];
  run->scale = format == INT4 ? share * ROUNDER : share;
  return share;
}

INLINE bool is_usable(float peak) { return peak > 1e-25f && peak < INFINITY; }
INLINE float row_scale(float peak, float largest) {
  return is_usable(peak) ? peak / largest : peak < INFINITY ? 0 : NAN;
}

// Rounds 4 * LANES values times `factors` to bytes.
INLINE Words round_vectors(const float *values, Floats factors) {
  Ints codes[4];
  UNROLL for (int v = 0; v < 4; v++) codes[v] = (Ints)v_fma(v_load(values + v * LANES), factors, v_splat(ROUNDER));
  return v_join_low_bytes(codes);
}

static void round_for_sixteenths(const float *values, int count, ByteRow *row, FixedRow *fixed) {
  enum { RUN = 64, ZERO = 128 };
  float peaks[GROUP / RUN], peak = 0;
  for (int run = 0; run < count / RUN; run++) {
    peaks[run] = peak_of(values + run * RUN, RUN, true);
    peak = MAX(peak, peaks[run]);
  }
  bool usable = is_usable(peak);
  float scale = row_scale(peak, largest_activation(INT8) * INT16_MAX);
  Floats signs = v_select((v_lane_indices() & QUAD) != 0, v_splat(-1), v_splat(1));
  for (int run = 0, i = 0; i < count; run++) {
    ByteRun *own = &row->runs[run];
    float step = set_scale(INT8, IN_SIXTEENTHS, usable ? peaks[run] / peak : 1, own) * scale;
    Floats factors = signs * (usable ? 1 / step : 0);
    Words sums = {0};
    UNROLL for (int end = i + RUN; i < end; i += 4 * LANES) {
      Words bytes = round_vectors(values + i, factors);
      v_store_words(row->values + i, bytes);
      sums = v_dot_byte_pairs(sums, (Words){0} + 0x01010101, bytes);
    }
    UNROLL for (int distance = LANES / 2; distance > 1; distance /= 2)
      sums = v_add_pairs(sums, v_swap_lanes(sums, distance));
    int16_t low = (int16_t)(sums[0] - sums[1]), high = (int16_t)((sums[0] >> 16) - (sums[1] >> 16));
    own->start = (uint16_t)(-ZERO / 16 * low) | (uint32_t)(-ZERO / 16 * high) << 16;
    own->sum = (float)(low + high) * step;
  }
  fixed->scale = 16 * scale;
}

// The same bytes as below, for INT8 where the whole group is one run. A sum of the codes is all that it needs besides.
static void round_long_run(const Matrix *matrix, const float *values, int count, ByteRow *row, FixedRow *fixed) {
  float peak = peak_of(values, count, false), scale = row_scale(peak, largest_activation(INT8));
  Floats factor = v_splat(is_usable(peak) ? 1 / scale : 0);
  Ints sums = {0};
  for (int i = 0; i < count; i += 4 * LANES) {
    Words bytes = round_vectors(values + i, factor);
    v_store_words(row->values + i, bytes);
    sums = v_dot_quads(sums, (Words){0} + 0x01010101, bytes);
  }
  int32_t sum = (int32_t)v_sum_lanes(__builtin_convertvector(sums, Floats));
  int32_t zero = UNSIGNED_DOT ? matrix->zero : matrix->zero - 128;
  row->runs[0] = (ByteRun){.start = (uint32_t)(-zero * sum), .scale = 1, .sum = (float)sum * scale};
  fixed->scale = scale;
}

void round_to_bytes(const Matrix *matrix, const float *values, int count, ByteRow *row, FixedRow *fixed,
                    float *remainders) {
  Summing summing = summing_of(matrix);
  if (summing == IN_SIXTEENTHS) return round_for_sixteenths(values, count, row, fixed);
  int length = run_inputs(matrix, count);
  bool is_long_run = !DOTS_BY_PAIRS && matrix->format == INT8 && length == count && count % (4 * LANES) == 0;
  if (is_long_run && !remainders) return round_long_run(matrix, values, count, row, fixed);
  float peaks[MAX_RUNS], steps[MAX_RUNS], peak = 0;
  float largest = largest_activation(matrix->format) * (summing == IN_PAIRS ? INT16_MAX : 1);
  count = ROUND_UP(count, STRIDE);
  for (int run = 0, i = 0; i < count; run++, i += length) {
    peaks[run] = peak_of(values + i, length, bounds_pairs(matrix->format));
    peak = MAX(peak, peaks[run]);
  }
  bool usable = is_usable(peak);
  fixed->scale = row_scale(peak, largest);
  for (int run = 0, i = 0; i < count; run++) {
    steps[run] = set_scale(matrix->format, summing, usable ? peaks[run] / peak : 1, &row->runs[run]) * fixed->scale;
    Floats factor = v_splat(usable ? 1 / steps[run] : 0);
    for (int end = i + length; i < end; i += LANES) {
      Floats value = v_load(values + i), rounded = v_fma(value, factor, v_splat(ROUNDER));
      LaneBytes codes = v_low_bytes((Ints)rounded);
      memcpy(row->values + i, &codes, sizeof codes);
      if (remainders) v_store(remainders + i, v_fma(ROUNDER - rounded, v_splat(steps[run]), value));
    }
  }
  sum_runs(matrix, count, length, row, steps);
}
