"""The command line."""

import gc
import sys


def main() -> None:
    # Importing and batch work both make many objects and few cycles, so the default would collect to no purpose.
    gc.set_threshold(20_000)
    from piecework.cli.app import run

    code = run(sys.argv[1:])
    # Collecting the libraries' objects on the way out would be a tenth of a short command's time.
    gc.freeze()
    sys.exit(code)
