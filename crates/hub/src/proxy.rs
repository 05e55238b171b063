//! Chooses a proxy. ureq's own choice would put `ALL_PROXY` before the variable for the scheme, unlike curl and Python.

use anyhow::{Context, Result};
use kengine_base::variable;
use ureq::Proxy;

fn in_either_case(name: &str) -> Option<String> {
    variable(&name.to_lowercase()).or_else(|| variable(name))
}

pub(crate) fn for_scheme(scheme: &str) -> Result<Option<Proxy>> {
    let own = if scheme == "http" { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let names = [own, "HTTPS_PROXY", "ALL_PROXY", "HTTP_PROXY"];
    let Some((name, address)) = names.into_iter().find_map(|name| Some((name, in_either_case(name)?))) else {
        return Ok(None);
    };
    // The address may hold a password, so the error does not repeat it.
    with_exceptions(&address).ok().map(Some).with_context(|| format!("{name} is not the address of a proxy"))
}

/// ureq takes the exceptions of `NO_PROXY` only for a proxy that is built from its parts.
fn with_exceptions(address: &str) -> Result<Proxy, ureq::Error> {
    let parsed = Proxy::new(address)?;
    let mut proxy = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
    if let Some(username) = parsed.username() {
        proxy = proxy.username(username);
    }
    if let Some(password) = parsed.password() {
        proxy = proxy.password(password);
    }
    let exceptions = in_either_case("NO_PROXY").unwrap_or_default();
    let hosts = exceptions.split(',').map(str::trim).filter(|host| !host.is_empty());
    hosts.fold(proxy, |proxy, host| proxy.no_proxy(host)).build()
}
