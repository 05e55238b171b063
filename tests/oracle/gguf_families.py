"""A tiny model of each family as llama.cpp's converter writes it, and what transformers computes with the original."""

import importlib
import json
import math
import shutil
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import families
import llama_cpp
import random_models
from fixtures import ROOT, logits_of, save
from variants import COMMON, GROUPS, VARIANTS

# The logits are kept at every so many positions.
STRIDE = 8
# The converter needs an even head size and a multiple of 64 Mamba channels, and has no key for a dense MLP here.
NEMOTRON = {"head_dim": 8, "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2}
NEMOTRON |= {"num_hidden_layers": 6, "hybrid_override_pattern": "MEE*ME"}
LATENT_NEMOTRON = {"use_bias": False, "mlp_bias": False, "time_step_limit": [0.0, math.inf], "norm_topk_prob": False}
DENSE_GEMMA = {"enable_moe_block": False, "num_experts": None, "top_k_experts": None, "moe_intermediate_size": None}
# Each file's settings. They depart from those in `variants` where GGUF has no key for one, or to reach more keys.
CASES = {
    "llama": VARIANTS["llama"],
    "gpt_oss": VARIANTS["gpt_oss"] | {"swiglu_limit": 7.0},
    "gpt_oss-mxfp4": VARIANTS["gpt_oss-mxfp4"] | {"swiglu_limit": 7.0},
    "deepseek_v2": VARIANTS["deepseek_v2"],
    "deepseek_v2-groups": VARIANTS["deepseek_v2-groups"],
    "kimi_k2": VARIANTS["kimi_k2"] | GROUPS | {"architectures": ["DeepseekV3ForCausalLM"]},
    "glm4_moe_lite": VARIANTS["glm4_moe_lite"],
    "deepseek_v32": VARIANTS["deepseek_v32"],
    "glm_moe_dsa": VARIANTS["glm_moe_dsa"],
    "glm4_moe": VARIANTS["glm4_moe"] | {"num_nextn_predict_layers": 1},
    "minimax_m2": VARIANTS["minimax_m2"],
    "kolibri1": VARIANTS["kolibri1-fp8"],
    "qwen3_next": VARIANTS["qwen3_next"] | {"mlp_only_layers": []},
    "qwen3_next-unsplit": VARIANTS["qwen3_next"] | {"mlp_only_layers": []},
    "qwen3_5_moe": VARIANTS["qwen3_5_moe"],
    "gemma4": VARIANTS["gemma4"],
    "gemma4_text": VARIANTS["gemma4_text"] | DENSE_GEMMA,
    "granitemoehybrid": VARIANTS["granitemoehybrid"] | {"mamba_n_groups": 2},
    "nemotron_h": VARIANTS["nemotron_h"] | NEMOTRON,
    "nemotron_h-narrow": VARIANTS["nemotron_h-latent"] | NEMOTRON | LATENT_NEMOTRON,
}
FLAGS = {"qwen3_next": ["--no-mtp"], "qwen3_next-unsplit": ["--no-mtp"], "qwen3_5_moe": ["--fuse-gate-up-exps"]}
# These stand for the files of older converters, which left these projections whole.
UNSPLIT = {
    "deepseek_v2": ("conversion.deepseek", "DeepseekV2Model", "kv_b_proj"),
    "qwen3_next-unsplit": ("conversion.qwen", "Qwen3NextModel", "in_proj_qkvz"),
}


@contextmanager
def unsplit(module, converter, projection):
    from conversion.base import ModelBase
    from gguf import GGUFWriter

    converter = getattr(importlib.import_module(module), converter)
    modify = converter.modify_tensors

    def leave_whole(model, tensor, name, layer):
        return (ModelBase.modify_tensors if projection in name else modify)(model, tensor, name, layer)

    # The sizes of MLA's heads then had the keys that those of other heads have.
    sizes = {"add_key_length_mla": GGUFWriter.add_key_length, "add_value_length_mla": GGUFWriter.add_value_length}
    with patch.object(converter, "modify_tensors", leave_whole), patch.multiple(GGUFWriter, **sizes):
        yield


def convert_without_vocabulary(folder, file, flags):
    """The weights are bf16 already, so the file holds their exact values."""
    from conversion.base import TextModel

    prepare = TextModel.prepare_metadata

    def without_vocabulary(model, vocab_only):
        model.set_vocab = model._set_vocab_none
        prepare(model, vocab_only)

    # Gemma's converter cuts the embeddings to the number of tokens in this file.
    tokens = {"model": {"vocab": list(range(COMMON["vocab_size"]))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokens))
    with patch.object(TextModel, "prepare_metadata", without_vocabulary):
        llama_cpp.convert(folder, file, "bf16", None, *flags)


def write_case(name, out):
    """Returns the logits of the model that was converted."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "tiny"
        with patch.dict(VARIANTS, {name: CASES[name]}):
            model = random_models.write(name, folder)
        with unsplit(*UNSPLIT[name]) if name in UNSPLIT else nullcontext():
            convert_without_vocabulary(folder, out / f"{name}.gguf", FLAGS.get(name, []))
    return logits_of(model, families.TOKENS)


def write_gguf_families():
    llama_cpp.source()
    out = ROOT / "models/gguf-families"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    positions = list(range(1, len(families.TOKENS), STRIDE))
    tensors = {name: write_case(name, out)[positions] for name in CASES}
    save("gguf_families", {"input_ids": families.TOKENS, "positions": positions}, tensors)
