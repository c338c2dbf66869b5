// Softmaxes computed in parts, which all attention kernels merge in the same way.
#pragma once
#include "vector.h"

// A softmax over part of the context: its largest score, the sum of its weights, and the weighted sum of its values.
// A sum of 0 means that the part was empty.
typedef struct {
  float peak, sum;
} Softmax;

// A stored partial: the values, padded to whole vectors, and its Softmax at the very end.
INLINE int partial_floats(int dim) { return ROUND_UP(dim, 16) + 16; }
INLINE Softmax *softmax_of(float *partial, int floats) { return (Softmax *)(partial + floats) - 1; }

static void merge(Softmax *total, float *total_values, Softmax part, const float *values, int dim) {
  if (part.sum == 0) return;
  if (total->sum == 0) {
    *total = part;
    for (int i = 0; i < dim; i += LANES) v_store(total_values + i, v_load(values + i));
    return;
  }
  float peak = MAX(total->peak, part.peak);
  Floats factors = v_exp((Floats){total->peak - peak, part.peak - peak});
  *total = (Softmax){peak, total->sum * factors[0] + part.sum * factors[1]};
  for (int i = 0; i < dim; i += LANES)
    v_store(total_values + i, v_fma(v_load(total_values + i), v_splat(factors[0]), v_load(values + i) * factors[1]));
}

static void write_mean(Softmax total, const float *values, int dim, float *out) {
  float inverse = 1 / total.sum;
  for (int i = 0; i < dim; i += LANES) v_store_some(out + i, v_load(values + i) * inverse, dim - i);
}
