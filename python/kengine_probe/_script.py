"""An interpreter that is built once, and loads a probe's source from its stdin when the engine first calls it.

The sandbox has no files, so the build keeps the standard library's source in memory.
"""

import base64
import functools
import importlib
import json
import os
import sys
import zlib
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from kengine_probe._glue import Glue, describe_failure, exports, glue_of

# The build imports these, which saves compiling them in each run. `selectors` polls on import, which a probe may not.
_COMMON = """
array bisect collections copy csv dataclasses datetime decimal enum fractions hashlib heapq itertools logging math
pickle pprint selectors statistics string struct textwrap time typing __future__
"""
_UNUSED = {"test", "idlelib", "tkinter", "turtledemo", "ensurepip", "pydoc_data", "site-packages"}


class _Sources(Loader):
    """Finds and loads modules in compressed sources, which it has by their relative paths."""

    def __init__(self, files: dict[str, bytes], root: str) -> None:
        self._files, self._root = files, root

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        file = next((file for file in (f"{stem}/__init__.py", f"{stem}.py") if file in self._files), None)
        if file is None and not any(file.startswith(f"{stem}/") for file in self._files):
            return None
        return ModuleSpec(name, self, origin=file, is_package=file != f"{stem}.py")

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and (file := module.__spec__.origin):
            module.__file__ = self._root + file
            exec(compile(zlib.decompress(self._files[file]), module.__file__, "exec"), vars(module))


@functools.cache
def _load() -> Glue:
    with open(0, "rb", closefd=False) as stdin:
        script = json.load(stdin)
    files = {file: zlib.compress(base64.b64decode(text), 0) for file, text in script["files"].items()}
    sources, neighbours = _Sources(files, ""), {file: text for file, text in files.items() if file != script["main"]}
    # As in any Python program, a module beside the probe hides one of the same name in the standard library.
    sys.meta_path[:] = [_Sources(neighbours, ""), *sys.meta_path, sources]
    for file in neighbours:
        sys.modules.pop(file.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
    # The space in the module's name keeps it from shadowing any of Python's modules.
    module = module_from_spec(ModuleSpec(f"probe {script['name']}", sources, origin=script["main"]))
    sys.modules[module.__name__] = module
    try:
        sources.exec_module(module)
        glue = glue_of(module, script["name"])
        glue.describe()
    except BaseException as error:
        message = describe_failure(error)
        if isinstance(error, ModuleNotFoundError):
            message += ": the sandbox has only the standard library and the modules beside the probe"
        # `describe` cannot return an error, so the engine takes the last line for one.
        print("\n" + " ".join(message.splitlines()), flush=True)
        os._exit(1)
    return glue


def prepare() -> dict[str, type]:
    """Runs in the build, and returns the component's exports."""
    library = Path(json.__file__).parents[1]
    paths = {path.relative_to(library).as_posix(): path for path in library.rglob("*.py")}
    files = {name: zlib.compress(path.read_bytes()) for name, path in paths.items() if _UNUSED.isdisjoint(path.parts)}
    for name in _COMMON.split():
        importlib.import_module(name)
    sys.meta_path.append(_Sources(files, "<frozen library>/"))
    return exports(_load)
