/* The GPU's side of a library: memory, copies and launches. This is linked into every Relax library for CUDA.
 *
 * A thread queues its launches until it copies or waits. Everything then goes to the default stream of the first GPU.
 * That orders all work, so a block of memory can be handed out again as soon as its tensor is released.
 */
#define _GNU_SOURCE
#include "cuda_batches.h"

#define INTERNAL __attribute__((visibility("hidden")))
#define EXPORTED __attribute__((visibility("default")))
#define PACKED(name) \
  EXPORTED int __tvm_ffi_##name(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result)

enum { LEAST_BLOCK = 256, LARGEST_STEP = 16 << 20, MOST_QUEUED = 1024 };

extern INTERNAL const char device_fatbin[];

static void *module, **kernels;

typedef struct Block {
  Address address;
  size_t size;
  struct Block *next;
} Block;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Block *spare;
static bool stopped;

static _Thread_local struct {
  Batch batch;
  size_t capacity;
  Block *spare; /* These launches may use them, so no other thread can have them yet. */
} queue;

/* Lists are in order of address, so that each run gets the blocks that the last one got, and its graph fits. */
static void push(Block **list, Block *block) {
  while (*list && (*list)->address < block->address) list = &(*list)->next;
  block->next = *list;
  *list = block;
}

static Block *pop_of_size(Block **list, size_t size) {
  while (*list && (*list)->size != size) list = &(*list)->next;
  Block *block = *list;
  if (block) *list = block->next;
  return block;
}

static int flush(void) {
  if (queue.batch.count == 0) return 0;
  int status = IN_CONTEXT(start_batch(queue.batch));
  free(queue.batch.first);
  pthread_mutex_lock(&mutex);
  while (queue.spare) push(&spare, pop_of_size(&queue.spare, queue.spare->size));
  pthread_mutex_unlock(&mutex);
  memset(&queue, 0, sizeof queue);
  return checked(status, "launching a kernel");
}

static void free_spare_blocks(void) {
  pthread_mutex_lock(&mutex);
  Block *block = spare;
  spare = NULL;
  pthread_mutex_unlock(&mutex);
  for (Block *next; block; block = next) {
    next = block->next;
    IN_CONTEXT(cuMemFree_v2(block->address));
    free(block);
  }
}

/* Sizes go up in steps of at most an eighth, so that tensors of about one size share blocks. */
static int take_block(size_t size, Block **taken) {
  size_t step = LEAST_BLOCK;
  while (step < LARGEST_STEP && 16 * step <= size) step *= 2;
  size = size ? (size + step - 1) / step * step : step;

  if ((*taken = pop_of_size(&queue.spare, size))) return 0;
  pthread_mutex_lock(&mutex);
  *taken = pop_of_size(&spare, size);
  pthread_mutex_unlock(&mutex);
  if (*taken) return 0;

  Block *block = *taken = malloc(sizeof *block);
  if (!block) return checked(OUT_OF_MEMORY, "allocating");
  block->size = size;
  int status = IN_CONTEXT(cuMemAlloc_v2(&block->address, size));
  if (status == OUT_OF_MEMORY && flush() == 0) {
    free_spare_blocks();
    status = IN_CONTEXT(cuMemAlloc_v2(&block->address, size));
  }
  if (status) free(block);
  return checked(status, "allocating");
}

/* An output may outlive its model. The library is linked so that it is never unloaded. */
static void release_tensor(DLManagedTensor *tensor) {
  Block *block = tensor->manager_ctx;
  free(tensor);
  pthread_mutex_lock(&mutex);
  push(queue.batch.count ? &queue.spare : &spare, block);
  bool is_orphan = stopped;
  pthread_mutex_unlock(&mutex);
  if (is_orphan) free_spare_blocks();
}

static const void *contents(const TVMFFIAny *object) { return (const char *)object->v_ptr + sizeof(TVMFFIObject); }

static const DLTensor *as_tensor(const TVMFFIAny *any) {
  return any->type_index == kTVMFFITensor ? contents(any) : any->v_ptr;
}

static char *start_of(const DLTensor *tensor) { return (char *)tensor->data + tensor->byte_offset; }

static size_t byte_size(const DLTensor *tensor) {
  size_t size = (tensor->dtype.bits + 7) / 8;
  for (int axis = 0; axis < tensor->ndim; axis++) size *= tensor->shape[axis];
  return size;
}

