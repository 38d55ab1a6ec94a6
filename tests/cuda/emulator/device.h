// As much of CUDA's language as the generated kernels use, for a host compiler.
#pragma once
#include <stdint.h>
#include <string.h>

#include "entry.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("shared_memory")))
#define threadIdx current.thread
#define blockIdx current.block

static Thread current;
extern __attribute__((visibility("hidden"))) char __start_shared_memory[], __stop_shared_memory[];
__shared__ __attribute__((used)) char so_that_the_section_exists;

// The builtins spare each module the time that math.h takes.
#define UNARY(name)                                                       \
  static inline float name##f(float x) { return __builtin_##name##f(x); } \
  static inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                                  \
  static inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  static inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(ceil) UNARY(cos) UNARY(cosh)
UNARY(erf) UNARY(exp) UNARY(fabs) UNARY(floor) UNARY(log) UNARY(rint) UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan)
UNARY(tanh) BINARY(fmod) BINARY(pow)
#define fmaf __builtin_fmaf
#define fma __builtin_fma

static inline void __syncthreads() { current.synchronize(); }

static inline void atomicMax(long long *place, long long value) { *place = *place < value ? value : *place; }

template <class T> static T from_lane(T value, int lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = current.exchange(bits, lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T> static T __shfl_xor_sync(unsigned mask, T value, int distance) {
  if (mask != 0xFFFFFFFF) __builtin_trap();
  return from_lane(value, threadIdx.x % 32 ^ distance);
}

#include "intrinsics.h"

template <auto kernel> struct Signature;
template <class... Parameters, void (*kernel)(Parameters...)> struct Signature<kernel> {
  static constexpr char letters[] = {(__is_same(Parameters, char *) ? 'p' : 'i')..., 0};
  template <unsigned... positions> static void call(const uint64_t *words) { kernel((Parameters)words[positions]...); }
  static void run(const uint64_t *words) { call<__integer_pack(unsigned(sizeof...(Parameters)))...>(words); }
};

#define ENTRY(kernel, threads)                                                                                    \
  extern "C" const Entry entry_##kernel = {Signature<kernel>::run, Signature<kernel>::letters, threads, &current, \
                                           __start_shared_memory, __stop_shared_memory};
