"""`kengine patch` against hooks in transformers, and against whole forward passes of every family."""

import json
import subprocess

import pandas as pd
import pytest
import torch
from conftest import BINARY, MODELS, TINY
from interventions import STAGES, at_contribution, at_stage, moe

import kengine
from kengine_probe import Probe

PROMPT, DONOR = [0, 7, 25, 8, 48, 31, 20], [0, 7, 3, 14, 15, 9, 31, 20]
ITEM = {"prompt": PROMPT, "donor": DONOR, "target": 11, "contrast": 17}


def metric(logits):
    return float(logits[-1, 11]) - float(logits[-1, 17])


@torch.no_grad()
def run(reference, ids):
    return metric(reference(torch.tensor([ids])).logits[0])


def stage_patched(reference, row, pairs):
    kept = []

    def replace(values):
        patched = values.clone()
        for own, source in pairs:
            patched[..., own, :] = kept[0][..., source, :]
        return patched

    with at_stage(reference, row["stage"], row["layer"] or 0, lambda values: kept.append(values.clone()) or values):
        run(reference, DONOR)
    with at_stage(reference, row["stage"], row["layer"] or 0, replace):
        return run(reference, PROMPT)


def terms(reference, ids, layer):
    """Each expert's term by expert and position."""
    found = {}

    def keep(expert, rows, values):
        found.update({(expert, int(row)): value for row, value in zip(rows, values, strict=True)})
        return values

    with at_contribution(reference, layer, keep):
        run(reference, ids)
    return found


def expert_patched(reference, row, pairs):
    ours, theirs = (terms(reference, ids, row["layer"]) for ids in (PROMPT, DONOR))

    def replace(_, __, total):
        for own, source in pairs:
            total[own] += theirs.get((row["expert"], source), 0) - ours.get((row["expert"], own), 0)

    with moe(reference, row["layer"]).experts.register_forward_hook(replace):
        return run(reference, PROMPT)


@pytest.mark.parametrize(
    ("positions", "together"),
    [(None, False), (None, True), ([[1, 1], [2, -1], [-1, 3]], False), ({"3": 2, "5": 2}, True)],
)
def test_each_patch_is_that_of_hooks_in_transformers(model, reference, positions, together):
    sources = {own: own + 1 for own in range(7)}
    if positions:
        sources = {int(own) % 7: source % 8 for own, source in dict(positions).items()}
    result = model.patch(ITEM | {"positions": positions}, sites=[*STAGES, "experts"], together=together, batch_tokens=9)
    table, (before, after) = result.table("patches"), (run(reference, ids) for ids in (PROMPT, DONOR))
    assert [*table.columns] == ["item", "layer", "stage", "expert", "position", "metric", "recovered", "changed"]
    for row in table.to_dict("records"):
        pairs = [*sources.items()] if together else [(row["position"], sources[row["position"]])]
        expected = (expert_patched if row["stage"] == "experts" else stage_patched)(reference, row, pairs)
        assert row["metric"] == pytest.approx(expected, abs=1e-4), row
        assert row["recovered"] == pytest.approx((row["metric"] - before) / (after - before), abs=1e-3), row
        assert row["changed"] or row["recovered"] == 0

    ours, theirs = (terms(reference, ids, 1) for ids in (PROMPT, DONOR))
    chosen = {key for key in ours if key[1] in sources} | {
        (e, own) for own in sources for e, at in theirs if at == sources[own]
    }
    rows = table.query("stage == 'experts' and layer == 1").to_dict("records")
    assert {(row["expert"], row["position"]) for row in rows} == {(e, None if together else own) for e, own in chosen}
    assert (table["stage"] != "experts").sum() == (7 * 3 + 2) * (1 if together else len(sources))


class Whole(Probe):
    """Makes one patch in a whole forward pass."""

    def __init__(self, row, donor):
        self.row, self.donor, self.is_due = row, donor, True
        self.at_layers, self.at_stages = None if row["layer"] is None else [row["layer"]], [row["stage"]]


class WholeStage(Whole):
    writes = {"stage"}

    def stage(self, stage, layer, values):
        values.numpy()[self.row["position"]] = self.donor.stages[stage][layer][self.row["position"] + 1]


class WholeExpert(Whole):
    writes = {"contribution"}

    def contribution(self, layer, expert, values):
        position, positions = self.row["position"], [row.position for row in values.rows()]
        if position in positions:
            term = values.numpy()[positions.index(position)]
            term *= expert != self.row["expert"]
            slots = self.donor.experts[layer][position + 1] == self.row["expert"]
            term += self.donor.expert_terms[layer][position + 1][slots].sum(0) * self.is_due
            self.is_due = False


