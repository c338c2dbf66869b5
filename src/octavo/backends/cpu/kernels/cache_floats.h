// Floats in the cache. A head's part of a block has keys [head_dim][block_size], and then values
// [block_size][head_dim].
#pragma once
#include "cache.h"

INLINE int64_t float_keys_bytes(const LayerCache *cache) { return (int64_t)cache->block_size * cache->head_bytes / 2; }

INLINE float largest_value(CacheFormat format) {
  return format == CACHE_E4M3 ? 448 : format == CACHE_E5M2 ? 57344 : format == CACHE_INT8 ? 127 : 65504;
}

// So that one outlier cannot turn into NaN.
INLINE Floats v_saturate(Floats x, float largest) {
  return -v_max(v_splat(-largest), -v_max(v_splat(-largest), x));
}

// For values within the format's range, to nearest even.
INLINE LaneBytes v_round_to_fp8(Floats x, CacheFormat format) {
  int dropped_bits = format == CACHE_E4M3 ? 20 : 21, bias = format == CACHE_E4M3 ? 7 : 15;
  float smallest_normal = format == CACHE_E4M3 ? 0x1p-6f : 0x1p-14f;
  Words bits = (Words)v_abs(x);
  Words normal =
      (bits - ((127 - bias) << 23) + (1 << (dropped_bits - 1)) - 1 + (bits >> dropped_bits & 1)) >> dropped_bits;
  Floats subnormal = v_abs(x) + smallest_normal * (float)(1 << dropped_bits);  // its last bit is the smallest step
  Words code = (Words)v_select(v_abs(x) < smallest_normal, subnormal, (Floats)normal) & 0x7f;
  return v_low_bytes((Ints)(code | ((Words)x >> 24 & 0x80)));
}

// FP8 is read as float16 with its bits in place. That leaves E4M3 short by this factor, which the reader makes up.
INLINE float fp8_shortfall(CacheFormat format) { return format == CACHE_E4M3 ? 256 : 1; }

INLINE Floats v_load_fp8(const void *from, CacheFormat format) {
  uint16_t place = format == CACHE_E4M3 ? 1 << 7 : 1 << 8, kept = format == CACHE_E4M3 ? 0xbfff : 0xffff;
  Halves halves = (Halves)v_load_bytes_as_shorts(from) * place & kept;
  return v_load_half(&halves);
}

// Stores values `stride` places apart.
static inline void store_floats(const float *values, int width, CacheFormat format, void *out, int stride) {
  if (format == CACHE_FLOAT32) {
    for (int i = 0; i < width; i++) ((float *)out)[i * stride] = values[i];
    return;
  }
  for (int i = 0; i < width; i += LANES) {
    int count = MIN(LANES, width - i);
    Floats saturated = v_saturate(v_load_some(values + i, count), largest_value(format));
    if (format != CACHE_FLOAT16) {
      LaneBytes codes = v_round_to_fp8(saturated, format);
      for (int lane = 0; lane < count; lane++) ((int8_t *)out)[(i + lane) * stride] = codes[lane];
    } else if (stride == 1 && count == LANES) {
      v_store_half((uint16_t *)out + i, saturated);
    } else {
      uint16_t halves[LANES];
      v_store_half(halves, saturated);
      for (int lane = 0; lane < count; lane++) ((uint16_t *)out)[(i + lane) * stride] = halves[lane];
    }
  }
}
