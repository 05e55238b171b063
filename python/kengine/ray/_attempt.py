"""The driver's side of one attempt at a shard: it sends what the node lacks, waits, and fetches the result."""

import json
import os
import threading
from collections import deque
from pathlib import Path
from typing import Any

import ray

from kengine._run import RECORD
from kengine.ray._binary import error_message
from kengine.ray._job import JobError
from kengine.ray._shard_store import path_within
from kengine.ray._staging import Artifact, StagedJob
from kengine.ray._worker import PLAN_FILE

_CHUNK_BYTES = 8 << 20
_CHUNKS_IN_FLIGHT = 3
# This limit on transfers bounds the driver's memory, however many shards run.
_TRANSFERS = threading.Semaphore(8)
_BAD_INPUT = 2


class ShardError(Exception):
    """A shard has failed, and another attempt may succeed."""


class AbandonedError(Exception):
    """The job ended while an attempt was waiting for its worker."""


class Attempt:
    def __init__(self, worker: Any, job: StagedJob, is_over: threading.Event) -> None:
        self._worker, self._job, self._is_over = worker, job, is_over

    def schedule(self, index: int, count: int) -> str:
        """Waits for room on a node, and returns the node's name."""
        return str(self._get(self._worker.open.remote(f"{self._job.key}-{index}-of-{count}")))

    def run(self, index: int, count: int, threads: int) -> None:
        job = self._job
        for artifact in job.artifacts.values():
            if self._get(self._worker.lacks.remote(artifact.key)):
                self._send(artifact)
        keys = {folder: artifact.key for folder, artifact in job.artifacts.items()}
        command = [job.binary, "exec", PLAN_FILE, "--shard", f"{index}/{count}", "--threads", str(threads)]
        self._get(self._worker.start.remote(command, job.plan_file(), keys, job.stdin))
        while (ending := self._get(self._worker.wait.remote(5))) is None:
            pass
        status, stderr = ending
        message = job.restore_paths(error_message(stderr))
        if status == _BAD_INPUT:
            raise JobError(message)
        if status < 0:
            raise ShardError(f"kengine was killed by signal {-status}")
        if status > 0:
            raise ShardError(f"kengine exited with {status}: {message}")

    def fetch(self, folder: Path) -> None:
        for name, size in self._get(self._worker.results.remote()).items():
            path = path_within(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with _TRANSFERS, path.open("xb") as file:
                for offset in range(0, size, _CHUNK_BYTES):
                    file.write(self._get(self._worker.read.remote(name, offset, _CHUNK_BYTES)))
        # The record needs the user's own paths: the report shows them, and `prune` and `rerun` find the model there.
        record = self._restore_paths(json.loads((folder / RECORD).read_bytes()))
        (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n")
        self._get(self._worker.discard.remote())

    def _send(self, artifact: Artifact) -> None:
        pending: deque[Any] = deque()
        with _TRANSFERS:
            for name, path in artifact.files.items():
                is_program = os.access(path, os.X_OK)
                with path.open("rb") as file:
                    # An empty file takes one chunk too.
                    for offset in range(0, max(path.stat().st_size, 1), _CHUNK_BYTES):
                        chunk = file.read(_CHUNK_BYTES)
                        pending.append(self._worker.write.remote(artifact.key, name, offset, chunk, is_program))
                        if len(pending) == _CHUNKS_IN_FLIGHT:
                            self._get(pending.popleft())
            for written in pending:
                self._get(written)
        self._get(self._worker.commit.remote(artifact.key))

    def _restore_paths(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._restore_paths(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._restore_paths(inner) for inner in value]
        return self._job.restore_paths(value) if isinstance(value, str) else value

    def _get(self, reply: Any) -> Any:
        while not self._is_over.is_set():
            try:
                return ray.get(reply, timeout=0.5)
            except ray.exceptions.GetTimeoutError:
                continue
            except ray.exceptions.RayTaskError as error:
                raise ShardError(f"its worker failed: {error.cause}") from None
            except ray.exceptions.RayActorError:
                raise ShardError("its worker or its node died") from None
            except ray.exceptions.RayError as error:
                raise ShardError(str(error).strip().partition("\n")[0]) from None
        raise AbandonedError
