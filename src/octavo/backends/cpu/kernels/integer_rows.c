// Readies activations for integer weights: reordered and rotated as the weights were, and rounded to bytes.
#include "byte_rounding.h"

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

// Between two int16 halves and the number low + 65536 * high, in which form plain additions add each half.
INLINE Words join_halves(Words halves) { return halves - ((halves & 0x8000) << 1); }
INLINE uint32_t part_halves(uint32_t number) { return number + ((number & 0x8000) << 1); }

// Fills in all but the scales of a row's runs.
INLINE void sum_runs(const Matrix *matrix, int count, int length, ByteRow *row, const float *steps) {
  Format format = matrix->format;
  bool in_pairs = sums_in_pairs(matrix);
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
INLINE float set_scale(Format format, bool in_pairs, float share, ByteRun *run) {
  if (in_pairs) return set_multiplier(share, INT16_MAX, run);
  share = MAX(share, 0x1p-24f);
  if (format == INT4) share = ((Floats)(((Words)v_splat(share) + 0x7fffff) & 0x7f800000))[0];
  run->scale = format == INT4 ? share * ROUNDER : share;
  return share;
}

// The same bytes as below, for INT8 where the whole group is one run. A sum of the codes is all that it needs besides.
static void round_long_run(const Matrix *matrix, const float *values, int count, ByteRow *row, FixedRow *fixed) {
  float peak = peak_of(values, count, false), scale = row_scale(peak, 127);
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
  if (sums_sixteenths(matrix)) return round_for_sixteenths(values, count, row, fixed);
  int length = run_inputs(matrix, count);
  bool is_long_run = !DOTS_BY_PAIRS && matrix->format == INT8 && length == count && count % (4 * LANES) == 0;
  if (is_long_run && !remainders) return round_long_run(matrix, values, count, row, fixed);
  Format format = matrix->format;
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
  for (int run = 0, i = 0; i < count; run++) {
    Floats factor = v_splat(factors[run]);
    int end = i + length;
    for (; !remainders && i + 4 * LANES <= end; i += 4 * LANES)
      v_store_words(row->values + i, round_vectors(values + i, factor));
    for (; i < end; i += LANES) {
      Floats value = v_load(values + i), rounded = v_fma(value, factor, v_splat(ROUNDER));
      LaneBytes codes = v_low_bytes((Ints)rounded);
      memcpy(row->values + i, &codes, sizeof codes);
      if (remainders) v_store(remainders + i, v_fma(ROUNDER - rounded, v_splat(steps[run]), value));
    }
  }
  sum_runs(matrix, count, length, row, steps);
}
