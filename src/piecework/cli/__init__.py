"""The command line."""

import gc
import sys

from piecework.cli.streams import protect_streams


def main() -> None:
    # A worker's stdout has only what its handlers print, and losing that must not fail their jobs.
    stdout = protect_streams(carry_data=sys.argv[1:2] != ["worker"])
    # Importing and batch work both make many objects and few cycles, so the default would collect to no purpose.
    gc.set_threshold(20_000)
    from piecework.cli.app import run

    try:
        code = run(sys.argv[1:])
    finally:
        # Python flushes stdout again as it exits. A failure then would print a traceback, and change the exit code.
        stdout.ignores_errors = True
    # Collecting the libraries' objects on the way out would be a tenth of a short command's time.
    gc.freeze()
    sys.exit(code)
