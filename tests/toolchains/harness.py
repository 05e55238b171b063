"""Tests that need the toolchains and the registry of scripts/toolchains."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
TINY = ROOT / "tests/fixtures/models/tiny"


class Folder:
    def __init__(self, path):
        self.path = path
        self.environment = os.environ | {
            "PATH": f"{TARGET}/release:{ROOT}/.tools/probes/bin:{os.environ['PATH']}",
            "KENGINE_CACHE": str(path / "cache"),
            "CARGO_TARGET_DIR": str(TARGET / "tmp/scaffolds"),
            "DOCKER_CONFIG": str(path / "docker"),
            "REGISTRY_AUTH_FILE": str(path / "docker/none.json"),
        }

    def run(self, *command, code=0):
        done = subprocess.run(command, cwd=self.path, env=self.environment, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        assert "\x1b" not in done.stdout + done.stderr
        return done

    def kengine(self, line, code=0):
        return self.run("kengine", *line.split(), code=code)

    def summary(self, line, code=0):
        return json.loads(self.kengine(f"{line} --json", code).stdout)

    def error(self, line):
        return self.kengine(line, code=2).stderr.splitlines()[-1]

    def write(self, name, text):
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.path / name).write_text(text)

    def table(self, name):
        return [json.loads(line) for line in (self.path / f"out/{name}.jsonl").read_text().splitlines()]


def job(flags):
    return f"run --model {TINY} --prompt sea --max-tokens 4 --ignore-eos --out out --force --format jsonl {flags}"
