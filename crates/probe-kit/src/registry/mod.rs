//! Bundles in OCI registries, and the cache of those that were pulled.

mod client;
mod reference;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kengine_base::setting::OUT;
use kengine_base::{Reporter, cache_folder, sha256};
use kengine_host::read_limited;
use kengine_store::{Guard, write_atomically};
use serde::Serialize;
use serde_json::{Value as Json, json};
use ureq::http::{Method, StatusCode};

use super::bundle::{Bundle, MAX_MIB};
use crate::bundle::claim_bundle;
use client::{Client, small_body};
use reference::{Reference, hex_of};

pub(super) const SCHEME: &str = "oci://";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG: &str = "application/vnd.kengine.probe.config.v1+json";
const LAYER: &str = "application/vnd.kengine.probe.bundle.v1.tar+gzip";
const BYTES: &str = "application/octet-stream";

#[derive(Debug, Serialize)]
pub struct Transfer {
    /// The reference, pinned by the manifest's digest so that it can never mean another bundle.
    pub reference: String,
    pub file: String,
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", sha256(bytes))
}

fn pinned(reference: &Reference, manifest: &[u8]) -> Reference {
    Reference { digest: Some(digest(manifest)), ..reference.clone() }
}

fn transfer(reference: Reference, manifest: &[u8], file: &Path) -> Transfer {
    Transfer { reference: format!("{SCHEME}{}", pinned(&reference, manifest)), file: file.display().to_string() }
}

pub fn push(file: &Path, reference: &str, reporter: &dyn Reporter) -> Result<Transfer> {
    let (reference, packed): (Reference, _) = (reference.parse()?, read_limited(file, MAX_MIB)?);
    ensure!(reference.digest.is_none(), "push to a tag: the digest follows from the bundle");
    Bundle::read(&packed).with_context(|| file.display().to_string())?;
    let mut client = Client::new(&reference, "pull,push", reporter)?;
    let mut upload = |kind: &str, bytes: &[u8]| {
        let digest = digest(bytes);
        let found = client.send(
            Method::HEAD,
            &client.url(&format!("blobs/{digest}")),
            "*/*",
            &[],
            Some(StatusCode::NOT_FOUND),
        )?;
        if !found.status().is_success() {
            let opened = client.send(Method::POST, &client.url("blobs/uploads/"), BYTES, &[], None)?;
            let location = client.location(&opened)?;
            let joint = if location.contains('?') { '&' } else { '?' };
            client.send(Method::PUT, &format!("{location}{joint}digest={digest}"), BYTES, bytes, None)?;
        }
        anyhow::Ok(json!({"mediaType": kind, "digest": digest, "size": bytes.len()}))
    };
    let (config, layer) = (upload(CONFIG, b"{}")?, upload(LAYER, &packed)?);
    let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]}).to_string();
    client.send(
        Method::PUT,
        &client.url(&format!("manifests/{}", reference.tag)),
        MANIFEST,
        manifest.as_bytes(),
        None,
    )?;
    remember(&reference, manifest.as_bytes(), &packed, reporter);
    Ok(transfer(reference, manifest.as_bytes(), file))
}

/// Downloads a bundle to a file. It always asks the registry, so that a tag that has moved is followed.
pub fn pull(reference: &str, out: Option<&Path>, reporter: &dyn Reporter) -> Result<Transfer> {
    let reference: Reference = reference.parse()?;
    let name = PathBuf::from(format!("{}.kprobe", reference.repository.rsplit('/').next().unwrap_or_default()));
    let file = out.unwrap_or(&name);
    let output = claim_bundle(&Guard::default(), file)?;
    let (manifest, packed) = download(&reference, reporter)?;
    let is_only_copy =
        |bytes: Vec<u8>| bytes != packed && bundle_entry(&sha256(&bytes)).is_none_or(|entry| !entry.exists());
    ensure!(
        out.is_some() || !fs::read(file).is_ok_and(is_only_copy),
        "{} is another bundle: say with {OUT} where this one goes",
        file.display()
    );
    output.publish_bytes(&packed)?;
    Ok(transfer(reference, &manifest, file))
}

