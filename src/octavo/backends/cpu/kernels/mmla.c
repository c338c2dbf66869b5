// Products on Arm's matrix instructions. A vector of sums is two rows by two columns.
#include "mmla.h"

#include "integer_tile.h"

#if HAS_I8MM || HAS_BF16
// The first halves of two vectors, or their second halves. Of sums, that is four columns of one row.
INLINE Words join_halves(Words a, Words b, const int half) {
  return (Words)(half ? vzip2q_u64((uint64x2_t)a, (uint64x2_t)b) : vzip1q_u64((uint64x2_t)a, (uint64x2_t)b));
}
#endif

#if HAS_I8MM

// Bytes: sums[tile_m][PANEL] += x[tile_m][GROUP] @ W[GROUP][PANEL]. A run's sums are the same integers as sdot's.

enum { OCTET = 2 * QUAD };

// Two quads of four columns become an octet of the first two, in the first quad's place, and one of the other two.
const uint8_t *pair_codes(const uint8_t *codes, int inputs, uint8_t *out) {
  for (int i = 0; i < ROUND_UP(inputs, STRIDE); i += OCTET) {
    EACH_COLUMN_VECTOR {
      int first = i * PANEL + v * sizeof(Words), second = first + QUAD * PANEL;
      uint32x4_t a = (uint32x4_t)v_load_words(codes + first), b = (uint32x4_t)v_load_words(codes + second);
      v_store_words(out + first, (Words)vzip1q_u32(a, b));
      v_store_words(out + second, (Words)vzip2q_u32(a, b));
    }
  }
  return out;
}

#define EACH_SLICE UNROLL for (int s = 0; s < BYTE_SLICES; s++)
#define EACH_PAIRED_SUM UNROLL for (int p = 0; p < row_pairs; p++) EACH_SLICE EACH_HALF

// Takes half of the panel at a time. An odd last row is paired with itself.
INLINE void i8mm_tile(const ByteTile *tile, const Format format, const int tile_m) {
  const int row_pairs = CEIL_DIV(tile_m, 2);
  const ByteRow *rows = tile->rows;
  const uint8_t *prefetch = tile->prefetch;
  for (int column = 0; column < PANEL; column += HALF_PANEL) {
    Floats totals[BYTE_TILE_ROWS][BYTE_SLICES] = {0};
    for (int run = 0, i = 0; i < tile->inputs; run++) {
      int32x4_t sums[BYTE_TILE_ROWS / 2][BYTE_SLICES][2];
      EACH_PAIRED_SUM sums[p][s][h] = (int32x4_t){0};
      for (int end = i + tile->run_inputs; i < end; i += STRIDE) {
        UNROLL for (int octet = 0; octet < STRIDE / OCTET; octet++, prefetch += tile->prefetch_step) {
          const uint8_t *codes = tile->codes + (i + octet * OCTET) * PANEL + column * QUAD;
          __builtin_prefetch(prefetch);
          EACH_PAIRED_SUM {
            Words upper = v_load_words(rows[2 * p].values + i);
            Words lower = v_load_words(rows[MIN(2 * p + 1, tile_m - 1)].values + i);
            Words weights = v_load_words(codes + h * QUAD * PANEL + s * sizeof(Words));
            sums[p][s][h] = vmmlaq_s32(sums[p][s][h], (int8x16_t)join_halves(upper, lower, octet), (int8x16_t)weights);
          }
        }
      }
      UNROLL for (int r = 0; r < tile_m; r++) EACH_SLICE {
        Words sum = join_halves((Words)sums[r / 2][s][0], (Words)sums[r / 2][s][1], r % 2) + rows[r].runs[run].start;
        Floats scales = v_load(tile->unpacked->factors.scales[run] + column + s * LANES);
        totals[r][s] = v_fma(end_run(&rows[r].runs[run], format, false, (Ints)sum), scales, totals[r][s]);
      }
    }
    UNROLL for (int r = 0; r < tile_m; r++) EACH_SLICE {
      float *sum = &tile->sums[r][column + s * LANES];
      v_store(sum, v_fma(totals[r][s], v_splat(tile->fixed_rows[r].scale), v_load(sum)));
    }
  }
}

