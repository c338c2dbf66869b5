// Intel's matrix extensions: eight tile registers of up to 16 rows of 64 bytes, and sums[M][16] += x[M][K] @ W[K][16]
// on bytes, with W as [K / 4][16][4].
//
// They find the very same integer sums as the vector kernels do, so the number of rows may choose between the two.
#pragma once
#include "epilogue.h"
#include "panel.h"

// Older compilers come with assemblers that lack the instructions. Their build of this variant uses vectors alone.
#if defined(WANTS_AMX) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_AMX true
#else
#define HAS_AMX false
#endif

enum { AMX_M = 16, AMX_N = 16, AMX_K = 64 };

// With fewer rows, readying the weights for tiles does not pay; INT8 is ready as it lies. Nor does storing a tile pay
// for a shorter run.
enum { FEWEST_AMX_ROWS = 24, FEWEST_INT8_ROWS = 8, SHORTEST_AMX_RUN = 32, NIBBLE_RUN = 32 };

INLINE bool has_nibble_runs(const Matrix *matrix) {
  bool has_one_byte = matrix->format == INT4 && matrix->activation_bytes == 1;
  return has_one_byte && matrix->scale_inputs == NIBBLE_RUN && matrix->K % (2 * NIBBLE_RUN) == 0;
}

INLINE bool pays_on_amx(const Matrix *matrix, const Operand *x) {
  if (is_fixed(matrix->format)) return x->rows >= FEWEST_AMX_ROWS;
  if (!matrix->activation_bytes || matrix->scale_inputs < SHORTEST_AMX_RUN) return false;
  bool is_ready = matrix->format == INT8 && matrix->scale_inputs == GROUP;
  return x->rows >= (is_ready ? FEWEST_INT8_ROWS : FEWEST_AMX_ROWS);
}

// A macro, so that even an unoptimised build without AMX drops the calls that it guards, which it could not link.
#define suits_amx(matrix, x) (HAS_AMX && pays_on_amx(matrix, x))

#define is_split(matrix) (HAS_AMX && (matrix)->format == SPLIT16)

void pack_split_panel(const PackArguments *pack, int panel);
void prepare_split_row(const Matrix *matrix, const float *x, const Operand *operand, int row);

// As multiply_panel. It also runs the epilogue, unless that is NULL.
void multiply_split(const Matrix *matrix, int panel, const Operand *x, int rows, float (*sums)[PANEL],
                    const Epilogue *epilogue);

// Turns `count` int16 activations into the form that multiply_fixed_on_amx reads, in place.
void split_activations(int16_t *row, int count);

// Adds the products of one group of FIXED12 or FIXED16 weights to `sums`, and prefetches the next group's.
void multiply_fixed_on_amx(const Matrix *matrix, const uint8_t *group, int inputs, const Operand *x, int slot, int rows,
                           float (*sums)[PANEL], DecodedGroup *decoded);

// As multiply_bytes, with the epilogue unless that is NULL.
void multiply_bytes_on_amx(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows,
                           float (*sums)[PANEL], DecodedGroup *decoded, const Epilogue *epilogue);

// For a matrix that has_nibble_runs: turns a ByteRow of `count` values into the form that the next function reads.
void pair_activations(const Operand *operand, int slot, int count);
void multiply_nibbles_on_amx(const Matrix *matrix, int panel, const Operand *x, int rows, float (*sums)[PANEL],
                             DecodedGroup *decoded, const Epilogue *epilogue);

#if HAS_AMX

typedef struct {
  uint8_t palette, first_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} TileShapes;

// In assembly, because GCC's intrinsics do not declare the memory that they touch. A test defines these in plain C.
#ifndef TILE_LOAD
#define TILE_GET_SHAPES(shapes) __asm__ volatile("sttilecfg %0" : "=m"(shapes))
#define TILE_SET_SHAPES(shapes) __asm__ volatile("ldtilecfg %0" : : "m"(shapes))
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm%c0" : : "i"(tile))
#define TILE_LOAD(tile, from, stride) \
  __asm__ volatile("tileloadd (%1,%2), %%tmm%c0" : : "i"(tile), "r"(from), "r"((int64_t)(stride)) : "memory")
// For a tile that is read once, and should not push the others out of the L1 cache.
#define TILE_STREAM(tile, from, stride) \
  __asm__ volatile("tileloaddt1 (%1,%2), %%tmm%c0" : : "i"(tile), "r"(from), "r"((int64_t)(stride)) : "memory")
#define TILE_STORE(tile, to, stride) \
  __asm__ volatile("tilestored %%tmm%c0, (%1,%2)" : : "i"(tile), "r"(to), "r"((int64_t)(stride)) : "memory")
// `signs` is s or u for the bytes of x, and again for those of the weights.
#define TILE_DOT(signs, sums, x, weights) \
  __asm__ volatile("tdpb" #signs "d %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(x), "i"(weights))
// On pairs of bfloat16, with float32 sums.
#define TILE_DOT_BFLOAT(sums, x, weights) \
  __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(x), "i"(weights))
#endif

// Tiles 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights.
enum { FIRST_X_TILE = 4, FIRST_WEIGHT_TILE = 6, TILE_COUNT = 8 };

// Stores one of the two pairs of tiles of sums, side by side, as [row][PANEL].
#define STORE_SUMS(pair, rows)                                             \
  do {                                                                     \
    TILE_STORE(2 * (pair), &(rows)[0][0], sizeof((rows)[0]));              \
    TILE_STORE(2 * (pair) + 1, &(rows)[0][HALF_PANEL], sizeof((rows)[0])); \
  } while (0)

// Setting shapes takes as long as a dozen products. They are read first, since another library may have set its own.
INLINE void shape_tiles(int m, int k) {
  TileShapes wanted = {.palette = 1}, present;
  UNROLL for (int tile = 0; tile < TILE_COUNT; tile++) {
    wanted.rows[tile] = (uint8_t)(tile < FIRST_WEIGHT_TILE ? m : k / QUAD);
    wanted.row_bytes[tile] = (uint16_t)(tile >= FIRST_X_TILE && tile < FIRST_WEIGHT_TILE ? k : LINE);
  }
  TILE_GET_SHAPES(present);
  if (memcmp(&wanted, &present, sizeof wanted)) TILE_SET_SHAPES(wanted);
}

enum { HIGH, LOW };
typedef uint8_t SplitRow[2][GROUP];  // [high or low][input]

// Of the int16 values in two vectors.
INLINE Words high_bytes(Words first, Words second) { return (first >> 8 & 0x00ff00ff) | (second & 0xff00ff00); }
INLINE Words low_bytes(Words first, Words second) { return (first & 0x00ff00ff) | (second << 8 & 0xff00ff00); }

// Tiles have one height, so the last may reach back over rows that are done.
INLINE int tile_height(int rows) { return CEIL_DIV(rows, CEIL_DIV(rows, AMX_M)); }

// The next group of weights, fetched in shares so that memory and arithmetic overlap.
typedef struct {
  const uint8_t *next, *due;
} Prefetch;

INLINE Prefetch prefetch_after(const Matrix *matrix, const uint8_t *group) {
  const uint8_t *first = group + group_bytes(matrix, GROUP) + PREFETCH_BYTES;
  return (Prefetch){first, first};
}

INLINE void prefetch_share(Prefetch *prefetch, int bytes) {
  for (prefetch->due += bytes; prefetch->next < prefetch->due; prefetch->next += 4 * LINE)
    prefetch_across_pages(prefetch->next, 4 * LINE);
}

#endif
