//! A log in vllm.cpp's lines, each forward behind a line of ours that says where it stands.

use std::collections::BTreeMap;
use std::fmt::Write;

use kengine_probe::{ByteStream, OptionKind, OptionSpec, Pass, Result, Row, Setup, Value, open_stream};

#[derive(Default)]
struct Forward {
    prompt_length: u32,
    first_position: Option<u32>,
    /// A batch mixes passes, so a forward's lines wait until it is whole.
    lines: String,
}

pub struct StageLog {
    stream: ByteStream,
    /// By pass.
    forwards: BTreeMap<u32, Forward>,
}

impl StageLog {
    pub fn option() -> OptionSpec {
        OptionSpec::new("vllm", OptionKind::Boolean, "Also write vllm.cpp's stage lines, to vllm.log")
            .fallback(Value::Boolean(false))
    }

    pub fn open(setup: &Setup) -> Result<Option<Self>> {
        if !setup.option::<bool>("vllm")? {
            return Ok(None);
        }
        setup.subscribe_passes()?;
        Ok(Some(Self { stream: open_stream("vllm.log")?, forwards: BTreeMap::new() }))
    }

    pub fn begin_pass(&mut self, pass: &Pass) {
        self.forwards.insert(pass.index(), Forward { prompt_length: pass.prompt_length(), ..Forward::default() });
    }

    pub fn end_pass(&mut self, pass: &Pass) {
        self.stream.append_text(&self.forwards.remove(&pass.index()).unwrap_or_default().lines);
    }

    /// `rows` are a whole stretch.
    pub fn add(&mut self, rows: &[Row], layer: i64, line: &str) {
        let Row { pass, item, position, .. } = rows[0];
        let Forward { prompt_length, first_position, lines } = self.forwards.entry(pass).or_default();
        if first_position.replace(position) != Some(position) {
            self.stream.append_text(lines);
            let count = rows.len();
            *lines = format!("[KENGINE] item={item} position={position} rows={count} prompt_length={prompt_length}\n");
        }
        // Writing to a string cannot fail.
        let _ = writeln!(lines, "[STAGE][CPU] L{layer} {line}");
    }
}

/// Each as C's `%.6f`.
pub fn decimals<T: Copy + Into<f64>>(values: &[T], separator: &str) -> String {
    values.iter().map(|&value| format!("{:.6}", value.into()).to_lowercase()).collect::<Vec<_>>().join(separator)
}
