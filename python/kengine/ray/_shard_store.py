"""Keeps finished shards beside --out until they are merged, so that stopping the driver loses none."""

import fcntl
import json
import os
import shutil
from pathlib import Path, PurePosixPath
from typing import Self

from kengine._terminal import note
from kengine.ray._job import Job, JobError

MAX_SHARDS = 4096
_MANIFEST = "kengine-ray.json"


def check_out(job: Job) -> None:
    """Refuses an --out that the merge would refuse only after all the work."""
    if os.path.lexists(job.out) and not job.out.is_dir():
        raise JobError(f"--out {job.out} is not a folder")
    if not job.force and job.out.is_dir() and any(job.out.iterdir()):
        raise JobError(f"{job.out} is not empty: add --force to replace earlier results in it")


def path_within(folder: Path, name: str) -> Path:
    """Returns the path of a file that a node names, which must lie in `folder`."""
    path = PurePosixPath(name)
    if path.is_absolute() or not path.parts or ".." in path.parts or "\0" in name:
        raise JobError(f"a node sent a file named {name}, which is outside its shard")
    return folder / path


class ShardStore:
    """`count` is None until the user, an earlier attempt or `begin` has set it."""

    def __init__(self, job: Job, key: str, count: int | None) -> None:
        out = job.out.resolve()
        self._folder = out.parent / f"{out.name}.shards"
        self._job, self._key, self.count = job, key, count

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self._folder, os.O_RDONLY)
        try:
            self._acquire_lock()
            self._resume_or_clear()
        except BaseException:
            os.close(self._lock)
            raise
        return self

    def __exit__(self, *failure: object) -> None:
        if finished := self._finished():
            command = "the same command without --restart" if self._job.restart else "the same command"
            note(f"{len(finished)} of {self.count} shards are kept in {self._folder}, for {command} to use.")
        else:
            self.remove()
        os.close(self._lock)

    def _acquire_lock(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(f"another kengine-ray is writing to {self._folder}") from None
        except OSError:
            # Some file systems cannot lock.
            pass

    def _resume_or_clear(self) -> None:
        if not any(self._folder.iterdir()):
            return
        try:
            earlier = json.loads((self._folder / _MANIFEST).read_bytes())
            key, count = earlier["key"], earlier["shards"]
        except (OSError, ValueError, KeyError, TypeError):
            raise JobError(f"{self._folder} is in the way, and kengine-ray did not write it: move it") from None
        if key == self._key and self.count in (None, count) and self._finished() and not self._job.restart:
            self.count = count
        elif self._job.force or self._job.restart or not self._finished():
            for path in self._folder.iterdir():
                if path.is_dir():
                    shutil.rmtree(path)
        else:
            raise JobError(
                f"{self._folder} holds shards of another command, other files or another --shards: "
                "run that command again, or add --force to discard them"
            )

    def _finished(self) -> list[Path]:
        return [path for path in self._folder.glob("*") if path.name.isdecimal()]

    def begin(self, count: int) -> None:
        self.count = count
        if not self._finished():
            (self._folder / _MANIFEST).write_text(json.dumps({"key": self._key, "shards": count}))

    def folders(self) -> list[Path]:
        return [self._folder / str(index) for index in range(self.count or 0)]

    def missing(self) -> list[int]:
        return [index for index, folder in enumerate(self.folders()) if not folder.is_dir()]

    def draft(self, index: int) -> Path:
        """Returns an empty folder, which counts as a finished shard only once it is accepted."""
        draft = self._folder / f"{index}.part"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        return draft

    def accept(self, draft: Path) -> None:
        draft.rename(draft.with_suffix(""))

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
