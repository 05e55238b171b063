// Products of activations and stored weights. One launch serves any number of them, such as all experts of a layer.

#pragma once

#include "weights.cuh"

// Returns the product that this block works on.
FUNCTION Product own_product(const Product* products, int count) {
    int low = 0;
    while (count > 1) {
        int half = count / 2;
        low += products[low + half].first_block <= int(blockIdx.x) ? half : 0;
        count -= half;
    }
    return products[low];
}

FUNCTION const float* input_row(const Product& product, int row) {
    return product.input + size_t(product.gather ? product.gather[row] : row) * product.input_stride;
}

FUNCTION void finish_product(const Product& product, int row, int column, float sum) {
    float value = rounded(sum, product.rounds);
    if (product.bias) value = rounded(value + product.bias[column], product.rounds);
    if (product.row_scales) value = rounded(value * product.row_scales[row], product.rounds);
    product.output[size_t(row) * product.output_stride + column] = value;
}

// Reads neighbouring values of shared memory, four at a time if there are that many.
template <int COUNT>
FUNCTION void read_tile(const float* from, float (&to)[COUNT]) {
    if constexpr (COUNT == 1) {
        to[0] = *from;
    } else {
#pragma unroll
        for (int at = 0; at < COUNT; at += 4) {
            float4 four = *reinterpret_cast<const float4*>(from + at);
            to[at] = four.x, to[at + 1] = four.y, to[at + 2] = four.z, to[at + 3] = four.w;
        }
    }
}

template <int ROWS, int COLUMNS>
FUNCTION void add_outer_product(const float* inputs, const float* weights, float (&sums)[ROWS][COLUMNS]) {
    float left[ROWS], right[COLUMNS];
    read_tile(inputs, left);
    read_tile(weights, right);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
#pragma unroll
        for (int column = 0; column < COLUMNS; column++)
            sums[row][column] = fmaf(left[row], right[column], sums[row][column]);
    }
}

// A block of `multiply` computes this many rows and columns, and stages this many terms at a time.
constexpr int SIDE = 32, DEPTH = 128;

// The padding spreads the staged terms over the banks of shared memory, and keeps them aligned for wide loads.
constexpr int STAGED_WIDTH = SIDE + 4;

// A thread holds one of the SUMS partial sums of ROWS by 8 outputs. The threads of a warp share two partial sums, so
// most of their reads of shared memory are broadcasts.
template <int ROWS>
FUNCTION void multiply_tile(const Product& product, int first_row, int first_column, float* staged) {
    float *inputs = staged, *weights = staged + DEPTH * STAGED_WIDTH;
    int own = threadIdx.x, partial = own / 16, own_rows = own % 4 * ROWS, own_columns = own / 4 % 4 * 8;
    int width = product.weights.width, padded = pieces(width, SUMS) * SUMS;
    float sums[ROWS][8] = {};
    for (int first = 0; first < width; first += DEPTH) {
        int depth = smaller(DEPTH, padded - first), stretch = own / SIDE * STRETCH;
        if (stretch < depth) {
            float* to = weights + stretch * STAGED_WIDTH + own % SIDE;
            widen_padded(product.weights, product.weight_rows, first_column + own % SIDE, first + stretch, to,
                         STAGED_WIDTH);
        }
        // A warp stages eight terms of four rows, which is whole sectors of memory and all banks.
        for (int row = own % 4; row < 4 * ROWS; row += 4) {
            const float* input = first_row + row < product.rows ? input_row(product, first_row + row) : nullptr;
            for (int term = own / 4; term < depth; term += THREADS / 4) {
                inputs[term * STAGED_WIDTH + row] =
                    input && first + term < width ? rounded(input[first + term], product.rounds) : 0;
            }
        }
        __syncthreads();
#pragma unroll 2
        for (int term = partial; term < depth; term += SUMS) {
            add_outer_product(inputs + term * STAGED_WIDTH + own_rows, weights + term * STAGED_WIDTH + own_columns,
                              sums);
        }
        __syncthreads();
    }

    // The partial sums meet in shared memory, for up to four of each thread's rows at a time.
    constexpr int AT_ONCE = ROWS < 4 ? ROWS : 4, OUTPUTS = AT_ONCE * 8 * 16;
#pragma unroll
    for (int done = 0; done < ROWS; done += AT_ONCE) {
#pragma unroll
        for (int at = 0; at < AT_ONCE * 8; at++)
            staged[partial * OUTPUTS + at * 16 + own % 16] = sums[done + at / 8][at % 8];
        __syncthreads();
        for (int output = own; output < OUTPUTS; output += THREADS) {
            int row = first_row + output % 4 * ROWS + done + output / 128;
            int column = first_column + output / 4 % 4 * 8 + output / 16 % 8;
            if (row >= product.rows || column >= product.weight_rows) continue;
            auto pair = [&](int sum) { return staged[sum * OUTPUTS + output] + staged[(sum + 8) * OUTPUTS + output]; };
            auto four = [&](int sum) { return pair(sum) + pair(sum + 4); };
            finish_product(product, row, column, (four(0) + four(2)) + (four(1) + four(3)));
        }
        __syncthreads();
    }
}

