import json
import re
import shutil
from functools import partial
from itertools import product

import pytest
from pages import (
    CORPUS,
    DASH,
    TINY,
    Run,
    all_pages,
    basis_of,
    best_rows,
    brightness,
    cell_colours,
    choose,
    click_cell,
    is_effect,
    is_estimate,
    is_interval,
    is_shown,
    name_of,
    ranked,
    shown_facts,
    shown_rows,
    write_items,
    write_report,
)

DOMAINS = [None, "science", "story", "code", "maths", "languages"]
EFFECTS = {"KL": "kl", "ΔNLL": "delta_nll"}


def rows_of(run, domain, **wanted):
    return run.table("cells_by_label", value=domain, **wanted) if domain else run.table("cells", **wanted)


def items_named(domain):
    return f"domain = {domain}" if domain else "all items"


def check_figures(part, rows):
    """The rows are those of one cell, of which the panel must show the best figures."""
    facts, [main] = shown_facts(part), best_rows(rows)
    assert facts["Based on"] == basis_of(main)
    assert main["method"] == "gradient" or is_effect(facts["Flips"], main, "flips")
    for name, field in EFFECTS.items():
        [row] = best_rows(rows, field)
        assert is_effect(facts[name], row, field) and is_interval(facts[f"95% interval of {name}"], row, field)


def check_ranking(page, selector, cells, name="KL"):
    rows = all_pages(page.locator(selector))
    assert [row["Expert"] for row in rows] == list(map(name_of, cells))
    for row, cell in zip(rows, cells, strict=True):
        assert is_effect(row[name], cell, EFFECTS[name]) and row["Based on"] == basis_of(cell)
        assert is_interval(row.get("95% interval", DASH), cell, EFFECTS[name])


def check_colours(page, cells, field):
    values = [cell[field] for cell in cells if cell[field] is not None]
    by_value = sorted(zip(values, cell_colours(page.locator("#map")), strict=True))
    shades = [brightness(colour) for _, colour in by_value]
    assert shades == sorted(shades, reverse=True) and len(set(shades)) > len(values) / 2


def test_the_map_shades_each_cell_by_its_effect_and_a_click_gives_its_figures(show, sweep):
    page, cells = show(sweep.report), best_rows(sweep.table("cells"))
    check_colours(page, cells, "kl")
    for index, cell in enumerate(cells):
        rows = sweep.table("cells", layer=cell["layer"], expert=cell["expert"])
        if index not in (0, 13, 20) and len(rows) == 1:
            continue
        click_cell(page.locator("#map"), index)
        assert page.inner_text(".cell-detail h3") == f"Expert {name_of(cell)}"
        check_figures(page.locator(".cell-detail"), rows)
        assert page.locator(".other-measurement").count() == len(rows) - 1
        if len(rows) == 2:
            check_figures(page.locator(".other-measurement"), [row for row in rows if row != cell])

    choose(page, Figure="ΔNLL")
    changes = best_rows(sweep.table("cells"), "delta_nll")
    for cell, colour in zip(changes, cell_colours(page.locator("#map")), strict=True):
        red, _, blue = json.loads(f"[{colour[4:-1]}]")
        assert abs(cell["delta_nll"]) < 0.002 or (red > blue) == (cell["delta_nll"] > 0)


def test_the_sampled_sweep_has_estimates_that_would_mislead(sampled):
    pairs = [
        rows_of(sampled, domain, layer=cell["layer"], expert=cell["expert"])
        for domain in DOMAINS[1:]
        for cell in sampled.summary["confirmed"]
    ]
    assert any(first["kl"] is None for first, _ in pairs)
    assert any((first["kl"] or 0) > 2 * exact["kl"] for first, exact in pairs)


