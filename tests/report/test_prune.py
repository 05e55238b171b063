"""The page of a pruning."""

import json

from pages import (
    Run,
    cell_colours,
    is_shown,
    shown_facts,
)


def test_pruning_shows_what_went_and_what_that_cost(show, sweep, tmp_path):
    run = Run(tmp_path / "out", "prune", sweep.path, "--keep", 5, table_format=None)
    page, pruning = show(run.report), json.loads((run.path / "pruning.json").read_text())
    colours = cell_colours(page.locator("#removed"))
    assert [list(divmod(at, 7)) for at, colour in enumerate(colours) if colour != "var(--kept)"] == pruning["removed"]
    facts = shown_facts(page.locator("#joint"))
    assert is_shown(facts["KL"], pruning["joint"]["kl"]) and is_shown(facts["NLL"], pruning["joint"]["nll"])
