//! A checkpoint's weights on the device, in their stored formats.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;

use super::queue::{Queue, Tensor, address_of};
use super::records::{self, Format};
use super::residency::Residency;
use crate::architecture::Linear;
use crate::formats::blocks::Quantisation;
use crate::formats::fp8::Fp8Rows;
use crate::formats::nibbles::NibbleKind;
use crate::formats::{Encoding, MappedTensor, StoredRows, mxfp4};
use crate::inventory::Weight;

/// Rows of weights on the device.
#[derive(Clone)]
pub(super) struct DeviceRows {
    pub record: records::Weights,
    pub count: usize,
    /// The codes, and any scales and zero points.
    pub memory: Arc<[Tensor]>,
}

#[derive(Clone)]
pub(super) struct DeviceLinear {
    pub rows: DeviceRows,
    pub bias: Option<Tensor>,
    pub transposed: bool,
}

impl DeviceLinear {
    pub fn outputs(&self) -> usize {
        if self.transposed { self.rows.record.width as usize } else { self.rows.count }
    }

    /// The projection that is this one's adjoint.
    pub fn reversed(&self) -> Self {
        Self { rows: self.rows.clone(), bias: None, transposed: !self.transposed }
    }
}

fn format_of(encoding: Encoding) -> Format {
    match encoding {
        Encoding::Bf16 => Format::Bf16,
        Encoding::F16 => Format::F16,
        Encoding::F32 => Format::F32,
    }
}

/// Describes `rows` as the kernels need them, without their addresses.
fn describe(rows: StoredRows) -> records::Weights {
    let mut record = records::Weights {
        width: rows.width() as u32,
        row_bytes: (rows.bytes().len() / rows.count()) as u32,
        ..Default::default()
    };
    let format = match rows {
        StoredRows::Plain(rows) => format_of(rows.encoding),
        StoredRows::Fp8(rows) => {
            [record.block_rows, record.block_columns] = rows.blocks.size.map(|size| size as u32);
            (record.first_row, record.matrix_rows) = (rows.first_row as u32, rows.blocks.matrix_rows as u32);
            record.scale_format = format_of(rows.scales.encoding) as u32;
            Format::Fp8
        }
        StoredRows::Mxfp4(_) => {
            record.block_columns = mxfp4::RUN as u32;
            Format::Mxfp4
        }
        StoredRows::Nibbles(rows) => {
            (record.first_row, record.block_columns) = (rows.first_row as u32, rows.layout.group as u32);
            match rows.layout.kind {
                NibbleKind::Int4(encoding) => {
                    record.scale_format = format_of(encoding) as u32;
                    Format::Int4
                }
                NibbleKind::Nvfp4 { multiplier, divisor } => {
                    (record.multiplier, record.divisor) = (multiplier, divisor);
                    Format::Nvfp4
                }
            }
        }
        StoredRows::Blocks(rows) => match rows.quantisation {
            Quantisation::Q4_0 => Format::Q4_0,
            Quantisation::Q4_1 => Format::Q4_1,
            Quantisation::Q5_0 => Format::Q5_0,
            Quantisation::Q5_1 => Format::Q5_1,
            Quantisation::Q8_0 => Format::Q8_0,
            Quantisation::Q4_K => Format::Q4K,
            Quantisation::Q5_K => Format::Q5K,
            Quantisation::Q6_K => Format::Q6K,
            Quantisation::Q2_K => Format::Q2K,
            Quantisation::Q3_K => Format::Q3K,
            Quantisation::IQ4_NL => Format::Iq4Nl,
            Quantisation::IQ4_XS => Format::Iq4Xs,
            Quantisation::MXFP4 => Format::Mxfp4Blocks,
        },
    };
    records::Weights { format: format as u32, ..record }
}