@pytest.mark.parametrize(
    ("kind", "domain"), [*product(["sampled"], DOMAINS), *product(["sweep", "estimated"], [None, "code"])]
)
def test_the_caption_map_panel_and_rankings_all_use_a_cells_best_figure(show, request, kind, domain):
    run = request.getfixturevalue(kind)
    page, cells = show(run.report), best_rows(rows_of(run, domain))
    choose(page, Items=items_named(domain))
    top = ranked(cells)[0]
    name, figure, basis = re.search(r"(\S+) has the largest KL, (.+?) \((.+?)\)", page.inner_text(".caption")).groups()
    assert (name, basis.removeprefix("estimated from ")) == (name_of(top), basis_of(top))
    assert is_effect(figure, top, "kl") and page.inner_text(".cell-detail h3").split(",")[0] == f"Expert {name}"
    check_colours(page, cells, "kl")
    checked = [cell for cell in cells if (cell["method"], cell["scope"]) == ("exact", "sequence")]
    assert page.locator("#map .picture [aria-label=dot] circle").count() == len(checked)
    assert ("Estimated KL" in page.inner_text("#map .legend")) == (kind != "sweep")
    check_ranking(page, ".strongest", ranked(cells))
    check_ranking(page, ".safest", ranked(cells, direction=1))
    for cell in [*checked[:2], cells[2 * 7 + 5]]:
        choose(page, Layer=cell["layer"], Expert=cell["expert"])
        check_figures(page.locator(".cell-detail"), rows_of(run, domain, layer=cell["layer"], expert=cell["expert"]))


@pytest.mark.parametrize("kind", ["sweep", "sampled", "estimated"])
def test_the_headline_has_the_best_figure_and_prune_removes_the_safest(show, request, kind, tmp_path):
    run = request.getfixturevalue(kind)
    page, top = show(run.report), ranked(best_rows(run.table("cells")))[0]
    headline = page.inner_text("h1")
    assert headline.startswith(f"Expert {top['expert']} of layer {top['layer']} ")
    assert is_shown(re.search(r"KL of (\S*\d)", headline)[1], top["kl"])
    assert ("estimated" in headline) == is_estimate(top)

    removed = Run(tmp_path / "out", "prune", run.path, "--keep", 4, "--by", "kl", table_format=None).summary["removed"]
    for layer in range(3):
        choose(page, Layers=f"layer {layer}")
        safest = {row["Expert"] for row in shown_rows(page.locator(".safest"))[:3]}
        assert safest == {f"{layer}:{expert}" for own, expert in removed if own == layer}


def test_an_exact_figure_replaces_a_larger_sampled_one_in_prune_as_on_the_page(show, tmp_path):
    flags = "--mode mask --scope token --samples 1 --confirm 21"
    run = Run(tmp_path / "sweep", "sweep", "--model", TINY, "--input", CORPUS, *flags.split())
    pruning = Run(tmp_path / "out", "prune", run.path, "--keep", 4, "--by", "kl", table_format=None).summary

    def safest(combine):
        def worth(layer, expert):
            return combine(*(row["kl"] for row in run.table("cells", layer=layer, expert=expert)))

        return [[layer, expert] for layer in range(3) for expert in sorted(range(7), key=partial(worth, layer))[:3]]

    by_exact = safest(lambda _, exact: exact)
    assert pruning["removed"] == sorted(by_exact) != sorted(safest(max))
    rows = shown_rows(show(run.report, "#layer=0").locator(".safest"))
    assert [row["Expert"] for row in rows[:3]] == [f"0:{expert}" for _, expert in by_exact[:3]]


def test_the_headline_names_the_scope_of_a_change_in_nll_that_is_not_from_the_kls_measurement(show, tmp_path):
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", CORPUS, "--scope", "token", "--confirm", 3)
    top = ranked(best_rows(run.table("cells")))[0]
    first, check = run.table("cells", layer=top["layer"], expert=top["expert"])
    assert check["kl"] > first["kl"] and check["delta_nll"] < first["delta_nll"]
    header = show(run.report).inner_text("header")
    assert is_shown(re.search(r"NLL changes by (\S+)", header)[1], first["delta_nll"])
    assert "that figure is at token scope" in header and "likeliest token" not in header


