"""A made-up model of 50 layers and 384 experts, with 100,000 tokens."""

import base64
import gzip
import random
from array import array

from pages import choose, click_cell, is_shown, shown_facts, shown_rows

LAYERS, EXPERTS, TOKENS, PASS_LENGTH = 50, 384, 100_000, 500
# Three digits, 250, times 10^-3.
QUARTER = 1 + (250 - 100) + 900 * (26 - 3)


def packed(values):
    return base64.b64encode(gzip.compress(values.tobytes(), 1)).decode()


def made_up_cells():
    draw = random.Random(0)
    cells = []
    for layer in range(LAYERS):
        for expert in range(EXPERTS):
            kl, routed = 10 ** draw.gauss(-4, 0.6), draw.randint(1, 4000)
            change = draw.gauss(kl, kl)
            effects = {"kl": kl, "delta_nll": change, "delta_nll_low": change - kl, "delta_nll_high": change + kl}
            use = {"routed": routed, "frequency": routed / TOKENS, "unobserved": False}
            cells.append({"layer": layer, "expert": expert, "scope": "token"} | effects | use)
    cells[31 * EXPERTS + 300]["kl"] = 40.5
    return cells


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


def enlarge(data):
    cells = made_up_cells()
    values = [[cell[column] for cell in cells] for column in cells[0]]
    table = {"name": "cells", "probe": None, "rows": len(cells), "columns": list(cells[0]), "values": values}
    data.update(tables=[table], peaks=[], routes=[made_up_routes()])


def test_a_large_map_and_a_long_text_work(show, sweep, tmp_path):
    page, cells = show(sweep.with_data(tmp_path / "large.html", enlarge)), made_up_cells()
    assert page.inner_text(".cell-detail h3") == "Expert 31:300"
    assert "outlier" in page.inner_text("#map .legend")
    click_cell(page.locator("#map"), 49 * EXPERTS + 377)
    assert is_shown(shown_facts(page.locator(".cell-detail"))["KL"], cells[49 * EXPERTS + 377]["kl"])

    routes = page.locator("#routes")
    assert "first 100,000 of 200,000 tokens" in routes.locator(".caution").inner_text()
    choose(routes.locator(".heat-map"), Layer=49, Expert=200)
    wanted = [token for token in range(TOKENS) if (token + 49) % EXPERTS == 200]
    assert shown_facts(page.locator(".expert-detail"))["Tokens lit in the text"] == str(len(wanted))
    page.locator(".expert-detail button").first.click()
    assert page.get_attribute(".token.chosen.lit", "data-token") == str(wanted[-1])
    assert list(shown_rows(page.locator(".token-detail"))[49].values()) == ["49", "-0.250", "–", "200 0.250"]
