// Addresses of cached entries, and which of them a token may read.
#pragma once
#include "entry_codes.h"

typedef struct {
  int first, count;
} Visible;

INLINE Visible visible_entries(const Entries *entries, int position) {
  if (!entries->data) return (Visible){0};
  int end = (position + 1) / entries->tokens_per_entry, count = MIN(end, entries->window);
  return (Visible){end - count, count};
}

INLINE int sequence_of_row(const Batch *batch, int row) {
  int low = 0, high = batch->sequences - 1;
  while (low < high) {
    int middle = (low + high) / 2;
    if (row < batch->row_starts[middle + 1])
      high = middle;
    else
      low = middle + 1;
  }
  return low;
}

INLINE void *entry_at(const Entries *entries, const Batch *batch, int sequence, int index) {
  int block = group_table(batch, entries->group, sequence)[index / entries->block_entries];
  return entries->data + block * entries->page_bytes + (int64_t)(index % entries->block_entries) * entries->entry_bytes;
}
