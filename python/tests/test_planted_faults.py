"""A fault in one layer of a transformers model must be blamed on that stage, and on no other."""

import copy

import pytest
import torch

FAMILIES = [
    *["tiny", "deepseek_v3", "glm4_moe", "glm_moe_dsa", "gpt_oss", "kolibri1-fused"],
    *["llama", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"],
]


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


@pytest.mark.parametrize("name", FAMILIES)
def test_rounding_alone_has_no_suspects(bench, name):
    bench = bench(name)
    for dtype in [torch.bfloat16, torch.float16]:
        assert suspects(bench.explain(bench.load(dtype))) == []

    summary = bench.explain(bench.load())
    comparison = summary["comparison"]
    assert suspects(summary) == [] and comparison["not_compared"] == []
    assert (comparison["compared"], comparison["flips"], comparison["free_divergences"]) == (16, 0, 0)
    assert comparison["first_beyond_rounding"] is None and comparison["kl"] < 1e-9
    assert comparison["full_agreement"] == (None if name == "llama" else 1)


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
