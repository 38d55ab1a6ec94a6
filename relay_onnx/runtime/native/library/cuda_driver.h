/* NVIDIA's driver, opened by name so that a library links and loads on a machine that has none. A part of cuda.c. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>

typedef unsigned long long Address;
enum { CUDA_OUT_OF_MEMORY = 2, PTX_VERSION = 5 };

typedef struct {
  void *function;
  unsigned blocks[3], threads[3], shared_bytes;
  void **parameters, **extra, *kernel, *context;
} KernelNode;

typedef struct {
  unsigned char from_port, to_port, type, reserved[5];
} Edge;

#define XYZ unsigned, unsigned, unsigned
#define DRIVER(F)                                       \
  F(cuCtxPopCurrent_v2, void **)                        \
  F(cuCtxPushCurrent_v2, void *)                        \
  F(cuDeviceGet, int *, int)                            \
  F(cuDevicePrimaryCtxRetain, void **, int)             \
  F(cuFuncGetAttribute, int *, int, void *)             \
  F(cuGetErrorName, int, const char **)                 \
  F(cuInit, unsigned)                                   \
  F(cuMemAlloc_v2, Address *, size_t)                   \
  F(cuMemFree_v2, Address)                              \
  F(cuMemcpyDtoD_v2, Address, Address, size_t)          \
  F(cuMemcpyDtoH_v2, void *, Address, size_t)           \
  F(cuMemcpyHtoD_v2, Address, const void *, size_t)     \
  F(cuModuleGetFunction, void **, void *, const char *) \
  F(cuModuleLoadData, void **, const void *)            \
  F(cuModuleUnload, void *)                             \
  F(cuStreamSynchronize, void *)                        \
  F(cuLaunchKernel, void *, XYZ, XYZ, unsigned, void *, void **, void **)

/* A driver for CUDA 12.3 has all of these. An older one does without graphs. */
#define GRAPHS(F)                                                                  \
  F(cuGraphAddDependencies_v2, void *, void **, void **, const Edge *, size_t)     \
  F(cuGraphAddKernelNode_v2, void **, void *, void **, size_t, const KernelNode *) \
  F(cuGraphCreate, void **, unsigned)                                              \
  F(cuGraphDestroy, void *)                                                        \
  F(cuGraphExecDestroy, void *)                                                    \
  F(cuGraphExecKernelNodeSetParams_v2, void *, void *, const KernelNode *)         \
  F(cuGraphInstantiateWithFlags, void **, void *, unsigned long long)              \
  F(cuGraphLaunch, void *, void *)

typedef struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
  DRIVER(DECLARE)
  GRAPHS(DECLARE)
  bool has_graphs;
  void *context;
} Driver;

static bool find_driver(Driver *driver) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define RESOLVE(name, ...) &&(*(void **)&driver->name = dlsym(library, #name))
  driver->has_graphs = library GRAPHS(RESOLVE);
  return library DRIVER(RESOLVE);
}

/* Take the primary context of the first GPU. Like every function below that gives an int, it gives a CUresult. */
static int open_gpu(Driver *driver) {
  int gpu;
  int status = driver->cuInit(0);
  if (!status) status = driver->cuDeviceGet(&gpu, 0);
  return status ? status : driver->cuDevicePrimaryCtxRetain(&driver->context, gpu);
}

/* Any thread may call, and keeps whatever context it had. */
static int leave(const Driver *driver, int status) {
  void *ours;
  driver->cuCtxPopCurrent_v2(&ours);
  return status;
}
#define IN_CONTEXT(driver, call)                                       \
  __extension__({                                                      \
    int entered = (driver)->cuCtxPushCurrent_v2((driver)->context);    \
    entered ? entered : leave(driver, call);                           \
  })
