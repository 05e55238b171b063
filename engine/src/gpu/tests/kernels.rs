//! Single kernels, at and around the edges of their tiles.

use std::sync::Arc;

use half::{bf16, f16};

use super::{assert_same_bits, backends, open, portable, random_matrix, target};
use crate::adjoints::{Adjoints, AttentionTrace};
use crate::architecture::{Activation, Heads, Norm};
use crate::backend::{AttentionParams, Backend, CacheSlot};
use crate::formats::blocks::{BlockRows, Quantisation};
use crate::formats::fp8::{Blocks, Fp8Rows};
use crate::formats::mxfp4::Mxfp4Rows;
use crate::formats::nibbles::{NibbleKind, NibbleLayout, NibbleRows};
use crate::formats::{Encoding, StoredRows, WeightRows};
use crate::gpu::Gpu;
use crate::gpu::products::Part;
use crate::gpu::weights::{DeviceLinear, DeviceRows};
use crate::{DeviceMatrix, Distribution, Matrix, Precision, cpu};

const PRECISIONS: [Precision; 2] = [Precision::F32, Precision::Bf16];

/// Pairs of a number of inputs and a number of weight rows, which between them meet the edges of all tiles.
const SHAPES: [[usize; 2]; 9] = [[1, 1], [4, 31], [5, 32], [16, 33], [17, 63], [32, 64], [33, 65], [64, 7], [65, 9]];

fn check_product(gpu: &Gpu, weights: StoredRows, count: usize, case: &str) {
    for (transposed, precision) in [false, true].into_iter().flat_map(|side| PRECISIONS.map(|each| (side, each))) {
        let linear = DeviceLinear { rows: DeviceRows::upload(&gpu.queue, weights).unwrap(), bias: None, transposed };
        let inputs = random_matrix(count, count, if transposed { weights.count() } else { weights.width() });
        let expected = cpu::multiply(portable(), &Vec::from_iter(inputs.rows()), weights, transposed, precision);
        let (input, parts) = (gpu.upload(inputs).unwrap(), [Part::new(&linear, 0..count)]);
        let output = gpu.queue.project((&input).into(), &parts, [count, linear.outputs()], precision).unwrap();
        let (rows, width) = (weights.count(), weights.width());
        let case = format!("{case}, {count} inputs, {rows} x {width}, transposed {transposed}, {precision:?}");
        assert_same_bits(&gpu.download(output).unwrap(), &expected, &case);
    }
}

fn floats(encoding: Encoding, count: usize) -> Vec<u8> {
    let store = |&value: &f32| match encoding {
        Encoding::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
        Encoding::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        Encoding::F32 => value.to_le_bytes().to_vec(),
    };
    random_matrix(count, 1, count).values().iter().flat_map(store).collect()
}

/// Returns random bytes, each passed through `adjust` with its index.
fn bytes(count: usize, adjust: impl Fn(usize, u8) -> u8) -> Vec<u8> {
    let values = random_matrix(count, 1, count);
    values.values().iter().enumerate().map(|(index, value)| adjust(index, (value * 128.0 + 128.0) as u8)).collect()
}

fn finite_fp8(_: usize, code: u8) -> u8 {
    if code & 0x7f == 0x7f { 0 } else { code }
}

#[test]
fn products_of_floats() {
    let (gpu, _) = backends(target(), &open("tiny"));
    let widths = [1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 257];
    for (turn, encoding) in [Encoding::Bf16, Encoding::F16, Encoding::F32].into_iter().enumerate() {
        for (width, &[count, rows]) in widths.into_iter().zip(SHAPES.iter().cycle().skip(3 * turn)) {
            let weights = WeightRows { bytes: &floats(encoding, rows * width), encoding, width };
            check_product(&gpu, StoredRows::Plain(weights), count, &format!("{encoding:?}"));
        }
    }
}

