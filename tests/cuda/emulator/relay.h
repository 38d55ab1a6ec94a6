// What the kernels of Relay's CUDA schedules use beyond device.h, and a launch on the host's own memory.
#pragma once
#include "device.h"
#include "threads.h"

UNARY(log2) UNARY(nearbyint) UNARY(round) UNARY(trunc)

// A GPU computes these less exactly.
#define __cosf cosf
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf

template <class T> static T min(T a, T b) { return a != a || b < a ? b : a; }
template <class T> static T max(T a, T b) { return a != a || a < b ? b : a; }

template <class T, class U> static T atomicAdd(T *place, U value) {
  T old = *place;
  *place = old + value;
  return old;
}

static inline unsigned __activemask() { return 0xFFFFFFFF; }

static inline void __syncwarp() { from_lane(0, threadIdx.x % 32); }

template <class T> static T __shfl_sync(unsigned, T value, int lane, int width) {
  return from_lane(value, threadIdx.x % 32 / width * width + lane % width);
}

template <class T> static T __shfl_down_sync(unsigned, T value, int distance, int width) {
  int lane = threadIdx.x % 32;
  return from_lane(value, lane % width + distance < width ? lane + distance : lane);
}

extern "C" bool launch(const Entry *entry, const uint64_t *words, unsigned blocks, unsigned threads) {
  for (unsigned block = blocks; block--;) {
    if (!run_block(*entry, words, block, threads)) return false;
  }
  return true;
}
