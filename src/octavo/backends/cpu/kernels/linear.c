// Every product with weights: dense, grouped and routed, with LoRA and the epilogue fused in.
//
// out[M][N] = x[M][K] @ W[N][K].T, where each of the M entries is one row times one of the op's matrices. Entries are
// sorted by matrix and then by adapter, and cut into blocks of up to BLOCK_M that share a matrix.
// An item of work is one block times one panel, so all the experts of a layer make a single queue.
#include "amx.h"
#include "epilogue.h"
#include "panel.h"
#include "pool.h"

enum { BLOCK_M = 256, RUN_ROWS = 48, PREPARE_ROWS = 4 };

// Where threads outnumber the usual items, blocks get shorter and rows are prepared in parts, down to these.
enum { SHORTEST_BLOCK = 32, FEWEST_PREPARED_GROUPS = 4 };

typedef struct {
  const Matrix *matrix;
  const Entry *entries;
  Operand x;  // which also counts the entries
  int first_run, runs;
} Block;

// Rows of a block that have the same adapter.
typedef struct {
  const Block *block;
  const Adapter *adapter;
  int first_row;
  Operand x, shrunk;  // x is the block's, unless A and the base matrix need it prepared differently
} Run;

typedef struct {
  const LinearArguments *linear;
  int entry_count, block_count, run_count, panels;
  int prepared_rows, prepared_inputs;  // in an item of preparation
  Entry *entries;
  Block *blocks;
  Run *runs;
  uint8_t *spare;  // the scratch memory that is not yet taken
} Product;

typedef struct {
  DecodedGroup decoded;
  float sums[BLOCK_M][PANEL], shrunk[RUN_ROWS][GROUP];
} Scratch;
_Static_assert(sizeof(Scratch) <= WORKER_SCRATCH_BYTES, "a block's sums must fit a worker's scratch");

static void prepare_rows(const void *job, int item, const Worker *worker) {
  const Product *product = job;
  int first = item * product->prepared_rows;
  for (int index = first; index < MIN(product->entry_count, first + product->prepared_rows); index++) {
    const Entry *entry = &product->entries[index];
    const Block *block = &product->blocks[entry->block];
    prepare_row(block->matrix, entry->x, &block->x, entry - block->entries);
  }
}

static void prepare_part_of_row(const void *job, int item, const Worker *worker) {
  const Product *product = job;
  const Entry *entry = &product->entries[item % product->entry_count];
  const Block *block = &product->blocks[entry->block];
  int first = item / product->entry_count * product->prepared_inputs;
  int end = MIN(block->matrix->K, first + product->prepared_inputs);
  prepare_inputs(block->matrix, entry->x, first, end, &block->x, entry - block->entries);
}

static void prepare_operands(Pool *pool, Product *product) {
  int entries = product->entry_count, K = product->linear->matrices[0]->K, groups = CEIL_DIV(K, GROUP);
  product->prepared_rows = pool_grain(pool, entries, 1, PREPARE_ROWS);
  product->prepared_inputs = GROUP * pool_grain(pool, entries * groups, FEWEST_PREPARED_GROUPS, groups);
  bool takes_whole_rows = product->prepared_inputs >= K;
  for (int index = 0; index < product->block_count; index++)
    takes_whole_rows |= is_split(product->blocks[index].matrix);
  if (takes_whole_rows)
    pool_for(pool, CEIL_DIV(entries, product->prepared_rows), prepare_rows, product);
  else
    pool_for(pool, entries * CEIL_DIV(K, product->prepared_inputs), prepare_part_of_row, product);
}

