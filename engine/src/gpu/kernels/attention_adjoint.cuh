// The adjoint of attention over whole items, whose keys and values are all in the batch.

#pragma once

#include "attention.cuh"

// One query head of one row of the gradient.
struct Query {
    const AttentionAdjoint& adjoint;
    int gradient_row, head;

    FUNCTION int row() const { return gradient_row % adjoint.forward.queries.rows; }
    FUNCTION const float* query() const { return adjoint.forward.queries.row(row()) + head * adjoint.forward.size; }
    FUNCTION const float* by_output() const {
        return adjoint.gradient.row(gradient_row) + head * adjoint.forward.value_size;
    }

    // These are the largest score, the softmax's denominator, and the product of the output with its gradient.
    FUNCTION float* statistics() const { return adjoint.statistics.row(gradient_row) + 3 * head; }

    FUNCTION const float* of_position(const View& tensor, int size, int position) const {
        const Attention& forward = adjoint.forward;
        int key_head = head / (forward.query_heads / forward.key_heads);
        return tensor.row(row() - forward.slots[row()].position + position) + key_head * size;
    }

    FUNCTION const float* key(int position) const {
        return of_position(adjoint.forward.keys, adjoint.forward.size, position);
    }

    FUNCTION float score(int position) const {
        const Attention& forward = adjoint.forward;
        bool is_seen = position >= forward.slots[row()].first_seen && is_picked(forward, row(), position);
        return is_seen ? ordered_dot(query(), key(position), forward.size) * forward.scale : -infinity();
    }

    FUNCTION float share(int position) const {
        return exponential(score(position) - statistics()[0]) / statistics()[1];
    }

    // The gradient of the product of the query and a key.
    FUNCTION float by_product(int position, float share) const {
        const Attention& forward = adjoint.forward;
        const float* value = of_position(forward.values, forward.value_size, position);
        return (ordered_dot(by_output(), value, forward.value_size) - statistics()[2]) * share * forward.scale;
    }
};

// A block takes one query head of one row, and leaves its statistics for `attention_by_keys`.
KERNEL attention_by_queries(const AttentionAdjoint* record, int) {
    __shared__ float terms[THREADS];
    const AttentionAdjoint& adjoint = *record;
    const Attention& forward = adjoint.forward;
    const Query query{adjoint, int(blockIdx.x) / forward.query_heads, int(blockIdx.x) % forward.query_heads};
    int own = threadIdx.x, first_seen = forward.slots[query.row()].first_seen,
        end = forward.slots[query.row()].position + 1;

    float sink = sink_of(forward, query.head), largest = sink, total = 0;
    for (int position = first_seen + own; position < end; position += THREADS)
        largest = larger(largest, query.score(position));
    largest = block_largest(largest);
    for (int first = first_seen; first < end; first += THREADS) {
        int length = smaller(THREADS, end - first);
        if (own < length) terms[own] = exponential(query.score(first + own) - largest);
        __syncthreads();
        for (int at = own; own < SUMS && at < length; at += SUMS) total += terms[at];
        __syncthreads();
    }
    if (own < SUMS) {
        const float* output = forward.output.row(query.row()) + query.head * forward.value_size;
        float mean = team_dot(query.by_output(), output, forward.value_size);
        total = team_total(total) + exponential(sink - largest);
        if (own < 3) query.statistics()[own] = own == 0 ? largest : own == 1 ? total : mean;
    }
    __syncthreads();

    float* by_query = adjoint.by_queries.row(query.gradient_row) + query.head * forward.size;
    for (int first = first_seen; first < end; first += THREADS) {
        int length = smaller(THREADS, end - first);
        if (own < length) terms[own] = query.by_product(first + own, query.share(first + own));
        __syncthreads();
        for (int column = own; column < forward.size; column += THREADS) {
            float sum = first > first_seen ? by_query[column] : 0;
            const float* keys = query.key(first) + column;
            for (int at = 0; at < length; at++) sum = fmaf(terms[at], keys[size_t(at) * forward.keys.width], sum);
            by_query[column] = sum;
        }
        __syncthreads();
    }
}

// A block takes one key head of one row. As on the CPU, it sums over HEADS_IN_BLOCK query heads and all later queries
// term by term, and then adds those parts.
KERNEL attention_by_keys(const AttentionAdjoint* record, int) {
    __shared__ float shares[THREADS], by_products[THREADS];
    const AttentionAdjoint& adjoint = *record;
    const Attention& forward = adjoint.forward;
    int row = blockIdx.x / forward.key_heads, key_head = blockIdx.x % forward.key_heads, own = threadIdx.x;
    int size = forward.size, columns = size + forward.value_size, group = forward.query_heads / forward.key_heads;
    const Slot slot = forward.slots[row % forward.queries.rows];
    float* part = adjoint.parts.row(blockIdx.x);
    float *by_key = adjoint.by_keys.row(row) + key_head * size,
          *by_value = adjoint.by_values.row(row) + key_head * forward.value_size;

    for (int place = 0; place < group; place++) {
        int head = key_head * group + place, later = slot.item_length - slot.position;
        for (int first = 0; first < later; first += THREADS) {
            int length = smaller(THREADS, later - first);
            if (own < length) {
                const Query query{adjoint, row + first + own, head};
                shares[own] = query.share(slot.position);
                by_products[own] = query.by_product(slot.position, shares[own]);
            }
            __syncthreads();
            const Query query{adjoint, row + first, head};
            for (int column = own; column < columns; column += THREADS) {
                const float* factors = column < size ? by_products : shares;
                const float* terms = column < size ? query.query() + column : query.by_output() + (column - size);
                size_t stride = column < size ? forward.queries.width : adjoint.gradient.width;
                float sum = first > 0 || place % HEADS_IN_BLOCK > 0 ? part[column] : 0;
                for (int at = 0; at < length; at++) sum = fmaf(factors[at], terms[at * stride], sum);
                part[column] = sum;
            }
            __syncthreads();
        }
        if ((place + 1) % HEADS_IN_BLOCK != 0 && place + 1 < group) continue;
        for (int column = own; column < columns; column += THREADS) {
            float& total = column < size ? by_key[column] : by_value[column - size];
            total = (place < HEADS_IN_BLOCK ? 0 : total) + part[column];
        }
    }
}