@pytest.mark.parametrize(
    "name",
    ["deepseek_v32", "glm_moe_dsa", "gemma4_text", "gpt_oss", "nemotron_h-latent", "qwen3_next", "granitemoehybrid"],
)
def test_reusing_the_layers_below_changes_no_patch(name):
    model = kengine.load(MODELS / name)
    stages = [stage for stage in model.stages if stage != "attn_picks"]
    donor = model.trace(DONOR, stages=stages, expert_terms=True)
    rows = model.patch(ITEM, sites=[*stages, "experts"], positions=[2, -1]).table("patches").to_dict("records")
    assert {row["stage"] for row in rows} == {*stages, "experts"}
    for row in rows:
        kind = WholeExpert if row["stage"] == "experts" else WholeStage
        expected = metric(model.trace(PROMPT, probes=[kind(row, donor)]).logits)
        # An expert's term joins the sum at another place here.
        assert row["metric"] == (pytest.approx(expected, abs=1e-4) if row["stage"] == "experts" else expected), row


def test_a_patch_that_changes_nothing_says_so(model):
    same_start = ITEM | {"donor": [*PROMPT[:3], 1, 2, 3, 4]}
    table = model.patch(same_start, sites="embed").table("patches")
    assert table["changed"].tolist() == [False] * 3 + [True] * 4
    with pytest.warns(UserWarning, match="no patch changed any value"):
        assert model.patch(same_start, positions="0-2").summary["strongest"] == []
    with pytest.warns(UserWarning) as warned:
        assert model.patch(ITEM | {"donor": PROMPT}).table("patches")["recovered"].isna().all()
    assert any("says little" in str(warning.message) for warning in warned)
    # The two last tokens are equal, which only the probe can tell.
    assert model.patch(ITEM, sites="embed").table("patches")["changed"].tolist() == [True] * 5 + [False] * 2


def test_files_and_flags_give_one_result_that_can_be_rerun(model, tmp_path):
    item = {"prompt": "the sea and 1", "donor": "the rain and 2", "target": " river", "contrast": "7"}
    frame = pd.DataFrame([item])
    frame.to_csv(tmp_path / "in.csv", index=False)
    frame.rename(columns={"donor": "other"}).to_parquet(tmp_path / "in.parquet")
    flags = [f"--{name}={value}" for name, value in item.items()]
    command = [BINARY, "patch", "--model", TINY, *flags, "--out", tmp_path / "out", "--json"]
    summary = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    expected = kengine.open_run(tmp_path / "out")
    assert expected.table("baselines")[["target", "contrast"]].values.tolist() == [[297, 24]]
    assert summary["patches"] == 3 * len(expected.table("alignment"))
    for result in [model.patch(tmp_path / "in.csv"), model.patch(tmp_path / "in.parquet", field={"donor": "other"})]:
        pd.testing.assert_frame_equal(result.table("patches"), expected.table("patches"))
    assert kengine.rerun(expected)[0]["same"]


@pytest.mark.parametrize(
    ("change", "keywords", "cause"),
    [
        ({"donor": None}, {}, "has no donor"),
        ({"contrast": [11, 3]}, {}, "both begin with token 11"),
        ({"prompt": "the", "donor": "sea"}, {}, "11 may be text or a token id"),
        ({"target": ""}, {}, "target: it has no tokens"),
        ({"target": 301}, {}, "out of range"),
        ({"positions": [[7, 0]]}, {}, "the prompt has 7 tokens"),
        ({"positions": [[1, 0], [-6, 2]]}, {}, "mapped twice"),
        ({}, {"positions": 9}, "is aligned"),
        ({}, {"sites": "attention"}, "the model's sites are"),
        ({}, {"layers": [1, 3]}, "layer 3 has none"),
        ({}, {"experts": 1}, "needs `sites` experts"),
    ],
)
def test_bad_input_is_named(model, change, keywords, cause):
    with pytest.raises(kengine.InputError, match=cause):
        model.patch(ITEM | change, **keywords)


def test_a_target_in_quotes_is_text_even_after_token_ids(model):
    run = model.patch(ITEM | {"target": "7"}, layers=0)
    assert [*run.table("baselines")["target"]] == model.encode("7", special_tokens=False)[:1] != [7]
