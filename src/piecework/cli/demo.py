"""`piecework demo`."""

from piecework.cli.output import print_table
from piecework.demo.script import play


def demo() -> None:
    """Watch a temporary market at work, with one honest worker, one that dies and one that lies.

    It takes about 15 seconds, and touches none of your keys or markets.
    """
    play(lambda headers, rows: print_table(headers, rows, right=headers[1:]))