/// The bytes that `rows` use of the scales, in the formats whose rows come with those of their whole tensor.
fn own_scales(rows: StoredRows) -> Option<Range<usize>> {
    let (first, last, row_bytes) = match rows {
        StoredRows::Fp8(Fp8Rows { first_row, blocks, scales, .. }) => {
            let last = blocks.scale_row(first_row + rows.count() - 1);
            (blocks.scale_row(first_row), last, scales.width * scales.encoding.bytes())
        }
        StoredRows::Nibbles(own) => {
            let bytes = if let NibbleKind::Int4(encoding) = own.layout.kind { encoding.bytes() } else { 1 };
            (own.first_row, own.first_row + rows.count() - 1, own.groups() * bytes)
        }
        _ => return None,
    };
    Some(first * row_bytes..(last + 1) * row_bytes)
}

impl DeviceRows {
    pub fn upload(queue: &Queue, rows: StoredRows) -> Result<Self> {
        let (mut parts, own_scales) = (Vec::from_iter(rows.parts()), own_scales(rows));
        if let Some(range) = own_scales.clone() {
            parts[1] = &parts[1][range];
        }
        let memory: Arc<[Tensor]> = parts.into_iter().map(|bytes| queue.upload(bytes)).collect::<Result<_>>()?;
        let [codes, scales, zero_points] = [0, 1, 2].map(|part| address_of(memory.get(part)));
        // The kernels count scales from the start of the whole tensor.
        let scales = scales.wrapping_sub(own_scales.map_or(0, |range| range.start as u64));
        Ok(Self {
            record: records::Weights { codes, scales, zero_points, ..describe(rows) },
            count: rows.count(),
            memory,
        })
    }

    fn slice(&self, first: usize, count: usize) -> Self {
        let codes = self.record.codes + first as u64 * u64::from(self.record.row_bytes);
        let record = records::Weights { codes, first_row: self.record.first_row + first as u32, ..self.record };
        Self { record, count, memory: self.memory.clone() }
    }
}

pub(super) struct Weights {
    tensors: Vec<MappedTensor>,
    /// The tensors that stay on the device. The others are uploaded when they are needed.
    resident: Vec<Option<DeviceRows>>,
    /// The small tensors that have been needed as f32, such as the weights of norms.
    widened: Mutex<HashMap<usize, Tensor>>,
}

impl Weights {
    pub fn upload(queue: &Queue, tensors: &[MappedTensor], residency: &Residency) -> Result<Self> {
        // A head that is tied to the embedding has the same name, and is uploaded once.
        let (mut uploaded, mut resident) = (HashMap::new(), Vec::new());
        for (tensor, &stays) in tensors.iter().zip(&residency.stays) {
            let identity = tensor.all().bytes().as_ptr();
            if stays && !uploaded.contains_key(&identity) {
                uploaded.insert(identity, DeviceRows::upload(queue, tensor.all())?);
            }
            resident.push(uploaded.get(&identity).cloned());
        }
        Ok(Self { tensors: tensors.to_vec(), resident, widened: Mutex::default() })
    }

    pub fn rows(&self, queue: &Queue, Weight { tensor, rows }: &Weight) -> Result<DeviceRows> {
        match &self.resident[*tensor] {
            Some(all) => Ok(all.slice(rows.start, rows.len())),
            None => DeviceRows::upload(queue, self.tensors[*tensor].all().slice(rows.clone())),
        }
    }

    pub fn floats(&self, queue: &Queue, Weight { tensor, rows }: &Weight) -> Result<Tensor> {
        let mut widened = self.widened.lock().unwrap_or_else(PoisonError::into_inner);
        if !widened.contains_key(tensor) {
            let all = self.tensors[*tensor].all();
            widened.insert(*tensor, queue.upload_rows(all.count(), &all.to_f32())?);
        }
        Ok(widened[tensor].slice(rows.clone()))
    }

    pub fn optional_floats(&self, queue: &Queue, weight: Option<&Weight>) -> Result<Option<Tensor>> {
        weight.map(|weight| self.floats(queue, weight)).transpose()
    }

    pub fn linear(&self, queue: &Queue, Linear { weight, bias, transposed }: &Linear) -> Result<DeviceLinear> {
        Ok(DeviceLinear {
            rows: self.rows(queue, weight)?,
            bias: self.optional_floats(queue, bias.as_ref())?,
            transposed: *transposed,
        })
    }
}
