// The kernels' whole C interface, which abi.py mirrors name for name. It involves neither Python nor any array library.
//
// Every op is `int op(Pool *, const Arguments *)` and returns 0, or ENOMEM if it found no scratch memory.
// Ops read sizes that change from step to step through pointers, so a list of calls is recorded once and replayed.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef struct Pool Pool;

typedef enum {
  FLOAT32, FLOAT16, BFLOAT16, FIXED16, FIXED12, SPLIT16, FP8, E8M0, BFLOAT16_QUADS,
  INT2, INT3, INT4, INT5, INT6, INT8, LUT4, SMALL_LUT4
} Format;
typedef enum { CACHE_FLOAT32, CACHE_FLOAT16, CACHE_E4M3, CACHE_E5M2, CACHE_INT16, CACHE_INT8 } CacheFormat;

enum { PANEL = 32, GROUP = 256 };  // the blocks of N and of K in which weights are packed: see matrix.h
enum { MAX_HEAD_DIM = 512, MAX_EXPERTS = 16384, MAX_HC_MULT = 64, ROPE_AXES = 3 };

// Activations. The stride is a multiple of 32, and ops may use the padding at the end of a row as they like.
typedef struct {
  float *data;
  const int32_t *count;
  int32_t width, stride;
} Rows;

static inline float *row_at(const Rows *rows, int row) { return rows->data + (int64_t)row * rows->stride; }

// How the scales, or the offsets, of integer weights are stored: a base, perhaps times a step.
typedef struct {
  int32_t format, has_steps;  // bases are floats of 16 or 32 bits, or E8M0
  int32_t base_inputs;        // how many inputs share a base; 0 if there are no such values
  int32_t step_format;        // INT8, which is signed, INT4, which is not, or FP8
} RunLayout;

// `Activation` in backends/base.py says what it computes.
typedef enum { IDENTITY, SILU, GELU, GELU_TANH, RELU, RELU2, TANH } ActivationFunction;

typedef struct {
  int32_t function;
  float alpha, limit, up_offset;
} Activation;

// Packed [N, K] weights: see matrix.h. A gated matrix has two weight rows for each of its N outputs.
typedef struct Matrix {
  uint8_t *data;
  const float *bias;               // in packed order, or NULL
  const struct Adapter *adapters;  // by slot
  const float *input_scales;       // fixed formats: see matrix.h. NULL if all are 1
  int32_t format, N, K, gated, adapter_slots;
  int32_t scale_inputs;  // quantised: how many inputs share a scale; it divides a group
  Activation activation;
  // The rest is for the integer formats: see integers.h.
  const int32_t *input_order;  // or NULL
  RunLayout scales, offsets;
  int32_t zero, rotation;
  int32_t activation_bytes;  // 1 or 2. With 0 activations stay float32, and the weights are dequantised
  int8_t levels[32];      // of a LUT: what each code stands for in columns 0-15 of a panel, and then in columns 16-31
} Matrix;

// A LoRA adapter: its A [lora_rank, K] and its B [N, lora_rank]. Both are NULL in an empty slot.
typedef struct Adapter {
  const Matrix *shrink, *expand;
} Adapter;

typedef struct {
  const int32_t *token_ids, *positions, *row_starts, *block_tables, *output_rows;
  const int32_t *adapter_slots, *token_type_ids;  // or NULL
  const int32_t *sources, *num_pending, *saves, *pending_slots, *pending_indices;  // for recurrent states, or NULL
  const int32_t *rope_offsets, *lookahead, *picture_rows;                          // for pictures, or NULL
  const float *embeddings;                                                         // [pictured][embedding_width]
  int32_t tokens, sequences, table_width, outputs, pictured, embedding_width;
} Batch;

// One layer's keys and values: see cache.h. A token's key and value take `head_bytes` for each KV head.
// The pool ends with 64 spare bytes, since whole vectors are read from the end of a row.
typedef struct {
  uint8_t *data;
  int64_t page_bytes;
  int32_t format, group, block_size, kv_heads, head_dim, head_bytes;
} LayerCache;

