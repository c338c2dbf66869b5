// vector.h for any little-endian processor. With 16 lanes it runs AVX-512's tiles on machines that lack them.
#pragma once

enum { TILE_ROWS = LANES == 16 ? 12 : 4, ACCUMULATORS = 2 * TILE_ROWS };

// Rounds twice: without hardware for it, a true fused multiply-add would be a library call.
INLINE Floats v_fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats v_max(Floats a, Floats b) { return v_select(a > b, a, b); }

INLINE bool v_any(Ints mask) {
  int32_t any = 0;
  for (int i = 0; i < LANES; i++) any |= mask[i];
  return any;
}

INLINE Floats v_load_half(const void *from) {
  Halves halves;
  memcpy(&halves, from, sizeof halves);
  Words bits = __builtin_convertvector(halves, Words);
  Ints magnitude = (Ints)(bits & 0x7fff);
  Floats normal = (Floats)((magnitude << 13) + ((127 - 15) << 23));
  Floats value = v_select(magnitude < 0x400, __builtin_convertvector(magnitude, Floats) * 0x1p-24f, normal);
  Words infinite = (Words)(magnitude >= 0x7c00) & 0x7f800000;
  return (Floats)((Words)value | infinite | (bits & 0x8000) << 16);
}

// For values that are NaN or within float16's range.
INLINE void v_store_half(void *to, Floats value) {
  Words magnitude = (Words)value & 0x7fffffff;
  Words normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  Words subnormal = (Words)((Floats)magnitude + 0.5f);  // 0.5 has float16's smallest step as its last bit
  Words bits = (Words)v_select((Floats)magnitude < 0x1p-14f, (Floats)subnormal, (Floats)normal) & 0x7fff;
  bits |= ((Words)(value != value) & 0x7e00) | ((Words)value >> 16 & 0x8000);
  Halves halves = __builtin_convertvector(bits, Halves);
  memcpy(to, &halves, sizeof halves);
}

INLINE Ints v_dot_pairs(Ints sum, Words a, Words b) {
  return sum + ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
}

// 16 lanes stand in for AVX-512 with VNNI, so they take its convention.
#define UNSIGNED_DOT (LANES == 16)
INLINE Ints v_dot_quads(Ints sum, Words a, Words b) {
  typedef int16_t Signed __attribute__((vector_size(sizeof(Words))));
  typedef uint16_t Unsigned __attribute__((vector_size(sizeof(Words))));
  UNROLL for (int shift = 0; shift <= 8; shift += 8) {
    Unsigned top = (Unsigned)a << shift;
    Signed products = (UNSIGNED_DOT ? (Signed)(top >> 8) : (Signed)top >> 8) * ((Signed)((Unsigned)b << shift) >> 8);
    sum = (Ints)((Words)sum + (Words)((Ints)((Words)products << 16) >> 16) + (Words)((Ints)products >> 16));
  }
  return sum;
}

INLINE Words v_lookup(const int8_t table[16], Words indices) {
  uint8_t bytes[sizeof indices];
  v_store_words(bytes, indices);
  for (unsigned i = 0; i < sizeof bytes; i++) bytes[i] = (uint8_t)table[bytes[i]];
  return v_load_words(bytes);
}

INLINE Words v_multiply_bytes(Words unsigned_bytes, Words signed_bytes) {
  typedef uint16_t Unsigned __attribute__((vector_size(sizeof(Words))));
  typedef int16_t Signed __attribute__((vector_size(sizeof(Words))));
  Unsigned x = (Unsigned)unsigned_bytes, y = (Unsigned)signed_bytes;
  return (Words)((Signed)(x & 0xff) * ((Signed)(y << 8) >> 8) + (Signed)(x >> 8) * ((Signed)y >> 8));
}
