//! The folders in which kengine keeps what it can fetch or compute again.

use std::path::PathBuf;

/// Reads an environment variable. A blank variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Reads an environment variable that names a path, which may begin with `~/`.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    let value = variable(name)?;
    match value.strip_prefix("~/") {
        Some(rest) => Some(std::env::home_dir()?.join(rest)),
        None => Some(value.into()),
    }
}

/// The folder under which this user's programs keep their caches.
pub fn user_cache() -> Option<PathBuf> {
    path_variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

/// The folder for one part of kengine's own cache. It is `None` if the user has no home.
pub fn cache_folder(part: &str) -> Option<PathBuf> {
    let chosen = std::env::var_os("KENGINE_CACHE").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(chosen.or_else(|| Some(user_cache()?.join("kengine")))?.join(part))
}
