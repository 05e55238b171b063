"""The wheel's `kengine` command. It runs the same code as the binary, and like it runs every probe in the sandbox."""

import signal
import sys

from kengine import _native


def main() -> int:
    # kengine handles Ctrl-C itself, and Python's handler would add a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv, _native.__file__)