def test_the_caption_says_how_many_experts_tie(show, tmp_path):
    items = write_items(tmp_path / "items.jsonl", [{"input_ids": [5, 9, 7]}])
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", items, "--proxies-only")
    shares = [cell["frequency"] for cell in run.table("cells", unobserved=False)]
    others = [shares.count(extreme(shares)) - 1 for extreme in (max, min)]
    caption = show(run.report, "#figure=frequency").inner_text(".caption")
    assert min(others) > 0 and list(map(int, re.findall(r"\d and (\d+) other", caption))) == others


def test_an_unconfirmed_headline_says_how_many_tokens_it_rests_on(show, tmp_path):
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", CORPUS, "--scope", "token", "--samples", 3)
    top, headline = ranked(run.table("cells"))[0], show(run.report).inner_text("h1")
    assert "an estimated KL" in headline and f"(from 3 of {top['changed']} tokens)" in headline
    assert "estimates from samples of tokens" in show(run.report).inner_text("body")


@pytest.mark.parametrize("name", EFFECTS)
def test_rankings_and_the_caption_follow_the_label_the_figure_and_the_layer(show, sampled, name):
    page, field = show(sampled.report), EFFECTS[name]
    choose(page, Layer=0, Expert=0)
    choose(page, Items="domain = maths", Figure=name, Layers="layer 2")
    cells = best_rows(rows_of(sampled, "maths", layer=2), field)
    strongest, safest = ranked(cells, field), ranked(cells, field, 1)
    check_ranking(page, ".strongest", strongest, name)
    check_ranking(page, ".safest", safest, name)
    assert page.inner_text(".safest h3") == f"The safest to remove alone in layer 2, by {name}, for domain = maths"
    assert page.locator(".caption b").all_text_contents() == [name_of(strongest[0]), name_of(safest[0])]
    assert page.inner_text(".peaks h3").startswith(f"The tokens that {name_of(strongest[0])} ")
    tokens = sum(
        len(sampled.table("corpus")[row["item"]]["input_ids"]) - 1 for row in sampled.table("items", domain="maths")
    )
    assert f"over {tokens:,} scored tokens in 5 items, for domain = maths" in page.inner_text("#map .chart")

    choose(page, Figure="Mean gate")
    rows, gates = shown_rows(page.locator(".strongest")), ranked(cells, "mean_gate")
    assert [row["Expert"] for row in rows] == list(map(name_of, gates))
    assert is_shown(rows[0]["Mean gate"], gates[0]["mean_gate"])


def contrasts_of(run, domain):
    """Each cell's contrast. That of an exact check is summed from the items."""
    own = {row["item"] for row in run.table("items", domain=domain)}
    sizes = [len(item["input_ids"]) - 1 for item in run.table("corpus")]
    contrasts = {name_of(row): row | {"is_check": False} for row in run.table("contrasts", value=domain)}
    for cell in best_rows(rows_of(run, domain)):
        if (cell["method"], cell["scope"]) == ("exact", "sequence"):
            terms = run.table("cell_items", **{key: cell[key] for key in ["layer", "expert", "method", "scope"]})
            kl, rest = (
                sum(term["total_kl"] for term in terms if term["item"] in side) / sum(sizes[item] for item in side)
                for side in [own, set(range(len(sizes))) - own]
            )
            contrasts[name_of(cell)] = cell | {"kl": kl, "rest_kl": rest, "contrast": kl - rest, "is_check": True}
    return ranked(contrasts.values(), "contrast")


