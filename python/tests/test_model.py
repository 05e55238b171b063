"""A loaded model: traces against transformers, jobs against the command line, errors, and Ctrl-C."""

import gc
import json
import os
import signal
import subprocess
import threading
import time

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import BINARY, MODELS, ROOT, TINY
from interventions import STAGES, at_contribution, at_routing, at_stage
from numpy.testing import assert_allclose, assert_array_equal

import kengine
from kengine_probe import Probe

IDS = [0, 67, 125, 208, 298, 231, 120, 5, 9]
CORPUS = ROOT / "examples/corpus.jsonl"


def close(ours, theirs):
    assert_allclose(ours, theirs.detach().reshape(ours.shape), atol=1e-4, rtol=1e-4)


def keeping(kept):
    def keep(values):
        kept.append(values.clone())
        return values

    return keep


@pytest.mark.parametrize("batch_tokens", [512, 4])
def test_a_trace_has_the_values_of_transformers(model, reference, batch_tokens):
    trace = model.trace(IDS, stages=STAGES, expert_terms=True, batch_tokens=batch_tokens)
    assert trace.tokens.tolist() == IDS
    close(trace.logits, reference(torch.tensor([IDS])).logits)
    for stage in STAGES:
        for layer, values in trace.stages[stage].items():
            with at_stage(reference, stage, layer or 0, keeping(kept := [])), torch.no_grad():
                reference(torch.tensor([IDS]))
            close(values, kept[0])
    assert [*trace.stages["resid_out"]] == [0, 1, 2] and [*trace.stages["embed"]] == [None]

    def routed(_, weights, experts):
        assert trace.experts[1].tolist() == experts.tolist()
        close(trace.weights[1], weights)
        return weights, experts

    def weighed(expert, rows, values):
        close(trace.expert_terms[1][trace.experts[1] == expert], values)
        checked.append(len(rows))
        return values

    checked = []
    with at_routing(reference, 1, routed), at_contribution(reference, 1, weighed):
        reference(torch.tensor([IDS]))
    assert sum(checked) == len(IDS) * 3


@pytest.mark.parametrize("prompt_length", [None, 6])
def test_a_gradient_is_that_of_autograd(model, reference, prompt_length):
    item = {"input_ids": IDS, "kengine.prompt_length": prompt_length} if prompt_length else IDS
    trace, first = model.trace(item, gradients="moe_out", layers=1), prompt_length or 1
    outputs = []
    with at_stage(reference, "moe_out", 1, lambda values: outputs.append(values) or values):
        logits = reference(torch.tensor([IDS])).logits[0]
    loss = torch.nn.functional.cross_entropy(logits[first - 1 : -1], torch.tensor(IDS[first:]), reduction="sum")
    close(trace.gradients["moe_out"][1], torch.autograd.grad(loss, outputs[0])[0])
    assert_array_equal(trace.logits, model.trace(IDS).logits)


def test_text_ids_and_arrays_are_one_item(model):
    ids = model.encode("the river runs")
    logits = model.trace("the river runs").logits
    for item in [ids, np.array(ids), torch.tensor(ids), {"text": "the river runs"}]:
        assert_array_equal(model.trace(item).logits, logits)
    assert "".join(model.trace(ids).texts) == model.decode(np.array(ids)) == "<s>the river runs"


def test_a_trace_takes_sandboxed_probes_and_keeps_their_tables(model):
    trace = model.trace(IDS, probes=["ablate"], options={"ablate.cells": [(1, 2), (1, 3)], "ablate.mode": "mask"})
    assert not np.isin(trace.experts[1], [2, 3]).any()
    assert trace.table("ablate/hits")["hits"].sum() == np.isin(model.trace(IDS).experts[1], [2, 3]).sum() > 0


@pytest.mark.parametrize(
    ("job", "keywords", "flags", "table"),
    [
        ("score", {"probes": ["top-p"], "options": {"top-p.p": 0.5}}, "--probe top-p --set top-p.p=0.5", "tokens"),
        (
            "sweep",
            {"layers": range(1, 3), "experts": [0, 4], "by": "domain"},
            "--layers 1-2 --experts 0,4 --by domain",
            "cells_by_label",
        ),
        (
            "generate",
            {"max_tokens": 3, "temperature": 0.7, "seed": 2},
            "--max-tokens 3 --temperature 0.7 --seed 2",
            "generations",
        ),
    ],
)
def test_a_job_on_a_data_frame_gives_what_the_command_gives(model, tmp_path, monkeypatch, job, keywords, flags, table):
    command = [BINARY, job.replace("generate", "run"), "--model", TINY, "--input", CORPUS, "--out", tmp_path / "out"]
    subprocess.run([*command, *flags.split()], check=True, capture_output=True)
    expected, frame = kengine.open_run(tmp_path / "out"), pd.read_json(CORPUS, lines=True)
    monkeypatch.chdir(tmp_path)
    for items in [frame, frame.set_index("id"), frame.convert_dtypes(dtype_backend="pyarrow"), CORPUS, str(CORPUS)]:
        run = getattr(model, job)(items, **keywords)
        for name in [table, "items"]:
            pd.testing.assert_frame_equal(run.table(name), expected.table(name))
    assert os.listdir() == ["out"]
    assert "&lt;h1&gt;" in run._repr_html_()
    folder = run.folder
    del run
    gc.collect()
    assert not folder.exists()


