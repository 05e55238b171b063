"""Shares the cluster out among the shards, and runs each until it has come back or has failed too often."""

import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass

import ray

from kengine._terminal import note
from kengine.ray import _worker
from kengine.ray._attempt import Attempt, ShardError
from kengine.ray._job import Job, JobError
from kengine.ray._kept import MAX_SHARDS, Kept
from kengine.ray._parcels import Order

# Each shard that runs, or waits for room, takes a thread of the driver.
_MAX_AT_ONCE = 512


@dataclass(frozen=True)
class _Share:
    """What one shard takes of a node."""

    cpus: int
    gpus: int

    def __str__(self) -> str:
        return f"{self.cpus} CPU{'s' * (self.cpus > 1)}{' and a GPU' * self.gpus}"

    def room(self) -> int:
        """How many shards the cluster can run at once."""
        return sum(min(cpus // self.cpus, gpus) if self.gpus else cpus // self.cpus for cpus, gpus in _nodes())


def _nodes() -> list[tuple[int, int]]:
    """The CPUs and GPUs of each living node that has CPUs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [(int(node["CPU"]), int(node.get("GPU", 0))) for node in nodes if node.get("CPU", 0) >= 1]


def _share(job: Job) -> _Share:
    offers = [cpus // gpus for cpus, gpus in _nodes() if gpus] if job.needs_gpu else [cpus for cpus, _ in _nodes()]
    return _Share(job.threads or max(min(offers, default=1), 1), int(job.needs_gpu))


def run_shards(job: Job, order: Order, kept: Kept, retries: int) -> None:
    share = _share(job)
    if (room := share.room()) == 0:
        raise JobError(f"no node of the cluster has {share}, which a shard needs")
    count = kept.count or min(room, MAX_SHARDS)
    kept.begin(count)
    missing = kept.missing()
    note(f"Running {len(missing)} of {count} shards, each on {share}. The cluster has room for {room}.")

    # So that the nodes need not have this package.
    ray.cloudpickle.register_pickle_by_value(_worker)
    workers = ray.remote(num_cpus=share.cpus, num_gpus=share.gpus)(_worker.Worker)
    is_over = threading.Event()

    def run(index: int) -> None:
        for left in range(retries, -1, -1):
            worker = workers.remote()
            attempt = Attempt(worker, order, is_over)
            try:
                note(f"Shard {index}/{count} runs on {attempt.place(index, count)}.")
                attempt.run(["--shard", f"{index}/{count}", "--threads", str(share.cpus)])
                attempt.fetch(draft := kept.draft(index))
                kept.accept(draft)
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
            had_room, room = room > 0, share.room()
            if waiting and had_room and room == 0:
                note(f"No node with {share} is left. Waiting for one to join.")
    finally:
        is_over.set()
        pool.shutdown(cancel_futures=True)
