/* TVM's values and calls from C. */
#ifndef RELAY_ONNX_VALUES_H
#define RELAY_ONNX_VALUES_H

#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

#include "internal.h"

typedef TVMFFIAny Value;

#define ARGUMENTS(...) (Value[]){__VA_ARGS__}, (int)(sizeof((Value[]){__VA_ARGS__}) / sizeof(Value))

static inline Value integer(int64_t number) { return (Value){.type_index = kTVMFFIInt, .v_int64 = number}; }
static inline Value text(const char *string) { return (Value){.type_index = kTVMFFIRawStr, .v_c_str = string}; }

/* What an object holds comes straight after its header. */
static inline void *payload(Value object) { return object.v_obj + 1; }

static inline void release(Value value) {
  if (value.type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(value.v_obj);
}

/* Turn the status of one of TVM's functions into our last error. */
static inline bool succeeded(int status) {
  if (status == 0) return true;
  TVMFFIObjectHandle error = NULL;
  TVMFFIErrorMoveFromRaised(&error);
  if (!error) return relay_onnx_fail("TVM failed without saying why");
  TVMFFIByteArray message = ((TVMFFIErrorCell *)((TVMFFIObject *)error + 1))->message;
  relay_onnx_fail("%.*s", (int)message.size, message.data);
  TVMFFIObjectDecRef(error);
  return false;
}

/* The caller releases the result. */
static inline bool call(Value function, Value *result, Value *arguments, int count) {
  *result = (Value){0};
  if (function.type_index != kTVMFFIFunction) return relay_onnx_fail("TVM's runtime or the library lacks a function");
  return succeeded(TVMFFIFunctionCall(function.v_obj, arguments, count, result));
}

static inline bool call_global(const char *name, Value *result, Value *arguments, int count) {
  TVMFFIObjectHandle handle = NULL;
  if (!succeeded(TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &handle))) return false;
  if (!handle) return relay_onnx_fail("TVM's runtime lacks %s", name);
  bool ok = call((Value){.type_index = kTVMFFIFunction, .v_obj = handle}, result, arguments, count);
  TVMFFIObjectDecRef(handle);
  return ok;
}

static inline bool find_function(Value module, const char *name, Value *function) {
  Value in_imports_too = {.type_index = kTVMFFIBool, .v_int64 = 1};
  return call_global("ffi.ModuleGetFunction", function, ARGUMENTS(module, text(name), in_imports_too));
}

static inline bool call_method(Value module, const char *name, Value *result, Value *arguments, int count) {
  Value function = {0};
  bool ok = find_function(module, name, &function) && call(function, result, arguments, count);
  release(function);
  return ok;
}

/* The readers below borrow from their argument. Given a value of another kind they give None, 0 or "". */

static inline Value field(Value map, const char *key) {
  Value found = {0};
  if (map.type_index == kTVMFFIMap) call_global("ffi.MapGetItem", &found, ARGUMENTS(map, text(key)));
  release(found);
  return found;
}

static inline int length(Value array) {
  return array.type_index == kTVMFFIArray ? (int)((TVMFFISeqCell *)payload(array))->size : 0;
}

static inline Value item(Value array, int position) {
  return position < length(array) ? ((Value *)((TVMFFISeqCell *)payload(array))->data)[position] : (Value){0};
}

static inline int64_t as_integer(Value value) { return value.type_index == kTVMFFIInt ? value.v_int64 : 0; }

/* A short string lies in the value itself, which is why this takes its address. */
static inline const char *as_text(const Value *value) {
  if (value->type_index == kTVMFFISmallStr) return value->v_bytes;
  return value->type_index == kTVMFFIStr ? ((TVMFFIByteArray *)payload(*value))->data : "";
}

static inline void free_tensor(DLManagedTensor *tensor) { free(tensor); }

/* A tensor over `data`, or with a copy of it if `copied_size` is given. Kernels need copies aligned to 64 bytes. */
static inline bool new_tensor(const char *dtype, int rank, const int64_t *shape, const void *data,
                              const size_t *copied_size, Value *tensor) {
  DLDataType type;
  if (!succeeded(TVMFFIDataTypeFromString(&(TVMFFIByteArray){dtype, strlen(dtype)}, &type))) return false;
  size_t head_size = (sizeof(DLManagedTensor) + (size_t)rank * sizeof *shape + 63) / 64 * 64;
  void *memory = NULL;
  if (posix_memalign(&memory, 64, head_size + (copied_size ? *copied_size : 0))) return relay_onnx_fail("out of memory");
  DLManagedTensor *managed = memory;
  int64_t *own_shape = (int64_t *)(managed + 1);
  void *elements = copied_size ? (char *)memory + head_size : (void *)data;
  if (rank) memcpy(own_shape, shape, (size_t)rank * sizeof *shape);
  if (copied_size && *copied_size) memcpy(elements, data, *copied_size);
  *managed = (DLManagedTensor){{elements, {kDLCPU, 0}, rank, type, own_shape, NULL, 0}, NULL, free_tensor};
  TVMFFIObjectHandle handle = NULL;
  if (!succeeded(TVMFFITensorFromDLPack(managed, 0, 0, &handle))) {
    free(memory);
    return false;
  }
  *tensor = (Value){.type_index = kTVMFFITensor, .v_obj = handle};
  return true;
}

#endif
