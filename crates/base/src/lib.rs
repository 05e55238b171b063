//! What all of kengine's crates share: kinds of error, the names of settings, cancellation and progress.
//!
//! This crate is internal to kengine and its API is not stable.

mod cache;
mod cancel;
mod digest;
mod error;
mod printable;
mod python_json;
mod reporter;
pub mod setting;

pub use cache::{cache_folder, path_variable, user_cache, variable};
pub use cancel::CancelToken;
pub use digest::{hex, sha256};
pub use error::{Classify, ErrorKind};
pub use printable::{NOT_MEASURED, counted, figure, percent, printable, shortened};
pub use python_json::replace_non_finite;
pub use reporter::{Reporter, Silent, Unit};

/// Lets a type with `Display` and `FromStr` be stored as its text, with `#[serde(into = "String", try_from =
/// "String")]`.
#[macro_export]
macro_rules! spelt_as_text {
    ($kind:ty) => {
        impl From<$kind> for String {
            fn from(value: $kind) -> Self {
                value.to_string()
            }
        }

        impl TryFrom<String> for $kind {
            type Error = <$kind as std::str::FromStr>::Err;

            fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
                text.parse()
            }
        }
    };
}
