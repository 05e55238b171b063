//! JSON Lines, an array, or objects that each take several lines.

use anyhow::{Result, anyhow, bail, ensure};
use kengine_base::setting::INPUT_FORMAT;
use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value as Json};

use super::{Lines, Sink};

/// The size limit for a JSON document, which unlike JSON Lines is held in memory whole.
const MAX_DOCUMENT_MIB: usize = 512;

pub(super) fn read(lines: &mut Lines, sink: &mut Sink) -> Result<()> {
    let mut next = sink.next_filled(lines)?;
    if let Some(first) = next.take_if(|first| first.starts_with('[') || first == "{") {
        return read_document(first, lines, sink);
    }
    while let Some(line) = next {
        sink.item(sink.at_line(lines.number()), object(&line))?;
        next = sink.next_filled(lines)?;
    }
    Ok(())
}

fn object(line: &str) -> Result<Map<String, Json>> {
    ensure!(
        line.starts_with('{'),
        "expected a JSON object on each line, such as {{\"text\": \"...\"}} ({INPUT_FORMAT} reads others)"
    );
    serde_json::from_str(line)
        .map_err(|error| anyhow!("not valid JSON: {}", error.to_string().replace(" at line 1 column ", " at column ")))
}

fn read_document(first: String, lines: &mut Lines, sink: &mut Sink) -> Result<()> {
    let mut text = "\n".repeat(lines.number() as usize - 1) + &first;
    while let Some(line) = sink.next_line(lines)? {
        text.extend(["\n", &line]);
        ensure!(
            text.len() <= MAX_DOCUMENT_MIB << 20,
            "{} is past the limit of {MAX_DOCUMENT_MIB} MiB: use JSON Lines",
            sink.name
        );
    }
    let values: Result<Vec<&RawValue>, _> =
        if first == "{" { Deserializer::from_str(&text).into_iter().collect() } else { serde_json::from_str(&text) };
    let values = values.map_err(|error| anyhow!("{}: not valid JSON: {error}", sink.at_line(error.line() as u64)))?;
    let (mut line, mut counted) = (1, 0);
    for (index, value) in values.into_iter().enumerate() {
        let start = value.get().as_ptr().addr() - text.as_ptr().addr();
        line += text[std::mem::replace(&mut counted, start)..start].matches('\n').count() as u64;
        sink.item(format!("{} (item {index})", sink.at_line(line)), element(value))?;
    }
    Ok(())
}

fn element(value: &RawValue) -> Result<Map<String, Json>> {
    match serde_json::from_str(value.get())? {
        Json::Object(fields) => Ok(fields),
        text @ Json::String(_) => Ok(Map::from_iter([("text".into(), text)])),
        _ => bail!("expected a JSON object or a string for each item"),
    }
}
