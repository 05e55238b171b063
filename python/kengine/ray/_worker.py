"""Runs one attempt at a shard on a node. Ray sends this code there, so it may import only the standard library."""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_UNUSED_SECONDS = 7 * 24 * 3600
SHARD_FOLDER, PLAN_FILE, _LOG = "shard", "plan.json", "stderr"
LIBRARY = "_native.abi3.so"
# The launcher has Linux kill kengine when the worker dies. Popen's preexec_fn is unsafe beside Ray's threads.
_LAUNCHER = f"""
import ctypes, os, signal, sys
PR_SET_PDEATHSIG = 1
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
if os.getppid() == int(sys.argv[1]):
    try:
        if os.path.basename(sys.argv[2]) == "{LIBRARY}":
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            sys.path.insert(0, os.path.dirname(sys.argv[2]))
            sys.exit(__import__("_native").main(sys.argv[2:], sys.argv[2]))
        os.execvp(sys.argv[2], sys.argv[2:])
    except (OSError, ImportError) as error:
        sys.exit(f"cannot start {{sys.argv[2]}}: {{getattr(error, 'strerror', error)}}")
"""


def cache_folder() -> Path:
    """Returns the folder that kengine itself uses as its cache."""
    user = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("KENGINE_CACHE") or Path(user, "kengine")).absolute()


class Worker:
    """The node's store has a folder for each artifact and running shard, each with a lock that dates its last use."""

    def __init__(self) -> None:
        self._store = cache_folder() / "ray"
        self._locks: dict[str, BinaryIO] = {}

    def open(self, name: str) -> str:
        """Returns the node's name. An attempt that was killed here has left its folder, from which a sweep resumes."""
        self._store.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._evict()
        self._lock(name)
        self._work = self._store / name
        self._work.mkdir(exist_ok=True)
        return socket.gethostname()

    def lacks(self, key: str) -> bool:
        """If the node lacks the artifact, its other workers wait until this one has committed it or has died."""
        self._lock(key)
        if (self._store / key).is_dir():
            self._locks[key].close()
            return False
        shutil.rmtree(self._draft(key), ignore_errors=True)
        self._draft(key).mkdir()
        return True

    def write(self, key: str, name: str, offset: int, chunk: bytes, is_program: bool) -> None:
        path = self._draft(key) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o700 if is_program else 0o600), "wb") as file:
            file.seek(offset)
            file.write(chunk)
        self._touch()

    def commit(self, key: str) -> None:
        self._draft(key).rename(self._store / key)
        self._locks[key].close()

    def start(self, command: list[str], plan: str, artifacts: dict[str, str], stdin: str | None) -> None:
        """Starts `command` beside a file with the text `plan`. `artifacts` has the key of each folder that it reads."""
        for folder, key in artifacts.items():
            (self._work / folder).unlink(missing_ok=True)
            (self._work / folder).symlink_to(self._store / key)
        (self._work / PLAN_FILE).write_text(plan, encoding="utf-8")
        launch = [sys.executable, "-I", "-c", _LAUNCHER, str(os.getpid()), *command]
        with open(self._work / stdin if stdin else os.devnull, "rb") as source, (self._work / _LOG).open("wb") as log:
            self._process = subprocess.Popen(
                launch, cwd=self._work, stdin=source, stdout=subprocess.DEVNULL, stderr=log
            )

    def wait(self, seconds: float) -> tuple[int, str] | None:
        """Returns kengine's exit status and the end of its stderr, or None while it runs."""
        self._touch()
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        with (self._work / _LOG).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - (1 << 16)))
            return status, log.read().decode(errors="replace")

    def results(self) -> dict[str, int]:
        """Returns the size of each file that the shard wrote."""
        out = self._work / SHARD_FOLDER
        return {path.relative_to(out).as_posix(): path.stat().st_size for path in out.rglob("*") if path.is_file()}

    def read(self, name: str, offset: int, size: int) -> bytes:
        with (self._work / SHARD_FOLDER / name).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def discard(self) -> None:
        shutil.rmtree(self._work, ignore_errors=True)

    def _draft(self, key: str) -> Path:
        return self._store / f"{key}.part"

    def _lock(self, name: str) -> None:
        self._locks[name] = (self._store / f"{name}.lock").open("wb")
        fcntl.flock(self._locks[name], fcntl.LOCK_EX)

    def _touch(self) -> None:
        for lock in self._locks.values():
            Path(lock.name).touch()

    def _evict(self) -> None:
        for lock in self._store.glob("*.lock"):
            # Another worker may be at the same entry.
            with suppress(BlockingIOError, FileNotFoundError), lock.open("r+b") as file:
                if time.time() - lock.stat().st_mtime < _UNUSED_SECONDS:
                    continue
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(self._draft(lock.stem), ignore_errors=True)
                # The folder is renamed first, so that half an artifact is never taken for a whole one.
                with suppress(FileNotFoundError):
                    shutil.rmtree(lock.with_suffix("").rename(self._draft(lock.stem)), ignore_errors=True)
                lock.unlink()
