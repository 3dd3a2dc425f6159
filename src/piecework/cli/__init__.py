"""The command line."""

import gc
import sys


def main() -> None:
    from piecework.cli.app import run

    code = run(sys.argv[1:])
    # Collecting the libraries' objects on the way out would be a tenth of a short command's time.
    gc.freeze()
    sys.exit(code)
