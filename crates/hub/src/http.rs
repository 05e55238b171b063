//! The rules for every request that kengine makes: which proxy it takes, which redirects it follows, who may see a
//! credential, and when it is tried again.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::Reporter;
use ureq::http::{self, Method, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use crate::{proxy, settings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;

/// The seconds to wait before each further attempt, if a busy server names no time. They are huggingface_hub's.
const BACK_OFF: [u64; 5] = [1, 2, 4, 8, 8];

/// A server that asks for a longer wait than this is not waited for. The hub's rate limits last five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub type Response = http::Response<Body>;

pub struct Request<'a> {
    pub method: Method,
    pub url: Url,
    pub headers: Vec<(&'static str, String)>,
    pub body: Option<&'a [u8]>,
    /// The `Authorization` header. It is sent only to the scheme, host and port of `url`.
    pub authorization: Option<String>,
    /// Whether to wait and ask again while the server is busy.
    pub is_patient: bool,
}

impl Request<'_> {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: Vec::new(), body: None, authorization: None, is_patient: true }
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub struct Http<'a> {
    agent: Agent,
    reporter: &'a dyn Reporter,
    uses_proxy: bool,
}

impl<'a> Http<'a> {
    /// Makes a client that trusts the system's certificates and gives up on a stalled connection.
    pub fn new(uses_proxy: bool, reporter: &'a dyn Reporter) -> Self {
        #[allow(deprecated, reason = "the other provider takes minutes to build")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .user_agent(concat!("kengine/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(settings::patience()));
        Self { agent: config.build().new_agent(), reporter, uses_proxy }
    }

    /// Sends a request, and returns the last response whatever its status. `follows` is asked about each redirect: it
    /// may refuse the address, or return false to have the redirect itself returned.
    pub fn send(&self, request: &Request, follows: impl Fn(&Response, &Url) -> Result<bool>) -> Result<Response> {
        let mut url = request.url.clone();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_until_served(request, &url)?;
            let Some(location) = header(&response, "location").filter(|_| response.status().is_redirection()) else {
                return Ok(response);
            };
            let next = url.join(location).with_context(|| format!("{} redirects to no valid address", site(&url)))?;
            if !follows(&response, &next)? {
                return Ok(response);
            }
            let (from, to) = (site(&url), site(&next));
            ensure!(
                url.scheme() != "https" || next.scheme() == "https",
                "{from} redirects to {to}, which is not https"
            );
            // A body may hold a credential too.
            ensure!(request.body.is_none() || from == to, "{from} redirects an upload to {to}");
            url = next;
        }
        bail!("{} redirects in a loop", site(&request.url))
    }

    fn send_until_served(&self, request: &Request, url: &Url) -> Result<Response> {
        let mut response = self.send_once(request, url)?;
        for seconds in BACK_OFF {
            let status = response.status();
            if !(request.is_patient && is_busy(status)) {
                break;
            }
            let wait = requested_wait(&response).unwrap_or(Duration::from_secs(seconds));
            let (site, seconds) = (site(url), wait.as_secs_f64().ceil());
            ensure!(wait <= LONGEST_WAIT, "{site} answers {status}, and asks to be left alone for {seconds} s");
            self.reporter.note(&format!("{site} answers {status}: trying again in {seconds} s"));
            std::thread::sleep(wait);
            response = self.send_once(request, url)?;
        }
        Ok(response)
    }

    fn send_once(&self, request: &Request, url: &Url) -> Result<Response> {
        let mut message = http::Request::builder().method(&request.method).uri(url.as_str());
        for (name, value) in &request.headers {
            message = message.header(*name, value);
        }
        if let Some(authorization) = request.authorization.as_ref().filter(|_| url.origin() == request.url.origin()) {
            message = message.header("Authorization", authorization);
        }
        let (agent, proxy) = (&self.agent, if self.uses_proxy { proxy::for_scheme(url.scheme())? } else { None });
        let response = match request.body {
            Some(body) => agent.run(agent.configure_request(message.body(body)?).proxy(proxy).build()),
            None => agent.run(agent.configure_request(message.body(())?).proxy(proxy).build()),
        };
        response.with_context(|| format!("cannot reach {}, so check the network", site(url)))
    }
}

/// An address without its path, which may be signed and so must not be shown.
fn site(url: &Url) -> String {
    url.origin().ascii_serialization()
}

fn is_busy(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429) || (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED)
}

/// Reads `Retry-After`, which holds seconds or a date, or else the hub's `RateLimit: "resolvers";r=0;t=SECONDS`.
fn requested_wait(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |date: &str| {
        let then = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date).ok()?;
        Some(then.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default())
    };
    let rate_limit = || {
        let part = |key: &str| header(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix(key));
        (part("r=")? == "0").then(|| seconds(part("t=")?))?
    };
    header(response, "retry-after").and_then(|value| seconds(value).or_else(|| until(value))).or_else(rate_limit)
}
