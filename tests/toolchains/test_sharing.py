import base64
import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import job

# bcrypt of "secret".
PASSWORD_FILE = "ada:$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW\n"
LOGIN = base64.b64encode(b"ada:secret").decode()


def pack(folder, share):
    folder.write("thin/probe.toml", f"built_in = 'top-p'\n[options]\np = {share}")
    folder.kengine("probe pack thin --out thin.kprobe")
    return (folder.path / "thin.kprobe").read_bytes()


def share_used(folder, reference):
    folder.kengine(job(f"--probe {reference}"))
    return json.loads((folder.path / "out/run.json").read_text())["probes"][0]["options"]["p"]


def test_a_bundle_is_pulled_once_verified_and_then_works_offline(folder, registry):
    host, process = registry()
    tag = f"oci://{host}/lab/shared:1"
    pack(folder, 0.5)
    elsewhere = ["env", f"KENGINE_CACHE={folder.path}/other", "kengine", "probe", "push", "thin.kprobe"]
    pinned = folder.run(*elsewhere, tag).stdout.strip()
    assert share_used(folder, tag) == 0.5

    second = pack(folder, 0.75)
    folder.run(*elsewhere, f"{host}/lab/shared:1")
    assert share_used(folder, tag) == 0.5
    folder.kengine(f"probe pull {tag}")
    assert (folder.path / "shared.kprobe").read_bytes() == second
    assert "no such bundle" in folder.error(f"probe pull {host}/lab/shared:2")

    for entry in (folder.path / "cache/bundles").iterdir():
        entry.write_bytes(b"damaged")
    assert [share_used(folder, tag), share_used(folder, pinned)] == [0.75, 0.5]
    stored = next(path for path in (folder.path / "store").rglob("data") if path.read_bytes() == second)
    stored.write_bytes(second[:-1] + b"!")
    assert "does not match its digest" in folder.error(f"probe pull {tag} --out other.kprobe")
    assert not (folder.path / "other.kprobe").exists()

    for share in [0.25, 0.125]:
        pack(folder, share)
        folder.kengine(f"probe push thin.kprobe {host}/lab/thin")
        assert share_used(folder, f"oci://{host}/lab/thin") == share
    unshared = pack(folder, 0.375)
    assert "another bundle" in folder.error(f"probe pull {host}/lab/thin")
    assert (folder.path / "thin.kprobe").read_bytes() == unshared

    process.kill()
    process.wait()
    assert [share_used(folder, tag), share_used(folder, pinned)] == [0.75, 0.5]
    assert "cannot reach" in folder.error(job(f"--probe oci://{host}/lab/other"))


def test_a_password_comes_from_dockers_config_or_its_helper(folder, registry):
    folder.write("passwords", PASSWORD_FILE)
    host, _ = registry(auth={"htpasswd": {"realm": "test", "path": str(folder.path / "passwords")}})
    packed, push = pack(folder, 0.5), f"probe push thin.kprobe {host}/thin"
    assert f"docker login {host}" in folder.error(push)
    folder.write("docker/config.json", json.dumps({"auths": {host: {"auth": base64.b64encode(b"ada:wrong").decode()}}}))
    assert "401" in folder.error(push)
    folder.write("docker/config.json", json.dumps({"auths": {host: {"auth": LOGIN}}}))
    folder.kengine(push)

    folder.write("docker/config.json", json.dumps({"credHelpers": {host: "test"}}))
    folder.write(
        "docker/docker-credential-test", '#!/bin/sh\ncat > /dev/null\necho \'{"Username": "ada", "Secret": "secret"}\''
    )
    (folder.path / "docker/docker-credential-test").chmod(0o755)
    folder.environment["PATH"] += f":{folder.path}/docker"
    folder.kengine(f"probe pull {host}/thin --out pulled.kprobe")
    assert (folder.path / "pulled.kprobe").read_bytes() == packed


@pytest.fixture
def token_gate(registry):
    """Stands before a real registry, and asks for a token as public ones do."""
    behind, _ = registry()

    class Gate(BaseHTTPRequestHandler):
        timeout = 0.2

        def do_GET(self):
            given, status, body = self.headers["Authorization"], 401, b""
            if self.path.startswith("/token?service=gate&scope=repository%3Athin%3Apull") and given == f"Basic {LOGIN}":
                status, body = 200, b'{"token": "granted"}'
            elif given == "Bearer granted":
                request = urllib.request.Request(
                    f"http://{behind}{self.path}", headers={"Accept": self.headers["Accept"]}
                )
                status, body = 200, urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
            self.send_response(status)
            self.send_header("WWW-Authenticate", f'Bearer realm="http://{host}/token",service="gate"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield host, behind
        server.shutdown()


def test_a_password_is_exchanged_for_a_token(folder, token_gate):
    host, behind = token_gate
    pack(folder, 0.5)
    folder.kengine(f"probe push thin.kprobe {behind}/thin")
    assert "401" in folder.error(f"probe pull {host}/thin")
    folder.write("docker/config.json", json.dumps({"auths": {host: {"auth": LOGIN}}}))
    assert share_used(folder, f"oci://{host}/thin") == 0.5
