// All work that stays within a row. One launch runs a list of steps, with a block for each row, so everything between
// two products is fused. records.rs says what each operation does with a step's fields.

#pragma once

#include "logits.cuh"
#include "recurrence_adjoint.cuh"
#include "weights.cuh"

// The value in one column of an operation that needs no sum.
FUNCTION float element(const Step& step, const float* first, const float* second, const float* third, int column) {
    float factor = step.factors[0], limit = step.factors[1];
    Activation activation = Activation(step.sizes[0]);
    switch (step.operation) {
        case Operation::Scale:
            return first[column] * factor;
        case Operation::Multiply:
            return first[column] * second[column % step.inputs[1].width] * factor;
        case Operation::Divide:
            return first[column] / factor;
        case Operation::AddScaled:
            return first[column] + second[column] * factor;
        case Operation::Clamp:
            return clamped(first[column], -factor, factor);
        case Operation::SoftCap:
            return soft_cap(first[column], factor);
        case Operation::Sigmoid:
            return library_sigmoid(first[column]);
        case Operation::Gate:
            return gate_times(activation, first[column], second[column]);
        case Operation::SquaredRelu:
            return first[column] < 0 ? 0 : first[column] * first[column];
        case Operation::ClampedGate:
            return clamped_gate(first + 2 * column, factor, limit);
        case Operation::ClampAdjoint:
            return fabsf(second[column]) > factor ? 0 : first[column];
        case Operation::GateSlope:
            return gate_slope(activation, first[column], second[column]);
        case Operation::UpSlope:
            return up_slope(activation, first[column]);
        case Operation::SquaredReluSlope:
            return 2.0f * larger(0, first[column]);
        case Operation::ClampedSlope:
            return clamped_slope(first + column / 2 * 2, column % 2, factor, limit);
        case Operation::ThroughActivation:
            return first[column / step.sizes[0]] * third[0] * second[column];
        default:
            return factor;
    }
}

// Calls `work(start, first, stride)` for the run of `size` values at each `start`, of which the thread writes every
// `stride`-th from `first` on. A team sums over a whole run, so if runs are few, several teams repeat that sum.
template <class Work>
FUNCTION void each_run(int width, int size, Work work) {
    int runs = width / size, teams = runs < TEAMS ? TEAMS / runs : 1;
    for (int job = own_team(); job < runs * teams; job += TEAMS)
        work(job / teams * size, job % teams * SUMS + own_lane(), teams * SUMS);
}

FUNCTION float norm_factor(const Step& step, const View& weight, int column) {
    if (!weight.values) return 1;
    return step.sizes[1] ? weight.values[column % weight.width] + 1.0f : weight.values[column % weight.width];
}

FUNCTION void norm(const Step& step, const float* input, const float* bias, float* output) {
    int size = step.sizes[0];
    each_run(step.output.width, size, [&](int start, int first, int stride) {
        float mean = 0, squares = 0;
        for (int at = 0; bias && at < size; at++) mean += input[start + at];
        mean /= float(size);
        for (int at = start + own_lane(); at < start + size; at += SUMS)
            squares = fmaf(input[at] - mean, input[at] - mean, squares);
        squares = team_total(squares);
        float factor = is_finite(squares) ? 1.0f / sqrtf(squares / float(size) + step.factors[0]) : not_a_number();
        for (int at = start + first; at < start + size; at += stride) {
            float value = norm_factor(step, step.inputs[1], at) * ((input[at] - mean) * factor);
            output[at] = rounded(bias ? value + bias[at - start] : value, step.rounds);
        }
    });
}

FUNCTION void norm_adjoint(const Step& step, const float* gradient, const float* input, float* output) {
    int size = step.sizes[0];
    auto weighted = [&](int at) { return gradient[at] * norm_factor(step, step.inputs[2], at); };
    each_run(step.output.width, size, [&](int start, int first, int stride) {
        float square = team_dot(input + start, input + start, size) / float(size) + step.factors[0], along = 0;
        for (int at = start + own_lane(); at < start + size; at += SUMS) along = fmaf(weighted(at), input[at], along);
        along = team_total(along) / float(size) / square;
        float factor = 1.0f / sqrtf(square);
        for (int at = start + first; at < start + size; at += stride)
            output[at] = (weighted(at) - input[at] * along) * factor;
    });
}

FUNCTION void rotate(const Step& step, const float* input, const float* rotation, float* output) {
    int pairs = step.inputs[1].width / 2, distance = step.sizes[1] ? 1 : pairs;
    for (int column = threadIdx.x; column < step.output.width; column += THREADS) {
        int at = column % step.sizes[0], pair = step.sizes[1] ? at / 2 : at % pairs;
        float value = input[column];
        if (at < 2 * pairs) {
            float cosine = rotation[pair], sine = rotation[pairs + pair] * step.factors[0];
            value = at / distance % 2 ? value * cosine + input[column - distance] * sine
                                      : value * cosine - input[column + distance] * sine;
        }
        output[column] = rounded(value, step.rounds);
    }
}

