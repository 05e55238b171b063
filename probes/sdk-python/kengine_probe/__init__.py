"""Write a kengine probe in Python: one subclass of `Probe`, with the hooks that it needs.

A probe runs as WebAssembly. It has the standard library and pure-Python modules, which it must import at the top.
"""

from kengine_probe import model
from kengine_probe._handles import Candidates, Digest, Ranked, Routing, Row, Summary, Tensor
from kengine_probe._options import Option, Pass, Recording
from kengine_probe._outputs import Table, open_stream, open_tensors
from kengine_probe._probe import Probe

__all__ = [
    "Candidates",
    "Digest",
    "Option",
    "Pass",
    "Probe",
    "Ranked",
    "Recording",
    "Routing",
    "Row",
    "Summary",
    "Table",
    "Tensor",
    "model",
    "open_stream",
    "open_tensors",
]
