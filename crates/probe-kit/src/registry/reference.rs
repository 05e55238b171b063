//! A reference to a bundle in a registry, spelt like a Docker image reference.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

use super::SCHEME;

#[derive(Clone, Debug)]
pub(super) struct Reference {
    /// The registry's host, with its port if it has one.
    pub host: String,
    pub repository: String,
    pub tag: String,
    /// The manifest's digest, which takes precedence over the tag.
    pub digest: Option<String>,
}

pub(super) fn hex_of(digest: &str) -> Result<&str> {
    let is_hex = |hex: &&str| hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    digest
        .strip_prefix("sha256:")
        .filter(is_hex)
        .with_context(|| format!("\"{digest}\" is not sha256: and 64 hex digits"))
}

pub(super) fn is_loopback(host: &str) -> bool {
    let name = host.strip_prefix('[').map_or(host.split(':').next(), |rest| rest.split(']').next()).unwrap_or_default();
    let is_local = |address: IpAddr| address.to_canonical().is_loopback() || address.is_unspecified();
    name.trim_end_matches('.') == "localhost" || name.parse().is_ok_and(is_local)
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let rest = text.strip_prefix(SCHEME).unwrap_or(text);
        ensure!(
            !rest.contains("://"),
            "leave the scheme out of \"{text}\": a reference begins with the registry's host"
        );
        let (rest, digest) = rest.split_once('@').map_or((rest, None), |(rest, digest)| (rest, Some(digest)));
        digest.map(hex_of).transpose()?;
        let is_host = |host: &str| {
            (host == "localhost" || host.contains(['.', ':']))
                && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:[]".contains(&byte))
        };
        let (host, rest) = (rest.split_once('/').filter(|(host, _)| is_host(host)))
            .with_context(|| format!("\"{text}\" is not REGISTRY/REPOSITORY[:TAG], such as ghcr.io/me/counter:1"))?;
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let is_word = |word: &str| {
            word.starts_with(|letter: char| letter.is_ascii_alphanumeric())
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        let is_plain = repository.split('/').all(is_word) && repository == repository.to_lowercase();
        ensure!(is_plain, "the repository \"{repository}\" may have only small letters, digits and . _ - /");
        ensure!(is_word(tag) && tag.len() <= 128, "the tag \"{tag}\" may have only 128 letters, digits and . _ -");
        Ok(Self {
            host: host.into(),
            repository: repository.into(),
            tag: tag.into(),
            digest: digest.map(str::to_owned),
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.digest {
            Some(digest) => write!(f, "{}/{}@{digest}", self.host, self.repository),
            None => write!(f, "{}/{}:{}", self.host, self.repository, self.tag),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_read_as_docker_reads_them() {
        let pinned = format!("ghcr.io/a/b@sha256:{}", "0a".repeat(32));
        for (text, expected) in [
            ("oci://localhost:5000/a", "localhost:5000/a:latest"),
            ("[::1]:5000/a/b-c:V1.0", "[::1]:5000/a/b-c:V1.0"),
            (&pinned.replace('@', ":1@"), &pinned),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), expected);
        }
        for text in [
            "a",
            "a/b",
            "x.io/",
            "x.io/A",
            "x.io/../a",
            "x.io/a:",
            "x.io/a:b/c",
            "x.io/a@sha256:0",
            "u:p@x.io/a",
            "x.io/a?b",
        ] {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
        let hosts = ["localhost:1", "127.0.0.1", "[::1]:80", "localhost.example", "127.0.0.1.example:1"];
        assert_eq!(hosts.map(is_loopback), [true, true, true, false, false]);
    }
}