#define WITH_PAIRED_M(format) WITH_TILE_M(tile_m, if ((int)TILE_M <= BYTE_TILE_ROWS) i8mm_tile(tile, format, TILE_M))

void run_i8mm_tile(const ByteTile *tile, Format format, int tile_m) {
  if (format == INT4) WITH_PAIRED_M(INT4) else WITH_PAIRED_M(INT8)
}

#endif
#if HAS_BF16

// bfloat16. Rounding an activation to that would keep only 8 bits, so the instruction's two rows are one row's rounded
// values and their rounded remainders. Rows thus never meet, and a tile's shape changes no bit.

void split_into_bfloats(const float *values, int count, void *out) {
  for (int i = 0; i < count; i += QUAD) {
    float32x4_t x = (float32x4_t)v_load(values + i);
    bfloat16x8_t rounded = vcvtq_low_bf16_f32(x);
    vst1q_bf16((bfloat16_t *)out + 2 * i, vcvtq_high_bf16_f32(rounded, x - vcvtq_low_f32_bf16(rounded)));
  }
}

#define EACH_COLUMN_PAIR UNROLL for (int r = 0; r < tile_m; r++) UNROLL for (int c = 0; c < columns / 2; c++)

// One group. Shorter tiles take more columns at once. The tile fetches `fetch_bytes` from `prefetch` on, evenly.
INLINE void bfloat_tile(const uint8_t *group, int inputs, const float (*x)[GROUP], float (*out)[PANEL],
                        const uint8_t *prefetch, int fetch_bytes, const int tile_m) {
  const int columns = tile_m == 1 ? PANEL : tile_m <= 3 ? PANEL / 2 : PANEL / 4;
  const int step = fetch_bytes / (PANEL / columns * GROUP / QUAD);
  for (int first = 0; first < PANEL; first += columns) {
    float32x4_t sums[TILE_ROWS][PANEL / 2];
    EACH_COLUMN_PAIR sums[r][c] = (float32x4_t){0};
    for (int i = 0; i < inputs; i += QUAD, prefetch += step) {
      const bfloat16_t *weights = (const bfloat16_t *)group + i * PANEL + first * QUAD;
      UNROLL for (int line = 0; line < columns * QUAD * 2; line += LINE) __builtin_prefetch(prefetch + line);
      EACH_COLUMN_PAIR {
        // In assembly, because GCC otherwise starts all the loads first, and the tile no longer fits the registers.
        Words parts = v_load_words(x[r] + i), pair = v_load_words(weights + 2 * QUAD * c);
        __asm__ volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums[r][c]) : "w"(parts), "w"(pair));
      }
    }
    EACH_COLUMN_PAIR if (c % 2 == 0) {
      Words left = (Words)sums[r][c], right = (Words)sums[r][c + 1];
      float *sum = &out[r][first + 2 * c];
      v_store(sum, v_load(sum) + ((Floats)join_halves(left, right, 0) + (Floats)join_halves(left, right, 1)));
    }
  }
}

void multiply_bfloat_quads(const Matrix *matrix, int panel, const Operand *x, int first_row, int rows,
                           float (*sums)[PANEL]) {
  const int tiles = CEIL_DIV(rows, TILE_ROWS), whole_bytes = group_bytes(matrix, GROUP), share = whole_bytes / tiles;
  const uint8_t *group = group_at(matrix, panel, 0);
  for (int start = 0, slot = first_row; start < matrix->K; start += GROUP, slot += x->rows, group += whole_bytes) {
    int inputs = MIN(GROUP, matrix->K - start);
    const uint8_t *prefetch = group + (rows > 1 ? group_bytes(matrix, inputs) : PREFETCH_BYTES);
    for (int left = tiles, row = 0; left; left--, prefetch += share) {
      int tile_m = CEIL_DIV(rows - row, left);
      const float(*parts)[GROUP] = (const float(*)[GROUP])x->data + slot + row;
      WITH_TILE_M(tile_m, bfloat_tile(group, inputs, parts, sums + row, prefetch, share, TILE_M))
      row += tile_m;
    }
  }
}

#endif
