"""How long files stay, whom they count against, and where they are kept."""

import asyncio
import shutil
import sqlite3
from contextlib import closing

import pytest

from piecework.cli.app import run
from piecework.protocol.errors import Refused
from piecework.protocol.file_requests import PutFile
from piecework.protocol.instructions import ApproveResult, CloseJob
from piecework.protocol.limits import DAY, HOUR, MIB, MINUTE
from piecework.store.database import FormatError
from tests.engine.rig import key
from tests.stored_files.served import content_of

# moto's server leaves its sockets to the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(params=["folder", "postgres", "bucket"])
def place(request, tmp_path):
    """A new database, and the options that say where its files go."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_market(), {}
    return str(tmp_path / "new.db"), {"files": request.getfixturevalue("bucket")} if request.param == "bucket" else {}


async def command(*words):
    return await asyncio.to_thread(run, list(map(str, words)))


async def test_a_file_goes_with_the_last_job_that_names_it(serve, place):
    market = await serve(place[0], **place[1])
    file, empty = market.new_file(9 * MIB), market.new_file(0)
    first, last, of_empty = await market.post(file), await market.post(file), await market.post(empty)
    blob = market.blob_of(file)
    await market.cancel_and_close(first)
    await market.sweep_after(2 * DAY)
    await market.node.reload()
    assert await market.content(market.carol, file, last) == content_of(file)
    assert await market.content(market.carol, empty, of_empty) == b""
    await market.cancel_and_close(last)
    with pytest.raises(Refused):
        await market.content(market.carol, file, last)
    await market.sweep_after(MINUTE)
    assert not market.has_blob(blob)
    assert [record.size for record in market.ledger.each()] == [0]


async def test_a_file_that_two_accounts_share_stays_for_either(market):
    job = await market.post(file := market.new_file(MIB))
    await market.answer(job, file)
    kept, blob = await market.name_in_job(file, market.wanda), market.blob_of(file)
    await market.carol.commit([ApproveResult(job), CloseJob(job)])
    await market.sweep_after(2 * DAY)
    assert [(record.owner, record.blob) for record in market.ledger.each()] == [(key("wanda").address, blob)]
    assert await market.content(market.wanda, file, kept) == content_of(file)


async def test_abandoned_uploads_are_swept(market):
    whole, half = market.new_file(), market.new_file()
    await market.upload(market.carol, whole)

    async def body():
        yield content_of(half)[:50]

    await market.carol.transfer(PutFile(half.ref, 0, 50, body))

    def sizes():
        return sorted(path.stat().st_size for path in (market.folder / "market.db-files").glob("*/*"))

    await market.sweep_after(DAY - 1)
    assert sizes() == [50, 100]
    await market.sweep_after(1)
    assert (sizes(), market.ledger.charged.total()) == ([], 0)


async def test_a_quota_counts_only_what_is_needed(serve):
    market = await serve(file_quota=2 * MIB)
    job = await market.post(market.new_file(MIB))
    await market.upload(market.carol, market.new_file(MIB))
    await market.node.reload()
    with pytest.raises(Refused, match="take 2,097,152 of its 2,097,152 bytes"):
        await market.post(market.new_file(1))
    await market.post(market.new_file(MIB), market.walt)
    await market.cancel_and_close(job)
    await market.post(market.new_file(MIB))
    await market.sweep_after(HOUR)
    await market.post(market.new_file(MIB))
    with pytest.raises(Refused, match="does not fit"):
        await market.post(market.new_file(1))


async def test_results_fill_the_quota_of_the_creator_who_leaves_them_there(serve):
    market = await serve(file_quota=3 * MIB)
    shared, carol, wanda = market.new_file(MIB), key("carol").address, key("wanda").address
    jobs = [await market.post(shared) for _ in range(3)]
    for job in jobs:
        await market.answer(job, market.new_file(MIB))
    await market.node.reload()
    assert market.ledger.charged == {carol: 3 * MIB, wanda: MIB}
    await market.carol.commit([instruction(job) for instruction in (ApproveResult, CloseJob) for job in jobs])
    await market.sweep_after(MINUTE)
    assert market.ledger.charged.total() == 0


async def test_a_backup_is_one_file_that_restores_anywhere(serve, market, place, tmp_path):
    files = [market.new_file(size) for size in (0, 9 * MIB)]
    jobs = [await market.post(file) for file in files]
    await market.upload(market.carol, market.new_file())
    backup, (database, options) = tmp_path / "backup", place
    assert await command("backup", backup, "--db", market.database) == 0
    shutil.rmtree(tmp_path / "market.db-files")
    assert await command("audit", backup) == 0
    assert await command("restore", backup, "--db", database, *(f"--files={url}" for url in options.values())) == 0
    restored = await serve(database)
    assert len(list(restored.ledger.each())) == 2
    assert await command("backup", tmp_path / "again", "--db", database) == 0
    for source in (database, tmp_path / "again"):
        assert await command("audit", source) == 0
    for file, job in zip(files, jobs, strict=True):
        assert await restored.content(restored.carol, file, job) == content_of(file)


async def test_nothing_is_deleted_under_a_backup(market):
    await market.cancel_and_close(await market.post(file := market.new_file()))
    blob = market.blob_of(file)
    with market.node.files().blobs.kept(market.carol.genesis.id):
        await market.sweep_after(MINUTE)
        assert market.has_blob(blob)
    await market.sweep_after(0)
    assert not market.has_blob(blob)


async def test_an_audit_and_a_backup_report_damage(market, tmp_path, capsys):
    await market.post(file := market.new_file())
    stored = tmp_path / "market.db-files" / market.blob_of(file)
    stored.write_bytes(bytes(100))
    assert await command("audit", market.database) == 1
    assert "does not match its hash" in capsys.readouterr().err
    stored.unlink()
    assert await command("backup", tmp_path / "backup", "--db", market.database) == 1
    assert "lacks 1 of the stored files" in capsys.readouterr().err
    assert await command("audit", tmp_path / "backup") == 1
    assert "is missing" in capsys.readouterr().err


async def test_a_backup_does_not_choose_where_a_file_is_written(market, tmp_path):
    await market.post(market.new_file())
    await command("backup", tmp_path / "backup", "--db", market.database)
    with closing(sqlite3.connect(tmp_path / "backup")) as backup, backup:
        for table in ("files", "file_contents"):
            backup.execute(f"UPDATE {table} SET blob = '../escaped' WHERE blob LIKE '%/%'")
    assert await command("restore", tmp_path / "backup", "--db", tmp_path / "new.db") == 1
    assert not (tmp_path / "escaped").exists()


async def test_a_market_is_not_served_without_its_files_and_remembers_where_they_are(serve, market, tmp_path):
    job = await market.post(file := market.new_file())
    await market.__aexit__()
    moved = shutil.move(tmp_path / "market.db-files", tmp_path / "moved")
    for options in ({}, {"files": str(tmp_path / "elsewhere")}):
        with pytest.raises(FormatError, match="files are not in"):
            await serve(**options)
    for options in ({"files": str(moved)}, {}):
        again = await serve(**options)
        assert await again.content(again.carol, file, job) == content_of(file)
        await again.__aexit__()


async def test_a_second_node_finds_the_bucket_by_itself(serve, postgres, bucket):
    first = await serve(database := postgres.new_market(), files=bucket)
    job = await first.post(file := first.new_file())
    await first.__aexit__()
    second = await serve(database)
    assert await second.content(second.carol, file, job) == content_of(file)