@pytest.mark.parametrize("kind", ["sampled", "estimated"])
def test_contrasts_follow_the_label_and_the_layer_and_use_the_best_figures(show, request, kind):
    run = request.getfixturevalue(kind)
    page = show(run.report)

    def check(wanted):
        rows = all_pages(page.locator("#contrasts"))
        assert [row["Expert"] for row in rows] == list(map(name_of, wanted))
        for row, cell in zip(rows, wanted, strict=True):
            for title, field in [("KL there", "kl"), ("KL elsewhere", "rest_kl"), ("Contrast", "contrast")]:
                assert row[title].startswith("≈ ") != cell["is_check"]
                assert is_shown(row[title].removeprefix("≈ "), cell[field])

    check([cell for domain in DOMAINS[1:] for cell in contrasts_of(run, domain)[:3]])
    choose(page, Items="domain = maths")
    maths = contrasts_of(run, "maths")
    assert {cell["is_check"] for cell in maths} == {False, True}
    check(maths)
    choose(page, Layers="layer 1")
    check([cell for cell in maths if cell["layer"] == 1])


def test_the_contrasts_do_not_claim_that_an_expert_with_a_negative_one_matters_more(show, sampled):
    part = show(sampled.report, "#items=domain:maths&layer=1").locator("#contrasts")
    assert any(row["Contrast"].removeprefix("≈ ").startswith("-") for row in shown_rows(part))
    assert "matter more" not in part.locator("h3").inner_text() and "matters less" in part.inner_text()


def test_a_contrast_says_so_if_no_token_of_its_items_reached_the_expert(show, tmp_path):
    items = [{"input_ids": [5, 9], "size": "short"}, {"text": "the sea and the rain on the hills", "size": "long"}]
    flags = ["--input", write_items(tmp_path / "items.jsonl", items), "--by", "size", "--scope", "token"]
    run = Run(tmp_path / "out", "sweep", "--model", TINY, *flags, "--samples", 2)
    unobserved = set(map(name_of, run.table("cells_by_label", value="short", unobserved=True)))
    rows = all_pages(show(run.report, "#items=size:short").locator("#contrasts"))
    bases = [row["Based on"] for row in rows if row["Expert"] in unobserved and row["Contrast"].startswith("≈")]
    assert bases and all(basis.startswith("no token there, 2 of ") for basis in bases)


def test_the_safest_by_the_change_in_nll_come_with_a_warning(show, sweep):
    page = show(sweep.report)
    assert "Check its KL" not in page.inner_text(".safest")
    choose(page, Figure="ΔNLL")
    assert "Check its KL" in page.inner_text(".safest .caution")


def test_an_expert_that_the_sample_missed_has_unknown_tokens_rather_than_none(show, sampled):
    cell = next(cell for cell in best_rows(sampled.table("cells_by_label", value="maths")) if cell["kl"] is None)
    page = show(sampled.report, f"#items=domain:maths&cell={name_of(cell)}")
    assert "not known" in page.inner_text(".peaks")


def test_the_panel_says_which_measurement_does_not_count(show, sampled):
    page = show(sampled.report, f"#cell={name_of(sampled.table('cells', scope='sequence')[0])}")
    assert page.inner_text(".other-measurement h4") == "The first measurement, whose KL does not count"


def test_the_keyboard_the_rankings_and_the_scatter_all_choose_cells(show, sweep):
    page, cells = show(sweep.report), best_rows(sweep.table("cells"))
    choose(page, Layer=0, Expert=0)
    page.focus("#map .target")
    for key in ["ArrowDown", "ArrowRight", "ArrowRight", "ArrowUp", "ArrowUp", "ArrowDown"]:
        page.keyboard.press(key)
    assert page.inner_text(".cell-detail h3") == "Expert 1:2"

    link = page.locator(".safest button.link").first
    link.click()
    assert page.inner_text(".cell-detail h3") == f"Expert {link.inner_text()}"

    dots = page.locator("#frequency [aria-label=dot]").first.locator("circle")
    places = dots.evaluate_all("dots => dots.map(dot => [dot.cx.baseVal.value, -dot.cy.baseVal.value])")
    for axis, field in enumerate(["frequency", "kl"]):
        ordered = [place[axis] for _, place in sorted(zip([cell[field] for cell in cells], places, strict=True))]
        assert ordered == sorted(ordered)
    dots.nth(9).click(force=True)
    assert page.inner_text(".cell-detail h3") == f"Expert {name_of(cells[9])}"


