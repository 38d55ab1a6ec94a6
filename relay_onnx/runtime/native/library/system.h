/* What a library's runtime needs of the operating system. */
#ifndef RELAY_ONNX_LIBRARY_SYSTEM_H
#define RELAY_ONNX_LIBRARY_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The size is a multiple of the alignment. Only `free_aligned` may free the memory. */
static inline void *allocate_aligned(size_t alignment, size_t size);
static inline void free_aligned(void *memory);
static inline int64_t nanoseconds(void);
static inline void fill_with_entropy(void *memory, size_t size);

/* Where there are threads, a system also has a `Thread`, and a `Monitor`, which is a lock with a condition. */
enum { THREAD_STACK_BYTES = 8 << 20 };

#if defined(_WIN32)
#include "system_windows.h"
#else
#include "system_posix.h"
#endif

#endif
