// The figures that jobs need of a row of logits. Their sums are in f64, as in cpu/kernels/softmax.rs.

#pragma once

#include "arithmetic.cuh"

struct Figures {
    double total;
    int argmax;
    float largest, gold, rival;
};

// Computes `e^x` for `x <= 0`.
FUNCTION double wide_exponential(double x) {
    constexpr double ROUNDER = double(3ull << 51), LN_2_LOW = 2.3190468138462996e-17;
    double nearest = fma(x, LOG2_E, ROUNDER), twos = nearest - ROUNDER,
           rest = fma(twos, -LN_2_LOW, fma(twos, -LN_2, x));
    double taylor[14] = {1.0, 1.0}, series = 0;
#pragma unroll
    for (int power = 2; power < 14; power++) taylor[power] = taylor[power - 1] / power;
#pragma unroll
    for (int power = 13; power >= 0; power--) series = fma(series, rest, taylor[power]);
    double scale = __longlong_as_double((long long)((unsigned long long)(__double_as_longlong(nearest) + 1023) << 52));
    return x < -700.0 ? 0.0 : series * scale;
}

// Adds `term(i)` to partial sum `i % SUMS`, and then the partial sums in order. Only the first thread gets the sum.
template <class Term>
FUNCTION double wide_sum(int count, Term term) {
    __shared__ double terms[THREADS];
    int own = threadIdx.x;
    double sum = 0;
    for (int first = 0; first < count; first += THREADS) {
        if (first + own < count) terms[own] = term(first + own);
        __syncthreads();
        for (int at = own; own < SUMS && at < smaller(THREADS, count - first); at += SUMS) sum += terms[at];
        __syncthreads();
    }
    if (own < SUMS) terms[own] = sum;
    __syncthreads();
    for (int lane = 1; own == 0 && lane < SUMS; lane++) sum += terms[lane];
    return sum;
}

template <class Value>
FUNCTION float largest_of(int count, Value value) {
    float largest = -infinity();
    for (int at = threadIdx.x; at < count; at += THREADS) largest = larger(largest, value(at));
    return block_largest(largest);
}

FUNCTION void predict(const float* logits, int count, int gold, Figures* output) {
    float rival = largest_of(count, [&](int token) { return token == gold ? -infinity() : logits[token]; });
    float largest = larger(rival, logits[gold]);
    // A float holds every token id exactly, and the largest negative id is the lowest.
    int argmax = -int(largest_of(count, [&](int token) { return float(logits[token] == largest ? -token : -count); }));
    double total =
        wide_sum(count, [&](int token) { return wide_exponential(double(logits[token]) - double(largest)); });
    if (threadIdx.x == 0) *output = {total, argmax, largest, logits[gold], rival};
}

// Computes the mean of `logits - others` under the softmax of `logits`.
FUNCTION void lead(const float* logits, double log_total, const float* others, int count, double* output) {
    double sum = wide_sum(count, [&](int token) {
        return wide_exponential(double(logits[token]) - log_total) * (double(logits[token]) - double(others[token]));
    });
    if (threadIdx.x == 0) *output = sum;
}
