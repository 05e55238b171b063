//! Products with weights of every format.

use half::{bf16, f16};

use super::{LENGTHS, check, dot, random};
use crate::Precision;
use crate::cpu::kernels::Strided;
use crate::cpu::{Kernel, linear, transposed};
use crate::formats::blocks::{BlockRows, Quantisation};
use crate::formats::fp8::{Blocks, Fp8Rows};
use crate::formats::mxfp4::Mxfp4Rows;
use crate::formats::{Encoding, StoredRows, WeightRows};

/// Miri cannot widen f16 with AVX-512.
const ENCODINGS: &[Encoding] =
    if cfg!(miri) { &[Encoding::Bf16, Encoding::F32] } else { &[Encoding::Bf16, Encoding::F16, Encoding::F32] };
const INPUTS: &[usize] =
    if cfg!(miri) { &[1, 2, 3, 4, 5, 6] } else { &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14] };
const OUTPUTS: &[usize] = if cfg!(miri) { &[5] } else { &[1, 2, 3, 4, 5, 6, 7, 8, 9] };

/// The stored bytes, after one that misaligns them, and the values that they stand for.
fn store(values: &[f32], encoding: Encoding) -> (Vec<u8>, Vec<f32>) {
    let one = |&value: &f32| match encoding {
        Encoding::Bf16 => (bf16::from_f32(value).to_le_bytes().to_vec(), bf16::from_f32(value).to_f32()),
        Encoding::F16 => (f16::from_f32_const(value).to_le_bytes().to_vec(), f16::from_f32_const(value).to_f32()),
        Encoding::F32 => (value.to_le_bytes().to_vec(), value),
    };
    let (bytes, values): (Vec<_>, Vec<_>) = values.iter().map(one).unzip();
    ([vec![0], bytes.concat()].concat(), values)
}

fn check_product(encoding: Encoding, count: usize, outputs: usize, width: usize) {
    let (bytes, values) = store(&random(outputs, outputs * width), encoding);
    let (weights, inputs) =
        (StoredRows::Plain(WeightRows { bytes: &bytes[1..], encoding, width }), random(999, count * width));
    let inputs: Vec<&[f32]> = inputs.chunks(width).collect();
    let expected: Vec<f64> = inputs.iter().flat_map(|input| values.chunks(width).map(|row| dot(input, row))).collect();
    let case = format!("{encoding:?}, {count} x {width} by {outputs}");
    check(&case, &expected, 1e-5, |kernel| {
        let together = linear::multiply(kernel, &inputs, weights, Precision::F32);
        if let Some(last) = count.checked_sub(1) {
            assert_eq!(
                linear::multiply(kernel, &inputs[last..], weights, Precision::F32).values(),
                together.row(last),
                "{case}, alone"
            );
        }
        together.values().to_vec()
    });
}

#[test]
fn products_at_the_edges_of_tiles() {
    for &encoding in ENCODINGS {
        for &width in LENGTHS {
            for &count in INPUTS {
                OUTPUTS.iter().for_each(|&outputs| check_product(encoding, count, outputs, width));
            }
        }
    }
}

#[test]
fn products_at_the_edges_of_tasks() {
    for count in [linear::BLOCK_ROWS - 1, linear::BLOCK_ROWS, linear::BLOCK_ROWS + 1, 4 * linear::BLOCK_ROWS + 1] {
        check_product(Encoding::Bf16, count, 17, 33);
    }
    for width in [1023, 1024, 1025, 2100] {
        for outputs in [31, 32, 33, 63, 64, 65, 129] {
            [1, 7, 25].into_iter().for_each(|count| check_product(Encoding::Bf16, count, outputs, width));
        }
    }
}

#[test]
fn products_of_many_inputs() {
    let widths: &[usize] = if cfg!(miri) { &[19] } else { &[1, 15, 16, 17, 127, 128, 129, 300] };
    let counts: &[usize] = if cfg!(miri) { &[7] } else { &[15, 17, 20, 22, 23, 24, 25, 29, 30, 31, 63, 64, 67, 73] };
    for &encoding in ENCODINGS {
        for (&width, &count) in widths.iter().flat_map(|width| counts.iter().map(move |count| (width, count))) {
            let outputs: &[usize] = if cfg!(miri) { &[17] } else { &[1, 8, 15, 16, 17, 32, 33] };
            outputs.iter().for_each(|&outputs| check_product(encoding, count, outputs, width));
        }
    }
}

