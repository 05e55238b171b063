"""Instances of `Probe` in this process: their views, their checks, and their agreement with the sandbox."""

import gc
from pathlib import Path

import every_method
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY
from interventions import at_stage
from numpy.testing import assert_allclose, assert_array_equal

import kengine
from kengine_probe import Option, Probe, Table, Vector
from kengine_probe import model as sdk_model

IDS = [0, 67, 125, 208, 298, 231, 120]
DIRECTION = np.linspace(-1, 1, 36, dtype=np.float32)


class AtStage(Probe):
    at_stages, at_layers = ["resid_out"], [1]

    def __init__(self, act):
        self.act = act

    def stage(self, stage, layer, values):
        self.act(values)


class Writer(AtStage):
    writes = {"stage"}


def test_a_class_gives_the_same_results_in_process_and_in_the_sandbox(model):
    items, earlier = [{"input_ids": IDS, "id": "x", "topic": 3, "every.size": 7}], model.record([IDS], max_tokens=1)
    options = {"factor": np.float32(0.1), "names": ["b", "a"], "flag": True, "data": b"\0\xff", "earlier": earlier}
    inside = model.score(items, probes=[every_method.EveryMethod(**options)])
    spelt = {f"every.{key}": value for key, value in options.items()}
    outside = model.score(items, probes=[Path(every_method.__file__)], options=spelt)
    assert inside.summary["kl"] > 0.01 and len(inside.table("every/notes")) > 8
    for table in ["every/notes", "every/kinds", "tokens"]:
        pd.testing.assert_frame_equal(inside.table(table), outside.table(table), check_exact=True)
    for file in ["every/stream.bin", "every/saved.safetensors"]:
        assert (inside.folder / file).read_bytes() == (outside.folder / file).read_bytes()
    assert kengine.rerun(outside)[0]["same"]
    with pytest.raises(kengine.InputError, match="an object in Python"):
        kengine.rerun(inside)


def test_an_edit_through_a_view_or_the_host_is_that_of_a_hook_in_transformers(model, reference):
    def through_view(values):
        values.numpy()[2:] += 2 * DIRECTION

    def edit(values):
        return values + 2 * torch.from_numpy(DIRECTION) * (torch.arange(len(IDS)) >= 2)[:, None]

    with at_stage(reference, "resid_out", 1, edit), torch.no_grad():
        expected = reference(torch.tensor([IDS])).logits[0]
    for act in [through_view, lambda values: values.add(DIRECTION, 2, rows=np.arange(2, len(IDS)))]:
        assert_allclose(model.trace(IDS, probes=[Writer(act)]).logits, expected, atol=1e-4)


