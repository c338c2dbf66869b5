// The tile instructions in plain C, for processors that lack them. What faults on the real ones aborts here.
#pragma once
#define _GNU_SOURCE  // This file comes before system.h, which needs it set before any system header.
#include <assert.h>
#include <stdint.h>
#include <string.h>

static _Thread_local struct {
  struct {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes;
  uint8_t tiles[8][16][64];
} amx;

static inline void model_set_shapes(const void *shapes) {
  memset(&amx, 0, sizeof amx);
  memcpy(&amx.shapes, shapes, 64);
  for (int tile = 0; tile < 8; tile++) assert(amx.shapes.rows[tile] <= 16 && amx.shapes.row_bytes[tile] <= 64);
}

static inline void model_copy(int tile, uint8_t *memory, long stride, int loads) {
  assert(amx.shapes.palette == 1 && amx.shapes.rows[tile]);
  for (int row = 0; row < amx.shapes.rows[tile]; row++, memory += stride)
    memcpy(loads ? amx.tiles[tile][row] : memory, loads ? memory : amx.tiles[tile][row], amx.shapes.row_bytes[tile]);
}

static inline void model_dot(const char *signs, int sums, int x, int weights) {
  assert(amx.shapes.rows[sums] == amx.shapes.rows[x] && amx.shapes.row_bytes[x] == 4 * amx.shapes.rows[weights]);
  assert(amx.shapes.row_bytes[sums] == amx.shapes.row_bytes[weights]);
  for (int m = 0; m < amx.shapes.rows[sums]; m++) {
    for (int n = 0; n < amx.shapes.row_bytes[sums]; n += 4) {
      uint32_t sum;
      memcpy(&sum, &amx.tiles[sums][m][n], 4);
      for (int k = 0; k < amx.shapes.row_bytes[x]; k++) {
        uint8_t a = amx.tiles[x][m][k], b = amx.tiles[weights][k / 4][n + k % 4];
        sum += (uint32_t)((signs[0] == 's' ? (int8_t)a : a) * (signs[1] == 's' ? (int8_t)b : b));
      }
      memcpy(&amx.tiles[sums][m][n], &sum, 4);
    }
  }
}

static inline float model_bfloat(const uint8_t *bytes) {
  float value;
  memcpy(&value, &(uint32_t){(uint32_t)bytes[0] << 16 | (uint32_t)bytes[1] << 24}, 4);
  return value;
}

// For rows of 64 bytes only.
static inline void model_dot_bfloat(int sums, int x, int weights) {
  for (int tile = 0; tile < 8; tile++) assert(amx.shapes.row_bytes[tile] == 64);
  assert(amx.shapes.rows[sums] == amx.shapes.rows[x] && amx.shapes.rows[weights] == 16);
  for (int m = 0; m < amx.shapes.rows[sums]; m++) {
    for (int n = 0; n < 64; n += 4) {
      float sum;
      memcpy(&sum, &amx.tiles[sums][m][n], 4);
      for (int k = 0; k < 64; k += 2)
        sum += model_bfloat(&amx.tiles[x][m][k]) * model_bfloat(&amx.tiles[weights][k / 4][n + k % 4]);
      memcpy(&amx.tiles[sums][m][n], &sum, 4);
    }
  }
}

#define TILE_GET_SHAPES(to) memcpy(&(to), &amx.shapes, 64)
#define TILE_SET_SHAPES(from) model_set_shapes(&(from))
#define TILE_ZERO(tile) memset(amx.tiles[tile], 0, sizeof amx.tiles[tile])
#define TILE_LOAD(tile, from, stride) model_copy(tile, (uint8_t *)(from), stride, 1)
#define TILE_STREAM TILE_LOAD
#define TILE_DOT_BFLOAT model_dot_bfloat
#define TILE_STORE(tile, to, stride) model_copy(tile, (uint8_t *)(to), stride, 0)
#define TILE_DOT(signs, sums, x, weights) model_dot(#signs, sums, x, weights)
