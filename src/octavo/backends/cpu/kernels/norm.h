#pragma once
#include "vector.h"

// `out` may be `x`.
INLINE void rms_normalise(const float *x, const float *weight, int width, float eps, float *out) {
  Floats squares = {0};
  for (int i = 0; i < width; i += LANES) {
    Floats value = v_load_some(x + i, width - i);
    squares = v_fma(value, value, squares);
  }
  float scale = 1 / sqrtf(v_sum_lanes(squares) / (float)width + eps);
  for (int i = 0; i < width; i += LANES)
    v_store_some(out + i, v_load_some(x + i, width - i) * scale * v_load_some(weight + i, width - i), width - i);
}
