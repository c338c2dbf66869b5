// The thin vector layer that all kernels are written over: the compiler's vector types, plus the few operations that
// each instruction set spells differently. Sources are built with -ffp-contract=off, so only v_fma ever fuses.
//
// An instruction set's header defines:
//   LANES, TILE_ROWS, ACCUMULATORS   floats in a vector; how many rows (M) of a tile, and sums, fit the registers
//   v_fma, v_max, v_any              a * b + c;  a > b ? a : b;  whether a comparison held in any lane
//   v_load_half, v_store_half        float16 in memory, rounded to nearest even
//   v_dot_pairs                      sum + the two int16 products in each lane
//   v_dot_quads                      sum + the four byte products in each lane. The first bytes are unsigned where
//                                    UNSIGNED_DOT is true and else signed; the second are signed, and never -128
//   v_lookup, v_multiply_bytes       a 16-byte table; the two uint8 x int8 products in each 16-bit half, added
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#ifdef __clang__
#define UNROLL _Pragma("unroll")
#define UNROLL_ALL UNROLL
#else
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_ALL _Pragma("GCC unroll 256")
#endif

#if defined(GENERIC_LANES)
#define LANES GENERIC_LANES
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

// These choose how to prefetch, and change no result.
#ifndef TUNED_FOR_AMD
#define TUNED_FOR_AMD false
#endif
#define TUNED_FOR_ZEN5 (TUNED_FOR_AMD && LANES == 16)

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef int8_t LaneBytes __attribute__((vector_size(LANES)));

INLINE Words v_load_words(const void *from) {
  Words value;
  memcpy(&value, from, sizeof value);
  return value;
}
INLINE void v_store_words(void *to, Words value) { memcpy(to, &value, sizeof value); }
INLINE Floats v_load(const void *from) { return (Floats)v_load_words(from); }
INLINE void v_store(void *to, Floats value) { v_store_words(to, (Words)value); }
INLINE Floats v_splat(float value) { return value - (Floats){0}; }  // adding zero would lose -0 and cost an addition
INLINE Floats v_select(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }

#if defined(GENERIC_LANES)
#include "vector_generic.h"
#elif defined(__AVX2__)
#include "vector_x86.h"
#elif defined(__aarch64__)
#include "vector_neon.h"
#else
#error "Define GENERIC_LANES for this processor"
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

// Runs `statement` with a constant TILE_M equal to `rows`, so that each size of tile gets its own unrolled code.
#define M_CASE(n, statement) \
  case n:                    \
    if (n <= TILE_ROWS) {    \
      enum { TILE_M = n };   \
      statement;             \
    }                        \
    break;
#define WITH_TILE_M(rows, s)                                                         \
  switch (rows) {                                                                    \
    M_CASE(1, s) M_CASE(2, s) M_CASE(3, s) M_CASE(4, s) M_CASE(5, s) M_CASE(6, s)    \
    M_CASE(7, s) M_CASE(8, s) M_CASE(9, s) M_CASE(10, s) M_CASE(11, s) M_CASE(12, s) \
  }

// A literal, so that the compiler works out the shuffles and masks that follow from it. From an array it does not.
INLINE Ints v_lane_indices(void) {
#if LANES == 16
  return (Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#elif LANES == 8
  return (Ints){0, 1, 2, 3, 4, 5, 6, 7};
#else
  return (Ints){0, 1, 2, 3};
#endif
}

INLINE Words v_splat_word(const void *from) {
  uint32_t word;
  memcpy(&word, from, sizeof word);
  return (Words){0} + word;
}

// Lane i takes the value of lane i ^ distance.
INLINE Words v_swap_lanes(Words x, const int distance) {
#ifdef __clang__
  Words swapped;
  UNROLL for (int lane = 0; lane < LANES; lane++) swapped[lane] = x[lane ^ distance];
  return swapped;
#else
  return __builtin_shuffle(x, v_lane_indices() ^ distance);
#endif
}

// The even lanes of a and then of b, or with `first` 1 the odd ones.
INLINE Words v_alternate_lanes(Words a, Words b, const int first) {
#ifdef __clang__
  Words picked;
  UNROLL for (int lane = 0; lane < LANES; lane++) picked[lane] = (lane < LANES / 2 ? a : b)[(2 * lane + first) % LANES];
  return picked;
#else
  return __builtin_shuffle(a, b, 2 * v_lane_indices() + first);
#endif
}

// Sums and differences of each 16-bit half, and sums of each byte, that wrap around.
INLINE Words v_add_pairs(Words a, Words b) {
  typedef uint16_t Pairs __attribute__((vector_size(sizeof(Words))));
  return (Words)((Pairs)a + (Pairs)b);
}

INLINE Words v_subtract_pairs(Words a, Words b) {
  typedef uint16_t Pairs __attribute__((vector_size(sizeof(Words))));
  return (Words)((Pairs)a - (Pairs)b);
}

INLINE Words v_add_quads(Words a, Words b) {
  typedef uint8_t Quads __attribute__((vector_size(sizeof(Words))));
  return (Words)((Quads)a + (Quads)b);
}

// The bits of `mask` in each byte, after a shift to the right, or to the left if it is negative.
#ifndef SHIFTS_BYTES
INLINE Words v_byte_field(Words x, const int shift, const uint8_t mask) {
  return (shift < 0 ? x << -shift : x >> shift) & mask * 0x01010101u;
}
#endif

// The two steps of v_dot_quads, for where it takes two: to sums in int16, and from those to int32. v_dot_codes
// takes just those two, for unsigned bytes in `a` and sums of two that are known to fit.
#ifndef DOTS_BY_PAIRS
#define DOTS_BY_PAIRS false
INLINE Words v_dot_byte_pairs(Words sum, Words a, Words b) { return v_add_pairs(sum, v_multiply_bytes(a, b)); }
INLINE Ints v_multiply_pairs(Words a, Words b) { return v_dot_pairs((Ints){0}, a, b); }
INLINE Ints v_dot_codes(Ints sum, Words a, Words b) { return v_dot_quads(sum, a, b); }
#endif

// Loads up to `count` floats, and zeros after them.
INLINE Floats v_load_some(const float *from, int count) {
  if (count >= LANES) return v_load(from);
  Floats value = {0};
  memcpy(&value, from, count * sizeof(float));
  return value;
}

INLINE void v_store_some(float *to, Floats value, int count) {
  if (count >= LANES)
    v_store(to, value);
  else
    memcpy(to, &value, count * sizeof(float));
}

INLINE Floats v_abs(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

INLINE Words v_max_words(Words a, Words b) {
  Words larger;
  UNROLL for (int lane = 0; lane < LANES; lane++) larger[lane] = MAX(a[lane], b[lane]);
  return larger;
}

// Each word holds two bfloat16 values.
INLINE Floats v_low_bfloat(Words pairs) { return (Floats)(pairs << 16); }
INLINE Floats v_high_bfloat(Words pairs) { return (Floats)(pairs & 0xffff0000); }

INLINE float v_sum_lanes(Floats x) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2) x += (Floats)v_swap_lanes((Words)x, distance);
  return x[0];
}

