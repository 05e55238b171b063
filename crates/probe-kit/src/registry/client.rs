//! Requests to one repository of an OCI registry, with the credentials that Docker has for it.

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use docker_credential::{CredentialRetrievalError as Missing, DockerCredential};
use kengine_hub::agent_config;
use serde_json::Value as Json;
use ureq::http::{Request, Response, StatusCode, Uri};
use ureq::{Agent, Body};

use super::reference::{Reference, is_loopback};

const MAX_ANSWER_BYTES: u64 = 1 << 20;
const DOCKER_HUB: &str = "docker.io";

pub(super) struct Client {
    agent: Agent,
    host: String,
    origin: String,
    repository: String,
    scope: String,
    authorization: Option<String>,
}

impl Client {
    /// `actions` are those of a token's scope, such as `pull,push`.
    pub fn new(Reference { host, repository, .. }: &Reference, actions: &str) -> Self {
        let config = if is_loopback(host) { agent_config().proxy(None) } else { agent_config() };
        let agent = config.build().new_agent();
        let secure = format!("https://{}", if host == DOCKER_HUB { "registry-1.docker.io" } else { host });
        // As in Docker, only a registry on this machine may do without TLS.
        let is_plain = is_loopback(host) && agent.get(format!("{secure}/v2/")).call().is_err();
        let origin = if is_plain { format!("http://{host}") } else { secure };
        let scope = format!("repository:{repository}:{actions}");
        Self { agent, host: host.clone(), origin, repository: repository.clone(), scope, authorization: None }
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}/v2/{}/{path}", self.origin, self.repository)
    }

    /// Returns the upload URL in a response's `Location` header, if it can be trusted.
    pub fn location(&self, response: &Response<Body>) -> Result<String> {
        let location = header(response, "location").context("the registry gave no place to upload to")?;
        if location.starts_with('/') {
            return Ok(format!("{}{location}", self.origin));
        }
        self.check_trusted(location).map(|()| location.to_owned())
    }

    /// Checks a URL that the registry points to. A remote URL must use HTTPS, and only a local registry may point to
    /// this machine.
    fn check_trusted(&self, url: &str) -> Result<()> {
        let uri: Uri = url.parse().with_context(|| format!("the registry points to \"{url}\""))?;
        let is_trusted = if is_loopback(uri.host().unwrap_or_default()) {
            is_loopback(&self.host)
        } else {
            uri.scheme_str() == Some("https")
        };
        ensure!(is_trusted, "the registry points to {url}, which is not a remote https address");
        Ok(())
    }

    /// Sends a request, and authenticates if challenged. Fails unless the status is a success or is `tolerated`.
    pub fn send(
        &mut self,
        method: &str,
        url: &str,
        kind: &str,
        body: &[u8],
        tolerated: Option<StatusCode>,
    ) -> Result<Response<Body>> {
        let mut response = self.attempt(method, url, kind, body)?;
        if response.status() == StatusCode::UNAUTHORIZED && self.is_own(url) {
            self.authorization = self.authorise(header(&response, "www-authenticate").unwrap_or_default())?;
            response = self.attempt(method, url, kind, body)?;
        }
        self.check(response, tolerated)
    }

    fn is_own(&self, url: &str) -> bool {
        url.starts_with(&format!("{}/", self.origin))
    }

    fn attempt(&self, method: &str, url: &str, kind: &str, body: &[u8]) -> Result<Response<Body>> {
        let has_body = ["PUT", "POST"].contains(&method);
        let mut request =
            Request::builder().method(method).uri(url).header(if has_body { "Content-Type" } else { "Accept" }, kind);
        if self.is_own(url)
            && let Some(authorization) = &self.authorization
        {
            request = request.header("Authorization", authorization);
        }
        let response = if has_body { self.agent.run(request.body(body)?) } else { self.agent.run(request.body(())?) };
        response.map_err(|error| anyhow!("cannot reach the registry {} ({error})", self.host))
    }

    fn check(&self, mut response: Response<Body>, tolerated: Option<StatusCode>) -> Result<Response<Body>> {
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
        self.check_trusted(realm)?;
        let wanted = [("service", parameter("service").unwrap_or_default()), ("scope", &self.scope)];
        let response = match (&credential, basic) {
            (Some(DockerCredential::IdentityToken(token)), _) => {
                let own = [("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "kengine")];
                self.agent.post(realm).send_form(own.into_iter().chain(wanted))
            }
            (_, Some(basic)) => self.agent.get(realm).query_pairs(wanted).header("Authorization", basic).call(),
            _ => self.agent.get(realm).query_pairs(wanted).call(),
        };
        let answer = json(&mut self.check(response.with_context(|| format!("cannot reach {realm}"))?, None)?)?;
        let token =
            answer["token"].as_str().or(answer["access_token"].as_str()).context("the registry gave no token")?;
        Ok(Some(format!("Bearer {token}")))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Reads a response body under a small size limit, which suits anything but a bundle.
pub(super) fn small_body(response: &mut Response<Body>) -> Result<Vec<u8>> {
    response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec().context("cannot read the registry's answer")
}

fn json(response: &mut Response<Body>) -> Result<Json> {
    serde_json::from_slice(&small_body(response)?).context("the registry's answer is not JSON")
}
