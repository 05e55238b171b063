//! One file for each command: its flags, its plan, and how its summary is shown.

pub mod ablate;
pub mod compare;
pub mod explain;
pub mod merge;
pub mod model;
pub mod probe;
pub mod prune;
pub mod record;
pub mod report;
pub mod rerun;
pub mod run;
pub mod score;
pub mod sweep;
