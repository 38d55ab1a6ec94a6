/* relay_onnx.h. It finds a library's entry, and the library does the rest. */
#define _GNU_SOURCE
#include "relay_onnx.h"

#include <dlfcn.h>
#include <stdatomic.h>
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
  const StateEntry *states;
  int state_count; /* the last of the inputs and of the outputs */
  atomic_int users; /* its creator, and its states */
  Format1 *format1; /* in place of all but the library and the ports */
};

struct RelayOnnxState {
  RelayOnnxModel *model;
  State *held;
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
  model->states = dlsym(model->handle, "relay_onnx_state_entry");
  if (model->states) model->state_count = model->states->count(model->context);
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
  model->users = 1;
  if (load(model, path, threads)) return model;
  relay_onnx_destroy(model);
  return NULL;
}

void relay_onnx_destroy(RelayOnnxModel *model) {
  if (!model || --model->users) return;
  if (model->format1) format1_unload(model->format1);
  free(model->format1);
  if (model->context) model->entry->destroy(model->context);
  if (model->handle) dlclose(model->handle);
  if (model->code >= 0) close(model->code);
  relay_onnx_unmap(model->separate_weights);
  relay_onnx_unmap(model->library);
  free(model);
}

int relay_onnx_input_count(const RelayOnnxModel *model) {
  return model ? model->ports->input_count - model->state_count : 0;
}

int relay_onnx_output_count(const RelayOnnxModel *model) {
  return model ? model->ports->output_count - model->state_count : 0;
}

const RelayOnnxPort *relay_onnx_input(const RelayOnnxModel *model, int position) {
  return position >= 0 && position < relay_onnx_input_count(model) ? &model->ports->ports[position] : NULL;
}

const RelayOnnxPort *relay_onnx_output(const RelayOnnxModel *model, int position) {
  if (position < 0 || position >= relay_onnx_output_count(model)) return NULL;
  return &model->ports->ports[model->ports->input_count + position];
}

static int refuse(const char *reason) {
  fail(&last_failure, BAD_INPUT, "%s", reason);
  return -1;
}

static int status_of(const Failure *failure) {
  if (failure) last_failure = *failure;
  return failure ? -1 : 0;
}

static bool has_tensors(const RelayOnnxModel *model, const RelayOnnxTensor *inputs, const RelayOnnxTensor *outputs) {
  return model && (outputs || !relay_onnx_output_count(model)) && (inputs || !relay_onnx_input_count(model));
}

int relay_onnx_run(RelayOnnxModel *model, const RelayOnnxTensor *inputs, RelayOnnxTensor *outputs) {
  if (!has_tensors(model, inputs, outputs)) return refuse("the model, the inputs or the outputs are NULL");
  if (model->state_count) return refuse("the model carries a state; use relay_onnx_run_with_state");
  if (model->format1) return format1_run(model->format1, inputs, outputs, &last_failure) ? 0 : -1;
  return status_of(model->entry->run(model->context, &(Call){inputs, outputs, .keeps_last_outputs = true}));
}

int relay_onnx_state_count(const RelayOnnxModel *model) { return model ? model->state_count : 0; }

const RelayOnnxPort *relay_onnx_state_port(const RelayOnnxModel *model, int position) {
  if (position < 0 || position >= relay_onnx_state_count(model)) return NULL;
  return model->states->port(model->context, position);
}

RelayOnnxState *relay_onnx_state_create(RelayOnnxModel *model) {
  if (!relay_onnx_state_count(model)) {
    refuse("the model has no state; compile it with --state, and with our own kernels");
    return NULL;
  }
  RelayOnnxState *state = malloc(sizeof *state);
  if (!state || !(state->held = model->states->create(model->context))) {
    free(state);
    fail(&last_failure, OUT_OF_MEMORY, "out of memory");
    return NULL;
  }
  state->model = model;
  model->users++;
  return state;
}

RelayOnnxState *relay_onnx_state_copy(const RelayOnnxState *state) {
  if (!state) {
    refuse("the state is NULL");
    return NULL;
  }
  RelayOnnxModel *model = state->model;
  RelayOnnxState *copy = relay_onnx_state_create(model);
  if (!copy || status_of(model->states->copy(model->context, copy->held, state->held)) == 0) return copy;
  relay_onnx_state_destroy(copy);
  return NULL;
}

#define NO_SUCH_TENSOR "the state or the tensor is NULL, or the state has no such position"

int relay_onnx_state_set(RelayOnnxState *state, int position, const RelayOnnxTensor *tensor) {
  if (!state || !tensor || !relay_onnx_state_port(state->model, position)) return refuse(NO_SUCH_TENSOR);
  return status_of(state->model->states->set(state->model->context, state->held, position, tensor));
}

int relay_onnx_state_get(RelayOnnxState *state, int position, RelayOnnxTensor *tensor) {
  if (!state || !tensor || !relay_onnx_state_port(state->model, position)) return refuse(NO_SUCH_TENSOR);
  return status_of(state->model->states->get(state->model->context, state->held, position, tensor));
}

int relay_onnx_run_with_state(RelayOnnxModel *model, RelayOnnxState *state, const RelayOnnxTensor *inputs,
                              RelayOnnxTensor *outputs) {
  if (!state || !has_tensors(model, inputs, outputs)) {
    return refuse("the model, the state, the inputs or the outputs are NULL");
  }
  if (state->model != model) return refuse("the state belongs to another model");
  const Call call = {inputs, outputs, .keeps_last_outputs = true};
  return status_of(model->states->run(model->context, &call, state->held));
}

void relay_onnx_state_destroy(RelayOnnxState *state) {
  if (!state) return;
  state->model->states->destroy(state->held);
  relay_onnx_destroy(state->model);
  free(state);
}
