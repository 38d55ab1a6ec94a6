/* Libraries of format 1, which run on TVM's runtime, behind today's entry. A part of relay_onnx.c. */
#include <elf.h>
#include <stdatomic.h>
#include <unistd.h>

#include "system.h"
#include "tvm_abi.h"

enum { POOLED_ALLOCATOR = 2, MAX_WEIGHT_RANK = 64 };
static const char NOTE_OWNER[] = "relay_onnx";

/* Memory that is freed with the model. */
typedef struct Allocation {
  struct Allocation *next;
  max_align_t contents[];
} Allocation;

typedef struct {
  Tvm tvm;
  Failure *failure; /* the creator's, and then `own_failure` */
  Failure own_failure;
  Ports ports;
  PortDetails *details;
  int64_t **shapes; /* those of the latest outputs */
  Bytes separate_weights;
  int code; /* stays open, because dlopen knows the code by a name with this number in it */
  TvmValue module, vm, main, weights, results;
  TvmValue *arguments;
  Allocation *allocations;
  atomic_bool is_running;
} Format1;

static uint64_t rounded_up(uint64_t size, uint64_t multiple) { return (size + multiple - 1) / multiple * multiple; }

/* Our note in a segment of notes, if it is there: its type, and its contents. */
static bool find_note(Bytes file, const Elf64_Phdr *segment, uint32_t *type, Bytes *contents) {
  uint64_t alignment = segment->p_align == 8 ? 8 : 4, end = segment->p_offset + segment->p_filesz;
  Elf64_Nhdr note;
  for (uint64_t position = segment->p_offset; segment->p_filesz && position + sizeof note <= end;) {
    memcpy(&note, file.data + position, sizeof note);
    const char *owner = file.data + position + sizeof note;
    uint64_t start = rounded_up(position + sizeof note + note.n_namesz, alignment);
    if (start + note.n_descsz > end) return false;
    if (note.n_namesz == sizeof NOTE_OWNER && memcmp(owner, NOTE_OWNER, sizeof NOTE_OWNER) == 0) {
      *type = note.n_type;
      *contents = (Bytes){file.data + start, note.n_descsz};
      return true;
    }
    position = rounded_up(start + note.n_descsz, alignment);
  }
  return false;
}

/* Whether a whole binary has format 1. If so, this finds its description, and where in the file its weights start. */
static bool read_note(Bytes file, Bytes *description, size_t *weights_offset) {
  const Elf64_Ehdr *header = (const Elf64_Ehdr *)file.data;
  const Elf64_Phdr *first = (const Elf64_Phdr *)(file.data + header->e_phoff);
  const Elf64_Phdr *end = first + header->e_phnum;
  const Elf64_Phdr *segment = first;
  uint32_t format = 0;
  Bytes note = {0};
  while (segment < end && !(segment->p_type == PT_NOTE && find_note(file, segment, &format, &note))) segment++;
  uint64_t distance;
  if (format != 1 || note.size < sizeof distance) return false;
  memcpy(&distance, note.data, sizeof distance);
  *description = (Bytes){note.data + sizeof distance, note.size - sizeof distance};
  uint64_t address = segment->p_vaddr + (uint64_t)(note.data - file.data) - segment->p_offset + distance;
  *weights_offset = SIZE_MAX;
  for (segment = first; segment < end; segment++) {
    if (segment->p_type == PT_LOAD && address - segment->p_vaddr < segment->p_filesz) {
      *weights_offset = segment->p_offset + address - segment->p_vaddr;
    }
  }
  return true;
}

/* The runtime that came with the library: in `lib` beside it, or wherever the system looks. */
static bool open_runtime(Format1 *model, const char *path) {
  const char *names[] = {"lib/libtvm_ffi.so", "lib/libtvm_runtime.so"};
  for (int position = 0; position < 2; position++) {
    const char *name = names[position] + strlen("lib/");
    char *beside = relay_onnx_beside(path, names[position]);
    bool ok = dlopen(name, RTLD_NOW | RTLD_GLOBAL) || (beside && dlopen(beside, RTLD_NOW | RTLD_GLOBAL));
    free(beside);
    if (!ok) {
      return fail(model->failure, BAD_INPUT,
                  "%s has format 1, and needs the folder lib of its own bundle beside it: %s", path, dlerror());
    }
  }
  return find_tvm(&model->tvm) || fail(model->failure, BAD_INPUT, "this is not the runtime that came with %s", path);
}

static void *allocate(Format1 *model, size_t count, size_t size) {
  Allocation *allocation = calloc(1, sizeof *allocation + count * size);
  if (!allocation) {
    fail(model->failure, OUT_OF_MEMORY, "out of memory");
    return NULL;
  }
  allocation->next = model->allocations;
  model->allocations = allocation;
  return allocation->contents;
}

