"""A tiny checkpoint for each family, layout and format, and what transformers computes with it."""

import copy
import json
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import checkpoints
import torch
from fixtures import ROOT, greedy, logits_of, save
from measurement import MODES, predictions
from precision import mean_kl
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Longer than every window, and than a block of the cache.
TOKENS = torch.randint(53, (90,), generator=torch.Generator().manual_seed(5)).tolist()
CELLS = [(1, 2, 0), (2, 0, 5), (2, 3, 5)]
COMMON = {
    "vocab_size": 53,
    "hidden_size": 20,
    "intermediate_size": 13,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 9}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = ["sliding_attention", "full_attention", "sliding_attention"]
KOLIBRI = EXPERTS | {
    "head_dim": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "shared_expert_intermediate_size": 7,
}
LATENT = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 11,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 6,
    "v_head_dim": 7,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 5,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
GPT_OSS = {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 6, "sliding_window": 11, "swiglu_limit": 1.5}
# The name, whose first part is the family, says if it is fused or quantised.
VARIANTS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "rope_parameters": LLAMA3},
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 70},
    "olmoe": EXPERTS
    | {"clip_qkv": 1.5, "attention_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "qwen2_moe": EXPERTS
    | {"shared_expert_intermediate_size": 11, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 17},
    "qwen3_moe": EXPERTS | {"head_dim": 14, "norm_topk_prob": True, "rope_parameters": YARN},
    # Its down projections are square.
    "qwen3_moe-fused-fp8": EXPERTS
    | {
        "moe_intermediate_size": 20,
        "use_sliding_window": True,
        "sliding_window": 9,
        "rope_parameters": YARN | {"truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 3.0},
    },
    "glm4_moe": {
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 5,
        "n_group": 3,
        "topk_group": 2,
        "n_shared_experts": 2,
        "routed_scaling_factor": 2.5,
        "head_dim": 12,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "deepseek_v3-fp8": LATENT | {"q_lora_rank": 9, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek_v3": LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    # With few heads the ReLU leaves ties at 0, whose order transformers does not define.
    "glm_moe_dsa": LATENT
    | {"q_lora_rank": 9, "index_topk": 12, "index_head_dim": 10, "index_n_heads": 24, "index_topk_pattern": "FFS"},
    # Its down projections are square.
    "gpt_oss": GPT_OSS | {"intermediate_size": 20},
    "gpt_oss-mxfp4": GPT_OSS | {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4},
    "kolibri1-fp8": KOLIBRI | {"layer_types": SLIDING, "sliding_window": 13},
    "kolibri1-fused": KOLIBRI | {"sliding_window": 65, "norm_topk_prob": True},
}
# Neither divides a matrix's sides.
BLOCK = [8, 6]


def randomise(model):
    for key, weights in model.named_parameters():
        if "norm" in key:
            weights.uniform_(0.5, 1.5)
        else:
            weights.normal_(0, (0.6 if "embed" in key else 1.5) / weights.shape[-1] ** 0.5)


def write_checkpoint(name, folder):
    torch.manual_seed(len(name))
    config = AutoConfig.for_model(name.split("-")[0], **json.loads(json.dumps(COMMON | VARIANTS[name])))
    model = AutoModelForCausalLM.from_config(config)
    randomise(model)
    model.to(torch.bfloat16)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            # All scores are negative, and bf16 would round the biases' differences away.
            module.e_score_correction_bias = -40 + 0.2 * torch.randn(len(module.weight))
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, save_original_format="fused" not in name)
    (folder / "generation_config.json").unlink()


def quantise(weights):
    """The codes, the scales, and the values that they stand for."""
    grid = [-(-side // block) for side, block in zip(weights.shape[-2:], BLOCK, strict=True)]
    scales = torch.empty(*weights.shape[:-2], *grid).uniform_(0.005, 0.02)
    spread = scales.repeat_interleave(BLOCK[0], -2).repeat_interleave(BLOCK[1], -1)
    spread = spread[..., : weights.shape[-2], : weights.shape[-1]]
    codes = (weights.float() / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def load_as_published(name, folder):
    """Gives the saved checkpoint what published ones have, and returns the model that it then stands for."""
    stored, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    values = dict(stored)
    if "fp8" in name:
        for key in [key for key in stored if "_proj" in key and stored[key].dim() > 1]:
            stored[key], stored[f"{key}_scale_inv"], values[key] = quantise(stored[key])
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": BLOCK,
        }
    if "mxfp4" in name:
        for key in [key for key in stored if key.endswith("_proj")]:
            experts, inputs, outputs = stored.pop(key).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
            stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            values[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        config["quantization_config"] = {"quant_method": "mxfp4"}
    if name == "glm4_moe":
        stored["model.layers.3.eh_proj.weight"] = torch.ones(20, 40)
    with tempfile.TemporaryDirectory() as plain:
        shutil.copy(folder / "config.json", plain)
        save_file(values, Path(plain) / "model.safetensors")
        model = checkpoints.load(plain)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return model


def without(router, hidden, masked):
    """The router's own choice, from a checkpoint that lacks those experts."""
    if hasattr(router, "e_score_correction_bias"):
        bias = router.e_score_correction_bias
        router.e_score_correction_bias = bias.index_fill(0, masked, -torch.inf)
        _, weights, experts = router.forward(hidden)
        router.e_score_correction_bias = bias
        return weights, experts
    kept = torch.tensor([expert for expert in range(len(router.weight)) if expert not in masked])
    smaller = copy.deepcopy(router)
    for parameter in smaller.parameters():
        parameter.data = parameter.data[kept]
    _, weights, experts = smaller.forward(hidden)
    return weights, kept[experts]


def ablate(model, mode, cells, only_row=None):
    def in_layer(layer):
        swaps = {expert: replacement for own, expert, replacement in cells if own == layer}
        targets = torch.tensor(list(swaps))

        def edit(router, arguments, output):
            logits, weights, experts = output
            left = weights * ~torch.isin(experts, targets)
            if mode == "mask":
                edited = without(router, arguments[0], targets)
            elif mode == "swap":
                edited = weights, experts.clone().apply_(lambda expert: swaps.get(expert, expert))
            elif mode == "route-around" and getattr(router, "norm_topk_prob", True):
                edited = (left / left.sum(1, keepdim=True) * weights.sum(1, keepdim=True)).nan_to_num(0.0), experts
            else:
                edited = left, experts
            rows = torch.arange(len(experts))[:, None]
            applies = rows >= 0 if only_row is None else rows == only_row
            return logits, *(
                torch.where(applies, new, old) for new, old in zip(edited, [weights, experts], strict=True)
            )

        block = model.model.layers[layer].mlp
        return (block.router if hasattr(block, "router") else block.gate).register_forward_hook(edit)

    stack = ExitStack()
    for layer in {cell[0] for cell in cells}:
        stack.enter_context(in_layer(layer))
    return stack


def own_stages(model):
    """Those of layer 1 that Granite lacks, and the sum of which the shared expert is a part."""
    layer, seen = model.model.layers[1], {}
    modules = {
        "attn_post": getattr(layer, "post_self_attn_layernorm", None),
        "moe_shared": getattr(layer.mlp, "shared_experts", None),
        "moe_out": layer.mlp,
        "moe_post": getattr(layer, "post_mlp_layernorm", None),
    }
    with ExitStack() as stack:
        for stage, module in modules.items():
            if module is not None:
                keep = module.register_forward_hook(
                    lambda _, __, out, stage=stage: seen.update({stage: out[0].squeeze(0)})
                )
                stack.enter_context(keep)
        logits_of(model, TOKENS[:5])
    return seen


def nlls(model, tokens=TOKENS):
    return predictions(logits_of(model, tokens), tokens, 1)["nll"].float()


def write_families():
    facts, tensors = {"input_ids": TOKENS, "models": {}}, {}
    for name in VARIANTS:
        folder = ROOT / "models" / name
        write_checkpoint(name, folder)
        model = load_as_published(name, folder)
        generated, tensors[f"{name} decode"] = greedy(model, TOKENS, 4)
        facts["models"][name], tensors[name] = {"generated_ids": generated}, nlls(model)
        tensors |= {f"{name} {stage}": values for stage, values in own_stages(model).items()}
        if name == "llama":
            continue
        for mode in MODES:
            with ablate(model, mode, CELLS):
                tensors[f"{name} {mode}"] = nlls(model)
            assert (tensors[f"{name} {mode}"] - tensors[name]).abs().max() > 0.01, f"{name} {mode} changes too little"
        rows = []
        for position in range(len(TOKENS) - 1):
            with ablate(model, "mask", CELLS[:1], only_row=position):
                rows.append(logits_of(model, TOKENS[: position + 1])[-1])
        facts["models"][name]["token_scope_kl"] = mean_kl(logits_of(model, TOKENS[:-1]), torch.stack(rows))
    save("families", facts, tensors)


def write_smol():
    tokenizer, model = AutoTokenizer.from_pretrained(SMOL), checkpoints.load(SMOL)
    passage, messages = (ROOT / "passage.txt").read_text().strip(), [{"role": "user", "content": "Name three rivers."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    facts = {"model": SMOL, "messages": messages, "input_ids": prompt, "generated_ids": greedy(model, prompt, 12)[0]}
    save("smol", facts, {"nll": nlls(model, tokenizer(passage)["input_ids"])})
