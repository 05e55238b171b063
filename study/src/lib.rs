//! kengine's jobs, with their input readers and the run folder.
//!
//! A job takes validated [`Settings`], tells a [`Reporter`] how it goes, and returns a summary.
//! This crate is internal to kengine and its API is not stable.

pub mod ablate;
mod ablation;
pub mod compare;
pub mod explain;
mod folder;
mod input;
mod job;
mod measure;
mod passes;
mod printable;
pub mod probes;
pub mod prune;
pub mod record;
mod recording;
pub mod report;
mod reporter;
pub mod rerun;
pub mod run;
pub mod score;
mod settings;
pub mod shard;
pub mod signals;
mod spool;
mod statistics;
mod subject;
pub mod sweep;
mod table;
mod tap;

pub use ablation::{Cell, Mode};
pub use input::{Input, InputFormat, InputSource, Reading};
pub use jiff::civil::Date;
pub use kengine_engine::{Device, Kernel, Operation, Overview, Placement, Precisions, Sampling};
pub use kengine_host::Limits;
pub use printable::{NOT_MEASURED, counted, figure, percent, printable};
pub use recording::Positions;
pub use reporter::{Reporter, Unit};
pub use settings::{Destination, ModelSettings, Settings};
pub use subject::inspect_model;
pub use table::Format;
