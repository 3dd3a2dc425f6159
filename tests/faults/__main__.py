"""The long fault test: `python -m tests.faults --help`."""

import os
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Literal

import cyclopts

from tests.faults import trial
from tests.faults.faults import FAULTS
from tests.support.processes import Site


def main(
    *,
    database: Literal["postgres", "sqlite"] = "postgres",
    jobs: int = 1_000_000,
    faults: int = 100,
    seed: int = 1,
    only: list[str] | None = None,
):
    """Put jobs through a market while faults strike it, and check after each that nothing was lost.

    Parameters
    ----------
    database
        Three nodes on a throw-away PostgreSQL, or one node on SQLite.
    jobs
        How many jobs, in all.
    faults
        How many faults, evenly spread over the jobs.
    seed
        Fixes the order of the faults, their moments in the load and their sizes.
    only
        Use only this kind of fault. May be repeated.
    """
    known = {fault.__name__: fault for fault in FAULTS[database]}
    if unknown := set(only or ()) - known.keys():
        sys.exit(f"there is no fault {min(unknown)} on {database}. There are: {', '.join(known)}")
    if not 1 <= faults <= jobs // 100:
        sys.exit("give at least one fault, and at least 100 jobs for each.")
    plan = trial.shuffled_rounds([known[name] for name in only or known], faults, seed)
    site, started = Site(Path(tempfile.mkdtemp(prefix="piecework-faults-"))), time.monotonic()
    os.environ["PIECEWORK_HOME"] = str(site.home)
    print(f"If this fails, every process's output stays in {site.folder}", file=sys.stderr)
    report = trial.run(site, database, jobs, plan, seed, partial(print, file=sys.stderr))
    print(f"{database}, seed {seed}, {time.monotonic() - started:.0f} s\n{report}")
    # The launchers of the killed workers may still be removing their own folders.
    shutil.rmtree(site.folder, ignore_errors=True)


if __name__ == "__main__":
    cyclopts.run(main)
