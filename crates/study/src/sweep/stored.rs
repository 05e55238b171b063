//! What a sweep leaves for `prune`, whatever the format of its tables: `sweep.json` and `corpus.jsonl`.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kengine_base::hex;
use kengine_corpus::{Corpus, check_token};
use kengine_engine::ModelInfo;
use kengine_host::Pass;
use kengine_store::names::{CORPUS_FILE, SWEEP_FILE};
use kengine_store::plan::Job;
use kengine_store::{RunFolder, RunRecord, Sequence, StoredRun, plain_file};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::CellFigures;

/// The version of both `sweep.json` and `corpus.jsonl`.
const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Contents {
    format_version: u32,
    corpus_sha256: String,
    cells: Vec<CellFigures>,
}

/// Writes the lines of `corpus.jsonl`, and returns their digest.
pub(super) fn write_corpus(corpus: &mut Corpus, to: &mut impl Write) -> Result<String> {
    let mut digest = Sha256::new();
    for item in corpus.items()? {
        let line = serde_json::to_string(item?.true_sequence())? + "\n";
        digest.update(&line);
        to.write_all(line.as_bytes())?;
    }
    to.flush()?;
    Ok(hex(&digest.finalize()))
}

pub(super) fn write(folder: &RunFolder, corpus: &mut Corpus, cells: &[CellFigures]) -> Result<()> {
    let failed = |name: &str| format!("cannot write {}", folder.path().join(name).display());
    let corpus_sha256 =
        write_corpus(corpus, &mut BufWriter::new(folder.file(CORPUS_FILE)?)).with_context(|| failed(CORPUS_FILE))?;
    folder.write_json(SWEEP_FILE, &Contents { format_version: FORMAT_VERSION, corpus_sha256, cells: cells.to_vec() })
}

/// A finished sweep.
pub(crate) struct StoredSweep {
    pub record: RunRecord,
    /// The rows of the table `cells`. A confirmed cell has a second row, after the first rows of all cells.
    pub cells: Vec<CellFigures>,
    pub corpus_sha256: String,
    corpus: PathBuf,
}

impl StoredSweep {
    pub fn open(folder: &Path) -> Result<Self> {
        let record = StoredRun::open_finished(folder, Job::Sweep)?.record;
        ensure!(record.shard.is_none(), "{} is one shard of a sweep: merge them first", folder.display());

        let path = folder.join(SWEEP_FILE);
        let read = || {
            let text = std::io::read_to_string(plain_file(&path)?)?;
            let contents: Contents = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            ensure!(contents.format_version <= FORMAT_VERSION, "a later kengine wrote it");
            Ok(contents)
        };
        let Contents { corpus_sha256, cells, .. } =
            read().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { record, cells, corpus_sha256, corpus: folder.join(CORPUS_FILE) })
    }

    pub fn sequences(&self) -> Result<impl Iterator<Item = Result<Sequence>>> {
        let failed = || format!("cannot read {}", self.corpus.display());
        let lines = BufReader::new(plain_file(&self.corpus).with_context(failed)?).lines();
        let parse =
            |line: std::io::Result<String>| anyhow::Ok(serde_json::from_str(line?.trim_start_matches('\u{feff}'))?);
        Ok(lines.map(move |line| parse(line).with_context(failed)))
    }

    pub fn passes(&self) -> Result<impl Iterator<Item = Result<Pass>>> {
        Ok((0..).zip(self.sequences()?).map(|(index, sequence)| Ok(sequence?.into_pass(index, Vec::new()))))
    }

    /// Fails unless the corpus is the one that was swept. Returns the number of tokens to feed.
    pub fn check_corpus(&self, info: &ModelInfo) -> Result<u64> {
        let altered = || format!("{} is not the corpus that was swept", self.corpus.display());
        let (mut digest, mut fed) = (Sha256::new(), 0);
        for sequence in self.sequences()? {
            let sequence = sequence?;
            ensure!((1..sequence.tokens.len()).contains(&sequence.prompt_length), altered());
            sequence
                .tokens
                .iter()
                .try_for_each(|&token| check_token(token.into(), info).map(drop))
                .with_context(altered)?;
            digest.update(serde_json::to_string(&sequence)? + "\n");
            fed += sequence.tokens.len() as u64 - 1;
        }
        ensure!(fed > 0 && hex(&digest.finalize()) == self.corpus_sha256, altered());
        Ok(fed)
    }
}