/// What the codes of each format stand for is tested against llama.cpp and transformers, end to end.
#[test]
fn products_of_quantised_weights_have_the_bits_of_their_values() {
    let noise = |count: usize, mask: u8| {
        random(7, count).iter().map(|value| (value.to_bits() >> 9) as u8 & mask).collect::<Vec<_>>()
    };
    for &(outputs, width) in
        if cfg!(miri) { &[(1, 256)][..] } else { &[(1, 256), (4, 512), (5, 256), (7, 768), (150, 1024)] }
    {
        // The masks keep the scales finite, and most FP8 codes.
        let (bytes, mut codes) = (noise(2 * outputs * width, 0xbf), noise(outputs * width, 0xff));
        codes.iter_mut().filter(|code| **code & 0x7f == 0x7f).for_each(|code| *code = 0);
        let exponents: Vec<u8> = noise(outputs * width / 32, 7).iter().map(|low| 122 + low).collect();
        let (scales, _) = store(&random(3, outputs * width), Encoding::F32);
        let fp8 = |columns: usize| {
            let scales = WeightRows { bytes: &scales[1..], encoding: Encoding::F32, width: width.div_ceil(columns) };
            let blocks = Blocks { matrix_rows: outputs, size: [3, columns] };
            StoredRows::Fp8(Fp8Rows { codes: &codes, width, first_row: 0, blocks, scales })
        };
        let blocks = Quantisation::ALL.map(|(quantisation, _)| {
            StoredRows::Blocks(BlockRows { bytes: &bytes, quantisation, width }).slice(0..outputs)
        });
        let mxfp4 = StoredRows::Mxfp4(Mxfp4Rows { codes: &codes[..outputs * width / 2], scales: &exponents, width });
        let formats = blocks.into_iter().chain([mxfp4, fp8(16), fp8(96), fp8(40)]).enumerate();
        // For Miri, one format on each path: Q8_0, bytes, and bytes with offsets.
        for (format, weights) in formats.filter(|(format, _)| !cfg!(miri) || [0, 1, 5].contains(format)) {
            let (bytes, _) = store(&weights.to_f32(), Encoding::F32);
            let values = StoredRows::Plain(WeightRows { bytes: &bytes[1..], encoding: Encoding::F32, width });
            let counts: &[usize] = if cfg!(miri) { &[1, 3] } else { &[1, 2, 3, 4, 5, 6, 13, 70] };
            for (kernel, &count) in
                Kernel::available().into_iter().flat_map(|kernel| counts.iter().map(move |count| (kernel, count)))
            {
                let inputs = random(5, count * width);
                let inputs: Vec<&[f32]> = inputs.chunks(width).collect();
                let [got, expected] =
                    [weights, values].map(|weights| linear::multiply(kernel, &inputs, weights, Precision::F32));
                assert!(
                    got.values() == expected.values(),
                    "format {format}, {count} x {width} by {outputs}, {}",
                    kernel.name()
                );
            }
        }
    }
}

/// Rounds an input as ggml's Q8_0 does, or as its Q8_K does with blocks of 256. Returns each value's code and step.
fn in_blocks(input: &[f32], block: usize) -> Vec<(f64, f32)> {
    let of_block = |values: &[f32]| {
        let largest = values.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        let code =
            |value: &f32| if largest == 0.0 { 0.0 } else { (value * (127.0 / largest)).round_ties_even().into() };
        values.iter().map(|value| (code(value), largest / 127.0)).collect::<Vec<_>>()
    };
    input.chunks(block).flat_map(of_block).collect()
}

