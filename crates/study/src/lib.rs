//! kengine's [`Session`] and its jobs.
//!
//! A job takes a session, a plan and a destination, and returns a summary. The plans are in [`kengine_store::plan`].
//! This crate is internal to kengine and its API is not stable.

pub mod ablate;
mod ablation;
pub mod check;
pub mod compare;
pub mod explain;
mod generator;
mod gradients;
mod job;
mod kept;
mod locate;
mod measure;
pub mod merge;
mod model;
mod pace;
mod passes;
pub mod patch;
pub mod preview;
mod probes;
pub mod prune;
pub mod record;
pub mod rerun;
pub mod run;
pub mod score;
mod session;
mod shard;
mod statistics;
pub mod sweep;
mod tap;
pub mod trace;

pub use ablation::Cell;
pub use job::report;
pub use kengine_recording::{Positions, opener as open_recording};
pub use locate::{Inspection, inspect_model};
pub use model::LoadedModel;
pub use probes::{ProbeFile, probe_files};
pub use session::Session;
