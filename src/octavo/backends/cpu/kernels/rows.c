// The ops that treat each row alone.
#include "activations.h"
#include "pool.h"
#include "rows.h"

enum { VALUES_PER_ITEM = 8192 };

typedef void RowTask(const void *arguments, int row);

typedef struct {
  RowTask *task;
  const void *arguments;
  int rows, rows_per_item;
} RowJob;

static void run_rows(const void *job, int item, const Worker *worker) {
  const RowJob *rows = job;
  for (int row = item * rows->rows_per_item; row < MIN(rows->rows, (item + 1) * rows->rows_per_item); row++)
    rows->task(rows->arguments, row);
}

// Runs the task for each row of x. A few short rows make one item, which wakes no other thread.
static int for_rows(Pool *pool, const Rows *x, RowTask *task, const void *arguments) {
  int most = CEIL_DIV(VALUES_PER_ITEM, x->width);
  RowJob job = {task, arguments, *x->count, pool_grain(pool, *x->count, CEIL_DIV(most, 2), most)};
  pool_for(pool, CEIL_DIV(job.rows, job.rows_per_item), run_rows, &job);
  return 0;
}

static void rms_norm_row(const void *arguments, int row) {
  const NormArguments *norm = arguments;
  float *out = row_at(&norm->out, row);
  for (int start = 0; start < norm->x.width; start += norm->size)
    rms_normalise(row_at(&norm->x, row) + start, norm->weight, norm->size, norm->eps, out + start);
  if (!norm->residual.data) return;
  const float *residual = row_at(&norm->residual, row);
  for (int i = 0, width = norm->x.width; i < width; i += LANES)
    v_store(out + i, v_load(out + i) + v_load(residual + i));
}

// x [rows][n * size] to `out`, each `size` columns by themselves, + residual.
int octavo_rms_norm(Pool *pool, const void *arguments) {
  return for_rows(pool, &((const NormArguments *)arguments)->x, rms_norm_row, arguments);
}

// A row's sums are chains of dependent additions, so several rows go together. The last may be done more than once.
enum { NORMED_ROWS = 4, ROWS_PER_ITEM = 16 };
#define EACH_ROW UNROLL for (int r = 0; r < NORMED_ROWS; r++)

static void layer_norm_rows(const LayerNormArguments *norm, int first, int count) {
  const float *x[NORMED_ROWS], *weight = norm->weight, *bias = norm->bias;
  float *out[NORMED_ROWS], means[NORMED_ROWS], scales[NORMED_ROWS];
  Floats sums[NORMED_ROWS] = {0}, squares[NORMED_ROWS] = {0};
  int width = norm->x.width, last = (width - 1) / LANES * LANES;
  Ints in_last = v_lane_indices() < width - last;
  EACH_ROW x[r] = row_at(&norm->x, first + MIN(r, count - 1)), out[r] = row_at(&norm->out, first + MIN(r, count - 1));
  for (int i = 0; i < last; i += LANES) EACH_ROW sums[r] += v_load(x[r] + i);
  EACH_ROW means[r] = v_sum_lanes(sums[r] + v_select(in_last, v_load(x[r] + last), v_splat(0))) / (float)width;
  for (int i = 0; i < last; i += LANES) {
    EACH_ROW {
      Floats centred = v_load(x[r] + i) - means[r];
      squares[r] = v_fma(centred, centred, squares[r]);
      __builtin_prefetch(out[r] + i, 1);
    }
  }
  EACH_ROW {
    Floats centred = v_select(in_last, v_load(x[r] + last) - means[r], v_splat(0));
    scales[r] = 1 / sqrtf(v_sum_lanes(v_fma(centred, centred, squares[r])) / (float)width + norm->eps);
  }
  for (int i = 0; i < width; i += LANES) {
    Floats factors = v_load_some(weight + i, width - i), added = bias ? v_load_some(bias + i, width - i) : v_splat(0);
    EACH_ROW v_store(out[r] + i, (v_load(x[r] + i) - means[r]) * scales[r] * factors + added);
  }
}

static void layer_norm_item(const void *job, int item, const Worker *worker) {
  const LayerNormArguments *norm = job;
  for (int row = item * ROWS_PER_ITEM, end = MIN(*norm->x.count, row + ROWS_PER_ITEM); row < end; row += NORMED_ROWS)
    layer_norm_rows(norm, row, end - row);
}

// x [rows][width] to out [rows][width].
int octavo_layer_norm(Pool *pool, const void *arguments) {
  const LayerNormArguments *norm = arguments;
  pool_for(pool, CEIL_DIV(*norm->x.count, ROWS_PER_ITEM), layer_norm_item, norm);
  return 0;
}

