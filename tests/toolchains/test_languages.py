import re
from collections import Counter

import pytest
import torch
from harness import ROOT, TINY, job
from transformers import AutoModelForCausalLM

FAULTY = """
import os, random, socket, time
from kengine_probe import Option, Probe, Recording, Table, model

class Faulty(Probe):
    act = Option(str, "What to do", default="none")
    size = Option(int, "For an item", default=1, per_pass=True)
    data = Option(bytes, "A file", default=None)
    earlier = Option(Recording, "A run", default=None)
    writes = {"routing", "scores"}
    at_layers = [1]
    calls = 0

    def configure(self):
        self.table = Table("seen", flag=bool, count=int, share=float, text=str, row=list[float], ids=list[int])

    def begin_pass(self, walk):
        if self.act == "tell":
            row = self.earlier.row(0, "embed", 1)
            text = self.data.decode() + walk.labels["topic"]
            self.table.add(True, walk.option(Faulty.size), None, text, row, walk.tokens)
            print("\\x1b[31m", os.environ.get("PATH"), time.time(), random.random(), os.urandom(4).hex())
            for attempt in [lambda: os.listdir("/"), lambda: socket.socket().bind(("127.0.0.1", 0))]:
                try:
                    attempt()
                except OSError:
                    print("refused")

    def routing(self, layer, routing):
        self.calls += 1
        match self.act:
            case "raise": raise ValueError("on purpose")
            case "loop":
                while True: pass
            case "sleep": time.sleep(60)
            case "cell": self.table.add(1.5, 1, 1, "", [], [])
            case "keep" if self.calls == 1: self.kept = routing
            case "keep": self.kept.rows()
            case "by-call" if self.calls % 2: routing.write(0, routing.experts(), (0.5 for _ in routing.weights()))
            case "negative": routing.select(0, (-1, 0, 1))
            case "return": return routing.experts()
            case "calls": self.table.add(None, self.calls, None, None, None, None)

    def scores(self, layer, logits, candidates):
        if self.act == "force":
            logits.write(0, memoryview(logits.read_bytes(0, 1)).cast("f"))
            candidates.force(range(logits.row_count()), experts=[6])
"""


@pytest.mark.parametrize("language", ["rust", "python", "js", "c"])
def test_a_scaffold_builds_and_counts_as_its_readme_says(folder, language):
    folder.kengine(f"probe new my-counter --lang {language}")
    commands = re.search(r"```sh\n(.*?)```", (folder.path / "my-counter/README.md").read_text(), re.S)[1]
    folder.run("bash", "-ec", commands.replace("kengine run", f"kengine run --model {TINY}"))
    folder.kengine(job("--probe my-counter.kprobe --probe route-dump"))
    expected = Counter((route["layer"], route["expert"]) for route in folder.table("route-dump/routes"))
    assert {(row["layer"], row["expert"]): row["tokens"] for row in folder.table("my-counter/counts")} == expected

    source = (
        folder.path / "my-counter" / {"rust": "src/lib.rs", "python": "probe.py"}.get(language, f"probe.{language}")
    )
    built = (folder.path / "my-counter/my-counter.wasm").read_bytes()
    source.write_text(source.read_text() + "\n)")
    assert "failed; its messages are above" in folder.error("probe build my-counter")
    assert (folder.path / "my-counter/my-counter.wasm").read_bytes() == built


def test_an_error_in_javascript_keeps_its_message_and_line(folder):
    folder.kengine("probe new thrower --lang js")
    lines = (folder.path / "thrower/probe.js").read_text().splitlines()
    line = lines.index("  onRouting(layer, routing) {") + 1
    lines[line - 1] += ' if (layer === 1) throw new RangeError("on purpose");'
    folder.write("thrower/probe.js", "\n".join(lines))
    folder.kengine("probe build thrower")
    assert folder.error(job("--probe thrower/thrower.wasm")).endswith(f"RangeError: on purpose (probe.js, line {line})")


def test_the_logit_lens_matches_transformers(folder):
    folder.kengine(job(f"--probe {ROOT}/examples/logit_lens.py"))
    line = folder.table("generations")[0]
    model, streams = AutoModelForCausalLM.from_pretrained(TINY, dtype=torch.float32, experts_implementation="eager"), []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, output: streams.append(output[0]))
    model(torch.tensor([line["input_ids"] + line["generated_ids"][:-1]]))
    best = (model.lm_head(model.model.norm(torch.stack(streams))) / model.config.logits_scaling).log_softmax(-1).topk(3)
    rows = folder.table("logit_lens/lens")
    assert len(rows) == best.values.numel()
    for row in rows:
        at = row["layer"], row["position"], row["rank"]
        assert (row["token"], row["log_probability"]) == (
            best.indices[at],
            pytest.approx(best.values[at].item(), abs=1e-4),
        )


