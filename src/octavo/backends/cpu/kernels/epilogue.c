// See epilogue.h. Each activation function has a loop of its own.
#include "epilogue.h"

enum { ROWS_AHEAD = 16 };

// Rows lie too far apart for the hardware prefetcher, and are often still in another core's cache.
INLINE void prefetch_row(const Entry *entry, int first, int count) {
  for (int c = first; c < first + count; c += LINE / sizeof(float)) {
    __builtin_prefetch(entry->out + c, 1);
    if (entry->residual) __builtin_prefetch(entry->residual + c);
  }
}

void begin_epilogue(const Epilogue *epilogue) {
  for (int row = 0; row < MIN(epilogue->rows, ROWS_AHEAD); row++)
    prefetch_row(&epilogue->entries[row], epilogue->first, epilogue->count);
}

INLINE void finish_as(const Epilogue epilogue, int start, int end, const ActivationFunction function,
                      const bool gated) {
  const Activation activation = epilogue.matrix->activation;
  const int width = gated ? HALF_PANEL : PANEL;
  for (int row = start; row < end; row++) {
    const Entry entry = epilogue.entries[row];
    float *sums = epilogue.sums[row];
    if (row + ROWS_AHEAD < epilogue.rows) prefetch_row(&epilogue.entries[row + ROWS_AHEAD], epilogue.first, width);
    UNROLL for (int c = 0; c < width; c += LANES) {
      Floats value = gated ? v_gate(v_load(sums + c), v_load(sums + HALF_PANEL + c), function, &activation)
                           : v_activate(v_load(sums + c), function, activation.alpha);
      if (epilogue.count < width) {
        v_store(sums + c, value);
        continue;
      }
      if (entry.residual) value += v_load(entry.residual + epilogue.first + c);
      v_store(entry.out + epilogue.first + c, value);
    }
  }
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
      finish_as(*epilogue, start, end, name, true); \
    else                                            \
      finish_as(*epilogue, start, end, name, false); \
    break;

void finish_rows(const Epilogue *epilogue, int start, int end) {
  switch ((ActivationFunction)epilogue->matrix->activation.function) {
    FUNCTION_CASE(IDENTITY) FUNCTION_CASE(SILU) FUNCTION_CASE(GELU) FUNCTION_CASE(GELU_TANH)
    FUNCTION_CASE(RELU) FUNCTION_CASE(RELU2) FUNCTION_CASE(TANH)
  }
  if (epilogue->count < panel_outputs(epilogue->matrix)) store_tails(epilogue, start, end);
}