// LoRA's shrink: x[rows][K] @ A.T to [rows][lora_rank], prepared as the operand of the expand.
static void shrink_run(const void *job, int item, const Worker *worker) {
  const Run *run = &((const Product *)job)->runs[item];
  const Matrix *shrink = run->adapter->shrink;
  Scratch *scratch = worker->scratch;
  int rows = run->shrunk.rows;
  bool has_own = run->x.data != run->block->x.data;
  for (int row = 0; has_own && row < rows; row++)
    prepare_row(shrink, run->block->entries[run->first_row + row].x, &run->x, row);
  for (int start = 0; start < shrink->N; start += GROUP) {
    int count = MIN(GROUP, shrink->N - start);
    for (int column = 0; column < count; column += PANEL) {
      memset(scratch->sums, 0, rows * sizeof scratch->sums[0]);
      int panel = (start + column) / PANEL;
      multiply_panel(shrink, panel, &run->x, has_own ? 0 : run->first_row, rows, scratch->sums, &scratch->decoded);
      for (int row = 0; row < rows; row++)
        memcpy(&scratch->shrunk[row][column], scratch->sums[row], sizeof(float[PANEL]));
    }
    for (int row = 0; row < rows; row++)
      prepare_group(run->adapter->expand, scratch->shrunk[row], count, &run->shrunk, start / GROUP, row);
  }
}

static void multiply_block(const void *job, int item, const Worker *worker) {
  const Product *product = job;
  const Block *block = &product->blocks[item / product->panels];
  const Matrix *matrix = block->matrix;
  Scratch *scratch = worker->scratch;
  int panel = item % product->panels, rows = block->x.rows;
  int first = panel * panel_outputs(matrix), count = MIN(panel_outputs(matrix), matrix->N - first);
  static const float no_bias[PANEL];
  const float *bias = matrix->bias ? matrix->bias + panel * PANEL : no_bias;
  Epilogue epilogue = {matrix, block->entries, bias, scratch->sums, rows, first, count};
  begin_epilogue(&epilogue);
  if (!block->runs) return multiply_and_finish(matrix, panel, &block->x, &scratch->decoded, &epilogue);
  start_sums(&epilogue);
  multiply_panel(matrix, panel, &block->x, 0, rows, scratch->sums, &scratch->decoded);
  for (int index = 0; index < block->runs; index++) {
    const Run *run = &product->runs[block->first_run + index];
    multiply_panel(run->adapter->expand, panel, &run->shrunk, 0, run->shrunk.rows, scratch->sums + run->first_row,
                   &scratch->decoded);
  }
  finish_rows(&epilogue, 0, rows);
}

static void *take(Product *product, size_t bytes) {
  void *taken = product->spare;
  product->spare += ROUND_UP(bytes, LINE);
  return taken;
}

static Operand take_operand(Product *product, const Matrix *matrix, int rows) {
  size_t slots = (size_t)CEIL_DIV(matrix->K, GROUP) * rows * rows_per_entry(matrix);
  bool fixed = takes_integers(matrix);
  return (Operand){take(product, slots * operand_row_bytes(fixed)),
                   fixed ? take(product, slots * sizeof(FixedRow)) : NULL,
                   is_fixed(matrix->format) ? take(product, slots * operand_row_bytes(true)) : NULL, rows,
                   has_nibble_runs(matrix) ? take(product, slots * sizeof(float[GROUP / NIBBLE_RUN])) : NULL};
}

static int slot_of(const LinearArguments *linear, int row) {
  return linear->slots.data ? (int)*row_at(&linear->slots, row) : 0;
}

// Matrices that another rank holds all count as number `matrix_count`, so their entries sort last and are dropped.
static int matrix_of(const LinearArguments *linear, int row, int use) {
  int index = linear->routes.data ? (int)row_at(&linear->routes, row)[use] - linear->first_matrix : use;
  return index < 0 ? linear->matrix_count : MIN(index, linear->matrix_count);
}

static const Adapter *adapter_of(const Matrix *matrix, int slot) {
  return slot < matrix->adapter_slots && matrix->adapters[slot].shrink ? &matrix->adapters[slot] : NULL;
}

