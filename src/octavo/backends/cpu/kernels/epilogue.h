// What surrounds a product, on a panel's sums [rows][PANEL]: the bias, the activation, any residual, and the store.
#pragma once
#include "activations.h"
#include "matrix.h"

// One row times one matrix.
typedef struct {
  const float *x, *residual;
  float *out;
  int slot, block;
} Entry;

typedef struct {
  const Matrix *matrix;
  const Entry *entries;
  const float *bias;  // the panel's, or zeros
  float (*sums)[PANEL];
  int rows;
  int first, count;  // the panel's outputs
} Epilogue;

// Call it before the product, to fetch the first rows' lines meanwhile.
void begin_epilogue(const Epilogue *epilogue);

// Sets all the rows' sums to the bias.
void start_sums(const Epilogue *epilogue);

// Takes rows [start, end) in order, once their sums are whole.
void finish_rows(const Epilogue *epilogue, int start, int end);
