"""A model with Granite's name, layers and experts, but so narrow that the manual's commands take no time on it."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
from harness import TINY
from safetensors.numpy import save_file

LAYERS, EXPERTS, TOP_K, WIDTH, CONTEXT = 24, 32, 8, 8, 4096


def weights(shapes: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Random tensors, with one for each layer where a name has `{}`."""
    random = np.random.default_rng(0)
    named = {name.format(layer): shape for name, shape in shapes.items() for layer in range(LAYERS)}
    return {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in named.items()}


def write_checkpoint(folder: Path) -> None:
    shutil.copytree(TINY, folder)
    config = json.loads((TINY / "config.json").read_text()) | {
        "dtype": "float32",
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "max_position_embeddings": CONTEXT,
        "num_attention_heads": 1,
        "num_experts_per_tok": TOP_K,
        "num_hidden_layers": LAYERS,
        "num_key_value_heads": 1,
        "num_local_experts": EXPERTS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens.weight": (config["vocab_size"], WIDTH),
        "model.layers.{}.input_layernorm.weight": (WIDTH,),
        **{f"model.layers.{{}}.self_attn.{part}_proj.weight": (WIDTH, WIDTH) for part in "qkvo"},
        "model.layers.{}.post_attention_layernorm.weight": (WIDTH,),
        "model.layers.{}.block_sparse_moe.router.layer.weight": (EXPERTS, WIDTH),
        "model.layers.{}.block_sparse_moe.input_linear.weight": (EXPERTS, 2 * WIDTH, WIDTH),
        "model.layers.{}.block_sparse_moe.output_linear.weight": (EXPERTS, WIDTH, WIDTH),
        "model.norm.weight": (WIDTH,),
    }
    save_file(weights(shapes), folder / "model.safetensors")


Value = int | float | str | list[int] | list[str]


def encoded(value: Value) -> tuple[int, bytes]:
    """A value's type in GGUF, and its bytes."""
    if isinstance(value, list):
        parts = [encoded(element) for element in value]
        return 9, struct.pack("<IQ", parts[0][0], len(parts)) + b"".join(part for _, part in parts)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    return (4, struct.pack("<I", value)) if isinstance(value, int) else (6, struct.pack("<f", value))


def write_gguf(file: Path) -> None:
    tokenizer = json.loads((TINY / "tokenizer.json").read_text())["model"]
    tokens: list[str] = sorted(tokenizer["vocab"], key=tokenizer["vocab"].get)
    settings: dict[str, Value] = {
        "general.architecture": "granitemoe",
        "granitemoe.block_count": LAYERS,
        "granitemoe.context_length": CONTEXT,
        "granitemoe.embedding_length": WIDTH,
        "granitemoe.feed_forward_length": WIDTH,
        "granitemoe.attention.head_count": 1,
        "granitemoe.attention.head_count_kv": 1,
        "granitemoe.attention.layer_norm_rms_epsilon": 1e-6,
        "granitemoe.attention.scale": 0.3,
        "granitemoe.rope.freq_base": 1e4,
        "granitemoe.expert_count": EXPERTS,
        "granitemoe.expert_used_count": TOP_K,
        "granitemoe.embedding_scale": 3.0,
        "granitemoe.residual_scale": 0.7,
        "granitemoe.logit_scale": 1.5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "refact",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in ["<s>", "</s>"] else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["merges"]],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": (TINY / "chat_template.jinja").read_text(),
    }
    shapes: dict[str, tuple[int, ...]] = {
        "token_embd.weight": (len(tokens), WIDTH),
        **{f"blk.{{}}.{part}_norm.weight": (WIDTH,) for part in ["attn", "ffn"]},
        **{f"blk.{{}}.attn_{part}.weight": (WIDTH, WIDTH) for part in ["q", "k", "v", "output"]},
        "blk.{}.ffn_gate_inp.weight": (EXPERTS, WIDTH),
        **{f"blk.{{}}.ffn_{part}_exps.weight": (EXPERTS, WIDTH, WIDTH) for part in ["gate", "up", "down"]},
        "output_norm.weight": (WIDTH,),
    }
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors := weights(shapes)), len(settings)), b""
    for key, value in settings.items():
        kind, content = encoded(value)
        header += encoded(key)[1] + struct.pack("<I", kind) + content
    # A row of eight floats fills GGUF's alignment of 32 bytes, so only the header needs padding.
    for name, tensor in tensors.items():
        header += encoded(name)[1] + struct.pack(f"<I{tensor.ndim}QIQ", tensor.ndim, *tensor.shape[::-1], 0, len(data))
        data += tensor.tobytes()
    file.write_bytes(header + bytes(-len(header) % 32) + data)
