"""Charts that are saved, and tables that are copied."""

import csv
import io
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from pages import (
    TINY,
    Run,
    all_pages,
    basis_of,
    best_rows,
    cell_colours,
    copied_text,
    is_estimate,
    ranked,
    shown_rows,
    write_items,
)
from PIL import Image

SVG = "{http://www.w3.org/2000/svg}"
AWKWARD = ['a|b, "c"', "*x* <b> [y](z) `w` \\", "100% & $5_#{}~^ --", "=SUM(A1)\nsecond line"]


def saved(chart, kind):
    with chart.page.expect_download() as download:
        chart.get_by_role("button", name=kind, exact=True).click()
    assert download.value.suggested_filename.endswith(f".{kind.lower()}")
    return download.value.path()


def channels(colour):
    return tuple(map(int, re.findall(r"\d+", colour)))


def test_a_saved_map_has_its_title_legend_and_light_colours_even_on_a_dark_phone(show, sampled):
    fragment = "#items=domain:maths"
    colours = cell_colours(show(sampled.report, fragment).locator("#map"))
    chart = show(sampled.report, fragment, size=(390, 800), color_scheme="dark").locator("#map .chart")
    assert cell_colours(chart) != colours
    root = ElementTree.parse(saved(chart, "SVG")).getroot()
    text = " ".join(" ".join(part.text for part in root.iter(f"{SVG}text")).split())
    for words in [
        "KL of each expert, for domain = maths",
        "Estimated KL",
        "exact, at sequence scope",
        "not measured",
        "estimated from a sample of",
    ]:
        assert words in text
    picture = root.find(f".//{SVG}g[@aria-label='cell']/..")
    cells = picture.find(f"{SVG}g[@aria-label='cell']")
    assert [cell.get("fill") for cell in cells] == colours and root.find(f".//{SVG}image") is not None
    assert len(cells) == len(ranked(best_rows(sampled.table("cells_by_label", value="maths"))))

    image = Image.open(saved(chart, "PNG")).convert("RGB")
    scale, (left, top) = (
        image.width / float(root.get("width")),
        map(float, re.findall(r"[\d.]+", picture.get("transform"))),
    )
    assert scale == 3 and image.getpixel((1, 1)) == (255, 255, 255)
    for cell in cells:
        corner = (scale * (left + float(cell.get("x")) + 4), scale * (top + float(cell.get("y")) + 4))
        assert image.getpixel(corner) == channels(cell.get("fill"))


@pytest.mark.parametrize(("kind", "count"), [("sampled", 2), ("scored", 1), ("explained", 4)])
def test_every_chart_saves_as_a_file_that_stands_alone(show, request, kind, count):
    charts = show(request.getfixturevalue(kind).report).locator(".chart").all()
    assert len(charts) == count
    for chart in charts:
        markup = saved(chart, "SVG").read_text()
        assert not re.search(r"var\(|currentColor", markup)
        texts = {part.text for part in ElementTree.fromstring(markup).iter(f"{SVG}text")}
        assert {chart.locator("h3").inner_text(), *chart.locator(".legend text").all_text_contents()} <= texts
        assert len(Image.open(saved(chart, "PNG")).getcolors(1 << 24)) > 100


def test_csv_has_every_row_in_full_precision_and_says_which_are_estimates(show, sampled):
    cells, part = ranked(best_rows(sampled.table("cells"))), show(sampled.report).locator(".strongest")
    rows = list(csv.DictReader(io.StringIO(copied_text(part, "CSV"))))
    assert len(shown_rows(part)) < len(rows) and {row["Estimate"] for row in rows} == {"true", "false"}
    for row, cell in zip(rows, cells, strict=True):
        figures = [
            float(row[title]) if row[title] else None for title in ["Layer", "Expert", "KL", "95% low", "95% high"]
        ]
        assert figures == [cell[field] for field in ["layer", "expert", "kl", "kl_low", "kl_high"]]
        assert (row["Estimate"] == "true", row["Based on"]) == (is_estimate(cell), basis_of(cell))

    part.get_by_role("button", name="Tokens").click()
    tokens = [int(row["Tokens"]) for row in csv.DictReader(io.StringIO(copied_text(part, "CSV")))]
    assert tokens == sorted(cell["routed"] for cell in cells)


