"""The parts of the driver that need no Ray. tests/cluster has the rest."""

import os
import shutil
import socket
import sys
import threading

import pytest
from conftest import BINARY, MODELS

from kengine.ray._cluster import connected
from kengine.ray._job import JobError, read_job
from kengine.ray._kept import Kept, check_out, place_within
from kengine.ray._parcels import pack
from kengine.ray._worker import Worker


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KENGINE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "scratch").mkdir()
    (tmp_path / "in.jsonl").write_text('{"text": "Rivers"}\n')
    return tmp_path


def order_of(here, line):
    return pack(read_job(line.split()), BINARY, "kengine", here / "scratch")


def files_of(order):
    return [sorted(parcel.files) for parcel in order.parcels.values()]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run --out x", "name the job"),
        ("sweep", "needs --out"),
        ("sweep --out --force", "--out needs a value"),
        ("sweep --out x --out=y", "--out is given twice"),
        ("sweep --out x --shard 0/2", "--shards N"),
        ("sweep --out x --threads 0", "not a number"),
        ("sweep --out x --device cuda:1", "Ray chooses"),
        ("sweep --out x --input lost.jsonl", "there is no file or folder lost.jsonl"),
        ("sweep --out . --force --input in.jsonl", "overlaps in.jsonl"),
        ("sweep --out scratch/x --input scratch", "overlaps scratch"),
    ],
)
def test_a_bad_job_is_refused(here, line, cause):
    with pytest.raises(JobError, match=cause):
        order_of(here, line)


def test_the_drivers_flags_are_taken_out_and_the_others_kept_as_typed(here):
    line = "-- score --prompt --force --out=x --threads 3 --device=cuda --json --model owner/name --probe a=ablate"
    job = read_job(line.split())
    assert (job.force, job.json, job.threads, job.needs_gpu) == (False, True, 3, True)
    expected = "kengine score --prompt --force --device=cuda --model owner/name --probe a=ablate"
    assert " ".join(order_of(here, line).command) == expected


def test_only_options_that_take_files_are_sent(here):
    for name in ("1", "v.npy", "recording/run.json", "recording/route-dump/pass-0.safetensors"):
        (here / name).parent.mkdir(exist_ok=True)
        (here / name).write_text("")
    line = "score --probe s=steer --set s.layers=1 --set s.vector=./v.npy --probe route-replay"
    line += f" --set route-replay.from={here}/recording/run.json"
    order = order_of(here, f"{line} --out x")
    assert files_of(order) == [["v.npy"], ["recording/route-dump/pass-0.safetensors", "recording/run.json"]]
    assert str(here) not in " ".join(order.command)
    assert order.as_typed(" ".join(order.command)) == f"kengine {line}"


def test_a_model_is_sent_with_all_its_parts_and_no_other_weights(here):
    shutil.copytree(MODELS / "tiny", "tiny")
    (here / "tiny/pytorch_model.bin").write_text("")
    expected = sorted(f"tiny/{path.name}" for path in (MODELS / "tiny").iterdir())
    assert files_of(order_of(here, "sweep --model tiny/ --out x")) == [expected]
    parts = [f"split-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert files_of(order_of(here, f"sweep --model {MODELS}/gguf/{parts[0]} --out x")) == [parts]


def test_a_folder_is_walked_as_kengine_walks_it(here):
    for name in ("a.txt", "deep/b.txt", ".git/HEAD"):
        (here / "texts" / name).parent.mkdir(parents=True, exist_ok=True)
        (here / "texts" / name).write_text("Rivers")
    assert files_of(order_of(here, "score --input texts --out x")) == [["texts/a.txt", "texts/deep/b.txt"]]
    (here / "texts/loop").symlink_to(here / "texts")
    with pytest.raises(JobError, match="links to folders are not followed"):
        order_of(here, "score --input texts --out x")


def test_a_pipe_is_read_once(here):
    os.mkfifo("pipe")
    threading.Thread(target=(here / "pipe").write_text, args=["Rivers"], daemon=True).start()
    [parcel] = order_of(here, "score --input pipe --out x").parcels.values()
    assert parcel.files["pipe"].read_text() == "Rivers"


def test_a_job_is_known_by_what_could_change_its_results(here):
    key = order_of(here, "sweep --input in.jsonl --out x").key
    assert order_of(here, "sweep --input in.jsonl --out x --force --json --threads 2").key == key
    assert order_of(here, "sweep --input in.jsonl --out x --seed 1").key != key
    (here / "in.jsonl").write_text('{"text": "Ravers"}\n')
    assert order_of(here, "sweep --input in.jsonl --out x").key != key


def test_shards_are_kept_only_for_the_same_job(here):
    job, forced = (read_job(["sweep", "--out", "x", *flags]) for flags in ([], ["--force"]))
    with Kept(job, "one", None) as kept:
        kept.begin(3)
        kept.accept(kept.draft(1))
        kept.draft(2)
        with pytest.raises(JobError, match="another kengine-ray"), Kept(job, "one", None):
            pass
    with Kept(forced, "one", None) as kept:
        assert kept.missing() == [0, 2]
    for key, count in (("two", None), ("one", 4)):
        with pytest.raises(JobError, match="another command"), Kept(job, key, count):
            pass
    with Kept(forced, "two", 2) as kept:
        assert kept.missing() == [0, 1]
    assert not (here / "x.shards").exists()


def test_what_the_user_has_there_is_left_alone(here):
    (here / "x.shards/0").mkdir(parents=True)
    with pytest.raises(JobError, match="in the way"), Kept(read_job(["sweep", "--out", "x", "--force"]), "one", 1):
        pass
    assert (here / "x.shards/0").is_dir()
    for words, cause in ((["x.shards"], "add --force"), (["in.jsonl", "--force"], "not a folder")):
        with pytest.raises(JobError, match=cause):
            check_out(read_job(["sweep", "--out", *words]))


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/x", "", "."])
def test_a_returned_file_stays_in_its_shard(here, name):
    with pytest.raises(JobError, match="outside its shard"):
        place_within(here, name)


def test_a_node_never_uses_half_a_parcel_and_drops_one_that_is_long_unused(here):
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
    worker.seal("key")
    parcel = here / "cache/ray/key"
    assert [(path.name, path.read_text()) for path in parcel.rglob("*") if path.is_file()] == [("file", "abc")]
    assert not lacks("c")[1]
    os.utime(parcel.with_suffix(".lock"), (0, 0))
    assert lacks("d")[1]


def test_a_binary_that_cannot_start_is_named():
    worker = Worker()
    worker.open("shard")
    worker.start([f"{sys.executable}-lost"], {}, None, {})
    assert worker.wait(60) == (1, f"cannot start {sys.executable}-lost: No such file or directory\n")


def test_a_wrong_address_is_refused_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address, cause in ((f"127.0.0.1:{deaf.getsockname()[1]}", "cannot reach"), ("head", "not HOST:PORT")):
            with pytest.raises(JobError, match=cause), connected(address):
                pass
