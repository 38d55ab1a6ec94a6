/* relay_onnx.h. It finds a library's entry, and the library does the rest. */
#define _GNU_SOURCE
#include "relay_onnx.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "format1.h"
#include "system.h"

struct RelayOnnxModel {
  Bytes library;
  Bytes separate_weights;
  int code; /* stays open, because dlopen knows the code by a name with this number in it */
  void *handle;
  const Entry *entry;
  Context *context;
  const Ports *ports;
  Format1 *format1; /* in place of all but the library and the ports */
};

static _Thread_local Failure last_failure;

const char *relay_onnx_last_error(void) { return last_failure.message; }

static bool check_header(const char *path, Bytes file, const Header *header) {
  size_t start = (size_t)((const char *)header - file.data);
  if (start % ALIGNMENT || !holds(file, start, sizeof *header)) return is_damaged(path, &last_failure);
  if (header->format != FORMAT) {
    return fail(&last_failure, BAD_INPUT, "%s has format version %" PRIu64 ", and this reads up to %d", path,
                header->format, FORMAT);
  }
  Bytes rest = {(const char *)header, file.size - start};
  int field_count = 0;
  if (holds(rest, sizeof *header, header->fields_size)) {
    for (size_t at = 0; at < header->fields_size; at++) field_count += !rest.data[sizeof *header + at];
  }
  bool has_weights = !header->weights_offset || holds(rest, header->weights_offset, header->weights_size);
  return (field_count >= FIRST_PORT_FIELD && has_weights) || is_damaged(path, &last_failure);
}

/* What is loaded is a private copy of the code. So it is the code that was checked, and the file may be replaced. */
static bool open_code(RelayOnnxModel *model, const char *path, Bytes embedded_weights) {
  char name[32];
  if ((model->code = relay_onnx_private_copy(model->library, embedded_weights, name, &last_failure)) < 0) return false;
  if (!(model->handle = dlopen(name, RTLD_NOW))) {
    return fail(&last_failure, BAD_INPUT, "cannot load %s: %s", path, dlerror());
  }
  model->entry = dlsym(model->handle, "relay_onnx_entry");
  return model->entry || fail(&last_failure, BAD_INPUT, "the functions of %s are hidden; link it again", path);
}

static bool load_with_header(RelayOnnxModel *model, const char *path, const Header *header, int threads) {
  if (!check_header(path, model->library, header)) return false;
  if (!relay_onnx_check_cpu(path, field_at(header, ARCHITECTURE), field_at(header, CPU_FEATURES), &last_failure)) {
    return false;
  }
  Bytes embedded = {(const char *)header + header->weights_offset, header->weights_offset ? header->weights_size : 0};
  if (!header->weights_offset && !relay_onnx_map_weights(path, field_at(header, WEIGHTS_FILE), header->weights_size,
                                                         &model->separate_weights, &last_failure)) {
    return false;
  }
  if (!open_code(model, path, embedded)) return false;
  const char *weights = header->weights_offset ? embedded.data : model->separate_weights.data;
  if (!(model->context = model->entry->create(weights, threads, &last_failure))) return false;
  model->ports = model->entry->ports(model->context);
  return true;
}

static bool load(RelayOnnxModel *model, const char *path, int threads) {
  if (!path || threads < 0) return fail(&last_failure, BAD_INPUT, "give the path of a library, and 0 or more threads");
  if (!threads) threads = relay_onnx_cores();
  if (!relay_onnx_map(path, &model->library, &last_failure)) return false;
  if (!relay_onnx_check_binary(path, model->library, &last_failure)) return false;
  if (read_note(model->library, &(Bytes){0}, &(size_t){0})) {
    if (!(model->format1 = malloc(sizeof *model->format1))) return fail(&last_failure, OUT_OF_MEMORY, "out of memory");
    model->ports = &model->format1->ports;
    return format1_load(model->format1, path, model->library, threads, &last_failure);
  }
  const Header *header = memmem(model->library.data, model->library.size, MAGIC, sizeof header->magic);
  if (!header) return fail(&last_failure, BAD_INPUT, "%s is a binary that relay-onnx did not make", path);
  return load_with_header(model, path, header, threads);
}

RelayOnnxModel *relay_onnx_create(const char *path, int threads) {
  RelayOnnxModel *model = calloc(1, sizeof *model);
  if (!model) {
    fail(&last_failure, OUT_OF_MEMORY, "out of memory");
    return NULL;
  }
  model->code = -1;
  if (load(model, path, threads)) return model;
  relay_onnx_destroy(model);
  return NULL;
}

void relay_onnx_destroy(RelayOnnxModel *model) {
  if (!model) return;
  if (model->format1) format1_unload(model->format1);
  free(model->format1);
  if (model->context) model->entry->destroy(model->context);
  if (model->handle) dlclose(model->handle);
  if (model->code >= 0) close(model->code);
  relay_onnx_unmap(model->separate_weights);
  relay_onnx_unmap(model->library);
  free(model);
}

int relay_onnx_input_count(const RelayOnnxModel *model) { return model ? model->ports->input_count : 0; }
int relay_onnx_output_count(const RelayOnnxModel *model) { return model ? model->ports->output_count : 0; }

const RelayOnnxPort *relay_onnx_input(const RelayOnnxModel *model, int position) {
  return position >= 0 && position < relay_onnx_input_count(model) ? &model->ports->ports[position] : NULL;
}

const RelayOnnxPort *relay_onnx_output(const RelayOnnxModel *model, int position) {
  if (position < 0 || position >= relay_onnx_output_count(model)) return NULL;
  return &model->ports->ports[model->ports->input_count + position];
}

int relay_onnx_run(RelayOnnxModel *model, const RelayOnnxTensor *inputs, RelayOnnxTensor *outputs) {
  if (!model || !outputs || (model->ports->input_count && !inputs)) {
    fail(&last_failure, BAD_INPUT, "the model, the inputs or the outputs are NULL");
    return -1;
  }
  if (model->format1) return format1_run(model->format1, inputs, outputs, &last_failure) ? 0 : -1;
  const Failure *failure = model->entry->run(model->context, &(Call){inputs, outputs, .keeps_last_outputs = true});
  if (failure) last_failure = *failure;
  return failure ? -1 : 0;
}
