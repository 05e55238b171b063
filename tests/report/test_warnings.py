"""The warnings at the top of a page."""

import json
import re

import pytest
from pages import (
    CORPUS,
    TINY,
    Run,
    write_report,
)


@pytest.mark.parametrize(
    ("flags", "count"),
    [("--scope token --samples 4", 2), ("--precision bf16 --layers 2", 1), ("--together 1:4", 1)],
)
def test_the_terminals_warnings_are_on_the_page(show, tmp_path, flags, count):
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", CORPUS, *flags.split())
    printed = re.findall(r"(?m)^warning: (.*)|^(Token scope understates.*)\.", run.stderr + run.stdout)
    shown = show(run.report).get_by_label("Warnings").locator("li").all_text_contents()
    assert len(printed) == count
    assert sorted(text.lower() for text in shown) == sorted(f"{''.join(parts).lower()}." for parts in printed)


@pytest.mark.parametrize("job", ["run", "score", "sweep --layers 2", "prune", "merge", "rerun"])
def test_the_page_says_that_items_were_left_out(show, sweep, tmp_path, job):
    items = tmp_path / "<b>items.jsonl"
    items.write_text('{"text": "the sea is wide"}\n{"messages": []}\n{"text": "the rain is cold"}\n')
    reading = ["--input", items, "--skip-invalid"]
    if job == "prune":
        run = Run(tmp_path / "out", job, sweep.path, "--keep", 5, "--held-out", *reading[1:], table_format=None)
    elif job == "rerun":
        first, out = Run(tmp_path / "first", "score", "--model", TINY, *reading), tmp_path / "out"
        run = Run(out, job, first.path, table_format=None)
    elif job == "merge":
        shards = [Run(tmp_path / f"{n}", "score", "--model", TINY, *reading, "--shard", f"{n}/2") for n in (0, 1)]
        run = Run(tmp_path / "out", job, *(shard.path for shard in shards), table_format=None)
    else:
        run = Run(tmp_path / "out", *job.split(), "--model", TINY, *reading)
    first = show(run.report).get_by_label("Warnings").locator("li").first.inner_text()
    assert first == f"--skip-invalid left out 1 item. The first is {items}, line 2: messages is empty."


def test_the_page_warns_of_a_super_expert_that_nothing_has_checked(show, estimated, tmp_path):
    run = estimated.copied(tmp_path / "out")
    record = json.loads((run.path / "run.json").read_text())
    record["summary"]["unchecked_super_experts"] = [[1, 4]]
    (run.path / "run.json").write_text(json.dumps(record))
    assert "1:4" in show(write_report(run.path)).get_by_label("Warnings").inner_text()


def test_a_prunings_warnings_are_on_its_page(show, tmp_path):
    sweep = Run(tmp_path / "sweep", "sweep", "--model", TINY, "--input", CORPUS, "--limit", 2)
    run = Run(tmp_path / "out", "prune", sweep.path, "--keep", 5, table_format=None)
    printed = [f"T{rest}." for rest in re.findall(r"(?m)^warning: t(.*)", run.stderr)]
    assert len(printed) == 2 and show(run.report).get_by_label("Warnings").locator("li").all_text_contents() == printed