def test_the_other_jobs_take_runs(model, tmp_path):
    first = model.record([IDS], max_tokens=2)
    second = model.record(follow=first, precision="bf16")
    assert kengine.compare(first, first).summary["verdict"] == "pass"
    assert model.explain(first, second).summary["stages_checked"] > 0
    sweep = model.sweep(CORPUS, limit=3, mode="mask")
    assert kengine.load(model.prune(sweep, keep=5, out=tmp_path / "five", held_out=["the sea"])).experts == 5
    shards = [model.score(CORPUS, shard=f"{index}/2") for index in range(2)]
    assert kengine.merge(shards).summary["nll"] == model.score(CORPUS).summary["nll"]
    assert kengine.rerun(sweep)[0]["same"]


def test_generation_stops_at_a_text(model):
    (whole,) = model.generate("the river", max_tokens=30, ignore_eos=True).texts
    stop = next(whole[at : at + 2] for at in range(4, len(whole)) if whole[at : at + 2].isascii())
    run = model.generate(["the river"], max_tokens=30, ignore_eos=True, stop=["never", stop])
    (line,) = run.table("generations").to_dict("records")
    assert line["stop"] == "stop_text" and whole.startswith(line["text"])
    assert stop in line["text"] and stop not in model.decode(line["generated_ids"][:-1])


def test_errors_come_by_kind_and_leave_the_model_usable(model, tmp_path):
    logits = model.trace(IDS).logits
    (tmp_path / "run.json").write_text("mine")
    for kind, cause, call in [
        (kengine.InputError, "token 301 is out of range", lambda: model.trace([1, 301])),
        (kengine.InputError, "`max_token`", lambda: model.generate("a", max_token=3)),
        (kengine.InputError, "`threads`", lambda: kengine.load(TINY, threads=0)),
        (kengine.InputError, "layer 9 does not exist", lambda: model.trace(IDS, layers=[9])),
        (kengine.InputError, "cannot open", lambda: model.score("mistyped.jsonl")),
        (kengine.InputError, "holds no items", lambda: model.score([])),
        (kengine.InputError, "item 1", lambda: model.score(pd.DataFrame({"text": ["the sea", None]}))),
        (kengine.InputError, "valid Unicode", lambda: model.score("a \ud800")),
        (kengine.InputError, "an instance", lambda: model.trace(IDS, probes=[Probe])),
        (kengine.ModelError, "config.json", lambda: kengine.load(tmp_path)),
        (kengine.OutputError, "`force`", lambda: model.score("the sea", out=tmp_path)),
        (kengine.InputError, "no stage", lambda: model.trace(IDS, stages="nowhere")),
        (kengine.InputError, "`chatt`", lambda: model.trace(IDS, chatt=False)),
        (kengine.InputError, "list of texts", lambda: model.trace(["the", "sea"])),
        (kengine.InputError, "cannot open", lambda: model.score(["a.jsonl", "b.jsonl"])),
        (kengine.InputError, "own model", lambda: model.score(IDS, model=TINY)),
        (
            kengine.ProbeError,
            "needs layer:expert",
            lambda: model.trace(IDS, probes="ablate", options={"ablate.cells": "x"}),
        ),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    assert_array_equal(model.trace(IDS).logits, logits)


@pytest.mark.parametrize("loops", [False, True])
def test_ctrl_c_stops_a_job_even_within_a_probe_and_the_next_one_runs(model, tmp_path, loops):
    class Signaller(Probe):
        calls = 0

        def routing(self, layer, routing):
            self.calls += 1
            if self.calls == 1:
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.01)
            while loops:
                pass

    # A shell's background job starts with SIGINT ignored, and the probe would then loop for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logits, probe = model.trace(IDS).logits, Signaller()
    with pytest.raises(KeyboardInterrupt):
        model.generate([IDS], max_tokens=350, ignore_eos=True, probes=[probe], out=tmp_path)
    assert probe.calls < 350 * 3 and json.loads((tmp_path / "run.json").read_text())["error"].endswith("interrupted")
    assert_array_equal(model.trace(IDS).logits, logits)


def test_other_threads_run_during_a_job_and_may_share_the_model(model):
    """The probe needs the GIL while the main thread waits for the job, and waits for a thread that needs it too."""
    began, answered, results = threading.Event(), threading.Event(), []

    class Waiter(Probe):
        def begin_pass(self, walk):
            began.set()
            assert answered.wait(60)

    def other():
        began.wait()
        answered.set()
        results.append(model.trace(IDS).logits)

    (thread := threading.Thread(target=other)).start()
    logits = model.trace(IDS, probes=[Waiter()]).logits
    thread.join()
    assert_array_equal(results[0], logits)


def test_progress_and_warnings_are_shown(capsys, monkeypatch):
    monkeypatch.setattr("kengine._progress._DELAY_SECONDS", 0)
    with pytest.warns(UserWarning, match="glued"):
        kengine.load(TINY).score({"prompt": "the", "continuation": "sea"})
    assert "Scoring" in capsys.readouterr().err
    kengine.load(MODELS / "olmoe", progress=False).score([[1, 2, 3]])
    assert capsys.readouterr().err == ""


def test_a_row_a_folder_and_a_batch_of_one_are_taken_for_what_they_are(model, tmp_path):
    frame = pd.DataFrame({"prompt": ["the sea"], "continuation": [" and the river"]})
    frame.to_json(tmp_path / "one.jsonl", orient="records", lines=True)
    expected = model.score(frame).table("tokens")
    for items in [frame.iloc[0], [str(tmp_path / "one.jsonl")]]:
        pd.testing.assert_frame_equal(model.score(items).table("tokens"), expected)
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/one.txt").write_text("the sea")
    assert model.score(str(tmp_path / "texts")).summary["nll"] == model.score("the sea").summary["nll"]
    assert_array_equal(model.trace({"input_ids": torch.tensor([IDS])}, probes=None).tokens, IDS)
    assert model.decode(torch.tensor(67)) == model.decode([67])
