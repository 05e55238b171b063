"""Runs jobs, and reads their reports as Chromium shows them."""

import json
import math
import os
import re
import subprocess
from decimal import Decimal
from pathlib import Path

ROOT = Path(__file__).parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
BINARY = Path(os.environ.get("KENGINE_BINARY", TARGET / "release/kengine")).resolve()
MODELS = ROOT / "tests/fixtures/models"
TINY = MODELS / "tiny"
CORPUS = ROOT / "examples/corpus.jsonl"
DASH = "–"


class Run:
    """A finished job's folder."""

    def __init__(self, path, *arguments, table_format="jsonl", code=0):
        formats = ["--format", table_format] if table_format else []
        command = [BINARY, *map(str, arguments), "--out", path, *formats]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        self.path, self.report = path, path / "report.html"
        self.summary = json.loads((path / "run.json").read_text())["summary"]

    def table(self, name, **wanted):
        rows = map(json.loads, (self.path / f"{name}.jsonl").read_bytes().splitlines())
        return [row for row in rows if all(row[column] == value for column, value in wanted.items())]

    def with_data(self, path, change):
        """A copy of the report, after `change` has edited its data."""
        parts = re.split(r'(?s)(?<=id="data">)(.*?)(?=</script>)', self.report.read_text(), maxsplit=1)
        data = json.loads(parts[1])
        change(data)
        path.write_text(parts[0] + json.dumps(data).replace("<", "\\u003c") + parts[2])
        return path


def write_items(path, items):
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return path


def is_shown(text, value, digits=3):
    """Whether the text is the value, rounded to no fewer than this many significant digits."""
    if value is None or text == DASH:
        return value is None and text == DASH
    shown = Decimal(text.replace(",", "").removesuffix("%"))
    value *= 100 if text.endswith("%") else 1
    is_rounded = abs(float(shown) - value) <= 0.501 * 10.0 ** shown.as_tuple().exponent
    return is_rounded and (text.endswith("%") or math.isclose(shown, value, rel_tol=5.01 * 10.0**-digits))


def is_interval(text, row):
    ends = [row["delta_nll_low"], row["delta_nll_high"]]
    return text == DASH if None in ends else all(map(is_shown, text.split(" to "), ends))


def shown_rows(part):
    """The rows of the table within a part of the page, by the titles of its columns."""
    titles, *rows = part.locator("tr").evaluate_all("rows => rows.map(r => [...r.cells].map(c => c.textContent))")
    return [dict(zip(titles, row, strict=True)) for row in rows]


def all_pages(part):
    rows = shown_rows(part)
    following = part.get_by_role("button", name="Next", exact=True)
    while following.is_visible() and following.is_enabled():
        following.click()
        rows += shown_rows(part)
    return rows


def shown_facts(part):
    """The first value of each name."""
    pairs = part.locator("dt").evaluate_all("names => names.map(n => [n.textContent, n.nextSibling.textContent])")
    return dict(reversed(pairs))


def cell_colours(part):
    """Row by row, of the cells that are drawn."""
    return part.locator("[aria-label=cell] rect").evaluate_all("cells => cells.map(c => c.getAttribute('fill'))")


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour)))


def click_cell(part, index):
    """Clicks where the map draws its nth cell."""
    cell = part.locator("[aria-label=cell] rect").nth(index)
    cell.scroll_into_view_if_needed()
    box = cell.bounding_box()
    part.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def choose(part, **options):
    for name, option in options.items():
        part.get_by_label(name, exact=True).select_option(label=str(option))


def name_of(cell):
    return f"{cell['layer']}:{cell['expert']}"
