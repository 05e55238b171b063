"""Checks a prebuilt kengine on a GPU against transformers, and then times both. It needs no network.

    python bench/gpu.py PATH/TO/kengine [--device cuda:1]

It exits with 1 if a check fails. `--device candle-cpu --small` tries the script itself without a GPU.
"""

import argparse
import os
import shutil
import site
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import gpu_families
import torch
from harness import ROOT, Outcome, kengine, tokens
from safetensors.torch import load, load_file, save_file
from transformers import AutoModelForCausalLM, GraniteMoeConfig

sys.path.insert(0, str(ROOT / "tests/oracle"))
import checkpoints
import interventions
import precision

GRANITE = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.015625,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
SMALL = {"hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 3}
CELLS = {"zero": "0:1,1:2", "route-around": "0:1,1:2", "swap": "0:1:2,1:2:0", "mask": "0:1,1:2"}
PREFILL = 512
DECODE = 64


def write_checkpoint(folder: Path, sizes: dict[str, Any]) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(GraniteMoeConfig(**sizes))
    for name, weights in model.named_parameters():
        if "norm" in name:
            weights.uniform_(0.5, 1.5)
        else:
            weights.normal_(0, 2 / weights.shape[-1] ** 0.5)
    model.to(torch.bfloat16).save_pretrained(folder)


class Pair:
    """One checkpoint in kengine and in transformers."""

    def __init__(self, binary: Path, device: str, folder: Path) -> None:
        self.binary, self.device, self.folder = binary, device, folder
        self.torch_device = device if device.startswith("cuda") else "cpu"
        self.failures = 0

    def ours(self, arguments: str, items: list[list[int]], *outputs: str) -> Outcome:
        flags = f"{arguments} --model {self.folder} --device {self.device}"
        return kengine(flags, items, binary=self.binary, outputs=outputs)

    def logits(self, arguments: str, ids: list[int], *neighbours: list[int]) -> tuple[torch.Tensor, Outcome]:
        dump = "--probe stage-dump --set stage-dump.stages=logits --set stage-dump.whole=true"
        outcome = self.ours(
            f"{arguments} {dump}", [ids, *neighbours], "stage-dump/pass-0.safetensors", "generations.jsonl"
        )
        return load(outcome.outputs["stage-dump/pass-0.safetensors"])["logits"], outcome

    def check(self, what: str, measured: float, limit: float) -> None:
        self.failures += not measured <= limit
        print(
            f"{'ok  ' if measured <= limit else 'FAIL'} {self.folder.name}, {what}: {measured:.2e} (limit {limit:.2e})"
        )

    def check_parity(self, share: float, limit: float) -> None:
        """`share` of the rows must agree, since in a large model rounding may flip a router's near tie."""
        # The oracle's hooks work on the host.
        model = checkpoints.load(self.folder)
        ids = [token % model.config.vocab_size for token in tokens(300)]

        def theirs(ids: list[int]) -> torch.Tensor:
            return model(torch.tensor([ids]), use_cache=False).logits[0]

        def compare(what: str, got: torch.Tensor, expected: torch.Tensor) -> None:
            self.check(what, (got - expected).abs().amax(-1).quantile(share).item(), limit)

        exact = theirs(ids[:-1])
        for flags in ["", "--batch-tokens 37"]:
            compare(f"prefill logits {flags}", self.logits(f"score {flags}", ids, ids[5:9], ids[:70])[0], exact)
        decoded, outcome = self.logits("run --max-tokens 16 --ignore-eos", ids, ids[5:9])
        generated = outcome.rows("generations.jsonl")[0]["generated_ids"]
        compare("decode logits", decoded, theirs(ids + generated[:-1])[len(ids) - 1 :])

        with interventions.at_stage(model, "moe_in", 1, interventions.test_edit):
            expected = theirs(ids[:-1])
        edit = f"--probe {ROOT}/tests/fixtures/probes/test-probe.wasm --set test.act=edit-stage --set test.stage=moe_in"
        compare("logits after a probe rewrote a stage", self.logits(f"score {edit}", ids)[0], expected)
        for name in ["f32", "bf16"]:
            first, second = (self.logits(f"score --precision {name}", ids)[0] for _ in range(2))
            self.check(f"two runs in {name}", (first - second).abs().max().item(), 0)
            self.check(f"KL of {name} from transformers' f32", precision.mean_kl(exact, first), 0.05)

        for mode, spelt in CELLS.items():
            if mode == "mask" and model.config.num_local_experts == model.config.num_experts_per_tok:
                print(f"n/a  {self.folder.name}, mask: the model chooses all its experts")
                continue
            cells = [tuple(map(int, cell.split(":"))) for cell in spelt.split(",")]
            with interventions.ablate(model, mode, cells):
                expected = theirs(ids[:-1])
            ablate = f"--probe ablate --set ablate.mode={mode} --set ablate.cells={spelt}"
            compare(f"{mode} logits", self.logits(f"score {ablate}", ids)[0], expected)

        short = ids[:12]
        for scope, rows in [("sequence", [None]), ("token", range(len(short) - 1))]:
            ablated = exact[: len(short) - 1].clone()
            for row in rows:
                with interventions.ablate(model, "zero", [(1, expert) for expert in range(3)], only_row=row):
                    ablated[row] = theirs(short[:-1])[row]
            expected_kl = precision.mean_kl(exact[: len(short) - 1], ablated)
            swept = self.ours(f"sweep --scope {scope} --together 1:0,1:1,1:2 --random-sets 0", [short])
            self.check(f"{scope} sweep's KL, relative", abs(swept.summary["together"]["kl"] / expected_kl - 1), 1e-2)

    def check_null_effect(self) -> None:
        """Silences expert 2 of this checkpoint, whose sweep must then find exactly nothing."""
        weights = load_file(self.folder / "model.safetensors")
        for name in [name for name in weights if name.endswith(("output_linear.weight", "down_proj"))]:
            weights[name][2] = 0
        save_file(weights, self.folder / "model.safetensors")
        items = [[token % 301 for token in tokens(length, length)] for length in [9, 40, 70]]
        for flags in ["", "--scope token --precision bf16"]:
            cells = self.ours(f"sweep --experts 2 {flags}", items).summary["strongest"]
            self.check(
                f"effect of a silent expert {flags}", max(abs(cell["delta_nll"]) + cell["kl"] for cell in cells), 0
            )

    def check_bf16(self, model: Any) -> None:
        ids = tokens(300)
        exact = checkpoints.load(self.folder)(torch.tensor([ids[:-1]])).logits[0]
        theirs = model(torch.tensor([ids[:-1]], device=self.torch_device)).logits[0].cpu()
        ours = self.logits("score --precision bf16", ids)[0]
        self.check(
            "KL of bf16 from f32, against transformers' own", *(precision.mean_kl(exact, x) for x in [ours, theirs])
        )

    def time(self, model: Any) -> None:
        """A long run less a short one, so that loading kernels on first use counts for neither side."""

        def seconds(work: Callable[[], torch.Tensor]) -> float:
            start = time.perf_counter()
            work().cpu()
            return time.perf_counter() - start

        def generate(prompt: int, count: int) -> torch.Tensor:
            ids = torch.tensor([tokens(prompt)], device=self.torch_device)
            return model.generate(ids, max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=0)

        def prefill(items: int) -> float:
            outcome = self.ours("run --precision bf16 --max-tokens 1", [tokens(PREFILL)] * items)
            return float(outcome.summary["prefill_seconds"])

        def decode(count: int) -> float:
            outcome = self.ours(f"run --precision bf16 --ignore-eos --max-tokens {count}", [tokens(1)])
            return float(outcome.summary["decode_seconds"])

        generate(PREFILL, 4)
        tests: list[tuple[str, int, Callable[[], float], Callable[[], torch.Tensor]]] = [
            ("prefill", PREFILL, lambda: (prefill(21) - prefill(1)) / 20, lambda: generate(PREFILL, 1)),
            ("decode", DECODE, lambda: (decode(4 + 4 * DECODE) - decode(4)) / 4, lambda: generate(1, DECODE)),
        ]
        for name, count, ours, theirs in tests:
            rounds = [(ours(), seconds(theirs)) for _ in range(3)]
            own, peer = (count / median(side) for side in zip(*rounds, strict=True))
            print(f"{name} {count} in bf16, tokens/s: transformers {peer:.1f}, kengine {own:.1f} ({own / peer:.2f}x)")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="a far smaller checkpoint than Granite")
    arguments = parser.parse_args()
    # A machine with only a driver has NVIDIA's libraries among PyTorch's packages.
    bundled = [str(folder) for parent in site.getsitepackages() for folder in Path(parent).glob("nvidia/*/lib")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *bundled]))
    tiny = [
        Pair(arguments.binary, arguments.device, ROOT / "tests/fixtures/models" / name) for name in checkpoints.VARIANTS
    ]
    for pair in tiny:
        pair.check_parity(share=1.0, limit=2e-4)
    for name, error in gpu_families.worst_errors(arguments.binary, arguments.device):
        tiny[0].check(f"NLL of {name}", error, gpu_families.TOLERANCE)
    with tempfile.TemporaryDirectory() as parent:
        silenced = Pair(arguments.binary, arguments.device, shutil.copytree(tiny[0].folder, Path(parent) / "silenced"))
        silenced.check_null_effect()
        large = Pair(arguments.binary, arguments.device, Path(parent) / "random")
        write_checkpoint(large.folder, GRANITE | (SMALL if arguments.small else {}))
        large.check_parity(share=0.9, limit=1e-4)
        model = AutoModelForCausalLM.from_pretrained(large.folder, dtype=torch.bfloat16, use_kernels=False)
        model = model.to(large.torch_device).eval()
        large.check_bf16(model)
        print(torch.cuda.get_device_name(large.torch_device) if large.torch_device != "cpu" else "No GPU")
        large.time(model)
    return int(any(pair.failures for pair in [*tiny, silenced, large]))


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
