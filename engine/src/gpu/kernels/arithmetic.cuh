// The functions and the orders of sums that all kernels share with the CPU backend.

#pragma once

#include "records.cuh"

// A dot product has this many interleaved partial sums. As many neighbouring threads make a team.
constexpr int SUMS = 16;
constexpr int TEAMS = THREADS / SUMS;

constexpr double LN_2 = 0.6931471805599453, LOG2_E = 1.4426950408889634;

FUNCTION float infinity() { return __uint_as_float(0x7f800000u); }
FUNCTION float not_a_number() { return __uint_as_float(0x7fc00000u); }
FUNCTION bool is_finite(float value) { return fabsf(value) < infinity(); }
FUNCTION int smaller(int a, int b) { return b < a ? b : a; }
FUNCTION float larger(float a, float b) { return b > a ? b : a; }
FUNCTION float clamped(float value, float low, float high) { return value < low ? low : value > high ? high : value; }
FUNCTION int pieces(int count, int size) { return (count + size - 1) / size; }

FUNCTION int own_lane() { return threadIdx.x % SUMS; }
FUNCTION int own_team() { return threadIdx.x / SUMS; }

// Rounds to the nearest bf16, with ties to even, if `rounds` is set.
FUNCTION float rounded(float value, int rounds) {
    if (!rounds) return value;
    uint32_t bits = __float_as_uint(value);
    return value != value ? not_a_number() : __uint_as_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u);
}

// This is the `exp` of the CPU's kernels.
FUNCTION float exponential(float x) {
    constexpr float ROUNDER = 12582912.0f, LN_2_LOW = float(LN_2 - double(float(LN_2)));
    float nearest = fmaf(x, float(LOG2_E), ROUNDER), twos = nearest - ROUNDER;
    float rest = fmaf(twos, -LN_2_LOW, fmaf(twos, -float(LN_2), x));
    float series = fmaf(fmaf(fmaf(1.0f / 5040, rest, 1.0f / 720), rest, 1.0f / 120), rest, 1.0f / 24);
    series = fmaf(fmaf(fmaf(fmaf(series, rest, 1.0f / 6), rest, 0.5f), rest, 1.0f), rest, 1.0f);
    float power = __uint_as_float((__float_as_uint(nearest) + 127) << 23);
    return x < -87.0f ? 0.0f : x > 88.0f ? infinity() : series * power;
}

// This rounds as the libm crate's `expf` does, which the CPU backend takes for single values. It splits off a multiple
// of ln 2 in two parts, and approximates the rest by a ratio of polynomials.
FUNCTION float library_exponential(float x) {
    uint32_t size = __float_as_uint(fabsf(x));
    if (size <= 0x39000000u || x != x) return 1.0f + x;
    if (size >= (x > 0 ? 0x42b17218u : 0x42cff1b5u)) return x > 0 ? infinity() : 0.0f;
    float sign = copysignf(1.0f, x);
    int twos = size <= 0x3eb17218u ? 0 : size <= 0x3f851592u ? int(sign) : int(1.4426950216e+00f * x + 0.5f * sign);
    float high = x - float(twos) * 6.9314575195e-01f, low = float(twos) * 1.4286067653e-06f, rest = high - low;
    float square = rest * rest, curve = rest - square * (1.6666625440e-1f + square * -2.7667332906e-3f);
    float near_one = 1.0f + (rest * curve / (2.0f - curve) - low + high);
    return float(double(near_one) * __longlong_as_double((long long)(twos + 1023) << 52));
}

FUNCTION float library_sigmoid(float logit) { return 1.0f / (1.0f + library_exponential(-logit)); }

FUNCTION float softplus(float x) {
    if (x > 20.0f) return x;
    float grown = library_exponential(x);
    if (!(grown > 1e-8f)) return grown;
    double sum = 1.0 + double(grown);
    long long twos = (__double_as_longlong(sum * 1.4142135623730951) >> 52) - 1023;
    double near_one = sum / __longlong_as_double((twos + 1023) << 52), ratio = (near_one - 1.0) / (near_one + 1.0);
    double series = 0.0;
#pragma unroll
    for (int odd = 13; odd > 0; odd -= 2) series = series * (ratio * ratio) + 1.0 / odd;
    return float(double(twos) * LN_2 + 2.0 * ratio * series);
}

FUNCTION float from_teammate(float value, int distance) {
    return __shfl_xor_sync(0xffffu << (threadIdx.x & SUMS), value, distance);
}

// Adds up a team's partial sums. Each of its threads must call this, and each gets the total.
FUNCTION float team_total(float sum) {
    for (int distance = SUMS / 2; distance > 0; distance /= 2) sum += from_teammate(sum, distance);
    return sum;
}

FUNCTION float team_dot(const float* left, const float* right, int count) {
    float sum = 0;
    for (int at = own_lane(); at < count; at += SUMS) sum = fmaf(left[at], right[at], sum);
    return team_total(sum);
}

// Gives the bits of `team_dot` in a single thread.
FUNCTION float lone_dot(const float* left, const float* right, int count) {
    float sums[SUMS] = {};
    for (int first = 0; first < count; first += SUMS) {
#pragma unroll
        for (int lane = 0; lane < SUMS; lane++) {
            if (first + lane < count) sums[lane] = fmaf(left[first + lane], right[first + lane], sums[lane]);
        }
    }
#pragma unroll
    for (int lane = 0; lane < 4; lane++)
        sums[lane] = (sums[lane] + sums[lane + 8]) + (sums[lane + 4] + sums[lane + 12]);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// A dot product summed term by term.
FUNCTION float ordered_dot(const float* left, const float* right, int count, int right_stride = 1) {
    float sum = 0;
    for (int at = 0; at < count; at++) sum = fmaf(left[at], right[size_t(at) * right_stride], sum);
    return sum;
}

// Every thread of the block must call this, and each gets the largest of their values.
FUNCTION float block_largest(float value) {
    __shared__ float of_teams[TEAMS];
    for (int distance = SUMS / 2; distance > 0; distance /= 2) value = larger(value, from_teammate(value, distance));
    if (own_lane() == 0) of_teams[own_team()] = value;
    __syncthreads();
    for (int team = 0; team < TEAMS; team++) value = larger(value, of_teams[team]);
    __syncthreads();
    return value;
}
