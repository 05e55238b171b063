import subprocess
import sys
import tomllib

import pytest
from conftest import ROOT


def python(*words):
    return subprocess.run([sys.executable, *words], cwd=ROOT / "python", capture_output=True, text=True)


def test_importing_loads_no_heavy_library():
    modules = set(python("-c", "import sys, kengine.ray.__main__; print(*sys.modules)").stdout.split())
    assert "kengine" in modules
    assert modules.isdisjoint({"torch", "transformers", "ray", "pandas", "pyarrow", "numpy"})


@pytest.mark.parametrize(
    ("line", "extra"),
    [("-m kengine --prompt x --out y", "record"), ("-m kengine.ray score --prompt x --out y", "ray")],
)
def test_a_missing_extra_is_named_in_one_line(line, extra):
    # -S hides all that is installed.
    done = python("-S", *line.split())
    assert done.returncode == 2
    assert done.stderr.startswith("error: cannot import ")
    assert done.stderr.endswith(f"kengine[{extra}]\n")
    assert done.stderr.count("\n") == 1


def test_the_two_builds_describe_the_same_package():
    whole, alone, cargo = (
        tomllib.loads((ROOT / name).read_text()) for name in ("pyproject.toml", "python/pyproject.toml", "Cargo.toml")
    )
    for key in ("name", "license", "requires-python", "dependencies", "optional-dependencies"):
        assert alone["project"][key] == whole["project"][key], key
    assert alone["project"]["version"] == cargo["workspace"]["package"]["version"]

    def found(pattern):
        return sorted(path.relative_to(ROOT / "python") for path in (ROOT / "python").glob(pattern))

    listed = alone["tool"]["setuptools"]
    assert listed["packages"] == [".".join(path.parent.parts) for path in found("kengine*/**/__init__.py")]
    assert whole["project"]["scripts"] == {"kengine": "kengine._command:main"} | alone["project"]["scripts"]
