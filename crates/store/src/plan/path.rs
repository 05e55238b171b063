//! Paths in a stored plan. A name that is not UTF-8 must not keep a run from being recorded, and a rerun does not
//! need it exactly, since it reads the copies in the run folder.

use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

pub(super) fn lossy<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    path.to_string_lossy().serialize(serializer)
}

pub(super) fn lossy_if_any<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(serializer)
}
