// The adjoint of a recurrent mixer's scan, in the tasks, tiles and orders of cpu/adjoint/recurrence.rs.

#pragma once

#include "recurrence.cuh"

constexpr int TILE = 64, HEADS_IN_TASK = 4;

FUNCTION int tasks_in_group(const Scan& scan) { return pieces(scan.heads / scan.groups, HEADS_IN_TASK); }

// A task's part holds the gradients of the query and the key, and for each head those of its decay, strength and value.
FUNCTION int part_width(const Scan& scan) { return 2 * scan.key_size + HEADS_IN_TASK * (2 + scan.value_size); }
FUNCTION int head_in_part(const Scan& scan, int place) { return 2 * scan.key_size + place * (2 + scan.value_size); }

// Takes one token's step back for one tile. The first threads take a column each, and then all take rows.
FUNCTION void recur_back(const Scan& scan, const ColumnInput& input, const float* before, float* by_state,
                         float by_output, float* part, float* by_gates, float* by_value) {
    __shared__ float by_outputs[TILE], held[TILE], novel[TILE], written[TILE], by_written[TILE], by_novel[TILE],
        by_held[TILE], by_decay[TILE], ones[TILE];
    if (int column = threadIdx.x; column < TILE) {
        float own_by_written = 0, own_by_decay = 0;
        for (int at = 0; at < scan.key_size; at++) {
            float by_element = by_state[at * TILE + column] =
                fmaf(input.query[at], by_output, by_state[at * TILE + column]);
            own_by_written = fmaf(input.key[at], by_element, own_by_written);
            own_by_decay = fmaf(by_element, before[at * TILE + column], own_by_decay);
        }
        by_outputs[column] = by_output, by_written[column] = own_by_written, by_decay[column] = own_by_decay,
        ones[column] = 1;
        held[column] = input.held(scan, before + column, TILE);
        novel[column] = input.novel(scan, held[column]);
        written[column] = novel[column] * input.strength;
        by_novel[column] = own_by_written * input.strength;
        by_held[column] = by_novel[column] * (scan.corrects ? -input.decay : 0);
        if (by_value) *by_value += by_novel[column];
    }
    __syncthreads();
    if (threadIdx.x == THREADS - 1) {
        by_gates[0] += lone_dot(by_decay, ones, TILE) - lone_dot(by_novel, held, TILE);
        by_gates[1] += lone_dot(by_written, novel, TILE);
    }
    for (int at = threadIdx.x; at < scan.key_size; at += THREADS) {
        const float* row = before + at * TILE;
        float* by_row = by_state + at * TILE;
        part[at] += input.decay * lone_dot(row, by_outputs, TILE) + input.key[at] * lone_dot(written, by_outputs, TILE);
        part[scan.key_size + at] += lone_dot(by_row, written, TILE) + lone_dot(row, by_held, TILE);
        for (int column = 0; column < TILE; column++)
            by_row[column] = fmaf(input.key[at], by_held[column], by_row[column] * input.decay);
    }
    __syncthreads();
}

// A block takes one task of one item. Its scratch space has a tile for each loss's gradient, for each snapshot, and for
// each position of an interval.
KERNEL scan_by_features(const ScanAdjoint* record, int) {
    const ScanAdjoint adjoint = *record;
    const Scan scan = *adjoint.scan;
    int group = scan.heads / scan.groups, tasks = scan.groups * tasks_in_group(scan), task = blockIdx.x % tasks,
        own = threadIdx.x;
    const Run item = adjoint.items[blockIdx.x / tasks];
    int skipped = task % tasks_in_group(scan) * HEADS_IN_TASK,
        first_head = task / tasks_in_group(scan) * scan.group_stride + skipped * scan.member_stride;
    int losses = adjoint.gradient.rows / adjoint.features.rows, length = item.turns, intervals = pieces(length, PAGE);
    size_t size = size_t(scan.key_size) * TILE;
    float* by_states = const_cast<float*>(item.state) + task * size * (losses + intervals + smaller(PAGE, length));
    float *snapshots = by_states + losses * size, *states = snapshots + intervals * size;
    auto before = [&](int position) {
        return position % PAGE ? states + position % PAGE * size : snapshots + position / PAGE * size;
    };

    for (int place = 0; place < smaller(HEADS_IN_TASK, group - skipped); place++) {
        for (int first_column = 0; first_column < scan.value_size; first_column += TILE) {
            int head = first_head + place * scan.member_stride, column = first_column + own;
            bool has_value = own < TILE && column < scan.value_size;
            auto input = [&](int position) {
                return ColumnInput(scan, adjoint.features.row(item.first_turn + position), head, column);
            };
            auto replay = [&](int first, int end) {
                for (int position = first; own < TILE && position + 1 < end; position++) {
                    input(position).recur(scan, before(position) + own, before(position + 1) + own, TILE);
                }
                __syncthreads();
            };
            for (size_t at = own; at < (losses + 1) * size; at += THREADS) by_states[at] = 0;
            __syncthreads();
            replay(0, (intervals - 1) * PAGE + 1);
            for (int first = (intervals - 1) * PAGE; first >= 0; first -= PAGE) {
                int end = smaller(length, first + PAGE);
                replay(first, end);
                for (int loss = 0; loss < losses; loss++) {
                    for (int position = end - 1; position >= first; position--) {
                        int row = loss * adjoint.features.rows + item.first_turn + position;
                        float* part = adjoint.parts.row(row) + task * part_width(scan);
                        float *by_gates = part + head_in_part(scan, place),
                              *by_value = has_value ? by_gates + 2 + column : nullptr;
                        float by_output = has_value ? adjoint.gradient.row(row)[head * scan.value_size + column] : 0;
                        if (has_value && scan.skip) *by_value += scan.skip[head] * by_output;
                        recur_back(scan, input(position), before(position), by_states + loss * size, by_output, part,
                                   by_gates, by_value);
                    }
                }
            }
        }
    }
}