// Computes `input * weights^T`, in the order of a dot product with interleaved partial sums.
KERNEL multiply(const Product* products, int count) {
    __shared__ __align__(16) float staged[2 * DEPTH * STAGED_WIDTH];
    const Product product = own_product(products, count);
    // Neighbouring blocks read the same weights, which then come from the L2 cache.
    int tile = blockIdx.x - product.first_block, tiles_down = pieces(product.rows, SIDE);
    int first_row = tile % tiles_down * SIDE, first_column = tile / tiles_down * SIDE;
    if (product.rows - first_row <= 4)
        multiply_tile<1>(product, first_row, first_column, staged);
    else if (product.rows - first_row <= 16)
        multiply_tile<4>(product, first_row, first_column, staged);
    else
        multiply_tile<8>(product, first_row, first_column, staged);
}

// A block of `multiply_transposed` computes this many rows and columns, and stages as many terms at a time.
constexpr int TRANSPOSED_SIDE = 64;

// Computes `input * weights`, term by term. A thread holds 4 by 4 outputs.
KERNEL multiply_transposed(const Product* products, int count) {
    constexpr int N = TRANSPOSED_SIDE;
    __shared__ __align__(16) float inputs[N][N + 4], weights[N][N + 4];
    const Product product = own_product(products, count);
    int tile = blockIdx.x - product.first_block, tiles_down = pieces(product.rows, N), own = threadIdx.x;
    int first_row = tile % tiles_down * N, first_column = tile / tiles_down * N;
    int own_rows = own / 16 * 4, own_columns = own % 16 * 4;
    float sums[4][4] = {};
    for (int first = 0; first < product.weight_rows; first += N) {
        int depth = smaller(N, product.weight_rows - first), term = own / 4, stretch = own % 4 * STRETCH;
        if (term < depth) {
            widen_padded(product.weights, product.weight_rows, first + term, first_column + stretch,
                         &weights[term][stretch], 1);
            for (int row = own % 4; row < N; row += 4) {
                bool exists = first_row + row < product.rows;
                inputs[term][row] =
                    exists ? rounded(input_row(product, first_row + row)[first + term], product.rounds) : 0;
            }
        }
        __syncthreads();
        if (first_row + own_rows < product.rows && first_column + own_columns < product.weights.width) {
#pragma unroll 8
            for (int at = 0; at < depth; at++)
                add_outer_product(&inputs[at][own_rows], &weights[at][own_columns], sums);
        }
        __syncthreads();
    }
#pragma unroll
    for (int at = 0; at < 16; at++) {
        int row = first_row + own_rows + at / 4, column = first_column + own_columns + at % 4;
        if (row < product.rows && column < product.weights.width)
            finish_product(product, row, column, sums[at / 4][at % 4]);
    }
}
