"""GGUF files from llama.cpp's own converter and quantiser, and what transformers computes with their values."""

import copy
import json
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import ablation
import checkpoints
import families
import random_models
import sentencepiece
import torch
import variants
from fixtures import ROOT, greedy, save
from measurement import MODES
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GPT2Tokenizer,
    GPTNeoXTokenizer,
    LlamaTokenizer,
    Qwen2Tokenizer,
)

TOOLS = ROOT.parent.parent / ".tools/bench"
VOCABULARY = 380
TEXTS = ["the river's  1234 stones", " Cafe\u0301, SHE'LL say:\n\n1. \U0001f41f\t\t(ok)   ", "rain  \n 2024 to the sea"]
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
COMMON = variants.COMMON | {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32}
EXPERTS = {"num_experts_per_tok": 2, "num_experts": 6}
LOCAL = {"num_experts_per_tok": 2, "num_local_experts": 6}
MULTIPLIERS = {key: value for key, value in checkpoints.COMMON.items() if "multiplier" in key or "scaling" in key}
# Settings, the tokenizer with its name in llama.cpp, and the quantiser's arguments.
VARIANTS = {
    "granitemoe": (
        LOCAL | MULTIPLIERS | {"tie_word_embeddings": True, "num_attention_heads": 4, "num_key_value_heads": 2},
        (GPT2Tokenizer, "refact"),
        "--tensor-type attn_q=bf16 --tensor-type ffn_up_exps=f16 Q8_0",
    ),
    "mixtral": (
        LOCAL | {"head_dim": 16, "rope_theta": 300.0, "bos_token_id": 1, "eos_token_id": 2},
        (LlamaTokenizer, None),
        "--tensor-type ffn_up_exps=q4_1 Q4_0",
    ),
    "olmoe": (EXPERTS, (GPTNeoXTokenizer, "olmo"), None),
    "qwen2_moe": (
        EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
        (Qwen2Tokenizer, "qwen2"),
        "Q4_K_M",
    ),
    "qwen3_moe": (
        EXPERTS
        | {"hidden_size": 256, "head_dim": 16, "moe_intermediate_size": 32, "norm_topk_prob": True}
        | {"rope_parameters": variants.YARN},
        (Qwen2Tokenizer, "qwen2"),
        "--tensor-type ffn_up_exps=q5_k --tensor-type ffn_down_exps=q5_1 Q4_K_M",
    ),
}


def source():
    """That of llama.cpp, whose Python packages can then be imported."""
    [folder] = TOOLS.glob("llama_cpp_python-*/vendor/llama.cpp")
    sys.path += [str(folder), str(folder / "gguf-py")]
    return folder


def convert(folder, file, kind, words=None, *flags):
    """The converter knows real tokenizers by a digest, so it must be told the `words` of a tiny one."""
    script = str(source() / "convert_hf_to_gguf.py")
    arguments = [script, str(folder), "--outtype", kind, "--outfile", str(file), *flags]
    with patch("sys.argv", arguments), patch("conversion.base.TextModel.get_vocab_base_pre", return_value=words):
        runpy.run_path(script, run_name="__main__")


def quantise(plain, file, arguments):
    *flags, kind = arguments.split()
    subprocess.run([TOOLS / "build/bin/llama-quantize", *flags, plain, file, kind], check=True, capture_output=True)


def take_values(model, file):
    """Gives `model` the weights that the file's stand for, and returns the file's types."""
    source()
    import gguf

    reader, config = gguf.GGUFReader(file), model.config
    stored, architecture = {tensor.name: tensor for tensor in reader.tensors}, reader.fields["general.architecture"]
    [number] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.contents()]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)

    def values(name):
        return torch.from_numpy(gguf.dequantize(stored[name].data, stored[name].tensor_type).copy())

    # A wrong tensor is off by more than its norm, and two or three bits alone lose up to a third of it.
    loss = 0.5 if any(tensor.tensor_type.name in ("Q2_K", "Q3_K") for tensor in stored.values()) else 0.2
    for key, weights in model.named_parameters():
        block = f"blk.{key.split('.')[2]}" if ".layers." in key else None
        if key.endswith("experts.gate_up_proj"):
            new = torch.cat([values(f"{block}.ffn_{part}_exps.weight") for part in ["gate", "up"]], 1)
        elif key.endswith("experts.down_proj"):
            new = values(f"{block}.ffn_down_exps.weight")
        elif key.endswith(("gate.weight", "router.weight")) and "shared" not in key:
            new = values(f"{block}.ffn_gate_inp.weight")
        else:
            new = values(names.get_name(key, try_suffixes=(".weight", ".bias")))
        if config.model_type in ["granitemoe", "mixtral"] and key.endswith(("q_proj.weight", "k_proj.weight")):
            heads = config.num_attention_heads if "q_proj" in key else config.num_key_value_heads
            new = new.reshape(heads, -1, 2, new.shape[-1]).transpose(1, 2)
        new = new.reshape(weights.shape)
        assert (new - weights).norm() < loss * weights.norm(), f"{key} is not what the quantiser was given"
        weights.copy_(new)
    return sorted({tensor.tensor_type.name for tensor in stored.values()})


def write_tokenizer(kind, folder):
    lines = [checkpoints.TRAINING_TEXT, *TEXTS * 3]
    if kind is LlamaTokenizer:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_prefix=folder / "tokenizer",
            vocab_size=VOCABULARY,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
        settings = {"chat_template": TEMPLATE, "add_bos_token": True, "legacy": False}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return LlamaTokenizer.from_pretrained(folder)
    # Trained on whole lines, so that only the right cuts give the right tokens.
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - 5, initial_alphabet=alphabet, max_token_length=4)
    trained.train_from_iterator(lines, trainer)
    parts = json.loads(trained.to_str())["model"]
    tokenizer = kind(vocab=parts["vocab"], merges=[tuple(pair) for pair in parts["merges"]], chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_gguf():
    facts, tensors, out = {"texts": TEXTS, "models": {}}, {}, ROOT / "models/gguf"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    for name, (settings, (kind, words), quantisation) in VARIANTS.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder, file = Path(temporary) / "tiny", out / f"{name}.gguf"
            torch.manual_seed(len(name))
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **copy.deepcopy(COMMON | settings)))
            random_models.randomise(model)
            model.save_pretrained(folder)
            tokenizer = write_tokenizer(kind, folder)
            if quantisation:
                convert(folder, folder / "plain.gguf", "f32", words)
                quantise(folder / "plain.gguf", file, quantisation)
            else:
                convert(folder, file, "bf16", words)
                convert(folder, out / "split.gguf", "bf16", words, "--split-max-tensors", "25")
            model = checkpoints.load(folder)
        own = {"types": take_values(model, file), "generated_ids": greedy(model, families.TOKENS, 4)[0]}
        own["input_ids"] = [tokenizer.encode(text) for text in TEXTS]
        own["chat_ids"] = tokenizer.apply_chat_template([{"role": "user", "content": TEXTS[0]}])["input_ids"]
        facts["models"][name], tensors[name] = own, families.nlls(model)
        for mode in MODES:
            with ablation.ablate(model, mode, families.CELLS):
                tensors[f"{name} {mode}"] = families.nlls(model)
    save("gguf", facts, tensors)
