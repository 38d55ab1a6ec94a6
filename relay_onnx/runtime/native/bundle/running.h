/* All of relay_onnx.h but loading. A part of relay_onnx.c, and of every static archive. */
#include <stdatomic.h>
#include <stdlib.h>

#include "cores.h"
#include "ports.h"

struct RelayOnnxModel {
  const Entry *entry;
  Context *context;
  const Ports *ports;
  const StateEntry *states;
  int state_count;  /* the last of the inputs and of the outputs */
  atomic_int users; /* its creator, and its states */
  void *source;     /* what it was loaded from, if anything */
  void (*unload)(void *source);
};

struct RelayOnnxState {
  RelayOnnxModel *model;
  State *held;
};

static _Thread_local Failure last_failure;

const char *relay_onnx_last_error(void) { return last_failure.message; }

/* A model whose code is in this process. The states and the weights may be NULL. */
INTERNAL RelayOnnxModel *relay_onnx_start(const Entry *entry, const StateEntry *states, const void *weights,
                                          int threads) {
  RelayOnnxModel *model = threads < 0 ? NULL : calloc(1, sizeof *model);
  if (!model) {
    fail(&last_failure, BAD_INPUT, threads < 0 ? "give 0 or more threads" : "out of memory");
    return NULL;
  }
  long cores = threads ? threads : usable_cores();
  if (!(model->context = entry->create(weights, cores < 1 ? 1 : (int)cores, &last_failure))) {
    free(model);
    return NULL;
  }
  model->entry = entry;
  model->ports = entry->ports(model->context);
  model->states = states;
  model->state_count = states ? states->count(model->context) : 0;
  model->users = 1;
  return model;
}

void relay_onnx_destroy(RelayOnnxModel *model) {
  if (!model || --model->users) return;
  model->entry->destroy(model->context);
  if (model->unload) model->unload(model->source);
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