#[test]
fn products_of_gguf_blocks() {
    let (gpu, _) = backends(target(), &open("tiny"));
    for (quantisation, _) in Quantisation::ALL {
        let (size, block_bytes) = quantisation.block();
        for (blocks, [count, rows]) in [(1, SHAPES[1]), (if size == 32 { 5 } else { 2 }, SHAPES[3])] {
            // Without this bit, no scale is infinite.
            let bytes = bytes(rows * blocks * block_bytes, |index, byte| {
                if index % 2 == 1 || index % block_bytes == 0 { byte & !0x40 } else { byte }
            });
            let weights = BlockRows { bytes: &bytes, quantisation, width: blocks * size };
            check_product(&gpu, StoredRows::Blocks(weights), count, &format!("{quantisation:?}"));
        }
    }
}

#[test]
fn products_of_codes_with_separate_scales() {
    let (gpu, _) = backends(target(), &open("tiny"));
    for (width, group, [count, rows]) in [(32, 16, SHAPES[1]), (160, 32, SHAPES[3]), (131, 7, SHAPES[6])] {
        let (groups, encoding) = (usize::div_ceil(width, group), Encoding::Bf16);
        let (scales, blocks) = (floats(encoding, rows * groups), Blocks { matrix_rows: rows, size: [5, group] });
        let fp8 = Fp8Rows {
            codes: &bytes(rows * width, finite_fp8),
            width,
            first_row: 0,
            blocks,
            scales: WeightRows { bytes: &scales, encoding, width: groups },
        };
        check_product(&gpu, StoredRows::Fp8(fp8).slice(2..rows), count, "FP8");

        let layout = NibbleLayout { kind: NibbleKind::Int4(encoding), group, row_bytes: width.div_ceil(8) * 4 };
        let (codes, points) =
            (bytes(rows * layout.row_bytes, |_, byte| byte), bytes(rows.div_ceil(8) * groups * 4, |_, byte| byte));
        let int4 = NibbleRows { codes: &codes, width, layout, first_row: 0, scales: &scales, zero_points: None };
        for zero_points in [None, Some(&points[..])] {
            check_product(&gpu, StoredRows::Nibbles(NibbleRows { zero_points, ..int4 }).slice(2..rows), count, "INT4");
        }
        if width % 32 == 0 {
            let layout =
                NibbleLayout { kind: NibbleKind::Nvfp4 { multiplier: 0.37, divisor: 1.9 }, group: 16, ..layout };
            let nvfp4 = NibbleRows { layout, scales: &bytes(rows * width / 16, finite_fp8), ..int4 };
            check_product(&gpu, StoredRows::Nibbles(nvfp4).slice(2..rows), count, "NVFP4");
            let mxfp4 = Mxfp4Rows { codes: &codes, scales: &bytes(rows * width / 32, |_, byte| 120 + byte % 8), width };
            check_product(&gpu, StoredRows::Mxfp4(mxfp4).slice(2..rows), count, "MXFP4");
        }
    }
}

/// Attends over a whole item, differentiates that for two losses, and then runs branches at the edges of the pages.
fn attention<B: Adjoints>(backend: &B, heads: Heads, length: usize, window: Option<usize>) -> Vec<Matrix> {
    let (mut cache, params) = (B::Cache::default(), AttentionParams { heads, sinks: None, picks: None });
    let mut attend = |rows: &[CacheSlot]| {
        let widths = [heads.queries * heads.size, heads.key_values * heads.size, heads.key_values * heads.value_size];
        let inputs =
            [0, 1, 2].map(|part| Arc::new(backend.upload(random_matrix(part, rows.len(), widths[part])).unwrap()));
        let plan = backend.plan_attention(rows, window).unwrap();
        let output =
            backend.attend(inputs.each_ref().map(Arc::as_ref), params, &plan, &mut [&mut cache], Precision::F32);
        (inputs, output.unwrap())
    };
    let rows = Vec::from_iter((0..length).map(|position| CacheSlot { cache: 0, position, stored: true }));
    let (queries_keys_values, output) = attend(&rows);
    let trace = AttentionTrace {
        queries_keys_values,
        output: Arc::new(output.clone()),
        heads,
        sinks: None,
        picks: None,
        rows,
        window,
    };
    let gradient = backend.upload(random_matrix(3, 2 * length, heads.queries * heads.value_size)).unwrap();
    let gradients = backend.attention_adjoint(&gradient, &trace).unwrap();
    let branches =
        [0, 63, 64, 65, length].map(|position| CacheSlot { cache: 0, position: position.min(length), stored: false });
    let tensors = [output, attend(&branches).1].into_iter().chain(gradients);
    tensors.map(|tensor| backend.download(tensor).unwrap()).collect()
}

