//! The `HF_*` variables, read as the hub's Python client reads them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use kengine_base::{path_variable, user_cache, variable};

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| matches!(value.to_ascii_lowercase().as_str(), "1" | "on" | "yes" | "true"))
}

fn home() -> Option<PathBuf> {
    path_variable("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
}

pub(crate) fn cache_folder() -> Result<PathBuf> {
    (path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE")))
        .or_else(|| Some(home()?.join("hub")))
        .context("there is no home folder for the model cache: set HF_HOME")
}

pub(crate) fn endpoint() -> String {
    variable("HF_ENDPOINT").map_or("https://huggingface.co".into(), |url| url.trim_end_matches('/').to_owned())
}

pub(crate) fn offline() -> bool {
    is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")
}

pub(crate) fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
        let path = path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        Some(std::fs::read_to_string(path).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
    })
}

/// How long a connection may stay silent.
pub(crate) fn patience() -> Duration {
    let seconds: Option<u32> = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse().ok());
    Duration::from_secs(seconds.unwrap_or(30).max(1).into())
}
