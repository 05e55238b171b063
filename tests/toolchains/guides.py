"""What the README and the guides need around them, on Granite or on its miniature."""

import re
from pathlib import Path

from harness import ROOT, Folder
from manual import Step, reader_in

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
PLACEHOLDER = "ghcr.io/you"


def work_folder(folder: Folder) -> Path:
    """A folder beside the checkout, as the guides ask. It also has the examples, since the README runs in the root."""
    work: Path = folder.path / "work"
    work.mkdir()
    (folder.path / "kengine").symlink_to(ROOT)
    (work / "examples").symlink_to(ROOT / "examples")
    return work


def copy_from(data: Path) -> str:
    """A shell function that stands in for `curl -fsSLo FILE URL`."""
    return f'curl() {{ cp "{data}/$2" .; }}'


def follow(page: Path, work: Path, folder: Folder, registry: str, set_up: list[str]) -> list[tuple[Step, str]]:
    """Follows a page, with the commands of `set_up` in place of its own set-up, and with a registry of ours."""
    text = page.read_text().replace(PLACEHOLDER, registry)
    # The engine is already built, so the README's first command needs no cargo.
    for arguments in re.findall(r"^cargo run --release -- (.*)", text, re.M):
        text += f"\n```console\n$ kengine {arguments}\n```\n"
    with reader_in(work, folder.environment | {"PYTHONPATH": str(ROOT / "python")}) as reader:
        for command in set_up:
            reader.take(Step("command", command))
        return reader.follow(text)