#define ARGUMENTS(...) (TvmValue[]){__VA_ARGS__}, (int)(sizeof((TvmValue[]){__VA_ARGS__}) / sizeof(TvmValue))

static TvmValue integer(int64_t number) { return (TvmValue){.type = TVM_INTEGER, .integer = number}; }
static TvmValue text(const char *string) { return (TvmValue){.type = TVM_BORROWED_STRING, .pointer = string}; }

/* Turn the status of one of TVM's functions into our failure. */
static bool succeeded(Format1 *model, int status) {
  if (status == 0) return true;
  TvmValue error = {.type = TVM_FIRST_OBJECT};
  model->tvm.ErrorMoveFromRaised(&error.pointer);
  if (!error.pointer) return fail(model->failure, BAD_INPUT, "TVM failed without saying why");
  TvmSpan message = ((const TvmSpan *)tvm_payload(error))[1]; /* after the error's kind */
  fail(model->failure, BAD_INPUT, "%.*s", (int)message.size, (const char *)message.data);
  tvm_release(&model->tvm, error);
  return false;
}

/* The caller of each of these releases the result. */
static bool call(Format1 *model, TvmValue function, TvmValue *result, const TvmValue *arguments, int count) {
  *result = (TvmValue){0};
  if (function.type != TVM_FUNCTION) return fail(model->failure, BAD_INPUT, "the library lacks a function");
  return succeeded(model, model->tvm.FunctionCall(function.pointer, arguments, count, result));
}

static bool call_global(Format1 *model, const char *name, TvmValue *result, const TvmValue *arguments, int count) {
  return succeeded(model, tvm_call(&model->tvm, name, result, arguments, count));
}

static bool find_function(Format1 *model, TvmValue module, const char *name, TvmValue *function) {
  TvmValue in_imports_too = {.type = TVM_BOOL, .integer = 1};
  return call_global(model, "ffi.ModuleGetFunction", function, ARGUMENTS(module, text(name), in_imports_too));
}

static bool call_method(Format1 *model, TvmValue module, const char *name, TvmValue *result, const TvmValue *arguments,
                        int count) {
  TvmValue function = {0};
  bool ok = find_function(model, module, name, &function) && call(model, function, result, arguments, count);
  tvm_release(&model->tvm, function);
  return ok;
}

/* The readers below borrow from their argument. Given a value of another kind they give None, 0 or "". */

static TvmValue field(Format1 *model, TvmValue map, const char *key) {
  TvmValue found = {0};
  if (map.type == TVM_MAP) call_global(model, "ffi.MapGetItem", &found, ARGUMENTS(map, text(key)));
  tvm_release(&model->tvm, found);
  return found;
}

static int length(TvmValue array) { return array.type == TVM_ARRAY ? (int)((TvmSpan *)tvm_payload(array))->size : 0; }

static TvmValue item(TvmValue array, int position) {
  return position < length(array) ? ((TvmValue *)((TvmSpan *)tvm_payload(array))->data)[position] : (TvmValue){0};
}

static int64_t as_integer(TvmValue value) { return value.type == TVM_INTEGER ? value.integer : 0; }

/* A copy that lasts as long as the model. */
static const char *as_text(Format1 *model, TvmValue value) {
  const char *string = value.type == TVM_SHORT_STRING ? value.short_string : "";
  if (value.type == TVM_STRING) string = ((TvmSpan *)tvm_payload(value))->data;
  char *copy = allocate(model, strlen(string) + 1, 1);
  return copy ? strcpy(copy, string) : "";
}

static const char *text_field(Format1 *model, TvmValue map, const char *key) {
  return as_text(model, field(model, map, key));
}

static bool check_machine(Format1 *model, const char *path, TvmValue description) {
  const char *version = text_field(model, description, "tvm_version");
  if (strncmp(version, "0.27.", strlen("0.27.")) != 0) {
    return fail(model->failure, BAD_INPUT, "%s was built with TVM %s, whose libraries only Python can load", path,
                version);
  }
  if (strcmp(text_field(model, field(model, description, "target"), "kind"), "llvm") != 0) {
    return fail(model->failure, BAD_INPUT, "%s is for CUDA and has format 1; compile it again", path);
  }
  TvmValue cpu = field(model, description, "cpu");
  TvmValue features = field(model, cpu, "features");
  const char *architecture = text_field(model, cpu, "architecture");
  bool ok = true;
  for (int position = 0; ok && position <= length(features); position++) { /* once more, in case there are none */
    ok = relay_onnx_check_cpu(path, architecture, as_text(model, item(features, position)), model->failure);
  }
  return ok;
}

