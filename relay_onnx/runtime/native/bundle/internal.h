/* What the files behind relay_onnx.h share. Each function that returns bool has set the last error when it is false. */
#ifndef RELAY_ONNX_INTERNAL_H
#define RELAY_ONNX_INTERNAL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

typedef struct {
  const char *data;
  size_t size;
} Bytes;

/* Set the last error, and give false. */
__attribute__((format(printf, 1, 2))) bool relay_onnx_fail(const char *format, ...);

bool relay_onnx_map(const char *path, Bytes *file);
void relay_onnx_unmap(Bytes file);

/* Find a library's JSON description, and the place in the file where its weights start. */
bool relay_onnx_read_note(const char *path, Bytes file, Bytes *description, size_t *weights_offset);

/* Copy a library, but for the given part, into a file without a name. Gives its descriptor, or -1. */
int relay_onnx_private_copy(Bytes file, Bytes skipped);

/* By its name in /proc/cpuinfo. True also where the system does not say. */
bool relay_onnx_cpu_has(const char *feature);

/* How many cores this process may use. */
int relay_onnx_cores(void);

#pragma GCC visibility pop
#endif
