import json
import socket
import subprocess
import time

import pytest
from harness import Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.fixture
def registry(folder):
    """Starts a real registry on loopback, and gives its host and its process."""
    started = []

    def start(**settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = free.getsockname()
        host, storage = f"127.0.0.1:{address[1]}", {"filesystem": {"rootdirectory": str(folder.path / "store")}}
        folder.write(
            "registry.yml", json.dumps({"version": "0.1", "storage": storage, "http": {"addr": host}} | settings)
        )
        quiet = {
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
            "env": {"PATH": folder.environment["PATH"]},
        }
        started.append(subprocess.Popen(["docker-registry", "serve", "registry.yml"], cwd=folder.path, **quiet))
        while started[-1].poll() is None:
            with socket.socket() as caller:
                if caller.connect_ex(address) == 0:
                    return host, started[-1]
            time.sleep(0.05)
        pytest.fail("the registry did not start")

    yield start
    for process in started:
        process.kill()
        process.wait()