// Adds up the tasks' parts into the gradient of a token's features.
FUNCTION void sum_scan_parts(const Scan& scan, const float* parts, float* output) {
    int tasks = tasks_in_group(scan), width = part_width(scan), group = scan.heads / scan.groups;
    for (int at = threadIdx.x; at < scan.groups * scan.key_size; at += THREADS) {
        const float* first = parts + at / scan.key_size * tasks * width + at % scan.key_size;
        float query = 0, key = 0;
        for (int task = 0; task < tasks; task++)
            query += first[task * width], key += first[task * width + scan.key_size];
        output[scan.query_start + at] = query, output[scan.key_start + at] = key;
    }
    for (int at = threadIdx.x; at < scan.heads * (2 + scan.value_size); at += THREADS) {
        int head = at / (2 + scan.value_size), entry = at % (2 + scan.value_size),
            member = head / scan.member_stride % group, task = group_of(scan, head) * tasks + member / HEADS_IN_TASK;
        int to = entry < 2 ? scan.channels + entry * scan.heads + head
                           : scan.value_start + head * scan.value_size + entry - 2;
        output[to] = parts[task * width + head_in_part(scan, member % HEADS_IN_TASK) + entry];
    }
}

// The adjoint of `features`, as far back as the convolution's output.
FUNCTION void features_adjoint(const Scan& scan, Window window, const float* features, const float* gradient,
                               float* output) {
    for (int vector = own_team(); vector < normalised_vectors(scan); vector += TEAMS) {
        int first = vector * scan.key_size + own_lane(), end = (vector + 1) * scan.key_size;
        float square = 0, along = 0;
        for (int channel = first; channel < end; channel += SUMS) {
            float value = silu(convolved(scan, window, channel));
            square = fmaf(value, value, square), along = fmaf(gradient[channel], value, along);
        }
        square = team_total(square) + LENGTH_EPSILON, along = team_total(along) / square;
        float factor = fixed_length(scan, vector) / sqrtf(square);
        for (int channel = first; channel < end; channel += SUMS) {
            float input = convolved(scan, window, channel);
            output[channel] = gate_slope(Activation::Silu, input, (gradient[channel] - silu(input) * along) * factor);
        }
    }
    for (int channel = normalised_vectors(scan) * scan.key_size + threadIdx.x; channel < scan.channels;
         channel += THREADS) {
        output[channel] = gate_slope(Activation::Silu, convolved(scan, window, channel), gradient[channel]);
    }
    for (int head = threadIdx.x; head < scan.heads; head += THREADS) {
        int of_decay = scan.channels + head, of_strength = of_decay + scan.heads;
        float input = window[scan.tap_count - 1][of_decay] + scan.dt_bias[head], strength = features[of_strength];
        float by_step = gradient[of_decay] * features[of_decay] * scan.rates[head];
        if (!scan.corrects) by_step = strength == softplus(input) ? by_step + gradient[of_strength] : 0;
        output[of_decay] = by_step * library_sigmoid(input);
        output[of_strength] = gradient[of_strength] * strength * (1.0f - strength);
    }
}

// The adjoint of the convolution, for a token whose inputs `readers` tokens read. Its other inputs pass through.
FUNCTION void convolution_adjoint(const Scan& scan, const float* gradient, size_t stride, int readers, float* output,
                                  int width) {
    for (int at = threadIdx.x; at < width; at += THREADS) {
        float sum = at < scan.channels ? 0 : gradient[at];
        for (int ahead = 0; at < scan.channels && ahead < smaller(readers, scan.tap_count); ahead++) {
            sum =
                fmaf(scan.taps[(scan.tap_count - 1 - ahead) * scan.channels + at], gradient[ahead * stride + at], sum);
        }
        output[at] = sum;
    }
}