def test_the_hosts_arithmetic_is_that_of_numpy(model):
    def act(values):
        rows, total = np.asarray(values, np.float64), Vector(DIRECTION)
        values.sum_into(total, [4, 1])
        seen.extend([(values.sum(), rows.sum(0)), (values.mean([0, 3]), rows[[0, 3]].mean(0))])
        seen.extend([(values.dot(DIRECTION, [5, 2]), rows[[5, 2]] @ DIRECTION), (total, DIRECTION + rows[4] + rows[1])])

    seen = []
    model.trace(IDS, probes=[AtStage(act)])
    assert len(seen) == 4
    for ours, expected in seen:
        assert_allclose(ours.read() if isinstance(ours, Vector) else ours, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("kind", [AtStage, Writer])
def test_an_array_that_outlives_its_hook_keeps_its_values_and_has_no_effect(kind):
    class Spoiler(Probe):
        at_layers = [2]

        def routing(self, layer, routing):
            if kind is Writer:
                kept[0][0] = 1e9

    own, kept, ids = kengine.load(TINY), [], IDS * 50
    trace = own.trace(ids, probes=[kind(lambda values: kept.append(values.numpy()[1:])), Spoiler()], stages="resid_out")
    assert_array_equal(trace.logits, own.trace(ids).logits)
    own.trace(ids[::-1])
    del own
    gc.collect()
    assert_array_equal(kept[0][1:], trace.stages["resid_out"][1][2:])


def swallowed(act):
    def quiet(values):
        try:
            act(values)
        except RuntimeError:
            print("caught")

    return quiet


@pytest.mark.parametrize(
    ("kind", "act", "cause"),
    [
        (
            Writer,
            lambda values: values.numpy().__setitem__((3, 2), np.nan),
            "wrote NaN at item 0, position 3, column 2",
        ),
        (AtStage, lambda values: values.numpy().fill(0), "read-only"),
        (AtStage, lambda values: values.numpy().setflags(write=True), "WRITEABLE"),
        (AtStage, swallowed(lambda values: values.add(DIRECTION)), "wrote under a read subscription"),
        (Writer, swallowed(lambda values: values.add(DIRECTION, 1e300)), "wrote -inf"),
        (Writer, lambda values: values.add(DIRECTION, [1, 2]), "2 factors for 7 rows"),
        (Writer, lambda values: values.dot([1.0]), "vector of 1 values with rows of 36"),
        (Writer, lambda values: values.sum([1, 1]), "row 1 twice"),
        (Writer, lambda values: values.sum([True, False]), "not a mask"),
        (Writer, lambda values: values.mean([]), "mean of no rows"),
        (Writer, lambda values: values.sum([7]), "there are only 7"),
        (Writer, lambda values: Vector([np.inf]), "NaN or infinity"),
        (Writer, lambda values: exit(3), "SystemExit"),
    ],
)
def test_misuse_stops_the_run_under_the_probes_name(model, kind, act, cause):
    with pytest.raises(
        kengine.ProbeError, match=f"(writer|at-stage), in the stage hook at resid_out of layer 1.*{cause}"
    ):
        model.trace(IDS, probes=[kind(act)])


def test_an_exception_is_the_cause_and_what_is_kept_cannot_be_misused(model):
    kept = []
    with pytest.raises(kengine.ProbeError, match=r"ZeroDivisionError.*test_in_process.py, line") as raised:
        model.trace(IDS, probes=[AtStage(lambda values: kept.extend([values, Vector.zeros(36)]) or 1 / 0)])
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    with pytest.raises(RuntimeError, match="valid only until"):
        kept[0].numpy()
    with pytest.raises(RuntimeError, match="only in a probe's methods"):
        sdk_model.layers()
    for act, cause in [(lambda values: values.dot(kept[1]), "earlier run"), (lambda _: model.trace(IDS), "cannot run")]:
        with pytest.raises(kengine.ProbeError, match=cause):
            model.trace(IDS, probes=[AtStage(act)])


def test_an_instance_is_configured_once_a_run_and_keeps_only_its_own_options(model):
    class Sized(Probe):
        size = Option(int, "A size", default=1, per_pass=True)
        seen = []

        def configure(self):
            self.seen.append(self.size)
            self.size += 100
            Table("scalars", a=bool, b=int, c=float).add(np.True_, np.int32(2), np.float32(0.5))

        def begin_pass(self, walk):
            self.seen.append(walk.option(Sized.size))

    probe = Sized()
    run = model.score([{"input_ids": IDS, "sized.size": 9}], probes=[probe], options={"sized.size": 3})
    model.trace(IDS, probes=[probe])
    probe.size = 5
    model.trace(IDS, probes=[probe])
    assert probe.seen == [3, 9, 1, 1, 5, 5]
    assert run.table("sized/scalars").values.tolist() == [[True, 2, 0.5]]
    with pytest.raises(kengine.InputError, match="not an integer"):
        model.trace(IDS, probes=[Sized(size=1.5)])
    with pytest.raises(TypeError, match="no option sise"):
        Sized(sise=1)


def test_a_write_that_ignores_the_read_only_flag_does_not_reach_the_model(model):
    probe = AtStage(lambda values: np.add.at(values.numpy(), (0, 0), 5.0))
    assert_array_equal(model.trace(IDS, probes=[probe]).logits, model.trace(IDS).logits)


def test_a_list_of_texts_arrives_as_it_is_given(model):
    class Wordy(Probe):
        words = Option(list[str], "Some words")

        def begin_pass(self, walk):
            self.seen = self.words

    probe = Wordy(words=[" Paris", "a,b"])
    model.trace(IDS, probes=[probe])
    probe.words.append("")
    model.trace(IDS, probes=[probe])
    assert probe.seen == [" Paris", "a,b", ""]
