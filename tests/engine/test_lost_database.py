"""Files and schemas that are deleted, moved or replaced. Nothing is acknowledged that a restart will not find."""

import os
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

import piecework
from piecework.protocol import instructions as i
from piecework.protocol.attachments import digest, pack
from piecework.protocol.errors import PieceworkError, Unavailable
from piecework.store import transfer
from tests.engine.rig import Rig, until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "market.db"


def files(path):
    return list(path.parent.glob(f"{path.name}*"))


def copy_as_after_a_kill(path, folder, *suffixes):
    folder.mkdir(exist_ok=True)
    for suffix in suffixes:
        # In another process, since closing a file drops this process's locks on it.
        subprocess.run(["cp", f"{path}{suffix}", folder], check=True)
    return str(folder / path.name)


async def burned(location):
    async with Rig(str(location)) as rig:
        return 3 * 10**6 - rig.engine.market.totals.supply


async def assert_stays_down(rig, caplog, complaint):
    with pytest.raises(Unavailable):
        await rig.send("carol", i.Burn(100))
    await until(lambda: rig.node.is_writer or complaint in caplog.text)
    assert not rig.node.is_writer


@pytest.mark.parametrize(
    "lose",
    [
        pytest.param(lambda path: [file.unlink() for file in files(path)], id="every file"),
        pytest.param(lambda path: path.unlink(), id="the main file"),
        pytest.param(lambda path: shutil.rmtree(path.parent), id="the folder"),
    ],
)
async def test_a_deleted_database_is_neither_written_to_nor_replaced(path, caplog, lose):
    async with Rig(str(path)) as rig:
        lose(path)
        await assert_stays_down(rig, caplog, "held a market, which is gone")
    with pytest.raises(PieceworkError, match="held a market, which is gone"):
        await burned(path)
    assert not path.exists()


@pytest.mark.parametrize("drop", ["DROP SCHEMA piecework_default CASCADE", "DROP DATABASE"])
async def test_a_dropped_market_is_not_replaced(postgres, caplog, drop):
    name = f"dropped_{len(drop)}"
    url = postgres.url.removesuffix("postgres") + name
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        async with Rig(url) as rig:
            if drop == "DROP DATABASE":
                admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
                admin.execute(f"CREATE DATABASE {name}")
            else:
                with psycopg.connect(url) as inside:
                    inside.execute(drop)
            await assert_stays_down(rig, caplog, "held a market, which is gone")
    with pytest.raises(PieceworkError, match="held a market, which is gone"):
        await burned(url)


@pytest.mark.parametrize("suffix", ["-wal", "-shm", ".lock"])
async def test_a_market_outlives_the_deletion_of_a_file_beside_it(path, tmp_path, suffix):
    async with Rig(str(path)) as rig:
        await rig.send("carol", i.Burn(1))
        envelope = rig.signed("carol", i.Burn(10))
        Path(f"{path}{suffix}").unlink()
        if suffix != "-wal":
            # No commit is lost with these, so they are looked for only at a heartbeat.
            rig.jump(2000)
        with pytest.raises(Unavailable):
            await rig.submit(envelope)
        await until(lambda: rig.node.is_writer)
        await rig.submit(envelope)
        assert await burned(copy_as_after_a_kill(path, tmp_path / "killed", "", "-wal")) == 11


async def test_a_wal_that_was_deleted_and_made_again_is_noticed_at_the_next_beat(path):
    async with Rig(str(path)) as rig:
        await rig.send("carol", i.Burn(1))
        Path(f"{path}-wal").unlink()
        Path(f"{path}-wal").touch()
        with pytest.raises(Unavailable):
            rig.wait(1000)
    assert await burned(path) == 1


async def test_a_database_that_is_moved_while_served_is_whole_and_can_be_put_back(path, tmp_path, caplog):
    async with Rig(str(path)) as rig:
        envelope = rig.signed("carol", i.Burn(1))
        first = await rig.submit(envelope)
        moved = path.rename(tmp_path / "moved.db")
        await assert_stays_down(rig, caplog, "which is gone")
        moved.rename(path)
        await until(lambda: rig.node.is_writer)
        assert (await rig.submit(envelope)).committed_at == first.committed_at


@pytest.mark.parametrize("replacement", ["another market", "an older copy"])
async def test_a_replaced_file_is_not_served_in_silence_nor_damaged(path, tmp_path, caplog, replacement):
    other = tmp_path / "other.db"
    async with Rig(str(path)) as rig:
        if replacement == "another market":
            await burned(other)
        else:
            transfer.backup(str(path), other)
        await rig.send("carol", i.Burn(1))
        other.replace(path)
        await assert_stays_down(rig, caplog, f"now holds {replacement}")
    assert await burned(path) == 0


