"""The peers, each with the fastest of its settings, which a short trial finds."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from harness import MODEL, THREADS, TOOLS, tokens
from transformers import AutoModelForCausalLM, logging

TRIAL_TOKENS = 128
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def gguf(kind: str) -> Path:
    return TOOLS / f"granite-{kind}.gguf"


def fastest(name: str, settings: Sequence[str], speed: Callable[[str], float]) -> str:
    best = max(settings, key=lambda setting: max(speed(setting) for _ in range(2)))
    print(f"{name}: {best}", file=sys.stderr)
    return best


def llama_bench(model: Path, prompt: int, generated: int, settings: str) -> float:
    flags = f"-t {THREADS} -p {prompt} -n {generated} -r 1 -o json {settings}".split()
    # Its warm-up repeats the whole prompt, which matters little beside a long one.
    flags += ["--no-warmup"] * (prompt > 512)
    command = [str(TOOLS / "build/bin/llama-bench"), "-m", str(model), *flags]
    return float(json.loads(subprocess.run(command, check=True, capture_output=True).stdout)[0]["avg_ts"])


@cache
def llama_settings(model: Path, is_prefill: bool) -> str:
    sizes = (2 * TRIAL_TOKENS, 0) if is_prefill else (0, TRIAL_TOKENS // 4)
    name = f"llama.cpp, {'prefill' if is_prefill else 'decode'}"
    return fastest(name, ["-fa 0", "-fa 1"], lambda flags: llama_bench(model, *sizes, flags))


def llama_cpp(kind: str, prompt: int = 0, generated: int = 0) -> float:
    """Tokens a second. Decoding starts from an empty context."""
    # Flash attention gains with the length, so a long prompt always has it.
    settings = "-fa 1" if prompt > 512 else llama_settings(gguf("bf16"), prompt > 0)
    return llama_bench(gguf(kind), prompt, generated, settings)


def forward_speed(model: Any, count: int, all_logits: bool) -> float:
    start = time.perf_counter()
    with torch.inference_mode():
        model(torch.tensor([tokens(count)]), use_cache=False, logits_to_keep=0 if all_logits else 1)
    return count / (time.perf_counter() - start)


@cache
def loaded(precision: str, name: str = MODEL) -> Any:
    torch.set_num_threads(THREADS)
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[precision], attn_implementation="sdpa").eval()

    def speed(experts: str) -> float:
        model.set_experts_implementation(experts)
        return forward_speed(model, TRIAL_TOKENS, all_logits=False)

    model.set_experts_implementation(fastest(f"transformers, {precision}", ["eager", "grouped_mm"], speed))
    return model


def transformers(precision: str, count: int, all_logits: bool = False) -> float:
    """Tokens a second, in one forward pass."""
    return forward_speed(loaded(precision), count, all_logits)
