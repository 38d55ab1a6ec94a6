/* The device of a library for a CPU: the host's own memory, and a pool of threads. */
#include "context.h"
#include "pool.c"

struct Device {
  Pool pool;
};

static bool device_open(Model *model, int threads, Failure *failure) {
  (void)failure;
  model->device = aligned_alloc(_Alignof(Device), sizeof(Device));
  if (model->device) open_pool(&model->device->pool, threads);
  return model->device;
}

static void device_close(Model *model) {
  if (model->device) close_pool(&model->device->pool);
  free(model->device);
}

static bool device_is_host(void) { return true; }

static void *device_allocate(Context *context, size_t size) { return host_allocate(context, size); }

static void device_free(const Model *model, void *data) {
  (void)model;
  free(data);
}

static bool device_copy(Context *context, void *to, bool to_device, const void *from, bool from_device, size_t size) {
  (void)context, (void)to_device, (void)from_device;
  memcpy(to, from, size);
  return true;
}

static bool device_finish(Context *context) {
  (void)context;
  return true;
}

static void device_leave(Context *context) { (void)context; }

/* TVM hands a parallel loop the variables that it uses, and codegen/calls.py makes the context the first of them.
 * It is NULL where the loop turns out to be too small for the pool. */
static int launch_in_context(Task task, void *closure, int suggested_count) {
  (void)suggested_count;
  Context *context = *(Context **)closure;
  if (!context) return task(0, &(Group){NULL, 1}, closure);
  return launch(&context->model->device->pool, task, closure, &context->has_launched);
}

static void *allocate_workspace(int device_type, int device, uint64_t size, int type_code, int bits) {
  (void)device_type, (void)device, (void)type_code, (void)bits;
  return aligned_alloc(ALIGNMENT, (size_t)(size / ALIGNMENT + 1) * ALIGNMENT);
}

static int free_workspace(int device_type, int device, void *data) {
  (void)device_type, (void)device;
  free(data);
  return 0;
}

/* TVM's code calls through these. Being hidden keeps TVM from overwriting them when it loads the library. */
INTERNAL int (*const __TVMBackendParallelLaunch)(Task, void *, int) = launch_in_context;
INTERNAL void *(*const __TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = allocate_workspace;
INTERNAL int (*const __TVMBackendFreeWorkspace)(int, int, void *) = free_workspace;