static bool read_port(Format1 *model, TvmValue described, const char *mark, int position, RelayOnnxPort *port) {
  TvmValue dims = field(model, described, "shape");
  size_t rank = (size_t)length(dims);
  int64_t *shape = allocate(model, rank, sizeof *shape);
  const char **dim_names = allocate(model, rank, sizeof *dim_names);
  bool *is_marked = allocate(model, rank, sizeof *is_marked);
  model->shapes[position] = allocate(model, rank, sizeof *shape);
  if (!shape || !dim_names || !is_marked || !model->shapes[position]) return false;
  for (int axis = 0; axis < length(dims); axis++) {
    TvmValue dim = item(dims, axis);
    shape[axis] = dim.type == TVM_INTEGER ? dim.integer : -1;
    dim_names[axis] = shape[axis] < 0 ? as_text(model, dim) : NULL;
  }
  TvmValue marked = field(model, described, mark);
  for (int k = 0; k < length(marked); k++) {
    if ((size_t)as_integer(item(marked, k)) < rank) is_marked[as_integer(item(marked, k))] = true;
  }
  size_t element_size = (size_t)as_integer(field(model, described, "element_size"));
  const char *name = text_field(model, described, "name");
  *port = (RelayOnnxPort){name, text_field(model, described, "dtype"), element_size, length(dims), shape, dim_names};
  model->details[position] = (PortDetails){text_field(model, described, "storage"), is_marked};
  return true;
}

static bool read_ports(Format1 *model, TvmValue inputs, TvmValue outputs) {
  int count = length(inputs) + length(outputs);
  RelayOnnxPort *ports = allocate(model, (size_t)count, sizeof *ports);
  model->ports = (Ports){length(inputs), length(outputs), ports};
  model->details = allocate(model, (size_t)count, sizeof *model->details);
  model->shapes = allocate(model, (size_t)count, sizeof *model->shapes);
  model->arguments = allocate(model, (size_t)count + 1, sizeof *model->arguments);
  bool ok = ports && model->details && model->shapes && model->arguments;
  for (int position = 0; ok && position < count; position++) {
    bool is_input = position < length(inputs);
    TvmValue described = is_input ? item(inputs, position) : item(outputs, position - length(inputs));
    ok = read_port(model, described, is_input ? "untied" : "squeezed", position, &ports[position]);
  }
  return ok;
}

static bool wrap_weight(Format1 *model, TvmValue described, Bytes stored, TvmValue *tensor) {
  TvmValue dims = field(model, described, "shape");
  uint64_t offset = (uint64_t)as_integer(field(model, described, "offset"));
  int64_t shape[MAX_WEIGHT_RANK];
  if (length(dims) > MAX_WEIGHT_RANK || offset > stored.size) return is_damaged("the library", model->failure);
  for (int axis = 0; axis < length(dims); axis++) shape[axis] = as_integer(item(dims, axis));
  const char *dtype = text_field(model, described, "dtype");
  return succeeded(model, tvm_tensor(&model->tvm, dtype, length(dims), shape, stored.data + offset, NULL, tensor));
}

static bool wrap_weights(Format1 *model, TvmValue described, Bytes stored) {
  int count = 0;
  TvmValue *tensors = allocate(model, (size_t)length(described), sizeof *tensors);
  if (!tensors) return false;
  while (count < length(described) && wrap_weight(model, item(described, count), stored, &tensors[count])) count++;
  bool ok = count == length(described) && call_global(model, "ffi.Array", &model->weights, tensors, count);
  while (count) tvm_release(&model->tvm, tensors[--count]);
  return ok;
}

static bool start_vm(Format1 *model, Bytes file, Bytes embedded_weights, int threads) {
  char name[32];
  if ((model->code = relay_onnx_private_copy(file, embedded_weights, name, model->failure)) < 0) return false;
  TvmValue none;
  return call_global(model, "ffi.Module.load_from_file.so", &model->module, ARGUMENTS(text(name), text("so"))) &&
         call_method(model, model->module, "use_threads", &none, ARGUMENTS(integer(threads))) &&
         call_method(model, model->module, "vm_load_executable", &model->vm, NULL, 0) &&
         call_method(model, model->vm, "vm_initialization", &none,
                     ARGUMENTS(integer(DLPACK_CPU), integer(0), integer(POOLED_ALLOCATOR))) &&
         find_function(model, model->vm, "main", &model->main);
}

