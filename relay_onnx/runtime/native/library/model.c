/* A library's entry: making contexts, and running the program in them. */
#include "context.h"

/* What malloc and NumPy give. A CPU's kernels need no more, and a copy would cost as much as many an operator does. */
enum { HOST_INPUT_ALIGNMENT = 16 };

static const char *next_field(const char **fields) {
  const char *field = *fields;
  *fields += strlen(field) + 1;
  return field;
}

static int next_number(const char **fields) { return (int)strtol(next_field(fields), NULL, 10); }

static bool read_feedback(Model *model, const char *fields) {
  size_t count = (size_t)model->state_count;
  if (!count) return true;
  model->feedback = malloc(count * sizeof(Feedback) + (size_t)model->axis_count * sizeof(InitialSize));
  if (!model->feedback) return false;
  InitialSize *sizes = (InitialSize *)(model->feedback + count);
  for (size_t place = 0; place < count; place++) {
    model->feedback[place] = (Feedback){next_number(&fields), sizes};
    for (int rank = next_number(&fields); rank--; sizes++) {
      sizes->input = next_number(&fields);
      sizes->value = next_number(&fields);
    }
  }
  return true;
}

/* The ports and all their arrays are one allocation. */
static bool read_ports(Model *model) {
  const char *fields = field_at(&relay_onnx_header, FIRST_PORT_FIELD);
  model->ports.input_count = next_number(&fields);
  model->ports.output_count = next_number(&fields);
  model->axis_count = next_number(&fields);
  model->state_count = next_number(&fields);
  size_t count = (size_t)(model->ports.input_count + model->ports.output_count + model->state_count);
  size_t axes = (size_t)model->axis_count;
  RelayOnnxPort *ports =
      malloc(count * (sizeof *ports + sizeof(PortDetails)) + axes * (sizeof(int64_t) + sizeof(char *) + sizeof(bool)));
  if (!ports) return false;
  model->ports.ports = ports;
  model->details = (PortDetails *)(ports + count);
  int64_t *sizes = (int64_t *)(model->details + count);
  const char **names = (const char **)(sizes + axes);
  bool *marks = (bool *)(names + axes);
  for (size_t position = 0; position < count; position++) {
    RelayOnnxPort *port = &ports[position];
    *port = (RelayOnnxPort){.shape = sizes, .dim_names = names};
    port->name = next_field(&fields);
    port->dtype = next_field(&fields);
    model->details[position] = (PortDetails){next_field(&fields), marks};
    port->element_size = (size_t)next_number(&fields);
    port->rank = next_number(&fields);
    for (int axis = 0; axis < port->rank; axis++) {
      int64_t size = strtoll(next_field(&fields), NULL, 10);
      const char *name = next_field(&fields);
      *sizes++ = size;
      *names++ = size < 0 ? name : NULL;
      *marks++ = next_number(&fields);
    }
  }
  return read_feedback(model, fields);
}

static void free_model(Model *model) {
  device_close(model);
  free((void *)model->ports.ports);
  free(model->feedback);
  free(model);
}

static Context *new_context(Model *model) {
  size_t inputs = (size_t)model->ports.input_count;
  size_t outputs = (size_t)model->ports.output_count;
  size_t axes = (size_t)model->axis_count;
  Context *context = calloc(1, sizeof *context + inputs * (sizeof(Block) + sizeof(RelayOnnxTensor)) +
                                   2 * axes * sizeof(int64_t) + (inputs + 2 * outputs) * sizeof(Block *));
  if (!context) return NULL;
  context->model = model;
  context->borrowed = (Block *)(context + 1);
  context->tensors = (RelayOnnxTensor *)(context->borrowed + inputs);
  context->shapes = (int64_t *)(context->tensors + inputs);
  context->seen_shapes = context->shapes + axes;
  context->blocks = (Block **)(context->seen_shapes + axes);
  context->results = context->blocks + inputs + outputs;
  model->users++;
  return context;
}

