//! The items as the user gave them, which a run folder keeps for `rerun`.

use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result};
use kengine_store::names::{INPUTS_FOLDER, ITEMS_FILE};
use kengine_store::plain_file;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

/// Reads the items, or none if the user has deleted them. The page then says what it lacks.
pub(crate) fn items(folder: &Path) -> Result<impl Iterator<Item = Result<Json>>> {
    let path = folder.join(INPUTS_FOLDER).join(ITEMS_FILE);
    Ok(path.is_file().then(|| json_lines(&path)).transpose()?.into_iter().flatten())
}

pub(crate) fn json_lines<T: DeserializeOwned>(path: &Path) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
    let failed = format!("cannot read {}", path.display());
    let lines = BufReader::new(plain_file(path).context(failed.clone())?).lines();
    let parse = |line: std::io::Result<String>| anyhow::Ok(serde_json::from_str(line?.trim_start_matches('\u{feff}'))?);
    Ok(lines.map(move |line| parse(line).with_context(|| failed.clone())))
}