typedef struct {
  const void *bases, *steps;  // each [weight row][item], as a RunLayout describes them
} RunSource;

typedef struct {
  Matrix matrix;
  const void *const *rows;  // the address of each weight row; for a gated matrix, the gate's come first
  const float *const *scale_rows;  // FP8: for each weight row, a scale for every `block_inputs`
  int32_t source_format, block_inputs;  // integer codes come as INT8, or as INT4 with the low nibble first
  RunSource scales, offsets;
} PackArguments;

typedef struct {
  const uint16_t *const *rows;  // the address of each weight row
  float *scales;                // the result, for Matrix.input_scales
  int32_t format, N, K;
} InputScalesArguments;

typedef struct {
  const float *weights;   // [N][K]
  const float *divisors;  // a run's peak over each of these is a scale to try
  uint8_t *codes;         // [N][K]
  uint16_t *scales;       // [N][runs], bfloat16
  int32_t N, K, num_divisors, zero;
  int32_t run, rotation;  // the quantisation group's size, and the Hadamard transform's, which divides it and K
} QuantiseArguments;

// Each row is multiplied `uses` times, and the results lie side by side. Use u takes the matrix that column u of the
// routes names, or else matrix u; its input is the whole row if the row has the matrices' width, or else its u-th part.
typedef struct {
  Rows x, out;
  Rows residual, routes, slots;  // each may have NULL for its data
  const Matrix *const *matrices;
  int32_t matrix_count, uses;
  int32_t first_matrix;  // what the routes call matrices[0]; a use that names none of them is left unwritten
} LinearArguments;

// out = factor * the sum of x's parts, each times its weight in the second half of the routes, + residual.
// Without routes, x's part from `first_column` on is taken alone.
typedef struct {
  Rows x, out;
  Rows residual, routes;  // each may have NULL for its data
  int32_t first_column;
  float factor;
  int32_t first_expert, end_expert;  // a part whose route lies outside these is skipped
} CombineArguments;

typedef struct {
  Rows x, out;
  const float *factors;
  int32_t size;  // of the factors, and of each run of columns that they multiply
} ScaleColumnsArguments;

typedef struct {
  Rows out;
  const Batch *batch;
} SlotsArguments;

typedef struct {
  Rows out;
  Matrix table;
  const Batch *batch;
  int32_t first_token;  // that of the table's first row; a token outside the table gets zeros
} EmbedArguments;

typedef struct {
  Rows x, out, residual;  // residual.data may be NULL
  const float *weight;
  int32_t size;  // of the weight, and of each run of columns that is normalised
  float eps;
} NormArguments;

typedef struct {
  Rows x, out;
  const float *weight, *bias;  // the bias may be NULL
  float eps;
} LayerNormArguments;

typedef struct {
  Rows x, out;
  int32_t first, second;  // how many columns each mean covers
} MeanSquaresArguments;

typedef struct {
  Rows x, y, out;
} MultiplyArguments;

typedef struct {
  Rows x, out;
  Activation activation;
} ActivateArguments;

typedef struct {
  Rows x, out;
  const float *low, *high;
} ClipArguments;

typedef struct {
  Rows x;
  const Batch *batch;
  int32_t first_column, add;
} PlacePicturesArguments;

typedef struct {
  Rows x;
  const Batch *batch;
  int32_t columns, period;
  float beta;
} PositionScaleArguments;

typedef struct {
  Rows x;
  float cap;
} SoftCapArguments;

typedef struct {
  Rows x, out;
  const float *table;
  const Batch *batch;
  int32_t by_token_type, offset, table_rows;
} AddEmbeddingArguments;

typedef struct {
  Rows x, out;
  const Batch *batch;
} SelectArguments;

