//! All that is done with probes outside a run: making, building, packing, sharing, finding and describing them.
//!
//! This crate is internal to kengine and its API is not stable.

mod build;
mod bundle;
mod c_build;
mod description;
mod find;
mod pack;
mod python;
mod registry;
mod scaffold;
mod tool;

pub use build::build;
pub use description::{BundleDescription, Description, HookDescription, Inspected, OptionDescription, inspect, list};
pub use find::{Found, OpenRecording, Preset, apply_presets, find, split_alias};
pub use pack::{Packed, pack};
pub use registry::{Transfer, pull, push};
pub use scaffold::{Language, scaffold};
