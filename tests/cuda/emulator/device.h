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

template <class T> static T __shfl_xor_sync(unsigned mask, T value, int distance) {
  if (mask != 0xFFFFFFFF) __builtin_trap();
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = current.exchange(bits, distance);
  memcpy(&value, &bits, sizeof value);
  return value;
}

// mma.m16n8k8. Lanes 4g to 4g + 3 hold the depth, two each, of rows g and g + 8 and of column g.
template <class Decode> static void mma(char *upper, char *lower, unsigned a0, unsigned a1, unsigned b, Decode decode) {
  unsigned lane = threadIdx.x % 32;
  for (unsigned part = 0; part < 4; part++) {
    uint64_t rows = current.exchange((uint64_t)a1 << 32 | a0, lane % 4 ^ part);
    for (unsigned side = 0; side < 2; side++) {
      uint64_t column = current.exchange(b, lane ^ (4 * (lane % 4 * 2 + side) + part));
      for (unsigned shift = 0; shift < 32; shift += 16) {
        ((float *)upper)[side] += decode(rows >> shift) * decode(column >> shift);
        ((float *)lower)[side] += decode(rows >> 32 >> shift) * decode(column >> shift);
      }
    }
  }
}
#define mma_f16(...) mma(__VA_ARGS__, [](unsigned short bits) { return (float)__builtin_bit_cast(_Float16, bits); })
#define mma_bf16(...) mma(__VA_ARGS__, [](unsigned bits) { return __builtin_bit_cast(float, bits << 16); })

template <auto kernel> struct Signature;
template <class... Parameters, void (*kernel)(Parameters...)> struct Signature<kernel> {
  static constexpr char letters[] = {(__is_same(Parameters, char *) ? 'p' : 'i')..., 0};
  template <unsigned... positions> static void call(const uint64_t *words) { kernel((Parameters)words[positions]...); }
  static void run(const uint64_t *words) { call<__integer_pack(unsigned(sizeof...(Parameters)))...>(words); }
};

#define ENTRY(kernel, threads)                                                                                    \
  extern "C" const Entry entry_##kernel = {Signature<kernel>::run, Signature<kernel>::letters, threads, &current, \
                                           __start_shared_memory, __stop_shared_memory};
