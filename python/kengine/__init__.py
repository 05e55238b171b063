"""Opens kengine's run folders as data frames, and records transformers models in its format."""

from typing import TYPE_CHECKING

from kengine._run import Run, open_run

if TYPE_CHECKING:
    from kengine._recorder import record as record
else:

    def __getattr__(name: str) -> object:
        """PyTorch is optional and takes seconds to import, so the recorder is loaded when it is asked for."""
        if name != "record":
            raise AttributeError(f"module 'kengine' has no attribute '{name}'")
        from kengine._extras import require

        require("record")
        from kengine._recorder import record

        return record


# Without `record`, so that `import *` needs no extra.
__all__ = ["Run", "open_run"]
