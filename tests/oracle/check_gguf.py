"""Checks kengine on Granite's GGUF files against transformers with the same values. Run bench/setup first.

python tests/oracle/check_gguf.py PATH/TO/kengine [TYPE ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import checkpoints
import families
import llama_cpp
import torch
from fixtures import ROOT
from generation import GRANITE

TYPES = ["BF16", "F16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_NL", "IQ4_XS", "MXFP4_MOE", "Q3_K_M", "Q2_K"]
TOLERANCE = 1e-3


def check(kengine, kind, folder):
    file, passage = folder / "model.gguf", json.loads((ROOT / "expected/granite.json").read_text())["passage"]
    llama_cpp.quantise(llama_cpp.TOOLS / "granite-bf16.gguf", file, kind)
    command = [kengine, "score", "--model", file, "--input", "-", "--out", folder / "out", "--format", "jsonl"]
    subprocess.run(command, input=json.dumps(passage["item"]), text=True, check=True, stdout=subprocess.DEVNULL)
    rows = [json.loads(line) for line in (folder / "out/tokens.jsonl").read_text().splitlines()]
    assert [row["gold"] for row in rows] == passage["input_ids"][1:], "the file's tokenizer gives other tokens"

    model = checkpoints.load(GRANITE)
    types = llama_cpp.take_values(model, file)
    errors = (torch.tensor([row["nll"] for row in rows]) - families.nlls(model, passage["input_ids"])).abs()
    print(f"{kind} ({', '.join(types)}): the NLL of {len(rows)} tokens is off by at most {errors.max():.1e}")
    return errors.max() <= TOLERANCE


if __name__ == "__main__":
    passed = []
    for kind in sys.argv[2:] or TYPES:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            passed.append(check(sys.argv[1], kind, Path(folder)))
    sys.exit(not all(passed))
