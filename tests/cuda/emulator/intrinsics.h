// The functions of the kernels' intrinsics.cuh, from the specification of PTX. A part of device.h.
#pragma once

static inline void await_earlier_kernels() {}

template <unsigned bytes> static char *aligned(char *address) {
  if ((uintptr_t)address % bytes) __builtin_trap();
  return address;
}

template <unsigned bytes> static void load_vector(char *own, char *from) { memcpy(own, aligned<bytes>(from), bytes); }
template <unsigned bytes> static void store_vector(char *own, char *to) { memcpy(aligned<bytes>(to), own, bytes); }

// A copy spoils its destination at once, and arrives only when its thread waits for it.
static struct Copies {
  struct {
    char *to, *from;
    unsigned bytes, group;
  } ring[256];
  unsigned arrived, started, groups;
} copies[1024];

template <unsigned bytes> static void start_copy(char *to, char *from, bool exists) {
  Copies &own = copies[threadIdx.x];
  if (own.started - own.arrived == 256) __builtin_trap();
  memset(aligned<bytes>(to), 0xFF, bytes);
  own.ring[own.started++ % 256] = {to, exists ? aligned<bytes>(from) : nullptr, bytes, own.groups};
}

static inline void end_copy_group() { copies[threadIdx.x].groups++; }

template <unsigned latest> static void await_copies() {
  for (Copies &own = copies[threadIdx.x]; own.arrived != own.started; own.arrived++) {
    auto &copy = own.ring[own.arrived % 256];
    if (own.groups - copy.group <= latest) break;
    copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
  }
}

// Lanes show each other a pointer. Nobody goes on until the whole warp has read what it wants.
template <class Read> static void with_warp(char *own, Read read) {
  static char *shown[1024];
  shown[threadIdx.x] = own;
  current.exchange(0, 0);
  read(&shown[threadIdx.x / 32 * 32], threadIdx.x % 32 / 4, threadIdx.x % 4);
  current.exchange(0, 0);
}

// Of each matrix, lane 4g + t gets elements 2t and 2t + 1 of row g, or of column g.
template <unsigned count, bool transposed> static void load_matrices(char *to, char *row) {
  with_warp(aligned<16>(row), [&](char **rows, unsigned g, unsigned t) {
    for (unsigned half = 0; half < 2 * count; half++) {
      unsigned first = half / 2 * 8, other = 2 * t + half % 2;
      ((uint16_t *)to)[half] = transposed ? ((uint16_t *)rows[first + other])[g] : ((uint16_t *)rows[first + g])[other];
    }
  });
}

// mma.m16n8k16. Lanes 4g to 4g + 3 hold rows g and g + 8, and column g: lane 4g + t has depths 2t, 2t + 1, and 8 more.
template <class Decode> static void mma(char *upper, char *lower, char *left, char *right, Decode decode) {
  uint16_t *own[] = {(uint16_t *)left, (uint16_t *)right};
  with_warp((char *)own, [&](char **lanes, unsigned g, unsigned t) {
    for (unsigned side = 0; side < 2; side++) {
      for (unsigned k = 0; k < 16; k++) {
        uint16_t *a = ((uint16_t **)lanes[4 * g + k % 8 / 2])[0] + k / 8 * 4 + k % 2;
        uint16_t *b = ((uint16_t **)lanes[4 * (2 * t + side) + k % 8 / 2])[1] + k / 8 * 2 + k % 2;
        ((float *)upper)[side] += decode(a[0]) * decode(*b);
        ((float *)lower)[side] += decode(a[2]) * decode(*b);
      }
    }
  });
}
#define mma_f16(...) mma(__VA_ARGS__, [](unsigned short bits) { return (float)__builtin_bit_cast(_Float16, bits); })
#define mma_bf16(...) mma(__VA_ARGS__, [](unsigned bits) { return __builtin_bit_cast(float, bits << 16); })
