import fcntl
import socket
import struct
import tempfile
from pathlib import Path

import pytest
from machines import Driver, Node, kill_tree

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


@pytest.fixture(scope="session")
def loopback():
    """The tests have a network of their own, so that Ray can reach nothing and nothing can reach Ray."""
    assert Path("/proc/net/route").read_text().splitlines()[1:] == [], "run these tests with scripts/check-cluster"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


@pytest.fixture(scope="session")
def driver(loopback, tmp_path_factory):
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as temporary:
        driver = Driver(tmp_path_factory.mktemp("driver"))
        driver.environment["TMPDIR"] = temporary
        yield driver


@pytest.fixture(autouse=True)
def no_driver_is_left(driver):
    yield
    while driver.started:
        kill_tree(driver.started.pop())


@pytest.fixture(scope="session")
def living(driver, tmp_path_factory):
    nodes = [Node.head(tmp_path_factory.mktemp("node") / "disk", driver, driver.environment["TMPDIR"] + "/head")]
    yield nodes
    for node in reversed(nodes):
        node.kill()


@pytest.fixture
def nodes(driver, living, tmp_path_factory):
    """The head and one more, which is replaced if a test has killed it."""
    if len(living) == 1 or living[-1].process.poll() is not None:
        living[1:] = [Node.other(tmp_path_factory.mktemp("node") / "disk", driver)]
    return living


@pytest.fixture
def out(driver, request):
    """A folder on the driver's disk, for one test's results."""
    folder = driver.disk / "results" / request.node.name
    folder.mkdir(parents=True)
    return folder
