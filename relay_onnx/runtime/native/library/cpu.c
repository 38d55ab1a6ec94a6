/* The device of a library for a CPU: the host's own memory, and a pool of threads. */
#include "host_memory.h"
#include "pool.c"

struct Device {
  Pool pool;
};

static bool device_open(Model *model, int threads, Failure *failure) {
  (void)failure;
  model->device = allocate_aligned(_Alignof(Device), sizeof(Device));
  if (model->device) open_pool(&model->device->pool, threads);
  return model->device;
}

static void device_close(Model *model) {
  if (model->device) close_pool(&model->device->pool);
  free_aligned(model->device);
}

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
  return allocate_aligned(ALIGNMENT, (size_t)(size / ALIGNMENT + 1) * ALIGNMENT);
}

static int free_workspace(int device_type, int device, void *data) {
  (void)device_type, (void)device;
  free_aligned(data);
  return 0;
}

/* TVM's code calls through these, and has weak definitions of its own. Being hidden keeps TVM from overwriting them when
 * it loads the library. On Windows both must be weak, and the first that is linked wins. */
#if defined(_WIN32)
#define OVERRIDING __attribute__((selectany))
#else
#define OVERRIDING INTERNAL
#endif

OVERRIDING int (*const __TVMBackendParallelLaunch)(Task, void *, int) = launch_in_context;
OVERRIDING void *(*const __TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = allocate_workspace;
OVERRIDING int (*const __TVMBackendFreeWorkspace)(int, int, void *) = free_workspace;
