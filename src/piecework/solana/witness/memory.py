"""Keeping a witness from running out of memory, which would end its vetoes."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

from piecework.protocol.limits import MIB
from piecework.solana.errors import VaultError


def _available_bytes() -> int:
    """This machine's memory, or the container's if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return physical


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class MemoryLimit:
    """The operator decides how large the market grows. Past this limit, a witness takes in nothing more.

    The default is half of what there is, which leaves room for the entry or the mark that crosses it.
    """

    def __init__(self, most_bytes: int | None = None) -> None:
        self.most_bytes = most_bytes or _available_bytes() // 2
        # A page of the log is about 4 MiB and one entry. The records that it makes take many times its size.
        self.most_page_bytes = max(self.most_bytes // 16, 16 * MIB)

    def require_room(self, share: float = 1) -> None:
        if peak_bytes() > self.most_bytes * share:
            raise VaultError(
                f"this witness has used over {share:.0%} of its {self.most_bytes // MIB:,} MiB of memory. At the "
                "limit it stops following the log, and vetoes every root. Restart it with a larger --memory-mib."
            )
