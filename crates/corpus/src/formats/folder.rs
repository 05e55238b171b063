//! A folder of text files, in the order of their paths.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kengine_base::setting::{INPUT, INPUT_FORMAT};
use kengine_store::files_under;

use super::{InputFormat, Record, Sink, format_of_name};

/// Files that file managers leave behind. They are skipped, as is any name that begins with a dot.
const LITTER: [&str; 3] = ["Thumbs.db", "desktop.ini", "__MACOSX"];

pub(crate) fn read(root: &Path, sink: &mut Sink) -> Result<()> {
    let is_text = |format: Option<InputFormat>| matches!(format, None | Some(InputFormat::Text | InputFormat::Lines));
    ensure!(is_text(sink.reading.format), "{} is a folder, so {INPUT_FORMAT} must be text or lines", sink.name);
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
            "{} is a folder, whose files must be plain text, but {name} holds a table: give that as {INPUT}",
            sink.name
        );
        let mut take = |mut record: Record| {
            record.fields.insert("file".into(), relative.clone().into());
            record.fields.extend(relative.rsplit_once('/').map(|(folder, _)| ("folder".into(), folder.into())));
            (sink.take)(record)
        };
        let file = File::open(&whole).with_context(|| format!("cannot open {name}"))?;
        let mut of_file = Sink { reading: sink.reading, notes: sink.notes, name, take: &mut take };
        super::read(Box::new(file), InputFormat::Text, &mut of_file)?;
    }
    Ok(())
}