static void mean_squares_row(const void *arguments, int row) {
  const MeanSquaresArguments *means = arguments;
  const float *x = row_at(&means->x, row);
  float *out = row_at(&means->out, row);
  out[0] = mean_square(x, means->first);
  out[1] = mean_square(x + means->first, means->second);
}

// x [rows][first + second + any] to out [rows][2].
int octavo_mean_squares(Pool *pool, const void *arguments) {
  return for_rows(pool, &((const MeanSquaresArguments *)arguments)->x, mean_squares_row, arguments);
}

static void multiply_row(const void *arguments, int row) {
  const MultiplyArguments *product = arguments;
  const float *x = row_at(&product->x, row), *y = row_at(&product->y, row);
  float *out = row_at(&product->out, row);
  bool is_column = product->y.width == 1;
  for (int i = 0, width = product->x.width; i < width; i += LANES)
    v_store(out + i, v_load(x + i) * (is_column ? v_splat(*y) : v_load(y + i)));
}

// x [rows][width] and y [rows][width or 1] to out [rows][width].
int octavo_multiply(Pool *pool, const void *arguments) {
  return for_rows(pool, &((const MultiplyArguments *)arguments)->x, multiply_row, arguments);
}

static void activate_row(const void *arguments, int row) {
  const ActivateArguments *op = arguments;
  const float *x = row_at(&op->x, row);
  for (int i = 0, width = op->x.width; i < width; i += LANES)
    v_store(row_at(&op->out, row) + i, v_activate(v_load(x + i), op->activation.function, op->activation.alpha));
}

// x [rows][width] to out [rows][width].
int octavo_activate(Pool *pool, const void *arguments) {
  return for_rows(pool, &((const ActivateArguments *)arguments)->x, activate_row, arguments);
}

static void clip_row(const void *arguments, int row) {
  const ClipArguments *clip = arguments;
  Floats low = v_splat(*clip->low), high = v_splat(*clip->high);
  for (int i = 0, width = clip->x.width; i < width; i += LANES) {
    Floats x = v_load(row_at(&clip->x, row) + i);
    x = v_select(x < low, low, x);
    v_store(row_at(&clip->out, row) + i, v_select(x > high, high, x));
  }
}

// x [rows][width] to out [rows][width].
int octavo_clip(Pool *pool, const void *arguments) {
  return for_rows(pool, &((const ClipArguments *)arguments)->x, clip_row, arguments);
}

// The batch's embeddings [pictured][embedding_width] into some rows of x [tokens][width].
int octavo_place_pictures(Pool *pool, const void *arguments) {
  const PlacePicturesArguments *place = arguments;
  const Batch *batch = place->batch;
  for (int index = 0, width = place->x.width; index < batch->pictured; index++) {
    const float *embedding = batch->embeddings + (int64_t)index * batch->embedding_width + place->first_column;
    float *x = row_at(&place->x, batch->picture_rows[index]);
    for (int i = 0; i < width; i += LANES) {
      Floats values = v_load_some(embedding + i, width - i);
      v_store(x + i, place->add ? v_load(x + i) + values : values);
    }
  }
  return 0;
}

static void scale_by_position_row(const void *arguments, int row) {
  const PositionScaleArguments *scale = arguments;
  float *x = row_at(&scale->x, row);
  float factor = 1 + scale->beta * log1pf((float)(scale->batch->positions[row] / scale->period));
  for (int i = 0, end = scale->columns; i < end; i += LANES) v_store_some(x + i, v_load(x + i) * factor, end - i);
}

// x [tokens][columns + any], in place.
int octavo_scale_by_position(Pool *pool, const void *arguments) {
  return for_rows(pool, &((const PositionScaleArguments *)arguments)->x, scale_by_position_row, arguments);
}

// Logits come in few and long rows, so an item is a part of one.
static void soft_cap_part(const void *job, int item, const Worker *worker) {
  const SoftCapArguments *capped = job;
  int parts = CEIL_DIV(capped->x.width, VALUES_PER_ITEM), start = item % parts * VALUES_PER_ITEM;
  int end = MIN(capped->x.width, start + VALUES_PER_ITEM);
  float *x = row_at(&capped->x, item / parts), cap = capped->cap;
  for (int i = start; i < end; i += LANES) v_store(x + i, v_soft_cap(v_load(x + i), cap));
}

// x [rows][width], in place.
int octavo_soft_cap(Pool *pool, const void *arguments) {
  const SoftCapArguments *capped = arguments;
  pool_for(pool, *capped->x.count * CEIL_DIV(capped->x.width, VALUES_PER_ITEM), soft_cap_part, capped);
  return 0;
}

