"""Who sees what, by every route to an attachment, on a private market and on a public one."""

import asyncio
import base64

import msgspec

from piecework.engine.engine import Settings
from piecework.engine.node import Node
from piecework.local.home import load_key
from piecework.protocol.attachments import digest, pack
from piecework.protocol.instructions import CreateJob
from piecework.protocol.transactions import sign
from tests.server.client import ROLES, answer_on, attachment, b64, content, sha256


def logged(market, after):
    """The entries after a position, as any member can read them."""
    entries = market.arbiter.read("log", after=after)["entries"]
    return [(base64.b64decode(entry["body"]), base64.b64decode(entry["history"])) for entry in entries]


class Scene:
    """Every party, and all that each of them can get hold of."""

    def __init__(self, market, *workers):
        self.market = market
        self.start = market.position()
        self.parties = {name: market.worker() for name in workers} | {
            "creator": market.creator,
            "arbiter": market.arbiter,
            "operator": market.operator,
            "member": market.member(),
            "stranger": market.creator.stranger(),
            "anonymous": market.anonymous,
        }
        self.jobs, self.tasks = [], []

    def __getitem__(self, name):
        return self.parties[name]

    def expect(self, **readers_by_secret):
        """Lists and the stream give each secret to exactly these parties, and no other route to any more."""
        expected = {(secret, name) for secret, names in readers_by_secret.items() for name in names.split()}
        queue = self.market.queue
        assert self._seen([("jobs", {"queue": queue}), ("tasks", {"queue": queue})]) == expected
        assert self._seen([("jobs", {"ids": self.jobs or [0]}), ("tasks", {"ids": self.tasks or [0]})]) == expected
        streamed = self._seen([("changes", {"queue": queue, "after": self.start})])
        is_live = all(job["state"] != "completed" for job in self["creator"].read("jobs", queue=queue)["jobs"])
        assert streamed == expected if is_live else streamed <= expected
        assert self._seen_in_replays() <= expected

    def _seen(self, reads):
        return {
            (secret, name)
            for name, party in self.parties.items()
            for what, params in reads
            for secret in _secrets(party.get(what, include=ROLES, **params).body)
        }

    def _seen_in_replays(self):
        claims = [
            {"message": b64(message), "signature": b64(signature)}
            for body, _ in logged(self.market, self.start)
            for message, signature, outcomes in msgspec.msgpack.decode(body)["transactions"]
            if any("job" in outcome or "jobs" in outcome for outcome in outcomes)
        ]
        return {
            (secret, name)
            for name, party in self.parties.items()
            for sent in claims
            for secret in _secrets(party.post(sent).ok())
        }


def _secrets(reply):
    return [content(served) for role in ROLES for served in reply.get(role, {}).values()]


def test_a_job_from_posting_to_closing(either_market):
    market = either_market
    scene = Scene(market, "first", "second")
    job = market.post("payload")
    scene.jobs = [job]
    scene.expect(payload="creator")

    assert _secrets(scene["first"].commit(market.claim())) == ["payload"]
    scene.expect(payload="creator first")

    scene["first"].do("fail_job", job=job, reason_hash=attachment("error"))
    scene.expect(payload="creator", error="creator first")

    scene["second"].do("claim_job", job=job)
    scene["second"].do("submit_result", job=job, hash=attachment("result"))
    scene.expect(payload="creator second", error="creator first", result="creator second")

    market.creator.do("dispute_result", job=job, reason_hash=attachment("reason"))
    involved = "creator second arbiter"
    scene.expect(payload=involved, error="creator first arbiter", result=involved, reason=involved)

    market.arbiter.do("resolve_dispute", job=job, worker_wins=True)
    scene.expect(payload=involved, error="creator first arbiter", result=involved, reason=involved)

    market.creator.do("close_job", job=job)
    scene.expect()


def seat(market, scene, task, *bidders):
    scene.jobs = [scene[name].do("place_bid", task=task, price="100")["job"] for name in bidders]
    market.creator.do("close_bidding", task=task)
    return scene.jobs


def open_bidding(market, scene):
    fields = {"queue": market.queue, "kind": "k", "price": "100", "bidding_ms": 3_600_000}
    task = market.creator.do("create_task", payload_hash=attachment("payload"), **fields)["task"]
    scene.tasks = [task]
    scene.expect(payload="creator")
    market.creator.do("open_bidding", task=task)
    return task


