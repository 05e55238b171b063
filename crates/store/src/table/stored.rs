//! A table that a job has written, in any of the formats.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::{Format, ParquetRows, csv};
use crate::json::number_json;
use crate::{Figure, plain_file};

pub type Rows = Box<dyn Iterator<Item = Result<Map<String, Json>>>>;

pub struct StoredTable {
    pub path: PathBuf,
    format: Format,
}

impl StoredTable {
    /// Returns the table at `path`, or `None` if the path does not have this format's extension.
    pub fn at(path: PathBuf, format: Format) -> Option<Self> {
        (path.extension()? == format.extension()).then_some(Self { path, format })
    }

    pub fn named(folder: &Path, name: &str, format: Format) -> Self {
        Self { path: folder.join(format.file_name(name)), format }
    }

    fn failed(&self) -> String {
        format!("cannot read {}", self.path.display())
    }

    fn file(&self) -> Result<File> {
        plain_file(&self.path).with_context(|| self.failed())
    }

    fn parquet(&self) -> Result<ParquetRows> {
        ParquetRows::new(self.file()?).with_context(|| self.failed())
    }

    pub fn rows(&self) -> Result<Rows> {
        let rows: Rows = match self.format {
            Format::Parquet => Box::new(self.parquet()?.json(number_json)),
            Format::Jsonl => {
                Box::new(BufReader::new(self.file()?).lines().map(|line| Ok(serde_json::from_str(&line?)?)))
            }
            Format::Csv => Box::new(csv::rows(self.file()?).with_context(|| self.failed())?),
        };
        let failed = self.failed();
        Ok(Box::new(rows.map(move |row| row.with_context(|| failed.clone()))))
    }

    pub fn count(&self) -> Result<u64> {
        Ok(match self.format {
            Format::Parquet => self.parquet()?.count(),
            Format::Jsonl => BufReader::new(self.file()?).split(b'\n').map_while(Result::ok).count() as u64,
            Format::Csv => {
                ::csv::Reader::from_reader(self.file()?).into_byte_records().map_while(Result::ok).count() as u64
            }
        })
    }

    /// Calls `visit` with the named numeric columns of each row. A null is passed as NaN.
    pub fn scan<const N: usize>(&self, names: [&str; N], mut visit: impl FnMut([f64; N]) -> Result<()>) -> Result<()> {
        if self.format == Format::Parquet {
            return self.parquet()?.scan(names, visit).with_context(|| self.failed());
        }
        self.rows()?.try_for_each(|row| {
            let row = row?;
            ensure!(
                names.iter().all(|name| row.contains_key(*name)),
                "{}: it lacks one of {}",
                self.failed(),
                names.join(", ")
            );
            let number = |name: &str| Figure::deserialize(&row[name]).map_or(f64::NAN, |Figure(value)| value);
            visit(names.map(number)).with_context(|| self.failed())
        })
    }

    /// Writes the rows of all `parts` as the one file that an unsharded job would have written. `parts` must not be
    /// empty.
    pub fn concatenate(parts: &[Self], mut to: File, name: String) -> Result<()> {
        if parts[0].format == Format::Parquet {
            let specs = parts[0].parquet()?.specs().with_context(|| parts[0].failed())?;
            let mut writer = Format::Parquet.writer(to, name, &specs)?;
            for part in parts {
                let rows = part.parquet()?;
                ensure!(
                    format!("{:?}", rows.specs()?) == format!("{specs:?}"),
                    "{} has other columns",
                    part.path.display()
                );
                rows.cells(&specs).try_for_each(|row| writer.append(&row.with_context(|| part.failed())?))?;
            }
            return writer.close();
        }
        let mut first_header = None;
        for part in parts {
            let (mut rest, mut header) = (BufReader::new(part.file()?), Vec::new());
            if part.format == Format::Csv {
                rest.read_until(b'\n', &mut header).with_context(|| part.failed())?;
            }
            let own = if first_header.is_none() { &header[..] } else { &[] };
            to.write_all(own)
                .and_then(|()| std::io::copy(&mut rest, &mut to))
                .with_context(|| format!("cannot write {name}"))?;
            ensure!(*first_header.get_or_insert(header.clone()) == header, "{} has other columns", part.path.display());
        }
        Ok(())
    }
}