/// Returns the pinned reference and the bundle. The registry is asked only if the cache has no intact copy.
pub(super) fn cached(reference: &str, reporter: &dyn Reporter) -> Result<(String, Vec<u8>)> {
    let reference: Reference = reference.parse()?;
    let read = || {
        let manifest = fs::read(manifest_entry(&reference)?).ok()?;
        let (hex, _) = layer(&reference, &manifest).ok()?;
        Some((manifest, fs::read(bundle_entry(&hex)?).ok().filter(|packed| sha256(packed) == hex)?))
    };
    let (manifest, packed) = read().map_or_else(|| download(&reference, reporter), Ok)?;
    Ok((format!("{SCHEME}{}", pinned(&reference, &manifest)), packed))
}

fn bundle_entry(hex: &str) -> Option<PathBuf> {
    Some(cache_folder("bundles")?.join(hex))
}

fn manifest_entry(reference: &Reference) -> Option<PathBuf> {
    Some(cache_folder("references")?.join(sha256(reference.to_string().as_bytes())))
}

/// Returns the digest and the size of the bundle that a manifest names.
fn layer(reference: &Reference, manifest: &[u8]) -> Result<(String, u64)> {
    ensure!(
        reference.digest.as_ref().is_none_or(|wanted| *wanted == digest(manifest)),
        "the manifest does not match its digest"
    );
    let manifest: Json = serde_json::from_slice(manifest).context("the manifest is not JSON")?;
    let layer = &manifest["layers"][0];
    let size = layer["size"].as_u64().filter(|_| layer["mediaType"] == LAYER);
    let size = size.with_context(|| format!("{reference} is no kengine bundle"))?;
    ensure!(size <= MAX_MIB << 20, "the bundle is larger than the limit of {MAX_MIB} MiB");
    Ok((hex_of(layer["digest"].as_str().unwrap_or_default())?.into(), size))
}

/// Downloads and caches a bundle. Returns the manifest and the bundle.
fn download(reference: &Reference, reporter: &dyn Reporter) -> Result<(Vec<u8>, Vec<u8>)> {
    let mut client = Client::new(reference, "pull", reporter)?;
    let url = client.url(&format!("manifests/{}", reference.digest.as_ref().unwrap_or(&reference.tag)));
    let manifest = small_body(&mut client.send(Method::GET, &url, MANIFEST, &[], None)?)?;
    let ((hex, size), mut packed) = (layer(reference, &manifest)?, Vec::new());
    reporter.note(&format!("Pulling {reference}"));
    let blob = client.send(Method::GET, &client.url(&format!("blobs/sha256:{hex}")), "*/*", &[], None)?;
    blob.into_body().into_reader().take(size).read_to_end(&mut packed).context("the download broke off")?;
    ensure!(sha256(&packed) == hex, "the bundle that the registry sent does not match its digest");
    Bundle::read(&packed)?;

    remember(reference, &manifest, &packed, reporter);
    Ok((manifest, packed))
}

fn remember(reference: &Reference, manifest: &[u8], packed: &[u8], reporter: &dyn Reporter) {
    let entries = [
        (bundle_entry(&sha256(packed)), packed),
        (manifest_entry(reference), manifest),
        (manifest_entry(&pinned(reference, manifest)), manifest),
    ];
    let store = |(path, bytes): (Option<PathBuf>, &[u8])| {
        let path = path.context("there is no home folder: set KENGINE_CACHE")?;
        fs::create_dir_all(path.with_file_name(""))?;
        write_atomically(&path, bytes)
    };
    if let Err(error) = entries.into_iter().try_for_each(store) {
        reporter.note(&format!("warning: the bundle cannot be cached for use offline: {error:#}"));
    }
}
