// Causal attention on paged caches. A row takes its own key and value from the batch, so a branch needs no page.
//
// A page holds its keys as [head][element][position], and then its values as [head][position][element].

#pragma once

#include "arithmetic.cuh"

// A block takes up to this many query heads that share a key head.
constexpr int HEADS_IN_BLOCK = 8;

// The keys and values that one row sees of one key head.
struct Seen {
    const Attention& attention;
    int row, head;
    Slot slot;

    FUNCTION const float* page(int position) const {
        return reinterpret_cast<const float*>(attention.pages[attention.pages[slot.cache] + position / PAGE]);
    }

    FUNCTION int key_stride(int position) const { return position == slot.position ? 1 : PAGE; }

    FUNCTION const float* key(int position) const {
        if (position == slot.position) return attention.keys.row(row) + head * attention.size;
        return page(position) + head * attention.size * PAGE + position % PAGE;
    }

    FUNCTION const float* value(int position) const {
        if (position == slot.position) return attention.values.row(row) + head * attention.value_size;
        return page(position) + attention.key_heads * attention.size * PAGE +
               (head * PAGE + position % PAGE) * attention.value_size;
    }
};

FUNCTION bool is_picked(const Attention& attention, int row, int position) {
    return !attention.picks || attention.picks[size_t(row) * attention.pick_words + position / 32] >> position % 32 & 1;
}

FUNCTION float sink_of(const Attention& attention, int head) {
    return attention.sinks ? attention.sinks[head] : -infinity();
}

// Computes the scaled scores of one position for `count` neighbouring query heads.
FUNCTION void score(const Seen& seen, const float* queries, int count, int position, float (&scores)[HEADS_IN_BLOCK]) {
    const Attention& attention = seen.attention;
    bool picked = is_picked(attention, seen.row, position);
    const float* key = seen.key(position);
    int size = attention.size, stride = seen.key_stride(position);
#pragma unroll
    for (int head = 0; head < HEADS_IN_BLOCK; head++) scores[head] = picked ? 0 : -infinity();
    for (int at = 0; picked && at < size; at++) {
        float element = key[at * stride];
#pragma unroll
        for (int head = 0; head < HEADS_IN_BLOCK; head++) {
            if (head < count) scores[head] = fmaf(queries[head * size + at], element, scores[head]);
        }
    }
#pragma unroll
    for (int head = 0; head < HEADS_IN_BLOCK; head++) scores[head] *= attention.scale;
}

// The scores are computed twice, first for their largest. Rescaling the sums as that grows would give other bits.
KERNEL attend(const Attention* record, int) {
    __shared__ float shares[HEADS_IN_BLOCK][THREADS], largest[HEADS_IN_BLOCK], totals[HEADS_IN_BLOCK];
    const Attention attention = *record;
    int group = attention.query_heads / attention.key_heads, parts = pieces(group, HEADS_IN_BLOCK), own = threadIdx.x;
    int row = blockIdx.x / parts / attention.key_heads, key_head = blockIdx.x / parts % attention.key_heads;
    int skipped = blockIdx.x % parts * HEADS_IN_BLOCK, first_head = key_head * group + skipped;
    int count = smaller(HEADS_IN_BLOCK, group - skipped), size = attention.value_size;
    const Seen seen{attention, row, key_head, attention.slots[row]};
    const float* queries = attention.queries.row(row) + first_head * attention.size;
    float* output = attention.output.row(row) + first_head * size;
    int first_seen = seen.slot.first_seen, end = seen.slot.position + 1;

    float scores[HEADS_IN_BLOCK], best[HEADS_IN_BLOCK];
#pragma unroll
    for (int head = 0; head < HEADS_IN_BLOCK; head++)
        best[head] = head < count ? sink_of(attention, first_head + head) : 0;
    for (int position = first_seen + own; position < end; position += THREADS) {
        score(seen, queries, count, position, scores);
#pragma unroll
        for (int head = 0; head < HEADS_IN_BLOCK; head++) best[head] = larger(best[head], scores[head]);
    }
#pragma unroll
    for (int head = 0; head < HEADS_IN_BLOCK; head++) {
        if (head < count) best[head] = block_largest(best[head]);
        if (own == 0) largest[head] = best[head];
    }

    float total = 0;
    for (int first = first_seen; first < end; first += THREADS) {
        int length = smaller(THREADS, end - first);
        if (own < length) {
            score(seen, queries, count, first + own, scores);
#pragma unroll
            for (int head = 0; head < HEADS_IN_BLOCK; head++) {
                if (head < count) shares[head][own] = exponential(scores[head] - best[head]);
            }
        }
        __syncthreads();
        for (int at = own_lane(); own_team() < count && at < length; at += SUMS) total += shares[own_team()][at];
        for (int column = own; column < size; column += THREADS) {
            float mixed[HEADS_IN_BLOCK];
#pragma unroll
            for (int head = 0; head < HEADS_IN_BLOCK; head++)
                mixed[head] = head < count && first > first_seen ? output[head * size + column] : 0;
            for (int at = 0; at < length; at++) {
                float value = seen.value(first + at)[column];
#pragma unroll
                for (int head = 0; head < HEADS_IN_BLOCK; head++) {
                    if (head < count) mixed[head] = fmaf(shares[head][at], value, mixed[head]);
                }
            }
#pragma unroll
            for (int head = 0; head < HEADS_IN_BLOCK; head++) {
                if (head < count) output[head * size + column] = mixed[head];
            }
        }
        __syncthreads();
    }
    if (int head = own_team(); head < count) {
        total = team_total(total) + exponential(sink_of(attention, first_head + head) - largest[head]);
        if (own_lane() == 0) totals[head] = total;
    }
    __syncthreads();
    for (int at = own; at < count * size; at += THREADS)
        output[at] = rounded(output[at] / totals[at / size], attention.rounds);
}

// Computes an indexer's score of every position for one row, and 0 for the positions after it.
KERNEL index_positions(const Attention* record, int) {
    const Attention attention = *record;
    int parts = pieces(attention.output.width, THREADS), row = blockIdx.x / parts;
    int position = blockIdx.x % parts * THREADS + threadIdx.x;
    const Seen seen{attention, row, 0, attention.slots[row]};
    float total = 0;
    for (int head = 0; position <= seen.slot.position && head < attention.query_heads; head++) {
        const float* query = attention.queries.row(row) + head * attention.size;
        float product = ordered_dot(query, seen.key(position), attention.size, seen.key_stride(position));
        total += attention.head_weights[size_t(row) * attention.query_heads + head] * (product < 0 ? 0 : product);
    }
    if (position < attention.output.width) attention.output.row(row)[position] = total;
}
