// See epilogue.h. Each activation function has a loop of its own.
#include "epilogue.h"

#include <stddef.h>

enum { ROWS_AHEAD = 16 };

// Rows lie too far apart for the hardware prefetcher, and are often still in another core's cache.
INLINE void prefetch_row(const Entry *entry, ptrdiff_t first, const int width, const bool has_residual) {
  UNROLL for (int c = 0; c < width; c += LINE / sizeof(float)) {
    __builtin_prefetch(entry->out + first + c, 1);
    if (has_residual) __builtin_prefetch(entry->residual + first + c);
  }
}

void begin_epilogue(const Epilogue *epilogue) {
  for (int row = 0; row < MIN(epilogue->rows, ROWS_AHEAD); row++) {
    const Entry *entry = &epilogue->entries[row];
    prefetch_row(entry, epilogue->first, HALF_PANEL, entry->residual);
    if (!epilogue->matrix->gated) prefetch_row(entry, epilogue->first + HALF_PANEL, HALF_PANEL, entry->residual);
  }
}

void start_sums(const Epilogue *epilogue) {
  float(*sums)[PANEL] = epilogue->sums;
  Floats bias[PANEL / LANES];
  UNROLL for (int v = 0; v < PANEL / LANES; v++) bias[v] = v_load(epilogue->bias + v * LANES);
  for (int row = 0, rows = epilogue->rows; row < rows; row++)
    UNROLL for (int v = 0; v < PANEL / LANES; v++) v_store(sums[row] + v * LANES, bias[v]);
}

typedef enum { STORES, ADDS_RESIDUAL, LEAVES_IN_SUMS } Ending;

INLINE void finish_as(const Epilogue epilogue, int start, int end, const ActivationFunction function, const bool gated,
                      const Ending ending) {
  const Activation activation = epilogue.matrix->activation;
  const int width = gated ? HALF_PANEL : PANEL;
  const ptrdiff_t first = epilogue.first;
  const Entry *entry = epilogue.entries + start, *prefetch_end = epilogue.entries + MAX(0, epilogue.rows - ROWS_AHEAD);
  for (float *sums = epilogue.sums[start]; entry < epilogue.entries + end; entry++, sums += PANEL) {
    const float *residual = entry->residual;
    float *out = ending == LEAVES_IN_SUMS ? sums : entry->out + first;
    if (entry < prefetch_end) prefetch_row(entry + ROWS_AHEAD, first, width, ending == ADDS_RESIDUAL);
    UNROLL for (int c = 0; c < width; c += LANES) {
      Floats value = gated ? v_gate(v_load(sums + c), v_load(sums + HALF_PANEL + c), function, &activation)
                           : v_activate(v_load(sums + c), function, activation.alpha);
      v_store(out + c, ending == ADDS_RESIDUAL ? value + v_load(residual + first + c) : value);
    }
  }
}

INLINE void finish_with(const Epilogue *epilogue, int start, int end, const ActivationFunction function,
                        const bool gated) {
  if (epilogue->count < panel_outputs(epilogue->matrix))
    finish_as(*epilogue, start, end, function, gated, LEAVES_IN_SUMS);
  else if (epilogue->entries->residual)
    finish_as(*epilogue, start, end, function, gated, ADDS_RESIDUAL);
  else
    finish_as(*epilogue, start, end, function, gated, STORES);
}

// Of a matrix's last panel, if it is not whole. finish_as has left the activations in the sums.
static void store_tails(const Epilogue *epilogue, int start, int end) {
  for (int row = start; row < end; row++) {
    const Entry *entry = &epilogue->entries[row];
    for (int c = 0, at = epilogue->first; c < epilogue->count; c++, at++)
      entry->out[at] = entry->residual ? epilogue->sums[row][c] + entry->residual[at] : epilogue->sums[row][c];
  }
}

#define FUNCTION_CASE(name)                         \
  case name:                                        \
    if (epilogue->matrix->gated)                    \
      finish_with(epilogue, start, end, name, true); \
    else                                            \
      finish_with(epilogue, start, end, name, false); \
    break;

void finish_rows(const Epilogue *epilogue, int start, int end) {
  switch ((ActivationFunction)epilogue->matrix->activation.function) {
    FUNCTION_CASE(IDENTITY) FUNCTION_CASE(SILU) FUNCTION_CASE(GELU) FUNCTION_CASE(GELU_TANH)
    FUNCTION_CASE(RELU) FUNCTION_CASE(RELU2) FUNCTION_CASE(TANH)
  }
  if (epilogue->count < panel_outputs(epilogue->matrix)) store_tails(epilogue, start, end);
}
