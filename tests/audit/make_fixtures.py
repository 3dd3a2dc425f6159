"""Make the fixtures of the present format, until it is released: python -m tests.audit.make_fixtures"""

import lzma
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from piecework.engine import checkpoint
from piecework.store.schema import FORMAT_VERSION
from piecework.store.transfer import backup
from piecework.testing import Sandbox
from tests.audit import scenes
from tests.audit.test_formats import FIXTURES


def make(folder):
    database, name = folder / "market.db", f"format-{FORMAT_VERSION}"
    with Sandbox(str(database)) as box:
        scenes.play(box)
        scenes.choose_workers(box)
        scenes.use_the_rest(box, folder)
        backup(str(database), folder / "backup")
        with closing(sqlite3.connect(database)) as source, closing(sqlite3.connect(folder / "db")) as copy:
            source.backup(copy)
    for kind in ("db", "backup"):
        (FIXTURES / f"{name}.{kind}.xz").write_bytes(lzma.compress((folder / kind).read_bytes()))
    shutil.rmtree(FIXTURES / f"{name}.db-files", ignore_errors=True)
    shutil.copytree(folder / "market.db-files", FIXTURES / f"{name}.db-files")


if __name__ == "__main__":
    # The last entries are to be found only in `pending`, as after a crash.
    checkpoint.LAG_S = 3600.0
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["PIECEWORK_HOME"] = temporary
        make(Path(temporary))
