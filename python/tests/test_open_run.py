import json
import math
import os
import subprocess

import pandas as pd
import pyarrow as pa
import pytest
from conftest import BINARY, MODELS, ROOT

import kengine

FORMATS = ("parquet", "jsonl", "csv")
NOTES = ["=1+1", "-5", "'-5", "@me", "\tx", "NA", 'a,"b"\r\nc', "é\u2028"]
ITEMS = [
    {"id": f"00{index}", "text": "Rivers flow", "note": note, "zip": "007", "word": "NaN", "+sum": index % 2 == 0}
    | ({"count": 2**53 + index, "share": index / 7e20} if index else {})
    for index, note in enumerate(NOTES)
]


def job(folder, line, items=ITEMS):
    command = [BINARY, *line.split(), "--model", MODELS / "tiny", "--input", "-", "--out", folder]
    environment = os.environ | {"KENGINE_CACHE": str(BINARY.parents[1] / "tmp/cache")}
    lines = "".join(json.dumps(item) + "\n" for item in items)
    done = subprocess.run(command, input=lines, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return folder


def contents(frame):
    """As text, which tells NaN from null, 1 from 1.0 and every bit of a float."""
    return repr(pa.Table.from_pandas(frame).to_pydict())


@pytest.mark.parametrize(
    "line",
    [
        "run --max-tokens 2 --probe route-dump --probe stage-dump",
        "score --by zip --probe ablate --set ablate.cells=1:2 --probe expert-atlas --set expert-atlas.label=zip",
        "sweep --layers 2 --by count",
    ],
)
def test_the_formats_give_equal_frames(tmp_path, line):
    exact, *others = [kengine.open_run(job(tmp_path / name, f"{line} --format {name}")) for name in FORMATS]
    assert len(exact.tables) > 3
    for other in others:
        assert other.tables == exact.tables
        for name in exact.tables:
            expected, found = exact.table(name), other.table(name)
            if expected.empty:
                assert found.empty
                continue
            assert contents(found) == contents(expected), name
            known = expected.columns[expected.notna().any()]
            pd.testing.assert_frame_equal(found[known], expected[known], check_exact=True)


@pytest.mark.parametrize("format", FORMATS)
def test_labels_and_ids_come_back_as_they_were(tmp_path, format):
    items = kengine.open_run(job(tmp_path, f"run --max-tokens 0 --format {format}")).table("items")
    for column in ITEMS[1].keys() - {"text"}:
        assert pa.array(items[column]).to_pylist() == [item.get(column) for item in ITEMS], column
    assert items["count"].dtype == "int64[pyarrow]"


@pytest.mark.parametrize("format", FORMATS)
def test_every_kind_of_column(tmp_path, format):
    line = f"run --max-tokens 1 --probe p=tests/fixtures/probes/test-probe.wasm --set p.act=outputs --format {format}"
    kinds = kengine.open_run(job(tmp_path, line, ITEMS[:1])).table("p/kinds")
    tenth = 0.10000000149011612
    assert contents(kinds) == repr(
        {
            "b": [True, None, False],
            "u": [2**32 - 1, None, 0],
            "i": [-5, None, 0],
            "f": [tenth, None, math.nan],
            "d": [0.1, None, -math.inf],
            "t": ['=a,"b"\n', None, None if format == "csv" else ""],
            "v": [[tenth, -2.0], None, []],
            "l": [[7, -8], None, []],
        }
    )
    assert kinds["f"].isna().tolist() == [False, True, False]


def test_generations_join_items_whatever_the_ids(tmp_path):
    items = [{"id": 7, "text": "Rivers"}, {"id": "x", "text": "flow"}, {"text": "on"}]
    run = kengine.open_run(job(tmp_path, "run --max-tokens 2 --ignore-eos", items))
    generations = run.table("generations")
    assert generations["id"].equals(run.table("items")["id"])
    assert generations["generated_ids"].list.len().tolist() == [2, 2, 2]


def test_only_the_runs_own_tables_are_listed(tmp_path):
    (tmp_path / "mine.jsonl").write_text("{}")
    run = kengine.open_run(job(tmp_path, "sweep --layers 2 --format jsonl"))
    assert run.tables == ("agreement", "cell_items", "cells", "items")
    assert run.summary == run.record["summary"]
    with pytest.raises(KeyError, match="has no table mine: it has agreement, "):
        run.table("mine")


@pytest.mark.parametrize("format", FORMATS[1:])
def test_an_unfinished_run_opens_only_on_request_and_without_a_cut_row(tmp_path, format):
    whole = kengine.open_run(job(tmp_path, f"score --format {format}"))
    tokens, path = whole.table("tokens"), tmp_path / f"tokens.{format}"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cannot read .*tokens"):
        whole.table("tokens")
    (tmp_path / "run.json").write_text(json.dumps(whole.record | {"finished": False, "error": "no space"}))
    with pytest.raises(ValueError, match=r"unfinished \(no space\)"):
        kengine.open_run(tmp_path)
    assert contents(kengine.open_run(tmp_path, unfinished=True).table("tokens")) == contents(tokens[:-1])


@pytest.mark.parametrize(
    ("record", "cause"),
    [('{"format_version": 2, "finished": true}', "a later kengine"), ("[]", "no run folder"), ("{", "is not JSON")],
)
def test_other_folders_are_refused(tmp_path, record, cause):
    with pytest.raises(FileNotFoundError, match="has no run.json"):
        kengine.open_run(tmp_path)
    (tmp_path / "run.json").write_text(record)
    with pytest.raises(ValueError, match=cause):
        kengine.open_run(tmp_path, unfinished=True)
