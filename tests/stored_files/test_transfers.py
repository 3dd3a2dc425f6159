import asyncio
import os

import pytest

from piecework.client.connection import Connection
from piecework.engine import file_service
from piecework.protocol.attachments import FileRef, WrongHash, digest, pack
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.file_requests import PutFile
from piecework.protocol.instructions import CreateJob, CreateTask, OpenBidding, RegisterWorker
from piecework.protocol.limits import MIB
from piecework.server import bodies, connections
from tests.engine.rig import until
from tests.stored_files.served import content_of
from tests.support.relay import Relay


async def refusal(call):
    with pytest.raises(Refused) as refused:
        await call
    return refused.value.code


async def test_a_market_in_process_moves_files_too(tmp_path, market):
    file, me = market.new_file(3 * MIB), await Connection.open(tmp_path / "other.db")
    try:
        await market.upload(me, file)
        order = CreateJob("default", "kind", 100, 60_000, payload_hash=digest(payload := pack(file)))
        job = (await market.send(me, order, payload)).job
        assert await market.content(me, file, job) == content_of(file)
    finally:
        await me.close()


async def test_only_those_who_see_the_attachment_get_the_file(market):
    payload, result = market.new_file(), market.new_file()
    job = await market.post(payload)
    assert await refusal(market.content(market.wanda, payload, job)) == "not_found"
    await market.answer(job, result)
    assert await market.content(market.wanda, payload, job) == content_of(payload)
    assert await market.content(market.carol, result, job, "results") == content_of(result)
    own = await market.post(market.new_file(), market.walt)
    for file, id, role in [(payload, job, "payloads"), (result, job, "results"), (payload, own, "payloads")]:
        assert await refusal(market.content(market.walt, file, id, role)) == "not_found"
    stranger = await market.connect("stranger")
    assert await refusal(market.content(stranger, payload, job)) == "not_allowed"
    assert await refusal(market.upload(stranger, payload)) == "not_allowed"
    assert not list(market.folder.glob(".*.part"))


async def test_a_bidder_gets_the_files_of_a_task(market):
    await market.upload(market.carol, file := market.new_file())
    order = CreateTask("q", "kind", 100, payload_hash=digest(payload := pack(file)))
    task = (await market.send(market.carol, order, payload)).task
    await market.send(market.carol, OpenBidding(task))
    assert await refusal(market.content(market.wanda, file, task, "task_payloads")) == "not_found"
    await market.send(market.wanda, RegisterWorker("q", 1000, 100))
    assert await market.content(market.wanda, file, task, "task_payloads") == content_of(file)


async def test_knowing_a_hash_neither_reveals_a_file_nor_gives_it(market):
    await market.post(file := market.new_file())
    position = market.carol.position
    assert not await market.walt.files.is_stored(file.ref)
    assert await refusal(market.name_in_job(file, market.walt)) == "not_found"
    assert market.node.service().engine.writer.position == position
    assert await market.upload(market.walt, file) == file.size


async def test_a_file_is_sent_once(market):
    file = market.new_file(MIB)
    assert sum(await asyncio.gather(*(market.upload(market.carol, file) for _ in range(20)))) == MIB
    assert await market.upload(await market.connect("carol"), file) == 0
    await market.claim(await market.name_in_job(file))
    assert await market.upload(market.wanda, file) == 0
    assert await market.content(market.wanda, file, await market.name_in_job(file, market.wanda)) == content_of(file)


async def test_two_processes_of_one_key_send_and_fetch_the_same_file_together(market):
    file, both = market.new_file(20 * MIB), [market.carol, await market.connect("carol")]
    await asyncio.gather(*(market.upload(who, file) for who in both))
    job = await market.name_in_job(file)
    assert await asyncio.gather(*(market.content(who, file, job) for who in both)) == [content_of(file)] * 2


