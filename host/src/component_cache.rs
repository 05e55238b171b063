//! Compiled components on disk. The cache only saves time: whatever goes wrong, we compile.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::Path;

use kengine_base::cache_folder;
use sha2::{Digest, Sha256};
use wasmtime::component::Component;
use wasmtime::{Engine, Result};

/// `sha256` is that of `wasm`.
pub(crate) fn compile(engine: &Engine, wasm: &[u8], sha256: &str) -> Result<Component> {
    let mut settings = DefaultHasher::new();
    engine.precompile_compatibility_hash().hash(&mut settings);
    let path = cache_folder("components").map(|folder| folder.join(format!("{sha256}-{:016x}", settings.finish())));
    if let Some(component) = path.as_deref().and_then(|path| load(engine, path)) {
        return Ok(component);
    }
    let component = Component::from_binary(engine, wasm)?;
    if let Some(path) = path {
        store(&component, &path);
    }
    Ok(component)
}

/// An entry is the SHA-256 of the compiled code, and then the code.
#[allow(unsafe_code)]
fn load(engine: &Engine, path: &Path) -> Option<Component> {
    let entry = std::fs::read(path).ok()?;
    let (digest, code) = entry.split_first_chunk::<32>()?;
    if Sha256::digest(code)[..] != digest[..] {
        return None;
    }
    // SAFETY: the digest shows that these are the undamaged bytes that `store` wrote, and the
    // folder is the user's own, as trusted as their programs. wasmtime checks its version itself.
    unsafe { Component::deserialize(engine, code) }.ok()
}

fn store(component: &Component, path: &Path) -> Option<()> {
    let (code, folder) = (component.serialize().ok()?, path.parent()?);
    std::fs::create_dir_all(folder).ok()?;
    // Renamed into place, so that another process never sees half an entry.
    let mut file = tempfile::NamedTempFile::new_in(folder).ok()?;
    file.write_all(&Sha256::digest(&code)).and_then(|()| file.write_all(&code)).ok()?;
    file.persist(path).ok().map(drop)
}
