"""Joins a Ray cluster, or starts one that talks to nothing outside this machine."""

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from kengine.ray._job import JobError

# Ray reads these variables as it is imported.
LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this variable keeps Ray on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextmanager
def without_api_server() -> Iterator[None]:
    """Even with the dashboard and usage statistics off, Ray's API server asks the clouds' metadata services.

    Ray has no setting to leave it out. If a later Ray renames the method, the patch fails and nothing is started.
    """
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    remote = None if address in ("", "local") else address
    if remote:
        _check_reachable(remote)
    else:
        os.environ.update(LOCAL_ENVIRONMENT)
    import ray

    try:
        try:
            # Ray would put a handler of its own in place of ours.
            with mock.patch("ray._private.utils.set_sigterm_handler"):
                if remote:
                    ray.init(remote, log_to_driver=False, logging_level=logging.ERROR)
                else:
                    with without_api_server(), _stops_deferred():
                        # Ray would ask a metadata service about any TPU that it found.
                        ray.init("local", resources={"TPU": 0}, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise JobError(f"cannot {f'join Ray at {remote}' if remote else 'start Ray'}: {error}") from None
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fails at once on an address that Ray would go on trying for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise JobError(f"the address {address} is not HOST:PORT")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
    except OSError as error:
        raise JobError(f"cannot reach Ray at {address}: {error}") from None


@contextmanager
def _stops_deferred() -> Iterator[None]:
    """A cluster that is stopped while it starts leaves processes behind."""
    received: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM)
    handlers = {stop: signal.signal(stop, lambda number, _: received.append(number)) for stop in stops}
    try:
        yield
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
        if received:
            signal.raise_signal(received[0])
