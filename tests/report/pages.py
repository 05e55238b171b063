"""Runs jobs, and reads their reports as Chromium shows them."""

import copy
import json
import math
import os
import re
import shutil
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

# An A4 sheet with margins of 1 cm is this many pixels wide.
PAPER_WIDTH = 718

# Lists the figures and pictures that are cut by the edge of their box, or of a page of some width.
CUT_PARTS = """width => {
    const pageEdge = document.body.getBoundingClientRect().left + width;
    const isCut = part => {
        const edge = Math.min(pageEdge, part.closest(".scroll, body").getBoundingClientRect().right);
        const overflows = part.matches("td, dd") && part.scrollWidth > part.clientWidth + 1;
        return overflows || part.getBoundingClientRect().right > edge + 1;
    };
    const parts = document.querySelectorAll("td, dd, .picture > svg, .legend svg");
    return [...parts].filter(isCut).map(part => part.textContent);
}"""


class Run:
    """A finished job's folder."""

    def __init__(self, path, *arguments, table_format="jsonl", code=0):
        formats = ["--format", table_format] if table_format else []
        command = [BINARY, *map(str, arguments), "--out", path, *formats]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        self.path, self.report, self.stderr, self.stdout = path, path / "report.html", done.stderr, done.stdout
        self.summary = json.loads((path / "run.json").read_text())["summary"]

    def table(self, name, **wanted):
        rows = map(json.loads, (self.path / f"{name}.jsonl").read_bytes().splitlines())
        return [row for row in rows if all(row[column] == value for column, value in wanted.items())]

    def copied(self, path):
        """A copy of the folder, which a test may edit and then give to `write_report`."""
        run = copy.copy(self)
        run.path, run.report = shutil.copytree(self.path, path), path / "report.html"
        return run

    def with_data(self, path, change):
        """A copy of the report, after `change` has edited its data."""
        parts = re.split(r'(?s)(?<=id="data">)(.*?)(?=</script>)', self.report.read_text(), maxsplit=1)
        data = json.loads(parts[1])
        change(data)
        path.write_text(parts[0] + json.dumps(data).replace("<", "\\u003c") + parts[2])
        return path


def write_report(folder, *flags):
    subprocess.run([BINARY, "report", folder, *map(str, flags)], check=True, capture_output=True)
    return folder / "report.html"


def write_items(path, items):
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return path


def is_shown(text, value, digits=3):
    """Whether the text is the value, rounded to no fewer than this many significant digits."""
    if value is None or text == DASH:
        return value is None and text == DASH
    if text == ">99.9%":
        return 0.999 < value < 1
    shown = Decimal(text.replace(",", "").removesuffix("%"))
    value *= 100 if text.endswith("%") else 1
    is_rounded = abs(float(shown) - value) <= 0.501 * 10.0 ** shown.as_tuple().exponent
    return is_rounded and (text.endswith("%") or math.isclose(shown, value, rel_tol=5.01 * 10.0**-digits))


def is_effect(text, row, field):
    """Whether the text is a sweep's figure, with the mark of an estimate if and only if it is one."""
    has_mark = is_estimate(row) and row[field] is not None
    return text.startswith("≈ ") == has_mark and is_shown(text.removeprefix("≈ "), row[field])


def is_interval(text, row, field):
    ends = [row[f"{field}_low"], row[f"{field}_high"]]
    shown = text.split(" to ")
    return text == DASH if None in ends else len(shown) == 2 and all(map(is_shown, shown, ends))


def is_estimate(row):
    return row["method"] == "gradient" or (row["scope"] == "token" and row["rerun"] < row["changed"])


def basis_of(row):
    if not is_estimate(row):
        return f"exact, {row['scope']} scope"
    tokens = f"{row['changed']:,} token{'s' * (row['changed'] != 1)}"
    return f"gradients at {tokens}" if row["method"] == "gradient" else f"{row['rerun']} of {tokens}"


def best_rows(rows, field="kl"):
    """Each cell's row that counts: an exact figure replaces an estimate, and of two exact ones the larger counts."""
    best = {}
    for row in rows:
        first = best.get(name_of(row))
        if first is None or is_estimate(first) or first[field] is None or row[field] >= first[field]:
            best[name_of(row)] = row
    return list(best.values())


def ranked(rows, field="kl", direction=-1):
    return sorted((row for row in rows if row[field] is not None), key=lambda row: direction * row[field])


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


def copied_text(part, table_format):
    """What a button under the table puts on the clipboard."""
    part.get_by_role("button", name=table_format, exact=True).click()
    part.get_by_role("status").filter(has_text=f"as {table_format}.").wait_for()
    return part.page.evaluate("navigator.clipboard.readText()")


def is_in_view(part):
    """Whether the whole element is in the window, and nothing lies over its middle."""
    return part.evaluate("""part => {
        const {left, right, top, bottom} = part.getBoundingClientRect();
        const over = document.elementFromPoint((left + right) / 2, (top + bottom) / 2);
        const isUncovered = part.contains(over) || over?.contains(part);
        return isUncovered && left >= 0 && top >= -1 && right <= innerWidth && bottom <= innerHeight + 1;
    }""")


def cut_on_paper(page):
    """Prints the page, and lists what is cut at the moment of printing."""
    page.evaluate(f"addEventListener('beforeprint', () => window.cut = ({CUT_PARTS})({PAPER_WIDTH}))")
    page.pdf(format="A4", margin={"left": "1cm", "right": "1cm"})
    return page.evaluate("window.cut")


def name_of(cell):
    return f"{cell['layer']}:{cell['expert']}"
