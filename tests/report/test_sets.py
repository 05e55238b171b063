"""The page of a sweep that takes out a set of experts together."""

from pages import (
    CORPUS,
    TINY,
    Run,
    basis_of,
    choose,
    is_effect,
    is_estimate,
    is_shown,
    shown_facts,
    shown_rows,
)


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


def test_a_sampled_set_says_that_it_is_an_estimate(show, tmp_path):
    flags = "--together 1:2,2:3 --random-sets 2 --scope token --samples 5"
    run = Run(tmp_path / "out", "sweep", "--model", TINY, "--input", CORPUS, *flags.split())
    page, given = show(run.report), run.table("sets")[0] | {"method": "exact"}
    [row] = [row for row in shown_rows(page.locator(".sets")) if row["Set"] == "given"]
    assert is_estimate(given) and row["Based on"] == basis_of(given) and "an estimated KL" in page.inner_text("h1")
    assert is_effect(row["KL"], given, "kl") and is_effect(shown_facts(page.locator("#sets"))["KL"], given, "kl")
