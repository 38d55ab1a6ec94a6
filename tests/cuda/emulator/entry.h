// What the emulated driver and the kernels that it compiles know of each other.
#pragma once
#include <stdint.h>

struct Index {
  unsigned x;
};

// The thread that is running.
struct Thread {
  Index thread, block;
  void (*synchronize)();
  uint64_t (*exchange)(uint64_t bits, int source_lane);
};

struct Entry {
  void (*run)(const uint64_t *words);
  const char *parameters;  // a letter for each: p for a pointer, and i for an integer
  unsigned most_threads;
  Thread *current;
  char *shared, *shared_end;
};
