// The little of CUDA that the kernels use, for a C++ compiler.

#pragma once

#include <math.h>
#include <stdint.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another, so all can have the same shared memory.
#define __shared__ static
#define __syncthreads() wait_at_barrier(__LINE__)

struct Index {
    unsigned x;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

extern Index threadIdx, blockIdx;

void wait_at_barrier(int line);
float __shfl_xor_sync(unsigned mask, float value, int distance);

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
