/* NVIDIA's driver, opened by name so that a library links and loads on a machine that has none. A part of cuda.c. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <tvm/ffi/c_api.h>

typedef unsigned long long Address;
enum { OUT_OF_MEMORY = 2, PTX_VERSION = 5 };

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

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
DRIVER(DECLARE)
GRAPHS(DECLARE)

static void *context;
static bool has_graphs;

static bool open_driver(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
#define RESOLVE(name, ...) &&(*(void **)&name = dlsym(driver, #name))
  has_graphs = driver GRAPHS(RESOLVE);
  return driver DRIVER(RESOLVE);
}

/* A host function reports a failure in words of its own, so `device_finish` raises the real cause again. */
static _Thread_local struct {
  int status;
  char message[160];
} failure;

static int raise_failure(void) {
  TVMFFIErrorSetRaisedFromCStr(failure.status == OUT_OF_MEMORY ? "MemoryError" : "RuntimeError", failure.message);
  return -1;
}

static int checked(int status, const char *action) {
  if (status == 0) return 0;
  const char *name = NULL;
  if (cuGetErrorName) cuGetErrorName(status, &name);
  failure.status = status;
  snprintf(failure.message, sizeof failure.message, "%s gave %s", action, name ? name : "an unknown error");
  return raise_failure();
}

/* Any thread may call, and keeps whatever context it had. */
static int leave(int status) {
  void *ours;
  cuCtxPopCurrent_v2(&ours);
  return status;
}
#define IN_CONTEXT(call) __extension__({ int entered = cuCtxPushCurrent_v2(context); entered ? entered : leave(call); })
