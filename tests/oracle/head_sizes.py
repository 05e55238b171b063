"""Keeps each published model's head sizes, shrinks the rest, and scores weights that a test can compute for itself."""

import json
import math
import re
import tempfile
from pathlib import Path

import checkpoints
import numpy as np
import torch
from fixtures import logits_of, save
from measurement import predictions
from published import language_model, with_published_prefix
from published_configs import (
    DEEPSEEK_V2,
    DEEPSEEK_V2_LITE,
    DEEPSEEK_V32,
    EXPERT_COUNTS,
    GEMMA4,
    GLM_FLASH,
    GRANITE_TINY,
    KIMI_K2,
    MINIMAX_M2,
    NEMOTRON_NANO,
    NEMOTRON_SUPER,
    QWEN3_NEXT,
    QWEN35,
    for_transformers,
    text_config,
    with_text,
)
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode

VOCABULARY = 211
TOKENS = torch.randint(VOCABULARY, (150,), generator=torch.Generator().manual_seed(3)).tolist()
# Each value replaces the published one, in the configs that have one.
SMALL = {
    "vocab_size": VOCABULARY,
    "eos_token_id": 1,
    "hidden_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "q_lora_rank": 48,
    "sliding_window": 70,
    "index_n_heads": 16,
    "index_topk": 100,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_num_heads": 4,
    "n_groups": 2,
    "intermediate_size": 40,
    "moe_intermediate_size": 24,
    "moe_latent_size": 32,
    **dict.fromkeys(EXPERT_COUNTS, 6),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts"], 3),
    **dict.fromkeys(["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"], 40),
    "shared_intermediate_size": 40,
}
LATENT_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
GROUPS = {"n_routed_experts": 9, "n_group": 3, "topk_group": 2}
# The published config, and what changes in it besides `SMALL`.
HEAD_SIZES = {
    "GLM-4.7-Flash": (GLM_FLASH, LATENT_HEADS),
    "Kimi-K2": (KIMI_K2, LATENT_HEADS),
    "DeepSeek-V2-Lite": (DEEPSEEK_V2_LITE, LATENT_HEADS),
    "DeepSeek-V2": (DEEPSEEK_V2, LATENT_HEADS | GROUPS),
    "DeepSeek-V3.2": (DEEPSEEK_V32, LATENT_HEADS | GROUPS),
    "MiniMax-M2": (MINIMAX_M2, {}),
    "Qwen3-Next-80B-A3B": (QWEN3_NEXT, {}),
    "Qwen3.5-35B-A3B": (QWEN35 | {"vision_config": None}, {}),
    "gemma-4-26B-A4B": (GEMMA4 | {"vision_config": None}, {}),
    "Nemotron-3-Nano-30B-A3B": (NEMOTRON_NANO, {}),
    "Nemotron-3-Super-120B-A12B": (NEMOTRON_SUPER, {}),
    # The hidden size sets the size of its attention heads and the number of its Mamba heads.
    "granite-4.0-h-tiny": (
        GRANITE_TINY,
        {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "mamba_n_heads": 8},
    ),
}
# The least gap between the last score that a top-k takes and the first that it leaves, in standard deviations.
LEAST_MARGIN = 1e-4
LARGEST_ROUNDING_ERROR = 2e-5


def shrink(config, changes):
    small = {key: value for key, value in SMALL.items() if text_config(config).get(key)}
    return {key: value for key, value in with_text(config, small | changes).items() if key != "quantization_config"}


