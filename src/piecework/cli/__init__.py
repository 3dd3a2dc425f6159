"""The command line."""

import sys


def main() -> None:
    from piecework.cli.app import run

    sys.exit(run(sys.argv[1:]))
