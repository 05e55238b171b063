//! One file for each command: its flags, its plan, and how its summary is shown.

pub mod ablate;
pub mod model;
pub mod probe;
pub mod prune;
pub mod run;
pub mod score;
pub mod sweep;
