// Stands in for CUDA's header of this name.
#pragma once

static inline _Float16 __ushort_as_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static inline unsigned short __half_as_ushort(_Float16 x) { return __builtin_bit_cast(unsigned short, x); }
static inline float __half2float(_Float16 x) { return x; }
static inline _Float16 __float2half_rn(float x) { return x; }
