import json

import pytest
from pages import (
    CORPUS,
    DASH,
    TINY,
    Run,
    brightness,
    cell_colours,
    choose,
    click_cell,
    is_interval,
    is_shown,
    name_of,
    shown_facts,
    shown_rows,
    write_items,
)


def check_figures(part, cell):
    facts = shown_facts(part)
    assert is_shown(facts["KL"], cell["kl"]) and is_shown(facts["ΔNLL"], cell["delta_nll"])
    assert is_interval(facts["95% interval"], cell) and is_shown(facts["Flips"], cell["flips"])


def check_ranking(page, selector, cells):
    rows = shown_rows(page.locator(selector))
    assert [row["Expert"] for row in rows] == [name_of(cell) for cell in cells[:10]]
    for row, cell in zip(rows, cells, strict=False):
        assert is_shown(row["KL"], cell["kl"]) and is_interval(row["95% interval"], cell)


def check_colours(page, cells, field):
    by_value = sorted(zip([cell[field] for cell in cells], cell_colours(page.locator("#map")), strict=True))
    shades = [brightness(colour) for _, colour in by_value]
    assert shades == sorted(shades, reverse=True) and len(set(shades)) > len(cells) / 2


def test_the_map_shades_each_cell_by_its_effect_and_a_click_gives_its_figures(show, sweep):
    page, cells = show(sweep.report), sweep.table("cells", scope="token")
    check_colours(page, cells, "kl")
    confirmed = {name_of(cell): cell for cell in sweep.table("cells", scope="sequence")}
    for index, cell in enumerate(cells):
        if index not in (0, 13, 20) and name_of(cell) not in confirmed:
            continue
        click_cell(page.locator("#map"), index)
        assert page.inner_text(".cell-detail h3") == f"Expert {name_of(cell)}"
        check_figures(page.locator(".cell-detail"), cell)
        assert page.locator(".confirmed").count() == (name_of(cell) in confirmed)
        if name_of(cell) in confirmed:
            check_figures(page.locator(".confirmed"), confirmed[name_of(cell)])

    choose(page, Figure="ΔNLL")
    for cell, colour in zip(cells, cell_colours(page.locator("#map")), strict=True):
        red, _, blue = json.loads(f"[{colour[4:-1]}]")
        assert abs(cell["delta_nll"]) < 0.002 or (red > blue) == (cell["delta_nll"] > 0)


def test_the_keyboard_the_rankings_and_the_scatter_all_choose_cells(show, sweep):
    page, cells = show(sweep.report), sweep.table("cells", scope="token")
    choose(page, Layer=0, Expert=0)
    page.focus("#map .target")
    for key in ["ArrowDown", "ArrowRight", "ArrowRight", "ArrowUp", "ArrowUp", "ArrowDown"]:
        page.keyboard.press(key)
    assert page.inner_text(".cell-detail h3") == "Expert 1:2"

    link = page.locator(".safest button.link").first
    link.click()
    assert page.inner_text(".cell-detail h3") == f"Expert {link.inner_text()}"

    dots = page.locator("#frequency circle")
    places = dots.evaluate_all("dots => dots.map(dot => [dot.cx.baseVal.value, -dot.cy.baseVal.value])")
    for axis, field in enumerate(["frequency", "kl"]):
        ordered = [place[axis] for _, place in sorted(zip([cell[field] for cell in cells], places, strict=True))]
        assert ordered == sorted(ordered)
    dots.nth(9).click(force=True)
    assert page.inner_text(".cell-detail h3") == f"Expert {name_of(cells[9])}"


@pytest.mark.parametrize("domain", [None, "code"])
def test_rankings_and_figures_follow_the_label(show, sweep, domain):
    page = show(sweep.report)
    choose(page, Items=f"domain = {domain}" if domain else "all items", Layer=2, Expert=5)
    rows = sweep.table("cells_by_label", value=domain) if domain else sweep.table("cells")
    cells = [row for row in rows if row["scope"] == "token"]
    check_colours(page, cells, "kl")
    check_figures(page.locator(".cell-detail"), cells[2 * 7 + 5])
    check_ranking(page, ".strongest", sorted(cells, key=lambda cell: -cell["kl"]))
    worst = {name_of(cell): max(row["kl"] for row in rows if name_of(row) == name_of(cell)) for cell in cells}
    check_ranking(page, ".safest", sorted(cells, key=lambda cell: worst[name_of(cell)]))


