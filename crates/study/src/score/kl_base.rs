//! Writes a score's log-probabilities as the file that `llama-perplexity --kl-divergence` reads.

use std::path::Path;

use anyhow::{Result, ensure};
use kengine_base::setting::{KL_DIVERGENCE_BASE, LLAMA_PERPLEXITY, SHARD};
use kengine_corpus::Corpus;
use kengine_recording::kl_base::write_header;
use kengine_store::plan::ScorePlan;
use kengine_store::{Guard, OutputFile};

pub(super) fn claim(guard: &Guard, plan: &ScorePlan, path: &Path, force: bool) -> Result<OutputFile> {
    ensure!(plan.input.reading.llama_perplexity, "{KL_DIVERGENCE_BASE} needs {LLAMA_PERPLEXITY}");
    ensure!(plan.shard.is_none(), "{KL_DIVERGENCE_BASE} is one file, and cannot be written by a {SHARD}");
    OutputFile::claim_new(guard, "base file", path, force)
}

/// Writes all that comes before the rows. Every item is a window of the same length.
pub(super) fn begin(file: &mut OutputFile, corpus: &mut Corpus, vocabulary: usize) -> Result<()> {
    let chunks = corpus.len() as usize;
    for item in corpus.items()? {
        let item = item?;
        let tokens = &item.sequences[0].tokens;
        if item.index == 0 {
            file.write(|to| write_header(to, [tokens.len(), vocabulary, chunks]))?;
        }
        file.write(|to| tokens.iter().try_for_each(|token| to.write_all(&token.to_le_bytes())))?;
    }
    Ok(())
}
