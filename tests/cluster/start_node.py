"""`ray start` on loopback, without its look-ups of outside addresses. The arguments are that command's."""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

# Before the environment changes: with the setting that keeps Ray on loopback, this command would join no cluster.
import ray  # noqa: F401

# Taken out again, because Ray hands the path on to its workers, which must do without the package.
sys.path.insert(0, str(Path(__file__).parents[2] / "python"))
from kengine.ray._cluster import LOCAL_ENVIRONMENT, without_api_server  # noqa: E402

del sys.path[0]
os.environ.update(LOCAL_ENVIRONMENT)

on_loopback = mock.patch("ray._private.services.node_ip_address_from_perspective", return_value="127.0.0.1")
with without_api_server(), on_loopback:
    sys.argv[1:1] = ["start", "--block"]
    runpy.run_module("ray.scripts.scripts", run_name="__main__")
