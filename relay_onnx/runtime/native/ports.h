/* Checking a caller's tensors against a model's ports, and dropping the axes that it squeezes. */
#ifndef RELAY_ONNX_PORTS_H
#define RELAY_ONNX_PORTS_H

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "format.h"

#if defined(_WIN32)
#define INTERNAL
#else
#define INTERNAL __attribute__((visibility("hidden")))
#endif

#define ALREADY_RUNNING "the model is running on another thread; create one for each thread"

/* What a model knows of a port besides what its user sees. */
typedef struct {
  const char *storage; /* the dtype that compiled code holds it as */
  bool *is_marked;     /* for each axis: an input's may differ from its namesakes, and an output's goes if it is 1 */
} PortDetails;

/* Gives false. */
__attribute__((format(printf, 3, 4))) static inline bool fail(Failure *failure, Cause cause, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure->message, sizeof failure->message, format, arguments);
  va_end(arguments);
  failure->cause = cause;
  return false;
}

/* Tied dims of one name have one size, so the nearest earlier one speaks for them all. */
static inline bool check_tie(const RelayOnnxPort *ports, const PortDetails *details, const RelayOnnxTensor *inputs,
                             int position, int axis, Failure *failure) {
  const char *name = ports[position].dim_names[axis];
  int64_t size = inputs[position].shape[axis];
  for (int other = position; other >= 0; other--) {
    for (int k = 0; k < (other == position ? axis : ports[other].rank); k++) {
      if (details[other].is_marked[k] || !ports[other].dim_names[k] || strcmp(ports[other].dim_names[k], name))
        continue;
      return inputs[other].shape[k] == size ||
             fail(failure, BAD_INPUT,
                  "the dim '%s' is %" PRId64 " in the input '%s', but %" PRId64 " in the input '%s'", name,
                  inputs[other].shape[k], ports[other].name, size, ports[position].name);
    }
  }
  return true;
}

/* Kernels trust their arguments, so nothing wrong may get past here. The inputs before this one have been checked. */
static inline bool check_input(const RelayOnnxPort *ports, const PortDetails *details, const RelayOnnxTensor *inputs,
                               int position, Failure *failure) {
  const RelayOnnxPort *port = &ports[position];
  const RelayOnnxTensor *input = &inputs[position];
  if (input->rank != port->rank) {
    return fail(failure, BAD_INPUT, "the input '%s' must have rank %d, but has %d", port->name, port->rank,
                input->rank);
  }
  if ((input->rank && !input->shape) || (input->size && !input->data)) {
    return fail(failure, BAD_INPUT, "the shape or the data of the input '%s' is NULL", port->name);
  }
  ptrdiff_t bytes = (ptrdiff_t)port->element_size;
  for (int axis = 0; axis < port->rank; axis++) {
    int64_t size = input->shape[axis];
    if (port->shape[axis] >= 0) {
      if (size != port->shape[axis]) {
        return fail(failure, BAD_INPUT, "axis %d of the input '%s' must have size %" PRId64 ", but has %" PRId64, axis,
                    port->name, port->shape[axis], size);
      }
    } else if (size < 0 || size > INT32_MAX) {
      return fail(failure, BAD_INPUT, "the dim '%s' must be from 0 to %d, but is %" PRId64, port->dim_names[axis],
                  INT32_MAX, size);
    } else if (!details[position].is_marked[axis] && !check_tie(ports, details, inputs, position, axis, failure)) {
      return false;
    }
    if (__builtin_mul_overflow(bytes, size, &bytes)) {
      return fail(failure, BAD_INPUT, "the input '%s' is too large", port->name);
    }
  }
  return input->size == (size_t)bytes ||
         fail(failure, BAD_INPUT, "the input '%s' has %zu bytes, but its shape in %s takes %td", port->name,
              input->size, port->dtype, bytes);
}

static inline size_t byte_size(const RelayOnnxPort *port, const int64_t *shape) {
  size_t size = port->element_size;
  for (int axis = 0; axis < port->rank; axis++) size *= (size_t)shape[axis];
  return size;
}

/* An output as its caller sees it. `shape` has all the port's axes, and `kept` receives those that stay. */
static inline RelayOnnxTensor squeezed(const RelayOnnxPort *port, const PortDetails *details, const void *data,
                                       const int64_t *shape, int64_t *kept) {
  int rank = 0;
  for (int axis = 0; axis < port->rank; axis++) {
    if (shape[axis] != 1 || !details->is_marked[axis]) kept[rank++] = shape[axis];
  }
  return (RelayOnnxTensor){data, byte_size(port, shape), rank, kept};
}

#endif
