import json
import re
from collections import Counter

import pytest
from pages import (
    MODELS,
    TINY,
    Run,
    brightness,
    cell_colours,
    choose,
    click_cell,
    is_in_view,
    is_shown,
    name_of,
    shown_facts,
    shown_rows,
    write_items,
)

TEXT_PAGE = 1500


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
    page.click("#routes [data-token='200']")
    check_token(page, scored, tokens[200])
    page.click(f"#routes [data-token='{TEXT_PAGE - 1}']")
    page.keyboard.press("ArrowRight")
    check_token(page, scored, tokens[TEXT_PAGE])
    assert page.get_attribute("#routes .token.chosen", "data-token") == str(TEXT_PAGE)
    for _ in range(2):
        page.keyboard.press("PageDown")
    check_token(page, scored, tokens[-1])

    slots = Counter((row["pass"], row["position"]) for row in scored.table("route-dump/routes", layer=1))
    short = next(place for place in tokens if slots[place] < 3)
    page.locator("#routes .reader").get_by_label("Page").fill("1")
    page.keyboard.press("Enter")
    page.click(f"#routes [data-token='{tokens.index(short)}']")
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
        page.locator("#routes .reader").get_by_role("button", name="Next", exact=True).click()
        lit += lit_tokens(page)
    assert lit == wanted

    page.get_by_role("button", name="Its previous token").click()
    check_token(page, scored, tokens[wanted[-1]])
    assert page.inner_text(".slot[aria-pressed=true] b") == "4"
    first = page.locator(".slot").first
    first.click()
    assert page.inner_text(".expert-detail h3") == f"Expert 0:{first.locator('b').inner_text()}"


def test_a_search_finds_each_occurrence_across_tokens_and_pages(show, scored):
    page, tokens = show(scored.report), places(scored)
    pieces = json.loads((scored.path / "words.json").read_text())["pieces"]
    ids = {(row["pass"], row["position"]): row["token"] for row in scored.table("route-dump/routes")}
    texts = [piece.lower() if isinstance(piece := pieces[str(ids[place])], str) else "\0" for place in tokens]
    owners = [token for token, text in enumerate(texts) for _ in text]
    matches = [(owners[found.start()], owners[found.end() - 1]) for found in re.finditer("ing ", "".join(texts))]
    assert any(first < last for first, last in matches) and matches[-1][0] > TEXT_PAGE

    routes = page.locator("#routes")
    routes.get_by_label("Find in the text").fill("ING ")
    for count, (first, last) in enumerate([*matches, matches[0]]):
        assert routes.locator(".matches").inner_text() == f"{count % len(matches) + 1} of {len(matches)} found"
        assert routes.locator(".token.chosen.found").get_attribute("data-token") == str(first)
        assert routes.locator(f".found[data-token='{last}']").count() == 1
        page.keyboard.press("Enter")
    check_token(page, scored, tokens[matches[1][0]])
    routes.get_by_label("Find in the text").fill("no such words")
    assert routes.locator(".matches").inner_text() == "0 found" and routes.locator(".found").count() == 0


@pytest.mark.parametrize("size", [(1280, 720), (390, 800)])
def test_a_control_and_its_result_are_in_view_together(show, scored, size):
    routes = show(scored.report, "#section=routes", size=size).locator("#routes")
    text, chosen = routes.locator(".text"), routes.locator(".token.chosen")
    routes.get_by_label("Find in the text").fill("the")
    assert is_in_view(chosen) and is_in_view(routes.locator(".slot").first)
    routes.locator(".slot").first.click()
    assert is_in_view(routes.locator(".token.chosen.lit"))
    click_cell(routes, 19)
    assert is_in_view(text) and is_in_view(routes.locator(".cursor"))
    following = routes.get_by_role("button", name="Its next token")
    following.click()
    assert is_in_view(following) and is_in_view(routes.locator(".token.chosen.lit"))


@pytest.mark.parametrize("ids", [[5, 9], [5, 9, 7], [5, 9, 7, 30, 41, 77, 12, 19, 60, 61, 62, 63, 64, 90]])
def test_the_headline_calls_no_expert_the_busiest_when_several_tie(show, tmp_path, ids):
    items = write_items(tmp_path / "items.jsonl", [{"input_ids": ids}])
    run = Run(tmp_path / "out", "score", "--model", TINY, "--input", items, "--probe", "route-dump")
    load, header = Counter(map(name_of, run.table("route-dump/routes"))), show(run.report).inner_text("header")
    tied = sorted(name for name, count in load.items() if count == max(load.values()))
    wanted = {
        2: f"{len(tied)} experts tie as the busiest, each",
        3: f"{len(tied)} experts tie as the busiest ({', '.join(tied)}), each",
        14: f"expert {', '.join(tied)} was the busiest,",
    }
    assert f"{wanted[len(ids)]} chosen {max(load.values())} time" in header


def test_a_model_without_a_tokenizer_and_with_dense_layers(show, tmp_path):
    items = write_items(tmp_path / "items.jsonl", [{"input_ids": [5, 9, 7]}])
    flags = ["--input", items, "--max-tokens", 3, "--ignore-eos", "--probe", "route-dump"]
    run = Run(tmp_path / "out", "run", "--model", MODELS / "deepseek_v3", *flags)
    page = show(run.report)
    assert page.inner_text(".text h4") == "Item 0"
    assert page.inner_text(".text p").startswith("⟨5⟩⟨9⟩⟨7⟩")
    page.click("#routes [data-token='4']")
    check_token(page, run, (0, 4))
    last = run.table("route-dump/routes", position=4)[-1]
    choose(page, Layer=last["layer"], Expert=last["expert"])
    assert 4 in lit_tokens(page)


def test_a_model_without_experts(show, tmp_path):
    items = write_items(tmp_path / "items.jsonl", [{"input_ids": [5, 9, 7]}])
    page = show(Run(tmp_path / "out", "record", "--model", MODELS / "llama", "--input", items).report)
    assert page.locator(".heat-map").count() == 0