typedef struct {
  Rows out;  // per token: the cosines, then the sines
  const Batch *batch;
  const float *inverse_frequencies;
  const int32_t *axes;  // one for each frequency, or NULL
  float magnitude;
} CosSinArguments;

// `AttentionLayer` and `EncoderAttention` in backends/base.py say what the options mean.
typedef struct {
  Rows qkv, cos_sin, out, mean_squares;  // cos_sin and mean_squares may have NULL for their data
  LayerCache cache;
  const Batch *batch;
  const float *query_norm, *key_norm, *sinks;  // or NULL
  const float *equalisers;  // [EQUALISED_PARTS][kv_heads][head_dim] powers of two, or NULL: see cache.py
  int32_t heads, window, adjacent_pairs, normalises_values, output_gate, shares_state, looks_ahead;
  float scale, norm_eps, soft_cap;  // a cap of 0 is none
} AttentionArguments;

typedef struct {
  Rows qkv, cos_sin, out;  // cos_sin may have NULL for its data
  const Batch *batch;
  const float *query_norm, *key_norm;  // or NULL
  const float *bias_table, *buckets;   // the table from this rank's first head on, or NULL
  int32_t heads, kv_heads, head_dim, reach, bias_reach, bias_stride;
  int32_t exact;  // whether the products have to be float32
  // If `query_rows` is not 0, only so many rows attend, and `out` has only theirs.
  int32_t first_query_row, query_rows;
  float scale, norm_eps;
} EncoderAttentionArguments;

typedef struct {
  const uint8_t *mask;     // a bit for each token, lowest first; NULL allows all
  const int32_t *allowed;  // NULL allows all
  const int32_t *token_ids;
  const float *bias, *repetition, *penalty;
  int32_t allowed_count, count;
} LogitEdits;

typedef struct {
  int32_t row, position, top_k;
  float temperature, top_p, min_p;
  uint64_t seed;
  const LogitEdits *edits;  // or NULL
} Draw;

typedef struct {
  Rows logits;
  const Draw *draws;
  int32_t *token_ids;
  int32_t count, keep_processed;
} SampleArguments;

typedef struct {
  Rows logits;
  const int32_t *rows, *token_ids;
  float *values, *top_values;
  int32_t *token_ranks, *top_token_ids;
  int32_t count, top_count, normalise;
} ScoreArguments;

typedef struct {
  Rows x;
  const int32_t *runs;
  float *means;
  int32_t count;
} MeanRowsArguments;

typedef struct {
  int (*op)(Pool *, const void *);
  const void *arguments;
} Call;

// Whether this CPU and its operating system can run the named variant of the kernels.
EXPORT int octavo_supports(const char *variant);

// A pool serves one caller at a time, which counts as one of its threads.
EXPORT Pool *octavo_pool_create(int32_t threads);
EXPORT void octavo_pool_destroy(Pool *pool);
// Keeps the threads from `first` up to `end` on the processors of one NUMA node. Returns 0 or an errno.
EXPORT int octavo_pool_bind(Pool *pool, int32_t first, int32_t end, const int32_t *processors, int32_t count);
// From now on, this process's pools take turns on the cores.
EXPORT void octavo_share_cores(void);
EXPORT int octavo_run(Pool *pool, const Call *calls, int32_t count);

EXPORT int64_t octavo_matrix_bytes(const Matrix *matrix);

// Whether this build multiplies SPLIT16.
EXPORT bool octavo_has_tiles(void);

