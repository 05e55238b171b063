import pytest
from pages import TINY, Run, all_pages, cell_colours, choose, click_cell, is_in_view, is_shown, shown_facts, shown_rows

TALLY = {"Flips": "flips", "Near-ties": "near_ties", "Hard": "hard", "Worst gap": "worst_gap", "KL": "kl"}


def follow(reference, tmp_path, flags):
    return Run(tmp_path / "candidate", "record", "--model", TINY, "--follow", reference.path, *flags.split()).path


def test_a_failed_gate_shows_each_flip_and_where_the_error_starts(show, reference, faulty, tmp_path):
    run = Run(tmp_path / "out", "compare", reference.path, faulty.path, code=1)
    page = show(run.report)
    facts = shown_facts(page.locator("#verdict"))
    assert (facts["Gate"], facts["Hard flips"]) == ("fail", str(run.summary["hard"]))
    assert facts["Band gate"].startswith(f"{run.summary['band_gate']['in_band']} of ")
    assert is_shown(facts["KL"], run.summary["kl"]) and facts["First other bits"].startswith("layer 1 ")

    flips = sorted(run.table("flips"), key=lambda flip: not flip["hard"])
    walks = [item["input_ids"] + item["generated_ids"] for item in reference.table("generations")]
    titles = page.locator("#flips :is(mark, .chip)").evaluate_all("parts => parts.map(part => part.title)")
    tokens = [[walks[flip["item"]][flip["position"]], flip["expected"], flip["chosen"]] for flip in flips[:20]]
    assert titles == [f"token {token}" for three in tokens for token in three]
    for row, flip in zip(all_pages(page.locator("#flips")), flips, strict=True):
        assert (row["Position"], row["Flip"]) == (str(flip["position"]), "hard" if flip["hard"] else "near-tie")
        assert is_shown(row["Gap"], flip["gap"]) and is_shown(row["Head margin"], flip["head_margin"])

    stages = [row for row in run.table("stages") if row["layer"] is not None]
    order = [row["stage"] for row in stages if row["layer"] == 0]
    stages.sort(key=lambda row: order.index(row["stage"]))
    part = page.locator("#stages")
    assert [colour == "var(--zero)" for colour in cell_colours(part)] == [row["error"] == 0 for row in stages]
    click_cell(part, 17)
    for name, field in [("Mean error", "error"), ("Worst ULPs", "ulps")]:
        choose(part, Figure=name)
        place, figure = page.inner_text("#stages .readout").split(": ")
        assert place == f"{name} at layer {stages[17]['layer']} {stages[17]['stage']}"
        assert is_shown(figure, stages[17][field])

    for title, layer in zip(page.locator(".shared circle").all_text_contents(), run.table("layers"), strict=True):
        assert is_shown(title.removeprefix(f"Layer {layer['layer']}: "), layer["overlap"])


@pytest.mark.parametrize("flags", ["", "--stages digests"])
def test_equal_runs_pass_with_nothing_to_show(show, reference, tmp_path, flags):
    page = show(Run(tmp_path / "out", "compare", reference.path, follow(reference, tmp_path, flags)).report)
    facts = shown_facts(page.locator("#verdict"))
    assert (facts["Gate"], facts["KL"], facts["First other bits"]) == ("pass", "0", "none found")
    assert page.locator("#flips").count() == 0


def test_explain_shows_the_repairs(show, reference, tmp_path):
    run = Run(tmp_path / "out", "explain", reference.path, follow(reference, tmp_path, "--precision bf16"))
    page = show(run.report)
    facts = shown_facts(page.locator("#cause"))
    assert (facts["Verdict"], facts["Suspects"]) == (run.summary["verdict"], "0")
    assert is_shown(facts["Routing's share"], run.summary["routing"]["share"])
    for row, repair in zip(shown_rows(page.locator(".repairs")), run.table("repairs"), strict=True):
        assert row["Repaired"] == repair["repair"] and is_shown(row["Remaining"], repair["remaining"])
        assert all(is_shown(row[title], repair[field]) for title, field in TALLY.items())
        for title, field in [("95% interval", "remaining"), ("Median's 95% interval", "median_remaining")]:
            low, high = row[title].split(" to ")
            assert is_shown(low, repair[f"{field}_low"]) and is_shown(high, repair[f"{field}_high"])
    assert len(all_pages(page.locator("#flips"))) == run.summary["comparison"]["flips"]


def test_explain_begins_with_the_verdict_its_rule_and_the_first_difference(show, reference, explained):
    page, summary = show(explained.report), explained.summary
    assert page.inner_text("h1").startswith(f"The verdict is {summary['verdict']}: {summary['reason']}")
    rule, first = page.locator(".rule"), page.locator(".first")
    assert is_in_view(rule) and is_in_view(first)
    assert ". ".join(rule.locator("li").all_text_contents()) == summary["rule"]
    assert rule.locator("b").inner_text().startswith(f"{summary['verdict']}:")

    stage, flip = summary["comparison"]["first_divergence"], explained.table("flips")[0]
    place = f"layer {stage['layer']} {stage['stage']}, item {stage['item']}, position {stage['position']}"
    assert shown_facts(first)["First other bits"].startswith(place)
    walk = reference.table("generations")[flip["item"]]
    tokens = [flip["chosen"], flip["expected"], (walk["input_ids"] + walk["generated_ids"])[flip["position"]]]
    parts = first.locator("dl > div", has_text="First other token").locator(".chip, mark")
    assert parts.evaluate_all("parts => parts.map(part => part.title)") == [f"token {token}" for token in tokens]


def test_explain_names_the_suspect(show, explained):
    rows, suspects = shown_rows(show(explained.report).locator(".suspects")), explained.summary["suspects"]
    assert suspects and [row["Stage"] for row in rows] == [f"layer {row['layer']} {row['stage']}" for row in suspects]
    assert is_shown(rows[0]["Worst error"], suspects[0]["worst"])


def test_the_first_other_bits_and_experts_are_shown_with_their_tokens(show, reference, explained):
    facts, walks = show(explained.report).locator(".first dl > div"), reference.table("generations")
    for title, field in [("First other bits", "first_divergence"), ("First other experts", "first_route_difference")]:
        first = explained.summary["comparison"][field]
        token = (walks[first["item"]]["input_ids"] + walks[first["item"]]["generated_ids"])[first["position"]]
        assert facts.filter(has_text=title).locator("mark").get_attribute("title") == f"token {token}"
    assert "first by layer" in facts.page.inner_text(".first")
