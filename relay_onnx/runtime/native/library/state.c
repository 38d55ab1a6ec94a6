/* States. Each owns a block for each of the model's last inputs, and a run puts its last outputs in their places. */
#include "context.h"

typedef struct {
  Block *block; /* NULL until it is set or computed */
  int64_t *shape;
} Held;

struct State {
  Model *model;
  void *readable; /* what `get_state` gave last: a shape, and then the elements */
  Held held[];
};

/* As the program has it. */
static const RelayOnnxPort *stored_port(const Model *model, int place) {
  return &model->ports.ports[model->ports.input_count - model->state_count + place];
}

static int state_count(const Context *context) { return context->model->state_count; }

static const RelayOnnxPort *state_port(const Context *context, int place) {
  const Ports *ports = &context->model->ports;
  return &ports->ports[ports->input_count + ports->output_count + place];
}

static State *new_state(const Context *context) {
  Model *model = context->model;
  size_t axes = 0;
  for (int place = 0; place < model->state_count; place++) axes += (size_t)stored_port(model, place)->rank;
  State *state = calloc(1, sizeof *state + (size_t)model->state_count * sizeof(Held) + axes * sizeof(int64_t));
  if (!state) return NULL;
  int64_t *shape = (int64_t *)(state->held + model->state_count);
  for (int place = 0; place < model->state_count; shape += stored_port(model, place++)->rank) {
    state->held[place].shape = shape;
  }
  state->model = model;
  model->users++;
  return state;
}

static void destroy_state(State *state) {
  Model *model = state->model;
  for (int place = 0; place < model->state_count; place++) {
    if (state->held[place].block) free_block(model, state->held[place].block);
  }
  free(state->readable);
  free(state);
  if (--model->users == 0) free_model(model);
}

/* The block is the one that is there, or one of the context's. */
static void hold(Context *context, State *state, int place, Block *block, const int64_t *shape) {
  const RelayOnnxPort *port = stored_port(context->model, place);
  Held *held = &state->held[place];
  if (block != held->block) {
    disown(context, block);
    block->spare_list = NULL;
    if (held->block) {
      held->block->state_size = 0;
      take_back(held->block->size_class == block->size_class ? context : NULL, held->block);
    }
  }
  block->state_size = byte_size(port, shape);
  held->block = block;
  memcpy(held->shape, shape, (size_t)port->rank * sizeof *shape);
}

static const Failure *copy_state(Context *context, State *to, const State *from) {
  for (int place = 0; place < context->model->state_count; place++) {
    const Held *held = &from->held[place];
    if (!held->block) continue;
    Block *block = copy_of(context, stored_port(context->model, place), true, held->block->data, true,
                           held->block->state_size);
    if (!block) return &context->failure;
    hold(context, to, place, block, held->shape);
  }
  return device_finish(context) ? NULL : &context->failure;
}

/* Copy between the order in which a caller has a tensor's axes and that in which it is stored. */
static void reorder(char *stored, char *declared, const RelayOnnxPort *port, const int64_t *shape, int moved_axis,
                    bool is_storing) {
  size_t outer = 1, run = port->element_size;
  size_t length = moved_axis ? (size_t)shape[moved_axis] : 1;
  for (int axis = 0; axis < moved_axis; axis++) outer *= (size_t)shape[axis];
  for (int axis = moved_axis ? moved_axis + 1 : 0; axis < port->rank; axis++) run *= (size_t)shape[axis];
  for (size_t piece = 0; run && piece < outer * length; piece++, declared += run) {
    char *there = stored + (piece % length * outer + piece / length) * run;
    memcpy(is_storing ? there : declared, is_storing ? declared : there, run);
  }
}

/* Where an axis is when stored. */
static int stored_axis(int axis, int moved_axis) { return axis == moved_axis ? 0 : axis + (axis < moved_axis); }

static const Failure *set_state(Context *context, State *state, int place, const RelayOnnxTensor *tensor) {
  const Model *model = context->model;
  const RelayOnnxPort *port = state_port(context, place);
  const PortDetails *details = &model->details[port - model->ports.ports];
  if (!check_input(port, details, tensor, 0, &context->failure)) return &context->failure;
  int moved_axis = model->feedback[place].moved_axis;
  int64_t *shape = malloc((size_t)port->rank * sizeof *shape + tensor->size + 1);
  Block *block = NULL;
  fail(&context->failure, OUT_OF_MEMORY, "out of memory");
  if (shape) {
    char *stored = (char *)(shape + port->rank);
    for (int axis = 0; axis < port->rank; axis++) shape[stored_axis(axis, moved_axis)] = tensor->shape[axis];
    reorder(stored, (char *)tensor->data, port, tensor->shape, moved_axis, true);
    block = copy_of(context, port, true, stored, false, tensor->size);
  }
  if (block) hold(context, state, place, block, shape);
  free(shape);
  return block ? NULL : &context->failure;
}

