/* What loading a library needs of the operating system. Those that give false or NULL have said why in the failure. */
#ifndef RELAY_ONNX_SYSTEM_H
#define RELAY_ONNX_SYSTEM_H

#include "ports.h"

#pragma GCC visibility push(hidden)

typedef struct {
  const char *data;
  size_t size;
} Bytes;

static inline bool holds(Bytes file, uint64_t offset, uint64_t size) {
  return offset <= file.size && size <= file.size - offset;
}

static inline bool is_damaged(const char *path, Failure *failure) {
  return fail(failure, BAD_INPUT, "%s is truncated or damaged", path);
}

bool relay_onnx_map(const char *path, Bytes *file, Failure *failure);
void relay_onnx_unmap(Bytes file);

/* The path of a file that lies beside the library itself, and not beside a link to it. It is to be freed. */
char *relay_onnx_beside(const char *library, const char *name);
bool relay_onnx_map_weights(const char *library, const char *name, size_t size, Bytes *weights, Failure *failure);

/* Whether it is a shared library, and all there. The system's loader would crash on one that is not. */
bool relay_onnx_check_binary(const char *path, Bytes file, Failure *failure);

/* Copy a library, but for the given part, into a file without a name. Gives its descriptor, or -1, and a path to it. */
int relay_onnx_private_copy(Bytes file, Bytes skipped, char path[static 32], Failure *failure);

/* The features have spaces between them, and their names in /proc/cpuinfo. */
bool relay_onnx_check_cpu(const char *path, const char *architecture, const char *features, Failure *failure);

/* How many cores this process may use. */
int relay_onnx_cores(void);

#pragma GCC visibility pop
#endif
