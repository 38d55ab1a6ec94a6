/* The device of a library for CUDA: memory, copies and launches.
 *
 * A context queues its launches until it copies or waits. Everything then goes to the default stream of the first GPU.
 * That orders all work, so a block of memory can be handed out again as soon as it is released.
 */
#include "context.h"
#include "cuda_batches.h"

enum { MOST_QUEUED = 1024 };

extern INTERNAL const char relay_onnx_fatbin[];

struct Device {
  Driver driver;
  Address weights;
  void *module;
  bool kernels_overlap;
  void *kernels[];
};

struct Queue {
  Batch batch;
  size_t capacity;
  Graphs graphs;
};

static bool succeeded(const Driver *driver, int status, const char *action, Failure *failure) {
  if (status == 0) return true;
  if (status == CUDA_OUT_OF_MEMORY) {
    return fail(failure, OUT_OF_MEMORY, "the GPU has not enough memory to run the model on these inputs");
  }
  const char *name = NULL;
  driver->cuGetErrorName(status, &name);
  return fail(failure, GPU_FAULT, "%s gave %s", action, name ? name : "an unknown error");
}

#define ON_GPU(driver, call, action, failure) succeeded(driver, IN_CONTEXT(driver, call), action, failure)

/* The names have spaces between them. Launches know a kernel by its position there. */
static int load_kernels(Device *device, const char *names) {
  const Driver *driver = &device->driver;
  int status = driver->cuModuleLoadData(&device->module, relay_onnx_fatbin);
  for (void **kernel = device->kernels; *names && !status; kernel++) {
    char *name = strndup(names, strcspn(names, " "));
    status = name ? driver->cuModuleGetFunction(kernel, device->module, name) : CUDA_OUT_OF_MEMORY;
    free(name);
    names += strcspn(names, " ");
    names += strspn(names, " ");
  }
  int version = 0; /* of the PTX that the driver has chosen, which decides what `await_earlier_kernels` does */
  if (!status) driver->cuFuncGetAttribute(&version, PTX_VERSION, device->kernels[0]);
  device->kernels_overlap = version >= 90;
  return status;
}

static int upload_weights(Model *model) {
  Device *device = model->device;
  size_t size = relay_onnx_header.weights_size;
  int status = device->driver.cuMemAlloc_v2(&device->weights, size);
  if (!status) status = device->driver.cuMemcpyHtoD_v2(device->weights, model->weights, size);
  model->weights = (const void *)device->weights;
  return status;
}

static bool device_open(Model *model, int threads, Failure *failure) {
  (void)threads;
  const char *names = field_at(&relay_onnx_header, GPU_KERNELS);
  size_t most_kernels = 1;
  for (const char *letter = names; *letter; letter++) most_kernels += *letter == ' ';
  Device *device = model->device = calloc(1, sizeof *device + most_kernels * sizeof *device->kernels);
  if (!device) return false;
  Driver *driver = &device->driver;
  if (!find_driver(driver)) {
    return fail(failure, GPU_FAULT, "running on CUDA needs NVIDIA's driver, and libcuda.so.1 was not found");
  }
  bool ok = succeeded(driver, open_gpu(driver), "opening the GPU", failure) &&
            (!*names || ON_GPU(driver, load_kernels(device, names), "loading the kernels", failure)) &&
            ON_GPU(driver, upload_weights(model), "copying to the GPU", failure);
  if (ok || failure->cause != OUT_OF_MEMORY) return ok;
  return fail(failure, OUT_OF_MEMORY, "the GPU has too little free memory for the model's weights");
}

static void device_close(Model *model) {
  Device *device = model->device;
  if (device && device->weights) device_free(model, (void *)device->weights);
  if (device && device->module) IN_CONTEXT(&device->driver, device->driver.cuModuleUnload(device->module));
  free(device);
}

static bool device_is_host(void) { return false; }

static void *device_allocate(Context *context, size_t size) {
  const Driver *driver = &context->model->device->driver;
  Address address;
  return ON_GPU(driver, driver->cuMemAlloc_v2(&address, size), "allocating", &context->failure) ? (void *)address
                                                                                                : NULL;
}

/* An output may outlive its model. */
static void device_free(const Model *model, void *data) {
  Driver own;
  if (!model && (!find_driver(&own) || open_gpu(&own))) return;
  const Driver *driver = model ? &model->device->driver : &own;
  IN_CONTEXT(driver, driver->cuMemFree_v2((Address)data));
}

static bool flush(Context *context) {
  const Driver *driver = &context->model->device->driver;
  Queue *queue = context->queue;
  if (!queue || queue->batch.count == 0) return true;
  Batch batch = queue->batch;
  queue->batch = (Batch){.first = batch.first};
  return ON_GPU(driver, start_batch(driver, &queue->graphs, batch), "launching a kernel", &context->failure);
}

static bool device_copy(Context *context, void *to, bool to_device, const void *from, bool from_device, size_t size) {
  const Driver *driver = &context->model->device->driver;
  Failure *failure = &context->failure;
  if (!flush(context)) return false;
  if (!to_device)
    return ON_GPU(driver, driver->cuMemcpyDtoH_v2(to, (Address)from, size), "copying from the GPU", failure);
  if (!from_device)
    return ON_GPU(driver, driver->cuMemcpyHtoD_v2((Address)to, from, size), "copying to the GPU", failure);
  return ON_GPU(driver, driver->cuMemcpyDtoD_v2((Address)to, (Address)from, size), "copying", failure);
}

static bool device_finish(Context *context) {
  const Driver *driver = &context->model->device->driver;
  bool has_started = flush(context);
  return ON_GPU(driver, driver->cuStreamSynchronize(NULL), "running the kernels", &context->failure) && has_started;
}

static void device_leave(Context *context) {
  const Driver *driver = &context->model->device->driver;
  Queue *queue = context->queue;
  if (!queue) return;
  IN_CONTEXT(driver, forget_batches(driver, &queue->graphs));
  free(queue->batch.first);
  free(queue);
}

static bool make_room(Context *context, size_t bytes) {
  if (!context->queue && (context->queue = calloc(1, sizeof(Queue)))) {
    context->queue->graphs.kernels_overlap = context->model->device->kernels_overlap;
  }
  Queue *queue = context->queue;
  if (!queue) return false;
  bytes += queue->batch.bytes;
  if (bytes <= queue->capacity) return true;
  Launch *larger = realloc(queue->batch.first, 4 * bytes);
  if (!larger) return false;
  queue->batch.first = larger;
  queue->capacity = 4 * bytes;
  return true;
}

/* The program calls these. They give 0 on success. */

INTERNAL int relay_onnx_launch(Context *context, int32_t kernel, int64_t blocks, int32_t threads, const uint64_t *words,
                               int32_t count) {
  Launch head = {context->model->device->kernels[kernel], (uint64_t)blocks, (uint64_t)threads, (uint64_t)count};
  if (!make_room(context, size_of(&head))) return !fail(&context->failure, OUT_OF_MEMORY, "out of memory");
  Batch *batch = &context->queue->batch;
  Launch *launch = memcpy((char *)batch->first + batch->bytes, &head, sizeof head);
  memcpy(launch->words, words, (size_t)count * sizeof *words);
  batch->bytes += size_of(&head);
  return ++batch->count == MOST_QUEUED && !flush(context);
}

INTERNAL int relay_onnx_download(Context *context, void *to, const void *from, int64_t size) {
  return !device_copy(context, to, false, from, true, (size_t)size);
}

INTERNAL int relay_onnx_upload(Context *context, void *to, const void *from, int64_t size) {
  return !device_copy(context, to, true, from, false, (size_t)size);
}