static Context *create(const void *weights, int threads, Failure *failure) {
  const Header *header = &relay_onnx_header;
  if (!weights && !header->weights_offset) {
    fail(failure, BAD_INPUT, "the weights are not in the library; pass those in %s", field_at(header, WEIGHTS_FILE));
    return NULL;
  }
  fail(failure, OUT_OF_MEMORY, "out of memory");
  Model *model = calloc(1, sizeof *model);
  if (!model) return NULL;
  model->weights = weights ? weights : (const char *)header + header->weights_offset;
  bool is_ready = choose_level(model, failure) && read_ports(model) && device_open(model, threads, failure);
  Context *context = is_ready ? new_context(model) : NULL;
  if (!context) free_model(model);
  return context;
}

static Context *share(const Context *context) { return new_context(context->model); }

static void destroy(Context *context) {
  Model *model = context->model;
  device_leave(context);
  for (int is_on_device = 0; is_on_device < 2; is_on_device++) {
    reclaim(heap_of(context, is_on_device), NULL, 0);
    free_spare_blocks(model, heap_of(context, is_on_device));
  }
  free(context);
  if (--model->users == 0) free_model(model);
}

static const Ports *ports_of(const Context *context) { return &context->model->ports; }

static bool is_on_device(const Call *call, int port) {
  return device_is_host() || (call->is_on_gpu && call->is_on_gpu[port]);
}

static Block *copy_of(Context *context, const RelayOnnxPort *port, bool to_device, const void *data, bool from_device,
                      size_t size) {
  bool is_fixed = true;
  for (int axis = 0; axis < port->rank; axis++) is_fixed &= port->shape[axis] >= 0;
  Block *block = take_block(context, to_device, size, is_fixed);
  bool ok = block && (size == 0 || device_copy(context, block->data, to_device, data, from_device, size));
  return ok ? block : NULL;
}

/* The first `count`. Gives where the next shapes go, or NULL. */
static int64_t *take_inputs(Context *context, const Call *call, int count) {
  const Model *model = context->model;
  int64_t *shape = context->shapes;
  for (int position = 0; position < count; position++) {
    if (!check_input(model->ports.ports, model->details, call->inputs, position, &context->failure)) return NULL;
    const RelayOnnxTensor *input = &call->inputs[position];
    context->tensors[position] = *input;
    for (int axis = 0; axis < input->rank; axis++) *shape++ = input->shape[axis];
    bool is_there = is_on_device(call, position);
    Block *block = &context->borrowed[position];
    uintptr_t alignment = device_is_host() ? HOST_INPUT_ALIGNMENT : ALIGNMENT;
    if (is_there && input->size && (uintptr_t)input->data % alignment == 0) {
      *block = (Block){.data = (void *)input->data, .references = 1};
    } else if (!(block = copy_of(context, &model->ports.ports[position], true, input->data, is_there, input->size))) {
      return NULL;
    }
    context->blocks[position] = block;
  }
  return shape;
}

/* An output may be an input or another output under a new name, or be wanted on the host. It is then copied. */
static bool separate_output(Context *context, int position, bool stays, const int64_t *shape) {
  Block *block = context->blocks[position];
  if (stays && block->spare_list && block->references == 1) return true;
  const RelayOnnxPort *port = &context->model->ports.ports[position];
  context->blocks[position] = copy_of(context, port, stays, block->data, true, byte_size(port, shape));
  if (context->blocks[position]) relay_onnx_release(context, block);
  return context->blocks[position];
}

/* Run the program, and separate the first `count` outputs. Gives where the next shapes are, or NULL. */
static const int64_t *compute(Context *context, const Call *call, int count, const int64_t *shape) {
  const Ports *ports = &context->model->ports;
  if (relay_onnx_main(context, context->blocks, context->shapes, context->model->weights) != 0) return NULL;
  for (int position = 0; position < ports->input_count; position++) {
    relay_onnx_release(context, context->blocks[position]);
  }
  for (int position = ports->input_count; position < ports->input_count + count; position++) {
    if (!separate_output(context, position, is_on_device(call, position), shape)) return NULL;
    shape += ports->ports[position].rank;
  }
  return shape;
}

