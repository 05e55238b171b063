"""Phones, paper and the keyboard."""

import pytest
from pages import CUT_PARTS, best_rows, cut_on_paper, is_in_view, name_of, ranked

PHONE = (360, 740)

# The padding and the arrow of a drop-down list take this many pixels.
LIST_FRAME = 34


def open_all_tables(page):
    for closed in page.locator("details:not([open]) summary").element_handles():
        closed.click()
    page.wait_for_function("() => [...document.querySelectorAll('.stored > div')].every(part => part.firstChild)")


@pytest.mark.parametrize("kind", ["sampled", "estimated", "scored", "explained"])
def test_a_phone_cuts_no_figure(show, request, kind):
    page = show(request.getfixturevalue(kind).report, size=PHONE)
    open_all_tables(page)
    assert page.evaluate(CUT_PARTS, PHONE[0]) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE[0]


def test_a_phone_shows_the_whole_of_each_choice(show, sweep):
    page = show(sweep.report, "#items=domain:languages", size=PHONE)
    widths = page.locator(".sticky select").evaluate_all("""lists => lists.map(list => {
        const pen = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), {font: getComputedStyle(list).font});
        return [list.clientWidth, pen.measureText(list.selectedOptions[0].text).width];
    })""")
    assert len(widths) == 3 and all(room >= text + LIST_FRAME for room, text in widths)


def test_paper_does_not_part_a_table_from_its_head(show, scored):
    page = show(scored.report)
    rule = "getComputedStyle(document.querySelector('.changes .table')).breakInside"
    page.evaluate(f"addEventListener('beforeprint', () => window.rule = {rule})")
    page.pdf(format="A4")
    assert page.evaluate("window.rule") == "avoid"


def test_a_stored_table_that_scrolls_sideways_says_so(show, sweep):
    page = show(sweep.report)
    open_all_tables(page)
    signs = [table.locator(".scroll-sign").is_visible() for table in page.locator(".stored").all()]
    overflows = page.locator(".stored .scroll").evaluate_all(
        "boxes => boxes.map(box => box.scrollWidth > box.clientWidth)"
    )
    assert signs == overflows and set(signs) == {False, True}


@pytest.mark.parametrize("kind", ["sampled", "scored", "explained"])
def test_paper_cuts_no_map_or_table_and_the_screen_is_as_before(show, request, kind):
    page = show(request.getfixturevalue(kind).report, color_scheme="dark")
    open_all_tables(page)
    before = page.locator(".chart").first.screenshot()
    assert cut_on_paper(page) == []
    assert page.locator(".chart").first.screenshot() == before


@pytest.mark.parametrize("size", [(1280, 600), PHONE])
def test_the_focus_follows_an_expert_that_the_keyboard_chooses(show, sweep, size):
    page, safest = show(sweep.report, size=size), ranked(best_rows(sweep.table("cells")), direction=1)[0]
    page.locator(".safest td button").first.press("Enter")
    title = page.locator(":focus > h3")
    assert title.inner_text() == f"Expert {name_of(safest)}" and is_in_view(title)
    page.get_by_role("link", name="Contrasts").press("Enter")
    assert page.inner_text(":focus") == "Contrasts" and is_in_view(page.locator(":focus"))