#[test]
fn products_in_integers() {
    let shapes: &[_] = if cfg!(miri) { &[(5, 1)] } else { &[(1, 1), (5, 3), (32, 2), (33, 5), (70, 19)] };
    // Miri has time for one format on each path.
    let all = Quantisation::ALL.map(|(quantisation, _)| quantisation);
    let formats: &[_] = if cfg!(miri) { &[Quantisation::Q8_0, Quantisation::Q4_K, Quantisation::Q6_K] } else { &all };
    for (&(outputs, blocks), &quantisation) in
        shapes.iter().flat_map(|shape| formats.iter().map(move |format| (shape, format)))
    {
        let (block, block_bytes) = quantisation.block();
        let (width, most) = (block * blocks, 13);
        // The masks keep the scales moderate, and leave the other bytes their whole range.
        let scales: &[usize] = match quantisation {
            Quantisation::MXFP4 => &[0],
            Quantisation::Q2_K => &[81, 83],
            Quantisation::Q3_K | Quantisation::Q6_K => &[block_bytes - 1],
            _ => &[1, 3],
        };
        let byte =
            |(at, value): (usize, &f32)| match (scales.contains(&(at % block_bytes)), (value.to_bits() >> 9) as u8) {
                (true, byte) if quantisation == Quantisation::MXFP4 => 120 + byte % 4,
                (true, byte) => byte & 0x83 | 0x10,
                (false, byte) => byte,
            };
        let bytes: Vec<u8> = random(7, outputs * blocks * block_bytes).iter().enumerate().map(byte).collect();
        let weights = StoredRows::Blocks(BlockRows { bytes: &bytes, quantisation, width });
        let (values, mut inputs) = (weights.to_f32(), random(5, most * width));
        inputs[..block].fill(0.0);
        inputs[width..2 * width].fill(-1.0);
        let inputs: Vec<&[f32]> = inputs.chunks(width).collect();
        let half = |value: f32| f64::from(f16::from_f32_const(value).to_f32_const());
        let product = |input: &[f32], row: usize| {
            let rounded = in_blocks(input, block);
            let step = |step: f32| if block == 32 { half(step) } else { step.into() };
            let terms = rounded
                .iter()
                .zip(&values[row * width..])
                .map(|(&(code, own), &weight)| code * step(own) * f64::from(weight));
            // Beside weights with offsets, Q8_1 keeps a block's sum as an f16.
            let sum_error = |(index, run): (usize, &[(f64, f32)])| {
                let offset = f16::from_le_bytes([2, 3].map(|at| bytes[(row * blocks + index) * block_bytes + at]));
                let sum: f64 = run.iter().map(|(code, _)| code).sum();
                offset.to_f64_const() * (half(run[0].1 * sum as f32) - half(run[0].1) * sum)
            };
            let has_sums = matches!(quantisation, Quantisation::Q4_1 | Quantisation::Q5_1);
            terms.chain(rounded.chunks(block).enumerate().filter(|_| has_sums).map(sum_error)).sum::<f64>()
        };
        let expected: Vec<f64> = inputs.iter().flat_map(|input| (0..outputs).map(|row| product(input, row))).collect();
        let case = format!("{quantisation:?}, {width} by {outputs}");
        check(&case, &expected, 2e-5, |kernel| {
            let together = linear::multiply(kernel, &inputs, weights, Precision::Int8);
            for count in [1, 4, 5, 9].into_iter().take(if cfg!(miri) { 1 } else { 4 }) {
                let some = linear::multiply(kernel, &inputs[most - count..], weights, Precision::Int8);
                assert_eq!(some.values(), &together.values()[(most - count) * outputs..], "{case}, {count} inputs");
            }
            let damaged = [&[f32::NAN], &inputs[2][1..]].concat();
            assert!(linear::multiply(kernel, &[&damaged], weights, Precision::Int8).values()[0].is_nan());
            together.values().to_vec()
        });
    }
}

#[test]
fn the_fp8_code_for_nan_stays_nan() {
    let scales = WeightRows { bytes: &1f32.to_le_bytes(), encoding: Encoding::F32, width: 1 };
    for (kernel, code) in Kernel::available().into_iter().flat_map(|kernel| [(kernel, 0x7f), (kernel, 0xff)]) {
        let blocks = Blocks { matrix_rows: 1, size: [1, 16] };
        let weights = StoredRows::Fp8(Fp8Rows { codes: &[code; 16], width: 16, first_row: 0, blocks, scales });
        assert!(linear::multiply(kernel, &[&[1.0; 16]], weights, Precision::F32).values()[0].is_nan());
    }
}

