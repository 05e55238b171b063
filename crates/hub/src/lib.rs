//! Downloads files from the Hugging Face hub into the standard cache. It knows nothing of what they hold.
//! The registry client shares its rules for requests.
//!
//! A cached revision is used without asking the hub, so a model never changes between two runs.
//! This crate is internal to kengine and its API is not stable.

mod cache;
mod client;
mod download;
pub mod http;
mod proxy;
mod settings;
mod snapshot;

pub use snapshot::{Snapshot, is_plain_name};
