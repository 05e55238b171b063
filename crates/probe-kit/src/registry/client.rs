//! Requests to one repository of an OCI registry, with the credentials that Docker has for it.

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use docker_credential::{CredentialRetrievalError as Missing, DockerCredential};
use kengine_base::Reporter;
use kengine_hub::http::{Http, Request, Response, header};
use serde_json::Value as Json;
use ureq::ResponseExt;
use ureq::http::{Method, StatusCode};
use url::{Url, form_urlencoded};

use super::reference::{Reference, is_loopback};

const MAX_ANSWER_BYTES: u64 = 1 << 20;
const DOCKER_HUB: &str = "docker.io";

pub(super) struct Client<'a> {
    http: Http<'a>,
    host: String,
    /// The address under which the repository's manifests and blobs stand.
    root: Url,
    scope: String,
    authorization: Option<String>,
    reporter: &'a dyn Reporter,
}

impl<'a> Client<'a> {
    /// `actions` are those of a token's scope, such as `pull,push`.
    pub fn new(
        Reference { host, repository, .. }: &Reference,
        actions: &str,
        reporter: &'a dyn Reporter,
    ) -> Result<Self> {
        let http = Http::new(!is_loopback(host), reporter);
        let server = if host == DOCKER_HUB { "registry-1.docker.io" } else { host };
        let api = |scheme: &str| {
            Url::parse(&format!("{scheme}://{server}/v2/")).with_context(|| format!("{host} is no host"))
        };
        // As in Docker, only a registry on this machine may do without TLS.
        let greeting = Request { is_patient: false, ..Request::new(Method::GET, api("https")?) };
        let is_plain = is_loopback(host) && http.send(&greeting, |_, _| Ok(false)).is_err();
        let root = api(if is_plain { "http" } else { "https" })?.join(&format!("{repository}/"))?;
        let scope = format!("repository:{repository}:{actions}");
        Ok(Self { http, host: host.clone(), root, scope, authorization: None, reporter })
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.root)
    }

    /// Returns the upload URL in a response's `Location` header, if it can be trusted.
    pub fn location(&self, response: &Response) -> Result<String> {
        let location = header(response, "location").context("the registry gave no place to upload to")?;
        self.trusted(location).map(String::from)
    }

    /// Checks an address that the registry points to. A remote one must use HTTPS, and only a local registry may point
    /// to this machine.
    fn trusted(&self, address: &str) -> Result<Url> {
        let url = self.root.join(address).with_context(|| format!("the registry points to \"{address}\""))?;
        let is_trusted = if is_loopback(url.host_str().unwrap_or_default()) {
            is_loopback(&self.host)
        } else {
            url.scheme() == "https"
        };
        ensure!(is_trusted, "the registry points to {url}, which is not a remote https address");
        Ok(url)
    }

    /// Sends a request, and authenticates if challenged. Fails unless the status is a success or is `tolerated`.
    pub fn send(
        &mut self,
        method: Method,
        url: &str,
        kind: &str,
        body: &[u8],
        tolerated: Option<StatusCode>,
    ) -> Result<Response> {
        let mut request = Request::new(method, url.parse()?);
        request.body = [Method::PUT, Method::POST].contains(&request.method).then_some(body);
        request.headers.push((if request.body.is_some() { "Content-Type" } else { "Accept" }, kind.into()));
        let is_own = request.url.origin() == self.root.origin();
        if is_own {
            request.authorization.clone_from(&self.authorization);
        }
        let mut response = self.attempt(&request)?;
        // Only the registry itself may ask for credentials, and not a host that it redirects to.
        let is_challenge = response.status() == StatusCode::UNAUTHORIZED && self.is_from_registry(&response);
        if is_own && is_challenge {
            self.authorization = self.authorise(header(&response, "www-authenticate").unwrap_or_default())?;
            request.authorization.clone_from(&self.authorization);
            response = self.attempt(&request)?;
        }
        self.check(response, tolerated)
    }

    fn is_from_registry(&self, response: &Response) -> bool {
        Url::parse(&response.get_uri().to_string()).is_ok_and(|url| url.origin() == self.root.origin())
    }

    fn attempt(&self, request: &Request) -> Result<Response> {
        let response = self.http.send(request, |_, next| self.trusted(next.as_str()).map(|_| true));
        response.with_context(|| format!("cannot reach the registry {}", self.host))
    }

    fn check(&self, mut response: Response, tolerated: Option<StatusCode>) -> Result<Response> {
        let (status, host) = (response.status(), &self.host);
        if status.is_success() || Some(status) == tolerated {
            return Ok(response);
        }
        let said = json(&mut response)
            .ok()
            .and_then(|answer| answer["errors"][0]["message"].as_str().map(|text| text.chars().take(200).collect()));
        let said: String = said.unwrap_or_default();
        match status.as_u16() {
            401 | 403 => bail!("{host} refuses ({status}): check the name, and log in with `docker login {host}`"),
            404 => bail!("{host} has no such bundle ({said})"),
            _ => bail!("{host} answers {status} {said}"),
        }
    }

    fn credential(&self) -> Result<Option<DockerCredential>> {
        let server = if self.host == DOCKER_HUB { "https://index.docker.io/v1/" } else { &self.host };
        match docker_credential::get_credential(server)
            .or_else(|error| docker_credential::get_podman_credential(server).map_err(|_| error))
        {
            Ok(credential) => Ok(Some(credential)),
            // A credential helper also fails when it merely has nothing for the server.
            Err(
                Missing::ConfigNotFound
                | Missing::ConfigReadError
                | Missing::NoCredentialConfigured
                | Missing::HelperFailure { .. },
            ) => Ok(None),
            Err(Missing::HelperCommunicationError) => {
                self.reporter.note("Docker's credential helper cannot be run, so the request is anonymous");
                Ok(None)
            }
            Err(error) => bail!("cannot read Docker's credentials for {server}: {error}"),
        }
    }

    fn authorise(&self, challenge: &str) -> Result<Option<String>> {
        let credential = self.credential()?;
        let basic = match &credential {
            Some(DockerCredential::UsernamePassword(user, password)) => {
                Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
            }
            _ => None,
        };
        if !challenge.to_lowercase().starts_with("bearer") {
            return Ok(basic);
        }
        let parameter = |key: &str| Some(challenge.split_once(&format!("{key}=\""))?.1.split_once('"')?.0);
        let realm = parameter("realm").context("the registry names no place to ask for a token")?;
        let wanted = [("service", parameter("service").unwrap_or_default()), ("scope", &self.scope)];
        let (mut request, form) = (Request::new(Method::GET, self.trusted(realm)?), &mut String::new());
        if let Some(DockerCredential::IdentityToken(token)) = &credential {
            let own = [("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "kengine")];
            *form = form_urlencoded::Serializer::new(String::new()).extend_pairs(own).extend_pairs(wanted).finish();
            (request.method, request.body) = (Method::POST, Some(form.as_bytes()));
            request.headers.push(("Content-Type", "application/x-www-form-urlencoded".into()));
        } else {
            request.url.query_pairs_mut().extend_pairs(wanted);
            request.authorization = basic;
        }
        let answer = json(&mut self.check(self.attempt(&request)?, None)?)?;
        let token =
            answer["token"].as_str().or(answer["access_token"].as_str()).context("the registry gave no token")?;
        Ok(Some(format!("Bearer {token}")))
    }
}

/// Reads a response body under a small size limit, which suits anything but a bundle.
pub(super) fn small_body(response: &mut Response) -> Result<Vec<u8>> {
    response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec().context("cannot read the registry's answer")
}

fn json(response: &mut Response) -> Result<Json> {
    serde_json::from_slice(&small_body(response)?).context("the registry's answer is not JSON")
}