def distribution(config, name, shape, attempt):
    """The centre and the spread of a tensor's values. Each attempt has a larger embedding, and so other margins."""
    text, kind = text_config(config), config["model_type"]
    is_tied, is_qwen = config["tie_word_embeddings"], kind.startswith("qwen")
    rules = [
        # A small embedding keeps a tied head from predicting the token that it was fed.
        ("embed", 0, (8 / shape[-1] if is_tied else 1) * (1 + attempt / 32)),
        # With these two, a head's state lasts for between ten and a few hundred tokens.
        ("A_log", -3 if is_qwen else -1, 1),
        ("dt_bias", -1 if is_qwen else -3, 1),
        ("bias", 0, 0.1),
        ("conv1d", 0, 0.75),
        # Gemma does not divide its attention scores by the root of the head's size.
        (r"\.[qk]_norm", 0.3, 0.1) if kind == "gemma4" else None,
        # Qwen adds one to the weights of every norm but the gated one.
        (r"(?<!linear_attn\.)norm", 0, 0.5) if is_qwen else None,
        (r"^model\.norm", text["logits_scaling"], 1) if "logits_scaling" in text else None,
        (r"norm|scale|scalar|\.D$", 1, 0.5),
        ("", 0, 2 / shape[-1] ** 0.5),
    ]
    _, centre, spread = next(rule for rule in rules if rule and re.search(rule[0], name))
    # A multiple of 1/1024 is the same number in JSON, f64 and f32.
    return {"shape": shape, "centre": round(centre * 1024) / 1024, "spread": round(spread * 1024) / 1024}


def values(name, shape, centre, spread):
    """The splitmix64 sequence whose seed is the FNV-1a hash of the name, mapped to `centre` ± `spread`."""
    seed = 0xCBF29CE484222325
    for byte in name.encode():
        seed = (seed ^ byte) * 0x100000001B3 % 2**64
    state = np.uint64(seed) + np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    unit = (state >> np.uint64(40)).astype(np.float32) / np.float32(2**23) - np.float32(1)
    return torch.from_numpy(np.float32(centre) + np.float32(spread) * unit).reshape(shape)


class DoublePrecision(TorchFunctionMode):
    """Keeps f64 where transformers casts to f32, and notes the narrowest margin of any top-k."""

    margin = math.inf

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        result = function(*map(widen, arguments), **{key: widen(value) for key, value in (keywords or {}).items()})
        if function in (torch.topk, torch.Tensor.topk):
            self.note_margins(arguments[0], result.values.shape[-1])
        return result

    def note_margins(self, scores, k):
        for row in scores.flatten(0, -2):
            # What is masked has a score far below any real one.
            row = row[row > -1e30].sort(descending=True).values
            if len(row) > k:
                self.margin = min(self.margin, ((row[k - 1] - row[k]) / row.std()).item())


def nlls(model):
    return predictions(logits_of(model, TOKENS), TOKENS, 1)["nll"]


def score(config, tensors):
    """The NLLs in f32, their largest distance from those in f64, and the narrowest margin."""
    # Given the outer config, transformers would build Qwen's vision tower at its default size.
    config = text_config(config) if config["model_type"] == "qwen3_5_moe" else config
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(for_transformers(config)))
        weights = {name: values(name, **tensor) for name, tensor in tensors.items()}
        save_file(weights, Path(folder) / "model.safetensors", {"format": "pt"})
        model = checkpoints.load(folder)
        single = nlls(model)
        with DoublePrecision() as mode:
            double = nlls(model.double())
    return single.float(), (single - double).abs().max().item(), mode.margin


def write_head_sizes():
    models, expected = {}, {}
    for model, (published, changes) in HEAD_SIZES.items():
        config = shrink(published, changes)
        shapes = with_published_prefix(config, language_model(config))
        for attempt in range(20):
            tensors = {name: distribution(config, name, shape, attempt) for name, shape in sorted(shapes.items())}
            expected[model], error, margin = score(config, tensors)
            if margin > LEAST_MARGIN:
                break
        assert margin > LEAST_MARGIN, f"{model} has a near-tie in every attempt"
        assert error < LARGEST_ROUNDING_ERROR, f"{model} in f32 is {error} from f64"
        models[model] = {"config": config, "tensors": tensors}
    save("head_sizes", {"input_ids": TOKENS, "models": models}, expected)
