"""`python skewed.py FILE ARGUMENTS` is `piecework ARGUMENTS`, with its wall clock off by the milliseconds in FILE."""

import mmap
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    with Path(sys.argv.pop(1)).open("rb") as file:
        offset_ms = memoryview(mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)).cast("q")
    true_time_ns = time.time_ns
    time.time_ns = lambda: true_time_ns() + offset_ms[0] * 1_000_000
    time.time = lambda: time.time_ns() / 1e9

    from piecework.cli import main

    main()
