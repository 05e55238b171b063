//! All the tensors of one item.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::{Metadata, TensorInfo};

use crate::series::{Series, Store};
use crate::stage_id::{EXPERTS, LOG_PROBS, SCORES, SPAN, StageId, WEIGHTS, split_layer};

/// The folders of the probes that write a recording's tensors. Any tensor may be in either.
const FOLDERS: [&str; 2] = ["stage-dump", "route-dump"];
const POSITIONS: &str = "positions";
const DIGEST_PARTS: [&str; 3] = [".hash", ".digest", ".span"];
const MAX_HEADER_BYTES: u64 = 16 << 20;

/// The limit on both the number of rows and the width of a tensor.
const MAX_SIDE: usize = 1 << 22;

#[derive(Clone)]
pub(crate) enum Entry {
    /// A tensor in a safetensors file, with the byte offset at which the file's data starts.
    Stored(Arc<PathBuf>, u64, TensorInfo),
    Held(Series),
}

#[derive(Clone, Default)]
pub struct Trace {
    pub(crate) entries: BTreeMap<String, Entry>,
    /// The item's number of tokens, which bounds the rows' positions. Only a run folder's traces have it.
    length: Option<usize>,
}

impl Trace {
    pub fn of_folder(folder: &Path, item: usize, length: usize) -> Result<Self> {
        let mut trace = Self { length: Some(length), ..Self::default() };
        for part in FOLDERS.map(|part| folder.join(part)).iter().filter(|part| part.is_dir()) {
            let path = part.join(format!("pass-{item}.safetensors"));
            trace.add_file(Arc::new(path.clone())).with_context(|| path.display().to_string())?;
        }
        Ok(trace)
    }

    pub(crate) fn of_one(series: Series) -> Self {
        Self { entries: [(series.name.clone(), Entry::Held(series))].into(), length: None }
    }

    fn add_file(&mut self, path: Arc<PathBuf>) -> Result<()> {
        const CUT: &str = "it is cut short, or no safetensors file";
        let (mut file, mut length) = (File::open(&*path).context("cannot open it")?, [0; 8]);
        file.read_exact(&mut length).ok().context(CUT)?;
        let (length, size) = (u64::from_le_bytes(length), file.metadata()?.len());
        ensure!(length < size, CUT);
        ensure!(length <= MAX_HEADER_BYTES, "its header is larger than the limit of {} MiB", MAX_HEADER_BYTES >> 20);
        let mut header = vec![0; length as usize];
        file.read_exact(&mut header).ok().context(CUT)?;
        let header: Metadata = serde_json::from_slice(&header).context("its header is damaged")?;
        ensure!((header.data_len() as u64).checked_add(8 + length) == Some(size), CUT);

        let tensors = header.tensors();
        let stored = |info: &TensorInfo| Entry::Stored(path.clone(), 8 + length, info.clone());
        for (name, info) in tensors.iter().filter(|(name, _)| *name != POSITIONS) {
            let is_new = self.entries.insert(name.clone(), stored(info)).is_none();
            ensure!(is_new || name.ends_with(POSITIONS), "the recording has {name} twice");
            let own = format!("{}.{POSITIONS}", without_digest_part(name));
            if let Some(shared) =
                tensors.get(POSITIONS).filter(|_| !name.ends_with(POSITIONS) && !tensors.contains_key(&own))
            {
                self.entries.insert(own, stored(shared));
            }
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The stages that the trace holds, whether as whole tensors or as digests.
    pub fn stage_ids(&self) -> BTreeSet<StageId> {
        self.entries.keys().filter_map(|name| StageId::named(without_digest_part(name))).collect()
    }

    pub fn expert_layers(&self) -> BTreeSet<usize> {
        let layers = self.entries.keys().filter_map(|name| split_layer(name));
        layers.filter(|&(_, name)| name == EXPERTS).map(|(layer, _)| layer).collect()
    }

    /// The tensors that the format does not define.
    pub fn unknown(&self) -> impl Iterator<Item = &str> {
        let is_route =
            |name: &str| split_layer(name).is_some_and(|(_, name)| [EXPERTS, WEIGHTS, SCORES].contains(&name));
        let names = self.entries.keys().map(|name| without_digest_part(name));
        names.filter(move |name| {
            !name.ends_with(POSITIONS) && !is_route(name) && *name != LOG_PROBS && StageId::named(name).is_none()
        })
    }

    pub fn spans(&self, stage_id: StageId) -> Result<Option<Series>> {
        let name = format!("{}.{SPAN}", stage_id.tensor());
        // Only a stage log has spans, so a run folder's tensor of that name is something else.
        if self.length.is_some() { Ok(None) } else { self.series(&name) }
    }

    pub fn series(&self, name: &str) -> Result<Option<Series>> {
        let Some((mut series, rows)) = self.unplaced(name)? else { return Ok(None) };
        let Some(length) = self.length else { return Ok(Some(series)) };
        let title = &series.name;
        let Some((positions, count)) = self.unplaced(&format!("{}.{POSITIONS}", without_digest_part(name)))? else {
            bail!("{title} has no positions");
        };
        ensure!((count, positions.width) == (rows, 1), "{title} has {rows} rows, but not as many positions");
        let positions = positions.read_wide(0..rows)?;
        if let Some(position) = positions.iter().find(|at| at.fract() != 0.0 || !(0.0..length as f64).contains(at)) {
            bail!("{title} has a row at position {position}, but the item's tokens are at 0 to {}", length - 1);
        }
        ensure!(positions.is_sorted_by(|a, b| a < b), "the positions of {title} do not ascend");
        series.positions = Arc::new(positions.into_iter().map(|position| position as u32).collect());
        Ok(Some(series))
    }

    /// Opens a tensor without reading its positions. Also returns its number of rows.
    fn unplaced(&self, name: &str) -> Result<Option<(Series, usize)>> {
        let (path, data, info) = match self.entries.get(name) {
            None => return Ok(None),
            Some(Entry::Held(series)) => return Ok(Some((series.clone(), series.positions.len()))),
            Some(Entry::Stored(path, data, info)) => (path, data, info),
        };
        let name = format!("{name} in {}", path.display());
        let (rows, width) = match info.shape[..] {
            [rows] => (rows, 1),
            [rows, width] | [1, rows, width] if width > 0 => (rows, width),
            _ => bail!("{name} has the shape {:?}, and not [rows, width]", info.shape),
        };
        ensure!(rows.max(width) <= MAX_SIDE, "{name} is past the limit of {MAX_SIDE} rows or columns");
        let file = File::open(&**path).with_context(|| format!("cannot open {}", path.display()))?;
        let store = Store::File(Arc::new(file.into()), data + info.data_offsets.0 as u64);
        Ok(Some((Series { name, positions: Arc::default(), width, dtype: info.dtype, store }, rows)))
    }
}

fn without_digest_part(name: &str) -> &str {
    DIGEST_PARTS.iter().find_map(|part| name.strip_suffix(part)).unwrap_or(name)
}
