//! Gives the crate a digest of the source that computes a sweep's sums. The version number is not enough to tell
//! whether an unfinished sweep may be resumed, since a build between two releases may correct a result.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

const SOURCES: [&str; 9] = [
    "../../engine/src",
    "src/ablation.rs",
    "src/gradients.rs",
    "src/measure",
    "src/prune",
    "src/shard",
    "src/statistics",
    "src/sweep",
    "src/tap.rs",
];

fn add(path: &Path, digest: &mut DefaultHasher) -> std::io::Result<()> {
    if path.is_file() {
        digest.write(&std::fs::read(path)?);
        return Ok(());
    }
    let mut entries = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    entries.sort();
    entries.iter().try_for_each(|entry| add(entry, digest))
}

fn main() -> std::io::Result<()> {
    let mut digest = DefaultHasher::new();
    for folder in SOURCES {
        println!("cargo::rerun-if-changed={folder}");
        add(Path::new(folder), &mut digest)?;
    }
    println!("cargo::rustc-env=SWEEP_SOURCE_DIGEST={:016x}", digest.finish());
    Ok(())
}
