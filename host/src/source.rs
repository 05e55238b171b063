//! Where a probe's bytes come from: a file, or the binary itself.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// A Python probe takes about 18 MiB.
const MAX_COMPONENT_MIB: u64 = 1024;

macro_rules! built_in {
    ($($name:literal),*) => { &[$(($name, include_bytes!(concat!("../../probes/dist/", $name, ".wasm")))),*] };
}

const BUILT_IN: &[(&str, &[u8])] = built_in!(
    "ablate",
    "expert-atlas",
    "expert-gradients",
    "expert-stats",
    "patch",
    "route-dump",
    "route-replay",
    "stage-dump",
    "stage-patch",
    "steer",
    "top-p"
);

pub fn built_in_names() -> impl Iterator<Item = &'static str> {
    BUILT_IN.iter().map(|&(name, _)| name)
}

pub struct Source {
    /// The path as the user gave it, or `None` for a built-in probe.
    pub file: Option<String>,
    pub wasm: Cow<'static, [u8]>,
}

impl Source {
    /// A file if there is one; otherwise a built-in name, with or without `.wasm`.
    pub fn find(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if path.exists() && !path.is_dir() {
            return Ok(Self { file: Some(name.to_owned()), wasm: read_limited(path, MAX_COMPONENT_MIB)?.into() });
        }
        Self::built_in(name.strip_suffix(".wasm").unwrap_or(name)).with_context(|| {
            format!(
                "there is no such file, a registry's bundle begins with oci://, and the built-in probes are {}",
                built_in_names().collect::<Vec<_>>().join(", ")
            )
        })
    }

    pub fn built_in(name: &str) -> Option<Self> {
        BUILT_IN.iter().find(|(known, _)| *known == name).map(|&(_, wasm)| Self { file: None, wasm: wasm.into() })
    }
}

pub fn read_limited(path: &Path, limit_mib: u64) -> Result<Vec<u8>> {
    let limit = limit_mib << 20;
    let too_large = || format!("{} is larger than the limit of {limit_mib} MiB", path.display());
    ensure!(path.metadata().map_or(0, |metadata| metadata.len()) <= limit, too_large());
    let mut bytes = Vec::new();
    // A pipe has no size to check beforehand.
    (File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes)))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= limit, too_large());
    Ok(bytes)
}
