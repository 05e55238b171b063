"""Checks kengine against llama.cpp's own runs of Granite, and llama.cpp on what kengine writes. Run bench/setup first.

python tests/oracle/check_llama_cpp.py PATH/TO/kengine
"""

import json
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import llama_cpp
from generation import GRANITE
from llama_tools import PASSAGE, build_recorder, figure, prompt_of, read_base, run
from transformers import AutoTokenizer

Q8_0, Q4_K_M = (llama_cpp.TOOLS.resolve() / f"granite-{kind}.gguf" for kind in ["Q8_0", "Q4_K_M"])
# llama-results aborts unless the prompt is a multiple of 4 tokens long.
PROMPT_TOKENS = 48
# llama.cpp's flags, the stages that must be suspected, and their factor. The file has 1.5e6, 0.22 and 6.
FAULTS = {
    "rope": (["--rope-freq-base", "1e6"], {"attn_out"}, None),
    "residual-scale": (["--override-kv", "granitemoe.residual_scale=float:0.25"], {"resid_mid", "resid_out"}, None),
    "logit-scale": (["--override-kv", "granitemoe.logit_scale=float:8"], {"logits"}, 6 / 8),
}
WINDOW, CHUNKS = 128, 2
# llama.cpp rounds the input of each product. On so few tokens, that alone moves the perplexity by about 0.5%.
PERPLEXITY_TOLERANCE = 0.015
# The mean KL between f32 and llama.cpp is a few thousandths on Q8_0. Rows at the wrong positions would give over 1.
KL_LIMIT = 0.02


class Kengine:
    def __init__(self, program):
        self.program = Path(program).resolve()

    def __call__(self, *arguments, out):
        """Returns the summary. `compare` also prints one when it exits with 1."""
        command = [self.program, *map(str, arguments), "--out", out, "--force", "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode in [0, 1], f"{command} failed:\n{done.stderr}"
        return json.loads(done.stdout)


def report(passed, text):
    print("ok    " if passed else "FAILED", text, flush=True)
    return passed


def check_recordings(kengine, prompt):
    recorder = build_recorder(Path("build").resolve())

    def explain(name, model, flags=()):
        run(recorder, "-m", model, "-p", prompt, "-n", 8, "--ignore-eos", "--out", name, *flags)
        kengine("record", "--follow", name, "--model", model, out="reference")
        summary = kengine("explain", "reference", name, out="explained")
        stages = {suspect["stage"] for suspect in summary["suspects"]}
        text = (
            f"{name}: {summary['verdict']}, {len(summary['suspects'])} suspects {sorted(stages)}: {summary['pattern']}"
        )
        return summary, stages, text

    for model in [Q8_0, Q4_K_M]:
        summary, stages, text = explain(model.stem, model)
        yield report(summary["verdict"] == "sound" and not stages, text)
    for name, (flags, expected, factor) in FAULTS.items():
        summary, stages, text = explain(name, Q8_0, flags)
        factors = [suspect["factor"] for suspect in summary["suspects"]]
        has_factor = all(found is None if factor is None else abs((found or 0) - factor) < 1e-3 for found in factors)
        yield report(summary["verdict"] == "localised" and stages == expected and has_factor, text)


def check_pruned(kengine, prompt):
    kengine("sweep", "--model", Q4_K_M, "--input", PASSAGE, "--proxies-only", out="map")
    kengine("prune", "map", "--keep", 24, "--by", "reap", out="small.gguf")
    run("llama-results", "-m", "small.gguf", "-p", prompt, "-c", 256, "-o", "small.results")
    kengine("record", "--follow", "small.results", "--model", "small.gguf", "--precision", "int8", out="reference")
    summary = kengine("compare", "reference", "small.results", out="compared")
    share = Path("small.gguf").stat().st_size / Q4_K_M.stat().st_size
    yield report(
        summary["verdict"] == "pass" and summary["compared"] == PROMPT_TOKENS,
        f"Q4_K_M pruned to {share:.0%} of its size, in llama-results: {summary['verdict']}, "
        f"{summary['flips']} flips in {summary['compared']} positions, KL {summary['kl']:.2g}",
    )


def check_perplexity(kengine):
    tool = ["llama-perplexity", "-m", Q8_0, "-c", WINDOW, "-b", WINDOW, "--chunks", CHUNKS, "--kl-divergence-base"]
    theirs = figure(run(*tool, "theirs.kld", "-f", PASSAGE), "Final estimate: PPL")
    flags = ["--input", PASSAGE, "--window", WINDOW, "--limit", CHUNKS, "--kl-divergence-base", "ours.kld"]
    ours = kengine("score", "--llama-perplexity", "--model", Q8_0, *flags, out="scored")["perplexity"]
    yield report(
        abs(ours / theirs - 1) < PERPLEXITY_TOLERANCE and read_base("ours.kld")[0] == read_base("theirs.kld")[0],
        f"perplexity on Q8_0: {ours:.4f}, and {theirs:.4f} in llama-perplexity",
    )

    printed = run(*tool, "ours.kld", "--kl-divergence")
    base, kl = figure(printed, "Mean PPL(base)"), figure(printed, "Mean    KLD")
    yield report(
        abs(base / ours - 1) < 1e-3 and 0 < kl < KL_LIMIT,
        f"llama-perplexity reads kengine's base file: a perplexity of {base:.4f}, and a KL of {kl:.2g} from it",
    )


if __name__ == "__main__":
    kengine, prompt = Kengine(sys.argv[1]), prompt_of(AutoTokenizer.from_pretrained(GRANITE), PROMPT_TOKENS)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        passed = [*check_recordings(kengine, prompt), *check_pruned(kengine, prompt), *check_perplexity(kengine)]
    sys.exit(not all(passed))
