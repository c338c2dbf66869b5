// The orthonormal Hadamard transform, which rotates weights and their inputs alike.
#pragma once
#include "vector.h"

enum { ROTATION = 64, ROTATED_VECTORS = ROTATION / LANES };

// The transform's steps within a vector.
INLINE Floats hadamard_lanes(Floats x, const int size) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
    Floats signs = v_select((v_lane_indices() & distance) != 0, v_splat(-1), v_splat(1));
    if (distance < size) x = v_fma(x, signs, (Floats)v_swap_lanes((Words)x, distance));
  }
  return x;
}

// The usual size, in registers.
INLINE void rotate_64(const float *values, Floats x[ROTATED_VECTORS]) {
  UNROLL for (int v = 0; v < ROTATED_VECTORS; v++) x[v] = hadamard_lanes(v_load(values + v * LANES) * 0.125f, ROTATION);
  UNROLL for (int distance = 1; distance < ROTATED_VECTORS; distance *= 2) {
    UNROLL for (int v = 0; v < ROTATED_VECTORS; v++) {
      if (v & distance) continue;
      Floats low = x[v], high = x[v + distance];
      x[v] = low + high;
      x[v + distance] = low - high;
    }
  }
}