async def test_nothing_is_acknowledged_into_a_file_that_was_overwritten(path, tmp_path):
    await burned(tmp_path / "other.db")
    async with Rig(str(path)) as rig:
        subprocess.run(["cp", tmp_path / "other.db", path], check=True)
        with pytest.raises(Unavailable):
            await rig.send("carol", i.Burn(1))


@pytest.mark.parametrize("megabytes", [0, 12], ids=["young", "after the WAL was merged"])
async def test_a_file_without_its_wal_is_refused(path, tmp_path, megabytes):
    async with Rig(str(path)) as rig:
        for payload in (pack(os.urandom(2**20)) for _ in range(megabytes)):
            await rig.send("carol", i.CreateJob("q", "k", 1, payload_hash=digest(payload)), attachments=[payload])
        await rig.send("carol", i.Burn(1))
        alone = copy_as_after_a_kill(path, tmp_path / "alone", "")
        with pytest.raises(PieceworkError, match="without its -wal"):
            await burned(alone)
        with pytest.raises(PieceworkError, match="without its -wal"):
            transfer.backup(alone, tmp_path / "backup")
        assert await burned(copy_as_after_a_kill(path, tmp_path / "alone", "-wal")) == 1
        assert Path(f"{path}-wal").stat().st_size < 6 * 2**20


async def test_a_file_that_a_kill_left_half_merged_is_refused_without_its_wal(path):
    await burned(path)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(PieceworkError, match="without its -wal"):
        await burned(path)


async def test_a_file_is_whole_alone_once_any_program_has_closed_it(path, tmp_path):
    async with Rig(str(path)) as rig:
        await rig.send("carol", i.Burn(1))
        killed = copy_as_after_a_kill(path, tmp_path / "killed", "", "-wal")
    with closing(sqlite3.connect(killed)) as other_program:
        other_program.execute("SELECT * FROM market")
    for closed in (path, Path(killed)):
        assert await burned(closed.rename(tmp_path / f"{closed.parent.name}.db")) == 1


async def test_a_kill_during_a_merge_leaves_a_market_that_opens(path, tmp_path):
    async with Rig(str(path)) as rig:
        await rig.send("carol", i.Burn(1))
        rig.engine.store.database.query("PRAGMA user_version = 1")
        killed = copy_as_after_a_kill(path, tmp_path / "killed", "", "-wal")
    transfer.backup(killed, tmp_path / "backup")
    assert await burned(killed) == 1


async def test_an_unmarked_file_whose_tables_were_all_in_its_wal_is_refused(path, tmp_path):
    path.parent.mkdir()
    with closing(sqlite3.connect(path, isolation_level=None)) as first_release:
        first_release.executescript("PRAGMA journal_mode = WAL; CREATE TABLE market (id)")
        alone = copy_as_after_a_kill(path, tmp_path / "alone", "")
    with pytest.raises(PieceworkError, match="without its -wal"):
        await burned(alone)


async def test_a_wal_that_was_left_behind_is_kept(path, tmp_path):
    async with Rig(str(path)) as rig:
        await rig.send("carol", i.Burn(1))
        left = copy_as_after_a_kill(path, tmp_path / "left", "-wal")
        with pytest.raises(PieceworkError, match="Put that back"):
            await burned(left)
        assert await burned(copy_as_after_a_kill(path, tmp_path / "left", "")) == 1


def test_a_server_says_how_to_start_afresh(site):
    server = site.serve()
    with site.connect(patience=1) as market:
        for file in files(site.home / "market.db"):
            file.unlink()
        with pytest.raises(PieceworkError):
            market.burn(1)
    server.destroy()
    refusal = site.run("serve", "--port", 0, expect=1, timeout=30).stderr
    Path(re.search(r"delete (\S+) and start again", refusal)[1]).unlink()
    site.serve(port=server.port)
    with site.connect() as market:
        assert market.balance() == 1000


def test_a_market_in_process_says_that_its_database_is_gone(path):
    with piecework.connect(path, patience=2) as market:
        shutil.rmtree(path.parent)
        with pytest.raises(PieceworkError, match="held a market, which is gone"):
            market.burn(1)
    with pytest.raises(PieceworkError, match="held a market, which is gone"):
        piecework.connect(path)