static bool load_described(Format1 *model, const char *path, Bytes file, TvmValue description, size_t offset,
                           int threads) {
  TvmValue weights = field(model, description, "weights");
  const char *name = text_field(model, weights, "file");
  size_t size = (size_t)as_integer(field(model, weights, "size"));
  if (!holds(file, offset, *name ? 0 : size)) return is_damaged(path, model->failure);
  Bytes embedded = {file.data + offset, *name ? 0 : size};
  return check_machine(model, path, description) &&
         read_ports(model, field(model, description, "input_tensors"), field(model, description, "output_tensors")) &&
         (!*name || map_weights(path, name, size, &model->separate_weights, model->failure)) &&
         wrap_weights(model, field(model, weights, "tensors"), *name ? model->separate_weights : embedded) &&
         start_vm(model, file, embedded, threads);
}

static bool format1_load(Format1 *model, const char *path, Bytes file, int threads, Failure *failure) {
  *model = (Format1){.failure = failure, .code = -1};
  Bytes json = {0};
  size_t weights_offset = 0;
  if (!read_note(file, &json, &weights_offset) || !open_runtime(model, path)) return false;
  char *terminated = allocate(model, json.size + 1, 1);
  if (!terminated) return false;
  TvmValue description;
  if (!call_global(model, "ffi.json.Parse", &description, ARGUMENTS(text(memcpy(terminated, json.data, json.size))))) {
    return is_damaged(path, failure);
  }
  bool ok = load_described(model, path, file, description, weights_offset, threads);
  tvm_release(&model->tvm, description);
  return ok;
}

static void format1_destroy(Context *context) {
  Format1 *model = (Format1 *)context;
  TvmValue held[] = {model->results, model->main, model->vm, model->module, model->weights};
  for (size_t position = 0; position < sizeof held / sizeof *held; position++) tvm_release(&model->tvm, held[position]);
  /* TVM's allocator is global, and would keep this model's working memory for ever. */
  if (model->main.type) tvm_call(&model->tvm, "vm.builtin.memory_manager.clear", &(TvmValue){0}, NULL, 0);
  if (model->code >= 0) close(model->code);
  relay_onnx_unmap(model->separate_weights);
  for (Allocation *next; model->allocations; model->allocations = next) {
    next = model->allocations->next;
    free(model->allocations);
  }
  free(model);
}

static bool call_main(Format1 *model, const RelayOnnxTensor *inputs, RelayOnnxTensor *outputs) {
  const Ports *ports = &model->ports;
  int count = 0;
  for (; count < ports->input_count && check_input(ports->ports, model->details, inputs, count, model->failure);
       count++) {
    const RelayOnnxTensor *input = &inputs[count];
    int status = tvm_tensor(&model->tvm, model->details[count].storage, input->rank, input->shape, input->data,
                            &input->size, &model->arguments[count]);
    if (!succeeded(model, status)) break;
  }
  TvmValue results = {0};
  model->arguments[ports->input_count] = model->weights;
  bool ok = count == ports->input_count && call(model, model->main, &results, model->arguments, count + 1);
  while (count) tvm_release(&model->tvm, model->arguments[--count]);
  if (!ok) return false;

  tvm_release(&model->tvm, model->results);
  model->results = results;
  for (int output = 0; output < ports->output_count; output++) {
    const DlpackTensor *tensor = tvm_payload(item(results, output));
    const char *data = (char *)tensor->data + tensor->byte_offset;
    int port = ports->input_count + output;
    outputs[output] = squeezed(&ports->ports[port], &model->details[port], data, tensor->shape, model->shapes[port]);
  }
  return true;
}

static const Failure *format1_run(Context *context, const Call *run) {
  static const Failure ALREADY_BUSY = {BAD_INPUT, ALREADY_RUNNING};
  Format1 *model = (Format1 *)context;
  if (atomic_exchange(&model->is_running, true)) return &ALREADY_BUSY;
  bool ok = call_main(model, run->inputs, run->outputs);
  model->is_running = false;
  return ok ? NULL : model->failure;
}

/* What `FORMAT1_ENTRY` takes in place of the weights. */
typedef struct {
  const char *path;
  Bytes contents;
} Format1File;

static Context *format1_create(const void *argument, int threads, Failure *failure) {
  const Format1File *file = argument;
  Format1 *model = malloc(sizeof *model);
  if (!model) {
    fail(failure, OUT_OF_MEMORY, "out of memory");
    return NULL;
  }
  if (!format1_load(model, file->path, file->contents, threads, failure)) {
    format1_destroy((Context *)model);
    return NULL;
  }
  model->failure = &model->own_failure;
  return (Context *)model;
}

static const Ports *format1_ports(const Context *context) { return &((const Format1 *)context)->ports; }

static bool has_format1(Bytes file) { return read_note(file, &(Bytes){0}, &(size_t){0}); }

static const Entry FORMAT1_ENTRY = {
    .create = format1_create, .destroy = format1_destroy, .ports = format1_ports, .run = format1_run};
