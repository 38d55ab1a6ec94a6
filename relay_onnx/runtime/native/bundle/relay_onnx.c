/* relay_onnx.h, on TVM's runtime. */
#define _GNU_SOURCE
#include "relay_onnx.h"

#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "values.h"

#define TVM_RELEASE "@TVM_RELEASE@."

#if defined(__x86_64__)
#define ARCHITECTURE "x86_64"
#elif defined(__aarch64__)
#define ARCHITECTURE "aarch64"
#else
#error "relay-onnx makes bundles for x86_64 and aarch64"
#endif

enum { POOLED_ALLOCATOR = 2, MAX_WEIGHT_RANK = 64 };

/* Memory that is freed with the model. */
typedef struct Block {
  struct Block *next;
  max_align_t contents[];
} Block;

typedef struct {
  int count;
  RelayOnnxPort *items;
  const char **storage; /* the dtype that compiled code holds each as */
  bool **is_marked;     /* for each axis: an input's may differ from others of its name, and an output's goes if it is 1 */
  int64_t **shapes;     /* those of the latest outputs */
} Ports;

struct RelayOnnxModel {
  Ports inputs, outputs;
  Bytes library, separate_weights;
  int code; /* stays open, because dlopen knows the code by a name with this number in it */
  Value module, vm, main, weights, results;
  Value *arguments;
  Block *blocks;
  atomic_bool is_running;
};

static void *allocate(RelayOnnxModel *model, size_t count, size_t size) {
  Block *block = calloc(1, sizeof *block + count * size);
  if (!block) {
    relay_onnx_fail("out of memory");
    return NULL;
  }
  block->next = model->blocks;
  model->blocks = block;
  return block->contents;
}

static const char *keep(RelayOnnxModel *model, Value string) {
  char *copy = allocate(model, strlen(as_text(&string)) + 1, 1);
  return copy ? strcpy(copy, as_text(&string)) : NULL;
}

static bool check_machine(const char *path, Value description) {
  Value dialect = field(description, "dialect"), version = field(description, "tvm_version");
  if (strcmp(as_text(&dialect), "relax") != 0 || strncmp(as_text(&version), TVM_RELEASE, strlen(TVM_RELEASE)) != 0) {
    return relay_onnx_fail("%s was built with TVM %s, and this runtime is TVM " TVM_RELEASE "x", path,
                           as_text(&version));
  }
  Value kind = field(field(description, "target"), "kind");
  if (strcmp(as_text(&kind), "llvm") != 0) {
    return relay_onnx_fail("%s was compiled for %s, and the C interface runs only CPU models", path, as_text(&kind));
  }
  Value cpu = field(description, "cpu"), architecture = field(cpu, "architecture"), features = field(cpu, "features");
  if (strcmp(as_text(&architecture), ARCHITECTURE) != 0) {
    return relay_onnx_fail("%s was compiled for %s, and this machine is " ARCHITECTURE, path, as_text(&architecture));
  }
  for (int position = 0; position < length(features); position++) {
    Value feature = item(features, position);
    if (!relay_onnx_cpu_has(as_text(&feature))) {
      return relay_onnx_fail("%s needs a CPU feature that this machine lacks: %s", path, as_text(&feature));
    }
  }
  return true;
}

static bool *read_marks(RelayOnnxModel *model, Value axes, int rank) {
  bool *is_marked = allocate(model, (size_t)rank, sizeof *is_marked);
  for (int position = 0; is_marked && position < length(axes); position++) {
    int64_t axis = as_integer(item(axes, position));
    if (axis >= 0 && axis < rank) is_marked[axis] = true;
  }
  return is_marked;
}