#[test]
fn attention_and_its_adjoint() {
    let (gpu, cpu) = backends(target(), &open("tiny"));
    for ([queries, key_values, size, value_size], length, window) in [
        ([1, 1, 1, 1], 1, None),
        ([2, 1, 3, 5], 258, None),
        ([1, 1, 16, 15], 290, Some(257)),
        ([9, 1, 17, 16], 65, None),
        ([16, 2, 6, 6], 33, Some(16)),
        ([2, 2, 257, 258], 17, None),
    ] {
        let heads = Heads { queries, key_values, size, value_size, values_in_keys: false, scale: 0.7 };
        let both = attention(&gpu, heads, length, window).into_iter().zip(attention(&cpu, heads, length, window));
        for ((gpu, cpu), part) in both.zip(["output", "branches", "queries", "keys", "values"]) {
            assert_same_bits(&gpu, &cpu, &format!("{part} of {heads:?} over {length}"));
        }
    }
}

fn row_operations<B: Adjoints>(backend: &B, width: usize) -> Vec<Matrix> {
    let [mut wide, other] = [0, 1].map(|seed| random_matrix(seed, 3, width));
    // These values reach the ends of the exponential's range.
    wide.rows_mut().zip([1.0, 12.0, 110.0]).for_each(|(row, factor)| cpu::scale(row, factor));
    let (wide, other, norm) =
        (backend.upload(wide).unwrap(), backend.upload(other).unwrap(), Norm::unweighted(width, 1e-6));
    let mut tensors = vec![backend.norm_adjoint(&other, &wide, &norm).unwrap()];
    for precision in PRECISIONS {
        let mut capped = wide.clone();
        backend.soft_cap(&mut capped, 30.0, precision).unwrap();
        tensors.extend([capped, backend.norm(&wide, &norm, precision).unwrap()]);
        for activation in [Activation::Silu, Activation::Gelu, Activation::Sigmoid] {
            tensors.push(backend.gate(wide.clone(), &other, activation, precision).unwrap());
            tensors.extend(backend.gate_slopes(&wide, &other, activation).unwrap());
        }
    }
    tensors.into_iter().map(|tensor| backend.download(tensor).unwrap()).collect()
}

#[test]
fn norms_activations_and_the_figures_of_logits() {
    let (gpu, cpu) = backends(target(), &open("tiny"));
    for width in [2, 15, 16, 17, 255, 256, 257, 4099] {
        for (index, (gpu, cpu)) in row_operations(&gpu, width).iter().zip(row_operations(&cpu, width)).enumerate() {
            assert_same_bits(gpu, &cpu, &format!("operation {index} on {width}"));
        }
        let mut logits = [0, 1].map(|seed| random_matrix(seed, 3, width));
        logits.iter_mut().for_each(|logits| cpu::scale(logits.values_mut(), 20.0));
        // The first of two equal logits is the best.
        logits[0].row_mut(0)[width / 2..].fill(21.0);
        let (golds, kernel) = ([width as u32 / 2, 0, width as u32 - 1], portable());
        let kept = logits.clone().map(|logits| gpu.keep(gpu.upload(logits).unwrap()));
        let [before, after] = kept.each_ref().map(|kept| kept.predictions(kernel, &golds).unwrap());
        let expected = logits.clone().map(|logits| DeviceMatrix::from(logits).predictions(kernel, &golds).unwrap());
        assert_eq!(format!("{:?}", [&before, &after]), format!("{expected:?}"), "{width}");
        for (row, kl) in kept[0].divergences(&before, &kept[1], &after).unwrap().into_iter().enumerate() {
            let [own, other] = [0, 1].map(|side| Distribution {
                kernel,
                logits: logits[side].row(row),
                log_total: expected[side][row].log_total,
            });
            assert_eq!(kl, own.divergence(&other), "{width}");
        }
        logits[0].row_mut(1)[width - 1] = f32::NEG_INFINITY;
        assert_eq!(gpu.first_non_finite_row(&gpu.upload(logits[0].clone()).unwrap()).unwrap(), Some(1));
    }
}
