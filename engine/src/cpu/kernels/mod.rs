//! The arithmetic of the CPU backend, written once and compiled for each instruction set.
//!
//! In f32 all kernels give the same bits. Every product is fused into its sum, and a sum has one of two
//! orders: term by term, or [`SUMS`] interleaved partial sums that [`total`] then reduces.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod direct;
mod elementwise;
mod integers;
mod matmul;
#[cfg(target_arch = "aarch64")]
mod neon;
mod packed;
#[cfg(any(test, target_arch = "x86_64"))]
mod pairs;
mod portable;
mod products;

mod quantised;
mod recurrence;
mod row_tiles;
mod simd;
mod softmax;
mod turns;

use anyhow::{Context, Result};

pub(super) use integers::blocked::Blocking;
use integers::{ByteInstructions, blocked};
pub(super) use packed::Packed;
pub(super) use products::Strided;
pub(super) use recurrence::{HeadGradient, HeadInput, TILE, Tile};

use crate::Matrix;
use crate::architecture::Activation;
use crate::formats::unpacked::{Codes, Unpacked};
use crate::formats::{Encoding, StoredRows, WeightRows};
use simd::Packing;

/// The number of partial sums in a dot product. Term `i` goes to partial sum `i % SUMS`.
pub(super) const SUMS: usize = 16;

/// Folds the partial sums in halves: `i` with `i + 8`, then `i + 4`, `i + 2` and `i + 1`.
#[inline(always)]
fn total(sums: [f32; SUMS]) -> f32 {
    let eight: [f32; 8] = std::array::from_fn(|i| sums[i] + sums[i + 8]);
    let four: [f32; 4] = std::array::from_fn(|i| eight[i] + eight[i + 4]);
    (four[0] + four[2]) + (four[1] + four[3])
}

#[derive(Clone, Copy, Debug)]
enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable(portable::Portable),
}

/// A dot-product instruction for bf16.
#[derive(Clone, Copy, Debug)]
enum PairInstruction {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512Bf16),
    #[cfg(test)]
    Emulated,
}

/// A kernel that multiplies inputs that hold two bf16 values in each lane.
#[derive(Clone, Copy, Debug)]
pub(super) struct PairKernel(PairInstruction);

impl PairKernel {
    #[cfg_attr(not(any(test, target_arch = "x86_64")), expect(unused_variables))]
    pub fn matmul(self, weights: WeightRows, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn with_avx512(dot: avx512::Avx512Bf16, weights: WeightRows, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) {
            pairs::matmul_pairs(dot.0, dot, weights, inputs, outputs);
        }
        match self.0 {
            // SAFETY: only `detect` makes `dot`, after it has found these features.
            #[cfg(target_arch = "x86_64")]
            PairInstruction::Avx512(dot) => unsafe { with_avx512(dot, weights, inputs, outputs) },
            #[cfg(test)]
            PairInstruction::Emulated => {
                pairs::matmul_pairs(portable::Portable, pairs::Emulated, weights, inputs, outputs)
            }
        }
    }
}

/// A set of kernels. Holding one proves that this CPU can run it.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(InstructionSet, Option<PairKernel>);

