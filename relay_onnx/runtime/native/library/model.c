/* A library's entry: making contexts, and running the program in them. */
#include "context.h"

static const char *next_field(const char **fields) {
  const char *field = *fields;
  *fields += strlen(field) + 1;
  return field;
}

static int next_number(const char **fields) { return (int)strtol(next_field(fields), NULL, 10); }

/* The ports and all their arrays are one allocation. */
static bool read_ports(Model *model) {
  const char *fields = field_at(&relay_onnx_header, FIRST_PORT_FIELD);
  model->ports.input_count = next_number(&fields);
  model->ports.output_count = next_number(&fields);
  model->axis_count = next_number(&fields);
  size_t count = (size_t)(model->ports.input_count + model->ports.output_count);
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
  return true;
}

static void free_model(Model *model) {
  device_close(model);
  free((void *)model->ports.ports);
  free(model);
}

static Context *new_context(Model *model) {
  size_t inputs = (size_t)model->ports.input_count;
  size_t outputs = (size_t)model->ports.output_count;
  size_t axes = (size_t)model->axis_count;
  Context *context = calloc(1, sizeof *context + inputs * sizeof(Block) + 2 * axes * sizeof(int64_t) +
                                   (inputs + 2 * outputs) * sizeof(Block *));
  if (!context) return NULL;
  context->model = model;
  context->borrowed = (Block *)(context + 1);
  context->shapes = (int64_t *)(context->borrowed + inputs);
  context->seen_shapes = context->shapes + axes;
  context->blocks = (Block **)(context->seen_shapes + axes);
  context->results = context->blocks + inputs + outputs;
  model->contexts++;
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
  Context *context = read_ports(model) && device_open(model, threads, failure) ? new_context(model) : NULL;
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
  if (--model->contexts == 0) free_model(model);
}

static const Ports *ports_of(const Context *context) { return &context->model->ports; }

static bool is_on_device(const Call *call, int port) {
  return device_is_host() || (call->is_on_gpu && call->is_on_gpu[port]);
}

static Block *copy_of(Context *context, int port, bool to_device, const void *data, bool from_device, size_t size) {
  const RelayOnnxPort *declared = &context->model->ports.ports[port];
  bool is_fixed = true;
  for (int axis = 0; axis < declared->rank; axis++) is_fixed &= declared->shape[axis] >= 0;
  Block *block = take_block(context, to_device, size, is_fixed);
  bool ok = block && (size == 0 || device_copy(context, block->data, to_device, data, from_device, size));
  return ok ? block : NULL;
}

/* Gives where the outputs' shapes go, or NULL. */
static int64_t *take_inputs(Context *context, const Call *call) {
  const Model *model = context->model;
  int64_t *shape = context->shapes;
  for (int position = 0; position < model->ports.input_count; position++) {
    if (!check_input(model->ports.ports, model->details, call->inputs, position, &context->failure)) return NULL;
    const RelayOnnxTensor *input = &call->inputs[position];
    for (int axis = 0; axis < input->rank; axis++) *shape++ = input->shape[axis];
    bool is_there = is_on_device(call, position);
    Block *block = &context->borrowed[position];
    if (is_there && input->size && (uintptr_t)input->data % ALIGNMENT == 0) {
      *block = (Block){.data = (void *)input->data, .references = 1};
    } else if (!(block = copy_of(context, position, true, input->data, is_there, input->size))) {
      return NULL;
    }
    context->blocks[position] = block;
  }
  return shape;
}

/* An output may be an input or another output under a new name, or be wanted on the host. It is then copied. */
static bool separate_outputs(Context *context, const Call *call, const int64_t *shape) {
  const Ports *ports = &context->model->ports;
  for (int port = 0; port < ports->input_count; port++) relay_onnx_release(context, context->blocks[port]);
  for (int port = ports->input_count; port < ports->input_count + ports->output_count; port++) {
    Block *block = context->blocks[port];
    bool stays = is_on_device(call, port);
    if (!stays || !block->spare_list || block->references > 1) {
      context->blocks[port] = copy_of(context, port, stays, block->data, true, byte_size(&ports->ports[port], shape));
      if (!context->blocks[port]) return false;
      relay_onnx_release(context, block);
    }
    shape += ports->ports[port].rank;
  }
  return true;
}

static void release_results(Context *context) {
  for (int output = 0; output < context->model->ports.output_count; output++) {
    if (context->results[output]) relay_onnx_release(context, context->results[output]);
    context->results[output] = NULL;
  }
}

static void give_outputs(Context *context, const Call *call, const int64_t *shape) {
  const Model *model = context->model;
  int64_t *seen = context->seen_shapes;
  release_results(context);
  for (int output = 0; output < model->ports.output_count; output++) {
    int position = model->ports.input_count + output;
    const RelayOnnxPort *port = &model->ports.ports[position];
    Block *block = context->results[output] = context->blocks[position];
    call->outputs[output] = squeezed(port, &model->details[position], block->data, shape, seen);
    shape += port->rank;
    seen += port->rank;
  }
}

static const Failure *run(Context *context, const Call *call) {
  static const Failure busy = {BAD_INPUT, ALREADY_RUNNING};
  if (atomic_exchange_explicit(&context->is_running, true, memory_order_acquire)) return &busy;
  const Model *model = context->model;
  context->has_launched = false;
  if (!call->keeps_last_outputs) release_results(context);
  const int64_t *shapes = take_inputs(context, call);
  bool ok = shapes && relay_onnx_main(context, context->blocks, context->shapes, model->weights) == 0 &&
            separate_outputs(context, call, shapes);
  if (device_finish(context) && ok) {
    give_outputs(context, call, shapes);
  } else {
    ok = false;
    reclaim(&context->on_device, context->results, model->ports.output_count);
    reclaim(&context->downloads, context->results, model->ports.output_count);
  }
  atomic_store_explicit(&context->is_running, false, memory_order_release);
  return ok ? NULL : &context->failure;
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

/* The program calls this before it gives up. In the text, %d stands for the next size, and %% for a percent sign. */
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
