import json
import re

import pytest
from pages import (
    CORPUS,
    TINY,
    Run,
    all_pages,
    choose,
    is_in_view,
    is_shown,
    ranked,
    shown_facts,
    shown_rows,
    write_items,
    write_report,
)

TEXTS = [json.loads(line)["text"] for line in CORPUS.read_text().splitlines()]
COSTS = {"ΔNLL": "delta_nll", "KL": "kl", "NLL": "nll"}


def tokens_of(run):
    return [row | {"delta_nll": row["nll"] - row["untouched_nll"]} for row in run.table("tokens")]


def test_a_score_has_its_figures_and_those_of_each_label_beside_the_untouched_ones(show, scored):
    page = show(scored.report)
    fields = {"KL": "kl", "ΔNLL": "delta_nll", "NLL": "nll", "Perplexity": "perplexity", "Flips": "flips"}
    fields["Token accuracy"] = "token_accuracy"
    tables = zip(shown_rows(page.locator(".changes")), shown_rows(page.locator(".figures")), strict=True)
    labels = [changes | figures for changes, figures in tables]
    shown = [shown_facts(page.locator("#score")), *labels]
    for figures, wanted in zip(shown, [scored.summary, *scored.table("labels")], strict=True):
        assert all(is_shown(figures[title], wanted[field]) for title, field in fields.items())
    for figures, wanted in zip(labels, scored.table("labels"), strict=True):
        for title in ["NLL", "Perplexity", "Token accuracy"]:
            assert is_shown(figures[f"{title}, untouched"], wanted[f"untouched_{fields[title]}"])


def test_the_headline_names_the_probes_and_their_options(show, scored):
    page = show(scored.report)
    assert page.inner_text("h1").startswith("With ablate (mode=route-around, cells=1:2), the predictions move")
    assert re.search(r"also had route-dump \(.*\), which changed nothing", page.inner_text("header"))


@pytest.mark.parametrize("name", COSTS)
def test_the_text_is_coloured_by_each_tokens_cost(show, scored, name):
    page, tokens = show(scored.report), tokens_of(scored)
    choose(page, Cost=name)
    part = page.locator("#text")
    assert [text.replace("↵", "\n") for text in part.locator(".text p").all_text_contents()[:8]] == TEXTS[:8]
    tints = part.locator(".token").evaluate_all("spans => spans.map(span => getComputedStyle(span).backgroundColor)")
    channels = [[*map(float, re.findall(r"[\d.]+", tint)), 1] for tint in tints]
    warmth = [alpha if red > blue else -alpha for red, _, blue, alpha, *_ in channels]
    ordered = [own for _, own in sorted(zip([token[COSTS[name]] for token in tokens], warmth, strict=False))]
    assert ordered == sorted(ordered) and len(set(ordered)) > 50

    part.locator("[data-token='700']").click()
    wanted = [tokens[700][field] for field in [*COSTS.values(), "untouched_nll"]]
    figures = part.locator(".readout b").all_text_contents()
    assert all(is_shown(text, value) for text, value in zip(figures, wanted, strict=True))


@pytest.mark.parametrize("name", COSTS)
def test_the_costliest_tokens_are_of_the_whole_corpus_even_if_its_text_is_cut(show, scored, tmp_path, name):
    page = show(write_report(scored.copied(tmp_path / "out").path, "--tokens", 50))
    choose(page, Cost=name)
    tokens, part = tokens_of(scored), page.locator(".costliest")
    assert f"first 50 of {len(tokens):,} tokens" in page.inner_text("#text .caution")
    assert page.locator("#text .token").count() == 50
    wanted = ranked(tokens, COSTS[name])[:100]
    marks = part.locator("mark").evaluate_all("marks => marks.map(mark => mark.title)")
    assert marks == [f"token {token['gold']}" for token in wanted[:10]]
    for row, token in zip(all_pages(part), wanted, strict=True):
        assert (row["Item"].split()[0], row["Position"]) == (str(token["item"]), str(token["position"]))
        assert all(is_shown(row[title], token[field]) for title, field in COSTS.items())
        context = row["Text, with the token marked"].removeprefix("…").replace("↵", "\n")
        assert not TEXTS[token["item"]].isascii() or context in TEXTS[token["item"]]
        assert len(context) > min(token["position"], 16) or not TEXTS[token["item"]].isascii()


def test_a_costly_token_leads_to_its_place_in_the_text_with_the_focus(show, scored):
    page, tokens = show(scored.report, size=(1280, 600)), tokens_of(scored)
    page.locator(".costliest td button").first.press("Enter")
    chosen, index = page.locator("#text .token.chosen"), tokens.index(ranked(tokens, "delta_nll")[0])
    assert chosen.get_attribute("data-token") == str(index) and is_in_view(chosen)
    page.keyboard.press("ArrowRight")
    assert chosen.get_attribute("data-token") == str(index + 1)


def test_each_choice_follows_its_prompt_and_only_the_right_one_is_ranked(show, tmp_path):
    items = [
        {"prompt": "the sea and the", "choices": [" rain", " hills"], "answer": 1},
        {"prompt": "in the ", "continuation": "night"},
        {"input_ids": [40, 41, 42, 43], "kengine.prompt_length": 2},
    ]
    run = Run(tmp_path / "out", "score", "--model", TINY, "--input", write_items(tmp_path / "in.jsonl", items))
    page, pieces = show(run.report), json.loads((run.path / "words.json").read_text())["pieces"]
    spelt = "".join(pieces[str(token)] for token in items[2]["input_ids"])
    assert page.locator(".text p").all_text_contents() == [
        "the sea and the rain",
        "the sea and the hills",
        "in the night",
        spelt,
    ]
    assert page.locator(".lead").first.inner_text() == "the sea and the"
    for title, row in zip(page.locator(".text h4").all_text_contents(), run.table("choices"), strict=False):
        facts = ["right" if row["is_answer"] else "wrong", *["picked"] * row["picked"]]
        assert title == f"Item 0, choice {row['choice']} ({', '.join(facts)})"
    rows, wanted = (
        all_pages(page.locator(".costliest")),
        ranked([row for row in run.table("tokens") if row["choice"] != 0], "nll"),
    )
    assert all(is_shown(row["NLL"], token["nll"]) for row, token in zip(rows, wanted, strict=True))
    assert "KL" not in rows[0] and page.get_by_label("Cost").count() == 0


def test_a_score_against_another_model_names_it_and_ranks_by_the_difference(show, sweep, tmp_path):
    pruned = Run(tmp_path / "pruned", "prune", sweep.path, "--keep", 5, table_format=None).path
    run = Run(tmp_path / "out", "score", "--model", pruned, "--against", TINY, "--input", CORPUS)
    page = show(run.report)
    assert page.inner_text("h1").startswith(f"The model differs from {TINY} by a KL of")
    assert is_shown(
        shown_rows(page.locator(".costliest"))[0]["ΔNLL"], ranked(tokens_of(run), "delta_nll")[0]["delta_nll"]
    )
