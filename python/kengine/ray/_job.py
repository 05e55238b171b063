"""A job as `kengine plan` describes it. Only kengine parses a job's flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

# kengine spells `--device cuda` in this way, and Ray makes a worker's only GPU the first one.
_FIRST_GPU = "cuda:0"


class JobError(Exception):
    """The job has failed in a way that another attempt would not mend."""


class ModelPlan(TypedDict):
    name: str
    device: str
    threads: int | None
    cache_bytes: int | None


class Source(TypedDict):
    contents: Literal["stdin"] | dict[str, str]
    """Any other contents have one key, such as `file` or `prompt`."""
    label: str | None


class Input(TypedDict):
    sources: list[Source]


class ProbePlan(TypedDict):
    probes: list[str]
    options: list[str]


class Plan(TypedDict):
    """These are the fields of a plan that the driver reads. It passes the others on unchanged."""

    model: ModelPlan
    against: NotRequired[str]
    input: Input
    probes: NotRequired[ProbePlan]
    shard: dict[str, int] | None


class Destination(TypedDict):
    out: str | None
    force: bool
    restart: bool
    command: list[str]
    recipe: list[str]
    """The recipe is the command without the flags that change no result."""


class ProbeFile(TypedDict):
    """The entry `plan["probes"][list][index]` ends in `path`."""

    list: Literal["probes", "options"]
    index: int
    path: str


@dataclass(frozen=True)
class Job:
    """The fields are those that `kengine plan` prints."""

    plan: Plan
    destination: Destination
    json: bool
    probe_files: list[ProbeFile]
    library: str | None = None
    """The extension module that holds the program, if the command is the wheel's script."""

    def __post_init__(self) -> None:
        if self.plan["shard"] is not None:
            raise JobError("--shard is set for each worker: put --shards N before the job instead")
        if not self.destination["out"]:
            raise JobError("the job needs --out")
        if self.plan["model"]["device"].startswith("cuda:") and not self.needs_gpu:
            raise JobError("Ray chooses each shard's GPU: use --device cuda")

    @property
    def out(self) -> Path:
        return Path(self.destination["out"] or "")

    @property
    def force(self) -> bool:
        return self.destination["force"]

    @property
    def restart(self) -> bool:
        return self.destination["restart"]

    @property
    def threads(self) -> int | None:
        return self.plan["model"]["threads"]

    @property
    def needs_gpu(self) -> bool:
        return self.plan["model"]["device"] == _FIRST_GPU
