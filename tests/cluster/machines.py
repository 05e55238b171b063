"""A driver and Ray nodes on this machine. Each sees a disk of its own at the same path, as on separate machines."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
BINARY = Path(os.environ.get("KENGINE", ROOT / "target/release/kengine"))
PATIENCE = 120
HEAD = "127.0.0.1:6379"


def until(find, what):
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def shards_under(process):
    """The kengine processes that run a shard."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if child.name() == "kengine" and "--shard" in child.cmdline():
                found.append(child)
    return found


def kill_tree(process):
    if process.poll() is not None:
        return
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    # All stop first, so that none can report the death of another.
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for member in family:
            with suppress(psutil.NoSuchProcess):
                end(member)
    process.wait()


class Driver:
    """The user's machine. The binary, the package and every input are on its disk alone."""

    def __init__(self, folder):
        self.disk = folder / "disk"
        shutil.copytree(ROOT / "python/kengine", self.disk / "python/kengine")
        shutil.copytree(ROOT / "tests/fixtures/models/tiny", self.disk / "tiny")
        self.binary = Path(shutil.copy(BINARY, self.disk / "kengine"))
        items = (ROOT / "examples/corpus.jsonl").read_text()
        (self.disk / "short.jsonl").write_text("".join(items.splitlines(keepends=True)[::3]))
        (self.disk / "corpus.jsonl").write_text(items)
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.disk),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        self.started = []

    def kengine(self, *words, stdin=None):
        command = [self.binary, *words]
        done = subprocess.run(command, cwd=self.disk, env=self.environment, input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *words, is_local=False):
        # A local cluster must stay on loopback without being told.
        own = {key: value for key, value in self.environment.items() if not key.startswith("RAY_")}
        own = own if is_local else self.environment | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        address = [] if is_local else ["--address", HEAD]
        process = subprocess.Popen(
            [sys.executable, "-m", "kengine.ray", "--kengine", self.binary, *address, *words],
            cwd=self.disk,
            env=own | {"PYTHONPATH": str(self.disk / "python")},
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        self.started.append(process)
        return process

    def finish(self, process, status=0, stdin=None):
        stdout, stderr = process.communicate(stdin, PATIENCE)
        assert process.returncode == status, stderr
        return stdout, stderr

    def run(self, *words, status=0, stdin=None):
        return self.finish(self.start(*words), status, stdin)


class Node:
    """One CPU and one GPU, which Ray takes on trust."""

    def __init__(self, folder, driver, *flags):
        self.disk, self._mount = folder, driver.disk
        self.disk.mkdir()
        hide = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount --bind "$0" "$1" && shift && exec "$@"']
        start = [sys.executable, Path(__file__).with_name("start_node.py"), "--num-cpus=1", "--num-gpus=1"]
        start += [f"--object-store-memory={100 << 20}", '--resources={"TPU": 0}']
        # Ports of the system's choosing, since two nodes share this machine.
        start += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        log = folder.with_suffix(".log")
        with log.open("w") as file:
            command = [*hide, self.disk, driver.disk, *start, *flags]
            environment = driver.environment | {"PYTHONUNBUFFERED": "1"}
            self.process = subprocess.Popen(command, cwd="/", env=environment, stdout=file, stderr=file)
        try:
            until(lambda: "Ray runtime started" in log.read_text() or self.process.poll() is not None, "a node")
            assert self.process.poll() is None, log.read_text()
        except BaseException:
            self.kill()
            raise

    @classmethod
    def head(cls, folder, driver, temporary):
        # Ray would take a quarter of a minute to give a node up.
        settings = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
        flags = ["--port=6379", f"--system-config={json.dumps(settings)}"]
        return cls(folder, driver, "--head", "--include-dashboard=false", f"--temp-dir={temporary}", *flags)

    @classmethod
    def other(cls, folder, driver):
        return cls(folder, driver, f"--address={HEAD}")

    def sees(self, path):
        return Path(f"/proc/{self.process.pid}/root{path}").exists()

    def freeze_shard(self, has_begun):
        """Stops a kengine in mid-run, once `has_begun` holds for its run folder, and returns the process."""

        def find():
            for shard in shards_under(self.process):
                with suppress(psutil.NoSuchProcess, FileNotFoundError):
                    out = self.disk / Path(shard.cwd()).relative_to(self._mount) / "shard"
                    if has_begun(out):
                        shard.suspend()
                        if json.loads((out / "run.json").read_text())["finished"] is False:
                            return shard
                        shard.resume()
            return None

        return until(find, "a shard in mid-run")

    def kill(self):
        kill_tree(self.process)
