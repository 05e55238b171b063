"""Write a kengine probe in Python: one subclass of `Probe`, with the hooks that it needs.

Built to WebAssembly, a probe has the standard library and the pure-Python modules beside it. An instance that is
given to a `kengine.Model` runs in that process instead, with NumPy and with no sandbox.
"""

from kengine_probe import model
from kengine_probe._handles import Candidates, Digest, Ranked, Routing, Row, Summary, Tensor
from kengine_probe._options import Option, Pass, Recording
from kengine_probe._outputs import Table, open_stream, open_tensors
from kengine_probe._probe import Probe
from kengine_probe._vector import Vector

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
    "Vector",
    "model",
    "open_stream",
    "open_tensors",
]
