import re
import sqlite3

import pytest

from piecework.cli.app import run
from piecework.testing import Sandbox
from tests.audit.scenes import alice_again, play

# The syntax that SQLite has gained since 3.32.
NEWER = r"RETURNING|MATERIALIZED|STRICT|->|(RIGHT|FULL) .*JOIN|DROP COLUMN|DISTINCT FROM|sqlite_schema|^UPDATE.*FROM"


def test_no_statement_needs_more_than_the_lowest_version(tmp_path, monkeypatch):
    connect, statements, database = sqlite3.connect, [], str(tmp_path / "market.db")

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(statements.append)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 32_766)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    with Sandbox(database) as box:
        play(box)
        box.snapshot()
    with alice_again(database) as alice:
        alice.job(2).history()
    assert run(["backup", str(tmp_path / "copy"), "--db", database]) == run(["audit", database]) == 0

    assert any(sql.startswith("UPDATE market SET beat") for sql in statements)
    assert [sql for sql in statements if re.search(NEWER, sql)] == []


def test_an_older_version_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(Exception, match=r"needs 3\.32 or later"):
        Sandbox().close()