static const Failure *get_state(Context *context, State *state, int place, RelayOnnxTensor *tensor) {
  const RelayOnnxPort *port = state_port(context, place);
  const Held *held = &state->held[place];
  *tensor = (RelayOnnxTensor){0};
  if (!held->block) return NULL;
  int moved_axis = context->model->feedback[place].moved_axis;
  size_t size = held->block->state_size;
  free(state->readable);
  int64_t *shape = state->readable = malloc((size_t)port->rank * sizeof *shape + size + 1);
  char *stored = malloc(size + 1);
  fail(&context->failure, OUT_OF_MEMORY, "out of memory");
  bool ok = shape && stored && (!size || device_copy(context, stored, false, held->block->data, true, size));
  if (ok) {
    for (int axis = 0; axis < port->rank; axis++) shape[axis] = held->shape[stored_axis(axis, moved_axis)];
    reorder(stored, (char *)(shape + port->rank), port, shape, moved_axis, false);
    *tensor = (RelayOnnxTensor){shape + port->rank, size, port->rank, shape};
  }
  free(stored);
  return ok ? NULL : &context->failure;
}

/* Zeros, of the sizes that the caller's inputs imply. */
static Block *initial_block(Context *context, int place, int64_t *shape) {
  const RelayOnnxPort *port = stored_port(context->model, place);
  const InitialSize *sizes = context->model->feedback[place].initial;
  size_t size = port->element_size;
  bool is_too_large = false;
  for (int axis = 0; axis < port->rank; axis++) {
    InitialSize given = sizes[axis];
    shape[axis] = given.input < 0 ? given.value : context->tensors[given.input].shape[given.value];
    is_too_large |= __builtin_mul_overflow(size, shape[axis], &size);
  }
  void *zeros = is_too_large ? NULL : calloc(size + !size, 1);
  fail(&context->failure, OUT_OF_MEMORY, "there is not enough memory for a new state");
  Block *block = zeros ? copy_of(context, port, true, zeros, false, size) : NULL;
  free(zeros);
  return block;
}

/* It follows `take_inputs`, and gives where the outputs' shapes go, or NULL. */
static int64_t *take_state(Context *context, const State *state, int64_t *shape) {
  const Model *model = context->model;
  for (int place = 0; place < model->state_count; place++) {
    int position = model->ports.input_count - model->state_count + place;
    const RelayOnnxPort *port = stored_port(model, place);
    Block *block = state->held[place].block;
    if (block) memcpy(shape, state->held[place].shape, (size_t)port->rank * sizeof *shape);
    if (!block && !(block = initial_block(context, place, shape))) return NULL;
    context->blocks[position] = block;
    context->tensors[position] = (RelayOnnxTensor){block->data, byte_size(port, shape), port->rank, shape};
    if (!check_input(model->ports.ports, model->details, context->tensors, position, &context->failure)) return NULL;
    shape += port->rank;
  }
  return shape;
}

/* A state keeps its own block if that has come back to it alone. */
static bool separate_state(Context *context, const State *state, const int64_t *shape) {
  const Model *model = context->model;
  int first = model->ports.input_count + model->ports.output_count - model->state_count;
  for (int place = 0; place < model->state_count; shape += stored_port(model, place++)->rank) {
    const Block *block = context->blocks[first + place];
    bool is_own = block == state->held[place].block && block->references == 1;
    if (!is_own && !separate_output(context, first + place, true, shape)) return false;
  }
  return true;
}

static const Failure *run_with_state(Context *context, const Call *call, State *state) {
  if (!begin_run(context, call)) return &ALREADY_BUSY;
  const Model *model = context->model;
  int count = model->state_count;
  int outputs = model->ports.output_count - count;
  int64_t *shapes = take_inputs(context, call, model->ports.input_count - count);
  if (shapes) shapes = take_state(context, state, shapes);
  const int64_t *state_shapes = shapes ? compute(context, call, outputs, shapes) : NULL;
  bool ok = finish_run(context, call, state_shapes && separate_state(context, state, state_shapes), outputs, shapes);
  for (int place = 0; place < count; place++) {
    if (ok) {
      hold(context, state, place, context->blocks[model->ports.input_count + outputs + place], state_shapes);
      state_shapes += stored_port(model, place)->rank;
    }
    if (state->held[place].block) state->held[place].block->references = 1;
  }
  return end_run(context, ok);
}

/* These use the context's heap and its failure, so each has the context to itself, as a run does. */

static const Failure *copy_alone(Context *context, State *to, const State *from) {
  return claim(context) ? end_run(context, !copy_state(context, to, from)) : &ALREADY_BUSY;
}

static const Failure *set_alone(Context *context, State *state, int place, const RelayOnnxTensor *tensor) {
  return claim(context) ? end_run(context, !set_state(context, state, place, tensor)) : &ALREADY_BUSY;
}

static const Failure *get_alone(Context *context, State *state, int place, RelayOnnxTensor *tensor) {
  return claim(context) ? end_run(context, !get_state(context, state, place, tensor)) : &ALREADY_BUSY;
}

EXPORTED const StateEntry relay_onnx_state_entry = {
    state_count, state_port, new_state, destroy_state, copy_alone, set_alone, get_alone, run_with_state,
};
