//! A model as llama.cpp stores it: one GGUF file, or a numbered series of them.

mod header;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;

pub(crate) use header::Entry;
pub use header::Header;
pub(crate) use writer::{Edit, Tensor, write};

use super::DOWNLOAD_AGAIN;
use super::blocks::Quantisation;
use super::mapping::{Mapping, WeightFiles};
use super::shards::{Shards, Stored};
use super::tensor::Span;

pub(crate) const DESCRIBED_BY: &str = "the file's metadata";

/// The names of all parts if `name` is one of a series, and else just `name`.
pub fn part_names(name: &str) -> Vec<String> {
    let series = || {
        let (start, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
        let last = count.parse::<u32>().ok().filter(|&last| last > 0 && is_number(number) && is_number(count))?;
        Some((1..=last).map(|number| format!("{stem}-{number:05}-of-{count}.gguf")).collect())
    };
    series().unwrap_or_else(|| vec![name.to_owned()])
}

fn part_paths(path: &Path) -> Vec<PathBuf> {
    match path.file_name().and_then(|name| name.to_str()) {
        Some(name) => part_names(name).iter().map(|name| path.with_file_name(name)).collect(),
        None => vec![path.to_owned()],
    }
}

/// Joins the headers of a series into one, with the first part's metadata and the tensors of all parts.
pub(crate) fn join(mut headers: Vec<Header>) -> Result<Header> {
    let (found, mut first) = (headers.len(), headers.remove(0));
    let stated = first.metadata.optional::<usize>("split.count")?.unwrap_or(1).max(1);
    ensure!(stated == found, "it is one of {stated} parts, whose names must end as in -00001-of-{stated:05}.gguf");
    first.tensors.extend(headers.into_iter().flat_map(|header| header.tensors));
    Ok(first)
}

/// Maps a GGUF file or series, and reads only the headers.
pub(crate) fn open(path: &Path) -> Result<(Header, Shards)> {
    let (mut headers, mut tensors, mut files) = (Vec::new(), BTreeMap::<String, Stored>::new(), WeightFiles::default());
    for part in part_paths(path) {
        let (mapping, file) = (Mapping::open(&part)?, part.file_name().unwrap_or_default().to_string_lossy());
        let mut read = || {
            let header = Header::read(&mapping[..])?;
            let mut offset = 0;
            for entry in &header.tensors {
                let stored = locate(entry, &file, &mapping, header.data_start, offset)?;
                offset += stored.values().len().next_multiple_of(header.alignment);
                ensure!(tensors.insert(entry.name.clone(), stored).is_none(), "tensor {} is there twice", entry.name);
            }
            Ok(header)
        };
        headers.push(read().with_context(|| part.display().to_string())?);
        files.0.push(mapping);
    }
    let header = join(headers).with_context(|| path.display().to_string())?;
    Ok((header, Shards { tensors, files, towers: Default::default(), described_by: DESCRIBED_BY }))
}

/// Finds a tensor in the mapped file. It must begin at `offset`, where the tensor before it ends.
fn locate(entry: &Entry, file: &str, mapping: &Arc<Mapping>, data_start: usize, offset: usize) -> Result<Stored> {
    let Entry { name, shape, .. } = entry;
    let (dtype, quantisation) = entry.storage()?;
    let (weights, bytes) = quantisation.map_or((1, dtype.bitsize() / 8), Quantisation::block);
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    let is_sound = entry.offset == offset as u64 && shape[shape.len() - 1].is_multiple_of(weights);
    let end = count
        .filter(|_| is_sound)
        .and_then(|count| (count / weights).checked_mul(bytes)?.checked_add(data_start + offset));
    let end = end.with_context(|| format!("the header is damaged at tensor {name}: {DOWNLOAD_AGAIN}"))?;
    ensure!(end <= mapping.len(), "truncated at {} bytes, within tensor {name}: {DOWNLOAD_AGAIN}", mapping.len());
    let span = Span { mapping: mapping.clone(), bytes: data_start + offset..end };
    Ok(Stored { file: file.to_owned(), span, dtype, quantisation, shape: shape.clone() })
}

impl Entry {
    /// Returns the tensor's element type and block format. A quantised tensor has the type U8.
    pub fn storage(&self) -> Result<(Dtype, Option<Quantisation>)> {
        if let Some(&(quantisation, _)) = Quantisation::ALL.iter().find(|&&(_, id)| id == self.type_id) {
            return Ok((Dtype::U8, Some(quantisation)));
        }
        let refused = match self.type_id {
            0 => return Ok((Dtype::F32, None)),
            1 => return Ok((Dtype::F16, None)),
            30 => return Ok((Dtype::BF16, None)),
            16 | 17 | 22 => "of an IQ2 type".into(),
            18 | 21 => "of an IQ3 type".into(),
            19 | 29 => "of an IQ1 type".into(),
            other => format!("of type {other}"),
        };
        let known = Quantisation::ALL.map(|(quantisation, _)| format!("{quantisation:?}")).join(", ");
        bail!("tensor {} is {refused}, but as GGUF kengine reads only F32, F16, BF16, {known}", self.name)
    }
}
