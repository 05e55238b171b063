"""Says which extra to install, in place of a traceback from deep inside an import."""

from importlib.util import find_spec

_MODULES = {"record": ("torch", "transformers", "safetensors"), "ray": ("ray",), "lm-eval": ("lm_eval",)}


def require(extra: str) -> None:
    if missing := [module for module in _MODULES[extra] if find_spec(module) is None]:
        raise ModuleNotFoundError(
            f"cannot import {', '.join(missing)}: install the package again with its extra, as kengine[{extra}]",
            name=missing[0],
        )


def require_engine() -> None:
    if find_spec("kengine._native") is None:
        raise ModuleNotFoundError(
            "this installation has no engine: run `pip install .` at the top of the checkout, which needs Rust",
            name="kengine._native",
        )