#[test]
fn products_with_a_row_of_weights_for_each_input() {
    // The last shapes cross the edges of slabs, bands and blocks. Miri has time for the first three.
    let shapes = [
        (1, 1, 1),
        (7, 17, 2),
        (3, 65, 1),
        (64, 16, 7),
        (65, 33, 13),
        (130, 15, 6),
        (200, 65, 2),
        (800, 70, 7),
        (130, 130, 97),
    ];
    for (depth, outputs, count) in shapes.into_iter().take(if cfg!(miri) { 3 } else { shapes.len() }) {
        let ((bytes, values), inputs) = (store(&random(1, depth * outputs), Encoding::Bf16), random(2, count * depth));
        let weights = StoredRows::Plain(WeightRows { bytes: &bytes[1..], encoding: Encoding::Bf16, width: outputs });
        let inputs: Vec<&[f32]> = inputs.chunks(depth).collect();
        let term_by_term = |input: &[f32], output: usize| {
            let terms = input.iter().zip(values.iter().skip(output).step_by(outputs));
            f64::from(terms.fold(0.0, |sum, (input, &weight)| input.mul_add(weight, sum)))
        };
        let expected: Vec<f64> =
            inputs.iter().flat_map(|input| (0..outputs).map(|output| term_by_term(input, output))).collect();
        check("transposed", &expected, 0.0, |kernel| {
            transposed::multiply(kernel, &inputs, weights, Precision::F32).values().to_vec()
        });
    }
}

#[test]
fn products_in_bf16() {
    let round = |value: f32| bf16::from_f32(value).to_f32();
    let shapes = [1, 2, 30, 31, 32, 34, 66, 130]
        .into_iter()
        .flat_map(|width| [1, 2, 5, 6, 7, 13, 25].map(|count| (width, count)));
    for (encoding, (width, count)) in shapes.flat_map(|shape| [(Encoding::Bf16, shape), (Encoding::F16, shape)]) {
        let ((bytes, values), inputs) = (store(&random(1, 9 * width), encoding), random(2, count * width));
        let (weights, rounded) =
            (StoredRows::Plain(WeightRows { bytes: &bytes[1..], encoding, width }), store(&inputs, Encoding::Bf16).1);
        let inputs: Vec<&[f32]> = inputs.chunks(width).collect();
        for kernel in Kernel::available().into_iter().chain([Kernel::with_emulated_pairs()]) {
            let together = linear::multiply(kernel, &inputs, weights, Precision::Bf16);
            for (row, input) in rounded.chunks(width).enumerate() {
                assert_eq!(
                    linear::multiply(kernel, &inputs[row..=row], weights, Precision::Bf16).values(),
                    together.row(row)
                );
                for (&got, weights) in together.row(row).iter().zip(values.chunks(width)) {
                    // An f32 sum that is close to a tie may round to either side.
                    let [low, high] = [-2e-6, 2e-6].map(|error| round((dot(input, weights) + error) as f32));
                    assert!(got == round(got) && (low..=high).contains(&got), "{kernel:?}, {count} x {width}: {got}");
                }
            }
        }
    }
}

#[test]
fn added_products() {
    let shapes: &[_] = if cfg!(miri) { &[(2, 112)] } else { &[(1, 16), (5, 48), (64, 64), (7, 112)] };
    for (count, &(depth, width)) in (1..=13).flat_map(|count| shapes.iter().map(move |shape| (count, shape))) {
        let (stride, out_stride) = (depth + 3, width + 16);
        let (left, right, start) = (random(1, count * stride), random(2, depth * width), random(3, count * out_stride));
        let mut expected: Vec<f64> = start.iter().map(|&value| value.into()).collect();
        for (row, column, term) in
            (0..count * width * depth).map(|at| (at / depth / width, at / depth % width, at % depth))
        {
            expected[row * out_stride + column] +=
                f64::from(left[row * stride + term]) * f64::from(right[term * width + column]);
        }
        check(&format!("{count} x {depth} by {width}"), &expected, 1e-5, |kernel| {
            let mut out = start.clone();
            kernel.add_products(count, Strided { values: &left, stride }, &right, width, &mut out, out_stride);
            out
        });
    }
}
