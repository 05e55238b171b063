// The value of a weight in each stored format. One template serves every kernel that reads weights.

#pragma once

#include "arithmetic.cuh"

// The number of neighbouring weights that a thread widens at once.
constexpr int STRETCH = 16;

FUNCTION float half_at(const uint8_t* bytes) {
    uint32_t bits = *reinterpret_cast<const uint16_t*>(bytes), size = (bits & 0x7fff) << 13;
    float magnitude =
        (bits & 0x7c00) == 0x7c00 ? __uint_as_float(size | 0x7f800000u) : __uint_as_float(size) * 0x1p112f;
    return bits >> 15 ? -magnitude : magnitude;
}

FUNCTION float float_at(Format format, const uint8_t* values, size_t index) {
    if (format == Format::Bf16)
        return __uint_as_float(uint32_t(reinterpret_cast<const uint16_t*>(values)[index]) << 16);
    return format == Format::F16 ? half_at(values + 2 * index) : reinterpret_cast<const float*>(values)[index];
}

FUNCTION float e4m3(uint32_t code) {
    uint32_t size = code & 0x7f;
    float magnitude = size == 0x7f ? not_a_number()
                      : size < 8   ? float(size) * 0x1p-9f
                                   : __uint_as_float((size + (120 << 3)) << 20);
    return code >> 7 ? -magnitude : magnitude;
}

// Twice an E2M1 value is a whole number, and the eight magnitudes fit in the nibbles of one word.
FUNCTION float doubled_e2m1(int code) {
    int magnitude = 0xc8643210u >> 4 * (code & 7) & 15;
    return float(code & 8 ? -magnitude : magnitude);
}

FUNCTION float e8m0(uint32_t exponent) {
    return exponent == 0 ? 0x1p-127f : exponent == 255 ? not_a_number() : __uint_as_float(exponent << 23);
}

// The value of a code of IQ4_NL or IQ4_XS. Two words hold the sixteen values as bytes.
FUNCTION float uneven(int code) {
    return float(int8_t((code < 8 ? 0xf6eaddcfbfad9881ull : 0x7159453526190d01ull) >> 8 * (code & 7)));
}

FUNCTION int nibble(const uint8_t* bytes, size_t index) { return bytes[index / 2] >> index % 2 * 4 & 15; }

// The code in a block of 32 whose low nibbles all come before its high ones. `fifths` is null in a block of four bits.
FUNCTION int small_code(const uint8_t* nibbles, const uint8_t* fifths, int at) {
    return (nibbles[at % 16] >> at / 16 * 4 & 15) | (fifths ? (fifths[at / 8] >> at % 8 & 1) << 4 : 0);
}

// One of the six-bit scales (kind 0) or offsets (kind 1) of a Q4_K or Q5_K block.
FUNCTION float six_bits(const uint8_t* packed, int kind, int run) {
    int own = packed[4 * kind + run % 4];
    return float(run < 4 ? own & 63 : (packed[4 + run] >> 4 * kind & 15) | own >> 6 << 4);
}

