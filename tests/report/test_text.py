"""Other people's text and tables."""

import re

import pytest
from pages import CORPUS, DASH, ROOT, TINY, Run, all_pages, choose, is_shown, shown_rows, write_items

MARKUP = "</script><img src=x onerror=alert(1)><!--<script>"
LABEL = "<b onclick=alert(2)>kind"
VALUES = [MARKUP, "__proto__", "abc\u202edef\x1b[0m"]
SHOWN_VALUES = [MARKUP, "__proto__", "abc⟨U+202E⟩def⟨U+001B⟩[0m"]


@pytest.fixture
def hostile(tmp_path):
    items = [{"id": value, LABEL: value, "text": f"{value} é€😀\nend"} for value in VALUES]
    return write_items(tmp_path / "<i>items.jsonl", items)


def stored(page, name):
    return page.locator(".stored").filter(has=page.get_by_text(name, exact=True))


def check_is_only_text(page):
    for closed in page.locator("details:not([open]) summary").element_handles():
        closed.click()
    page.wait_for_function("() => [...document.querySelectorAll('.stored > div')].every(part => part.firstChild)")
    assert page.locator("img, i, [onerror], [onclick]").count() == 0 and page.locator("script").count() == 3
    assert not {"\u202e", "\x1b"} & set(page.inner_text("body"))


@pytest.mark.parametrize("table_format", ["parquet", "jsonl", "csv"])
def test_prompts_ids_labels_and_a_probes_text_stay_text(show, hostile, tmp_path, table_format):
    flags = ["--input", hostile, "--max-tokens", 0, "--probe", "route-dump", "--probe", "expert-atlas"]
    page = show(Run(tmp_path / "out", "run", "--model", TINY, *flags, table_format=table_format).report)
    check_is_only_text(page)
    assert page.locator(".text p").all_text_contents() == [f"<s>{value} é€😀↵end" for value in SHOWN_VALUES]
    assert page.locator(".text h4").all_text_contents() == [f"Item {at} ({id})" for at, id in enumerate(SHOWN_VALUES)]
    assert [row["Id"] for row in shown_rows(page.locator("#generations"))] == SHOWN_VALUES
    assert [row[LABEL] for row in shown_rows(stored(page, "items"))] == SHOWN_VALUES
    assert {row["label"] for row in shown_rows(stored(page, "expert-atlas/atlas"))} == set(SHOWN_VALUES)


def test_a_sweeps_labels_and_contexts_stay_text(show, hostile, tmp_path):
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", hostile, "--by", LABEL, "--layers", 2)
    page = show(run.report)
    for value, shown in zip(VALUES, SHOWN_VALUES, strict=True):
        choose(page, Items=f"{LABEL} = {shown}")
        strongest = max(row["kl"] or 0 for row in run.table("cells_by_label", value=value))
        assert is_shown(shown_rows(page.locator(".strongest"))[0]["KL"], strongest)
    check_is_only_text(page)


def test_a_scores_text_and_labels_stay_text(show, hostile, tmp_path):
    page = show(Run(tmp_path / "out", "score", "--model", TINY, "--input", hostile, "--by", LABEL).report)
    check_is_only_text(page)
    assert page.locator(".text p").all_text_contents() == [f"{value} é€😀↵end" for value in SHOWN_VALUES]


def test_a_third_party_table_shows_every_kind_of_value_and_sorts(show, tmp_path):
    probe = ["--probe", f"theirs={ROOT}/tests/fixtures/probes/test-probe.wasm", "--set", "theirs.act=outputs"]
    run = Run(tmp_path / "out", "run", "--model", TINY, "--prompt", "sea", "--max-tokens", 1, *probe)
    table = stored(show(run.report), "theirs/kinds")
    assert [list(row.values()) for row in shown_rows(table)] == [
        ["true", "4294967295", "-5", "0.1000", "0.1000", '=a,"b"↵', "[0.1000, -2]", "[7, -8]"],
        [DASH] * 8,
        ["false", "0", "0", "NaN", "-Infinity", "", "[]", "[]"],
    ]
    for order in [["-Infinity", "0.1000", DASH], ["0.1000", "-Infinity", DASH]]:
        table.get_by_role("button", name=re.compile(r"^d\b")).press("Enter")
        assert [row["d"] for row in shown_rows(table)] == order


def test_a_long_table_is_paged_sorted_and_says_that_it_is_cut(show, tmp_path):
    run = Run(tmp_path / "out", "score", "--model", TINY, "--input", CORPUS, "--probe", "top-p", "--set", "top-p.p=0.7")
    page = show(run.report)
    kept = stored(page, "top-p/kept")
    kept.get_by_role("button", name="kept").click()
    assert [int(row["kept"]) for row in all_pages(kept)] == sorted(row["kept"] for row in run.table("top-p/kept"))

    tokens = page.locator(".stored").filter(has=page.locator("summary code", has_text="tokens"))
    tokens.locator("summary").click()
    _, _, _, count, _, total, *_ = tokens.locator(".caution").inner_text().replace(",", "").split()
    assert int(total) == len(run.table("tokens")) > int(count)
    tokens.get_by_role("button", name="nll", exact=True).click()
    assert is_shown(shown_rows(tokens)[0]["nll"], min(row["nll"] for row in run.table("tokens")[: int(count)]))


def test_a_page_that_cannot_be_drawn_says_so(show, sweep, tmp_path):
    page = show(sweep.with_data(tmp_path / "broken.html", lambda data: data.pop("tables")), ready="failed")
    assert "could not be drawn" in page.get_by_role("alert").inner_text()
