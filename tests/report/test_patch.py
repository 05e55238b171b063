import json

from pages import TINY, Run, cell_colours, choose, is_shown, shown_rows, write_items

ITEMS = [
    {"id": "<b>", "prompt": "the sea and the", "donor": "the rain and the", "target": " river", "contrast": " hills"},
    {"id": "short", "prompt": "in the", "donor": "to the", "target": " night", "contrast": " sea"},
]


def test_the_map_shows_each_patch_and_the_mean_from_the_end(show, tmp_path):
    items = write_items(tmp_path / "in.jsonl", ITEMS)
    run = Run(tmp_path / "out", "patch", "--model", TINY, "--input", items, "--sites", "resid_out,experts")
    page = show(run.report)
    part, lengths = page.locator("#map"), [item["prompt_length"] for item in run.table("items")]

    def recovered(place):
        choose(part, **place)
        return part.locator(".readout").text_content().partition("recovers ")[2].partition(",")[0]

    last = [
        run.table("patches", item=item, stage="resid_out", layer=0, position=lengths[item] - 1)[0] for item in (0, 1)
    ]
    assert is_shown(
        recovered({"Layer": 0, "Position from the end": -1}), (last[0]["recovered"] + last[1]["recovered"]) / 2
    )

    choose(part, Item="<b>", Site="experts")
    rows = run.table("patches", item=0, stage="experts", layer=2, position=lengths[0] - 1)
    strongest = max(rows, key=lambda row: abs(row["recovered"]))
    changed = {(row["layer"], row["position"]) for row in run.table("patches", item=0, stage="experts", changed=True)}
    assert len(cell_colours(part)) == len(changed) < 3 * lengths[0]
    assert is_shown(recovered({"Layer": 2, "Position": lengths[0] - 1}), strongest["recovered"])
    assert f"expert {strongest['expert']} " in part.locator(".readout").text_content()
    assert is_shown(shown_rows(page.locator("#strongest"))[0]["Recovered"], run.summary["strongest"][0]["recovered"])


def test_the_axis_names_a_token_where_all_the_items_have_the_same(show, tmp_path):
    run = Run(tmp_path / "out", "patch", "--model", TINY, "--input", write_items(tmp_path / "in.jsonl", ITEMS))
    page, lengths = show(run.report), [item["prompt_length"] for item in run.table("items")]
    pieces, ticks = (
        json.loads((run.path / "words.json").read_text())["pieces"],
        "#map [aria-label='x-axis tick label'] text",
    )

    def label(tokens, position):
        return f"{pieces[str(*tokens)].replace(' ', '␣')} ({position})" if len(tokens) == 1 else str(position)

    from_end = {}
    for pair in run.table("alignment"):
        from_end.setdefault(pair["position"] - lengths[pair["item"]], set()).add(pair["token"])
    assert {len(tokens) for tokens in from_end.values()} == {1, 2}
    assert page.locator(ticks).all_text_contents() == [label(from_end[at], at) for at in sorted(from_end)]
    choose(page, Item="short")
    wanted = [label({pair["token"]}, pair["position"]) for pair in run.table("alignment", item=1)]
    assert page.locator(ticks).all_text_contents() == wanted
