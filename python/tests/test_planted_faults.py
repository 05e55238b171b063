"""A fault in one layer of a transformers model must be blamed on that stage, and on no other."""

import copy

import pytest
import torch
from conftest import MODELS
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.nemotron_h import modeling_nemotron_h

from kengine._watch import decoder_of

FAMILIES = [
    *["tiny", "deepseek_v3", "glm4_moe", "glm_moe_dsa", "gpt_oss", "kolibri1-fused"],
    *["llama", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"],
    *["deepseek_v2", "deepseek_v2-groups", "deepseek_v32", "glm4_moe_lite", "kimi_k2"],
    *["qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next", "gemma4", "gemma4_text"],
    *["granitemoehybrid", "granitemoehybrid-rope", "nemotron_h"],
]
# These amplify f32's rounding beyond the default limit, in kengine and transformers alike.
SENSITIVE = ["gemma4", "kimi_k2"]


def suspects(summary):
    assert summary["unchecked"] == []
    return [(suspect["layer"], suspect["stage"]) for suspect in summary["suspects"]]


def block(model, layer):
    layer = model.model.layers[layer]
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def wrong_epsilon(model):
    model.model.layers[1].post_attention_layernorm.variance_epsilon = 1e-4


def swapped_experts(model):
    for weights in block(model, 1).experts.parameters():
        weights.data[[0, 2]] = weights.data[[2, 0]]


def angles_in_bf16(model):
    rotary = model.model.rotary_emb

    def replace(_, arguments, keywords):
        cos, _ = keywords["position_embeddings"]
        angles = (positions[0][..., None] * rotary.inv_freq).bfloat16().float()
        angles = angles.repeat(1, 1, cos.shape[-1] // angles.shape[-1])
        scale = rotary.attention_scaling
        return arguments, keywords | {"position_embeddings": (angles.cos() * scale, angles.sin() * scale)}

    def note(_, arguments, keywords):
        positions[:] = [keywords["position_ids"] if "position_ids" in keywords else arguments[1]]

    positions = []
    rotary.register_forward_pre_hook(note, with_kwargs=True)
    model.model.layers[1].self_attn.register_forward_pre_hook(replace, with_kwargs=True)


def dropped_bias(model):
    block(model, 1).gate.e_score_correction_bias.data.zero_()


def bias_in_bf16(model):
    bias = block(model, 1).gate.e_score_correction_bias.data
    bias.copy_(bias.bfloat16())


def not_renormalised(model):
    block(model, 1).gate.norm_topk_prob = False


def ignored_groups(model):
    block(model, 1).gate.topk_group = 3


def wrong_indexer(model):
    model.model.layers[1].self_attn.indexer.weights_proj.weight.data.neg_()


def overflow(model):
    block(model, 1).experts.down_proj.data[:, 0] = torch.inf


@pytest.mark.parametrize(
    ("name", "plant", "stage"),
    [
        *[(name, wrong_epsilon, "moe_in") for name in ["tiny", "kolibri1-fused", "gpt_oss"]],
        *[(name, swapped_experts, "moe_out") for name in ["tiny", "kolibri1-fused", "glm_moe_dsa", "qwen2_moe"]],
        *[(name, angles_in_bf16, "attn_out") for name in ["tiny", "kolibri1-fused", "mixtral"]],
        *[(name, dropped_bias, "router") for name in ["kolibri1-fused", "deepseek_v3", "glm4_moe"]],
        ("kolibri1-fused", bias_in_bf16, "router"),
        ("qwen3_moe", not_renormalised, "router"),
        ("glm4_moe", ignored_groups, "router"),
        ("glm_moe_dsa", wrong_indexer, "attn_picks"),
        ("tiny", overflow, "moe_out"),
    ],
)
def test_a_fault_in_f32_is_blamed_on_its_stage_alone(bench, name, plant, stage):
    bench = bench(name)
    model = bench.load()
    plant(model)
    summary = bench.explain(model)
    assert suspects(summary) == [(1, stage)]
    assert summary["verdict"] == "localised"


@pytest.mark.parametrize("name", ["tiny", "kolibri1-fused", "glm_moe_dsa"])
def test_swapped_experts_show_through_bf16(bench, name):
    bench = bench(name)
    model = bench.load(torch.bfloat16)
    swapped_experts(model)
    assert suspects(bench.explain(model)) == [(1, "moe_out")]


def last_with(model, parameter):
    """Returns the index of the last layer that has a parameter whose name ends so, and that parameter's values."""
    return [
        (index, values.data)
        for index, layer in enumerate(decoder_of(model).layers)
        for name, values in layer.state_dict(keep_vars=True).items()
        if name.endswith(parameter)
    ][-1]


def faster_decay(model):
    layer, rates = last_with(model, "A_log")
    rates += 2
    return layer


def reversed_convolution(model):
    layer, taps = last_with(model, "conv1d.weight")
    taps.copy_(taps.flip(-1))
    return layer


RECURRENT = ["qwen3_5_moe", "qwen3_next", "granitemoehybrid", "nemotron_h"]


@pytest.mark.parametrize(
    ("name", "plant", "dtype"),
    [
        *[(name, faster_decay, torch.float32) for name in RECURRENT],
        *[(name, reversed_convolution, torch.bfloat16) for name in RECURRENT],
    ],
)
def test_a_fault_in_a_recurrent_layer_is_blamed_on_its_output(bench, name, plant, dtype):
    bench = bench(name)
    model = bench.load(dtype)
    layer = plant(model)
    assert suspects(bench.explain(model)) == [(layer, "attn_out")]


@pytest.mark.parametrize(
    ("name", "scale", "stage"),
    [
        ("gemma4", "post_attention_layernorm.weight", "attn_post"),
        ("gemma4", "router.scale", "router"),
        ("gemma4", "router.per_expert_scale", "router"),
        ("gemma4", "post_feedforward_layernorm_1.weight", "moe_shared"),
        ("gemma4", "pre_feedforward_layernorm_2.weight", "moe_out"),
        ("gemma4", "post_feedforward_layernorm_2.weight", "moe_out"),
        ("gemma4", "post_feedforward_layernorm.weight", "moe_post"),
        ("gemma4", "layer_scalar", "resid_out"),
        ("granitemoehybrid", "mamba.D", "attn_out"),
        ("nemotron_h", "mixer.norm.weight", "attn_out"),
    ],
)
def test_a_forgotten_scale_is_blamed_on_its_stage_alone(bench, name, scale, stage):
    bench = bench(name)
    model = bench.load()
    layer, values = last_with(model, scale)
    values.fill_(1)
    assert suspects(bench.explain(model)) == [(layer, stage)]


def assert_rounding_alone(bench, load, is_dense=False, flags=""):
    for dtype in [torch.bfloat16, torch.float16]:
        assert suspects(bench.explain(load(dtype))) == []

    summary = bench.explain(load(torch.float32), flags)
    comparison = summary["comparison"]
    assert suspects(summary) == [] and comparison["not_compared"] == []
    assert (comparison["compared"], comparison["flips"], comparison["free_divergences"]) == (16, 0, 0)
    assert comparison["first_beyond_rounding"] is None and comparison["kl"] < 1e-9
    assert comparison["full_agreement"] == (None if is_dense else 1)


@pytest.mark.parametrize("name", FAMILIES)
def test_rounding_alone_has_no_suspects(bench, name):
    bench = bench(name)
    assert_rounding_alone(bench, bench.load, name == "llama", "--rounding-ulps 8192" if name in SENSITIVE else "")


@pytest.mark.parametrize(
    ("name", "change"),
    [("gemma4_text", {"enable_moe_block": False}), ("granitemoehybrid", {"num_local_experts": 0})],
)
def test_a_family_without_its_experts_has_no_suspects(bench, tmp_path, name, change):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(MODELS / name, **change)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "dense")
    bench = bench(tmp_path / "dense")
    assert_rounding_alone(bench, bench.load, is_dense=True)


def test_transformers_is_caught_rounding_minimaxs_routing_bias(bench):
    bench = bench("minimax_m2")
    assert suspects(bench.explain(bench.load(torch.bfloat16))) == [(layer, "router") for layer in range(3)]
    stored = load_file(bench.checkpoint / "model.safetensors")

    def with_f32_bias(dtype):
        model = bench.load(dtype)
        for index, layer in enumerate(model.model.layers):
            layer.mlp.e_score_correction_bias = stored[f"model.layers.{index}.block_sparse_moe.e_score_correction_bias"]
        return model

    assert_rounding_alone(bench, with_f32_bias)


def test_transformers_is_caught_ignoring_the_time_step_limit_when_it_decodes(bench, monkeypatch):
    bench = bench("nemotron_h-latent")
    model = bench.load()
    assert suspects(bench.explain(model)) == [(0, "attn_out"), (3, "attn_out")]
    update = modeling_nemotron_h.mamba2_selective_state_update

    def limited_update(state, inputs, steps, *rest, dt_bias, dt_softplus, **keywords):
        steps = torch.nn.functional.softplus(steps + dt_bias).clamp(*model.config.time_step_limit)
        return update(state, inputs, steps, *rest, **keywords)

    monkeypatch.setattr(modeling_nemotron_h, "mamba2_selective_state_update", limited_update)
    assert_rounding_alone(bench, bench.load)


def test_int4_experts_differ_only_by_the_rounding_that_transformers_gives_them(bench, capsys):
    pytest.importorskip("compressed_tensors")
    bench = bench("kimi_k25")
    assert suspects(bench.explain(bench.load(torch.bfloat16))) == []
    summary = bench.explain(bench.load())
    assert "rounds these experts to torch.bfloat16" in capsys.readouterr().err
    assert {stage for _, stage in suspects(summary)} == {"moe_out"}
    assert summary["comparison"]["not_compared"] == [] and summary["comparison"]["kl"] < 1e-3


def test_a_patched_build_adds_a_row_and_routing_takes_the_blame_for_a_bias(bench):
    bench = bench("kolibri1-fused")
    model = bench.load()
    bench.follow(model, "patched")
    faulty = copy.deepcopy(model)
    dropped_bias(faulty)
    bench.follow(faulty, "same")
    summary = bench.explain(faulty, "--repair norms=same --repair bias=patched")
    remaining = {row["repair"]: row["remaining"] for row in summary["repairs"]}
    assert remaining == pytest.approx({"none": 1, "norms": 1, "bias": 0}, abs=1e-6)
    assert summary["verdict"] == "localised" and "bias" in summary["reason"]
    assert summary["routing"]["rerun"] == "reference" and summary["routing"]["share"] == pytest.approx(1, abs=1e-6)
