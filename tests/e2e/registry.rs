//! Pulls from a mock OCI registry on the loopback interface. `tests/toolchains` has the tests against a real one.

use serde_json::json;

use crate::bundles::with_bundle;
use crate::mock::{self, Server, empty, with_body};

/// Starts a registry that is busy at first, wants an anonymous token, and sends the client to `storage` for the bundle.
fn registry(bundle: &[u8], storage: String) -> Server {
    let kind = "application/vnd.kengine.probe.bundle.v1.tar+gzip";
    let layer = json!({"mediaType": kind, "digest": format!("sha256:{}", mock::sha256(bundle)), "size": bundle.len()});
    let mut refusals =
        ["429 Too Many Requests\r\nRetry-After: 0", "503 Service Unavailable\r\nRetry-After: 0"].into_iter();
    Server::new(move |request| match mock::path(request) {
        _ if refusals.len() > 0 => empty(refusals.next()?),
        path if path.starts_with("/token?") => with_body(r#"{"token": "granted"}"#),
        _ if !request.contains("Bearer granted") => {
            empty("401 Unauthorized\r\nWWW-Authenticate: Bearer realm=\"/token\"")
        }
        path if path.contains("/manifests/") => with_body(json!({"layers": [layer]}).to_string()),
        _ => empty(&format!("307 Temporary Redirect\r\nLocation: {storage}/blob")),
    })
}

#[test]
fn a_pull_waits_for_the_registry_needs_no_helper_and_keeps_its_token() {
    let scratch = with_bundle();
    let (bundle, served) = (scratch.bytes("x.kprobe"), scratch.bytes("x.kprobe"));
    let storage = Server::new(move |_| with_body(served.clone()));
    scratch.write("docker/config.json", r#"{"credsStore": "not-installed"}"#);
    let pull = |registry: &Server| {
        let launch = scratch.kengine(&format!("probe pull {}/lab/x --out pulled.kprobe", registry.host));
        launch.env("DOCKER_CONFIG", scratch.path("docker")).env("KENGINE_CACHE", scratch.path("cache"))
    };
    pull(&registry(&bundle, format!("http://{}", storage.host))).succeeds();
    assert_eq!(scratch.bytes("pulled.kprobe"), bundle);
    let requests = storage.take_requests();
    assert!(requests.len() == 1 && !requests[0].contains("granted"), "{requests:?}");

    pull(&registry(&bundle, "http://storage.invalid".into())).fails(&["storage.invalid", "not a remote https address"]);
}
