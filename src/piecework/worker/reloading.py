"""`piecework worker --reload`."""

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

from piecework.worker.logs import log, log_to_stderr_by_default, printable


def run_until_interrupted(target: Sequence[str], grace_s: float) -> None:
    """Run this command without `--reload`, and again whenever Python code here, or a file that it names, changes."""
    import watchfiles

    command = [sys.executable, *sys.orig_argv[1:]]
    command.remove("--reload")
    # Unlike `Path.is_file`, it takes an argument that is too long for a name.
    named = {Path(each).resolve() for each in target if os.path.isfile(each)}  # noqa: PTH113
    is_source = watchfiles.PythonFilter()
    log_to_stderr_by_default()
    watchfiles.run_process(
        Path.cwd(),
        *named,
        target=shlex.join(command),
        target_type="command",
        watch_filter=lambda change, path: is_source(change, path) or Path(path) in named,
        callback=lambda changes: _prepare_reload([path for _, path in changes]),
        # A worker that is killed after this leaves its jobs for the next to resume.
        sigint_timeout=max(1, round(grace_s)),
        ignore_permission_denied=True,
    )


def _prepare_reload(changed: list[str]) -> None:
    log.info("Reloading, since %s changed.", printable(min(changed)))
    # Python would run the old bytecode after an edit that keeps a file's size and comes in the same second as the last.
    for path in changed:
        with suppress(OSError):
            Path(cache_from_source(path)).unlink()
