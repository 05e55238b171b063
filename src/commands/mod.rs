//! One file for each command: its flags, its plan, and how its summary is shown.

pub mod probe;
pub mod run;
