//! The file of `llama-perplexity --kl-divergence-base`: chunks of tokens, and 16-bit log-probabilities for the second
//! half of each.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;

use crate::log_probs::row_bytes;
use crate::series::{Series, Store};
use crate::stage_id::LOG_PROBS;
use crate::{Run, Source, Trace, Walk};

pub(crate) const MAGIC: &[u8; 8] = b"_logits_";
const HEADER_BYTES: usize = MAGIC.len() + 3 * size_of::<i32>();
const MAX_TOKENS: usize = 1 << 26;

pub fn write_header(file: &mut dyn Write, [length, vocabulary, chunks]: [usize; 3]) -> io::Result<()> {
    file.write_all(MAGIC)?;
    [length, vocabulary, chunks].into_iter().try_for_each(|size| file.write_all(&(size as u32).to_le_bytes()))
}

pub(crate) fn read(mut file: File) -> Result<Run> {
    const CUT: &str = "it is cut short";
    let mut header = [[0; 4]; HEADER_BYTES / 4];
    file.read_exact(header.as_flattened_mut()).context(CUT)?;
    let [_, _, length, vocabulary, chunks] = header.map(|size| u32::from_le_bytes(size) as usize);
    ensure!(length > 2 && (1..=1 << 22).contains(&vocabulary) && chunks > 0, "its header is damaged");
    ensure!(
        length * chunks <= MAX_TOKENS,
        "it claims {chunks} chunks of {length} tokens, past the limit of {MAX_TOKENS}"
    );
    let (first, start) = (length / 2, HEADER_BYTES + length * chunks * size_of::<u32>());
    let chunk_bytes = (length - 1 - first) * row_bytes(vocabulary);
    let (size, expected) = (file.metadata()?.len(), (start + chunks * chunk_bytes) as u64);
    ensure!(size >= expected, "{CUT}, at {size} of {expected} bytes");
    ensure!(size == expected, "it has {size} bytes, but its header accounts for {expected}");
    let mut tokens = vec![[0; 4]; length * chunks];
    file.read_exact(tokens.as_flattened_mut()).context(CUT)?;

    let (mut run, file) = (Run::new(Source::KlBase), Arc::new(Mutex::new(file)));
    let positions = Arc::new(Vec::from_iter(first as u32..length as u32 - 1));
    for (item, chunk) in tokens.chunks(length).enumerate() {
        let tokens = chunk.iter().copied().map(u32::from_le_bytes).collect();
        run.walks.insert(item, Walk::given(tokens, first + 1, vocabulary)?);
        let store = Store::KlBase(file.clone(), (start + item * chunk_bytes) as u64);
        let series = Series {
            name: LOG_PROBS.into(),
            positions: positions.clone(),
            width: vocabulary,
            dtype: Dtype::F32,
            store,
        };
        run.held().insert(item, Arc::new(Trace::of_one(series)));
    }
    run.shape.vocab_size = Some(vocabulary);
    Ok(run)
}
