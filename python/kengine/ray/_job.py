"""The few flags of kengine's command line that the driver must understand. kengine checks the others."""

from dataclasses import dataclass
from pathlib import Path

_SWITCHES = ("--force", "--json")
# --prompt is here because its value may look like a flag.
_VALUED = ("--out", "--threads", "--shard", "--device", "--model", "--input", "--probe", "--set", "--prompt")
# They change no result, so the driver sets them for each shard and for the merge.
_DRIVERS = ("--out", "--threads", *_SWITCHES)


class JobError(Exception):
    """Trying again would not help."""


@dataclass(frozen=True)
class Argument:
    """A flag with its value, or any other word."""

    flag: str
    value: str | None = None
    is_joined: bool = False

    def words(self) -> list[str]:
        if self.value is None:
            return [self.flag]
        return [f"{self.flag}={self.value}"] if self.is_joined else [self.flag, self.value]


@dataclass(frozen=True)
class Job:
    arguments: list[Argument]
    """What all shards have in common."""
    out: Path
    force: bool
    json: bool
    threads: int | None
    needs_gpu: bool


def read_job(words: list[str]) -> Job:
    words = words[1:] if words[:1] == ["--"] else words
    if words[:1] not in (["sweep"], ["score"]):
        raise JobError("name the job, sweep or score, after the options of kengine-ray")
    arguments = _split(words)

    def only(flag: str) -> str | None:
        values = [argument.value or "" for argument in arguments if argument.flag == flag]
        if len(values) > 1:
            raise JobError(f"{flag} is given twice")
        return values[0] if values else None

    out, threads, device = only("--out"), only("--threads"), only("--device") or "cpu"
    if only("--help") is not None or only("-h") is not None:
        raise JobError(f"the job's flags are kengine's: see `kengine {words[0]} --help`")
    if only("--shard") is not None:
        raise JobError("--shard is set for each worker: put --shards N before the job instead")
    if not out:
        raise JobError("the job needs --out")
    if threads is not None and not (threads.isdecimal() and int(threads) > 0):
        raise JobError(f"--threads {threads} is not a number from 1 up")
    if device.startswith("cuda:"):
        raise JobError("Ray chooses each shard's GPU: use --device cuda")
    return Job(
        arguments=[argument for argument in arguments if argument.flag not in _DRIVERS],
        out=Path(out),
        force=only("--force") is not None,
        json=only("--json") is not None,
        threads=None if threads is None else int(threads),
        needs_gpu=device == "cuda",
    )


def _split(words: list[str]) -> list[Argument]:
    arguments, rest = [], iter(words)
    for word in rest:
        flag, equals, joined = word.partition("=")
        if flag not in _VALUED:
            arguments.append(Argument(word))
            continue
        value = joined if equals else next(rest, None)
        if value is None or (value.startswith("--") and not equals and flag != "--prompt"):
            raise JobError(f"{flag} needs a value")
        arguments.append(Argument(flag, value, bool(equals)))
    return arguments
