// How AVX-512 multiplies bytes where it lacks VNNI, in plain C. Given to the generic build of 16 lanes, this takes it
// through that variant's code.
#pragma once
#define _GNU_SOURCE  // for system.h, which comes too late to ask
#include "vector.h"

#undef UNSIGNED_DOT
#define UNSIGNED_DOT false
#undef DOTS_BY_PAIRS
#define DOTS_BY_PAIRS true

// vpmaddubsw, whose sums of two products saturate.
static inline Words model_multiply_bytes(Words unsigned_bytes, Words signed_bytes) {
  const uint8_t *a = (const uint8_t *)&unsigned_bytes;
  const int8_t *b = (const int8_t *)&signed_bytes;
  int16_t sums[2 * LANES];
  for (int i = 0; i < 2 * LANES; i++) {
    int sum = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
    sums[i] = (int16_t)MAX(INT16_MIN, MIN(sum, INT16_MAX));
  }
  return v_load_words(sums);
}

static inline Ints model_dot_codes(Ints sum, Words a, Words b) {
  return v_dot_pairs(sum, model_multiply_bytes(a, b), (Words){0} + 0x00010001);
}

static inline Ints model_dot_quads(Ints sum, Words a, Words b) {
  typedef int8_t Bytes __attribute__((vector_size(sizeof(Words))));
  Bytes negative = (Bytes)a < 0;
  return model_dot_codes(sum, (Words)(((Bytes)a ^ negative) - negative), (Words)(((Bytes)b ^ negative) - negative));
}

#define v_multiply_bytes model_multiply_bytes
#define v_dot_byte_pairs(sum, a, b) v_add_pairs(sum, model_multiply_bytes(a, b))
#define v_dot_codes model_dot_codes
#define v_dot_quads model_dot_quads
#define v_in_order(x) (x)
