"""Made-up results that are far larger than a test could compute."""

import base64
import gzip
import json
import subprocess
import sys
from array import array

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pages import (
    BINARY,
    TINY,
    Run,
    choose,
    cut_on_paper,
    is_in_view,
    is_shown,
    name_of,
    shown_facts,
    shown_rows,
    write_items,
    write_report,
)

LAYERS, EXPERTS, TOKENS, PASS_LENGTH = 50, 384, 100_000, 500
# Three digits, 250, times 10^-3.
QUARTER = 1 + (250 - 100) + 900 * (26 - 3)


def packed(values):
    return base64.b64encode(gzip.compress(values.tobytes(), 1)).decode()


def made_up_cells(layers, experts, values):
    """A row for each cell and value. Every figure is random, so that none compresses."""
    rows, draw = layers * experts * len(values), np.random.default_rng(len(values))
    effects = [field + end for field in ["kl", "delta_nll"] for end in ["", "_low", "_high"]]
    figures = [*effects, "frequency", "mean_gate", "mean_norm", "reap"]
    columns = {name: 10 ** draw.normal(-4, 0.6, rows) for name in figures}
    columns |= {name: draw.integers(1, 4000, rows) for name in ["routed", "changed", "rerun", "flips"]}
    layer, expert = np.divmod(np.arange(rows) // len(values), experts)
    names = {"label": ["topic"] * rows, "value": values * (layers * experts), "scope": ["sequence"] * rows}
    return pa.table(names | {"layer": layer, "expert": expert} | columns)


def made_up_sweep(tmp_path, layers, experts, topics):
    """A real sweep's folder, whose tables are replaced by those of a larger model."""
    values = [f"topic {index}" for index in range(topics)]
    items = write_items(tmp_path / "items.jsonl", [{"input_ids": [5, 9], "topic": value} for value in values])
    flags = ["--model", TINY, "--input", items, "--by", "topic", "--layers", 2, "--experts", 0]
    folder = Run(tmp_path / "out", "sweep", *flags, table_format="parquet").path
    whole = made_up_cells(layers, experts, [None]).drop_columns(["label", "value"])
    kls = whole["kl"].to_numpy().copy()
    kls[-7] = 40.5
    whole = whole.drop_columns("kl").append_column("kl", pa.array(kls))
    pq.write_table(whole, folder / "cells.parquet")
    pq.write_table(made_up_cells(layers, experts, values), folder / "cells_by_label.parquet", row_group_size=50_000)
    record = json.loads((folder / "run.json").read_text())
    record["summary"]["cells"] = layers * experts
    record["outputs"] = [name for name in record["outputs"] if name not in ["cell_items.parquet", "contrasts.parquet"]]
    (folder / "run.json").write_text(json.dumps(record))
    return folder


def check_strongest(page, folder, value):
    choose(page, Items=f"topic = {value}")
    table = pq.read_table(folder / "cells_by_label.parquet", filters=[("value", "=", value)])
    wanted = table.sort_by([("kl", "descending")])[:10].to_pylist()
    for row, cell in zip(shown_rows(page.locator(".strongest")), wanted, strict=True):
        assert row["Expert"] == name_of(cell) and is_shown(row["KL"], cell["kl"])


def test_a_thousand_values_of_a_label_each_have_their_map_and_take_little_memory(show, tmp_path):
    folder = made_up_sweep(tmp_path, 24, 32, 1000)
    # A child's peak counts the memory of the process that started it, so a small one does that.
    measure = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    printed = subprocess.check_output([sys.executable, "-c", measure, BINARY, "report", folder], text=True)
    assert int(printed.split()[-1]) * (1 if sys.platform == "darwin" else 1024) < 150e6
    page = show(folder / "report.html")
    assert page.locator("#map .caution").count() == 0
    for value in ["topic 0", "topic 517", "topic 999"]:
        check_strongest(page, folder, value)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = made_up_sweep(tmp_path_factory.mktemp("wide"), LAYERS, EXPERTS, 43)
    write_report(folder)
    return folder


def test_a_large_map_works_and_says_which_values_it_has_no_room_for(show, wide):
    page, cells = show(wide / "report.html"), pq.read_table(wide / "cells.parquet").to_pylist()
    assert page.inner_text(".cell-detail h3") == "Expert 49:377" and "outlier" in page.inner_text("#map .legend")
    outlier = page.locator("#map .picture path[fill='var(--outlier)']")
    outlier.scroll_into_view_if_needed()
    box = outlier.bounding_box()
    page.mouse.click(box["x"] + 1.5 * box["width"], box["y"] - 0.5 * box["height"])
    assert page.inner_text(".cell-detail h3") == "Expert 48:378"
    assert is_shown(shown_facts(page.locator(".cell-detail"))["KL"], cells[48 * EXPERTS + 378]["kl"])
    assert "only the first 41 of the 43 values" in page.inner_text("#map .caution")
    assert page.get_by_label("Items", exact=True).locator("option").last.text_content() == "topic = topic 40"
    check_strongest(page, wide, "topic 40")


def test_a_wide_map_shrinks_on_paper_and_scrolls_with_the_keys_on_a_phone(show, wide):
    page = show(wide / "report.html", "#cell=3:382", size=(360, 740))
    assert page.locator("#map .chart .scroll-sign").is_visible()
    page.locator("#map .target").press("ArrowRight")
    assert page.inner_text(".cell-detail h3") == "Expert 3:383" and is_in_view(page.locator("#map .cursor"))
    assert cut_on_paper(page) == []


def made_up_routes():
    """In layer l, token t goes to the one expert (t + l) % EXPERTS."""
    cycle = array("H", [(token + layer) % EXPERTS for token in range(EXPERTS) for layer in range(LAYERS)])
    passes = [
        {"item": item, "id": None, "choice": None, "prompt_length": 1, "tokens": list(range(PASS_LENGTH))}
        for item in range(TOKENS // PASS_LENGTH)
    ]
    return {
        "probe": "route-dump",
        "layers": list(range(LAYERS)),
        "experts": EXPERTS,
        "top_k": 1,
        "tokens": 2 * TOKENS,
        "load": [[500 + expert % 50 for expert in range(EXPERTS)]] * LAYERS,
        "passes": passes,
        "chosen": packed((cycle * (TOKENS // EXPERTS + 1))[: TOKENS * LAYERS]),
        "weights": packed(array("H", [QUARTER]) * (TOKENS * LAYERS)),
        "margins": packed(array("H", [0x8000 | QUARTER, 0xFFFF]) * (TOKENS * LAYERS)),
    }


def test_a_long_text_works(show, sweep, tmp_path):
    page = show(sweep.with_data(tmp_path / "large.html", lambda data: data.update(routes=[made_up_routes()])))
    routes = page.locator("#routes")
    assert "first 100,000 of 200,000 tokens" in routes.locator(".caution").inner_text()
    choose(routes.locator(".heat-map"), Layer=49, Expert=200)
    wanted = [token for token in range(TOKENS) if (token + 49) % EXPERTS == 200]
    assert shown_facts(page.locator(".expert-detail"))["Tokens lit in the text"] == str(len(wanted))
    page.locator(".expert-detail button").first.click()
    assert page.get_attribute(".token.chosen.lit", "data-token") == str(wanted[-1])
    assert list(shown_rows(page.locator(".token-detail"))[49].values()) == ["49", "-0.250", "–", "200 0.250"]
    assert is_in_view(page.locator(".token.chosen"))
