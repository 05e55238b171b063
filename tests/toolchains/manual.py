"""Follows a page of the manual as a reader would, and compares the output that it shows with the real output.

| fenced block    | what happens to it                                                                     |
|-----------------|----------------------------------------------------------------------------------------|
| `console`       | Each `$ command` runs in the page's one shell. The lines under it are its output.      |
| `python`        | It runs as a cell of the page's one notebook. A `text` block after it is its output.   |
| `LANGUAGE FILE` | It is written to that file.                                                            |
| `sh`            | It installs or builds tools, which the caller provides. It is logged, and does not run. |

In shown output, a line of `...` stands for any number of lines, and `...` inside a line for any text, such as a time.
A command that shows no output may print anything. In a block under the line `<!-- figures vary -->`, such as one whose
figures come from llama.cpp's rounding on one CPU, each number may be off by a quarter.
"""

import math
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

BLOCK = re.compile(r"^(<!-- figures vary -->\n)?```(\S*) ?(\S*)\n(.*?)^```$", re.S | re.M)
NUMBER = r"(-?\d+(?:\.\d+)?(?:e-?\d+)?)"
END = "-- the step ended with status "
NOTEBOOK = f"""
import ast, sys
scope = {{"__name__": "__main__"}}
for cell in sys.stdin:
    exec(ast.literal_eval(cell), scope)
    print({END!r} + "0", flush=True)
"""


@dataclass(frozen=True)
class Step:
    kind: Literal["command", "cell", "file", "set-up"]
    text: str
    shown: str = ""
    file: str = ""
    varies: bool = False


def steps_of(page: str) -> list[Step]:
    steps: list[Step] = []
    for varies, language, file, text in BLOCK.findall(page):
        if file:
            steps.append(Step("file", text, file=file))
        elif language == "console" and text.startswith("$ "):
            for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
                steps.append(Step("command", command, shown, varies=bool(varies)))
        elif language == "python":
            steps.append(Step("cell", text))
        elif language == "text" and steps and steps[-1].kind == "cell" and not steps[-1].shown:
            steps[-1] = replace(steps[-1], shown=text)
        elif language == "sh" and not re.search(r"^kengine\b", text, re.M):
            steps.append(Step("set-up", text))
        else:
            raise ValueError(f"nothing would test this `{language}` block:\n{text}")
    if "```" in BLOCK.sub("", page):
        raise ValueError("a block is indented or not closed, so nothing would test it")
    return steps


def lines_of(text: str) -> list[str]:
    """The lines without their padding, since a column's width depends on rows that a page may leave out."""
    return [" ".join(line.split()) for line in text.strip().splitlines()]


def matches(shown: str, printed: str, varies: bool = False) -> bool:
    if not shown.strip():
        return True

    def literal(text: str) -> str:
        return NUMBER.join(map(re.escape, re.split(NUMBER, text)[::2])) if varies else re.escape(text)

    pattern = "".join(
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(literal, line.split("..."))) + "\n"
        for line in lines_of(shown)
    )
    found = re.fullmatch(pattern, "".join(line + "\n" for line in lines_of(printed)))
    numbers = re.findall(NUMBER, shown) if varies else []
    return found is not None and all(
        math.isclose(float(ours), float(real), rel_tol=0.25) for ours, real in zip(numbers, found.groups(), strict=True)
    )


@dataclass
class Reader:
    """One shell and one notebook in a folder. Both keep their state from step to step."""

    folder: Path
    shell: "subprocess.Popen[str]"
    notebook: "subprocess.Popen[str]"

    def take(self, step: Step) -> str:
        """Returns what the step printed on stdout and stderr."""
        if step.kind == "file":
            (self.folder / step.file).write_text(step.text)
        elif step.kind == "cell":
            return ask(self.notebook, repr(step.text), step.text)
        elif step.kind == "command":
            return ask(self.shell, f"eval {shlex.quote(step.text)} < /dev/null; echo {END}$?", step.text)
        return ""

    def follow(self, page: str) -> list[tuple[Step, str]]:
        """Takes every step, and returns each with what it printed."""
        transcript = []
        for step in steps_of(page):
            print(
                f"\n[{'set-up, not run' if step.kind == 'set-up' else step.kind}] {step.file or step.text}", flush=True
            )
            transcript.append((step, self.take(step)))
            print(transcript[-1][1], end="", flush=True)
        return transcript


def ask(process: "subprocess.Popen[str]", line: str, source: str) -> str:
    assert process.stdin and process.stdout
    print(line, file=process.stdin, flush=True)
    printed, status = "", "none"
    for answer in process.stdout:
        text, ended, rest = answer.partition(END.strip())
        printed += text
        if ended:
            status = rest.strip()
            break
    # `compare` is a gate: its status of 1 is a verdict, which the shown output holds.
    assert status == "0" or (status == "1" and source.startswith("kengine compare ")), (
        f"{source}\nended with status {status}:\n{printed}"
    )
    return printed


@contextmanager
def reader_in(folder: Path, environment: Mapping[str, str]) -> Iterator[Reader]:
    def start(*command: str) -> "subprocess.Popen[str]":
        pipe = subprocess.PIPE
        return subprocess.Popen(
            command, cwd=folder, env=environment, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True
        )

    with start("bash", "-o", "pipefail") as shell, start(sys.executable, "-u", "-c", NOTEBOOK) as notebook:
        yield Reader(folder, shell, notebook)


def differences(transcript: list[tuple[Step, str]]) -> list[str]:
    return [
        f"{step.text}\n-- the page shows:\n{step.shown}-- but it printed:\n{printed}"
        for step, printed in transcript
        if not matches(step.shown, printed, step.varies)
    ]