impl Kernel {
    /// The kernels that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512Bf16::detect()
                .map(|dot| Self(InstructionSet::Avx512(dot.0), Some(PairKernel(PairInstruction::Avx512(dot))))),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(|simd| Self(InstructionSet::Avx512(simd), None)),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(|simd| Self(InstructionSet::Avx2(simd), None)),
            #[cfg(target_arch = "aarch64")]
            Some(Self(InstructionSet::Neon(neon::Neon), None)),
            Some(Self(InstructionSet::Portable(portable::Portable), None)),
        ];
        detected.into_iter().flatten().collect()
    }

    #[cfg(test)]
    pub(super) fn with_emulated_pairs() -> Self {
        Self(InstructionSet::Portable(portable::Portable), Some(PairKernel(PairInstruction::Emulated)))
    }

    /// Returns the packed kernel, if this CPU uses it and there are enough inputs for it to be faster.
    pub(super) fn packed_for(self, inputs: usize, weights: StoredRows) -> Option<Packed> {
        let is_bf16 = matches!(weights, StoredRows::Plain(rows) if rows.encoding == Encoding::Bf16);
        let packing = self.packing()?;
        let least = if is_bf16 { packing.least_inputs_for_bf16 } else { packing.least_inputs };
        (inputs >= least).then_some(Packed { tile_inputs: packing.tile_inputs })
    }

    /// The most inputs that are multiplied by quantised weights directly.
    pub(super) fn quantised_inputs(self) -> usize {
        self.packing().map_or(2, |packing| packing.most_quantised_inputs)
    }

    /// Returns the columns of `rows` as rows, padded with zeros to a multiple of [`SUMS`]. `width` must be such a multiple.
    pub(super) fn transposed(self, rows: &[f32], width: usize) -> Matrix {
        let mut columns = Matrix::unfilled(width, (rows.len() / width).next_multiple_of(SUMS));
        self.transpose(rows, width, columns.values_mut());
        columns
    }

    /// Calls `work` with the rows as floats.
    pub(super) fn with_floats(self, rows: StoredRows, work: &mut dyn FnMut(WeightRows)) {
        self.call_with_floats(self, rows, work);
    }

    /// Computes `outputs[i][j] = inputs[i] . weights[j]`, for inputs that [`Self::quantise`] wrote.
    pub(super) fn matmul_integers(
        self,
        blocking: Blocking,
        weights: StoredRows,
        inputs: &[&[f32]],
        outputs: &mut [&mut [f32]],
    ) {
        let product = integers::Product { blocking, weights: quantised::Unpacker::new(self, weights), inputs };
        ByteInstructions::best_for(self.0).matmul(&product, outputs);
    }

    /// Returns the kernel for bf16 pairs, if this CPU has one and it can multiply by these weights.
    pub(super) fn pairs_for(self, weights: StoredRows) -> Option<PairKernel> {
        let StoredRows::Plain(weights) = weights else { return None };
        self.1.filter(|_| weights.encoding == Encoding::Bf16 && weights.width.is_multiple_of(2))
    }

    pub fn fastest() -> Self {
        Self::available()[0]
    }

    pub fn named(name: &str) -> Result<Self> {
        let available = Self::available();
        available.iter().copied().find(|kernel| kernel.name() == name).with_context(|| {
            let names: Vec<&str> = available.iter().map(|kernel| kernel.name()).collect();
            format!("this CPU has no kernel \"{name}\"; it can run {}", names.join(", "))
        })
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512(_) if self.1.is_some() => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon(_) => "neon",
            InstructionSet::Portable(_) => "portable",
        }
    }
}

/// Makes each generic function a method of [`Kernel`], inlined into a copy per instruction set.
macro_rules! dispatch {
    ($($visibility:vis fn $module:ident::$name:ident($($argument:ident: $kind:ty),*) $(-> $output:ty)?;)*) => {
        impl Kernel {$(
            $visibility fn $name(self, $($argument: $kind),*) $(-> $output)? {
                #[cfg(target_arch = "x86_64")]
                #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
                fn with_avx512(simd: avx512::Avx512, $($argument: $kind),*) $(-> $output)? {
                    $module::$name(simd, $($argument),*)
                }
                #[cfg(target_arch = "x86_64")]
                #[target_feature(enable = "avx2,fma,f16c")]
                fn with_avx2(simd: avx2::Avx2, $($argument: $kind),*) $(-> $output)? {
                    $module::$name(simd, $($argument),*)
                }
                match self.0 {
                    // SAFETY: only `detect` makes `simd`, after it has found these features.
                    #[cfg(target_arch = "x86_64")]
                    InstructionSet::Avx512(simd) => unsafe { with_avx512(simd, $($argument),*) },
                    // SAFETY: only `detect` makes `simd`, after it has found these features.
                    #[cfg(target_arch = "x86_64")]
                    InstructionSet::Avx2(simd) => unsafe { with_avx2(simd, $($argument),*) },
                    #[cfg(target_arch = "aarch64")]
                    InstructionSet::Neon(simd) => $module::$name(simd, $($argument),*),
                    InstructionSet::Portable(simd) => $module::$name(simd, $($argument),*),
                }
            }
        )*}
    };
}