def test_an_expert_shows_the_tokens_that_it_matters_most_for(show, sweep):
    page = show(sweep.report)
    choose(page, Layer=2, Expert=1)
    peaks = sorted(sweep.table("cell_items", layer=2, expert=1), key=lambda row: -row["peak_kl"])
    rows, corpus = shown_rows(page.locator(".peaks")), sweep.table("corpus")
    texts = [json.loads(line)["text"] for line in CORPUS.read_text().splitlines()]
    assert len(rows) >= 3
    for index, (row, peak) in enumerate(zip(rows, peaks, strict=False)):
        item, position = peak["item"], peak["peak_position"]
        assert (row["Item"].split()[0], row["Position"]) == (str(item), str(position))
        assert is_shown(row["KL there"], peak["peak_kl"])
        tokens = [page.locator(f".peaks {part}").nth(index).get_attribute("title") for part in ["mark", ".chip"]]
        assert tokens == [f"token {token}" for token in corpus[item]["input_ids"][position : position + 2]]
        if texts[item].isascii():
            text = (row["Text, up to the token"] + row["Next token"]).lstrip("…").removeprefix("<s>")
            assert text.replace("↵", "\n").replace("␣", " ") in texts[item]


def test_an_unobserved_expert_is_neither_zero_nor_safe(show, tmp_path):
    items = write_items(tmp_path / "items.jsonl", [{"input_ids": [5, 9]}])
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", items)
    page, unobserved = show(run.report), run.table("cells", unobserved=True)
    assert len(cell_colours(page.locator("#map"))) == 21 - len(unobserved) == 9
    assert "unobserved" in page.inner_text("#map .legend")
    assert not {row["Expert"] for row in shown_rows(page.locator(".safest"))} & set(map(name_of, unobserved))
    assert "12 experts without a figure" in page.inner_text(".safest")
    choose(page, Layer=unobserved[0]["layer"], Expert=unobserved[0]["expert"])
    assert shown_facts(page.locator(".cell-detail"))["KL"] == DASH
    assert "Unobserved" in page.inner_text(".cell-detail")


def test_a_huge_outlier_and_a_nan_leave_the_scale_to_the_others(show, sweep, tmp_path):
    def spoil(data):
        cells = next(table for table in data["tables"] if table["name"] == "cells")
        cells["values"][cells["columns"].index("kl")][:3] = [1e9, "NaN", 0]

    page = show(sweep.with_data(tmp_path / "spoilt.html", spoil))
    colours = cell_colours(page.locator("#map"))
    assert colours[:3] == ["var(--outlier)", "var(--broken)", "var(--zero)"]
    shades = [brightness(colour) for colour in colours[3:]]
    assert max(shades) - min(shades) > 500
    assert [row["KL"] for row in shown_rows(page.locator(".strongest"))[:2]] == ["NaN", "1000000000"]
    assert "Not drawn: 2 experts" in page.inner_text("#frequency")


def test_a_cut_table_of_labels_gives_no_filter(show, sweep, tmp_path):
    def cut(data):
        table = next(table for table in data["tables"] if table["name"] == "cells_by_label")
        table["values"] = [column[:50] for column in table["values"]]

    page = show(sweep.with_data(tmp_path / "cut.html", cut))
    assert page.get_by_label("Items", exact=True).count() == 0
    assert "There is no filter by label" in page.inner_text("#map")


def test_some_experts_with_a_swap_and_a_sample(show, tmp_path):
    flags = "--layers 1-2 --experts 2,4,5 --mode swap --replacement 4 --scope token --samples 5"
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", CORPUS, *flags.split())
    page, cell = show(run.report), run.table("cells", layer=2, expert=5)[0]
    click_cell(page.locator("#map"), len(run.table("cells")) - 1)
    facts = shown_facts(page.locator(".cell-detail"))
    assert is_shown(facts["KL"], cell["kl"]) and is_shown(facts["Flips, estimated"], cell["flips"])
    assert (facts["Swapped for expert"], facts["Tokens sampled"]) == ("4", f"5 of {cell['changed']:,}")
    assert "estimated from a sample" in page.inner_text("#map")


def test_the_format_of_the_tables_changes_nothing(show, tmp_path):
    items = [{"text": "Rivers flow", "size": 1}, {"text": "to the sea", "size": "large"}, {"text": "Ice"}]
    flags = ["--model", TINY, "--input", write_items(tmp_path / "items.jsonl", items), "--by", "size"]
    texts = set()
    for name in ["parquet", "jsonl", "csv"]:
        page = show(Run(tmp_path / name, "sweep", *flags, table_format=name).report)
        choose(page, Items="without size")
        texts.add(page.inner_text("main"))
    assert len(texts) == 1