static bool read_ports(RelayOnnxModel *model, Value described, const char *mark, Ports *ports) {
  ports->count = length(described);
  ports->items = allocate(model, (size_t)ports->count, sizeof *ports->items);
  ports->storage = allocate(model, (size_t)ports->count, sizeof *ports->storage);
  ports->is_marked = allocate(model, (size_t)ports->count, sizeof *ports->is_marked);
  ports->shapes = allocate(model, (size_t)ports->count, sizeof *ports->shapes);
  if (!ports->items || !ports->storage || !ports->is_marked || !ports->shapes) return false;
  for (int position = 0; position < ports->count; position++) {
    Value port = item(described, position), dims = field(port, "shape");
    int rank = length(dims);
    int64_t *shape = allocate(model, (size_t)rank, sizeof *shape);
    const char **dim_names = allocate(model, (size_t)rank, sizeof *dim_names);
    const char *name = keep(model, field(port, "name")), *dtype = keep(model, field(port, "dtype"));
    ports->storage[position] = keep(model, field(port, "storage"));
    if (!shape || !dim_names || !name || !dtype || !ports->storage[position]) return false;
    for (int axis = 0; axis < rank; axis++) {
      Value dim = item(dims, axis);
      shape[axis] = dim.type_index == kTVMFFIInt ? dim.v_int64 : -1;
      if (shape[axis] < 0 && !(dim_names[axis] = keep(model, dim))) return false;
    }
    if (!(ports->is_marked[position] = read_marks(model, field(port, mark), rank))) return false;
    if (!(ports->shapes[position] = allocate(model, (size_t)rank, sizeof **ports->shapes))) return false;
    size_t element_size = (size_t)as_integer(field(port, "element_size"));
    ports->items[position] = (RelayOnnxPort){name, dtype, element_size, rank, shape, dim_names};
  }
  return true;
}

/* The file lies beside the library itself, and not beside a link to it. */
static bool map_weights(RelayOnnxModel *model, const char *library, const char *name, size_t size) {
  char folder[PATH_MAX], path[2 * PATH_MAX];
  if (!realpath(library, folder) || strchr(name, '/')) return relay_onnx_fail("cannot find the weights of %s", library);
  *strrchr(folder, '/') = 0;
  snprintf(path, sizeof path, "%s/%s", folder, name);
  if (!relay_onnx_map(path, &model->separate_weights)) return false;
  return model->separate_weights.size == size || relay_onnx_fail("%s is truncated or damaged", path);
}

static bool wrap_weight(Value described, Bytes stored, Value *tensor) {
  Value dims = field(described, "shape"), dtype = field(described, "dtype");
  uint64_t offset = (uint64_t)as_integer(field(described, "offset"));
  int64_t shape[MAX_WEIGHT_RANK];
  if (length(dims) > MAX_WEIGHT_RANK || offset > stored.size) return relay_onnx_fail("the library is damaged");
  for (int axis = 0; axis < length(dims); axis++) shape[axis] = as_integer(item(dims, axis));
  return new_tensor(as_text(&dtype), length(dims), shape, stored.data + offset, NULL, tensor);
}

static bool wrap_weights(RelayOnnxModel *model, Value described, Bytes stored) {
  int count = 0;
  Value *tensors = allocate(model, (size_t)length(described), sizeof *tensors);
  if (!tensors) return false;
  while (count < length(described) && wrap_weight(item(described, count), stored, &tensors[count])) count++;
  bool ok = count == length(described) && call_global("ffi.Array", &model->weights, tensors, count);
  while (count) release(tensors[--count]);
  return ok;
}

/* What is loaded is a private copy of the code, so that each model has a thread pool of its own. */
static bool start(RelayOnnxModel *model, Bytes embedded_weights, int threads) {
  if ((model->code = relay_onnx_private_copy(model->library, embedded_weights)) < 0) return false;
  char name[32];
  snprintf(name, sizeof name, "/proc/self/fd/%d", model->code);
  Value none;
  return call_global("ffi.Module.load_from_file.so", &model->module, ARGUMENTS(text(name), text("so"))) &&
         call_method(model->module, "use_threads", &none, ARGUMENTS(integer(threads))) &&
         call_method(model->module, "vm_load_executable", &model->vm, NULL, 0) &&
         call_method(model->vm, "vm_initialization", &none,
                     ARGUMENTS(integer(kDLCPU), integer(0), integer(POOLED_ALLOCATOR))) &&
         find_function(model->vm, "main", &model->main);
}

