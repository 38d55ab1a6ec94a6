/* What the parts of a library's runtime share. They are compiled as one unit, with either cpu.c or cuda.c. */
#ifndef RELAY_ONNX_CONTEXT_H
#define RELAY_ONNX_CONTEXT_H

#include <stdatomic.h>
#include <stdlib.h>

#include "../ports.h"

#define INTERNAL __attribute__((visibility("hidden")))
#define EXPORTED __attribute__((visibility("default")))

enum { SIZE_CLASSES = 8 * 64 };

/* Blocks in one kind of memory. */
typedef struct {
  Block *all;
  Block *spare[SIZE_CLASSES];
} Heap;

struct Block {
  void *data; /* first, since the program reads it */
  int64_t references;
  Block **spare_list; /* NULL for a caller's memory */
  Block *next_spare;
  Block *next;
  int size_class;
  bool is_on_device;
};

typedef struct Device Device;
typedef struct Queue Queue;

/* What contexts have in common. */
typedef struct {
  atomic_int contexts;
  Ports ports;
  PortDetails *details;
  int axis_count; /* of all ports together */
  const void *weights;
  Device *device;
} Model;

struct Context {
  Model *model;
  Queue *queue;
  Heap on_device;
  Heap downloads;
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

/* cpu.c or cuda.c. Those that give false or NULL have said why in the failure. */
static bool device_open(Model *model, int threads, Failure *failure);
static void device_close(Model *model);
static bool device_is_host(void);
static void *device_allocate(Context *context, size_t size);
static void device_free(const Model *model, void *data); /* the model may be NULL */
static bool device_copy(Context *context, void *to, bool to_device, const void *from, bool from_device, size_t size);
static bool device_finish(Context *context);
static void device_leave(Context *context);

#endif
