/* As much of the C interfaces of TVM's FFI and of DLPack as is used here. Nothing links with TVM. */
#ifndef RELAY_ONNX_TVM_ABI_H
#define RELAY_ONNX_TVM_ABI_H

#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum {
  TVM_INTEGER = 1,
  TVM_BOOL = 2,
  TVM_BORROWED_TENSOR = 7,
  TVM_BORROWED_STRING = 8,
  TVM_SHORT_STRING = 11,
  TVM_FIRST_OBJECT = 64,
  TVM_STRING = 65,
  TVM_FUNCTION = 68,
  TVM_TENSOR = 70,
  TVM_ARRAY = 71,
  TVM_MAP = 72,
};
enum { TVM_OBJECT_HEADER_BYTES = 24, DLPACK_CPU = 1, DLPACK_CUDA = 2 };

typedef struct {
  int32_t type;
  uint32_t padding;
  union {
    int64_t integer;
    const void *pointer;
    char short_string[8];
  };
} TvmValue;

/* The bytes of a string, or the items of an array. */
typedef struct {
  const void *data;
  size_t size;
} TvmSpan;

typedef struct {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} DlpackType;

typedef struct {
  void *data;
  int32_t device_type;
  int32_t device;
  int32_t rank;
  DlpackType type;
  int64_t *shape;
  int64_t *strides;
  uint64_t byte_offset;
} DlpackTensor;

typedef struct DlpackOwner {
  DlpackTensor tensor;
  void *unused;
  void (*release)(struct DlpackOwner *);
} DlpackOwner;

typedef int TvmFunction(void *self, const TvmValue *arguments, int32_t count, TvmValue *result);

#define TVM_FUNCTIONS(F)                                                                 \
  F(int, DataTypeFromString, const TvmSpan *, DlpackType *)                              \
  F(void, ErrorMoveFromRaised, const void **)                                            \
  F(void, ErrorSetRaisedFromCStr, const char *, const char *)                            \
  F(int, FunctionCall, const void *, const TvmValue *, int32_t, TvmValue *)              \
  F(int, FunctionCreate, void *, TvmFunction *, void (*)(void *), const void **)         \
  F(int, FunctionGetGlobal, const TvmSpan *, const void **)                              \
  F(int, ObjectDecRef, const void *)                                                     \
  F(int, TensorFromDLPack, DlpackOwner *, int32_t, int32_t, const void **)

typedef struct {
#define DECLARE_TVM_FUNCTION(result, name, ...) result (*name)(__VA_ARGS__);
  TVM_FUNCTIONS(DECLARE_TVM_FUNCTION)
} Tvm;

/* Whether the process has loaded TVM's FFI. */
static inline bool find_tvm(Tvm *tvm) {
#define FIND_TVM_FUNCTION(result, name, ...) &&(*(void **)&tvm->name = dlsym(RTLD_DEFAULT, "TVMFFI" #name))
  return true TVM_FUNCTIONS(FIND_TVM_FUNCTION);
}

static inline const void *tvm_payload(TvmValue object) {
  return (const char *)object.pointer + TVM_OBJECT_HEADER_BYTES;
}

static inline void tvm_release(const Tvm *tvm, TvmValue value) {
  if (value.type >= TVM_FIRST_OBJECT) tvm->ObjectDecRef(value.pointer);
}

/* This and the two that follow give 0, or leave an error with TVM. */
static inline int tvm_raise(const Tvm *tvm, const char *kind, const char *message) {
  tvm->ErrorSetRaisedFromCStr(kind, message);
  return -1;
}

static inline int tvm_call(const Tvm *tvm, const char *name, TvmValue *result, const TvmValue *arguments, int count) {
  const void *function = NULL;
  if (tvm->FunctionGetGlobal(&(TvmSpan){name, strlen(name)}, &function)) return -1;
  if (!function) return tvm_raise(tvm, "RuntimeError", "TVM's runtime lacks a function");
  *result = (TvmValue){0};
  int status = tvm->FunctionCall(function, arguments, count, result);
  tvm->ObjectDecRef(function);
  return status;
}

static inline void free_dlpack_owner(DlpackOwner *owner) { free(owner); }

/* A tensor over `data`, or with a copy of it if `copied_size` is given. Kernels need copies aligned to 64 bytes. */
static inline int tvm_tensor(const Tvm *tvm, const char *dtype, int rank, const int64_t *shape, const void *data,
                             const size_t *copied_size, TvmValue *tensor) {
  DlpackType type;
  if (tvm->DataTypeFromString(&(TvmSpan){dtype, strlen(dtype)}, &type)) return -1;
  size_t head_size = (sizeof(DlpackOwner) + (size_t)rank * sizeof *shape + 63) / 64 * 64;
  void *memory = NULL;
  if (posix_memalign(&memory, 64, head_size + (copied_size ? *copied_size : 0))) {
    return tvm_raise(tvm, "MemoryError", "out of memory");
  }
  DlpackOwner *owner = memory;
  int64_t *own_shape = (int64_t *)(owner + 1);
  void *elements = copied_size ? (char *)memory + head_size : (void *)data;
  if (rank) memcpy(own_shape, shape, (size_t)rank * sizeof *shape);
  if (copied_size && *copied_size) memcpy(elements, data, *copied_size);
  *owner = (DlpackOwner){{elements, DLPACK_CPU, 0, rank, type, own_shape, NULL, 0}, NULL, free_dlpack_owner};
  *tensor = (TvmValue){.type = TVM_TENSOR};
  int status = tvm->TensorFromDLPack(owner, 0, 0, &tensor->pointer);
  if (status) free(memory);
  return status;
}

#endif
