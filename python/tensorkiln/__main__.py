"""The `tensorkiln` command."""

import signal
import sys

from . import _native


def main() -> int:
    # The command does not come back to Python until it ends, so Ctrl-C has to end the process.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["tensorkiln", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
