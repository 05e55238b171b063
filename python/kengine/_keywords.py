"""The keyword arguments of each job. Each is the command's flag of that name, which `kengine JOB --help` describes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from kengine._items import Path
from kengine._session import AnyProbe

Numbers: TypeAlias = int | Iterable[int] | str
"""Such as 3, range(4) or "0-3,7"."""
Cells: TypeAlias = Iterable[tuple[int, int]] | str
"""Such as [(3, 7), (5, 1)] or "3:7,5:1"."""


class Settings(TypedDict, total=False):
    precision: str
    device: str
    threads: int
    kernel: str
    batch_tokens: int
    cache_mib: int
    date: str
    latent_norm_eps: float


class Folder(TypedDict, total=False):
    out: Path | None
    force: bool
    format: Literal["parquet", "jsonl", "csv"]


class Prompting(TypedDict, total=False):
    chat: bool
    join: str
    template_var: Mapping[str, Any]
    add_bos: bool


class Reading(Prompting, total=False):
    input_format: Literal["jsonl", "csv", "parquet", "text", "lines"]
    field: Mapping[str, str]
    text_field: str
    window: int
    limit: int
    shuffle: bool
    skip_invalid: bool
    seed: int


class Probing(TypedDict, total=False):
    probes: Sequence[AnyProbe]
    #: By `PROBE.KEY`, as `--set` takes them.
    options: Mapping[str, object]
    probe_timeout: float
    probe_memory_mib: int
    probe_output_mib: int
    probe_log_mib: int


class Tracing(Settings, Prompting, Probing, total=False):
    seed: int


class Generating(Settings, Folder, Reading, Probing, total=False):
    max_tokens: int
    ignore_eos: bool
    stop: str | Sequence[str]
    temperature: float
    top_k: int
    top_p: float


class Scoring(Settings, Folder, Reading, Probing, total=False):
    by: str | Sequence[str]
    against: Path
    probed_only: bool
    llama_perplexity: bool
    kl_divergence_base: Path
    shard: str


class Sweeping(Settings, Folder, Reading, total=False):
    method: Literal["exact", "gradient"]
    mode: Literal["zero", "route-around", "swap", "mask"]
    scope: Literal["sequence", "token"]
    layers: Numbers
    experts: Numbers
    by: str | Sequence[str]
    draws: int
    replacement: int
    samples: int
    confirm: int
    audit: int
    proxies_only: bool
    together: Cells
    random_sets: int
    shard: str
    restart: bool


class Patching(Settings, Folder, Reading, total=False):
    sites: str | Sequence[str]
    layers: Numbers
    positions: Numbers
    experts: Numbers
    together: bool


class Recording(Settings, Folder, Reading, Probing, total=False):
    follow: Path
    max_tokens: int
    ignore_eos: bool
    stages: Literal["whole", "digests"]
    whole_layers: Numbers
    goldens: Path


class Pruning(Settings, Reading, total=False):
    keep: int
    by: Literal["kl", "delta-nll", "reap", "frequency", "mean-norm", "random"]
    rounds: int
    remove: Cells
    force: bool
    restart: bool


class Comparing(Folder, total=False):
    band: float
    top: int
    window: str
    walk_steps: int
    rounding_ulps: float
    positions: str
    reference_positions: str
    prompt_length: int
    reference_arm: str
    candidate_arm: str


class Explaining(Settings, Comparing, total=False):
    repair: str | Sequence[str]
