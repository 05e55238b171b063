"""Times kengine and its peers on random weights of a large model's shapes, cut to four layers.

The weights are kept in FOLDER, in safetensors and in GGUF. Qwen3-30B-A3B's take 13 GB of disk, and Qwen3.5-35B-A3B's 18
GB. transformers needs as much memory for them in f32. `bench/setup` builds the peers.
The exit code is 1 if a sweep needs 2 GB beyond the mapping.
"""

import argparse
import importlib
import json
import math
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch
from harness import TOOLS, describe_machine, kengine, tokens
from large import LIMIT_MB, write_weights
from peers import forward_speed, llama_bench, llama_settings, loaded
from speed import DECODE, decode, prefill, spread
from transformers import AutoConfig, AutoModelForCausalLM

QWEN3_5: dict[str, Any] = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "tie_word_embeddings": False,
    "hidden_size": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    # The published model repeats these four layers ten times.
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
QWEN3: dict[str, Any] = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "tie_word_embeddings": False,
    "hidden_size": 2048,
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "rope_theta": 1000000.0,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
SHAPES = {"qwen3": QWEN3 | {"num_hidden_layers": 4, "dtype": "bfloat16"}, "qwen3.5": QWEN3_5}
PROMPT_TOKENS = 512
PIECE_VALUES = 1 << 24
# A cell of layer 0 runs through all later recurrent layers. At token scope it changes only one token in 32.
CELLS = {"sequence": "--layers 0 --experts 0-1", "token": "--layers 0 --experts 0-15"}
PARTS = ["prefill", "decode", *(f"{scope}-sweep" for scope in CELLS)]

T = TypeVar("T")


def values(name: str, _dtype: str, shape: list[int], zero_centred: bool) -> Iterator[torch.Tensor]:
    if name.endswith("A_log"):
        yield torch.empty(shape).uniform_(1, 16).log().bfloat16()
    elif name.endswith("dt_bias"):
        # These are Gated DeltaNet's initial time steps, with which a head remembers from one token to a thousand.
        steps = torch.empty(shape).uniform_(math.log(1e-3), math.log(1e-1)).exp()
        yield steps.expm1().log().bfloat16()
    elif name.endswith("norm.weight"):
        # Qwen3.5's norms, except the DeltaNet's own, add one to their weights.
        yield torch.full(shape, float(".linear_attn." in name or not zero_centred), dtype=torch.bfloat16)
    else:
        # A large embedding keeps the tokens' residuals apart, so that they spread over all experts.
        scale = 1.0 if "embed_tokens" in name else shape[-1] ** -0.5
        count = math.prod(shape)
        for start in range(0, count, PIECE_VALUES):
            yield torch.empty(min(PIECE_VALUES, count - start)).normal_(std=scale).bfloat16()


def write_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    tensors = [(name, "BF16", list(tensor.shape)) for name, tensor in model.state_dict().items()]
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder / "model.safetensors", tensors, partial(values, zero_centred="linear_num_key_heads" in config))
    # The config comes last, since it tells the next run that the weights are complete.
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def convert(checkpoint: Path, gguf: Path, config: dict[str, Any]) -> None:
    """Runs llama.cpp's converter as a library, because its command insists on a tokenizer."""
    source = max(TOOLS.glob("llama_cpp_python-*/vendor/llama.cpp"))
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    models = importlib.import_module("conversion.qwen")
    converter = models.Qwen3MoeModel if config["model_type"] == "qwen3_moe" else models.Qwen3_5MoeTextModel

    def set_vocab(model: Any) -> None:
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(config["vocab_size"])

    converter.set_vocab, converter.no_mtp = set_vocab, True
    unfinished = gguf.with_name("partial.gguf")
    converter(checkpoint, importlib.import_module("gguf").LlamaFileType.MOSTLY_BF16, unfinished).write()
    unfinished.rename(gguf)


def in_own_process(work: Callable[[], T]) -> T:
    """The process ends with the work, which gives all of its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()


def transformers_prefill(checkpoint: Path) -> float:
    # If the memory runs out, Linux should end this process and no other.
    Path("/proc/self/oom_score_adj").write_text("1000")
    model = loaded("f32", str(checkpoint))
    return median(forward_speed(model, PROMPT_TOKENS, all_logits=False) for _ in range(3))


def cache_file(path: Path) -> None:
    """Brings a file into the page cache, from which transformers' weights may have pushed it."""
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass


