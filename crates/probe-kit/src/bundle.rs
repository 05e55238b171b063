//! A `.kprobe` file: a gzipped tar of `bundle.json` and a folder for each probe. It is never unpacked to disk.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use kengine_base::setting::OUT;
use kengine_base::sha256;
use kengine_host::{check_probe_name, read_limited};
use kengine_store::{Guard, OutputFile};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

const FORMAT_VERSION: u64 = 1;
const INDEX: &str = "bundle.json";

/// The limit on a bundle's size, both packed and unpacked.
pub(crate) const MAX_MIB: u64 = 1024;
pub(crate) const MAX_FILES: usize = 4096;
const MAX_PROBES: usize = 64;
const MAX_INDEX_BYTES: u64 = 16 << 20;
const DAMAGED: &str = "the bundle is damaged";

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Entry {
    pub name: String,
    pub options: BTreeMap<String, Json>,
}

impl Entry {
    pub fn component(&self) -> String {
        format!("{0}/{0}.wasm", self.name)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Index {
    format_version: u64,
    probes: Vec<Entry>,
    /// The SHA-256 of every other file, by path.
    files: BTreeMap<String, String>,
}

#[derive(Default)]
pub(crate) struct Bundle {
    /// The probes, in the order in which they run.
    pub probes: Vec<Entry>,
    pub files: BTreeMap<String, Vec<u8>>,
}

pub(crate) fn is_bundle(bytes: &[u8]) -> bool {
    bytes.starts_with(&[0x1f, 0x8b])
}

pub(crate) fn check_size(bytes: u64, files: usize) -> Result<()> {
    ensure!(bytes <= MAX_MIB << 20, "the bundle unpacks past the limit of {MAX_MIB} MiB");
    ensure!(files <= MAX_FILES, "the bundle has more than the limit of {MAX_FILES} files");
    Ok(())
}

fn check_path(path: &str) -> Result<()> {
    let is_plain = |part: &str| {
        !["", ".", ".."].contains(&part) && !part.contains(|letter: char| letter.is_control() || "\\:".contains(letter))
    };
    ensure!(path.split('/').all(is_plain), "the path \"{path}\" leaves the bundle, or is not plain");
    Ok(())
}

impl Bundle {
    pub fn file(&self, path: &str) -> Result<&[u8]> {
        check_path(path)?;
        self.files.get(path).map(Vec::as_slice).with_context(|| format!("the bundle has no file {path}"))
    }

    pub fn read(packed: &[u8]) -> Result<Self> {
        ensure!(is_bundle(packed), "{DAMAGED}, or no bundle: `kengine probe pack` makes one");
        let (mut files, mut total) = (BTreeMap::new(), 0u64);
        let mut archive = tar::Archive::new(MultiGzDecoder::new(packed));
        // Entries are read raw, so that the tar library never loads an extended header of unbounded size.
        for entry in archive.entries().context(DAMAGED)?.raw(true) {
            let mut entry = entry.context(DAMAGED)?;
            let path = String::from_utf8(entry.path_bytes().into_owned()).context(DAMAGED)?;
            check_path(&path)?;
            ensure!(
                entry.header().entry_type().is_file(),
                "{path} is not a plain file, and a bundle holds nothing else"
            );
            total = total.saturating_add(entry.size());
            check_size(total, files.len())?;
            ensure!(path != INDEX || entry.size() <= MAX_INDEX_BYTES, "its {INDEX} is past the limit of 16 MiB");
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes).context(DAMAGED)?;
            ensure!(files.insert(path.clone(), bytes).is_none(), "{DAMAGED}: it has {path} twice");
        }
        // The gzip checksum comes after the archive's padding, so read to the end to verify it.
        let padding = std::io::copy(&mut archive.into_inner().take(1 << 20), &mut std::io::sink()).context(DAMAGED)?;
        ensure!(padding < 1 << 20, DAMAGED);

        let index = files.remove(INDEX).with_context(|| format!("it has no {INDEX}, so it is no bundle"))?;
        let index: Json = serde_json::from_slice(&index).context(INDEX)?;
        let version = index["format_version"].as_u64().unwrap_or(FORMAT_VERSION);
        ensure!(
            version == FORMAT_VERSION,
            "the bundle has format version {version}, and this kengine reads {FORMAT_VERSION}"
        );
        let Index { probes, files: digests, .. } = Index::deserialize(index).context(INDEX)?;
        for path in files.keys().chain(digests.keys()).collect::<BTreeSet<_>>() {
            let is_sound = files.get(path).map(|bytes| sha256(bytes)).as_ref() == digests.get(path);
            ensure!(is_sound, "{DAMAGED}: {path} does not match the digests in {INDEX}");
        }
        let bundle = Self { probes, files };
        bundle.check().map(|()| bundle)
    }

    fn check(&self) -> Result<()> {
        ensure!((1..=MAX_PROBES).contains(&self.probes.len()), "a bundle holds 1 to {MAX_PROBES} probes");
        let mut names = BTreeSet::new();
        for Entry { name, .. } in &self.probes {
            check_probe_name(name)?;
            ensure!(names.insert(name), "two probes are named {name}: give one another name in its probe.toml");
        }
        self.files.keys().try_for_each(|path| check_path(path))
    }

    /// Packs the bundle. The archive has no timestamps or owners and a fixed order, so the same files give the same
    /// bytes.
    pub fn write(&self) -> Result<Vec<u8>> {
        self.check()?;
        let files = self.files.iter().map(|(path, bytes)| (path.clone(), sha256(bytes))).collect();
        let index =
            serde_json::to_vec_pretty(&Index { format_version: FORMAT_VERSION, probes: self.probes.clone(), files })?;
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
        for (path, bytes) in
            [(INDEX, &index)].into_iter().chain(self.files.iter().map(|(path, bytes)| (&path[..], bytes)))
        {
            let mut header = tar::Header::new_ustar();
            header.set_path(path).with_context(|| format!("the path {path} is too long for a bundle"))?;
            header.set_entry_type(tar::EntryType::Regular);
            header.set_size(bytes.len() as u64);
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            header.set_cksum();
            archive.append(&header, &bytes[..])?;
        }
        Ok(archive.into_inner()?.finish()?)
    }
}

/// Claims the path for a new bundle. Only an earlier bundle is replaced.
pub(crate) fn claim_bundle(guard: &Guard, out: &Path) -> Result<OutputFile> {
    OutputFile::claim(guard, "bundle", out, |found| {
        let is_earlier =
            read_limited(found, MAX_MIB).is_ok_and(|bytes| is_bundle(&bytes) && Bundle::read(&bytes).is_ok());
        ensure!(is_earlier, "{} exists and is no bundle: remove it, or choose another {OUT}", out.display());
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn a_changed_or_cut_bundle_is_refused_or_has_the_same_files() {
        let mut random = ChaCha8Rng::seed_from_u64(11);
        let files =
            ["a/a.wasm", "a/data/é x"].map(|path| (path.into(), (0..700).map(|_| random.next_u32() as u8).collect()));
        let bundle = Bundle { probes: vec![Entry { name: "a".into(), options: BTreeMap::new() }], files: files.into() };
        let packed = bundle.write().unwrap();
        assert_eq!(Bundle::read(&packed).unwrap().files, bundle.files);
        for at in 0..packed.len() {
            assert!(Bundle::read(&packed[..at]).is_err(), "cut at {at}");
            let mut changed = packed.clone();
            changed[at] ^= 1 << (random.next_u32() % 8);
            assert!(Bundle::read(&changed).ok().is_none_or(|read| read.files == bundle.files), "changed at {at}");
        }
    }
}