static bool load_described(RelayOnnxModel *model, const char *path, Value description, size_t offset, int threads) {
  Value weights = field(description, "weights"), file = field(weights, "file");
  size_t size = (size_t)as_integer(field(weights, "size"));
  bool is_separate = *as_text(&file);
  Bytes embedded = {model->library.data + offset, is_separate ? 0 : size};
  if (embedded.size > model->library.size - offset) return relay_onnx_fail("%s is truncated or damaged", path);
  return check_machine(path, description) &&
         read_ports(model, field(description, "input_tensors"), "untied", &model->inputs) &&
         read_ports(model, field(description, "output_tensors"), "squeezed", &model->outputs) &&
         (model->arguments = allocate(model, (size_t)model->inputs.count + 1, sizeof(Value))) &&
         (!is_separate || map_weights(model, path, as_text(&file), size)) &&
         wrap_weights(model, field(weights, "tensors"), is_separate ? model->separate_weights : embedded) &&
         start(model, embedded, threads);
}

static bool load(RelayOnnxModel *model, const char *path, int threads) {
  if (!path || threads < 0) return relay_onnx_fail("give the path of a library, and 0 or more threads");
  Bytes json;
  size_t weights_offset;
  if (!relay_onnx_map(path, &model->library)) return false;
  if (!relay_onnx_read_note(path, model->library, &json, &weights_offset)) return false;
  char *terminated = allocate(model, json.size + 1, 1);
  if (!terminated) return false;
  Value description;
  if (!call_global("ffi.json.Parse", &description, ARGUMENTS(text(memcpy(terminated, json.data, json.size))))) {
    return relay_onnx_fail("%s is truncated or damaged", path);
  }
  bool ok = load_described(model, path, description, weights_offset, threads ? threads : relay_onnx_cores());
  release(description);
  return ok;
}

RelayOnnxModel *relay_onnx_create(const char *path, int threads) {
  RelayOnnxModel *model = calloc(1, sizeof *model);
  if (!model) {
    relay_onnx_fail("out of memory");
    return NULL;
  }
  model->code = -1;
  if (load(model, path, threads)) return model;
  relay_onnx_destroy(model);
  return NULL;
}

void relay_onnx_destroy(RelayOnnxModel *model) {
  if (!model) return;
  Value none, held[] = {model->results, model->main, model->vm, model->module, model->weights};
  for (size_t position = 0; position < sizeof held / sizeof *held; position++) release(held[position]);
  /* TVM's allocator is global, and would keep this model's working memory for ever. */
  if (model->main.type_index != kTVMFFINone) call_global("vm.builtin.memory_manager.clear", &none, NULL, 0);
  if (model->code >= 0) close(model->code);
  relay_onnx_unmap(model->separate_weights);
  relay_onnx_unmap(model->library);
  for (Block *next; model->blocks; model->blocks = next) {
    next = model->blocks->next;
    free(model->blocks);
  }
  free(model);
}

static const RelayOnnxPort *port_at(const Ports *ports, int position) {
  return position >= 0 && position < ports->count ? &ports->items[position] : NULL;
}

int relay_onnx_input_count(const RelayOnnxModel *model) { return model ? model->inputs.count : 0; }
int relay_onnx_output_count(const RelayOnnxModel *model) { return model ? model->outputs.count : 0; }

const RelayOnnxPort *relay_onnx_input(const RelayOnnxModel *model, int position) {
  return model ? port_at(&model->inputs, position) : NULL;
}

const RelayOnnxPort *relay_onnx_output(const RelayOnnxModel *model, int position) {
  return model ? port_at(&model->outputs, position) : NULL;
}

