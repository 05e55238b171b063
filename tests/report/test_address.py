"""The reader's choices are in the address."""

import html
from urllib.parse import quote

import pytest
from pages import best_rows, choose, click_cell, is_in_view, name_of, ranked, shown_rows


def fragment_of(page):
    return page.evaluate("location.hash")


def test_a_link_opens_the_same_view(show, sampled):
    page = show(sampled.report)
    choose(page, Figure="ΔNLL", Items="domain = maths", Layers="layer 1", Expert=3)
    page.get_by_role("link", name="Strongest and safest").click()
    assert fragment_of(page) == "#figure=delta_nll&items=domain:maths&layer=1&cell=1:3&section=rankings"

    again = show(sampled.report, fragment_of(page))
    assert again.inner_text("main") == page.inner_text("main") and is_in_view(again.locator("#rankings h2"))
    assert again.locator(".sticky option:checked").all_text_contents() == ["ΔNLL", "domain = maths", "layer 1"]
    cells = best_rows(sampled.table("cells_by_label", value="maths", layer=1), "delta_nll")
    assert shown_rows(again.locator(".strongest"))[0]["Expert"] == name_of(ranked(cells, "delta_nll")[0])
    assert again.inner_text(".cell-detail h3") == "Expert 1:3, for domain = maths"


def test_a_link_opens_the_same_tokens_and_experts(show, scored):
    page = show(scored.report)
    choose(page, Cost="KL", Layer=2, Expert=4)
    page.locator("#routes").get_by_label("Find in the text").fill("é & the")
    page.click("#text [data-token='31']")
    page.click("#routes [data-token='12']")
    again = show(scored.report, fragment_of(page))
    assert again.inner_text("main") == page.inner_text("main") != show(scored.report).inner_text("main")
    assert again.locator("#routes").get_by_label("Find in the text").input_value() == "é & the"


@pytest.mark.parametrize(
    ("fragment", "chosen"),
    [
        ("token=31", "#text .token.chosen"),
        ("routes.token=12", "#routes .token.chosen"),
        ("routes.token=12", "#routes .token-detail h3"),
        ("routes.expert=2:4", "#routes .cursor"),
        ("routes.expert=2:4", "#routes .expert-detail h3"),
    ],
)
def test_a_link_brings_what_it_chooses_into_view(show, scored, fragment, chosen):
    assert is_in_view(show(scored.report, f"#{fragment}").locator(chosen))


def test_back_undoes_a_choice_and_a_run_of_keys_is_one_step(show, sweep):
    page = show(sweep.report)
    start = page.inner_text("main")
    choose(page, Items="domain = code")
    code = page.inner_text("main")
    click_cell(page.locator("#map"), 0)
    for key in ["ArrowRight"] * 5 + ["ArrowDown"]:
        page.keyboard.press(key)
    page.wait_for_url("**cell=1:5")
    for step, wanted in [(page.go_back, code), (page.go_back, start), (page.go_forward, code)]:
        step()
        assert page.inner_text("main") == wanted
    page.go_forward()
    assert page.inner_text(".cell-detail h3") == "Expert 1:5, for domain = code"


@pytest.mark.parametrize(
    "fragment",
    [
        "items=domain:history",
        "layer=22&cell=22:0",
        "figure=__proto__&constructor=1&section=data",
        "cell=1:NaN&layer=-1",
        f"items={quote('<img src=x onerror=alert(1)>')}",
        "cell=%E0%A4%A&figure=" + "x" * 5000,
    ],
    ids=range(6),
)
def test_a_link_that_does_not_fit_shows_the_usual_view_and_says_so(show, sweep, fragment):
    page, usual = show(sweep.report, f"#{fragment}"), show(sweep.report)
    notice = page.get_by_role("alert")
    assert f"ignored {fragment.partition('=')[0]}=" in notice.inner_text() and is_in_view(notice)
    assert page.inner_text(".under-controls") == usual.inner_text(".under-controls")
    assert usual.inner_text(".stale-link") == "" and page.locator("img").count() == 0


def test_a_token_beyond_the_text_is_ignored(show, scored):
    page = show(scored.report, "#token=999999&routes.token=1e2&routes.expert=9:9")
    assert page.locator(".token.chosen").evaluate_all("spans => spans.map(span => span.dataset.token)") == ["0", "0"]


def test_the_page_works_in_a_notebooks_frame_which_has_no_address_or_clipboard(browser, sweep, tmp_path):
    notebook, source = tmp_path / "notebook.html", html.escape(sweep.report.read_text())
    frame = f'<iframe sandbox="allow-scripts allow-downloads" width=1100 height=640 srcdoc="{source}"></iframe>'
    notebook.write_text(f'<meta charset="utf-8">{frame}')
    with browser.new_page() as page:
        page.goto(notebook.as_uri())
        report = page.frame_locator("iframe")
        choose(report, Items="domain = code")
        with page.expect_download() as download:
            report.locator(".strongest").get_by_role("button", name="CSV").click()
        top = ranked(best_rows(sweep.table("cells_by_label", value="code")))[0]
        assert download.value.path().read_text().splitlines()[1].startswith(f"{top['layer']},{top['expert']},")
        assert report.locator("body").get_attribute("data-ready") == "true"