@pytest.mark.parametrize("domain", [None, "code"])
@pytest.mark.parametrize("is_confirmed", [False, True])
def test_an_expert_shows_the_tokens_that_it_matters_most_for_in_the_chosen_items(show, sweep, domain, is_confirmed):
    page, scope = show(sweep.report), "sequence" if is_confirmed else "token"
    cell = [cell for cell in best_rows(rows_of(sweep, domain)) if cell["scope"] == scope][-1]
    choose(page, Items=items_named(domain), Layer=cell["layer"], Expert=cell["expert"])
    items = {row["item"] for row in sweep.table("items") if domain in (None, row["domain"])}
    terms = sweep.table("cell_items", layer=cell["layer"], expert=cell["expert"], scope=scope)
    peaks = ranked([term for term in terms if term["item"] in items], "peak_kl")[:5]
    rows, corpus = shown_rows(page.locator(".peaks")), sweep.table("corpus")
    texts = [json.loads(line)["text"] for line in CORPUS.read_text().splitlines()]
    assert len(rows) >= 3
    for index, (row, peak) in enumerate(zip(rows, peaks, strict=True)):
        item, position = peak["item"], peak["peak_position"]
        assert (row["Item"].split()[0], row["Position"]) == (str(item), str(position))
        assert is_shown(row["KL there"], peak["peak_kl"])
        tokens = [page.locator(f".peaks {part}").nth(index).get_attribute("title") for part in ["mark", ".chip"]]
        assert tokens == [f"token {token}" for token in corpus[item]["input_ids"][position : position + 2]]
        if texts[item].isascii():
            text = (row["Text, up to the token"] + row["Next token"]).lstrip("…").removeprefix("<s>")
            assert text.replace("↵", "\n").replace("␣", " ") in texts[item]


def test_without_the_kept_items_a_label_has_its_map_and_says_why_it_has_no_tokens(show, sweep, tmp_path):
    run = sweep.copied(tmp_path / "out")
    shutil.rmtree(run.path / "_inputs")
    page = show(write_report(run.path), "#items=domain:code")
    check_ranking(page, ".strongest", ranked(best_rows(rows_of(run, "code"))))
    assert "labels are not known" in page.inner_text(".peaks")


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
    assert "unobserved: no token reached it" in page.inner_text(".cell-detail")


def test_a_huge_outlier_and_a_nan_leave_the_scale_to_the_others(show, sweep, tmp_path):
    run, cells = sweep.copied(tmp_path / "out"), sweep.table("cells")
    assert not {"0:0", "0:1", "0:2"} & set(map(name_of, sweep.summary["confirmed"]))
    for cell, kl in zip(cells, [1e9, "NaN", 0], strict=False):
        cell["kl"] = kl
    write_items(run.path / "cells.jsonl", cells)
    page = show(write_report(run.path))
    colours = cell_colours(page.locator("#map"))
    assert colours[:3] == ["var(--outlier)", "var(--broken)", "var(--zero)"]
    shades = [brightness(colour) for colour in colours[3:]]
    assert max(shades) - min(shades) > 500
    assert [row["KL"] for row in shown_rows(page.locator(".strongest"))[:2]] == ["NaN", "1000000000"]
    assert "Not drawn: 2 experts" in page.inner_text("#frequency")


