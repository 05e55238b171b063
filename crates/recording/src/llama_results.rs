//! The file of `llama-results`: a GGUF with a prompt's tokens, and the logits at every position.

use std::fs::File;
use std::io::BufReader;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use kengine_engine::argmax;
use kengine_engine::files::GgufHeader;
use safetensors::Dtype;

use crate::series::{Series, Store};
use crate::{Run, Source, StageId, Trace, Walk};

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";
/// ggml's numbers for the two tensors' types.
const F32: u32 = 0;
const I32: u32 = 26;
const MAX_SIDE: usize = 1 << 22;

pub(crate) fn read(file: File) -> Result<Run> {
    let (header, size) =
        (GgufHeader::read(BufReader::new(&file)).ok().context("it is cut short or damaged")?, file.metadata()?.len());
    // The tool declares the logits' sides in reverse, though the data lies token by token.
    let (Some((&[count], tokens_start)), Some((&[vocabulary, rows], logits_start))) =
        (header.locate("tokens", I32), header.locate("logits", F32))
    else {
        bail!("it is GGUF, but does not have the tokens and logits that llama-results writes");
    };
    ensure!(
        rows == count && [count, vocabulary].iter().all(|side| (1..=MAX_SIDE).contains(side)),
        "its header is damaged"
    );
    let (file, positions) = (Arc::new(Mutex::new(file)), Arc::new(Vec::from_iter(0..count as u32)));
    let series = |name: String, dtype: Dtype, width: usize, start: u64| {
        ensure!(start.saturating_add((4 * count * width) as u64) <= size, "it is cut short, at {size} bytes");
        Ok(Series { name, positions: positions.clone(), width, dtype, store: Store::File(file.clone(), start) })
    };
    let logits = series(StageId::Logits.tensor(), Dtype::F32, vocabulary, logits_start)?;
    let ids = series("tokens".into(), Dtype::U32, 1, tokens_start)?.read_wide(0..count)?;
    // The last position is judged too, so a token must follow it. That token is never fed.
    let last = argmax(&logits.read(count - 1..count)?) as u32;
    let tokens = ids.into_iter().map(|id| id as u32).chain([last]).collect();

    let mut run = Run { engine: Some("llama.cpp".into()), ..Run::new(Source::LlamaResults) };
    run.walks.insert(0, Walk::given(tokens, 1, vocabulary)?);
    run.held().insert(0, Arc::new(Trace::of_one(logits)));
    (run.shape.vocab_size, run.model.name) = (Some(vocabulary), header.text("path_model").map(str::to_owned));
    Ok(run)
}
