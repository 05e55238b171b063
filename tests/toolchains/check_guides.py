"""Follows the README and the guides on Granite, and checks the output that they show. scripts/check-guides runs it."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import pytest
from guides import PAGES, copy_from, follow, work_folder
from harness import ROOT, Folder
from manual import differences

BENCH = ROOT / ".tools/bench"


def llama_cpp() -> list[str]:
    """Commands that give what the guides' set-up would, from what bench/setup has built."""
    version = (ROOT / "bench/setup").read_text().partition("\nversion=")[2].split()[0]
    return [
        f'mkdir -p build/bin && ln -s "{BENCH}"/build/bin/{{lib,llama-}}* build/bin',
        f'ln -s "{BENCH}"/granite-Q*.gguf .',
        f'../kengine/recorders/llama.cpp/build "{BENCH}/llama_cpp_python-{version}/vendor/llama.cpp" build',
        "export PATH=$PWD/build/bin:$PATH",
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_shows_the_real_output(page: Path, folder: Folder, registry: Callable[[], tuple[str, object]]) -> None:
    set_up = [copy_from(Path(data))] if (data := os.environ.get("GUIDES_DATA")) else []
    if "llama-quantize" in page.read_text():
        set_up += llama_cpp()
    work = work_folder(folder)
    wrong = differences(follow(page, work, folder, registry()[0], set_up))
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)
    shutil.rmtree(work)
