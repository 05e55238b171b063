"""The exceptions of a model's methods, one for each kind of cause."""


class Error(Exception):
    """The base of all the others."""


class InputError(Error, ValueError):
    """A setting, an item or a stored run is wrong."""


class ModelError(Error):
    """The model cannot be found or run, or its weights are damaged or have changed."""


class ProbeError(Error):
    """A probe failed, passed a limit or made a bad edit. What a probe in process raised is the `__cause__`."""


class OutputError(Error, OSError):
    """An output was refused or could not be written."""


class OutOfMemoryError(Error, MemoryError):
    """The model or a batch does not fit on the device."""
