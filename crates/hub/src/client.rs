//! Requests to the hub, and what its refusals mean.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ureq::config::{ConfigBuilder, RedirectAuthHeaders};
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Body, RequestBuilder};

use crate::cache::is_hex;
use crate::settings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 5;

/// The error for a hub that gave no answer or an unexplained error status, or that offline mode forbids us to ask.
#[derive(Debug)]
pub(crate) struct Unreachable(String);

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unreachable {}

pub(crate) struct RemoteFile {
    url: String,
    pub commit: String,
    /// The SHA-256 of a large file, or the Git object id of a small one.
    pub etag: String,
    pub size: u64,
}

pub(crate) struct Client {
    agent: Agent,
    endpoint: String,
    repo: String,
}

/// The HTTP settings for every request that kengine makes. They trust the system's certificates and give up on a
/// stalled connection.
pub fn agent_config() -> ConfigBuilder<AgentScope> {
    #[allow(deprecated, reason = "the other provider takes minutes to build")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .user_agent(concat!("kengine/", env!("CARGO_PKG_VERSION")))
        .timeout_resolve(Some(CONNECT_TIMEOUT))
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_per_read(Some(settings::patience()))
}

impl Client {
    pub fn new(repo: &str) -> Self {
        Self { agent: agent_config().build().new_agent(), endpoint: settings::endpoint(), repo: repo.to_owned() }
    }

    fn send(&self, request: RequestBuilder<ureq::typestate::WithoutBody>) -> Result<Response<Body>> {
        if settings::offline() {
            bail!(Unreachable("HF_HUB_OFFLINE forbids a download".into()));
        }
        let request = match settings::token() {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        };
        let unreachable =
            |error| Unreachable(format!("cannot reach {}, so check the network ({error})", self.endpoint));
        Ok(request.header("Accept-Encoding", "identity").call().map_err(unreachable)?)
    }

    /// Asks the hub for a file's commit, digest and size. Returns `None` if the revision has no such file.
    pub fn find(&self, revision: &str, file: &str) -> Result<Option<RemoteFile>> {
        let url = format!("{}/{}/resolve/{}/{file}", self.endpoint, self.repo, revision.replace('/', "%2F"));
        let mut next = url.clone();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(self.agent.head(&next).config().max_redirects(0).build())?;
            let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
            // A redirect within the hub must be followed. A redirect to a storage host has the metadata in its headers.
            if let Some(path) = header("location").filter(|location| location.starts_with('/')) {
                next = format!("{}{path}", self.origin());
                continue;
            }
            if response.status() == StatusCode::NOT_FOUND
                && matches!(header("x-error-code"), None | Some("EntryNotFound"))
            {
                return Ok(None);
            }
            self.check(&response)?;
            let etag =
                header("x-linked-etag").or(header("etag")).map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let size = header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
            let facts = || {
                let etag = etag.filter(|etag| is_hex(etag, 40) || is_hex(etag, 64))?.to_owned();
                let commit = header("x-repo-commit").filter(|commit| is_hex(commit, 40))?.to_owned();
                Some(RemoteFile { url, commit, etag, size: size?.parse().ok()? })
            };
            return facts()
                .map(Some)
                .with_context(|| format!("{} gave no commit, digest and size for {file}", self.endpoint));
        }
        bail!("{} redirects {file} in a loop", self.endpoint)
    }

    /// The endpoint without any path.
    fn origin(&self) -> &str {
        self.endpoint.match_indices('/').nth(2).map_or(&self.endpoint, |(index, _)| &self.endpoint[..index])
    }

    /// Requests a file from `offset` on. Returns the body and the offset at which it really starts, since a server may
    /// ignore the range.
    pub fn get(&self, file: &RemoteFile, offset: u64) -> Result<(Body, u64)> {
        let request = self.agent.get(&file.url);
        let response =
            self.send(if offset > 0 { request.header("Range", format!("bytes={offset}-")) } else { request })?;
        self.check(&response)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok((response.into_body(), start))
    }

    fn check(&self, response: &Response<Body>) -> Result<()> {
        let (endpoint, repo, status) = (&self.endpoint, &self.repo, response.status());
        let code = response.headers().get("x-error-code").and_then(|code| code.to_str().ok());
        ensure!(code != Some("GatedRepo"), "{repo} is gated: accept its terms at {endpoint}/{repo}, then set HF_TOKEN");
        ensure!(code != Some("RevisionNotFound"), "{repo} has no such revision");
        ensure!(
            !matches!(status.as_u16(), 401 | 403 | 404),
            "the hub refuses {repo} ({status}): check the name, and set HF_TOKEN if it is private or gated"
        );
        if status.is_client_error() || status.is_server_error() {
            bail!(Unreachable(format!("{endpoint} answers {status}")));
        }
        Ok(())
    }
}
