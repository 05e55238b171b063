// The scan of a recurrent mixer. cpu/recurrence/ explains its features and its step.

#pragma once

#include "activations.cuh"

constexpr float LENGTH_EPSILON = 1e-6f;

// A window has the address of a token's inputs for each tap, or null before the start of the sequence.
using Window = const float* const*;

FUNCTION Window window_of(const View& windows, int row) { return reinterpret_cast<Window>(windows.row(row)); }

FUNCTION float convolved(const Scan& scan, Window window, int channel) {
    float sum = scan.bias[channel];
    for (int tap = 0; tap < scan.tap_count; tap++) {
        if (window[tap]) sum = fmaf(scan.taps[tap * scan.channels + channel], window[tap][channel], sum);
    }
    return sum;
}

// The delta rule scales its queries and keys, which are its first channels, to fixed lengths.
FUNCTION int normalised_vectors(const Scan& scan) { return scan.corrects ? 2 * scan.groups : 0; }
FUNCTION float fixed_length(const Scan& scan, int vector) {
    return vector < scan.groups ? 1.0f / sqrtf(float(scan.key_size)) : 1.0f;
}

FUNCTION void features(const Scan& scan, Window window, float* output) {
    for (int channel = threadIdx.x; channel < scan.channels; channel += THREADS)
        output[channel] = silu(convolved(scan, window, channel));
    const float* inputs = window[scan.tap_count - 1] + scan.channels;
    for (int head = threadIdx.x; head < scan.heads; head += THREADS) {
        float step = softplus(inputs[head] + scan.dt_bias[head]);
        if (!scan.corrects) step = clamped(step, scan.lowest_step, scan.highest_step);
        output[scan.channels + head] = library_exponential(scan.rates[head] * step);
        output[scan.channels + scan.heads + head] = scan.corrects ? library_sigmoid(inputs[scan.heads + head]) : step;
    }
    __syncthreads();
    for (int vector = own_team(); vector < normalised_vectors(scan); vector += TEAMS) {
        float* values = output + vector * scan.key_size;
        float factor = fixed_length(scan, vector) / sqrtf(team_dot(values, values, scan.key_size) + LENGTH_EPSILON);
        for (int at = own_lane(); at < scan.key_size; at += SUMS) values[at] *= factor;
    }
}

FUNCTION int group_of(const Scan& scan, int head) { return head / scan.group_stride % scan.groups; }

// What one token gives one column of a head's state.
struct ColumnInput {
    const float *query, *key;
    float value, decay, strength;

    FUNCTION ColumnInput(const Scan& scan, const float* features, int head, int column) {
        int group = group_of(scan, head) * scan.key_size;
        query = features + scan.query_start + group, key = features + scan.key_start + group;
        value = column < scan.value_size ? features[scan.value_start + head * scan.value_size + column] : 0;
        decay = features[scan.channels + head], strength = features[scan.channels + scan.heads + head];
    }

    // What the column holds for the key. A null column stands for zeros.
    FUNCTION float held(const Scan& scan, const float* state, int stride) const {
        return scan.corrects && state ? ordered_dot(key, state, scan.key_size, stride) : 0;
    }

    FUNCTION float novel(const Scan& scan, float held) const {
        return scan.corrects ? fmaf(-decay, held, value) : value;
    }

    // Returns the token's output, and writes the column's next state unless `after` is null.
    FUNCTION float recur(const Scan& scan, const float* before, float* after, int stride) const {
        float written = novel(scan, held(scan, before, stride)) * strength, output = 0;
#pragma unroll 8
        for (int at = 0; at < scan.key_size; at++) {
            float updated = fmaf(key[at], written, (before ? before[size_t(at) * stride] : 0) * decay);
            output = fmaf(query[at], updated, output);
            if (after) after[size_t(at) * stride] = updated;
        }
        return output;
    }
};

// A thread takes one column of one head through a run's turns. A state is laid out as [key element][head][column].
KERNEL scan_runs(const ScanRuns* record, int) {
    const ScanRuns all = *record;
    const Scan scan = *all.scan;
    int width = scan.heads * scan.value_size, parts = pieces(width, THREADS);
    int column = blockIdx.x % parts * THREADS + threadIdx.x, head = column / scan.value_size;
    if (column >= width) return;
    const Run run = all.runs[blockIdx.x / parts];
    const float* before = run.state ? run.state + column : nullptr;
    for (int index = run.first_turn; index < run.first_turn + run.turns; index++) {
        const Turn turn = all.turns[index];
        const ColumnInput input(scan, all.features.row(index), head, column % scan.value_size);
        float* after = turn.state ? turn.state + column : nullptr;
        float output = input.recur(scan, before, after, width);
        if (scan.skip) output += scan.skip[head] * input.value;
        if (turn.output) turn.output[column] = rounded(output, all.rounds);
        if (after) before = after;
    }
}
