/* The library as a module of TVM's, for `tvm_ffi.load_module` and for RPC servers. */
#include "../tvm_abi.h"
#include "context.h"

typedef struct {
  Tvm tvm;
  Context *context;
  void *weights; /* a copy of the caller's, if any */
} Closure;

static int raise_failure(const Tvm *tvm, const Failure *failure) {
  const char *kinds[] = {[BAD_INPUT] = "ValueError", [OUT_OF_MEMORY] = "MemoryError", [GPU_FAULT] = "RuntimeError"};
  return tvm_raise(tvm, kinds[failure->cause], failure->message);
}

/* Whether the value is a contiguous tensor of that dtype, in the host's memory. */
static bool read_tensor(const Tvm *tvm, TvmValue value, const char *dtype, RelayOnnxTensor *tensor) {
  if (value.type != TVM_TENSOR && value.type != TVM_BORROWED_TENSOR) return false;
  const DlpackTensor *given = value.type == TVM_TENSOR ? tvm_payload(value) : value.pointer;
  DlpackType type;
  if (tvm->DataTypeFromString(&(TvmSpan){dtype, strlen(dtype)}, &type)) return false;
  bool has_gaps = false;
  int64_t count = 1;
  for (int axis = given->rank; axis--; count *= given->shape[axis]) {
    has_gaps |= given->strides && given->shape[axis] != 1 && given->strides[axis] != count;
  }
  size_t size = (size_t)count * ((type.bits + 7u) / 8);
  *tensor = (RelayOnnxTensor){size ? (char *)given->data + given->byte_offset : NULL, size, given->rank, given->shape};
  return given->device_type == DLPACK_CPU && !memcmp(&given->type, &type, sizeof type) && !(has_gaps && count);
}

static int run_with_room(const Closure *closure, const TvmValue *arguments, RelayOnnxTensor *tensors, TvmValue *outputs,
                         TvmValue *result) {
  const Tvm *tvm = &closure->tvm;
  const Model *model = closure->context->model;
  int input_count = model->ports.input_count;
  for (int port = 0; port < input_count; port++) {
    if (read_tensor(tvm, arguments[port], model->details[port].storage, &tensors[port])) continue;
    Failure failure;
    fail(&failure, BAD_INPUT, "the input '%s' must be a contiguous tensor of %s in the CPU's memory",
         model->ports.ports[port].name, model->details[port].storage);
    return raise_failure(tvm, &failure);
  }
  const Failure *failure = run(closure->context, &(Call){tensors, tensors + input_count, NULL, false});
  if (failure) return raise_failure(tvm, failure);
  int made = 0;
  for (; made < model->ports.output_count; made++) {
    const RelayOnnxTensor *output = &tensors[input_count + made];
    const char *dtype = model->details[input_count + made].storage;
    if (tvm_tensor(tvm, dtype, output->rank, output->shape, output->data, &output->size, &outputs[made])) break;
  }
  int status = made < model->ports.output_count ? -1 : tvm_call(tvm, "ffi.Array", result, outputs, made);
  while (made) tvm_release(tvm, outputs[--made]);
  return status;
}

static int call_closure(void *self, const TvmValue *arguments, int32_t count, TvmValue *result) {
  const Closure *closure = self;
  const Ports *ports = ports_of(closure->context);
  if (count != ports->input_count) return tvm_raise(&closure->tvm, "TypeError", "pass one tensor for each input");
  RelayOnnxTensor *tensors = calloc((size_t)(count + ports->output_count), sizeof *tensors);
  TvmValue *outputs = calloc((size_t)ports->output_count, sizeof *outputs);
  int status = tensors && outputs ? run_with_room(closure, arguments, tensors, outputs, result)
                                  : tvm_raise(&closure->tvm, "MemoryError", "out of memory");
  free(tensors);
  free(outputs);
  return status;
}

static void free_closure(void *self) {
  Closure *closure = self;
  if (closure->context) destroy(closure->context);
  free(closure->weights);
  free(closure);
}

/* (*inputs): an array of the outputs. It sets everything up anew, and runs on one thread. */
EXPORTED int __tvm_ffi_main(void *self, const TvmValue *arguments, int32_t count, TvmValue *result) {
  (void)self;
  Closure closure = {0};
  Failure failure;
  if (!find_tvm(&closure.tvm)) return -1;
  if (!(closure.context = create(NULL, 1, &failure))) return raise_failure(&closure.tvm, &failure);
  int status = call_closure(&closure, arguments, count, result);
  destroy(closure.context);
  return status;
}

/* (threads[, weights]): a function like `main` that keeps its threads and its memory, for one caller at a time. */
EXPORTED int __tvm_ffi_create(void *self, const TvmValue *arguments, int32_t count, TvmValue *result) {
  (void)self;
  Tvm tvm;
  if (!find_tvm(&tvm)) return -1;
  RelayOnnxTensor weights = {0};
  bool has_weights = count == 2 && read_tensor(&tvm, arguments[1], "uint8", &weights) &&
                     weights.size == relay_onnx_header.weights_size;
  if (count != 1 + has_weights || arguments[0].type != TVM_INTEGER || arguments[0].integer < 1) {
    return tvm_raise(&tvm, "TypeError", "pass a positive number of threads, and perhaps all the weights as uint8");
  }
  Closure *closure = calloc(1, sizeof *closure);
  if (!closure) return tvm_raise(&tvm, "MemoryError", "out of memory");
  closure->tvm = tvm;
  Failure failure = {OUT_OF_MEMORY, "out of memory"};
  if (has_weights && (closure->weights = aligned_alloc(ALIGNMENT, weights.size))) {
    memcpy(closure->weights, weights.data, weights.size);
  }
  int threads = arguments[0].integer < INT32_MAX ? (int)arguments[0].integer : INT32_MAX;
  if (closure->weights || !has_weights) closure->context = create(closure->weights, threads, &failure);
  if (!closure->context) {
    free_closure(closure);
    return raise_failure(&tvm, &failure);
  }
  *result = (TvmValue){.type = TVM_FUNCTION};
  return tvm.FunctionCreate(closure, call_closure, free_closure, &result->pointer);
}
