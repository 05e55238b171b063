"""Runs the commands of the README and the guides on a miniature model. scripts/check-guides checks their figures."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import pytest
from guides import PAGES, copy_from, follow, work_folder
from harness import ROOT, Folder
from manual import differences, matches, reader_in, steps_of
from miniature import write_checkpoint, write_gguf

# CI has no llama.cpp, so kengine makes the port's recordings.
LLAMA_CPP = """
llama-perplexity() { test -s "$2"; }
kengine-llama-record() {
    if [[ $3 == --follow ]]; then source=(--follow "$4"); else source=(--input "$4" --ignore-eos); fi
    kengine record --model "$2" --precision int8 "${source[@]}" --out "${@: -1}"
}
"""
# What a page's commands print on any model.
ALWAYS_PRINTED = {
    "README.md": ["with the probes"],
    "maths-experts.md": ["source=maths.jsonl", "source=new-prose.txt", "matched in frequency"],
    "smaller-model.md": ["24 of 32 experts", "domain=languages"],
    "port-differs.md": ["\nrope "],
    "probe.md": ["KL 0.0000\n6 experts", "PASS", "can rewrite", "results are the same"],
}


def write_data(data: Path) -> None:
    """Files with the layout of the public ones."""
    data.mkdir()
    problems = [
        {"question": f"What is {n} + 1?", "answer": f"<<{n}+1={n + 1}>>{n + 1}\n#### {n + 1}"} for n in range(40)
    ]
    for name in ["gsm8k-train.jsonl", "gsm8k-test.jsonl"]:
        (data / name).write_text("".join(json.dumps(problem) + "\n" for problem in problems))
    paragraph = " ".join((ROOT / "tests/fixtures/passage.txt").read_text().split())
    (data / "wikitext2-valid.txt").write_text(f" \n = Rivers = \n \n {paragraph} \n" * 8)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_command_of_a_page_runs(page: Path, folder: Folder, registry: Callable[[], tuple[str, object]]) -> None:
    work = work_folder(folder)
    # A folder comes before the hub's model of the same name.
    write_checkpoint(work / "ibm-granite/granite-3.1-1b-a400m-instruct")
    for kind in ["Q4_K_M", "Q8_0"]:
        write_gguf(work / f"granite-{kind}.gguf")
    write_data(folder.path / "data")
    transcript = follow(page, work, folder, registry()[0], [copy_from(folder.path / "data"), LLAMA_CPP])
    printed = "".join(text for _, text in transcript)
    assert [part for part in ALWAYS_PRINTED[page.name] if part not in printed] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page: Path) -> None:
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
        target = page.parent / path
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], path


@pytest.mark.parametrize(
    ("shown", "varies", "expected"),
    [
        ("map\nKL 0.25 in 3 s\ndone", False, True),
        ("...\nKL   0.25 in ... s\n...", False, True),
        ("...\nKL 0.26 in ... s\n...", False, False),
        ("...\nKL 0.2...5 in 4 s\n...", False, False),
        ("KL 0.25 in 3 s\n...", False, False),
        ("...\nKL 0.25 in 3 s", False, False),
        ("...\ndone\n...\nmap\n...", False, False),
        ("...\nKL 0.27 in ... s\n...", True, True),
        ("...\nKL 0.5 in ... s\n...", True, False),
        ("...\nNLL 0.25 in ... s\n...", True, False),
    ],
)
def test_shown_output_may_only_leave_things_out(shown: str, varies: bool, expected: bool) -> None:
    assert matches(shown, "map\nKL 0.25 in 3 s\ndone\n", varies) == expected


@pytest.mark.parametrize("page", ["```sh\nkengine run\n```", "```\nKL 0.25\n```", "  ```console\n  $ ls\n  ```"])
def test_a_block_that_nothing_would_test_is_refused(page: str) -> None:
    with pytest.raises(ValueError, match="nothing would test"):
        steps_of(page)


def test_a_wrong_figure_and_a_failed_step_are_noticed(folder: Folder) -> None:
    page = (
        "```console\n$ n=2\n$ echo \\\n  $n\n3\n```\n```python\nn = 4\n```\n```python\nprint(n)\n```\n```text\n5\n```"
    )
    with reader_in(folder.path, folder.environment) as reader:
        assert [text.splitlines()[-1] for text in differences(reader.follow(page))] == ["2", "4"]
        for failing in ["```console\n$ kengine compare --renamed\n```", "```console\n$ false | cat\n```"]:
            with pytest.raises(AssertionError, match="ended with status"):
                reader.follow(failing)
        with pytest.raises(AssertionError, match="ZeroDivisionError"):
            reader.follow("```python\n1 / 0\n```")
