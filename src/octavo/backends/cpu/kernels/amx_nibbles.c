// Products of 4-bit weights in runs of 32, as GGUF has them, on AMX's bfloat16, with the bits of integer_tile.h.
//
// On bytes, every run's sum costs vectors three instructions, which take longer than the tiles do. But a code less its
// zero is a bfloat16, and so is an activation's byte times its run's power of two. Their 32 products add up exactly in
// float32, so a tile gives what end_run would, and one multiply-add is left.
#include "amx.h"
#include "integer_tile.h"

#if HAS_AMX

// The totals of a tile of rows stay in registers.
enum { RUN = NIBBLE_RUN, RUN_QUADS = RUN / QUAD, HEIGHT = 14, VECTORS = PANEL / LANES, RING = 4 };

// A run's 16 words pair inputs 0 and 2 of each of its quads, and then inputs 1 and 3.
typedef uint32_t PairedRow[GROUP / RUN][2][RUN_QUADS];
typedef uint32_t PairedWeights[GROUP / RUN][2][2 * RUN_QUADS][AMX_N];  // [run][half of the panel][word][column]
typedef float Products[HEIGHT][PANEL];
_Static_assert(sizeof(PairedRow) == sizeof(ByteRow), "it takes a ByteRow's place");

void pair_activations(const Operand *operand, int slot, int count) {
  const ByteRow row = ((const ByteRow *)operand->data)[slot];
  PairedRow *out = (PairedRow *)operand->data + slot;
  for (int run = 0; run < count / RUN; run++) operand->run_sums[slot][run] = row.runs[run].sum;
  for (int run = 0; run < count / RUN; run += 2) {
    Ints bytes = (Ints)v_load_words(row.values + run * RUN);
    Floats scales =
        v_select(v_lane_indices() < RUN_QUADS, v_splat(row.runs[run].scale), v_splat(row.runs[run + 1].scale));
    Words values[QUAD];
    UNROLL for (int i = 0; i < QUAD; i++) {
      Ints codes = (Ints)((Words)bytes << (24 - 8 * i)) >> 24;
      values[i] = (Words)(__builtin_convertvector(codes, Floats) * (scales / ROUNDER));
    }
    UNROLL for (int odd = 0; odd < 2; odd++) {
      Words pairs = values[odd] >> 16 | values[2 + odd];
      UNROLL for (int k = 0; k < 2; k++)
        memcpy((*out)[run + k][odd], (uint32_t *)&pairs + k * RUN_QUADS, sizeof(Words) / 2);
    }
  }
}

typedef uint16_t Bfloats __attribute__((vector_size(sizeof(Words))));

// For each 16 bits, the level that the lowest four pick. The table has its levels twice.
INLINE Words v_levels(Bfloats table, Words codes) {
#if defined(__AVX512BW__) && !defined(GENERIC_LANES)
  return (Words)_mm512_permutexvar_epi16((Register)codes, (Register)table);
#else
  Bfloats levels;
  for (int i = 0; i < 2 * LANES; i++) levels[i] = table[((Bfloats)codes)[i] % 16];
  return (Words)levels;
#endif
}

INLINE void pair_weights(const uint8_t *codes, int runs, Bfloats table, PairedWeights out, Prefetch *prefetch,
                         int share) {
  for (int run = 0; run < runs; run++) {
    prefetch_share(prefetch, share);
    UNROLL for (int quad = 0; quad < RUN_QUADS; quad++, codes += LINE) {
      UNROLL for (int field = 0; field < 4; field++) {
        Words levels = v_levels(table, v_load_words(codes) >> 4 * field);
        v_store_words(out[run][field % 2][field / 2 * RUN_QUADS + quad], levels);
      }
    }
  }
}

// One group of weights, and the rows that it multiplies. Its units of work are each run, for each tile of rows.
typedef struct {
  const PairedWeights *weights;
  const PairedRow *x;
  Products *products;  // [RING], by unit
  int rows, height, runs;
  int unit, row, run;  // the next to multiply
} Tiles;

