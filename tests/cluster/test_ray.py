import ipaddress
import json
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
from machines import ROOT, is_gone, shards_under, until
from results import assert_same

SHORT = ["--model", "tiny", "--input", "short.jsonl"]


def has_bytes(folder, pattern):
    return any(path.stat().st_size > 0 for path in folder.glob(pattern))


@pytest.fixture(scope="session")
def long_jobs(driver):
    """Jobs whose shards last long enough to be caught, each with a sign that work is done and its unsharded result."""
    texts = [json.loads(line)["text"] for line in (driver.disk / "corpus.jsonl").read_text().splitlines()]
    for name, count in (("sweep", 100), ("score", 1000)):
        items = (json.dumps({"text": f"{index} {texts[index % len(texts)]}"}) + "\n" for index in range(count))
        (driver.disk / f"{name}.jsonl").write_text("".join(items))
    # Absolute paths, which lead nowhere on a node.
    model = ["--model", str(driver.disk / "tiny")]
    sweep = ["sweep", *model, "--input", str(driver.disk / "sweep.jsonl"), "--layers", "1,2"]
    score = ["score", *model, "--input", str(driver.disk / "score.jsonl"), "--probe", "expert-stats"]
    jobs = {
        "sweep": (sweep, lambda out: has_bytes(out, "progress/*"), driver.disk / "whole-sweep"),
        "score": (score, lambda out: (out / "tokens.parquet").exists(), driver.disk / "whole-score"),
    }
    for words, _, whole in jobs.values():
        driver.kengine(*words, "--out", whole)
    return jobs


def test_no_node_can_see_the_drivers_files(driver, nodes):
    for node in nodes:
        assert node.sees(driver.disk)
        assert not any(node.sees(driver.disk / name) for name in ("kengine", "python", "tiny", "short.jsonl"))


@pytest.mark.parametrize("job", ["sweep", "score"])
@pytest.mark.parametrize("victim", ["worker", "node"])
def test_a_death_midway_changes_no_result(driver, nodes, long_jobs, out, job, victim):
    words, has_begun, whole = long_jobs[job]
    running = driver.start(*words, "--out", out / "merged")
    shard = nodes[1].freeze_shard(has_begun)
    name = shard.cmdline()[shard.cmdline().index("--shard") + 1]
    if victim == "worker":
        assert shard.parent().cmdline()[0].startswith("ray::Worker")
        shard.parent().kill()
    else:
        nodes[1].kill()
    # It is frozen, so it cannot have ended by itself.
    until(lambda: is_gone(shard), "kengine to die with its worker")

    _, notes = driver.finish(running)
    assert "Running 2 of 2 shards, each on 1 CPU." in notes
    assert f"Shard {name} will be tried again: its worker or its node died." in notes
    assert_same(whole, out / "merged")
    assert not (out / "merged.shards").exists()


def test_retries_run_out(driver, nodes, long_jobs, out):
    words, has_begun, _ = long_jobs["sweep"]
    running = driver.start("--retries", "0", *words, "--out", out / "merged")
    nodes[1].freeze_shard(has_begun).kill()
    _, notes = driver.finish(running, status=2)
    assert notes.endswith("failed, with no retry left: kengine was killed by signal 9\n")
    assert not (out / "merged").exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_driver_leaves_nothing_running_and_later_does_the_rest(driver, nodes, long_jobs, out, stop):
    words, has_begun, whole = long_jobs["sweep"]
    words = [*words, "--out", out / "merged"]
    running = driver.start("--shards", "3", *words)
    shard = nodes[1].freeze_shard(has_begun)
    until(lambda: len(list(out.glob("merged.shards/[0-9]"))) == 2, "the other shards")
    running.send_signal(stop)
    driver.finish(running, status=-stop if stop == signal.SIGKILL else 128 + stop)
    until(lambda: is_gone(shard), "kengine to die with the driver")

    _, notes = driver.run(*words, "--seed", "1", status=2)
    assert "holds shards of another command" in notes
    _, notes = driver.run(*words)
    assert "Running 1 of 3 shards" in notes
    assert_same(whole, out / "merged")


def test_probes_their_files_and_stdin_travel(driver, nodes, out):
    items = (driver.disk / "short.jsonl").read_text()
    shutil.copy(ROOT / "probes/dist/steer.wasm", out / "mine.wasm")
    # Several chunks long.
    (out / "vector.txt").write_text(" " * (20 << 20) + "0.5 " * 36)
    driver.kengine("record", *SHORT, "--max-tokens", "1", "--out", out / "recording")
    words = ["score", "--model=./tiny/", "--input", "-", "--probe", f"push={out / 'mine.wasm'}", "--json"]
    words += ["--set", f"push.vector={out / 'vector.txt'}", "--set", "push.layers=1", "--probe", "route-dump"]
    words += ["--probe", "route-replay", "--set", f"route-replay.from={out / 'recording'}"]
    summary = json.loads(driver.kengine(*words, "--out", out / "whole", stdin=items))
    printed, _ = driver.run("--shards", "3", "--", *words, "--out", out / "merged", stdin=items)
    assert summary["kl"] > 0
    assert json.loads(printed) == summary | {"out": str(out / "merged")}
    assert_same(out / "whole", out / "merged")


