"""The parts of the driver that need no Ray. tests/cluster has the rest."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import threading

import pytest
from conftest import BINARY, MODELS, ROOT

from kengine.ray._binary import plan_job
from kengine.ray._cluster import connected
from kengine.ray._job import JobError
from kengine.ray._shard_store import ShardStore, check_out, path_within
from kengine.ray._staging import stage
from kengine.ray._worker import Worker


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KENGINE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "scratch").mkdir()
    (tmp_path / "in.jsonl").write_text('{"text": "Rivers"}\n')
    return tmp_path


def job_of(line):
    return plan_job(BINARY, line.split())


def staged_of(here, line):
    return stage(job_of(line), BINARY, "kengine", here / "scratch")


def files_of(staged):
    return [sorted(artifact.files) for artifact in staged.artifacts.values()]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "name the job"),
        ("run --out x", "name the job"),
        ("sweep --help", "see `kengine sweep --help`"),
        ("score --prompt a -h", "see `kengine score --help`"),
        ("sweep --prompt a", "needs --out"),
        ("sweep --out x", "there is no text to score"),
        ("sweep --prompt a --out --force", "a value is required for '--out"),
        ("sweep --prompt a --out x --out=y", "--out .* cannot be used multiple times"),
        ("sweep --prompt a --out x --exprets 3", "unexpected argument '--exprets'"),
        ("sweep --prompt a --out x --shard 0/2", "--shards N"),
        ("sweep --prompt a --out x --shard=0/2", "--shards N"),
        ("sweep --prompt a --out x --threads 0", "invalid value '0' for '--threads"),
        ("sweep --prompt a --out x --device cuda:1", "Ray chooses"),
        ("sweep --out x --input lost.jsonl", "there is no file or folder lost.jsonl"),
        ("score --prompt a --out x --probe lost.wasm", "lost.wasm"),
        ("score --prompt a --out x --probe steer --set steer.vector=lost.npy", "there is no file or folder lost.npy"),
        ("score --prompt a --out x --probe steer --set steer.vector=", "there is no file or folder"),
        ("sweep --out . --force --input in.jsonl", "overlaps in.jsonl"),
        ("sweep --out scratch/x --input scratch", "overlaps scratch"),
    ],
)
def test_a_bad_job_is_refused(here, line, cause):
    with pytest.raises(JobError, match=cause):
        staged_of(here, line)


@pytest.mark.parametrize("joint", [" ", "="])
@pytest.mark.parametrize("prompt", ["--force", "--help", "--out=y"])
def test_every_spelling_of_a_flag_is_understood(here, joint, prompt):
    flags = {"prompt": prompt, "out": "x", "threads": 3, "device": "cuda", "model": "owner/name", "probe": "a=ablate"}
    line = "-- score --json " + " ".join(f"--{flag}{joint}{value}" for flag, value in flags.items())
    job = job_of(line)
    assert (str(job.out), job.force, job.json, job.threads, job.needs_gpu) == ("x", False, True, 3, True)
    staged = staged_of(here, line)
    assert staged.artifacts == {}
    assert staged.plan["input"]["sources"] == [{"contents": {"prompt": prompt}, "label": None}]
    assert (staged.plan["model"]["name"], staged.plan["probes"]["probes"]) == ("owner/name", ["a=ablate"])


def test_the_drivers_kernel_reaches_the_nodes(here, monkeypatch):
    monkeypatch.setenv("KENGINE_KERNEL", "portable")
    assert staged_of(here, "sweep --prompt a --out x").plan["model"]["kernel"] == "portable"


def test_only_options_that_take_files_are_sent(here):
    for name in ("1", "v.npy", "recording/run.json", "recording/route-dump/pass-0.safetensors"):
        (here / name).parent.mkdir(exist_ok=True)
        (here / name).write_text("")
    line = "score --prompt a --probe s=steer --set s.layers=1 --set=s.vector=./v.npy --probe route-replay"
    line += f" --set route-replay.from={here}/recording/run.json --out x"
    staged = staged_of(here, line)
    assert files_of(staged) == [["v.npy"], ["recording/route-dump/pass-0.safetensors", "recording/run.json"]]
    assert str(here) not in json.dumps(staged.plan)
    assert json.loads(staged.restore_paths(json.dumps(staged.plan))) == job_of(line).plan


@pytest.mark.parametrize(("alias", "name"), [("", "mine.wasm"), ("push=", "mine.wasm"), ("", "a=b.wasm")])
def test_a_probe_file_is_sent_and_keeps_its_alias(here, alias, name):
    shutil.copy(ROOT / "probes/dist/steer.wasm", name)
    staged = staged_of(here, f"score --prompt a --probe ablate --probe {alias}{name} --out x")
    assert files_of(staged) == [[name]]
    [folder] = staged.artifacts
    assert staged.plan["probes"]["probes"] == ["ablate", f"{alias}{folder}/{name}"]


def test_a_staged_plan_runs_without_the_users_files(here, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((here / "in.jsonl").read_bytes())))
    shutil.copytree(MODELS / "tiny", "tiny")
    shutil.copy(ROOT / "probes/dist/steer.wasm", "mine.wasm")
    (here / "vector.txt").write_text("0.5 " * 36)
    line = "score --model tiny --input - --probe s=mine.wasm --set s.vector=vector.txt --set s.layers=1"
    staged = staged_of(here, f"{line} --out x")
    node = here / "node"
    for folder, artifact in staged.artifacts.items():
        for name, path in artifact.files.items():
            (node / folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, node / folder / name)
    (node / "plan.json").write_text(staged.plan_file())
    with (node / staged.stdin).open("rb") as stdin:
        subprocess.run([BINARY, "exec", "plan.json", "--shard", "0/1"], cwd=node, stdin=stdin, check=True)
    record = json.loads((node / "shard/run.json").read_text())
    assert record["summary"]["kl"] > 0
    assert record["recipe"] == ["kengine", *line.split()]


def test_a_model_is_sent_with_all_its_parts_and_no_other_weights(here):
    shutil.copytree(MODELS / "tiny", "tiny")
    (here / "tiny/pytorch_model.bin").write_text("")
    expected = sorted(f"tiny/{path.name}" for path in (MODELS / "tiny").iterdir())
    assert files_of(staged_of(here, "sweep --prompt a --model tiny/ --out x")) == [expected]
    parts = [f"split-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert files_of(staged_of(here, f"sweep --prompt a --model {MODELS}/gguf/{parts[0]} --out x")) == [parts]


def test_a_folder_is_walked_as_kengine_walks_it(here):
    for name in ("a.txt", "deep/b.txt", ".git/HEAD"):
        (here / "texts" / name).parent.mkdir(parents=True, exist_ok=True)
        (here / "texts" / name).write_text("Rivers")
    assert files_of(staged_of(here, "score --input texts --out x")) == [["texts/a.txt", "texts/deep/b.txt"]]
    (here / "texts/loop").symlink_to(here / "texts")
    with pytest.raises(JobError, match="links to folders are not followed"):
        staged_of(here, "score --input texts --out x")


def test_every_input_is_sent_and_keeps_its_label(here):
    (here / "sums.jsonl").write_text('{"prompt": "2 + 2 =", "continuation": " 4"}\n')
    line = "score --input in.jsonl --input sums.jsonl --out x"
    staged = staged_of(here, line)
    assert files_of(staged) == [["in.jsonl"], ["sums.jsonl"]]
    sources, (first, second) = staged.plan["input"]["sources"], staged.artifacts
    assert [source["contents"]["file"] for source in sources] == [f"{first}/in.jsonl", f"{second}/sums.jsonl"]
    labels = [source["label"] for source in job_of(line).plan["input"]["sources"]]
    assert [source["label"] for source in sources] == labels and len(set(labels)) == 2
    (here / "sums.jsonl").write_text('{"text": "2 + 2 = 5"}\n')
    assert staged_of(here, line).key != staged.key


def test_a_pipe_is_read_once(here):
    os.mkfifo("pipe")
    threading.Thread(target=(here / "pipe").write_text, args=["Rivers"], daemon=True).start()
    [artifact] = staged_of(here, "score --input pipe --out x").artifacts.values()
    assert artifact.files["pipe"].read_text() == "Rivers"


def test_a_job_is_known_by_what_could_change_its_results(here):
    key = staged_of(here, "sweep --input in.jsonl --out x").key
    assert staged_of(here, "sweep --input in.jsonl --out x --force --json --threads 2").key == key
    assert staged_of(here, "sweep --input=in.jsonl --out=x --cache-mib 9 --restart").key == key
    assert staged_of(here, "sweep --input in.jsonl --out x --seed 1").key != key
    (here / "in.jsonl").write_text('{"text": "Ravers"}\n')
    assert staged_of(here, "sweep --input in.jsonl --out x").key != key


def test_shards_are_kept_only_for_the_same_job(here):
    job, forced = (job_of(f"sweep --prompt a --out x {flags}") for flags in ("", "--force"))
    with ShardStore(job, "one", None) as store:
        store.begin(3)
        store.accept(store.draft(1))
        store.draft(2)
        with pytest.raises(JobError, match="another kengine-ray"), ShardStore(job, "one", None):
            pass
    with ShardStore(forced, "one", None) as store:
        assert store.missing() == [0, 2]
    for key, count in (("two", None), ("one", 4)):
        with pytest.raises(JobError, match="another command"), ShardStore(job, key, count):
            pass
    with ShardStore(forced, "two", 2) as store:
        assert store.missing() == [0, 1]
    assert not (here / "x.shards").exists()


def test_a_restart_discards_the_finished_shards_and_the_nodes_progress(here):
    line = "sweep --prompt a --out x"
    with ShardStore(job_of(line), "one", 2) as store:
        store.begin(2)
        store.accept(store.draft(1))
    with ShardStore(job_of(f"{line} --restart"), "one", 2) as store:
        assert store.missing() == [0, 1]
    assert not staged_of(here, line).destination["restart"]
    assert staged_of(here, f"{line} --restart").destination["restart"]


def test_what_the_user_has_there_is_left_alone(here):
    (here / "x.shards/0").mkdir(parents=True)
    with pytest.raises(JobError, match="in the way"), ShardStore(job_of("sweep --prompt a --out x --force"), "one", 1):
        pass
    assert (here / "x.shards/0").is_dir()
    for words, cause in (("x.shards", "add --force"), ("in.jsonl --force", "not a folder")):
        with pytest.raises(JobError, match=cause):
            check_out(job_of(f"sweep --prompt a --out {words}"))


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/x", "", "."])
def test_a_returned_file_stays_in_its_shard(here, name):
    with pytest.raises(JobError, match="outside its shard"):
        path_within(here, name)


def test_a_node_never_uses_half_an_artifact_and_drops_one_that_is_long_unused(here):
    def lacks(shard):
        worker = Worker()
        worker.open(shard)
        return worker, worker.lacks("key")

    killed, _ = lacks("a")
    killed.write("key", "stale", 0, b"x", False)
    del killed
    worker, is_lacking = lacks("b")
    assert is_lacking
    worker.write("key", "deep/file", 0, b"ab", False)
    worker.write("key", "deep/file", 2, b"c", False)
    worker.commit("key")
    artifact = here / "cache/ray/key"
    assert [(path.name, path.read_text()) for path in artifact.rglob("*") if path.is_file()] == [("file", "abc")]
    assert not lacks("c")[1]
    os.utime(artifact.with_suffix(".lock"), (0, 0))
    assert lacks("d")[1]


def test_a_binary_that_cannot_start_is_named():
    worker = Worker()
    worker.open("shard")
    worker.start([f"{sys.executable}-lost"], "{}", {}, None)
    assert worker.wait(60) == (1, f"cannot start {sys.executable}-lost: No such file or directory\n")


def test_a_wrong_address_is_refused_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address, cause in ((f"127.0.0.1:{deaf.getsockname()[1]}", "cannot reach"), ("head", "not HOST:PORT")):
            with pytest.raises(JobError, match=cause), connected(address):
                pass
