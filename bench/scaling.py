"""Measures two costs that must not grow: a token-scope sweep's with the number of experts, and sparse attention's with
the positions that it leaves out. The models are narrow and have random weights, so that these costs are not hidden."""

import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from harness import kengine, tokens
from shapes import QWEN3, write_checkpoint

ROUNDS = 3
VOCABULARY = 1024
NARROW = QWEN3 | {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "head_dim": 64,
    "moe_intermediate_size": 64,
}
# This is DeepSeek-V3.2's attention with a quarter of its heads and of its picks.
SPARSE: dict[str, Any] = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "q_lora_rank": 256,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 512,
}


def items(count: int, length: int) -> list[list[int]]:
    return [[token % VOCABULARY for token in tokens(length, 13 * index)] for index in range(count)]


def seconds(arguments: str, corpus: list[list[int]]) -> float:
    return median(kengine(arguments, corpus).seconds for _ in range(ROUNDS))


def show_experts(folder: Path) -> None:
    print("| experts | a token-scope sweep of one layer | a plain score | ratio |\n|---|---|---|---|")
    for experts in (32, 128, 512):
        write_checkpoint(folder, NARROW | {"num_experts": experts})
        jobs = ("sweep --scope token --mode mask --layers 0", "score")
        sweep, score = (seconds(f"{job} --model {folder}", items(16, 512)) for job in jobs)
        print(f"| {experts} | {sweep:.2f} s | {score:.2f} s | {sweep / score:.1f} |", flush=True)


def show_sparse_attention(folder: Path) -> None:
    print("\n| tokens | every position | the picks | times as fast |\n|---|---|---|---|")
    write_checkpoint(folder, SPARSE)

    for length in (2048, 4096, 8191):
        times = []
        for picks in (length, SPARSE["index_topk"]):
            (folder / "config.json").write_text(json.dumps(SPARSE | {"index_topk": picks}))
            times.append(seconds(f"run --max-tokens 1 --model {folder}", items(1, length)))
        print(f"| {length} | {times[0]:.2f} s | {times[1]:.2f} s | {times[0] / times[1]:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        show_experts(Path(scratch, "narrow"))
        show_sparse_attention(Path(scratch, "sparse"))