async def test_transfers_go_on_after_dropped_connections_and_a_restart(market):
    file = market.new_file(8 * MIB)
    with Relay(market.port, up_bytes_per_s=16e6, down_bytes_per_s=16e6) as relay:
        far = await market.connect("carol", relay.url)

        async def disturbed(transfer, direction):
            running = asyncio.create_task(transfer)
            await until(lambda: direction.bytes > 2 * MIB)
            relay.drop()
            await until(lambda: direction.bytes > 5 * MIB)
            await market.node.reload()
            return await running

        await disturbed(market.upload(far, file), relay.up)
        job = await market.name_in_job(file)
        assert await disturbed(market.content(far, file, job), relay.down) == content_of(file)
        assert max(relay.up.bytes, relay.down.bytes) < 13 * MIB


@pytest.mark.parametrize("is_spoiled", [False, True])
async def test_a_cancelled_download_is_resumed_and_a_spoiled_one_fetched_again(market, is_spoiled):
    job, moved = await market.post(file := market.new_file(8 * MIB)), []
    to = market.folder / "copy"

    def cancel_halfway(size):
        moved.append(size)
        if sum(moved) > 4 * MIB:
            first.cancel()

    first = asyncio.create_task(market.carol.files.download(file.ref, "payloads", job, to, cancel_halfway))
    await asyncio.wait([first])
    (draft,) = market.folder.glob(".*.part")
    assert not to.exists()
    if is_spoiled:
        with draft.open("r+b") as spoiled:
            spoiled.write(b"\0" * 100)
    moved.clear()
    await market.carol.files.download(file.ref, "payloads", job, to, moved.append)
    assert (to.read_bytes(), draft.exists()) == (content_of(file), False)
    assert (sum(moved) > file.size) == is_spoiled


async def test_content_that_does_not_match_is_never_stored(market):
    file, other = market.new_file(), market.new_file()
    with pytest.raises(Refused, match="does not match its hash"):
        await market.carol.files.upload(file.ref, market.folder / other.name)
    with pytest.raises(PieceworkError, match="changed while"):
        await market.carol.files.upload(FileRef(file.ref.sha256, 101), market.folder / file.name)

    async def too_much():
        yield content_of(file) + b"more"

    assert await refusal(market.carol.transfer(PutFile(file.ref, 0, 104, too_much))) == "invalid"
    assert await refusal(market.name_in_job(file)) == "not_found"
    assert await market.content(market.carol, file, await market.post(file)) == content_of(file)


async def test_a_damaged_or_lost_file_is_noticed_and_an_upload_mends_it(market):
    job = await market.post(file := market.new_file())
    stored = market.folder / "market.db-files" / market.blob_of(file)
    stored.write_bytes(os.urandom(100))
    with pytest.raises(WrongHash):
        await market.content(market.carol, file, job)
    stored.unlink()
    with pytest.raises(Refused, match="has lost this file"):
        await market.content(market.carol, file, job)
    await market.upload(market.carol, file)
    assert await market.content(market.carol, file, job) == content_of(file)


async def test_storing_may_outlast_any_request(market, monkeypatch):
    monkeypatch.setattr(file_service, "_ANSWER_WITHIN_S", 0)
    job = await market.post(file := market.new_file(MIB))
    assert await market.content(market.carol, file, job) == content_of(file)


async def test_a_slow_reader_is_not_cut_off(market, monkeypatch):
    """Within the limit it takes less than the server's socket must lose before it accepts more."""
    job = await market.post(file := market.new_file(16 * MIB))
    for module in (connections, bodies):
        monkeypatch.setattr(module, "STALL_S", 1)
    with Relay(market.port, down_bytes_per_s=400_000) as relay:
        far, requests, transfer = await market.connect("carol", relay.url), [], Connection.transfer
        monkeypatch.setattr(Connection, "transfer", lambda *given: requests.append(1) or transfer(*given))
        fetching = asyncio.create_task(market.content(far, file, job))
        await until(lambda: relay.down.bytes > 1_000_000)
        relay.down.bytes_per_s = None
        assert (await fetching, len(requests)) == (content_of(file), 1)
