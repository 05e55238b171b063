"""Schedules the shards on the cluster, and retries each until it has finished or has failed too often."""

import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass

import ray

from kengine._terminal import note
from kengine.ray import _worker
from kengine.ray._attempt import Attempt, ShardError
from kengine.ray._job import Job, JobError
from kengine.ray._shard_store import MAX_SHARDS, ShardStore
from kengine.ray._staging import StagedJob

# Each shard that runs, or waits for room, takes a thread of the driver.
_MAX_AT_ONCE = 512


@dataclass(frozen=True)
class _Resources:
    """One shard reserves these resources on its node."""

    cpus: int
    gpus: int

    def __str__(self) -> str:
        return f"{self.cpus} CPU{'s' * (self.cpus > 1)}{' and a GPU' * self.gpus}"

    def capacity(self) -> int:
        """Returns how many shards the cluster can run at once."""
        return sum(min(cpus // self.cpus, gpus) if self.gpus else cpus // self.cpus for cpus, gpus in _nodes())


def _nodes() -> list[tuple[int, int]]:
    """Returns the CPUs and GPUs of each living node that has CPUs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [(int(node["CPU"]), int(node.get("GPU", 0))) for node in nodes if node.get("CPU", 0) >= 1]


def _shard_resources(job: Job) -> _Resources:
    offers = [cpus // gpus for cpus, gpus in _nodes() if gpus] if job.needs_gpu else [cpus for cpus, _ in _nodes()]
    return _Resources(job.threads or max(min(offers, default=1), 1), int(job.needs_gpu))


def run_shards(job: Job, staged: StagedJob, store: ShardStore, retries: int) -> None:
    resources = _shard_resources(job)
    if (capacity := resources.capacity()) == 0:
        raise JobError(f"no node of the cluster has {resources}, which a shard needs")
    count = store.count or min(capacity, MAX_SHARDS)
    store.begin(count)
    missing = store.missing()
    note(f"Running {len(missing)} of {count} shards, each on {resources}. The cluster has room for {capacity}.")

    # The worker's code is sent by value, so that the nodes need not have this package.
    ray.cloudpickle.register_pickle_by_value(_worker)
    workers = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus)(_worker.Worker)
    is_over = threading.Event()

    def run(index: int) -> None:
        for left in range(retries, -1, -1):
            worker = workers.remote()
            attempt = Attempt(worker, staged, is_over)
            try:
                note(f"Shard {index}/{count} runs on {attempt.schedule(index, count)}.")
                attempt.run(index, count, resources.cpus)
                attempt.fetch(draft := store.draft(index))
                store.accept(draft)
                note(f"Shard {index}/{count} is done.")
                return
            except ShardError as error:
                if left == 0:
                    raise JobError(f"shard {index}/{count} failed, with no retry left: {error}") from None
                note(f"Shard {index}/{count} will be tried again: {error}.")
            finally:
                ray.kill(worker)

    pool = ThreadPoolExecutor(min(len(missing), _MAX_AT_ONCE))
    try:
        waiting = {pool.submit(run, index) for index in missing}
        while waiting:
            ended, waiting = wait(waiting, timeout=5, return_when=FIRST_COMPLETED)
            for shard in ended:
                shard.result()
            had_capacity, capacity = capacity > 0, resources.capacity()
            if waiting and had_capacity and capacity == 0:
                note(f"No node with {resources} is left. Waiting for one to join.")
    finally:
        is_over.set()
        pool.shutdown(cancel_futures=True)
