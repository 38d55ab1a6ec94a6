/* Writing into memory that is there already. What a run overwrites of a state is saved, for the case that it fails. */
#include "context.h"

/* Up to this many rows are saved one by one. */
enum { MOST_SAVED_ROWS = 1 << 16 };

struct Saved {
  Saved *earlier;
  Block *copy; /* the rows, end to end */
  char *start;
  size_t row_size;
  size_t count;
  int64_t rows[];
};

static bool copy_rows(Context *context, const Saved *saved, bool is_restoring) {
  for (size_t place = 0; place < saved->count; place++) {
    char *row = saved->start + (size_t)saved->rows[place] * saved->row_size;
    char *copy = (char *)saved->copy->data + place * saved->row_size;
    if (!device_copy(context, is_restoring ? row : copy, true, is_restoring ? copy : row, true, saved->row_size)) {
      return false;
    }
  }
  return true;
}

static bool save(Context *context, char *start, size_t row_size, const int64_t *rows, size_t count) {
  if (!row_size || !count) return true;
  Saved *saved = malloc(sizeof *saved + count * sizeof *rows);
  if (!saved) return fail(&context->failure, OUT_OF_MEMORY, "out of memory");
  *saved = (Saved){context->saved, take_block(context, true, count * row_size, false), start, row_size, count};
  memcpy(saved->rows, rows, count * sizeof *rows);
  if (!saved->copy || !copy_rows(context, saved, false)) {
    free(saved);
    return false;
  }
  context->saved = saved;
  return true;
}

static bool save_range(Context *context, Block *block, size_t first, size_t end) {
  if (end > block->state_size) end = block->state_size;
  return first >= end || save(context, (char *)block->data + first, end - first, &(int64_t){0}, 1);
}

static void close_journal(Context *context, bool has_failed) {
  for (Saved *saved; (saved = context->saved);) {
    if (has_failed) copy_rows(context, saved, true);
    relay_onnx_release(context, saved->copy);
    context->saved = saved->earlier;
    free(saved);
  }
}

/* The program calls these. They give 0 on success. */

/* Before it overwrites these rows of a block. They are in the device's memory, so only a CPU can go by them. */
INTERNAL int relay_onnx_save_rows(Context *context, Block *block, const int64_t *rows, int64_t count,
                                  int64_t row_size) {
  if (!block->state_size) return 0;
  if (!device_is_host() || count > MOST_SAVED_ROWS) return !save_range(context, block, 0, block->state_size);
  return !save(context, block->data, (size_t)row_size, rows, (size_t)count);
}

/* Gives a block with the head and then the tail. That is `old`, which holds the head or is NULL, if nothing else has it
 * and there is room. Sizes that vary are rounded up to a power of two, so a tensor that grows is seldom moved. */
INTERNAL int relay_onnx_extend(Context *context, Block *old, const void *head, int64_t head_size, const void *tail,
                               int64_t tail_size, int32_t is_fixed, Block **result) {
  size_t kept = (size_t)head_size;
  uint64_t size = (uint64_t)(head_size + tail_size);
  bool is_ours = old && old->references == 1 && (old->spare_list || old->state_size);
  Block *block = is_ours && size <= capacity_of(old->size_class) ? old : take_block(context, true, size, is_fixed);
  if (!(*result = block)) return 1;
  if (block == old) {
    block->references++;
    if (!save_range(context, block, kept, (size_t)size)) return 1;
  } else if (kept && !device_copy(context, block->data, true, head, true, kept)) {
    return 1;
  }
  return tail_size && !device_copy(context, (char *)block->data + kept, true, tail, true, (size_t)tail_size);
}
