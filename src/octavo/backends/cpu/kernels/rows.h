// The RMS norm and rope's cos and sin, which several ops apply to a row or a head.
#pragma once
#include "vector.h"

INLINE float mean_square(const float *x, int width) {
  Floats squares = {0};
  for (int i = 0; i < width; i += LANES) {
    Floats value = v_load_some(x + i, width - i);
    squares = v_fma(value, value, squares);
  }
  return v_sum_lanes(squares) / (float)width;
}

// `out` may be `x`, and `weight` NULL.
INLINE void divide_by_rms(const float *x, const float *weight, int width, float square, float eps, float *out) {
  float scale = 1 / sqrtf(square + eps);
  for (int i = 0; i < width; i += LANES) {
    Floats value = v_load_some(x + i, width - i) * scale;
    v_store_some(out + i, weight ? value * v_load_some(weight + i, width - i) : value, width - i);
  }
}

INLINE void rms_normalise(const float *x, const float *weight, int width, float eps, float *out) {
  divide_by_rms(x, weight, width, mean_square(x, width), eps, out);
}

// Rope on the first 2 * `pairs` columns, whose halves hold the pairs. `cos_sin` has the cosines, and then the sines.
INLINE void rotate_halves(float *head, int pairs, const float *cos_sin) {
  for (int i = 0; i < pairs; i += LANES) {
    int left = pairs - i;
    Floats cosine = v_load_some(cos_sin + i, left);
    Floats sine = v_load_some(cos_sin + pairs + i, left);
    Floats low = v_load_some(head + i, left);
    Floats high = v_load_some(head + pairs + i, left);
    v_store_some(head + i, v_fma(low, cosine, -high * sine), left);
    v_store_some(head + pairs + i, v_fma(high, cosine, low * sine), left);
  }
}

// `out` may be `x`.
INLINE void multiply_by(const float *x, const float *factors, int width, float *out) {
  for (int i = 0; i < width; i += LANES)
    v_store_some(out + i, v_load_some(x + i, width - i) * v_load_some(factors + i, width - i), width - i);
}

// One pair's cosine, and its sine `pairs` further on.
INLINE void pair_cos_sin(int position, float inverse_frequency, float magnitude, float *out, int pairs) {
  float angle = (float)position * inverse_frequency;
  out[0] = cosf(angle) * magnitude;
  out[pairs] = sinf(angle) * magnitude;
}

// Rope's cosines at a position, and then its sines.
INLINE void compute_cos_sin(int position, const float *inverse_frequencies, int pairs, float magnitude, float *out) {
  for (int i = 0; i < pairs; i++) pair_cos_sin(position, inverse_frequencies[i], magnitude, out + i, pairs);
}