def markdown_rows(markdown):
    rendered = ElementTree.fromstring(MarkdownIt("gfm-like", {"linkify": False}).render(markdown))
    assert not [cell for row in rendered.iter("tr") for cell in row if len(cell) > 0]
    titles, *rows = [[cell.text or "" for cell in row] for row in rendered.iter("tr")]
    return [dict(zip(titles, row, strict=True)) for row in rows]


def test_markdown_and_latex_have_every_row_as_it_is_shown(show, sampled):
    cells, part = ranked(best_rows(sampled.table("cells"))), show(sampled.report).locator(".strongest")
    markdown, latex = copied_text(part, "Markdown"), copied_text(part, "LaTeX").splitlines()
    assert markdown_rows(markdown) == all_pages(part)
    assert latex[:3] == ["\\begin{tabular}{lrrlr}", "\\hline", "Expert & KL & 95\\% interval & Based on & Tokens \\\\"]
    assert all(line.isascii() for line in latex) and latex[-2:] == ["\\hline", "\\end{tabular}"]
    assert ["$\\approx$" in line for line in latex[4:-2]] == list(map(is_estimate, cells))


def test_a_copy_shows_which_token_is_marked(show, scored):
    part, title = show(scored.report).locator(".costliest"), "Text, with the token marked"
    token, shown = part.locator("mark").first.text_content(), shown_rows(part)[0][title]
    wanted = f"{shown.removesuffix(token)}[{token}]"
    assert next(csv.DictReader(io.StringIO(copied_text(part, "CSV"))))[title] == wanted
    assert markdown_rows(copied_text(part, "Markdown"))[0][title] == wanted
    assert shown_rows(part)[0][title] == shown


def test_a_copy_keeps_the_users_text_as_text(show, tmp_path):
    items = write_items(tmp_path / "items.jsonl", [{"id": text, "text": "the sea"} for text in AWKWARD])
    run = Run(tmp_path / "out", "run", "--model", TINY, "--input", items, "--max-tokens", 0)
    part = show(run.report).locator("#generations")
    assert [row["Id"] for row in csv.DictReader(io.StringIO(copied_text(part, "CSV")))] == [
        *AWKWARD[:3],
        f"'{AWKWARD[3]}",
    ]
    assert [row["Id"] for row in markdown_rows(copied_text(part, "Markdown"))] == [
        text.replace("\n", "↵") for text in AWKWARD
    ]
    assert [line.split(" & ")[1] for line in copied_text(part, "LaTeX").splitlines()[4:-2]] == [
        r'a\textbar{}b, "c"',
        r"{*}x{*} \textless{}b\textgreater{} {[}y](z) \textasciigrave{}w\textasciigrave{} \textbackslash{}",
        r"100\% \& \$5\_\#\{\}\textasciitilde{}\textasciicircum{} -{}-",
        r"=SUM(A1)$\hookleftarrow$second line",
    ]


@pytest.mark.parametrize(
    ("kind", "selector"), [("scored", ".changes"), ("explained", ".repairs"), ("sweep", ".strongest")]
)
def test_a_table_that_is_selected_and_copied_has_a_line_for_each_row(show, request, kind, selector):
    page = show(request.getfixturevalue(kind).report)
    body = page.locator(f"{selector} tbody")
    body.evaluate("body => getSelection().selectAllChildren(body)")
    page.keyboard.press("Control+c")
    assert len(page.evaluate("navigator.clipboard.readText()").strip().splitlines()) == body.locator("tr").count()
