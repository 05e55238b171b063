//! Downloads one blob. The download resumes after a broken connection, and is verified before it is kept.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kengine_base::{Reporter, hex};
use sha1::Sha1;
use sha2::Sha256;
use sha2::digest::DynDigest;
use ureq::Body;

use crate::cache::create;
use crate::client::{Client, RemoteFile};

/// The download fails after this many attempts in a row that bring no new byte.
const FRUITLESS_ATTEMPTS: u64 = 3;

pub(crate) fn download(client: &Client, remote: &RemoteFile, blob: &Path, reporter: &dyn Reporter) -> Result<()> {
    let partial = blob.with_extension("incomplete");
    let mut file = create(&partial, |path| File::options().create(true).append(true).open(path))?;
    let mut furthest = file.metadata()?.len();
    let mut fruitless = 0;
    while furthest < remote.size {
        let offset = file.metadata()?.len();
        // A refusal is final, since a busy server has been waited for already. A broken connection is tried again.
        let outcome = match client.get(remote, offset) {
            Ok(response) => {
                let (body, is_partial) = client.body(response)?;
                append(body, if is_partial { offset } else { 0 }, remote, &mut file, reporter)
            }
            Err(error) if error.is::<ureq::Error>() => Err(error),
            Err(error) => return Err(error),
        };
        reporter.check_wanted()?;
        let length = file.metadata()?.len();
        fruitless = if length > furthest { 0 } else { fruitless + 1 };
        furthest = furthest.max(length);
        if fruitless == FRUITLESS_ATTEMPTS {
            let truncated = format!("truncated at {length} of {} bytes (the same command resumes it)", remote.size);
            return outcome.and_then(|()| bail!("the connection closed")).context(truncated);
        }
        std::thread::sleep(Duration::from_secs(fruitless));
    }
    if digest(&partial, remote)? != remote.etag {
        fs::remove_file(&partial)?;
        bail!("its contents do not match the hub's digest, so it was discarded");
    }
    create(blob, |blob| file.sync_all().and_then(|()| fs::rename(&partial, blob)))
}

/// Writes `body` to the file, after its first `length` bytes.
fn append(body: Body, mut length: u64, remote: &RemoteFile, file: &mut File, reporter: &dyn Reporter) -> Result<()> {
    file.set_len(length)?;
    reporter.task_reaches(length);
    each_chunk(body.into_reader().take(remote.size - length), |chunk| {
        file.write_all(chunk).context("cannot write to the model cache")?;
        length += chunk.len() as u64;
        reporter.task_reaches(length);
        reporter.check_wanted()
    })
}

fn digest(path: &Path, remote: &RemoteFile) -> Result<String> {
    let mut hash: Box<dyn DynDigest> = Box::new(Sha256::default());
    if remote.etag.len() == 40 {
        hash = Box::new(Sha1::default());
        hash.update(format!("blob {}\0", remote.size).as_bytes());
    }
    each_chunk(File::open(path)?, |chunk| {
        hash.update(chunk);
        Ok(())
    })?;
    Ok(hex(&hash.finalize()))
}

fn each_chunk(mut source: impl Read, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut buffer = vec![0; 1 << 20];
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(()),
            count => take(&buffer[..count])?,
        }
    }
}
