from collections import Counter

import pytest
from pages import (
    CORPUS,
    MODELS,
    TINY,
    Run,
    brightness,
    cell_colours,
    choose,
    click_cell,
    is_shown,
    shown_facts,
    shown_rows,
    write_items,
)

TEXT_PAGE = 1500


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """Its text takes three pages, and its ablation leaves some slots empty."""
    probes = "--probe ablate --set ablate.cells=1:2 --set ablate.mode=route-around --probe route-dump"
    return Run(tmp_path_factory.mktemp("score") / "out", "score", "--model", TINY, "--input", CORPUS, *probes.split())


def places(run):
    """The pass and position of each token, in the order of the text."""
    return sorted({(row["pass"], row["position"]) for row in run.table("route-dump/margins")})


def check_token(page, run, place):
    wanted = {"pass": place[0], "position": place[1]}
    routes, margins = run.table("route-dump/routes", **wanted), run.table("route-dump/margins", **wanted)
    assert page.get_attribute(".token-detail .chip", "title") == f"token {routes[0]['token']}"
    assert f"position {place[1]}." in page.inner_text(".token-detail .note")
    for row, margin in zip(shown_rows(page.locator(".token-detail")), margins, strict=True):
        assert row["Layer"] == str(margin["layer"])
        assert is_shown(row["Top"], margin["top_margin"]) and is_shown(row["Cut"], margin["cut_margin"])
    for slot, route in zip(page.locator(".slot").all_text_contents(), routes, strict=True):
        expert, weight = slot.split()
        assert expert == str(route["expert"]) and is_shown(weight, route["weight"])


def lit_tokens(page):
    return page.locator(".token.lit").evaluate_all("tokens => tokens.map(token => Number(token.dataset.token))")


def test_a_token_shows_its_experts_weights_and_margins(show, scored):
    page, tokens = show(scored.report), places(scored)
    page.click("[data-token='200']")
    check_token(page, scored, tokens[200])
    page.click(f"[data-token='{TEXT_PAGE - 1}']")
    page.keyboard.press("ArrowRight")
    check_token(page, scored, tokens[TEXT_PAGE])
    assert page.get_attribute(".token.chosen", "data-token") == str(TEXT_PAGE)
    for _ in range(2):
        page.keyboard.press("PageDown")
    check_token(page, scored, tokens[-1])

    slots = Counter((row["pass"], row["position"]) for row in scored.table("route-dump/routes", layer=1))
    short = next(place for place in tokens if slots[place] < 3)
    page.locator(".reader").get_by_label("Page").fill("1")
    page.keyboard.press("Enter")
    page.click(f"[data-token='{tokens.index(short)}']")
    check_token(page, scored, short)
    assert page.get_by_title("empty slot").count() == 1


def test_an_expert_lights_up_its_tokens_on_every_page(show, scored):
    page, tokens, routes = show(scored.report), places(scored), scored.table("route-dump/routes")
    load = Counter((row["layer"], row["expert"]) for row in routes)
    assert (1, 2) not in load and "never chosen" in page.inner_text("#routes .legend")
    by_load = sorted(zip([load[cell] for cell in sorted(load)], cell_colours(page.locator("#routes")), strict=True))
    shades = [brightness(colour) for _, colour in by_load]
    assert shades == sorted(shades, reverse=True)

    click_cell(page.locator("#routes"), sorted(load).index((2, 4)))
    facts = shown_facts(page.locator(".expert-detail"))
    assert facts["Times chosen"] == f"{load[2, 4]:,}" and is_shown(facts["Load"], load[2, 4] / len(tokens))
    chose = {(row["pass"], row["position"]) for row in routes if (row["layer"], row["expert"]) == (2, 4)}
    wanted, lit = [index for index, place in enumerate(tokens) if place in chose], lit_tokens(page)
    for _ in range(2):
        page.locator(".reader").get_by_role("button", name="Next").click()
        lit += lit_tokens(page)
    assert lit == wanted

    page.get_by_role("button", name="Its previous token").click()
    check_token(page, scored, tokens[wanted[-1]])
    assert page.inner_text(".slot[aria-pressed=true] b") == "4"
    first = page.locator(".slot").first
    first.click()
    assert page.inner_text(".expert-detail h3") == f"Expert 0:{first.locator('b').inner_text()}"


def test_a_score_has_its_figures_and_those_of_each_label(show, scored):
    page = show(scored.report)
    fields = {"KL": "kl", "ΔNLL": "delta_nll", "NLL": "nll", "Perplexity": "perplexity", "Flips": "flips"}
    shown = [shown_facts(page.locator("#score")), *shown_rows(page.locator("#labels"))]
    for figures, wanted in zip(shown, [scored.summary, *scored.table("labels")], strict=True):
        assert all(is_shown(figures[title], wanted[field]) for title, field in fields.items())
        assert is_shown(figures["Token accuracy"], wanted["token_accuracy"])


def test_a_model_without_a_tokenizer_and_with_dense_layers(show, tmp_path):
    items = write_items(tmp_path / "items.jsonl", [{"input_ids": [5, 9, 7]}])
    flags = ["--input", items, "--max-tokens", 3, "--ignore-eos", "--probe", "route-dump"]
    run = Run(tmp_path / "out", "run", "--model", MODELS / "deepseek_v3", *flags)
    page = show(run.report)
    assert page.inner_text(".text h4") == "Item 0"
    assert page.inner_text(".text p").startswith("⟨5⟩⟨9⟩⟨7⟩")
    page.click("[data-token='4']")
    check_token(page, run, (0, 4))
    last = run.table("route-dump/routes", position=4)[-1]
    choose(page, Layer=last["layer"], Expert=last["expert"])
    assert 4 in lit_tokens(page)


def test_a_model_without_experts(show, tmp_path):
    items = write_items(tmp_path / "items.jsonl", [{"input_ids": [5, 9, 7]}])
    page = show(Run(tmp_path / "out", "record", "--model", MODELS / "llama", "--input", items).report)
    assert page.locator(".heat-map").count() == 0