EXPORT int octavo_input_scales(Pool *pool, const void *input_scales_arguments);
EXPORT int octavo_pack(Pool *pool, const void *pack_arguments);
EXPORT int octavo_quantise(Pool *pool, const void *quantise_arguments);
EXPORT int octavo_linear(Pool *pool, const void *linear_arguments);
EXPORT int octavo_combine(Pool *pool, const void *combine_arguments);
EXPORT int octavo_scale_columns(Pool *pool, const void *scale_columns_arguments);
EXPORT int octavo_adapter_slots(Pool *pool, const void *slots_arguments);
EXPORT int octavo_embed(Pool *pool, const void *embed_arguments);
EXPORT int octavo_rms_norm(Pool *pool, const void *norm_arguments);
EXPORT int octavo_layer_norm(Pool *pool, const void *layer_norm_arguments);
EXPORT int octavo_mean_squares(Pool *pool, const void *mean_squares_arguments);
EXPORT int octavo_multiply(Pool *pool, const void *multiply_arguments);
EXPORT int octavo_activate(Pool *pool, const void *activate_arguments);
EXPORT int octavo_clip(Pool *pool, const void *clip_arguments);
EXPORT int octavo_place_pictures(Pool *pool, const void *place_pictures_arguments);
EXPORT int octavo_scale_by_position(Pool *pool, const void *position_scale_arguments);
EXPORT int octavo_soft_cap(Pool *pool, const void *soft_cap_arguments);
EXPORT int octavo_add_embedding(Pool *pool, const void *add_embedding_arguments);
EXPORT int octavo_select_outputs(Pool *pool, const void *select_arguments);
EXPORT int octavo_cos_sin(Pool *pool, const void *cos_sin_arguments);
EXPORT int octavo_write_cache(Pool *pool, const void *attention_arguments);
EXPORT int octavo_attend(Pool *pool, const void *attention_arguments);
EXPORT int octavo_encoder_attention(Pool *pool, const void *encoder_attention_arguments);
EXPORT int octavo_sample(Pool *pool, const void *sample_arguments);
EXPORT int octavo_score(Pool *pool, const void *score_arguments);
EXPORT int octavo_mean_rows(Pool *pool, const void *mean_rows_arguments);

// Exchanges between the ranks of one machine, as `Collectives` in backends/base.py defines them: see exchange.c.

enum { MAILBOX_BYTES = 13 << 20 };

typedef struct {
  Rows x, out;
  uint8_t *mailboxes;   // that of this stage's first rank. The replica's follow each other, and start as zeros
  int32_t rank, ranks;  // within the stage
} ExchangeArguments;

EXPORT int octavo_sum_ranks(Pool *pool, const void *exchange_arguments);
EXPORT int octavo_gather_ranks(Pool *pool, const void *exchange_arguments);
EXPORT int octavo_send_to_stage(Pool *pool, const void *exchange_arguments);
EXPORT int octavo_receive_from_stage(Pool *pool, const void *exchange_arguments);

// Routing. `RoutingRule` in backends/base.py says what it computes.

typedef enum { SCORE_SOFTMAX, SCORE_SIGMOID, SCORE_SQRT_SOFTPLUS } Scoring;

typedef struct {
  Rows logits, expert_ids, out;  // expert_ids.data may be NULL
  const float *bias, *expert_scales;  // or NULL
  int32_t scoring, top_k, groups, top_groups, normalise;
  float eps, scaling;
} RouteArguments;

typedef struct {
  Rows x, logit, residual, out;  // residual.data may be NULL
} GateArguments;

EXPORT int octavo_route(Pool *pool, const void *route_arguments);
EXPORT int octavo_sigmoid_gate(Pool *pool, const void *gate_arguments);

// Hyper-connections, as `HyperConnectionOps` in backends/base.py defines them.

typedef struct {
  Rows x, out;
} ExpandArguments;

typedef struct {
  Rows logits;
  const float *scale, *base;
  int32_t hc_mult, sinkhorn_rounds;
  float eps;
} HyperConnectionGates;

typedef struct {
  Rows residuals, out;
  HyperConnectionGates gates;
} CollapseArguments;

typedef struct {
  Rows residuals, update, out;
  HyperConnectionGates gates;
} MergeArguments;

EXPORT int octavo_hc_expand(Pool *pool, const void *expand_arguments);
EXPORT int octavo_hc_collapse(Pool *pool, const void *collapse_arguments);
EXPORT int octavo_hc_merge(Pool *pool, const void *merge_arguments);

