"""Records transformers models in the format that `kengine compare` and `kengine explain` read."""

from kengine._recorder import record

__all__ = ["record"]
