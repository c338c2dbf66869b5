// vector.h for AVX2 and AVX-512.
#pragma once
#include <immintrin.h>

#if LANES == 16
enum { TILE_ROWS = 12, ACCUMULATORS = 24 };
#define X86(name) _mm512_##name
typedef __m512i Register;
typedef __m256i HalfRegister;
INLINE bool v_any(Ints mask) { return _mm512_test_epi32_mask((Register)mask, (Register)mask); }
INLINE Register v_repeat_table(__m128i table) { return _mm512_broadcast_i32x4(table); }
INLINE __m128i v_load_lane_bytes(const void *from) { return _mm_loadu_si128(from); }
INLINE Shorts v_load_bytes_as_shorts(const void *from) { return (Shorts)_mm256_cvtepi8_epi16(v_load_lane_bytes(from)); }
INLINE LaneBytes v_low_bytes(Ints x) { return (LaneBytes)_mm512_cvtepi32_epi8((Register)x); }
#define SCALES_BY_TWOS
INLINE Floats v_fraction(Floats x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
INLINE Floats v_scale(Floats value, Floats x) { return _mm512_scalef_ps(value, x); }
#else
enum { TILE_ROWS = 6, ACCUMULATORS = 12 };
#define X86(name) _mm256_##name
typedef __m256i Register;
typedef __m128i HalfRegister;
INLINE bool v_any(Ints mask) { return _mm256_movemask_ps((Floats)mask); }
INLINE Register v_repeat_table(__m128i table) { return _mm256_broadcastsi128_si256(table); }
INLINE __m128i v_load_lane_bytes(const void *from) { return _mm_loadl_epi64(from); }
INLINE Shorts v_load_bytes_as_shorts(const void *from) { return (Shorts)_mm_cvtepi8_epi16(v_load_lane_bytes(from)); }
INLINE LaneBytes v_low_bytes(Ints x) {
  Register fours = _mm256_shuffle_epi8((Register)x, _mm256_set1_epi32(0x0c080400));
  return (LaneBytes)_mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1))[0];
}
#endif

INLINE Floats v_fma(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Floats v_max(Floats a, Floats b) { return X86(max_ps)(a, b); }

#define CONVERTS_BYTES
INLINE Ints v_load_signed_bytes(const void *from) { return (Ints)X86(cvtepi8_epi32)(v_load_lane_bytes(from)); }

#define JOINS_BYTES
INLINE Words v_join_low_halves(Ints first, Ints second) {
#if LANES == 16
  Ints evens = (Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x20000;
  return (Words)_mm512_permutex2var_epi16((Register)first, (Register)evens, (Register)second);
#else
  Register packed = _mm256_packus_epi32((Register)(first & 0xffff), (Register)(second & 0xffff));
  return (Words)_mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0));
#endif
}

// Packing works within each 16 bytes, which leaves the quads of the four vectors in turn.
INLINE Words v_join_low_bytes(const Ints words[4]) {
  Register first = X86(packs_epi32)((Register)(words[0] & 0xff), (Register)(words[1] & 0xff));
  Register second = X86(packs_epi32)((Register)(words[2] & 0xff), (Register)(words[3] & 0xff));
  Register quads = X86(packus_epi16)(first, second);
#if LANES == 16
  return (Words)_mm512_permutexvar_epi32((Register)(Ints){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}, quads);
#else
  return (Words)_mm256_permutevar8x32_epi32(quads, (Register)(Ints){0, 4, 1, 5, 2, 6, 3, 7});
#endif
}

INLINE Words v_load_byte_pairs(const void *from) {
  HalfRegister bytes;
  memcpy(&bytes, from, sizeof bytes);
  return (Words)X86(cvtepi8_epi16)(bytes);
}

INLINE Floats v_load_half(const void *from) {
  HalfRegister halves;
  memcpy(&halves, from, sizeof halves);
  return X86(cvtph_ps)(halves);
}

INLINE void v_store_half(void *to, Floats value) {
  HalfRegister halves = X86(cvtps_ph)(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  memcpy(to, &halves, sizeof halves);
}

// AVX-VNNI has AVX-512's dot products in AVX's encoding. Older compilers come with assemblers that lack it, so their
// build of that variant is plain AVX2.
#ifdef __AVX512VNNI__
#define VNNI(name) name
#elif defined(WANTS_AVX_VNNI) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define VNNI(name) "%{vex%} " name
#endif

// In assembly, because compilers otherwise copy or regroup these sums until a tile no longer fits the registers.
INLINE Ints v_dot_pairs(Ints sum, Words a, Words b) {
#ifdef VNNI
  __asm__(VNNI("vpdpwssd %2, %1, %0") : "+v"(sum) : "v"(a), "v"(b));
#else
  Ints products;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#endif
  return sum;
}

#ifdef VNNI
#define UNSIGNED_DOT true
INLINE Ints v_dot_quads(Ints sum, Words a, Words b) {
  __asm__(VNNI("vpdpbusd %2, %1, %0") : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
#define UNSIGNED_DOT false
#define DOTS_BY_PAIRS true
INLINE Ints v_multiply_pairs(Words a, Words b) { return (Ints)X86(madd_epi16)((Register)a, (Register)b); }

INLINE Words v_dot_byte_pairs(Words sum, Words unsigned_bytes, Words signed_bytes) {
  Words products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
          : "+v"(sum), "=&v"(products)
          : "v"(unsigned_bytes), "v"(signed_bytes));
  return sum;
}

// Keeps the instruction that makes x at this place in the order. Zen and Zen 2 choose among only 36 instructions, so a
// multiplier stays busy only if what waits for a product comes a few products later.
INLINE Words v_in_order(Words x) {
  __asm__ volatile("" : "+v"(x));
  return x;
}

INLINE Ints v_dot_codes(Ints sum, Words a, Words b) {
  Words products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
          : "+v"(sum), "=&v"(products)
          : "v"(a), "v"(b), "vm"((Words){0} + 0x00010001));
  return sum;
}

// Moving a's signs to b keeps each pair of products within int16.
INLINE Ints v_dot_quads(Ints sum, Words a, Words b) {
#if LANES == 16
  Register moved = _mm512_mask_sub_epi8((Register)b, _mm512_movepi8_mask((Register)a), (Register){0}, (Register)b);
#else
  Register moved = _mm256_sign_epi8((Register)b, (Register)a);
#endif
  return v_dot_pairs(sum, (Words)X86(maddubs_epi16)(X86(abs_epi8)((Register)a), moved), (Words){0} + 0x00010001);
}
#endif

INLINE Words v_lookup(const int8_t table[16], Words indices) {
  return (Words)X86(shuffle_epi8)(v_repeat_table(_mm_loadu_si128((const void *)table)), (Register)indices);
}

INLINE Words v_multiply_bytes(Words unsigned_bytes, Words signed_bytes) {
  return (Words)X86(maddubs_epi16)((Register)unsigned_bytes, (Register)signed_bytes);
}
