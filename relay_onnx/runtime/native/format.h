/* What a library offers to those who load it. docs/format.md specifies it, and runtime/entry.py mirrors it. */
#ifndef RELAY_ONNX_FORMAT_H
#define RELAY_ONNX_FORMAT_H

#include <stdbool.h>
#include <string.h>

#include "relay_onnx.h"

enum { FORMAT = 2, ALIGNMENT = 64 };

#define MAGIC "\211relay_onnx lib\n"

/* It is found by its magic. The fields come straight after it, and then the description. */
typedef struct {
  char magic[16];
  uint64_t format;
  uint64_t fields_size;
  uint64_t description_size;
  uint64_t weights_offset; /* from the header, or 0 if the library does not hold them */
  uint64_t weights_size;
} Header;

/* The fields are C strings, one after another. These come first, and then the ports. */
enum { WEIGHTS_FILE, ARCHITECTURE, CPU_FEATURES, GPU_KERNELS, CPU_LEVELS, FIRST_PORT_FIELD };

static inline const char *field_at(const Header *header, int position) {
  const char *field = (const char *)(header + 1);
  while (position--) field += strlen(field) + 1;
  return field;
}

typedef enum { BAD_INPUT = 1, OUT_OF_MEMORY, GPU_FAULT } Cause;

typedef struct {
  Cause cause;
  char message[2048];
} Failure;

/* All that one run at a time needs. */
typedef struct Context Context;

/* A piece of a context's memory. */
typedef struct Block Block;

typedef struct {
  const RelayOnnxTensor *inputs;
  RelayOnnxTensor *outputs;
  const bool *is_on_gpu;   /* for each input and then each output; NULL if none is */
  bool keeps_last_outputs; /* until this run has succeeded */
} Call;

typedef struct {
  int input_count;
  int output_count;
  const RelayOnnxPort *ports; /* the inputs, then the outputs */
} Ports;

/* The library's symbol `relay_onnx_entry`. */
typedef struct {
  /* The weights are aligned, and outlast the context. NULL stands for those in the library. */
  Context *(*create)(const void *weights, int threads, Failure *failure);
  /* Another context on the same threads and the same GPU, for another caller. */
  Context *(*share)(const Context *context);
  void (*destroy)(Context *context);
  const Ports *(*ports)(const Context *context);
  /* NULL on success. The outputs share memory with nothing. Their shapes lie end to end, each as long as its port's. */
  const Failure *(*run)(Context *context, const Call *call);
  /* Take over the memory of one of the last outputs. */
  Block *(*lend)(Context *context, int output);
  /* Without a context, this frees it. */
  void (*take_back)(Context *context, Block *block);
} Entry;

/* The tensors that one sequence of runs carries along. It keeps its library's runtime alive, but not the code. */
typedef struct State State;

/* The symbol `relay_onnx_state_entry`. A state stands for the last `count` inputs and outputs of `Ports`.
 * It may meet only the context that made it, and those that `share` with that one. */
typedef struct {
  int (*count)(const Context *context);
  /* As the model declares it. Within `Ports`, the axis that grows comes first. */
  const RelayOnnxPort *(*port)(const Context *context, int place);
  State *(*create)(const Context *context);
  void (*destroy)(State *state);
  /* These give NULL on success. The copy goes into a new state. */
  const Failure *(*copy)(Context *context, State *to, const State *from);
  const Failure *(*set)(Context *context, State *state, int place, const RelayOnnxTensor *tensor);
  /* It lasts until the next `get`. Its data is NULL if it has been neither set nor computed. */
  const Failure *(*get)(Context *context, State *state, int place, RelayOnnxTensor *tensor);
  /* The call's tensors are those of the other ports. Its `is_on_gpu` has a place for every port. */
  const Failure *(*run)(Context *context, const Call *call, State *state);
} StateEntry;

#endif
