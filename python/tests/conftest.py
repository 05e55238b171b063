import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kengine
from kengine._recorder import load

ROOT = Path(__file__).parents[2]
MODELS = ROOT / "tests/fixtures/models"
BINARY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "release/kengine"
TINY = MODELS / "tiny"
# The oracle's hooks on transformers are the reference for interventions.
sys.path.append(str(ROOT / "tests/oracle"))
os.environ["KENGINE_CACHE"] = str(BINARY.parents[1] / "tmp/cache")
os.environ["PATH"] = f"{BINARY.parent}:{ROOT}/.tools/probes/bin:{os.environ['PATH']}"
# Longer than every window, and than the indexer's top-k.
PROMPTS = [torch.randint(53, (length,), generator=torch.Generator().manual_seed(6)).tolist() for length in (80, 9)]


class Bench:
    """A working folder with one tiny checkpoint, which kengine has recorded in f32 as `reference`."""

    def __init__(self, folder, name):
        self.folder, self.checkpoint = folder, MODELS / name
        (folder / "in.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in PROMPTS))
        self.run(f"record --model {self.checkpoint} --input in.jsonl --max-tokens 8 --ignore-eos --out reference")

    def run(self, line, code=0):
        done = subprocess.run([BINARY, *line.split(), "--json"], cwd=self.folder, capture_output=True)
        assert done.returncode == code, done.stderr.decode()
        return json.loads(done.stdout)

    def load(self, dtype=torch.float32):
        return load(self.checkpoint, dtype=dtype, attn_implementation="eager", experts_implementation="eager")

    def follow(self, model, out="candidate"):
        return kengine.record(model, self.folder / out, follow=self.folder / "reference", force=True)

    def explain(self, model, flags=""):
        self.follow(model)
        return self.run(f"explain reference candidate --model {self.checkpoint} {flags}")


@pytest.fixture
def bench(tmp_path):
    return lambda name: Bench(tmp_path, name)


@pytest.fixture(scope="session")
def model():
    return kengine.load(TINY)


@pytest.fixture(scope="session")
def reference():
    """The same model in transformers."""
    return load(TINY, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