def prefill_round(checkpoint: Path) -> tuple[float, float]:
    peer = in_own_process(partial(transformers_prefill, checkpoint))
    cache_file(checkpoint / "model.safetensors")
    return median(prefill(PROMPT_TOKENS, f"--model {checkpoint}") for _ in range(3)), peer


def decode_round(checkpoint: Path, gguf: Path) -> tuple[float, float]:
    cache_file(gguf)
    peer = llama_bench(gguf, 0, DECODE, llama_settings(gguf, is_prefill=False))
    cache_file(checkpoint / "model.safetensors")
    return decode(f"--model {checkpoint}"), peer


def show_race(work: str, peer_name: str, rounds: int, one_round: Callable[[], tuple[float, float]]) -> None:
    """`one_round` returns the tokens a second of kengine and of the peer."""
    speeds = [one_round() for _ in range(rounds)]
    ours, peer = (median(side) for side in zip(*speeds, strict=True))
    ratios = spread([own / other for own, other in speeds], 2)
    print(f"{work}: {ours:.1f} tok/s, and {peer:.1f} in {peer_name}: {ratios} times as fast", flush=True)


def show_sweeps(checkpoint: Path, scopes: list[str], lengths: list[int], count: int) -> float:
    """Returns the highest peak of any sweep, in MB."""
    cache_file(checkpoint / "model.safetensors")
    print("\n| items | work | seconds | times a plain score | MB beyond the mapping |\n|---|---|---|---|---|")
    peak = 0.0
    for length in lengths:
        items = [tokens(length, 13 * index) for index in range(count)]
        plain = kengine(f"score --model {checkpoint}", items)
        print(f"| {count} of {length} tokens | score | {plain.seconds:.1f} | | {plain.peak_mb:.0f} |", flush=True)
        for scope in scopes:
            sweep = kengine(f"sweep --model {checkpoint} --scope {scope} {CELLS[scope]}", items)
            work, ratio = f"{sweep.summary['cells']} cells at {scope} scope", sweep.seconds / plain.seconds
            print(f"| | {work} | {sweep.seconds:.1f} | {ratio:.2f} | {sweep.peak_mb:.0f} |", flush=True)
            peak = max(peak, sweep.peak_mb)
    return peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", choices=SHAPES)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to measure")
    parser.add_argument("--rounds", type=int, default=3, help="of prefill and decode (default: 3)")
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 1024, 2048], help="of the swept items")
    parser.add_argument("--items", type=int, default=2, help="in each sweep (default: 2)")
    parser.add_argument("--prepare", action="store_true", help="write the weights, and measure nothing")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.items, *arguments.lengths) < 1:
        parser.error("that leaves nothing to measure")

    checkpoint, gguf = (arguments.folder.resolve() / arguments.shapes / name for name in ["checkpoint", "bf16.gguf"])
    if not (checkpoint / "config.json").exists():
        print(f"Writing {checkpoint}", file=sys.stderr)
        write_checkpoint(checkpoint, SHAPES[arguments.shapes])
    if "decode" in arguments.only and not gguf.exists():
        print(f"Writing {gguf}", file=sys.stderr)
        in_own_process(partial(convert, checkpoint, gguf, SHAPES[arguments.shapes]))
    if arguments.prepare:
        return 0

    print(describe_machine(kengine(f"run --max-tokens 1 --model {checkpoint}", [tokens(1)])), flush=True)
    if "prefill" in arguments.only:
        show_race(f"prefill {PROMPT_TOKENS}", "transformers f32", arguments.rounds, partial(prefill_round, checkpoint))
    if "decode" in arguments.only:
        show_race("decode", "llama.cpp bf16", arguments.rounds, partial(decode_round, checkpoint, gguf))
    scopes = [scope for scope in CELLS if f"{scope}-sweep" in arguments.only]
    peak = show_sweeps(checkpoint, scopes, arguments.lengths, arguments.items) if scopes else 0.0
    return int(peak >= LIMIT_MB)


if __name__ == "__main__":
    sys.exit(main())
