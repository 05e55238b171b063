//! A tensor as it lies in a memory-mapped file.

use std::ops::Range;
use std::sync::Arc;

use super::blocks::{BlockRows, Quantisation};
use super::fp8::{Blocks, Fp8Rows};
use super::mapping::Mapping;
use super::mxfp4::Mxfp4Rows;
use super::nibbles::{NibbleKind, NibbleLayout, NibbleRows};
use super::{Encoding, StoredRows, WeightRows};

#[derive(Clone, Debug)]
pub(super) struct Span {
    pub mapping: Arc<Mapping>,
    pub bytes: Range<usize>,
}

impl Span {
    pub fn bytes(&self) -> &[u8] {
        &self.mapping[self.bytes.clone()]
    }

    /// While `scattered` is set, touching a page of the file reads no others ahead.
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub fn expect_scattered_reads(&self, scattered: bool) {
        // The advice is only a hint, so a refusal costs nothing but time.
        #[cfg(unix)]
        let _ = self.mapping.advise(if scattered { memmap2::Advice::Random } else { memmap2::Advice::Normal });
    }
}

#[derive(Clone, Debug)]
pub(super) enum Format {
    Plain(Encoding),
    Fp8 { blocks: Blocks, scales: Span, scale_encoding: Encoding },
    Mxfp4 { scales: Span },
    Nibbles { layout: NibbleLayout, scales: Span, zero_points: Option<Span> },
    Blocks(Quantisation),
}

/// A tensor of a checkpoint, seen as a matrix whose rows run along its last dimension.
#[derive(Clone, Debug)]
pub(crate) struct MappedTensor {
    pub name: String,
    pub(super) span: Span,
    pub(super) format: Format,
    pub(super) width: usize,
}

impl MappedTensor {
    pub fn all(&self) -> StoredRows<'_> {
        let (bytes, width) = (self.span.bytes(), self.width);
        match self.format {
            Format::Plain(encoding) => StoredRows::Plain(WeightRows { bytes, encoding, width }),
            Format::Blocks(quantisation) => StoredRows::Blocks(BlockRows { bytes, quantisation, width }),
            Format::Mxfp4 { ref scales } => {
                StoredRows::Mxfp4(Mxfp4Rows { codes: bytes, scales: scales.bytes(), width })
            }
            Format::Nibbles { layout, ref scales, ref zero_points } => {
                let (scales, zero_points) = (scales.bytes(), zero_points.as_ref().map(Span::bytes));
                StoredRows::Nibbles(NibbleRows { codes: bytes, width, layout, first_row: 0, scales, zero_points })
            }
            Format::Fp8 { blocks, ref scales, scale_encoding } => {
                let scales = WeightRows {
                    bytes: scales.bytes(),
                    encoding: scale_encoding,
                    width: width.div_ceil(blocks.size[1]),
                };
                StoredRows::Fp8(Fp8Rows { codes: bytes, width, first_row: 0, blocks, scales })
            }
        }
    }

    pub fn format_name(&self) -> String {
        match self.format {
            Format::Plain(encoding) => format!("{encoding:?}").to_uppercase(),
            Format::Fp8 { .. } => "FP8".into(),
            Format::Mxfp4 { .. } => "MXFP4".into(),
            Format::Nibbles { layout: NibbleLayout { kind: NibbleKind::Int4(_), .. }, .. } => "INT4".into(),
            Format::Nibbles { .. } => "NVFP4".into(),
            Format::Blocks(quantisation) => format!("{quantisation:?}"),
        }
    }

    /// Asks the system to start reading these rows from the disk.
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub fn prefetch(&self, rows: Range<usize>) {
        let bytes = self.all().slice(rows).bytes();
        // The advice is only a hint, so a refusal costs nothing but time.
        #[cfg(unix)]
        let _ = self.span.mapping.advise_range(
            memmap2::Advice::WillNeed,
            bytes.as_ptr().addr() - self.span.mapping.as_ptr().addr(),
            bytes.len(),
        );
    }
}
