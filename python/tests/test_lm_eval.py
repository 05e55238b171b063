"""The real harness on local tasks, with kengine and with the harness's own transformers backend."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from datetime import date

import lm_eval
import pytest
from conftest import ROOT, TINY
from interventions import at_contribution
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer

import kengine
from kengine.lm_eval import KengineLM

ROWS = [
    {"question": "the river runs to the ", "options": ["sea", "hills", "night and rain"], "answer": 0},
    {"question": "rain " * 12 + "returns", "options": ["a", "é", "the"], "answer": 2},
    {"question": "in", "options": ["the hall", "or", "all"], "answer": 1},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "answer"},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{question * 9}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{options[answer]}}",
        "gen_prefix": "So",
        "generation_kwargs": {"until": ["\n", "a", "ll"], "max_gen_toks": 12, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "question"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | shared | task))
    return folder


def responses(lm, tasks, chat):
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    results = lm_eval.simple_evaluate(
        lm, tasks=[*TASKS], task_manager=manager, apply_chat_template=chat, bootstrap_iters=0
    )
    return {
        name: [own for sample in samples for (own,) in sample["resps"]] for name, samples in results["samples"].items()
    }


@pytest.mark.parametrize(
    ("ablates", "chat", "max_length"), [(False, False, None), (True, False, 30), (True, True, None)]
)
def test_every_kind_of_request_gets_the_answer_of_the_transformers_backend(reference, tasks, ablates, chat, max_length):
    probing = {"probes": "ablate", "ablate.cells": "1:2;1:5"} if ablates else {}
    # The template writes the date, which is today in transformers.
    ours = responses(
        KengineLM(kengine.load(TINY, date=str(date.today())), max_length=max_length, **probing), tasks, chat
    )
    peer = HFLM(reference, tokenizer=AutoTokenizer.from_pretrained(TINY), max_length=max_length or 400)
    with (
        at_contribution(reference, 1, lambda expert, _, values: values * (expert not in (2, 5)))
        if ablates
        else nullcontext()
    ):
        theirs = responses(peer, tasks, chat)
    assert ours["write"] == theirs["write"] and any(ours["write"])
    assert ours["roll"] == pytest.approx(theirs["roll"], rel=1e-5)
    assert [flag for _, flag in ours["choose"]] == [flag for _, flag in theirs["choose"]]
    assert [value for value, _ in ours["choose"]] == pytest.approx([value for value, _ in theirs["choose"]], abs=1e-3)


def test_the_harness_command_takes_probes(model, tasks, tmp_path):
    arguments = f"pretrained={TINY},probes=top-p,top-p.p=0.3"
    command = [
        "--model_args",
        arguments,
        "--trust_remote_code",
        "-t",
        "roll",
        "--include_path",
        tasks,
        "--output_path",
        tmp_path,
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    subprocess.run([sys.executable, "-m", "kengine.lm_eval", *command], check=True, env=environment)
    (results,) = tmp_path.rglob("results_*.json")
    texts = [row["question"] * 9 for row in ROWS]
    nll = -sum(responses(KengineLM(model, ["top-p"], {"top-p.p": 0.3}), tasks, False)["roll"])
    bits = json.loads(results.read_text())["results"]["roll"]["bits_per_byte,none"]
    assert bits == pytest.approx(nll / sum(len(text.encode()) for text in texts) / 0.6931471805599453)