INLINE uint32_t v_sum_words(Words x) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2) x += v_swap_lanes(x, distance);
  return x[0];
}

INLINE float v_max_lanes(Floats x) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2) x = v_max(x, (Floats)v_swap_lanes((Words)x, distance));
  return x[0];
}

// Adding this to a float below 2^22 rounds it to the nearest integer, which lands in the low bits.
#define ROUNDER 0x1.8p23f

INLINE Shorts v_round_to_shorts(Floats x) { return __builtin_convertvector((Ints)(x + ROUNDER), Shorts); }

// Words cut to their low bytes, and signed bytes extended: LANES of them to int16 or to int32, or twice as many to
// pairs of int16. GCC makes slow work of the generic forms on x86, whose header has its own.
#ifndef CONVERTS_BYTES
INLINE LaneBytes v_low_bytes(Ints x) { return __builtin_convertvector(x, LaneBytes); }

INLINE Shorts v_load_bytes_as_shorts(const void *from) {
  LaneBytes bytes;
  memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Shorts);
}

INLINE Ints v_load_signed_bytes(const void *from) {
  return __builtin_convertvector(v_load_bytes_as_shorts(from), Ints);
}

INLINE Words v_load_byte_pairs(const void *from) {
  int8_t __attribute__((vector_size(2 * LANES))) bytes;
  memcpy(&bytes, from, sizeof bytes);
  return (Words) __builtin_convertvector(bytes, int16_t __attribute__((vector_size(4 * LANES))));
}
#endif

// The low halves of two vectors' words, and the low bytes of four vectors', in order.
#ifndef JOINS_BYTES
INLINE Words v_join_low_halves(Ints first, Ints second) {
  Shorts parts[2] = {__builtin_convertvector(first, Shorts), __builtin_convertvector(second, Shorts)};
  return v_load_words(parts);
}

INLINE Words v_join_low_bytes(const Ints words[4]) {
  LaneBytes parts[4];
  UNROLL for (int v = 0; v < 4; v++) parts[v] = v_low_bytes(words[v]);
  return v_load_words(parts);
}
#endif

// x - floor(x), and value * 2^floor(x), for x from -126 to 127. Both may take a whole x as the top of the step below.
#ifndef SCALES_BY_TWOS
INLINE Floats v_fraction(Floats x) { return x - (x - 0.5f + ROUNDER - ROUNDER); }
INLINE Floats v_scale(Floats value, Floats x) { return value * (Floats)(((Words)(x - 0.5f + ROUNDER) + 127) << 23); }
#endif

// Horner's rule, from the highest power down.
#define V_POLYNOMIAL(x, ...) v_polynomial(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / 4)
INLINE Floats v_polynomial(Floats x, const float *terms, const int count) {
  Floats sum = v_splat(terms[0]);
  UNROLL for (int i = 1; i < count; i++) sum = v_fma(sum, x, v_splat(terms[i]));
  return sum;
}

// 2^x to about two ulps, for x from -126 to 127. It is shorter than v_exp, for callers that can fold in the logarithm.
INLINE Floats v_exp2(Floats x) {
  return v_scale(V_POLYNOMIAL(v_fraction(x), 0.001867154f, 0.0090169795f, 0.05579995f, 0.24016444f, 0.6931513f, 1), x);
}

// exp(x) to about two ulps: 0 below -87, and held at exp(88) above 88. NaN stays NaN.
INLINE Floats v_exp(Floats x) {
  x = v_select(x > 88.0f, v_splat(88.0f), x);
  Floats rounded = v_fma(x, v_splat(1.44269504f), v_splat(ROUNDER));
  Floats twos = rounded - ROUNDER;
  Floats rest = v_fma(twos, v_splat(-0.693359375f), x);  // ln 2 in two parts, the first of them short
  rest = v_fma(twos, v_splat(2.12194440e-4f), rest);
  Floats series = v_splat(1.0f / 720);
  const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  UNROLL for (int i = 0; i < 6; i++) series = v_fma(series, rest, v_splat(terms[i]));
  Floats power = (Floats)(((Words)rounded + 127) << 23);
  return v_select(x < -87.0f, v_splat(0.0f), series * power);
}