static void add_embedding_row(const void *arguments, int row) {
  const AddEmbeddingArguments *add = arguments;
  const int32_t *ids = add->by_token_type ? add->batch->token_type_ids : add->batch->positions;
  int width = add->x.width, id = MIN((ids ? ids[row] : 0) + add->offset, add->table_rows - 1);
  const float *x = row_at(&add->x, row), *embedding = add->table + (int64_t)id * width;
  float *out = row_at(&add->out, row);
  for (int i = 0; i < width; i += LANES) v_store(out + i, v_load(x + i) + v_load_some(embedding + i, width - i));
}

// x [tokens][width] and a table [table_rows][width] to out [tokens][width].
int octavo_add_embedding(Pool *pool, const void *arguments) {
  return for_rows(pool, &((const AddEmbeddingArguments *)arguments)->x, add_embedding_row, arguments);
}

static void combine_row(const void *arguments, int row) {
  const CombineArguments *combine = arguments;
  int width = combine->out.width, parts = combine->routes.width / 2;
  const float *x = row_at(&combine->x, row) + combine->first_column;
  const float *experts = parts ? row_at(&combine->routes, row) : NULL;
  float first = (float)combine->first_expert;
  float end = (float)combine->end_expert;
  for (int i = 0; i < width; i += LANES) {
    Floats sum = parts ? v_splat(0) : v_load_some(x + i, width - i);
    for (int part = 0; part < parts; part++) {
      if (experts[part] >= first && experts[part] < end)
        sum = v_fma(v_load_some(x + part * width + i, width - i), v_splat(experts[parts + part]), sum);
    }
    sum *= combine->factor;
    v_store(row_at(&combine->out, row) + i,
            combine->residual.data ? sum + v_load(row_at(&combine->residual, row) + i) : sum);
  }
}

// x [rows][k][width] and routes [rows][2 k], or with no routes x [rows][any], to out [rows][width].
int octavo_combine(Pool *pool, const void *arguments) {
  return for_rows(pool, &((const CombineArguments *)arguments)->x, combine_row, arguments);
}

static void scale_row(const void *arguments, int row) {
  const ScaleColumnsArguments *scale = arguments;
  bool uniform = scale->size == 1;
  for (int start = 0, size = uniform ? scale->x.width : scale->size; start < scale->x.width; start += size) {
    const float *x = row_at(&scale->x, row) + start;
    float *out = row_at(&scale->out, row) + start;
    for (int i = 0; i < size; i += LANES) {
      Floats factors = uniform ? v_splat(*scale->factors) : v_load_some(scale->factors + i, size - i);
      v_store_some(out + i, v_load_some(x + i, size - i) * factors, size - i);
    }
  }
}

// x [rows][n][size] times factors [size], to `out`.
int octavo_scale_columns(Pool *pool, const void *arguments) {
  return for_rows(pool, &((const ScaleColumnsArguments *)arguments)->x, scale_row, arguments);
}

// out [tokens][1].
int octavo_adapter_slots(Pool *pool, const void *arguments) {
  const SlotsArguments *slots = arguments;
  const int32_t *given = slots->batch->adapter_slots;
  for (int row = 0; row < slots->batch->tokens; row++) *row_at(&slots->out, row) = given ? (float)given[row] : 0;
  return 0;
}

// x [tokens][width] to out [outputs][width].
int octavo_select_outputs(Pool *pool, const void *arguments) {
  const SelectArguments *select = arguments;
  for (int i = 0; i < select->batch->outputs; i++)
    memcpy(row_at(&select->out, i), row_at(&select->x, select->batch->output_rows[i]), select->x.width * sizeof(float));
  return 0;
}

static void cos_sin_row(const void *job, int row, const Worker *worker) {
  const CosSinArguments *rope = job;
  const Batch *batch = rope->batch;
  int pairs = rope->out.width / 2;
  float *out = row_at(&rope->out, row);
  for (int i = 0; i < pairs; i++) {
    int offset = rope->axes && batch->rope_offsets ? batch->rope_offsets[row * ROPE_AXES + rope->axes[i]] : 0;
    pair_cos_sin(batch->positions[row] + offset, rope->inverse_frequencies[i], rope->magnitude, out + i, pairs);
  }
}

// positions [tokens] and inverse_frequencies [pairs] to out [tokens][2 pairs].
int octavo_cos_sin(Pool *pool, const void *arguments) {
  const CosSinArguments *rope = arguments;
  pool_for(pool, rope->batch->tokens, cos_sin_row, rope);
  return 0;
}
