//! Rows of weights in each format.

use std::ops::Range;

use super::blocks::BlockRows;
use super::fp8::Fp8Rows;
use super::mxfp4::Mxfp4Rows;
use super::nibbles::NibbleRows;
use super::plain::{Encoding, WeightRows};
use super::unpacked::{Codes, Decoder, Scalar, Unpacked};

/// Consecutive rows of a tensor, in any format.
#[derive(Clone, Copy, Debug)]
pub(crate) enum StoredRows<'a> {
    Plain(WeightRows<'a>),
    Fp8(Fp8Rows<'a>),
    Mxfp4(Mxfp4Rows<'a>),
    Nibbles(NibbleRows<'a>),
    Blocks(BlockRows<'a>),
}

impl<'a> StoredRows<'a> {
    /// The rows' stored bytes, without the scales that some formats keep in another tensor.
    pub fn bytes(&self) -> &'a [u8] {
        let (Self::Plain(WeightRows { bytes, .. })
        | Self::Blocks(BlockRows { bytes, .. })
        | Self::Fp8(Fp8Rows { codes: bytes, .. })
        | Self::Nibbles(NibbleRows { codes: bytes, .. })
        | Self::Mxfp4(Mxfp4Rows { codes: bytes, .. })) = self;
        bytes
    }

    /// The codes, and then the scales and the zero points of the formats that keep them in other tensors.
    pub fn parts(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let others = match self {
            Self::Plain(_) | Self::Blocks(_) => [None, None],
            Self::Fp8(rows) => [Some(rows.scales.bytes), None],
            Self::Mxfp4(rows) => [Some(rows.scales), None],
            Self::Nibbles(rows) => [Some(rows.scales), rows.zero_points],
        };
        [self.bytes()].into_iter().chain(others.into_iter().flatten())
    }

    pub fn width(&self) -> usize {
        let (Self::Plain(WeightRows { width, .. })
        | Self::Blocks(BlockRows { width, .. })
        | Self::Fp8(Fp8Rows { width, .. })
        | Self::Nibbles(NibbleRows { width, .. })
        | Self::Mxfp4(Mxfp4Rows { width, .. })) = self;
        *width
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Plain(rows) => rows.count(),
            Self::Blocks(rows) => rows.bytes.len() / rows.row_bytes(),
            Self::Fp8(rows) => rows.codes.len() / rows.width,
            Self::Nibbles(rows) => rows.codes.len() / rows.layout.row_bytes,
            Self::Mxfp4(rows) => 2 * rows.codes.len() / rows.width,
        }
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        match self {
            Self::Plain(all) => Self::Plain(all.slice(rows)),
            Self::Blocks(all) => Self::Blocks(all.slice(rows)),
            Self::Fp8(all) => Self::Fp8(all.slice(rows)),
            Self::Nibbles(all) => Self::Nibbles(all.slice(rows)),
            Self::Mxfp4(all) => Self::Mxfp4(all.slice(rows)),
        }
    }

    /// The kind of codes that the rows unpack to, or `None` if they cannot be unpacked.
    pub fn codes(&self) -> Option<Codes> {
        match self {
            Self::Plain(_) => None,
            Self::Fp8(rows) => rows.has_whole_groups().then_some(Codes::Halves),
            Self::Nibbles(rows) => rows.has_whole_groups().then_some(Codes::Bytes),
            Self::Mxfp4(_) => Some(Codes::Bytes),
            Self::Blocks(rows) => Some(rows.quantisation.codes()),
        }
    }

    /// Unpacks one row, which requires that [`Self::codes`] is not `None`. `out` must already be sized for the rows'
    /// width.
    #[inline(always)]
    pub fn unpack(&self, row: usize, decoder: impl Decoder, out: &mut Unpacked) {
        match self {
            Self::Plain(_) => {}
            Self::Fp8(rows) => rows.unpack(row, out),
            Self::Nibbles(rows) => rows.unpack(row, out),
            Self::Mxfp4(rows) => rows.unpack(row, decoder, out),
            Self::Blocks(rows) => rows.unpack(row, decoder, out),
        }
    }

    /// Returns the rows as floats. Quantised rows are dequantised into `room`.
    #[inline(always)]
    pub fn floats<'b>(self, room: &'b mut Vec<[u8; 4]>) -> WeightRows<'b>
    where
        'a: 'b,
    {
        if let Self::Plain(rows) = self {
            return rows;
        }
        room.resize(self.count() * self.width(), [0; 4]);
        if let Self::Fp8(rows) = self {
            rows.widen(room);
        } else if let Self::Nibbles(rows) = self {
            rows.widen(room);
        } else if let Some(codes) = self.codes() {
            self.widen_unpacked(codes, room);
        }
        WeightRows { bytes: room.as_flattened(), encoding: Encoding::F32, width: self.width() }
    }

    fn widen_unpacked(&self, codes: Codes, out: &mut [[u8; 4]]) {
        let mut unpacked = Unpacked::default();
        unpacked.resize(self.width());
        for (row, out) in out.chunks_exact_mut(self.width()).enumerate() {
            self.unpack(row, Scalar, &mut unpacked);
            unpacked.widen(codes, out);
        }
    }

    pub fn to_f32(self) -> Vec<f32> {
        let (mut values, mut room) = (vec![0.0; self.count() * self.width()], Vec::new());
        let floats = self.floats(&mut room);
        floats.encoding.widen(floats.bytes, &mut values);
        values
    }
}