// Latent, sparse and compressed attention, as backends/latent.py defines them.

// One state in the cache. In each block its entries follow each other, `width` values in `entry_bytes` each.
typedef struct {
  uint8_t *data;  // NULL if the layer has no such state
  int64_t page_bytes;
  int32_t format, group, block_entries, width, tokens_per_entry, window;
  int32_t entry_bytes, rotated, byte_scales;  // the last two matter in 8 bits: see entries.h
} Entries;

typedef struct {
  int32_t head_dim, first_column, pairs, adjacent, inverse;
} Rotation;

typedef struct {
  Rows x, out;
  int32_t head_dim, start, stop;
} SliceHeadsArguments;

typedef struct {
  Rows x, cos_sin, out;  // cos_sin is the output of octavo_cos_sin
  Rotation rotation;
} RotateArguments;

typedef struct {
  Rows parts[2];  // the second may have no data
  Entries entries;
  const Batch *batch;
} StoreArguments;

typedef struct {
  Rows x;
  Entries carry, entries;
  const Batch *batch;
  const float *gate_bias, *norm, *inverse_frequencies;
  Rotation rotation;
  float norm_eps, magnitude;
} CompressArguments;

typedef struct {
  Rows queries, weights, out;
  Entries keys;
  const Batch *batch;
} IndexerArguments;

typedef struct {
  Rows queries[2], selection, out;  // the second part of the queries and the selection may have no data
  Entries window, history;
  const Batch *batch;
  const float *sinks;  // or NULL
  int32_t heads, value_dim;
  float scale;
} LatentArguments;

EXPORT int octavo_slice_heads(Pool *pool, const void *slice_heads_arguments);
EXPORT int octavo_rotate(Pool *pool, const void *rotate_arguments);
EXPORT int octavo_store_entries(Pool *pool, const void *store_arguments);
EXPORT int octavo_compress(Pool *pool, const void *compress_arguments);
EXPORT int octavo_select_entries(Pool *pool, const void *indexer_arguments);
EXPORT int octavo_attend_latent(Pool *pool, const void *latent_arguments);

// Recurrent layers, as backends/recurrent.py defines them. An input may be some columns of wider rows.

enum { NO_SLOT = -1, MAX_TAPS = 32 };

// One op's part of each of the cache's slots: see slots.h.
typedef struct {
  uint8_t *data;
  int64_t slot_bytes;
  int32_t state_values, row_values;
} Slots;

typedef struct {
  Rows x, out;
  Slots slots;
  const Batch *batch;
  const float *weight;  // [taps][channels]
  const float *bias;    // or NULL
  int32_t taps;
} ConvolveArguments;

// For both the delta rule and Mamba-2's scan: see scan.c.
typedef struct {
  Rows x, gates, out;
  Slots slots;
  const Batch *batch;
  const float *a_log, *dt_bias, *skip;  // one for each head; `skip` is Mamba-2's D
  int32_t heads, key_heads, key_dim, value_dim;
  int32_t first_query, first_key, first_value;  // columns of x
  float eps, dt_low, dt_high;
} ScanArguments;

// A pending row is a row of x, and then that of any gates.
typedef struct {
  Rows x, gates;
  Slots slots;
  const Batch *batch;
} PendingArguments;

typedef struct {
  Rows x, gates, out;
  const float *weight;
  int32_t size, weight_size, gate_first;
  float eps;
} GatedNormArguments;

EXPORT int octavo_convolve(Pool *pool, const void *convolve_arguments);
EXPORT int octavo_delta_rule(Pool *pool, const void *scan_arguments);
EXPORT int octavo_selective_scan(Pool *pool, const void *scan_arguments);
EXPORT int octavo_keep_pending(Pool *pool, const void *pending_arguments);
EXPORT int octavo_gated_norm(Pool *pool, const void *gated_norm_arguments);
