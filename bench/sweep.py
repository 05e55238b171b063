"""A sweep's time for each cell beside one f32 run of transformers, and how it grows with the corpus."""

import time
from statistics import median

import torch
from harness import THREADS, Outcome, describe_machine, kengine, tokens
from transformers import AutoModelForCausalLM

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 512
# A cell costs less the higher its layer, so these have the mean of all 24.
LAYERS = "1,4,7,10,13,16,19,22"
# At token scope a cell costs more the more popular its expert, so all are swept.
EXPERTS = {"sequence": "0-3", "token": "0-31"}


def transformers_seconds(model: torch.nn.Module) -> list[float]:
    """The forward pass alone, without the hook or the KL that a sweep would add."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        with torch.inference_mode():
            model(torch.tensor([tokens(TOKENS)]), use_cache=False)
        seconds.append(time.perf_counter() - start)
    return seconds


def sweep(flags: str, items: int) -> Outcome:
    return kengine(f"sweep {flags}", [tokens(TOKENS, item) for item in range(items)])


def main() -> None:
    torch.set_num_threads(THREADS)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    # Both bring their weights into memory first.
    transformers_seconds(model)
    print(describe_machine(sweep("--proxies-only", 1)))

    for scope, experts in EXPERTS.items():
        before = transformers_seconds(model)
        outcome = sweep(f"--scope {scope} --layers {LAYERS} --experts {experts}", 1)
        peer, cells = median(before + transformers_seconds(model)), outcome.summary["cells"]
        print(
            f"{scope} scope, {cells} cells, seconds for each: transformers {peer:.2f}, "
            f"kengine {outcome.seconds / cells:.3f} ({peer * cells / outcome.seconds:.1f}x), {outcome.peak_mb:.0f} MB"
        )
    for items in [1, 10]:
        outcome = sweep("--scope token --layers 16", items)
        print(f"32 cells on {items * TOKENS} tokens: {outcome.seconds:.1f} s, {outcome.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
