/* What the parts of a library's runtime share. They are compiled as one unit, with cpu.c, cuda.c or wasm.c. */
#ifndef RELAY_ONNX_CONTEXT_H
#define RELAY_ONNX_CONTEXT_H

#include <stdatomic.h>
#include <stdlib.h>

#include "../ports.h"
#include "system.h"

#if defined(_WIN32)
#define EXPORTED __attribute__((dllexport))
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

enum { SIZE_CLASSES = 8 * 64 };

/* Blocks in one kind of memory. */
typedef struct {
  Block *all;
  Block *spare[SIZE_CLASSES];
} Heap;

struct Block {
  void *data; /* first, since the program reads it */
  int64_t references;
  Block **spare_list; /* NULL for a caller's memory and a state's */
  size_t state_size;  /* how much of it a state holds */
  Block *next_spare;
  Block *next;
  int size_class;
  bool is_on_device;
};

typedef struct Device Device;
typedef struct Queue Queue;
typedef struct Saved Saved;

/* One dim of a new state: `value` itself if `input` is negative, and otherwise that axis of that input. */
typedef struct {
  int64_t input;
  int64_t value;
} InitialSize;

/* An output that is fed back to an input. */
typedef struct {
  int moved_axis; /* which is stored first */
  const InitialSize *initial;
} Feedback;

/* What contexts have in common. */
typedef struct {
  atomic_int users; /* contexts and states */
  Ports ports;      /* after the outputs come the state's, as the model declares them */
  PortDetails *details;
  int axis_count; /* of all ports together */
  int state_count;
  Feedback *feedback;
  const void *weights;
  int level; /* the place of the CPU level that runs */
  Device *device;
} Model;

struct Context {
  _Alignas(int64_t) Model *model; /* arrays of sizes follow it, even where an address is smaller */
  Queue *queue;
  Heap on_device;
  Heap downloads;
  Saved *saved;        /* what this run has overwritten of a state, the latest first */
  RelayOnnxTensor *tensors; /* the inputs */
  Block *borrowed;     /* one for each input */
  Block **blocks;      /* the program's inputs, then its outputs */
  Block **results;     /* the outputs of the last run, unless they have been lent */
  int64_t *shapes;     /* those of `blocks`, end to end */
  int64_t *seen_shapes; /* those of `results`, after squeezing */
  atomic_bool is_running;
  bool has_launched; /* in this run */
  Failure failure;
};

/* The compiler writes these two. The program gives a reference to each output. */
extern INTERNAL const Header relay_onnx_header;
INTERNAL int relay_onnx_main(Context *context, Block **blocks, int64_t *shapes, const void *weights);

/* The device. Those that give false or NULL have said why in the failure. */
static bool device_open(Model *model, int threads, Failure *failure);
static void device_close(Model *model);
static bool device_is_host(void);
static void *device_allocate(Context *context, size_t size);
static void device_free(const Model *model, void *data); /* the model may be NULL */
static bool device_copy(Context *context, void *to, bool to_device, const void *from, bool from_device, size_t size);
static bool device_finish(Context *context);
static void device_leave(Context *context);

#endif