dispatch! {
    pub(super) fn matmul::matmul(weights: WeightRows, inputs: &[&[f32]], outputs: &mut [&mut [f32]]);
    pub(super) fn products::add_products(count: usize, left: Strided, right: &[f32], width: usize, out: &mut [f32], out_stride: usize);
    pub(super) fn products::widen_strips(weights: WeightRows, to: &mut [f32], terms: usize);
    pub(super) fn products::strip_width() -> usize;
    fn products::transpose(rows: &[f32], width: usize, out: &mut [f32]);
    pub(super) fn elementwise::ordered_dot(left: &[f32], right: &[f32]) -> f32;
    pub(crate) fn elementwise::exponentiate(scores: &mut [f32], scale: f32, sink: f32) -> f32;
    pub(super) fn elementwise::gate_times(activation: Activation, gate: &mut [f32], up: &[f32]);
    pub(super) fn elementwise::soft_cap(values: &mut [f32], cap: f32);
    pub(super) fn elementwise::rms_norm(input: &[f32], weight: &[f32], epsilon: f32, output: &mut [f32]);
    pub(super) fn elementwise::rotate(heads: &mut [f32], head_size: usize, rotation: &[f32]);
    pub(super) fn elementwise::rotate_neighbours(heads: &mut [f32], head_size: usize, rotation: &[f32]);
    pub(super) fn elementwise::clamped_gate(pairs: &[f32], alpha: f32, limit: f32, output: &mut [f32]);
    pub(super) fn elementwise::dot(left: &[f32], right: &[f32]) -> f32;
    pub(super) fn elementwise::gate_slopes(activation: Activation, gate: &mut [f32], up: &mut [f32]);
    pub(super) fn elementwise::clamped_slopes(pairs: &mut [f32], alpha: f32, limit: f32);
    pub(super) fn recurrence::add_tap(total: &mut [f32], weights: &[f32], input: &[f32]);
    pub(super) fn recurrence::apply_silu(values: &mut [f32]);
    pub(super) fn recurrence::recur(state: &mut [Tile], input: &HeadInput, advances: bool) -> Tile;
    pub(super) fn recurrence::recur_back(before: &[Tile], by_state: &mut [Tile], input: &HeadInput, by_output: &Tile, gradient: HeadGradient);
    pub(super) fn quantised::matmul_quantised(kernel: Kernel, weights: StoredRows, codes: Codes, inputs: &[&[f32]], outputs: &mut [&mut [f32]]);
    fn quantised::call_with_floats(kernel: Kernel, rows: StoredRows, work: &mut dyn FnMut(WeightRows));
    fn simd::packing() -> Option<Packing>;

    fn quantised::unpack(rows: &StoredRows, row: usize, out: &mut Unpacked);
    pub(super) fn blocked::quantise(blocking: Blocking, input: &[f32], output: &mut [f32]);
    pub(super) fn packed::interleave(inputs: &[&[f32]], output: &mut [f32]);
    pub(super) fn packed::matmul_packed(weights: WeightRows, tiles: &[&[f32]], outputs: &mut [&mut [f32]]);
    pub(crate) fn softmax::sum_exp(logits: &[f32], largest: f64) -> f64;
    pub(crate) fn softmax::expected_difference(logits: &[f32], log_total: f64, others: &[f32]) -> f64;
}
