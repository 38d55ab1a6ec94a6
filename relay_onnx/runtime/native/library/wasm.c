/* The device of a module for WebAssembly: the host's own memory, and no threads. */
#include "host_memory.h"

static bool device_open(Model *model, int threads, Failure *failure) {
  (void)model, (void)threads, (void)failure;
  return true;
}

static void device_close(Model *model) { (void)model; }