/* (shape, dtype): a tensor on the GPU. */
PACKED(device_allocate) {
  const TVMFFIShapeCell *shape = contents(&arguments[0]);
  DLManagedTensor *managed = malloc(sizeof *managed + (2 * shape->size + 1) * sizeof(int64_t));
  if (!managed) return checked(OUT_OF_MEMORY, "allocating");
  int64_t *extents = (int64_t *)(managed + 1), *strides = extents + shape->size, stride = 1;
  for (size_t axis = shape->size; axis--; stride *= extents[axis]) {
    extents[axis] = shape->data[axis];
    strides[axis] = stride;
  }
  DLTensor tensor = {NULL, {kDLCUDA, 0}, (int32_t)shape->size, arguments[1].v_dtype, extents, strides, 0};
  Block *block;
  if (take_block(byte_size(&tensor), &block)) {
    free(managed);
    return -1;
  }
  tensor.data = (void *)block->address;
  *managed = (DLManagedTensor){tensor, block, release_tensor};
  if (TVMFFITensorFromDLPack(managed, 0, 0, &result->v_ptr)) return -1;
  result->type_index = kTVMFFITensor;
  return 0;
}

INTERNAL int device_read(void *to, const void *from, int64_t size) {
  return flush() ? -1 : checked(IN_CONTEXT(cuMemcpyDtoH_v2(to, (Address)from, size)), "copying from the GPU");
}

INTERNAL int device_write(void *to, const void *from, int64_t size) {
  return flush() ? -1 : checked(IN_CONTEXT(cuMemcpyHtoD_v2((Address)to, from, size)), "copying to the GPU");
}

/* (to, from): tensors of one size, of which at least one is on the GPU. */
PACKED(device_copy) {
  const DLTensor *to = as_tensor(&arguments[0]), *from = as_tensor(&arguments[1]);
  size_t size = byte_size(from);
  if (size == 0) return 0;
  if (to->device.device_type == kDLCPU) return device_read(start_of(to), start_of(from), size);
  if (from->device.device_type == kDLCPU) return device_write(start_of(to), start_of(from), size);
  if (flush()) return -1;
  return checked(IN_CONTEXT(cuMemcpyDtoD_v2((Address)start_of(to), (Address)start_of(from), size)), "copying");
}

INTERNAL int device_launch(int32_t kernel, int64_t blocks, int32_t threads, uint64_t *words, int32_t count) {
  Batch *batch = &queue.batch;
  Launch head = {kernels[kernel], blocks, threads, count};
  size_t bytes = batch->bytes + size_of(&head);
  if (bytes > queue.capacity) {
    Launch *larger = realloc(batch->first, 4 * bytes);
    if (!larger) return checked(OUT_OF_MEMORY, "allocating");
    batch->first = larger, queue.capacity = 4 * bytes;
  }
  Launch *launch = memcpy((char *)batch->first + batch->bytes, &head, sizeof head);
  memcpy(launch->words, words, count * sizeof *words);
  batch->bytes = bytes;
  return ++batch->count == MOST_QUEUED ? flush() : 0;
}

/* (): wait for the GPU, and raise whatever has gone wrong in this thread since the last such call. */
PACKED(device_finish) {
  flush();
  int status = IN_CONTEXT(cuStreamSynchronize(NULL));
  int outcome = failure.status ? raise_failure() : checked(status, "running the kernels");
  failure.status = 0;
  return outcome;
}

/* (*names): load the kernels, which launches then know by their positions. The driver has been initialised. */
PACKED(device_start) {
  int device;
  if (!open_driver()) return checked(-1, "opening libcuda.so.1");
  if (checked(cuDeviceGet(&device, 0), "opening the GPU")) return -1;
  if (checked(cuDevicePrimaryCtxRetain(&context, device), "opening the GPU")) return -1;
  if (count == 0) return 0;
  if (!(kernels = calloc(count, sizeof *kernels))) return checked(OUT_OF_MEMORY, "allocating");
  if (checked(IN_CONTEXT(cuModuleLoadData(&module, device_fatbin)), "loading the kernels")) return -1;
  for (int index = 0; index < count; index++) {
    const TVMFFIAny *name = &arguments[index]; /* none is short enough to be held in the argument itself */
    const char *text = name->type_index == kTVMFFIRawStr ? name->v_c_str : ((TVMFFIByteArray *)contents(name))->data;
    if (checked(IN_CONTEXT(cuModuleGetFunction(&kernels[index], module, text)), "loading the kernels")) return -1;
  }
  int version = 0; /* of the PTX that the driver has chosen, which decides what `await_earlier_kernels` does */
  kernels_overlap = IN_CONTEXT(cuFuncGetAttribute(&version, PTX_VERSION, kernels[0])) == 0 && version >= 90;
  return 0;
}

/* (): give back the kernels and all memory that no tensor holds. */
PACKED(device_stop) {
  pthread_mutex_lock(&mutex);
  stopped = true;
  pthread_mutex_unlock(&mutex);
  free_spare_blocks();
  if (module) IN_CONTEXT((forget_batches(), cuModuleUnload(module)));
  free(kernels);
  module = kernels = NULL;
  return 0;
}
