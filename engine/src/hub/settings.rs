//! The `HF_*` variables, read as the hub's Python client reads them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn path_variable(name: &str) -> Option<PathBuf> {
    let value = variable(name)?;
    match value.strip_prefix("~/") {
        Some(rest) => Some(std::env::home_dir()?.join(rest)),
        None => Some(value.into()),
    }
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| matches!(value.to_ascii_lowercase().as_str(), "1" | "on" | "yes" | "true"))
}

/// The folder under which this user's programs keep their caches.
pub fn user_cache() -> Option<PathBuf> {
    path_variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

fn home() -> Option<PathBuf> {
    path_variable("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
}

pub(super) fn cache_folder() -> Result<PathBuf> {
    (path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE")))
        .or_else(|| Some(home()?.join("hub")))
        .context("there is no home folder for the model cache: set HF_HOME")
}

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT").map_or("https://huggingface.co".into(), |url| url.trim_end_matches('/').to_owned())
}

pub(super) fn offline() -> bool {
    is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")
}

pub(super) fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
        let path = path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        Some(std::fs::read_to_string(path).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
    })
}

/// How long a connection may stay silent.
pub(super) fn patience() -> Duration {
    let seconds: Option<u32> = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse().ok());
    Duration::from_secs(seconds.unwrap_or(30).max(1).into())
}
