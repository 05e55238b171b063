"""Writes a variant's random checkpoint with the names, types and extra tensors that published ones have."""

import json
import shutil
import tempfile
from pathlib import Path

import anatomy
import checkpoints
import torch
from fixtures import ROOT
from quantised import QUANTISERS
from safetensors.torch import load_file, save_file
from variants import AS_PUBLISHED, FUSED, settings_of

# These norms multiply by one plus their weights.
ZERO_CENTRED = ["Qwen3NextRMSNorm", "Qwen3_5MoeRMSNorm"]
# These are the shapes of some tensors for multi-token prediction, which neither transformers nor kengine runs.
PREDICTION = {
    "glm4_moe": {"model.layers.3.eh_proj.weight": (20, 40)},
    "qwen3_5_moe": {
        "mtp.fc.weight": (20, 40),
        "mtp.norm.weight": (20,),
        "mtp.pre_fc_norm_embedding.weight": (20,),
        "mtp.layers.0.self_attn.k_proj.weight": (24, 20),
    },
}


def randomise(model):
    for key, weights in model.named_parameters():
        if "norm" in key:
            weights.uniform_(0.5, 1.5)
        else:
            weights.normal_(0, (0.6 if "embed" in key else 1.5) / weights.shape[-1] ** 0.5)


def randomise_special(model):
    """Gives telling values to the tensors for which those of `randomise` are unsuitable, and to buffers."""
    for module in model.modules():
        if type(module).__name__ in ZERO_CENTRED:
            module.weight -= 1
        if hasattr(module, "per_expert_scale"):
            module.per_expert_scale.uniform_(0.5, 1.5)
            # The router divides by the root of the width, and nearly equal scores would hide mistakes.
            module.scale.uniform_(2, 6)
        if hasattr(module, "layer_scalar"):
            module.layer_scalar.uniform_(0.5, 1.5)
    for mixer in anatomy.recurrent_mixers(model).values():
        # The slowest head remembers for hundreds of positions, and the fastest for a few.
        heads = len(mixer.A_log)
        mixer.A_log.copy_(torch.linspace(-6, -2, heads)[torch.randperm(heads)] + 0.3 * torch.randn(heads))
        mixer.dt_bias.uniform_(-1.5, 0.5)
        if hasattr(mixer, "D"):
            mixer.D.uniform_(0.5, 2.5)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def save_random(name, folder):
    torch.manual_seed(len(name))
    config = checkpoints.config_from(settings_of(name))
    model = checkpoints.auto_class(config).from_config(config)
    randomise(model)
    randomise_special(model)
    model.to(torch.bfloat16)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            # All scores are negative, and bf16 would round the biases' differences away.
            module.e_score_correction_bias = -40 + 0.2 * torch.randn(len(module.e_score_correction_bias))
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, save_original_format=name not in FUSED)
    (folder / "generation_config.json").unlink()
    if name in AS_PUBLISHED:
        header = {"architectures": [type(model).__name__], "torch_dtype": "bfloat16"}
        write_json(folder / "config.json", header | settings_of(name))


def published_name(key):
    """When it saves Kimi K2.5, transformers gives the text layers the name that only the tower's should have."""
    return key.replace("language_model.model.blocks.", "language_model.model.layers.")


def write(name, folder):
    """Returns the model that the checkpoint stands for."""
    save_random(name, folder)
    stored = {published_name(key): tensor for key, tensor in load_file(folder / "model.safetensors").items()}
    values, config = dict(stored), json.loads((folder / "config.json").read_text())
    descriptions = QUANTISERS[name](stored, values) if name in QUANTISERS else {}
    stored |= {key: torch.ones(shape) for key, shape in PREDICTION.get(name, {}).items()}
    with tempfile.TemporaryDirectory() as plain:
        shutil.copy(folder / "config.json", plain)
        save_file(values, Path(plain) / "model.safetensors")
        model, report = checkpoints.load_with_report(plain)
    assert not any(report.values()), f"transformers does not load all of {name}: {report}"
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    if "config.json" in descriptions:
        config.get("text_config", config)["quantization_config"] = descriptions["config.json"]
    for file, contents in (descriptions | {"config.json": config}).items():
        write_json(folder / file, contents)
    return model


def load(name):
    """Only the writer knows the values that quantised weights stand for, so it writes a copy that must match."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / name
        model = write(name, folder)
        copy, fixture = (place / "model.safetensors" for place in [folder, ROOT / "models" / name])
        assert copy.read_bytes() == fixture.read_bytes(), f"{name} is not what the part `families` writes"
    return model