static void release_results(Context *context) {
  for (int output = 0; output < context->model->ports.output_count; output++) {
    if (context->results[output]) relay_onnx_release(context, context->results[output]);
    context->results[output] = NULL;
  }
}

static void give_outputs(Context *context, const Call *call, int count, const int64_t *shape) {
  const Model *model = context->model;
  int64_t *seen = context->seen_shapes;
  release_results(context);
  for (int output = 0; output < count; output++) {
    int position = model->ports.input_count + output;
    const RelayOnnxPort *port = &model->ports.ports[position];
    Block *block = context->results[output] = context->blocks[position];
    call->outputs[output] = squeezed(port, &model->details[position], block->data, shape, seen);
    shape += port->rank;
    seen += port->rank;
  }
}

static const Failure ALREADY_BUSY = {BAD_INPUT, ALREADY_RUNNING};

static bool claim(Context *context) {
  return !atomic_exchange_explicit(&context->is_running, true, memory_order_acquire);
}

static bool begin_run(Context *context, const Call *call) {
  if (!claim(context)) return false;
  context->has_launched = false;
  if (!call->keeps_last_outputs) release_results(context);
  return true;
}

/* Give the first `count` outputs, or undo the run. */
static bool finish_run(Context *context, const Call *call, bool ok, int count, const int64_t *shapes) {
  ok = device_finish(context) && ok;
  close_journal(context, !ok);
  if (ok) {
    give_outputs(context, call, count, shapes);
  } else {
    reclaim(&context->on_device, context->results, context->model->ports.output_count);
    reclaim(&context->downloads, context->results, context->model->ports.output_count);
  }
  return ok;
}

static const Failure *end_run(Context *context, bool ok) {
  atomic_store_explicit(&context->is_running, false, memory_order_release);
  return ok ? NULL : &context->failure;
}

static const Failure *run(Context *context, const Call *call) {
  if (!begin_run(context, call)) return &ALREADY_BUSY;
  const Ports *ports = &context->model->ports;
  const int64_t *shapes = take_inputs(context, call, ports->input_count);
  bool ok = shapes && compute(context, call, ports->output_count, shapes);
  return end_run(context, finish_run(context, call, ok, ports->output_count, shapes));
}

static Block *lend(Context *context, int output) {
  Block *block = context->results[output];
  context->results[output] = NULL;
  disown(context, block);
  return block;
}

static void take_back(Context *context, Block *block) {
  if (context) {
    adopt(context, block);
    make_spare(block);
  } else {
    free_block(NULL, block);
  }
}

EXPORTED const Entry relay_onnx_entry = {create, share, destroy, ports_of, run, lend, take_back};

/* The program calls these. */

INTERNAL void relay_onnx_entropy(Context *context, void *memory, int64_t size) {
  (void)context;
  fill_with_entropy(memory, (size_t)size);
}

INTERNAL void relay_onnx_read_clock(Context *context, int64_t *time) {
  (void)context;
  *time = nanoseconds();
}

/* Before it gives up. In the text, %d stands for the next size, and %% for a percent sign. */
INTERNAL void relay_onnx_refuse(Context *context, const char *text, const int64_t *sizes) {
  char *next = context->failure.message;
  const char *last = next + sizeof context->failure.message - sizeof "-9223372036854775808";
  for (; *text && next < last; text++) {
    if (*text == '%' && *++text == 'd') {
      next += sprintf(next, "%" PRId64, *sizes++);
    } else {
      *next++ = *text;
    }
  }
  *next = '\0';
  context->failure.cause = BAD_INPUT;
}