#define ADVANCE(tiles, turn)                                                                             \
  if ((tiles)->row < (tiles)->rows) {                                                                    \
    int first = MIN((tiles)->row, (tiles)->rows - (tiles)->height);                                      \
    TILE_ZERO(2 * (turn));                                                                               \
    TILE_ZERO(2 * (turn) + 1);                                                                           \
    TILE_LOAD(FIRST_X_TILE + (turn), (tiles)->x[first][(tiles)->run], sizeof(PairedRow));              \
    TILE_LOAD(FIRST_WEIGHT_TILE, (*(tiles)->weights)[(tiles)->run][0], LINE);                            \
    TILE_DOT_BFLOAT(2 * (turn), FIRST_X_TILE + (turn), FIRST_WEIGHT_TILE);                               \
    TILE_LOAD(FIRST_WEIGHT_TILE + 1, (*(tiles)->weights)[(tiles)->run][1], LINE);                        \
    TILE_DOT_BFLOAT(2 * (turn) + 1, FIRST_X_TILE + (turn), FIRST_WEIGHT_TILE + 1);                       \
  }                                                                                                      \
  if ((tiles)->unit) STORE_SUMS(!(turn), (tiles)->products[((tiles)->unit - 1) % RING]);

// Multiplies a unit in one pair of tiles, and stores the unit before from the other.
INLINE void advance(Tiles *tiles) {
  if (tiles->unit % 2) {
    ADVANCE(tiles, 1)
  } else {
    ADVANCE(tiles, 0)
  }
  tiles->unit++;
  if (++tiles->run == tiles->runs) tiles->run = 0, tiles->row += tiles->height;
}

#define EACH_TOTAL UNROLL for (int r = 0; r < HEIGHT; r++) UNROLL for (int v = 0; v < VECTORS; v++)

void multiply_nibbles_on_amx(const Matrix *matrix, int panel, const Operand *x, int rows, float (*sums)[PANEL],
                             DecodedGroup *decoded, const Epilogue *epilogue) {
  _Alignas(64) Products products[RING];
  RunFactors factors;
  Bfloats table;
  UNROLL for (int i = 0; i < 2 * LANES; i++)
    table[i] = (uint16_t)(((Words)v_splat((float)(i % 16 - matrix->zero)))[0] >> 16);
  const int height = CEIL_DIV(rows, CEIL_DIV(rows, HEIGHT));
  for (int i = 0; i < RING; i++) memset(products[i][height], 0, (HEIGHT - height) * sizeof products[0][0]);
  const int share = CEIL_DIV(group_bytes(matrix, GROUP), (1 + CEIL_DIV(rows, height)) * GROUP / RUN);
  shape_tiles(height, LINE);

  const uint8_t *group = group_at(matrix, panel, 0);
  for (int start = 0, slot = 0; start < matrix->K;
       start += GROUP, slot += x->rows, group += group_bytes(matrix, GROUP)) {
    const int inputs = MIN(GROUP, matrix->K - start), runs = inputs / RUN;
    Prefetch prefetch = prefetch_after(matrix, group);
    pair_weights(group + scales_bytes(matrix, inputs), runs, table, (void *)decoded->bytes, &prefetch, share);
    Tiles tiles = {(void *)decoded->bytes, (const PairedRow *)x->data + slot, products, rows, height, runs};
    // A load that closely follows a tile's store waits for it, so vectors stay some units behind.
    for (int i = 0; i < RING - 2; i++) advance(&tiles);
    read_factors(matrix, group, inputs, &factors);
    for (int done = 0, unit = 0; done < rows; done += height) {
      const int first = MIN(done, rows - height), end = first + height;
      Floats totals[HEIGHT][VECTORS];
      EACH_TOTAL totals[r][v] = (Floats){0};
      for (int run = 0; run < runs; run++, unit++) {
        advance(&tiles);
        prefetch_share(&prefetch, share);
        const float(*product)[PANEL] = products[unit % RING];
        EACH_TOTAL totals[r][v] =
            v_fma(v_load(product[r] + v * LANES), v_load(factors.scales[run] + v * LANES), totals[r][v]);
      }
      // Rows past the tile's height repeat its last, and are dropped.
      EACH_TOTAL {
        int row = MIN(first + r, end - 1);
        totals[r][v] = v_fma(totals[r][v], v_splat(x->fixed_rows[slot + row].scale), v_load(sums[row] + v * LANES));
      }
      for (int run = 0; matrix->offsets.base_inputs && run < runs; run++) {
        const float *run_sums = x->run_sums[slot + first] + run;
        EACH_TOTAL totals[r][v] =
            v_fma(v_load(factors.offsets[run] + v * LANES), v_splat(run_sums[r * GROUP / RUN]), totals[r][v]);
      }
      EACH_TOTAL if (first + r >= done && r < height) v_store(sums[first + r] + v * LANES, totals[r][v]);
      if (epilogue && start + inputs == matrix->K) finish_rows(epilogue, done, end);
    }
  }
}

#endif
