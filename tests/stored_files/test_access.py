"""Attachments and files for schedules, later jobs, granted keys and removed members."""

import asyncio

import pytest

from piecework.cli.app import run
from piecework.protocol import instructions as i
from piecework.protocol.attachments import digest, pack
from piecework.protocol.errors import Refused
from piecework.protocol.limits import DAY, MINUTE
from piecework.protocol.queries import ListJobs
from tests.engine.rig import key
from tests.stored_files.served import content_of


async def granted(market, owner, name, *can):
    await market.send(owner, i.Grant(key(name).address, can))
    return await market.connect(name)


async def may_read(market, who, file, id, role):
    """The attachment and its file go together."""
    is_served = id in getattr(await who.read(ListJobs(ids=(id,), include=(role,))), role)
    if is_served:
        assert await market.content(who, file, id, role) == content_of(file)
    else:
        with pytest.raises(Refused, match="no such file"):
            await market.content(who, file, id, role)
    return is_served


async def test_a_schedules_payload_outlives_a_restore_and_goes_with_its_last_job(serve, database, tmp_path):
    first = await serve()
    await first.upload(first.carol, file := first.new_file())
    order = i.CreateSchedule("q", "often", "kind", 100, 1000, "* * * * *", payload_hash=digest(payload := pack(file)))
    await first.send(first.carol, order, payload)
    await first.sweep_after(2 * DAY)
    backup, database = str(tmp_path / "backup"), database if "://" in database else str(tmp_path / "new.db")
    for command in ["backup", backup, "--db", first.database], ["restore", backup, "--db", database]:
        assert await asyncio.to_thread(run, command) == 0

    market = await serve(database)
    await market.sweep_after(3 * DAY)
    node, blob = await market.connect("node"), market.blob_of(file)
    job = (await market.send(node, i.FireSchedule(key("carol").address, "often", market.clock.now_ms()))).job
    assert await asyncio.to_thread(run, ["audit", database]) == 0
    await market.send(market.carol, i.RemoveSchedule("often"))
    await market.sweep_after(DAY)
    await market.node.reload()
    assert await may_read(market, market.carol, file, job, "payloads")
    await market.cancel_and_close(job)
    await market.sweep_after(MINUTE)
    assert not market.has_blob(blob)


async def test_whoever_holds_or_judges_a_job_reads_the_results_that_it_comes_after(serve, database):
    market, ids = await serve(database), tuple(range(1, 1001))
    carol, wanda, walt, judge = market.carol, market.wanda, market.walt, await market.connect("operator")
    await market.upload(wanda, file := market.new_file())
    await carol.commit([i.CreateJob("q", "part", 1, DAY)] * 1000)
    await wanda.commit([i.RegisterWorker("q", 100_000, 1000), i.ClaimJob(queue="q", limit=1000)])
    result = pack(file)
    await wanda.commit([i.SubmitResult(id, digest(result)) for id in ids], [bytes(result)])
    await carol.commit(list(map(i.ApproveResult, ids)))
    await market.node.service().catch_up()
    merge = (await market.send(carol, i.CreateJob("q", "merge", 100, DAY, after=ids))).job
    await market.send(walt, i.RegisterWorker("q", 1000, 1))
    assert not await may_read(market, walt, file, 1, "results")

    await market.send(walt, i.ClaimJob(merge))
    await market.send(judge, i.RemoveMember(key("walt").address))
    await market.node.reload()
    page = await walt.read(ListJobs(ids=ids, include=("results",)))
    assert tuple(page.results) == tuple(job.id for job in page.jobs) == ids
    await market.upload(walt, merged := market.new_file())
    await market.send(walt, i.SubmitResult(merge, digest(answer := pack(merged))), answer)
    assert [await may_read(market, who, file, 1000, "results") for who in (walt, judge)] == [True, False]
    await market.send(carol, i.DisputeResult(merge))
    assert await may_read(market, judge, file, 1000, "results")
    await market.send(judge, i.ResolveDispute(merge, worker_wins=True))
    assert not await may_read(market, walt, file, 1000, "results")
    with pytest.raises(Refused, match="no job left to finish"):
        await market.upload(walt, market.new_file())


async def test_a_granted_key_sees_only_what_its_rights_need(market):
    keys = {can: await granted(market, market.carol, can, can) for can in ("post", "review", "read", "work", "rule")}
    keys["other"] = await granted(market, market.carol, "other", "post")
    keys["machine"] = await granted(market, market.wanda, "machine", "work")
    keys["her agent"] = await granted(market, market.wanda, "her agent", "post", "review")
    keys["judge"] = await granted(market, await market.connect("operator"), "judge", "rule")
    job = await market.post(payload := market.new_file(), keys["post"])
    await market.claim(job)
    await market.upload(keys["machine"], result := market.new_file())
    await market.send(keys["machine"], i.SubmitResult(job, digest(answer := pack(result))), answer)
    await market.send(market.carol, i.DisputeResult(job))

    for file, role in (payload, "payloads"), (result, "results"):
        readers = {name for name, who in keys.items() if await may_read(market, who, file, job, role)}
        assert readers == {"post", "review", "read", "machine", "judge"}
    with pytest.raises(Refused, match="right to post or to work"):
        await market.upload(keys["read"], market.new_file())
    await market.send(market.carol, i.Revoke(key("read").address))
    with pytest.raises(Refused, match="revoked"):
        await market.content(keys["read"], payload, job)


async def test_a_granted_key_finds_its_accounts_stored_idempotency_keys(market):
    order = i.CreateJob("q", "kind", 100, idempotency_key="once")
    first = await market.send(market.carol, order)
    await market.node.service().catch_up()
    again = await market.send(await granted(market, market.carol, "agent", "post"), order)
    assert (again.job, again.existing) == (first.job, True)


async def test_a_removed_arbiter_still_sees_its_disputes_and_nothing_else(market):
    await market.send(
        operator := await market.connect("operator"), i.CreateQueue("w", (key("walt").address,), min_stake=1)
    )
    other = await market.post(file := market.new_file())
    job = (await market.send(market.carol, i.CreateJob("w", "kind", 100))).job
    answer = [i.RegisterWorker("w", 1000, 1), i.ClaimJob(job), i.SubmitResult(job, digest(result := pack("result")))]
    await market.wanda.commit(answer, [result])
    await market.send(market.carol, i.DisputeResult(job))
    await market.send(operator, i.RemoveMember(key("walt").address))
    assert (await market.walt.read(ListJobs(states=("disputed",), include=("results",)))).results == {job: result}
    assert (await market.walt.read(ListJobs(ids=(other,)))).jobs == []
    assert not await may_read(market, market.walt, file, other, "payloads")
