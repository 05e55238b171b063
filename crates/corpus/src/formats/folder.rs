//! A folder of text files, in the order of their paths.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kengine_base::setting::{INPUT, INPUT_FORMAT};
use kengine_store::files_under;
use serde_json::Map;

use super::{InputFormat, Sink, format_of_name};

/// Files that file managers leave behind. They are skipped, as is any name that begins with a dot.
const LITTER: [&str; 3] = ["Thumbs.db", "desktop.ini", "__MACOSX"];

pub(crate) fn read(root: &Path, sink: &mut Sink) -> Result<()> {
    let folder = sink.name.clone();
    let is_text = |format: Option<InputFormat>| matches!(format, None | Some(InputFormat::Text | InputFormat::Lines));
    ensure!(is_text(sink.reading.format), "{folder} is a folder, so {INPUT_FORMAT} must be text or lines");
    for path in files_under(root, Path::new(""))? {
        let parts: Vec<_> = path.iter().map(|part| part.to_string_lossy()).collect();
        if parts.iter().any(|part| part.starts_with('.') || LITTER.contains(&&**part)) {
            continue;
        }
        let (whole, relative) = (root.join(&path), parts.join("/"));
        let name = whole.display().to_string();
        ensure!(whole.is_file(), "{name} is no plain file, and links to folders are not followed");
        ensure!(
            sink.reading.format.is_some() || is_text(format_of_name(&name)),
            "{folder} is a folder, whose files must be plain text, but {name} holds a table: give that as {INPUT}"
        );
        let file = File::open(&whole).with_context(|| format!("cannot open {name}"))?;
        (sink.name, sink.labels) = (name, Map::from_iter([("file".into(), relative.clone().into())]));
        sink.labels.extend(relative.rsplit_once('/').map(|(folder, _)| ("folder".into(), folder.into())));
        super::read_file(file, InputFormat::Text, sink)?;
        if !sink.wants_more() {
            break;
        }
    }
    Ok(())
}
