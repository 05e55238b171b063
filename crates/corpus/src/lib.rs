//! From files to input items. All items are checked and tokenised before any work, and wait in a temporary file.
//!
//! This crate is internal to kengine and its API is not stable.

mod corpus;
mod encoder;
mod fields;
mod formats;
mod groups;
mod input;
mod labels;
mod names;
mod original;
mod tokenise;
mod windows;

pub use corpus::{Corpus, Item};
pub use encoder::Encoder;
pub use groups::Group;
pub use input::{OpenInput, open_lines};
pub use original::Original;
pub use tokenise::{Purpose, check_token};