FUNCTION void store(const Step& step, const float* keys, const float* values, float* page, int position) {
    int key_width = step.inputs[0].width, size = step.sizes[0];
    for (int at = threadIdx.x; at < key_width; at += THREADS) page[at * PAGE + position] = keys[at];
    for (int at = threadIdx.x; at < step.inputs[1].width; at += THREADS) {
        page[key_width * PAGE + (at / size * PAGE + position) * size + at % size] = values[at];
    }
}

// An address with a number, or with a second address.
struct Pair {
    float* address;
    uint64_t other;
};

FUNCTION void run_step(const Step& step, int row) {
    auto row_of = [&](const View& view) { return view.values ? view.row(row) : nullptr; };
    const float *first = row_of(step.inputs[0]), *second = row_of(step.inputs[1]), *third = row_of(step.inputs[2]);
    float* output = row_of(step.output);
    const Pair* pairs = static_cast<const Pair*>(step.table);
    auto scan = [&]() -> const Scan& { return *static_cast<const Scan*>(step.table); };
    int own = threadIdx.x, width = step.output.width;
    switch (step.operation) {
        case Operation::CopyColumns: {
            auto [from_period, from, to_period, to, count, periods] = step.sizes;
            for (int at = own; at < periods * count; at += THREADS) {
                output[at / count * to_period + to + at % count] = first[at / count * from_period + from + at % count];
            }
            return;
        }
        case Operation::CopyRows: {
            const float* from = reinterpret_cast<const float*>(pairs[row].other);
            for (int at = own; at < width; at += THREADS) pairs[row].address[at] = from ? from[at] : 0;
            return;
        }
        case Operation::Embed:
            for (int at = own; at < width; at += THREADS) {
                widen(*static_cast<const Weights*>(step.table), step.inputs[0].table<int>()[row], at, 1, output + at,
                      1);
                output[at] = rounded(output[at] * step.factors[0], step.rounds);
            }
            return;
        case Operation::Accumulate: {
            const int* bounds = step.inputs[0].table<int>() + row;
            for (int at = own; at < width; at += THREADS) {
                float sum = 0;
                for (int term = bounds[0]; term < bounds[1]; term++) sum += pairs[term].address[at];
                output[at] = rounded(sum, step.rounds);
            }
            return;
        }
        case Operation::Norm:
            return norm(step, first, third, output);
        case Operation::Rotate:
            return rotate(step, first, second, output);
        case Operation::Store:
            if (pairs[row].address) store(step, first, second, pairs[row].address, int(pairs[row].other));
            return;
        case Operation::NormAdjoint:
            return norm_adjoint(step, first, second, output);
        case Operation::SharedGateAdjoint:
            if (own < SUMS) {
                float product = team_dot(first, second, step.inputs[0].width);
                if (own == 0) *output = product * *third * (1.0f - *third);
            }
            return;
        case Operation::GatesAdjoint: {
            for (int at = own; at < width; at += THREADS) output[at] = not_a_number();
            __syncthreads();
            const int* bounds = step.inputs[1].table<int>() + row % step.sizes[0];
            for (int term = bounds[0] + own_team(); term < bounds[1]; term += TEAMS) {
                float product = team_dot(first, pairs[term].address, step.inputs[0].width);
                if (own_lane() == 0) output[pairs[term].other] = product;
            }
            return;
        }
        case Operation::Features:
            return features(scan(), window_of(step.inputs[0], row), output);
        case Operation::SumScanParts:
            return sum_scan_parts(scan(), first, output);
        case Operation::FeaturesAdjoint:
            return features_adjoint(scan(), window_of(step.inputs[2], row), second, first, output);
        case Operation::ConvolutionAdjoint: {
            const Slot& slot = *reinterpret_cast<const Slot*>(second);
            return convolution_adjoint(scan(), first, step.inputs[0].width, slot.item_length - slot.position, output,
                                       width);
        }
        case Operation::FindNonFinite: {
            float found = largest_of(step.inputs[0].width, [&](int at) { return is_finite(first[at]) ? 0.0f : 1.0f; });
            if (own == 0) *output = found;
            return;
        }
        case Operation::Predict:
            return predict(first, step.inputs[0].width, step.inputs[1].table<int>()[row],
                           reinterpret_cast<Figures*>(output));
        case Operation::Lead:
            return lead(first, step.inputs[2].table<double>()[row], second, step.inputs[0].width,
                        reinterpret_cast<double*>(output));
        default:
            for (int at = own; at < width; at += THREADS)
                output[at] = rounded(element(step, first, second, third, at), step.rounds);
    }
}

KERNEL run_steps(const Step* steps, int count) {
    for (int index = 0; index < count; index++) {
        if (int(blockIdx.x) >= steps[index].output.rows) continue;
        const Step step = steps[index];
        run_step(step, blockIdx.x);
        __syncthreads();
    }
}
