// What the processor can run. Only the baseline build of this function is called.
#include "system.h"

#include <string.h>

#include "octavo.h"

#ifdef __x86_64__
#include <cpuid.h>

// The built-in also checks that the operating system saves the wide registers. Not every compiler knows the later bits.
#define HAS(feature) __builtin_cpu_supports(feature)

static bool has_f16c(void) {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static bool has_avx_vnni(void) {
  enum { AVX_VNNI = 1 << 4 };
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & AVX_VNNI);
}

static bool has_amx(void) {
  enum { TILES_INT8_BF16 = 3 << 24 | 1 << 22 };
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & TILES_INT8_BF16) == TILES_INT8_BF16;
}
#endif

int octavo_supports(const char *variant) {
#if defined(__x86_64__)
  bool avx2 = HAS("avx2") && HAS("fma") && has_f16c();
  bool avx512 = avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  bool vnni = avx512 && HAS("avx512vnni");
  if (!strcmp(variant, "avx2")) return avx2;
  if (!strcmp(variant, "avx2-zen2")) return avx2 && __builtin_cpu_is("amdfam17h");
  if (!strcmp(variant, "avx2-vnni")) return avx2 && has_avx_vnni();
  if (!strcmp(variant, "avx512")) return avx512;
  if (!strcmp(variant, "avx512-vnni")) return vnni;
  if (!strcmp(variant, "avx512-amx")) return vnni && has_amx() && may_use(X86_TILES);
  if (!strcmp(variant, "avx512-zen")) return vnni && __builtin_cpu_is("amd");
#elif defined(__aarch64__)
  bool dot = may_use(ARM_DOT_PRODUCT), i8mm = dot && may_use(ARM_I8MM);
  if (!strcmp(variant, "neon")) return true;
  if (!strcmp(variant, "neon-dot")) return dot;
  if (!strcmp(variant, "neon-i8mm")) return i8mm;
  if (!strcmp(variant, "neon-bf16")) return i8mm && may_use(ARM_BF16);
#endif
  return !strcmp(variant, "baseline");
}