def test_some_experts_with_a_swap_and_a_sample(show, tmp_path):
    flags = "--layers 1-2 --experts 2,4,5 --mode swap --replacement 4 --scope token --samples 5"
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", CORPUS, *flags.split())
    page, cell = show(run.report), run.table("cells", layer=2, expert=5)[0]
    click_cell(page.locator("#map"), len(run.table("cells")) - 1)
    facts = shown_facts(page.locator(".cell-detail"))
    check_figures(page.locator(".cell-detail"), [cell])
    assert (facts["Swapped for expert"], facts["Based on"]) == ("4", f"5 of {cell['changed']:,} tokens")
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


def test_an_empty_value_and_a_missing_one_stay_apart_in_csv(show, tmp_path):
    items = [{"text": "Rivers flow", "size": ""}, {"text": "to the sea"}, {"text": "Ice floats", "size": "x"}]
    flags = ["--model", TINY, "--input", write_items(tmp_path / "items.jsonl", items), "--by", "size"]
    run, page = (
        Run(tmp_path / "json", "sweep", *flags),
        show(Run(tmp_path / "csv", "sweep", *flags, table_format="csv").report),
    )
    for index, value in enumerate(["", None, "x"], 1):
        page.get_by_label("Items", exact=True).select_option(index=index)
        check_ranking(page, ".strongest", ranked(run.table("cells_by_label", value=value)))
        assert shown_rows(page.locator("#contrasts"))[0]["Expert"] == name_of(run.table("contrasts", value=value)[0])


def test_proxies_alone_claim_no_effect(show, tmp_path):
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", CORPUS, "--proxies-only")
    page, cells = show(run.report), run.table("cells")
    check_colours(page, cells, "reap")
    assert shown_rows(page.locator(".strongest"))[0]["Expert"] == name_of(ranked(cells, "reap")[0])
    choose(page, Figure="Frequency")
    check_colours(page, cells, "frequency")
    assert shown_rows(page.locator(".strongest"))[0]["Expert"] == name_of(ranked(cells, "frequency")[0])
    assert page.locator(".cell-detail").evaluate("panel => [...panel.childNodes].map(node => node.nodeName)") == [
        "H3",
        "DL",
    ]
    assert "KL" not in page.inner_text("main") and "safe" not in page.inner_text("main")


def test_an_audited_cell_keeps_its_estimate_beside_the_exact_figure(show, estimated):
    page, cell = show(estimated.report), estimated.summary["audited"][0]
    estimate, exact = estimated.table("cells", layer=cell["layer"], expert=cell["expert"])
    choose(page, Layer=cell["layer"], Expert=cell["expert"])
    check_figures(page.locator(".cell-detail"), [exact])
    other = page.locator(".other-measurement")
    check_figures(other, [estimate])
    assert is_effect(shown_facts(other)["First-order ΔNLL"], estimate, "first_order_nll")
    assert f"{estimated.summary['accuracy'][0]['spearman']:.2f}" in page.inner_text("header")


@pytest.mark.parametrize(
    "job", ["sweep --together 1:2 --random-sets 3", "sweep --layers 1", "sweep --layers 1 --experts 0", "score"]
)
def test_a_shard_says_that_it_is_one_even_if_it_is_empty(show, tmp_path, job):
    shard = "0/99" if job == "score" else "1/2"
    run = Run(tmp_path / "out", *job.split(), "--model", TINY, "--input", CORPUS, "--shard", shard)
    assert f"only shard {shard}" in show(run.report).locator("h1").inner_text()


def test_a_shard_of_the_items_does_not_count_the_others_in_a_label(show, tmp_path):
    flags = "--method gradient --by domain --shard 1/2"
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", CORPUS, *flags.split())
    page, swept = show(run.report), {row["item"] for row in run.table("cell_items")}
    assert f"in {len(swept)} items" in page.inner_text("#map .chart")
    own = {row["item"] for row in run.table("items", domain="code")}
    assert 0 < len(own & swept) < len(own)
    choose(page, Items="domain = code")
    assert f"in {len(own)} items" not in page.inner_text("#map .chart")
    assert {int(row["Item"].split()[0]) for row in shown_rows(page.locator(".peaks"))} == own & swept
