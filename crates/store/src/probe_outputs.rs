//! The probes' part of a run folder: a folder for each probe, and one log that they share.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kengine_base::{Reporter, printable};
use kengine_host::{ColumnSpec, Outputs, Probe, TableWriter, TensorWriter};

use crate::files::create_new;
use crate::names::LOG_FILE;
use crate::tensors::TensorFile;
use crate::{Format, RunFolder};

/// The terminal shows this many lines of each probe's log. The log file has all of them.
const SHOWN_LINES: usize = 40;

/// The terminal shows this many characters of each line.
const SHOWN_CHARACTERS: usize = 2000;

pub struct ProbeFolders {
    root: PathBuf,
    format: Format,
    reporter: Arc<dyn Reporter>,
}

impl ProbeFolders {
    pub fn new(folder: &RunFolder, reporter: &Arc<dyn Reporter>) -> Self {
        Self::under(folder.path(), folder.format(), reporter)
    }

    /// Puts the probes' outputs in a folder that is no run folder.
    pub fn under(root: &Path, format: Format, reporter: &Arc<dyn Reporter>) -> Self {
        Self { root: root.to_owned(), format, reporter: reporter.clone() }
    }

    pub fn outputs(&self, probe: &Probe) -> Box<dyn Outputs> {
        let Self { root, format, reporter } = self;
        let (name, root, reporter) = (probe.name().to_owned(), root.clone(), reporter.clone());
        Box::new(ProbeFolder { name, root, format: *format, reporter, log: None, lines: 0 })
    }
}

struct ProbeFolder {
    name: String,
    root: PathBuf,
    format: Format,
    reporter: Arc<dyn Reporter>,
    /// The log file, which is opened when the probe logs its first line.
    log: Option<File>,
    lines: usize,
}

impl ProbeFolder {
    /// Creates an output file in the probe's folder. The host has checked that `name` is a plain file name.
    fn create(&self, name: &str) -> Result<(File, PathBuf)> {
        let folder = self.root.join(&self.name);
        std::fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let path = folder.join(name);
        ensure!(!path.exists(), "it already has an output {name}");
        Ok((create_new(&path)?, path))
    }
}

impl Outputs for ProbeFolder {
    fn open_table(&mut self, name: &str, columns: &[ColumnSpec]) -> Result<Box<dyn TableWriter>> {
        let (file, path) = self.create(&self.format.file_name(name))?;
        self.format.writer(file, path.display().to_string(), columns)
    }

    fn open_stream(&mut self, name: &str) -> Result<Box<dyn Write + Send>> {
        Ok(Box::new(BufWriter::new(self.create(name)?.0)))
    }

    fn open_tensors(&mut self, name: &str) -> Result<Box<dyn TensorWriter>> {
        let (file, path) = self.create(&format!("{name}.safetensors"))?;
        Ok(Box::new(TensorFile::new(file, path)?))
    }

    fn log(&mut self, line: &str) -> Result<()> {
        let path = self.root.join(LOG_FILE);
        let failed = || format!("cannot write {}", path.display());
        let log = match &mut self.log {
            Some(log) => log,
            empty => empty.insert(File::options().create(true).append(true).open(&path).with_context(failed)?),
        };
        // Control characters are made printable, since people read a log with `cat`.
        let line = format!("[{}] {}", self.name, printable(line));
        log.write_all(format!("{line}\n").as_bytes()).with_context(failed)?;
        self.lines += 1;
        if self.lines <= SHOWN_LINES {
            self.reporter.note(&line.chars().take(SHOWN_CHARACTERS).collect::<String>());
        } else if self.lines == SHOWN_LINES + 1 {
            self.reporter.note(&format!("[{}] goes on in {}", self.name, path.display()));
        }
        Ok(())
    }
}
