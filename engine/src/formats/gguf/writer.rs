//! Writes one GGUF file from the parts of another, whose bytes are copied as they are.

use std::path::Path;

use anyhow::Result;

use super::{Entry, Header, part_paths};
use crate::formats::mapping::Mapping;

const START: &[u8; 8] = b"GGUF\x03\0\0\0";
const U32: u32 = 4;

/// A tensor's entry, whose offset is ignored, and its data in pieces.
pub(crate) type Tensor<'a> = (Entry, Vec<&'a [u8]>);

/// What becomes of a key of the metadata.
pub(crate) enum Edit {
    Keep,
    Drop,
    Count(usize),
    /// Keeps the first of this many elements of a list, which must all have one size.
    Shorten {
        from: usize,
        to: usize,
    },
}

fn push_text(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend((text.len() as u64).to_le_bytes());
    bytes.extend(text.as_bytes());
}

/// Passes `write` a file with the metadata of `header`, which is that of the model at `source`.
pub(crate) fn write(
    source: &Path,
    header: &Header,
    edit: impl Fn(&str) -> Edit,
    tensors: &[Tensor],
    write: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let (mapping, mut metadata, mut keys) = (Mapping::open(&part_paths(source)[0])?, Vec::new(), 0u64);
    // The parts of a series become one file.
    for (key, span) in header.spans.iter().filter(|(key, _)| !key.starts_with("split.")) {
        match edit(key) {
            Edit::Keep => metadata.extend(&mapping[span.clone()]),
            Edit::Drop => continue,
            Edit::Count(count) => {
                push_text(&mut metadata, key);
                metadata.extend([U32, count as u32].map(u32::to_le_bytes).as_flattened());
            }
            Edit::Shorten { from, to } => {
                // The key and two types come before the list's length.
                let (head, list) = mapping[span.clone()].split_at(size_of::<u64>() + key.len() + 2 * size_of::<u32>());
                let elements = &list[size_of::<u64>()..];
                metadata.extend([head, &(to as u64).to_le_bytes(), &elements[..elements.len() / from * to]].concat());
            }
        }
        keys += 1;
    }
    let mut start = [&START[..], &(tensors.len() as u64).to_le_bytes(), &keys.to_le_bytes(), &metadata].concat();
    let (size, mut offset) = (|pieces: &[&[u8]]| pieces.iter().map(|piece| piece.len()).sum::<usize>(), 0);
    for (Entry { name, shape, type_id, .. }, pieces) in tensors {
        push_text(&mut start, name);
        start.extend((shape.len() as u32).to_le_bytes());
        start.extend(shape.iter().rev().flat_map(|&side| (side as u64).to_le_bytes()));
        start.extend(type_id.to_le_bytes());
        start.extend((offset as u64).to_le_bytes());
        offset += size(pieces).next_multiple_of(header.alignment);
    }
    for pieces in [&[&start[..]][..]].into_iter().chain(tensors.iter().map(|(_, pieces)| &pieces[..])) {
        pieces.iter().try_for_each(|piece| write(piece))?;
        write(&vec![0; size(pieces).next_multiple_of(header.alignment) - size(pieces)])?;
    }
    Ok(())
}
