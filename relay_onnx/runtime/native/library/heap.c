/* A context's memory. Blocks are counted references, and one that is released waits for the next of its size. */
#include "context.h"

/* Sizes go up in steps of at most an eighth. One that differs from run to run is rounded to a power of two, so that
 * the heap stops growing. */
static int size_class_of(size_t size, bool is_fixed) {
  uint64_t last = size < 8 * ALIGNMENT ? 8 * ALIGNMENT - 1 : size - 1;
  int shift = 60 - __builtin_clzll(last);
  return 8 * shift + (is_fixed ? (int)(last >> shift & 7) : 7);
}

static size_t capacity_of(int size_class) { return (size_t)(9 + size_class % 8) << size_class / 8; }

/* Lists are in order of address, so that each run gets the blocks that the last one got, and a CUDA graph fits. */
static void make_spare(Block *block) {
  Block **list = block->spare_list;
  while (*list && (uintptr_t)(*list)->data < (uintptr_t)block->data) list = &(*list)->next_spare;
  block->references = 0;
  block->next_spare = *list;
  *list = block;
}

static void free_block(const Model *model, Block *block) {
  if (block->is_on_device) {
    device_free(model, block->data);
  } else {
    free_aligned(block->data);
  }
  free_aligned(block);
}

static Heap *heap_of(Context *context, bool is_on_device) {
  return is_on_device ? &context->on_device : &context->downloads;
}

static void free_spare_blocks(const Model *model, Heap *heap) {
  for (Block **link = &heap->all, *block; (block = *link);) {
    if (block->references) {
      link = &block->next;
    } else {
      *link = block->next;
      free_block(model, block);
    }
  }
  memset(heap->spare, 0, sizeof heap->spare);
}

static void adopt(Context *context, Block *block) {
  Heap *heap = heap_of(context, block->is_on_device);
  block->spare_list = &heap->spare[block->size_class];
  block->next = heap->all;
  heap->all = block;
}

static void disown(Context *context, Block *block) {
  Block **link = &heap_of(context, block->is_on_device)->all;
  while (*link != block) link = &(*link)->next;
  *link = block->next;
}

static void *out_of_memory(Context *context) {
  fail(&context->failure, OUT_OF_MEMORY, "there is not enough memory to run the model on these inputs");
  return NULL;
}

static void *host_allocate(Context *context, size_t size) {
  void *data = allocate_aligned(ALIGNMENT, size);
  return data ? data : out_of_memory(context);
}

static Block *new_block(Context *context, bool is_on_device, int size_class) {
  void *(*allocate)(Context *, size_t) = is_on_device ? device_allocate : host_allocate;
  Block *block = host_allocate(context, ALIGNMENT);
  _Static_assert(sizeof *block <= ALIGNMENT, "a block's head fits one cache line");
  if (!block) return NULL;
  void *data = allocate(context, capacity_of(size_class));
  if (!data && context->failure.cause == OUT_OF_MEMORY && device_finish(context)) {
    free_spare_blocks(context->model, heap_of(context, is_on_device));
    data = allocate(context, capacity_of(size_class));
  }
  if (!data) {
    free_aligned(block);
    return NULL;
  }
  *block = (Block){.data = data, .references = 1, .size_class = size_class, .is_on_device = is_on_device};
  adopt(context, block);
  return block;
}

static Block *take_block(Context *context, bool is_on_device, uint64_t size, bool is_fixed) {
  if (size > PTRDIFF_MAX) return out_of_memory(context); /* the program counts in 64 bits, even where addresses have 32 */
  int size_class = size_class_of((size_t)size, is_fixed);
  Block **list = &heap_of(context, is_on_device)->spare[size_class];
  Block *block = *list;
  if (!block) return new_block(context, is_on_device, size_class);
  *list = block->next_spare;
  block->references = 1;
  return block;
}

/* Release every block but those that are `kept`, of which some may be NULL. */
static void reclaim(Heap *heap, Block *const *kept, int count) {
  for (Block *block = heap->all; block; block = block->next) {
    bool is_kept = false;
    for (int position = 0; position < count; position++) is_kept |= kept[position] == block;
    if (block->references && !is_kept) make_spare(block);
  }
}

/* The program calls these. */

INTERNAL int relay_onnx_allocate(Context *context, int64_t size, int32_t is_fixed, Block **block) {
  return !(*block = take_block(context, true, (uint64_t)size, is_fixed));
}

INTERNAL void relay_onnx_retain(Context *context, Block *block) {
  (void)context;
  block->references++;
}

INTERNAL void relay_onnx_release(Context *context, Block *block) {
  (void)context;
  if (--block->references == 0 && block->spare_list) make_spare(block);
}
