// The ops that treat each row alone.
#include "norm.h"
#include "pool.h"

enum { ROWS_PER_ITEM = 4 };

static void normalise_rows(const void *job, int item, const Worker *worker) {
  const NormArguments *norm = job;
  for (int row = item * ROWS_PER_ITEM; row < MIN(*norm->x.count, (item + 1) * ROWS_PER_ITEM); row++)
    rms_normalise(row_at(&norm->x, row), norm->weight, norm->x.width, norm->eps, row_at(&norm->out, row));
}

int octavo_rms_norm(Pool *pool, const void *arguments) {
  const NormArguments *norm = arguments;
  pool_for(pool, CEIL_DIV(*norm->x.count, ROWS_PER_ITEM), normalise_rows, norm);
  return 0;
}

int octavo_select_outputs(Pool *pool, const void *arguments) {
  const SelectArguments *select = arguments;
  for (int i = 0; i < select->batch->outputs; i++)
    memcpy(row_at(&select->out, i), row_at(&select->x, select->batch->output_rows[i]), select->x.width * sizeof(float));
  return 0;
}

static void compute_rotation(const void *job, int row, const Worker *worker) {
  const RotationArguments *rotation = job;
  float *out = row_at(&rotation->out, row);
  int pairs = rotation->out.width / 2;
  for (int i = 0; i < pairs; i++) {
    float angle = (float)rotation->batch->positions[row] * rotation->inverse_frequencies[i];
    out[i] = cosf(angle) * rotation->magnitude;
    out[pairs + i] = sinf(angle) * rotation->magnitude;
  }
}

int octavo_rotations(Pool *pool, const void *arguments) {
  const RotationArguments *rotation = arguments;
  pool_for(pool, rotation->batch->tokens, compute_rotation, rotation);
  return 0;
}
