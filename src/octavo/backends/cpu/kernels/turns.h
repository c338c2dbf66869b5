#pragma once
#include "vector.h"

// Rope's cosines at a position, and then its sines.
INLINE void compute_turns(int position, const float *inverse_frequencies, int pairs, float magnitude, float *out) {
  for (int i = 0; i < pairs; i++) {
    float angle = (float)position * inverse_frequencies[i];
    out[i] = cosf(angle) * magnitude;
    out[pairs + i] = sinf(angle) * magnitude;
  }
}
