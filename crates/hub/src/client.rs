//! Requests to the hub, and what its refusals mean.

use anyhow::{Context, Result, bail, ensure};
use kengine_base::Reporter;
use ureq::Body;
use ureq::http::{Method, StatusCode};
use url::Url;

use crate::cache::is_hex;
use crate::http::{Http, Request, Response, header};
use crate::settings;

pub(crate) struct RemoteFile {
    url: Url,
    pub commit: String,
    /// The SHA-256 of a large file, or the Git object id of a small one.
    pub etag: String,
    pub size: u64,
}

pub(crate) enum Lookup {
    Found(RemoteFile),
    /// The hub says that the revision has no such file.
    Missing,
    /// A 404 came without that statement. Some mirrors say no more of a missing file, but a proxy's fault looks the
    /// same, so the answer is good only for now.
    Unexplained,
}

pub(crate) struct Client<'a> {
    http: Http<'a>,
    endpoint: String,
    pub repo: String,
}

impl<'a> Client<'a> {
    pub fn new(repo: &str, reporter: &'a dyn Reporter) -> Self {
        Self { http: Http::new(true, reporter), endpoint: settings::endpoint(), repo: repo.to_owned() }
    }

    fn request(&self, method: Method, url: &Url) -> Result<Request<'static>> {
        ensure!(!settings::offline(), "HF_HUB_OFFLINE forbids a download");
        Ok(Request {
            headers: vec![("Accept-Encoding", "identity".into())],
            authorization: settings::token().map(|token| format!("Bearer {token}")),
            ..Request::new(method, url.clone())
        })
    }

    /// Asks the hub for a file's commit, digest and size.
    pub fn find(&self, revision: &str, file: &str) -> Result<Lookup> {
        let url = format!("{}/{}/resolve/{}/{file}", self.endpoint, self.repo, revision.replace('/', "%2F"));
        let url = Url::parse(&url).with_context(|| format!("HF_ENDPOINT is {}, which is no address", self.endpoint))?;
        // A redirect to a storage host has the metadata in its own headers. Any other leads to another part of the hub.
        let is_within_hub = |redirect: &Response, next: &Url| {
            let lacks = |name: &str| header(redirect, name).is_none();
            let is_own = next.origin() == url.origin();
            Ok(if is_own { lacks("x-linked-size") } else { lacks("x-linked-etag") && lacks("x-repo-commit") })
        };
        let response = self.http.send(&self.request(Method::HEAD, &url)?, is_within_hub)?;
        let header = |name: &str| header(&response, name);
        match (response.status(), header("x-error-code")) {
            (StatusCode::NOT_FOUND, Some("EntryNotFound")) => return Ok(Lookup::Missing),
            (StatusCode::NOT_FOUND, None) => return Ok(Lookup::Unexplained),
            _ => self.check(&response)?,
        }
        let etag =
            header("x-linked-etag").or(header("etag")).map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let size = header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
        let facts = || {
            let etag = etag.filter(|etag| is_hex(etag, 40) || is_hex(etag, 64))?.to_owned();
            let commit = header("x-repo-commit").filter(|commit| is_hex(commit, 40))?.to_owned();
            Some(Lookup::Found(RemoteFile { url, commit, etag, size: size?.parse().ok()? }))
        };
        facts().with_context(|| format!("{} gave no commit, digest and size for {file}", self.endpoint))
    }

    /// Requests a file from `offset` on. The response has not been [checked](Self::body).
    pub fn get(&self, file: &RemoteFile, offset: u64) -> Result<Response> {
        let mut request = self.request(Method::GET, &file.url)?;
        if offset > 0 {
            request.headers.push(("Range", format!("bytes={offset}-")));
        }
        self.http.send(&request, |_, _| Ok(true))
    }

    /// Returns a response's body, and whether it starts at the requested offset, since a server may ignore a range.
    pub fn body(&self, response: Response) -> Result<(Body, bool)> {
        self.check(&response)?;
        let is_partial = response.status() == StatusCode::PARTIAL_CONTENT;
        Ok((response.into_body(), is_partial))
    }

    fn check(&self, response: &Response) -> Result<()> {
        let (endpoint, repo, status) = (&self.endpoint, &self.repo, response.status());
        match (status.as_u16(), header(response, "x-error-code")) {
            (_, Some("GatedRepo")) => {
                bail!("{repo} is gated: accept its terms at {endpoint}/{repo}, then set HF_TOKEN")
            }
            (_, Some("RevisionNotFound")) => bail!("{repo} has no such revision"),
            (401 | 403 | 404, _) => {
                bail!("the hub refuses {repo} ({status}): check the name, and set HF_TOKEN if it is private or gated")
            }
            (429, _) => bail!("{endpoint} answers {status}: try later, or set HF_TOKEN for a higher limit"),
            (400.., _) => bail!("{endpoint} answers {status}"),
            _ => Ok(()),
        }
    }
}
