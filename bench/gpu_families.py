"""Every family and weight format on a device, against the values that transformers gave for the tests' checkpoints."""

import json
from collections.abc import Iterator
from pathlib import Path

from harness import ROOT, kengine
from safetensors.numpy import load_file

FIXTURES = ROOT / "tests/fixtures"
TOLERANCE = 1e-4
CPU_ONLY = ("gemma4", "granitemoehybrid", "nemotron_h", "qwen3_5_moe", "qwen3_next")
CELLS = {"zero": "1:2,2:0,2:3", "route-around": "1:2,2:0,2:3", "swap": "1:2:0,2:0:5,2:3:5", "mask": "1:2,2:0,2:3"}


def worst_errors(binary: Path, device: str) -> Iterator[tuple[str, float]]:
    """For each checkpoint, the largest error in a token's NLL over prefill, decode and the four modes."""
    ids = json.loads((FIXTURES / "expected/families.json").read_text())["input_ids"]
    for group, pattern in [("families", "{}"), ("formats", "{}"), ("gguf", "gguf/{}.gguf")]:
        expected = load_file(FIXTURES / f"expected/{group}.safetensors")
        models = json.loads((FIXTURES / f"expected/{group}.json").read_text())["models"]
        for name in (name for name in models if not name.startswith(CPU_ONLY)):
            cases = [(name, ""), (name, "--batch-tokens 1")] + [
                (f"{name} {mode}", f"--probe ablate --set ablate.mode={mode} --set ablate.cells={cells}")
                for mode, cells in CELLS.items()
                if f"{name} {mode}" in expected
            ]
            score = f"score --model {FIXTURES / 'models' / pattern.format(name)} --device {device} --format jsonl"
            errors = []
            for case, flags in cases:
                rows = kengine(f"{score} {flags}", [ids], binary, outputs=("tokens.jsonl",)).rows("tokens.jsonl")
                errors += [abs(row["nll"] - nll) for row, nll in zip(rows, expected[case].ravel(), strict=True)]
            yield pattern.format(name), max(errors)