def test_a_python_probe_is_built_once_for_all_nodes(driver, nodes, out):
    (out / "lengths.py").write_text(
        "from kengine_probe import Probe, Table\n"
        "class Lengths(Probe):\n"
        "    '''Lists the passes'''\n"
        "    def configure(self):\n"
        "        self.table = Table('passes', item=int)\n"
        "    def begin_pass(self, walk):\n"
        "        self.table.add(walk.item)\n"
    )
    words = ["score", *SHORT, "--probe", str(out / "lengths.py")]
    driver.kengine(*words, "--out", out / "whole")
    # Saves each node from compiling the component, which is slow. The Python build itself is not copied.
    for node in nodes:
        compiled = ".cache/kengine/components"
        shutil.copytree(driver.disk / compiled, node.disk / compiled, dirs_exist_ok=True)
    driver.run(*words, "--out", out / "merged")
    assert not any((node.disk / ".cache/kengine/python").exists() for node in nodes)
    assert_same(out / "whole", out / "merged")


def test_a_split_gguf_and_a_folder_of_texts_travel(driver, nodes, out):
    for part in (ROOT / "tests/fixtures/models/gguf").glob("split-*"):
        shutil.copy(part, out)
    (out / "ids.jsonl").write_text('{"input_ids": [5, 9, 20]}\n{"input_ids": [7, 3, 8, 4]}\n')
    (out / "texts/deep").mkdir(parents=True)
    for name in ("a.txt", "b.txt", "deep/c.txt", ".hidden.txt"):
        (out / "texts" / name).write_text(f"Rivers flow past {name}.")
    for index, (model, source) in enumerate([(out / "split-00001-of-00002.gguf", "ids.jsonl"), ("tiny", "texts")]):
        words = ["score", "--model", model, "--input", out / source]
        driver.kengine(*words, "--out", out / f"whole-{index}")
        driver.run(*words, "--out", out / f"merged-{index}")
        assert_same(out / f"whole-{index}", out / f"merged-{index}")


def test_a_node_fetches_a_model_once_and_keeps_no_results(driver, nodes, out):
    def stored(pattern):
        found = (path for node in nodes for path in (node.disk / ".cache/kengine/ray").glob(pattern))
        return {path: path.stat().st_mtime_ns for path in found}

    shutil.copytree(driver.disk / "tiny", out / "once")
    words = ["--shards", "4", "sweep", "--model", out / "once", "--input", "short.jsonl", "--out", out / "merged"]
    shards = stored("*/shard")
    driver.run(*words)
    weights = stored("*/once/model.safetensors")
    driver.run(*words, "--seed", "1", "--force")
    assert len(weights) == 2
    assert stored("*/once/model.safetensors") == weights
    assert stored("*/shard") == shards


def test_each_shard_gets_one_gpu(driver, nodes, out):
    # There is no GPU, so a stand-in notes what it is given and runs on the CPU.
    for node in nodes:
        shutil.copy(driver.binary, node.disk / "on-cpu")
        script = (
            "#!/bin/bash\n"
            'echo "[$CUDA_VISIBLE_DEVICES] $(cat "$2")" >> ~/calls\n'
            'sed -i s/cuda:0/cpu/ "$2"\n'
            'exec ~/on-cpu "$@"\n'
        )
        (node.disk / "stand-in").write_text(script)
        (node.disk / "stand-in").chmod(0o755)
    driver.run("--node-kengine", driver.disk / "stand-in", "sweep", *SHORT, "--device", "cuda", "--out", out / "merged")
    calls = [line for node in nodes for calls in node.disk.glob("calls") for line in calls.read_text().splitlines()]
    assert len(calls) == 2
    for call in calls:
        gpus, _, plan_file = call.partition(" ")
        plan = json.loads(plan_file)["plan"]
        assert (gpus, plan["job"], plan["model"]["device"]) == ("[0]", "sweep", "cuda:0")


def test_bad_input_is_reported_at_once_in_the_users_terms(driver, nodes, out):
    (out / "bad.jsonl").write_text('{"text": "Rivers flow"}\n{"text": \n')
    words = ["score", "--model", "tiny", "--input", out / "bad.jsonl", "--out", out / "merged"]
    alone = subprocess.run([driver.binary, *words], cwd=driver.disk, capture_output=True, text=True)
    _, notes = driver.run(*words, status=2)
    assert "bad.jsonl" in alone.stderr
    assert notes.endswith(alone.stderr)
    assert "tried again" not in notes
    assert [path.name for path in out.iterdir()] == ["bad.jsonl"]


def test_what_cannot_work_is_refused_before_any_shard_runs(driver, nodes, out):
    _, notes = driver.run("score", *SHORT, "--threads", "64", "--out", out / "merged", status=2)
    assert notes.endswith("error: no node of the cluster has 64 CPUs, which a shard needs\n")
    (out / "run.json").write_text("{}")
    _, notes = driver.run("score", *SHORT, "--out", out, status=2)
    assert notes == f"error: {out} is not empty: add --force to replace earlier results in it\n"


def test_a_local_cluster_stays_on_loopback_and_ends_with_the_job(driver, long_jobs, out):
    words, _, whole = long_jobs["sweep"]
    running = driver.start("--shards", "2", *words, "--threads", "1", "--out", out / "merged", is_local=True)
    until(lambda: shards_under(running), "a shard")
    family = [psutil.Process(running.pid), *psutil.Process(running.pid).children(recursive=True)]
    addresses, commands = set(), []
    for process in family:
        with suppress(psutil.NoSuchProcess):
            commands += process.cmdline()
            addresses |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
    _, notes = driver.finish(running)
    # Ray would say so if it had looked for an outside address, and found none here.
    assert "external connectivity" not in notes
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses
    assert not any(word.endswith("dashboard.py") for word in commands)
    until(lambda: all(map(is_gone, family)), "the cluster to end")
    assert_same(whole, out / "merged")
