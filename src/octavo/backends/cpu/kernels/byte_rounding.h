// The steps of rounding activations to bytes that all kinds of ByteRow share.
#pragma once
#include "integers.h"

// Peaks are kept as the bits of magnitudes, which sort as those do, with NaN above infinity. This makes NaN infinite.
INLINE float highest_peak(Words peaks) {
  return v_max_lanes(v_select((Floats)peaks < INFINITY, (Floats)peaks, v_splat(INFINITY)));
}

// The largest magnitude, among the sums of pairs too if asked, or infinity if any value is not finite.
INLINE float peak_of(const float *values, int count, bool of_pairs) {
  Words peaks = {0};
  for (int i = 0; i < count; i += LANES) {
    Floats x = v_load(values + i);
    peaks = v_max_words(peaks, (Words)v_abs(x));
    if (of_pairs) peaks = v_max_words(peaks, (Words)v_abs(x + (Floats)v_swap_lanes((Words)x, 1)));
  }
  return highest_peak(peaks);
}

// Gives the peak of each run of `length`, and returns the largest.
INLINE float find_peaks(const float *values, int count, int length, bool of_pairs, float peaks[MAX_RUNS]) {
  float peak = 0;
  for (int run = 0; run * length < count; run++) {
    peaks[run] = peak_of(values + run * length, length, of_pairs);
    peak = MAX(peak, peaks[run]);
  }
  return peak;
}

// Gives a run the least multiplier that is at least `share` of the largest, and returns it.
INLINE float set_multiplier(float share, uint32_t largest, ByteRun *run) {
  uint32_t multiplier = MIN((uint32_t)(share * (float)largest) + 1, largest);
  run->multipliers = multiplier * 0x00010001;
  return (float)multiplier;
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
