//! The arguments of the kernels. `kernels/records.cuh` has the same types with the same layout.

use bytemuck::{Pod, Zeroable};

/// A place in the device's memory. 0 is null.
pub(super) type Address = u64;

/// The number of threads in every block.
pub(super) const THREADS: usize = 256;

/// The number of positions in a page of keys and values.
pub(super) const PAGE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    RunSteps,
    Multiply,
    MultiplyTransposed,
    Attend,
    IndexPositions,
    ScanRuns,
    AttentionByQueries,
    AttentionByKeys,
    ScanByFeatures,
}

impl Kernel {
    pub fn name(self) -> &'static str {
        match self {
            Self::RunSteps => "run_steps",
            Self::Multiply => "multiply",
            Self::MultiplyTransposed => "multiply_transposed",
            Self::Attend => "attend",
            Self::IndexPositions => "index_positions",
            Self::ScanRuns => "scan_runs",
            Self::AttentionByQueries => "attention_by_queries",
            Self::AttentionByKeys => "attention_by_keys",
            Self::ScanByFeatures => "scan_by_features",
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Format {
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
    Mxfp4Blocks,
}

/// What a [`Step`] computes. `a`, `b` and `c` are its inputs' rows, `x` and `y` its factors, and `n` its sizes.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    /// `x`.
    Fill,
    /// `a * x`.
    Scale,
    /// `a * b * x`, where `b` repeats along a row that is longer.
    Multiply,
    /// `a / x`.
    Divide,
    /// `a + b * x`.
    AddScaled,
    /// `a`, clamped to within `x` of 0.
    Clamp,
    /// `x * tanh(a / x)`.
    SoftCap,
    Sigmoid,
    /// `activation(a) * b`, where `n` has the activation.
    Gate,
    SquaredRelu,
    /// gpt-oss's activation of the pairs in `a`, with `x` as alpha and `y` as the limit.
    ClampedGate,
    /// `a`, or 0 where `b` is further than `x` from 0.
    ClampAdjoint,
    /// The derivative of [`Self::Gate`] by `a`.
    GateSlope,
    /// The derivative of [`Self::Gate`] by `b`.
    UpSlope,
    SquaredReluSlope,
    ClampedSlope,
    /// `a * c * b`, where each value of `a` serves `n` columns, and `c` is one weight.
    ThroughActivation,
    /// Copies columns of `a`. `n` has the period and the first column in `a`, the same in the output, the number of
    /// columns in a period, and the number of periods.
    CopyColumns,
    /// The table has a destination and a source for each row. A null source stands for zeros.
    CopyRows,
    /// The rows of the table's [`Weights`] that the tokens in `a` name, times `x`.
    Embed,
    /// Adds up the rows at the table's addresses, from the row's own bound in `a` to the next row's.
    Accumulate,
    /// Normalises runs of `a` with the epsilon `x`, the weight `b` and the bias `c`. `n` has the runs' size, and
    /// whether the weight is zero-centred.
    Norm,
    /// Rotates `a` by the cosines and sines in `b`, forwards if `x` is 1 and backwards if it is -1. `n` has the heads'
    /// size, and whether neighbours pair.
    Rotate,
    /// Stores the keys `a` and the values `b`, whose size is `n`. The table has each row's page and its place in it.
    Store,
    /// Takes the gradient `a`, the norm's input `b` and its weight `c`.
    NormAdjoint,
    /// `(a · b) * c * (1 - c)`.
    SharedGateAdjoint,
    /// Multiplies `a` by each expert's output. The table has their addresses and experts, between the bounds in `b`
    /// that belong to the row among `n`.
    GatesAdjoint,
    /// The features of the table's [`Scan`], from the windows in `a`.
    Features,
    SumScanParts,
    /// Takes the gradient `a`, the features `b` and the windows `c`.
    FeaturesAdjoint,
    /// Takes the gradient `a`, of which it also reads the next rows, and the slots `b`.
    ConvolutionAdjoint,
    /// 1 if `a` holds a NaN or an infinity, and otherwise 0.
    FindNonFinite,
    /// The [`Figures`] of the logits `a` for the gold tokens in `b`.
    Predict,
    /// The mean of `a - b` in f64, under the softmax of `a`, whose logarithmic totals are in `c`.
    Lead,
}

macro_rules! records {
    ($($(#[$about:meta])* $name:ident { $($(#[$meaning:meta])* $field:ident: $kind:ty,)* })*) => {$(
        $(#[$about])*
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub(super) struct $name {
            $($(#[$meaning])* pub $field: $kind,)*
        }
    )*};
}

records! {
    /// A dense matrix of four-byte values.
    View {
        values: Address,
        rows: u32,
        width: u32,
    }

    /// Consecutive rows of weights in their stored format.
    Weights {
        codes: Address,
        /// The scales and zero points begin `first_row` rows earlier than the codes.
        scales: Address,
        zero_points: Address,
        format: u32,
        scale_format: u32,
        width: u32,
        row_bytes: u32,
        first_row: u32,
        /// The number of rows in each matrix of a stack, and the size of the blocks that share a scale.
        matrix_rows: u32,
        block_rows: u32,
        block_columns: u32,
        /// These are the factors of a whole NVFP4 tensor.
        multiplier: f32,
        divisor: f32,
    }

    Product {
        weights: Weights,
        input: Address,
        /// The input's row for each row of the output, or null if they are the same.
        gather: Address,
        output: Address,
        bias: Address,
        /// A factor for each row of the output, or null.
        row_scales: Address,
        input_stride: u32,
        output_stride: u32,
        rows: u32,
        weight_rows: u32,
        /// Whether the inputs and the outputs are rounded to bf16.
        rounds: u32,
        /// The first block of the launch that works on this product.
        first_block: u32,
    }

    Step {
        output: View,
        inputs: [View; 3],
        table: Address,
        operation: u32,
        rounds: u32,
        sizes: [u32; 6],
        factors: [f32; 2],
    }

    Slot {
        cache: u32,
        position: u32,
        first_seen: u32,
        /// The end of the row's item. Only the backward pass, whose items are whole, reads it.
        item_length: u32,
    }

    Attention {
        queries: View,
        keys: View,
        values: View,
        output: View,
        slots: Address,
        /// For each cache, the index of its first page in this same table. The pages' addresses follow.
        pages: Address,
        sinks: Address,
        /// An indexer's weight for each row and head.
        head_weights: Address,
        /// For each row, `pick_words` words with a bit for each position that it may see, or null if it sees all.
        picks: Address,
        query_heads: u32,
        key_heads: u32,
        size: u32,
        value_size: u32,
        pick_words: u32,
        rounds: u32,
        scale: f32,
        unused: u32,
    }

    AttentionAdjoint {
        forward: Attention,
        gradient: View,
        by_queries: View,
        by_keys: View,
        by_values: View,
        /// These two are scratch space: three values for each query, and a key and a value for each key head.
        statistics: View,
        parts: View,
    }

    /// A scan's shape and small weights, as the CPU's `Scanner` has them.
    Scan {
        taps: Address,
        bias: Address,
        rates: Address,
        dt_bias: Address,
        skip: Address,
        heads: u32,
        groups: u32,
        head_strides: [u32; 2],
        key_size: u32,
        value_size: u32,
        tap_count: u32,
        channels: u32,
        starts: [u32; 3],
        corrects: u32,
        step_limits: [f32; 2],
    }

    /// Where one token of a scan writes. A replayed token has no output, and a branch no state.
    Turn {
        output: Address,
        state: Address,
    }

    /// Consecutive turns that begin from one state, which is null for zeros. In the adjoint it is an item with its
    /// scratch space.
    Run {
        state: Address,
        first_turn: u32,
        turns: u32,
    }

    ScanRuns {
        scan: Address,
        features: View,
        turns: Address,
        runs: Address,
        rounds: u32,
        unused: u32,
    }

    ScanAdjoint {
        scan: Address,
        features: View,
        gradient: View,
        parts: View,
        items: Address,
    }

    Figures {
        /// The sum of `e^(logit - largest)`.
        total: f64,
        argmax: u32,
        largest: f32,
        gold: f32,
        /// The largest logit other than the gold token's.
        rival: f32,
    }
}