def test_a_python_file_is_cached_confined_and_named_when_it_fails(folder):
    folder.write("faulty.py", FAULTY)
    assert "Building" in folder.kengine(job("--probe faulty.py")).stderr
    assert "Building" not in folder.kengine(job("--probe faulty.py")).stderr

    folder.write("in.jsonl", '{"input_ids": [4, 5], "topic": "b", "faulty.size": 7}')
    folder.write("data.txt", "a")
    folder.kengine(f"record --model {TINY} --input in.jsonl --max-tokens 1 --out earlier")
    tell = "--probe faulty.py --set faulty.act=tell --set faulty.data=data.txt --set faulty.earlier=earlier"
    folder.kengine(job(tell).replace("--prompt sea", "--input in.jsonl"))
    (row,), log = folder.table("faulty/seen"), (folder.path / "out/probes.log").read_text()
    embedding = AutoModelForCausalLM.from_pretrained(TINY, dtype=torch.float32).model.embed_tokens.weight[5] * 3
    assert row == {"flag": True, "count": 7, "share": None, "text": "ab", "row": embedding.tolist(), "ids": [4, 5]}
    assert " None 0.0 " in log and log.count("refused") == 2
    assert folder.summary("rerun out")["same"]

    folder.kengine(job("--probe faulty.py --set faulty.act=force --probe route-dump"))
    experts = [route["expert"] for route in folder.table("route-dump/routes") if route["layer"] == 1]
    assert experts.count(6) * 3 == len(experts)

    for act, cause in [
        ("raise", "ValueError: on purpose (faulty.py, line 32)"),
        ("loop --probe-timeout 1", "--probe-timeout"),
        ("sleep", "sleep"),
        ("cell", "the column flag cannot hold 1.5"),
        ("keep", "valid only until it returns"),
        ("negative", "-1 is not from 0"),
        ("return", "would be ignored"),
    ]:
        error = folder.error(job(f"--probe faulty.py --set faulty.act={act}"))
        assert "probe faulty, in the routing hook of layer 1, item 0, position" in error and cause in error
    for act, culprit in [("by-call", "the logits"), ("calls", "faulty/seen.jsonl")]:
        summary = folder.summary(f"probe check faulty.py --set faulty.act={act}", code=1)
        assert summary["repeats"] and summary["batch_dependent"] == [culprit]

    folder.write("faulty.py", FAULTY.replace("def routing", "def on_routing").replace("writes =", "other ="))
    assert "name it routing" in folder.kengine(job("--probe faulty.py"), code=2).stderr


NEIGHBOURLY = """
import asyncio, calendar, subprocess, unittest.mock
MARK = "#"; import statistics, \\
    helper

from kit.inner import SIZE
from kengine_probe import Probe, Table, Vector

class Neighbourly(Probe):
    def begin_pass(self, walk):
        Table("seen", total=int).add(helper.VALUE + SIZE + statistics.OWN + calendar.isleap(2024))
        ACT
"""


def test_a_python_file_takes_its_neighbours_and_an_edit_builds_nothing(folder):
    folder.write("kit/__init__.py", "")
    folder.write("kit/inner.py", "from .other import SIZE")
    folder.write("kit/other.py", "SIZE = 10")
    folder.write("private.py", "SECRET = 1")
    folder.write("statistics.py", "OWN = 0")
    folder.write("probe.py", NEIGHBOURLY.replace("ACT", "pass"))
    for value in (100, 200):
        (folder.path / "helper.py").write_bytes(f"\ufeff# é\r\nVALUE = {value}\r\n".encode())
        assert ("Building" in folder.kengine(job("--probe probe.py")).stderr) == (value == 100)
        assert folder.table("probe/seen") == [{"total": value + 11}]
    assert len([*(folder.path / "cache/components").iterdir()]) == 1
    assert b"private" not in (folder.path / "out/_inputs/probe.wasm").read_bytes()[-4000:]

    for act, cause in [
        ("import numpy", "No module named 'numpy'"),
        (")", "SyntaxError"),
        ("self.all = [Vector.zeros(1 << 22) for _ in range(9)]", "memory limit"),
        ("[Vector.zeros(1 << 22).read is None for _ in range(9)]; raise ValueError('freed')", "freed"),
    ]:
        folder.write("probe.py", NEIGHBOURLY.replace("ACT", act))
        assert cause in folder.error(job("--probe probe.py --probe-memory-mib 200"))

    folder.write("probe.py", NEIGHBOURLY.replace("ACT", "pass").replace("statistics.OWN", "0"))
    folder.kengine("probe build . --out whole.wasm")
    folder.kengine(job("--probe probe=whole.wasm"))
    assert folder.table("probe/seen") == [{"total": 211}]


def test_numpy_is_refused_in_one_line_before_any_build(folder):
    folder.write("mine/probe.py", "import numpy as np\n")
    for line in [job("--probe mine/probe.py"), "probe build mine"]:
        (message,) = folder.kengine(line, code=2).stderr.splitlines()
        assert "the sandbox has no numpy" in message