def test_proxies_alone_claim_no_effect(show, tmp_path):
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", CORPUS, "--proxies-only")
    page, cells = show(run.report), run.table("cells")
    check_colours(page, cells, "reap")
    choose(page, Figure="Frequency")
    check_colours(page, cells, "frequency")
    assert shown_rows(page.locator(".strongest"))[0]["Expert"] == name_of(max(cells, key=lambda cell: cell["reap"]))
    assert "KL" not in page.inner_text("main") and "safe" not in page.inner_text("main")


def test_a_set_is_ranked_among_random_ones(show, tmp_path):
    flags = "--by domain --together 1:2,2:3 --random-sets 4"
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", CORPUS, *flags.split())
    page = show(run.report)
    assert is_shown(shown_facts(page.locator("#sets"))["p-value"], run.summary["together"]["p_value"])
    choose(page, Items="domain = maths")
    sets = [
        (row, "matched" if table.startswith("matched") else "random" if row["is_random"] else "given")
        for table in ["sets_by_label", "matched_sets_by_label"]
        for row in run.table(table, value="maths")
    ]
    sets.sort(key=lambda pair: -pair[0]["kl"])
    assert {kind for _, kind in sets} == {"given", "random", "matched"}
    for row, (wanted, kind) in zip(shown_rows(page.locator(".sets")), sets, strict=True):
        assert row["Experts"].replace(" ", "") == wanted["cells"] and is_shown(row["KL"], wanted["kl"])
        assert row["Set"] == kind
    [maths] = [label for label in run.summary["together"]["labels"] if label["value"] == "maths"]
    facts = shown_facts(page.locator("#sets"))
    assert is_shown(facts["p-value"], maths["p_value"]) and is_shown(
        facts["p-value, matched"], maths["matched_p_value"]
    )


def test_an_estimate_says_that_it_is_one_beside_its_checks_and_contrasts(show, tmp_path):
    flags = "--method gradient --mode mask --by domain --audit 8"
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", CORPUS, *flags.split())
    page, estimates, exact = show(run.report), run.table("cells", method="gradient"), run.table("cells", method="exact")
    check_colours(page, estimates, "kl")
    choose(page, Layer=exact[0]["layer"], Expert=exact[0]["expert"])
    estimate, facts = estimates[exact[0]["layer"] * 7 + exact[0]["expert"]], shown_facts(page.locator(".cell-detail"))
    assert is_shown(facts["KL, estimated"], estimate["kl"])
    assert is_shown(facts["First-order ΔNLL"], estimate["first_order_nll"])
    check_figures(page.locator(".confirmed"), exact[0])
    assert f"{run.summary['accuracy'][0]['spearman']:.2f}" in page.inner_text("header")
    for row, wanted in zip(shown_rows(page.locator("#contrasts")), run.summary["contrasts"], strict=True):
        assert row["Expert"] == name_of(wanted) and is_shown(row["Contrast"], wanted["contrast"])


@pytest.mark.parametrize(
    "job", ["sweep --together 1:2 --random-sets 3", "sweep --layers 1", "sweep --layers 1 --experts 0", "score"]
)
def test_a_shard_says_that_it_is_one_even_if_it_is_empty(show, tmp_path, job):
    shard = "0/99" if job == "score" else "1/2"
    run = Run(tmp_path / "out", *job.split(), "--model", TINY, "--input", CORPUS, "--shard", shard)
    assert f"only shard {shard}" in show(run.report).locator("h1").inner_text()


def test_pruning_shows_what_went_and_what_that_cost(show, sweep, tmp_path):
    run = Run(tmp_path / "out", "prune", sweep.path, "--keep", 5, table_format=None)
    page, pruning = show(run.report), json.loads((run.path / "pruning.json").read_text())
    colours = cell_colours(page.locator("#removed"))
    assert [list(divmod(at, 7)) for at, colour in enumerate(colours) if colour != "var(--kept)"] == pruning["removed"]
    facts = shown_facts(page.locator("#joint"))
    assert is_shown(facts["KL"], pruning["joint"]["kl"]) and is_shown(facts["NLL"], pruning["joint"]["nll"])
