"""The driver's side of one attempt at a shard: it sends what the node lacks, waits, and fetches the result."""

import json
import os
import threading
from collections import deque
from pathlib import Path
from typing import Any

import ray

from kengine._run import RECORD
from kengine.ray._binary import cause
from kengine.ray._job import JobError
from kengine.ray._kept import place_within
from kengine.ray._parcels import Order, Parcel

_CHUNK_BYTES = 8 << 20
_CHUNKS_IN_FLIGHT = 3
# Bounds the driver's memory, however many shards run.
_TRANSFERS = threading.Semaphore(8)
_BAD_INPUT = 2


class ShardError(Exception):
    """Another attempt may succeed."""


class AbandonedError(Exception):
    """The job is over."""


class Attempt:
    def __init__(self, worker: Any, order: Order, is_over: threading.Event) -> None:
        self._worker, self._order, self._is_over = worker, order, is_over

    def place(self, index: int, count: int) -> str:
        """Waits for room on a node, and returns its name."""
        return str(self._get(self._worker.open.remote(f"{self._order.key}-{index}-of-{count}")))

    def run(self, flags: list[str]) -> None:
        order = self._order
        for parcel in order.parcels.values():
            if self._get(self._worker.lacks.remote(parcel.key)):
                self._send(parcel)
        keys = {folder: parcel.key for folder, parcel in order.parcels.items()}
        self._get(self._worker.start.remote([*order.command, *flags], keys, order.stdin, order.environment))
        while (ending := self._get(self._worker.wait.remote(5))) is None:
            pass
        status, message = ending[0], order.as_typed(cause(ending[1]))
        if status == _BAD_INPUT:
            raise JobError(message)
        if status < 0:
            raise ShardError(f"kengine was killed by signal {-status}")
        if status > 0:
            raise ShardError(f"kengine exited with {status}: {message}")

    def fetch(self, folder: Path) -> None:
        for name, size in self._get(self._worker.results.remote()).items():
            path = place_within(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with _TRANSFERS, path.open("xb") as file:
                for offset in range(0, size, _CHUNK_BYTES):
                    file.write(self._get(self._worker.read.remote(name, offset, _CHUNK_BYTES)))
        # The report shows the model and the command, and `prune` and `rerun` look for the model by that name.
        record = self._as_typed(json.loads((folder / RECORD).read_bytes()))
        (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n")
        self._get(self._worker.discard.remote())

    def _send(self, parcel: Parcel) -> None:
        pending: deque[Any] = deque()
        with _TRANSFERS:
            for name, path in parcel.files.items():
                is_program = os.access(path, os.X_OK)
                with path.open("rb") as file:
                    # An empty file takes one chunk too.
                    for offset in range(0, max(path.stat().st_size, 1), _CHUNK_BYTES):
                        chunk = file.read(_CHUNK_BYTES)
                        pending.append(self._worker.write.remote(parcel.key, name, offset, chunk, is_program))
                        if len(pending) == _CHUNKS_IN_FLIGHT:
                            self._get(pending.popleft())
            for written in pending:
                self._get(written)
        self._get(self._worker.seal.remote(parcel.key))

    def _as_typed(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._as_typed(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._as_typed(inner) for inner in value]
        return self._order.as_typed(value) if isinstance(value, str) else value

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
