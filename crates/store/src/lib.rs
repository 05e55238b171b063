//! What kengine keeps on disk: the name of every file and table, `run.json` with its plan, the table formats, and the
//! one guard that every output passes.
//!
//! This crate is internal to kengine and its API is not stable. The formats that it writes are.

mod basis;
pub mod caveats;
mod correction;
mod files;
mod folder;
mod guard;
mod json;
mod lines;
pub mod names;
mod output_file;
pub mod plan;
mod probe_outputs;
mod record;
mod sequence;
mod shell;
mod spool;
mod stored_run;
mod table;
mod tensors;
mod words;

pub use basis::Basis;
pub use correction::Correction;
pub use files::{files_under, plain_file, write_atomically};
pub use folder::{Destination, RunFolder};
pub use guard::Guard;
pub use json::{Figure, label_text, read_json, to_json};
pub use lines::{Lines, MAX_LINE_MIB, Piece};
pub use output_file::OutputFile;
pub use probe_outputs::ProbeFolders;
pub use record::{Decoding, Generation, Merged, ModelRecord, ProbeRecord, RunRecord, Scoring, ShardRecord};
pub use sequence::Sequence;
pub use shell::shell_line;
pub use spool::Spool;
pub use stored_run::StoredRun;
pub use table::{Format, ParquetRows, Rows, Schema, StoredTable, Table};
pub use words::Words;