def test_a_task_from_bidding_to_a_dispute(either_market):
    market = either_market
    scene = Scene(market, "one", "two", "idle", "barred", "left")
    market.operator.do("set_access", queue=market.queue, worker=scene["barred"].address, allowed=False)
    scene["left"].do("deregister_worker", queue=market.queue)
    task = open_bidding(market, scene)
    scene.expect(payload="creator one two idle")

    first, second = seat(market, scene, task, "one", "two")
    scene["one"].do("submit_result", job=first, hash=attachment("yes"))
    scene.expect(payload="creator one two", yes="creator one")

    scene["two"].do("submit_result", job=second, hash=attachment("no"))
    market.creator.do("dispute_result", job=second)
    scene.expect(payload="creator one two arbiter", yes="creator one arbiter", no="creator two arbiter")


def test_a_worker_without_access_reads_only_the_payloads_that_it_holds(either_market):
    market = either_market
    scene = Scene(market, "worker")
    scene.jobs = done, _ = [market.post("done"), market.post("held")]
    scene["worker"].commit(market.claim(limit=2))
    scene["worker"].do("submit_result", job=done, hash=attachment("result"))
    market.creator.do("approve_result", job=done)
    scene.expect(done="creator worker", held="creator worker", result="creator worker")

    market.operator.do("set_access", queue=market.queue, worker=scene["worker"].address, allowed=False)
    scene.expect(done="creator", held="creator worker", result="creator worker")
    scene["worker"].do("fail_job", job=scene.jobs[1])


def test_records_and_the_log_are_for_members_unless_the_market_is_public(either_market):
    market = either_market
    job, worker, stranger = market.post(), market.worker(), market.creator.stranger()
    is_public = market.anonymous.read("market")["public"]
    reads = {
        "fate": {"id": "0" * 64},
        "balance": {"address": market.creator.address},
        "takers": {"queue": market.queue, "kind": "k", "reward": 1},
        "changes": {"after": market.position()},
        "history": {"job": job},
        "log": {"limit": 1},
        "why": {"job": job},
        "events": {"address": worker.address, "about": "losses"},
    } | {what: {} for what in ("queues", "workers", "ledger", "jobs", "tasks", "presence", "members", "grants")}
    reads |= {what: {} for what in ("kinds", "schedules", "runs", "report")}
    # These have tests of their own, since being a member is not enough for them, or not needed.
    others = ["market", "head", "transactions", "heartbeat", "run", "news", "files/{sha256}"]
    assert {f"/v1/{what}" for what in [*reads, *others]} == set(
        answer_on(market.anonymous.start("GET", "/openapi.json")).ok()["paths"]
    )
    for what, params in reads.items():
        statuses = [party.get(what, **params).status for party in (worker, stranger, market.anonymous)]
        assert statuses == ([200, 200, 200] if is_public else [200, 403, 401]), what
    assert stranger.wallet() == 0
    market.anonymous.read("head")

    claim = worker.sign(market.claim())
    assert worker.post(claim).ok()["jobs"]
    assert stranger.post(claim).ok()["jobs"] == market.anonymous.post(claim).ok()["jobs"] == []
    worker.do("fail_job", job=job)


def test_a_bidder_can_neither_guess_nor_reuse_a_rivals_yes_or_no(market):
    scene = Scene(market, "honest", "copier")
    theirs, mine = seat(market, scene, open_bidding(market, scene), "honest", "copier")
    honest, copier = scene["honest"], scene["copier"]
    result = pack(True)
    honest.do("submit_result", job=theirs, hash=result)
    scene.expect(payload="creator honest copier", true="creator honest")

    hash = copier.job(theirs)["result_hash"]
    assert hash == sha256(result) != sha256(pack(True))
    salt = result[:16]
    assert not any(salt in part for entry in logged(market, scene.start) for part in entry)
    history = copier.get("history", task=scene.tasks[0]).ok()
    assert b64(salt[:15]) not in str(history)

    copy = {"op": "submit_result", "job": mine, "hash": hash}
    for guesses in ([], [pack(True), pack(False)]):
        assert copier.post(copier.sign(copy, attachments=guesses)).refusal == (400, "invalid")
    assert copier.job(mine)["state"] == "claimed"
    copier.do("fail_job", job=mine)


async def test_an_attachment_serves_only_the_transaction_that_carries_it(tmp_path):
    """Two transactions of one commit cannot be arranged over a socket, so this one talks to the engine."""
    node = Node(str(tmp_path / "market.db"), Settings())
    await node.start()
    try:
        engine, key, payload = node.service().engine, load_key("default"), pack(True)
        order = CreateJob("default", "k", 1, payload_hash=digest(payload))
        carrier, copier = (sign(key, engine.market.genesis.id, engine.clock.now_ms() + 200_000, [order]) for _ in "ab")
        carrier.attachments = [payload]
        carried, copied = await asyncio.gather(engine.submit(carrier), engine.submit(copier), return_exceptions=True)
    finally:
        await node.close()
    assert carried[1].outcomes[0].job == 1
    assert copied.code == "invalid"
