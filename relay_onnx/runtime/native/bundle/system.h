/* What loading a library needs of the operating system. Those that give false or NULL have said why in the failure.
 * Paths are UTF-8 on Windows too. */
#ifndef RELAY_ONNX_SYSTEM_H
#define RELAY_ONNX_SYSTEM_H

#include <stdlib.h>

#include "ports.h"

#if defined(__x86_64__)
#define THIS_ARCHITECTURE "x86_64"
#elif defined(__aarch64__)
#define THIS_ARCHITECTURE "aarch64"
#else
#error "relay-onnx makes bundles for x86_64 and aarch64"
#endif

typedef struct {
  const char *data;
  size_t size;
} Bytes;

/* A loaded library, and the file that has to stay open with it. */
typedef struct {
  void *handle;
  intptr_t file;
} Code;

INTERNAL bool relay_onnx_map(const char *path, Bytes *file, Failure *failure);
INTERNAL void relay_onnx_unmap(Bytes file);

/* The path of a file that lies beside the library itself, and not beside a link to it. It is to be freed. */
INTERNAL char *relay_onnx_beside(const char *library, const char *name);

/* Whether it is a shared library for this system, which the system's loader can be trusted with. */
INTERNAL bool relay_onnx_check_binary(const char *path, Bytes file, Failure *failure);

/* Load the code that has been mapped and checked, whatever happens to the path. The `skipped` part will not be used. */
INTERNAL bool relay_onnx_open_code(const char *path, Bytes file, Bytes skipped, Code *code, Failure *failure);
INTERNAL const void *relay_onnx_find_symbol(Code code, const char *name);
INTERNAL void relay_onnx_close_code(Code code);

/* These two are for format 1, and so for Linux.
 *
 * Copy a library, but for the given part, into a file without a name. Gives its descriptor, or -1, and a path to it. */
INTERNAL int relay_onnx_private_copy(Bytes file, Bytes skipped, char path[static 32], Failure *failure);
/* The features have spaces between them, and their names in /proc/cpuinfo. */
INTERNAL bool relay_onnx_check_cpu(const char *path, const char *architecture, const char *features, Failure *failure);

static inline bool holds(Bytes file, uint64_t offset, uint64_t size) {
  return offset <= file.size && size <= file.size - offset;
}

static inline bool is_damaged(const char *path, Failure *failure) {
  return fail(failure, BAD_INPUT, "%s is truncated or damaged", path);
}

static inline bool check_magic(const char *path, Bytes file, const char *magic, Failure *failure) {
  return (holds(file, 0, strlen(magic)) && memcmp(file.data, magic, strlen(magic)) == 0) ||
         fail(failure, BAD_INPUT, "%s is not a compiled model for this system", path);
}

static inline bool check_architecture(const char *path, const char *architecture, Failure *failure) {
  return strcmp(architecture, THIS_ARCHITECTURE) == 0 ||
         fail(failure, BAD_INPUT, "%s was compiled for %s, and this machine is " THIS_ARCHITECTURE, path, architecture);
}

static inline bool map_weights(const char *library, const char *name, size_t size, Bytes *weights, Failure *failure) {
  char *path = strpbrk(name, "/\\") ? NULL : relay_onnx_beside(library, name);
  if (!path) return fail(failure, BAD_INPUT, "cannot find the weights of %s", library);
  bool ok = relay_onnx_map(path, weights, failure) && (weights->size == size || is_damaged(path, failure));
  free(path);
  return ok;
}

#endif
