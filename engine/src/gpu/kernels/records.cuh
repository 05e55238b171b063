// The arguments of the kernels. records.rs has the same types with the same layout, and says what their fields mean.

#pragma once

#include <stddef.h>
#include <stdint.h>

// Two blocks on each multiprocessor leave a thread 128 registers.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 2)
#define FUNCTION __device__ __forceinline__

constexpr int THREADS = 256;

// The number of positions in a page of keys and values, and between two snapshots of a recurrent state.
constexpr int PAGE = 64;

struct View {
    float* values;
    int rows, width;

    // A gradient has the rows of several losses, which all read the same activations.
    FUNCTION float* row(int index) const { return values + size_t(index % rows) * width; }

    template <class Entry>
    FUNCTION const Entry* table() const {
        return reinterpret_cast<const Entry*>(values);
    }
};

enum class Format : int {
    Bf16,
    F16,
    F32,
    Fp8,
    Mxfp4,
    Int4,
    Nvfp4,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q4K,
    Q5K,
    Q6K,
    Q2K,
    Q3K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4Blocks
};

struct Weights {
    const uint8_t *codes, *scales, *zero_points;
    Format format, scale_format;
    int width, row_bytes, first_row, matrix_rows, block_rows, block_columns;
    float multiplier, divisor;
};

struct Product {
    Weights weights;
    const float* input;
    const int* gather;
    float* output;
    const float *bias, *row_scales;
    int input_stride, output_stride, rows, weight_rows, rounds, first_block;
};

enum class Activation : int { Sigmoid, Silu, Gelu };

enum class Operation : int {
    Fill,
    Scale,
    Multiply,
    Divide,
    AddScaled,
    Clamp,
    SoftCap,
    Sigmoid,
    Gate,
    SquaredRelu,
    ClampedGate,
    ClampAdjoint,
    GateSlope,
    UpSlope,
    SquaredReluSlope,
    ClampedSlope,
    ThroughActivation,
    CopyColumns,
    CopyRows,
    Embed,
    Accumulate,
    Norm,
    Rotate,
    Store,
    NormAdjoint,
    SharedGateAdjoint,
    GatesAdjoint,
    Features,
    SumScanParts,
    FeaturesAdjoint,
    ConvolutionAdjoint,
    FindNonFinite,
    Predict,
    Lead,
};

struct Step {
    View output, inputs[3];
    const void* table;
    Operation operation;
    int rounds, sizes[6];
    float factors[2];
};

struct Slot {
    int cache, position, first_seen, item_length;
};

struct Attention {
    View queries, keys, values, output;
    const Slot* slots;
    const uint64_t* pages;
    const float *sinks, *head_weights;
    const uint32_t* picks;
    int query_heads, key_heads, size, value_size, pick_words, rounds;
    float scale;
    int unused;
};

struct AttentionAdjoint {
    Attention forward;
    View gradient, by_queries, by_keys, by_values, statistics, parts;
};

struct Scan {
    const float *taps, *bias, *rates, *dt_bias, *skip;
    int heads, groups, group_stride, member_stride;
    int key_size, value_size, tap_count, channels, query_start, key_start, value_start, corrects;
    float lowest_step, highest_step;
};

struct Turn {
    float *output, *state;
};

struct Run {
    const float* state;
    int first_turn, turns;
};

struct ScanRuns {
    const Scan* scan;
    View features;
    const Turn* turns;
    const Run* runs;
    int rounds, unused;
};

struct ScanAdjoint {
    const Scan* scan;
    View features, gradient, parts;
    const Run* items;
};