// A counting sort on the key matrix * slots + slot. Returns where the entries of each key end.
static const int *sort_entries(Product *product, int slots) {
  const LinearArguments *linear = product->linear;
  const Matrix *shape = linear->matrices[0];
  int rows = *linear->x.count, keys = (linear->matrix_count + 1) * slots;
  int *next = memset(take(product, (keys + 1) * sizeof(int)), 0, (keys + 1) * sizeof(int));
  for (int row = 0; row < rows; row++)
    for (int use = 0; use < linear->uses; use++) next[matrix_of(linear, row, use) * slots + slot_of(linear, row) + 1]++;
  for (int key = 0; key < keys; key++) next[key + 1] += next[key];
  int x_step = linear->x.width == shape->K ? 0 : shape->K;
  for (int row = 0; row < rows; row++) {
    const float *residual = linear->residual.data ? row_at(&linear->residual, row) : NULL;
    for (int use = 0, slot = slot_of(linear, row); use < linear->uses; use++) {
      product->entries[next[matrix_of(linear, row, use) * slots + slot]++] = (Entry){
          row_at(&linear->x, row) + use * x_step, residual, row_at(&linear->out, row) + use * shape->N, slot};
    }
  }
  return next;
}

static void add_block(Product *product, const Matrix *matrix, Entry *entries, int rows) {
  int index = product->block_count++;
  Block *block = &product->blocks[index];
  *block = (Block){matrix, entries, take_operand(product, matrix, rows), product->run_count};
  for (int first = 0, end = 0; first < rows; first = end) {
    while (end < MIN(rows, first + RUN_ROWS) && entries[end].slot == entries[first].slot) entries[end++].block = index;
    const Adapter *adapter = adapter_of(matrix, entries[first].slot);
    if (!adapter) continue;
    bool reads_plainly = !is_integer(matrix->format) && !is_split(matrix) && matrix->format != BFLOAT16_QUADS;
    bool reads_alike = reads_plainly && !matrix->input_scales && !adapter->shrink->input_scales;
    Operand x = reads_alike ? block->x : take_operand(product, adapter->shrink, end - first);
    product->runs[product->run_count++] =
        (Run){block, adapter, first, x, take_operand(product, adapter->expand, end - first)};
    block->runs++;
  }
}

// A bound on what `take` hands out. Most of it is never touched.
static size_t scratch_bytes(const LinearArguments *linear, size_t entries, int slots) {
  int lora_rank = 0;
  for (int index = 0; slots > 1 && index < linear->matrix_count; index++) {
    for (int slot = 1; slot < slots; slot++) {
      const Adapter *adapter = adapter_of(linear->matrices[index], slot);
      if (adapter) lora_rank = MAX(lora_rank, adapter->expand->K);
    }
  }
  size_t groups = CEIL_DIV(linear->matrices[0]->K, GROUP) * (lora_rank ? 2 : 1) + CEIL_DIV(lora_rank, GROUP);
  size_t per_entry = groups * (operand_row_bytes(false) + LINE) + sizeof(Entry) + sizeof(Block) + sizeof(Run);
  return entries * per_entry + ((size_t)(linear->matrix_count + 1) * slots + 1) * sizeof(int) + 12 * LINE;
}

int octavo_linear(Pool *pool, const void *arguments) {
  const LinearArguments *linear = arguments;
  int rows = *linear->x.count, slots = 1;
  for (int row = 0; row < rows; row++) slots = MAX(slots, slot_of(linear, row) + 1);
  Product product = {linear, rows * linear->uses, .panels = panel_count(linear->matrices[0])};
  product.spare = pool_scratch(pool, scratch_bytes(linear, product.entry_count, slots));
  if (!product.spare) return ENOMEM;
  product.entries = take(&product, product.entry_count * sizeof(Entry));
  product.blocks = take(&product, product.entry_count * sizeof(Block));
  product.runs = take(&product, product.entry_count * sizeof(Run));

  const int *ends = sort_entries(&product, slots);
  product.entry_count = ends[linear->matrix_count * slots - 1];
  int block_m = pool_grain(pool, (int64_t)product.entry_count * product.panels, SHORTEST_BLOCK, BLOCK_M);
  for (int index = 0, first = 0; index < linear->matrix_count; index++) {
    int end = ends[index * slots + slots - 1];
    for (int blocks = CEIL_DIV(end - first, block_m); blocks; blocks--) {
      int count = CEIL_DIV(end - first, blocks);
      add_block(&product, linear->matrices[index], product.entries + first, count);
      first += count;
    }
  }
  prepare_operands(pool, &product);
  pool_for(pool, product.run_count, shrink_run, &product);
  pool_for(pool, product.block_count * product.panels, multiply_block, &product);
  return 0;
}
