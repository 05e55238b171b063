//! vLLM's `routed_experts`: an array of integers, [tokens, layers, k].

use std::io::{BufReader, Read};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::POSITIONS;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use crate::held::{At, Held, NO_EXPERT, check_size};
use crate::positions::{MAX_POSITION, Mapping, Positions};
use crate::stage_id::{EXPERTS, in_layer};
use crate::{Basis, Hints, Run, Source, Trace};

/// The same limit on the header's length as numpy has.
const MAX_HEADER_BYTES: u64 = 10_000;

pub(crate) fn read(reader: impl Read, hints: Hints) -> Result<Run> {
    let mut reader = BufReader::new(reader);
    let header = read_header(&mut reader)?;
    let &[tokens, layers, top_k] = header.shape() else {
        bail!("its shape is {:?}, and not [tokens, layers, k]", header.shape());
    };
    ensure!(tokens.min(layers).min(top_k) > 0, "it holds no rows to compare");
    ensure!(
        tokens < MAX_POSITION.into() && layers.max(top_k) <= 4096,
        "its shape {:?} is past all limits",
        header.shape()
    );
    let [tokens, layers, top_k] = [tokens, layers, top_k].map(|side| side as usize);
    // The ids are held twice for a while.
    check_size(tokens * layers * (top_k * 2 * size_of::<i16>()))?;
    let ids = read_ids(reader, &header, tokens * layers * top_k)?;

    let mut placer = hints.positions.unwrap_or(&Positions::from_zero()).placer();
    let (first, rows) = placer.place(Some(tokens as u32))?.with_context(|| format!("{POSITIONS} skips all of it"))?;
    placer.finish()?;
    let strides = if header.order() == Order::C { [layers * top_k, top_k, 1] } else { [1, tokens, tokens * layers] };
    let mut held = Held::default();
    for (token, layer) in (0..tokens).flat_map(|token| (0..layers).map(move |layer| (token, layer))) {
        let row: Vec<i16> =
            (0..top_k).map(|slot| ids[token * strides[0] + layer * strides[1] + slot * strides[2]]).collect();
        // No router gives one expert two slots, so such a row was never filled in.
        let is_blank = row.iter().all(|&id| id == NO_EXPERT) || (top_k > 1 && row.iter().all(|&id| id == 0));
        if !is_blank {
            held.push_experts(At { position: first.position + token as u32, ..first }, layer, &row)?;
        }
    }

    let mut mapping = Mapping::default();
    mapping.add(Some((first, rows)));
    let basis = if hints.positions.is_some() { Basis::User } else { Basis::Custom };
    let mut run =
        Run { basis, mapping: mapping.describe(), stacked_layers: Some(layers), ..Run::new(Source::RoutedExperts) };
    held.finish(&mut run)?;
    Ok(run)
}

/// Reads the header after bounding its length and nesting, because the library would allocate whatever length the file
/// claims.
fn read_header(reader: &mut impl Read) -> Result<NpyHeader> {
    const DAMAGED: &str = "its .npy header is damaged";
    let mut start = [0; 12];
    reader.read_exact(&mut start).context(DAMAGED)?;
    let (length, used) = match start {
        [.., 1, _, low, high, _, _] => (u64::from(u16::from_le_bytes([low, high])), 2),
        [.., a, b, c, d] => (u32::from_le_bytes([a, b, c, d]).into(), 0),
    };
    ensure!((used..=MAX_HEADER_BYTES).contains(&length), DAMAGED);
    let mut bytes = start.to_vec();
    reader.take(length - used).read_to_end(&mut bytes).context(DAMAGED)?;
    let openings = bytes[start.len()..].iter().filter(|byte| b"([{".contains(byte)).count();
    ensure!(openings <= 4, "it is not a plain array of integers");
    NpyHeader::from_reader(&bytes[..]).context(DAMAGED)
}

fn read_ids(mut reader: impl Read, header: &NpyHeader, count: usize) -> Result<Vec<i16>> {
    let DType::Plain(kind) = header.dtype() else { bail!("it is not a plain array of integers") };
    let (size, is_signed) = (kind.size_field() as usize, kind.type_char() == TypeChar::Int);
    ensure!(
        (is_signed || kind.type_char() == TypeChar::Uint) && (1..=8).contains(&size),
        "its type is {kind}, and not an integer"
    );
    let mut id = || {
        let mut bytes = [0; 16];
        reader.read_exact(&mut bytes[..size]).context("it is cut short")?;
        if kind.endianness() == Endianness::Big {
            bytes[..size].reverse();
        }
        let unused_bits = if is_signed { 128 - 8 * size } else { 0 };
        let id = i128::from_le_bytes(bytes) << unused_bits >> unused_bits;
        i16::try_from(id).ok().filter(|&id| id >= NO_EXPERT).with_context(|| format!("{id} is no expert's id"))
    };
    (0..count).map(|_| id()).collect()
}

impl Run {
    /// The number of layers in a `.npy` array, until [`Run::number_layers`] has numbered them.
    pub fn stacked_layers(&self) -> Option<usize> {
        self.stacked_layers
    }

    /// Maps a `.npy` array's layers to those of a model with `layers` layers, of which `expert_layers` have experts.
    pub fn number_layers(&mut self, layers: usize, expert_layers: &[usize]) -> Result<()> {
        let Some(stacked) = self.stacked_layers.take() else { return Ok(()) };
        let (name, counts_dense) = (self.name.clone(), stacked != expert_layers.len());
        ensure!(
            !counts_dense || stacked == layers,
            "different shapes: {name} has {stacked} layers, but the model has {layers}, of which {} have experts",
            expert_layers.len()
        );
        for trace in self.held().values_mut() {
            let mut numbered = Trace::default();
            for index in trace.expert_layers() {
                let (layer, key) = (if counts_dense { index } else { expert_layers[index] }, in_layer(index, EXPERTS));
                if expert_layers.contains(&layer) {
                    numbered.entries.insert(in_layer(layer, EXPERTS), trace.entries[&key].clone());
                } else if let Some(ids) = trace.series(&key)? {
                    let is_zero = ids.read(0..ids.positions.len())?.iter().all(|&id| id == 0.0);
                    ensure!(is_zero, "different shapes: {name} has experts in layer {layer}, which is dense");
                }
            }
            *trace = Arc::new(numbered);
        }
        let first = if counts_dense { 0 } else { expert_layers[0] };
        self.mapping.push(format!("its first layer is layer {first}"));
        Ok(())
    }
}