template <Format FORMAT>
FUNCTION float weight_at(const Weights& weights, int row, int column) {
    const uint8_t* codes = weights.codes + size_t(row) * weights.row_bytes;
    size_t whole_row = size_t(weights.first_row) + row;
    if constexpr (FORMAT <= Format::F32) {
        return float_at(FORMAT, codes, column);
    } else if constexpr (FORMAT <= Format::Nvfp4) {
        size_t groups = pieces(weights.width, weights.block_columns), group = column / weights.block_columns;
        if constexpr (FORMAT == Format::Fp8) {
            int stacked = weights.first_row + row, height = weights.matrix_rows;
            size_t scale_row =
                stacked / height * pieces(height, weights.block_rows) + stacked % height / weights.block_rows;
            return e4m3(codes[column]) * float_at(weights.scale_format, weights.scales, scale_row * groups + group);
        } else if constexpr (FORMAT == Format::Mxfp4) {
            return doubled_e2m1(nibble(codes, column)) * (e8m0(weights.scales[whole_row * groups + group]) * 0.5f);
        } else if constexpr (FORMAT == Format::Int4) {
            int zero = weights.zero_points
                           ? nibble(weights.zero_points, (whole_row / 8 * groups + group) * 8 + whole_row % 8)
                           : 8;
            return float(nibble(codes, column) - zero) *
                   float_at(weights.scale_format, weights.scales, whole_row * groups + group);
        } else {
            float scale = e4m3(weights.scales[whole_row * groups + group]) * weights.multiplier / weights.divisor;
            return doubled_e2m1(nibble(codes, column)) * (scale * 0.5f);
        }
    } else if constexpr (FORMAT == Format::Q8_0) {
        const uint8_t* block = codes + column / 32 * 34;
        return float(int8_t(block[2 + column % 32])) * half_at(block);
    } else if constexpr (FORMAT < Format::Q8_0) {
        constexpr bool HAS_OFFSET = FORMAT == Format::Q4_1 || FORMAT == Format::Q5_1,
                       HAS_FIFTH = FORMAT >= Format::Q5_0;
        constexpr int FLOATS = HAS_OFFSET ? 4 : 2, HEAD = FLOATS + (HAS_FIFTH ? 4 : 0);
        const uint8_t* block = codes + column / 32 * (HEAD + 16);
        int code = small_code(block + HEAD, HAS_FIFTH ? block + FLOATS : nullptr, column % 32);
        if constexpr (HAS_OFFSET)
            return fmaf(float(code), half_at(block), half_at(block + 2));
        else
            return float(code - (HAS_FIFTH ? 16 : 8)) * half_at(block);
    } else if constexpr (FORMAT == Format::Mxfp4Blocks) {
        const uint8_t* block = codes + column / 32 * 17;
        return doubled_e2m1(small_code(block + 1, nullptr, column % 32)) * (e8m0(block[0]) * 0.5f);
    } else if constexpr (FORMAT == Format::Iq4Nl) {
        const uint8_t* block = codes + column / 32 * 18;
        return uneven(small_code(block + 2, nullptr, column % 32)) * half_at(block);
    } else if constexpr (FORMAT == Format::Iq4Xs) {
        const uint8_t* block = codes + column / 256 * 136;
        int run = column % 256 / 32, step = nibble(block + 4, run) | (block[2 + run / 4] >> run % 4 * 2 & 3) << 4;
        return uneven(small_code(block + 8 + 16 * run, nullptr, column % 32)) * (half_at(block) * float(step - 32));
    } else if constexpr (FORMAT == Format::Q2K) {
        const uint8_t* block = codes + column / 256 * 84;
        int run = column % 256 / 32, steps = block[column % 256 / 16];
        int code = block[16 + run / 4 * 32 + column % 32] >> run % 4 * 2 & 3;
        return fmaf(float(code), half_at(block + 80) * float(steps & 15), -half_at(block + 82) * float(steps >> 4));
    } else if constexpr (FORMAT == Format::Q3K) {
        const uint8_t* block = codes + column / 256 * 110;
        int run = column % 256 / 32, at = column % 32, group = column % 256 / 16;
        int code = (block[32 + run / 4 * 32 + at] >> run % 4 * 2 & 3) | (block[at] >> run & 1) << 2;
        int step = (block[96 + group % 8] >> group / 8 * 4 & 15) | (block[104 + group % 4] >> group / 4 * 2 & 3) << 4;
        return float(code - 4) * (half_at(block + 108) * float(step - 32));
    } else if constexpr (FORMAT == Format::Q6K) {
        const uint8_t* block = codes + column / 256 * 210;
        int half = column % 256 / 128, run = column % 128 / 32, at = column % 32;
        int code = (block[64 * half + run % 2 * 32 + at] >> run / 2 * 4 & 15) |
                   (block[128 + 32 * half + at] >> 2 * run & 3) << 4;
        return float(code - 32) * (half_at(block + 208) * float(int8_t(block[192 + column % 256 / 16])));
    } else {
        constexpr int HEAD = FORMAT == Format::Q5K ? 48 : 16;
        const uint8_t* block = codes + column / 256 * (HEAD + 128);
        int run = column % 256 / 32, at = column % 32, code = block[HEAD + run / 2 * 32 + at] >> run % 2 * 4 & 15;
        if constexpr (FORMAT == Format::Q5K) code |= (block[16 + at] >> run & 1) << 4;
        return fmaf(float(code), half_at(block) * six_bits(block + 4, 0, run),
                    -half_at(block + 2) * six_bits(block + 4, 1, run));
    }
}

template <Format FORMAT>
FUNCTION void widen_as(const Weights& weights, int row, int first, int count, float* out, int stride) {
    if constexpr (FORMAT == Format::Bf16) {
        // Most checkpoints are bf16, and two wide loads bring a whole stretch of an aligned row.
        const uint8_t* bytes = weights.codes + size_t(row) * weights.row_bytes + 2 * first;
        if (count == STRETCH && reinterpret_cast<size_t>(bytes) % sizeof(uint4) == 0) {
            uint4 low = reinterpret_cast<const uint4*>(bytes)[0], high = reinterpret_cast<const uint4*>(bytes)[1];
            uint32_t pairs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
            for (int at = 0; at < STRETCH; at++) out[at * stride] = __uint_as_float(pairs[at / 2] >> at % 2 * 16 << 16);
            return;
        }
    }
#pragma unroll 4
    for (int at = 0; at < count; at++) out[at * stride] = weight_at<FORMAT>(weights, row, first + at);
}

// Writes `count` weights of a row, from column `first` on, `stride` apart.
FUNCTION void widen(const Weights& weights, int row, int first, int count, float* out, int stride) {
    // clang-format off
#define CASE(NAME) case Format::NAME: return widen_as<Format::NAME>(weights, row, first, count, out, stride);
    switch (weights.format) {
        CASE(Bf16) CASE(F16) CASE(F32) CASE(Fp8) CASE(Mxfp4) CASE(Int4) CASE(Nvfp4)
        CASE(Q4_0) CASE(Q4_1) CASE(Q5_0) CASE(Q5_1) CASE(Q8_0) CASE(Q4K) CASE(Q5K) CASE(Q6K)
        CASE(Q2K) CASE(Q3K) CASE(Iq4Nl) CASE(Iq4Xs) CASE(Mxfp4Blocks)
    }
#undef CASE
    // clang-format on
}

// Writes a whole stretch, with zeros wherever it lies outside the `rows` of the weights.
FUNCTION void widen_padded(const Weights& weights, int rows, int row, int first, float* out, int stride) {
    int count = row < rows && first < weights.width ? smaller(STRETCH, weights.width - first) : 0;
    if (count > 0) widen(weights, row, first, count, out, stride);
    for (int at = count; at < STRETCH; at++) out[at * stride] = 0;
}