/* Tied dims of one name have one size. The inputs before this one have been checked. */
static bool check_open_dim(const Ports *all, const RelayOnnxTensor *inputs, int position, int axis) {
  const RelayOnnxPort *ports = all->items;
  const char *name = ports[position].dim_names[axis];
  int64_t size = inputs[position].shape[axis];
  if (size < 0 || size > INT32_MAX) {
    return relay_onnx_fail("the dim '%s' must be from 0 to %d, but is %" PRId64, name, INT32_MAX, size);
  }
  if (all->is_marked[position][axis]) return true;
  for (int other = 0; other <= position; other++) {
    for (int k = 0; k < ports[other].rank; k++) {
      if (all->is_marked[other][k]) continue;
      if (ports[other].dim_names[k] && !strcmp(ports[other].dim_names[k], name) && inputs[other].shape[k] != size) {
        return relay_onnx_fail("the dim '%s' is %" PRId64 " in the input '%s', but %" PRId64 " in the input '%s'", name,
                               inputs[other].shape[k], ports[other].name, size, ports[position].name);
      }
    }
  }
  return true;
}

/* Kernels trust their arguments, so nothing wrong may get past here. */
static bool check_input(const Ports *ports, const RelayOnnxTensor *inputs, int position) {
  const RelayOnnxPort *port = &ports->items[position];
  const RelayOnnxTensor *input = &inputs[position];
  if (input->rank != port->rank) {
    return relay_onnx_fail("the input '%s' must have rank %d, but has %d", port->name, port->rank, input->rank);
  }
  if ((input->rank && !input->shape) || (input->size && !input->data)) {
    return relay_onnx_fail("the shape or the data of the input '%s' is NULL", port->name);
  }
  ptrdiff_t size = (ptrdiff_t)port->element_size;
  for (int axis = 0; axis < port->rank; axis++) {
    if (port->shape[axis] < 0) {
      if (!check_open_dim(ports, inputs, position, axis)) return false;
    } else if (input->shape[axis] != port->shape[axis]) {
      return relay_onnx_fail("axis %d of the input '%s' must have size %" PRId64 ", but has %" PRId64, axis, port->name,
                             port->shape[axis], input->shape[axis]);
    }
    if (__builtin_mul_overflow(size, input->shape[axis], &size)) {
      return relay_onnx_fail("the input '%s' is too large", port->name);
    }
  }
  return input->size == (size_t)size || relay_onnx_fail("the input '%s' has %zu bytes, but its shape in %s takes %td",
                                                        port->name, input->size, port->dtype, size);
}

static bool run(RelayOnnxModel *model, const RelayOnnxTensor *inputs, RelayOnnxTensor *outputs) {
  int count = 0;
  for (const RelayOnnxTensor *input = inputs; count < model->inputs.count; count++, input++) {
    if (!check_input(&model->inputs, inputs, count) ||
        !new_tensor(model->inputs.storage[count], input->rank, input->shape, input->data, &input->size,
                    &model->arguments[count])) {
      break;
    }
  }
  Value results = {0};
  model->arguments[model->inputs.count] = model->weights;
  bool ok = count == model->inputs.count && call(model->main, &results, model->arguments, count + 1);
  while (count) release(model->arguments[--count]);
  if (!ok) return false;

  release(model->results);
  model->results = results;
  for (int position = 0; position < model->outputs.count; position++) {
    const DLTensor *tensor = payload(item(results, position));
    size_t size = model->outputs.items[position].element_size;
    int64_t *shape = model->outputs.shapes[position];
    int rank = 0;
    for (int axis = 0; axis < tensor->ndim && axis < model->outputs.items[position].rank; axis++) {
      size *= (size_t)tensor->shape[axis];
      if (tensor->shape[axis] != 1 || !model->outputs.is_marked[position][axis]) shape[rank++] = tensor->shape[axis];
    }
    outputs[position] = (RelayOnnxTensor){(char *)tensor->data + tensor->byte_offset, size, rank, shape};
  }
  return true;
}

int relay_onnx_run(RelayOnnxModel *model, const RelayOnnxTensor *inputs, RelayOnnxTensor *outputs) {
  bool ok = false;
  if (!model || !outputs || (model->inputs.count && !inputs)) {
    relay_onnx_fail("the model, the inputs or the outputs are NULL");
  } else if (atomic_exchange(&model->is_running, true)) {
    relay_onnx_fail("the model is running on another thread; create one for each thread");
  } else {
    ok = run(model, inputs, outputs);
    model->is_running = false;
  }
  return ok ? 0 : -1;
}
