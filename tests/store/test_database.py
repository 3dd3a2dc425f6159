import itertools
import sqlite3
import stat
import threading
import time
from contextlib import closing

import psycopg
import pytest

from piecework.protocol.delta import Delta
from piecework.protocol.log import StoredEntry
from piecework.protocol.records import Totals
from piecework.store import postgres as postgres_module
from piecework.store import schema
from piecework.store.database import FormatError, StoreError, Write
from piecework.store.store import Beat, Pending, Store
from tests.support.processes import eventually, free_port


def keys(*ids):
    write = Write()
    write.insert(schema.KEYS, [(b"%d" % id, id) for id in ids])
    return write


@pytest.mark.parametrize("rows", [3, 2000])
def test_a_write_is_all_or_nothing(store, rows):
    write = keys(*range(rows))
    write.insert(schema.PENDING, [(1, b""), (1, b"again")])
    with pytest.raises(StoreError):
        store.database.write(write)
    assert store.database.query("SELECT count(*) FROM idempotency_keys") == [(0,)]
    store.database.write(keys(*range(rows)))
    assert len(store.database.find(schema.KEYS, [b"%d" % id for id in range(rows)])) == rows


@pytest.mark.parametrize("repeats", [1, 10_000])
def test_the_log_takes_one_entry_for_each_position(store, repeats):
    first, second = (StoredEntry(1, 0, bytes(32), body * repeats, b"") for body in (b"first", b"second"))
    with store.appending(first, Pending(Delta(Totals(0)), []), {}, Write()):
        pass
    with (
        pytest.raises(StoreError),
        store.appending(second, Pending(Delta(Totals(0)), []), {"payloads": {1: b"stray"}}, Write()),
    ):
        pass
    assert (store.log.page(0, 10), store.attachments["payloads"].read([1])) == ([first], {})


def test_a_read_transaction_sees_one_moment(store):
    with closing(store.database.another()) as reader, reader.read_transaction():
        assert reader.query("SELECT id FROM idempotency_keys") == []
        store.database.write(keys(1))
        assert reader.query("SELECT id FROM idempotency_keys") == []


def test_one_connection_has_the_lease_until_it_closes(store, database):
    with closing(Store.open(database)) as first:
        assert first.database.try_lease()
        assert not store.database.try_lease()
    eventually(store.database.try_lease)


def test_a_newer_format_is_refused(store, database):
    write = Write()
    write.execute("UPDATE market SET format = format + 1")
    store.database.write(write)
    with pytest.raises(FormatError, match=f"has format {schema.FORMAT_VERSION + 1}.*Upgrade Piecework"):
        Store.open(database, create=True)


def test_a_reader_does_not_make_a_market(database):
    with pytest.raises(FormatError, match="there is no"):
        Store.open(database)


def test_a_foreign_file_is_refused_and_left_alone(tmp_path):
    text, other = tmp_path / "notes.txt", tmp_path / "other.db"
    text.write_text("Not a database. " * 100)
    with closing(sqlite3.connect(other)) as connection:
        connection.execute("CREATE TABLE birds (name)")
    lookalike = tmp_path / "lookalike.db"
    with closing(sqlite3.connect(lookalike)) as connection:
        connection.execute("CREATE TABLE market (town)")
    for path, complaint in ((text, "not a SQLite"), (other, "another program's"), (lookalike, "another program's")):
        before = path.read_bytes()
        with pytest.raises(FormatError, match=complaint):
            Store.open(str(path), create=True)
        assert path.read_bytes() == before


def test_a_long_read_neither_stops_the_wal_from_being_merged_nor_makes_commits_unsynced(tmp_path):
    with closing(Store.open(str(tmp_path / "market.db"), create=True)) as store:
        store.prepare()
        positions = itertools.count()

        def write_12_mib():
            for position in itertools.islice(positions, 12):
                write = Write()
                write.insert(schema.PENDING, [(position, bytes(2**20))])
                store.database.write(write)

        with closing(store.database.another()) as reader, reader.read_transaction():
            reader.query("SELECT id FROM market")
            write_12_mib()
        write_12_mib()
        assert (tmp_path / "market.db").stat().st_size > 20 * 2**20
        assert store.database.query("PRAGMA synchronous") == [(2,)]


def test_other_users_cannot_read_a_sqlite_market(tmp_path):
    with closing(Store.open(str(tmp_path / "market.db"), create=True)) as store:
        store.prepare()
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("market.db*")} == {0o600}


@pytest.mark.parametrize("rest", ["/db", "/db?nonsense=1", "/db?market=No-Good"])
def test_an_error_does_not_show_the_password(rest):
    with pytest.raises((StoreError, FormatError)) as raised:
        Store.open(f"postgresql://user:sesame@127.0.0.1:{free_port()}{rest}")
    assert "sesame" not in str(raised.value)


@pytest.fixture
def rivals(postgres, monkeypatch):
    """A writer with the lease, and a standby with little patience. Their role has only what a deployment needs."""
    monkeypatch.setattr(postgres_module, "SILENCE_S", 0.3)
    url = postgres.new_market()
    role = f"plain_{url.rpartition('=')[2]}"
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN; GRANT CREATE ON DATABASE postgres TO {role}")
    url = url.replace("piecework@", f"{role}@")
    with closing(Store.open(url, create=True)) as writer, closing(Store.open(url, create=True)) as standby:
        assert writer.database.try_lease()
        writer.prepare()
        yield writer, standby


def test_a_silent_writer_is_deposed_and_can_write_nothing(rivals):
    writer, standby = rivals
    eventually(standby.database.try_lease)
    with pytest.raises(StoreError):
        writer.database.write(keys(1))
    assert standby.database.query("SELECT id FROM idempotency_keys") == []


def test_a_writer_that_waits_for_the_database_is_not_deposed(rivals, postgres):
    writer, standby = rivals
    ((name,),) = writer.database.query("SELECT current_schema()::text")
    writing = threading.Thread(target=writer.database.write, args=[keys(1)])
    with psycopg.connect(postgres.url) as obstacle:
        obstacle.execute(f"LOCK TABLE {name}.idempotency_keys")
        writing.start()
        eventually(lambda: standby.database.query("SELECT 1 FROM pg_locks WHERE NOT granted"))
        for _ in range(8):
            assert not standby.database.try_lease()
            time.sleep(0.1)
    writing.join()
    writer.write_beat(Beat(1, ""))
    assert standby.database.query("SELECT id FROM idempotency_keys") == [(1,)]
