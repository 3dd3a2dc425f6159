"""A small market with jobs and tasks in every state, and ways to tamper with its database."""

import json
from contextlib import closing, contextmanager
from hashlib import sha256

import msgspec

import piecework
from piecework.engine.embedded import Embedded
from piecework.engine.engine import Settings
from piecework.engine.node import Node
from piecework.local.atomic import write_file
from piecework.local.home import private_folder
from piecework.protocol.attachments import digest, pack
from piecework.protocol.instructions import CreateSchedule, FailJob, RotateKey
from piecework.protocol.log import Entry, StoredEntry, entry_hash
from piecework.protocol.queries import ReportRun
from piecework.protocol.transactions import sign
from piecework.store import schema
from piecework.store.database import Write
from piecework.store.log import log_row
from piecework.store.store import Store
from piecework.testing import Sandbox
from tests.support.answers import answer


def play(box):
    operator, alice = box.client("operator"), box.client("alice")
    judge = box.client("judge").address
    operator.send("create_queue", queue="default", arbiters=[judge], fee_bps=100, dispute_bond_bps=1000)
    for name in ("alice", "bob", "carol"):
        operator.mint(box.client(name).address, 100)
    for name in ("bob", "carol"):
        box.client(name).send("register_worker", queue="default", stake=20_000_000, max_active=10)

    jobs = [alice.post("echo", {"n": n}, reward="0.1", timeout=60, idempotency_key=f"job {n}") for n in range(9)]
    slashed, paid, closed, submitted, disputed, given_back, claimed, cancelled, _ = jobs
    box.client("bob").send("claim_job", job=slashed.id)
    box.advance(ms=60_001)
    box.client("carol").send("reclaim_expired", job=slashed.id)
    for job in (paid, closed, submitted, disputed, given_back, claimed):
        box.client("bob").send("claim_job", job=job.id)
    for job in (paid, closed, submitted, disputed):
        answer(box.client("bob"), job.id, f"result {job.id}")
    answer(box.client("bob"), given_back.id, "out of memory", FailJob)
    paid.approve()
    closed.approve()
    box.checkpoint()
    closed.close()
    disputed.dispute("wrong")
    cancelled.cancel()

    won, bidding = (alice.auction("echo", b"\x00scene", price="1", seats=2) for _ in range(2))
    for task in (won, bidding):
        box.client("carol").send("place_bid", task=task.id, price=500_000)
    won.close_bidding()
    answer(box.client("carol"), won.jobs[0].id, [1, 2])
    alice.transfer(judge, "1.5")
    alice.burn("0.5", "cash")


def choose_workers(box):
    """After `play`: a block, two creators that have had turns, and a newcomer with one result out of one."""
    alice, bob, carol = map(box.client, ("alice", "bob", "carol"))
    job = {"queue": "default", "kind": "picky", "reward": 1}
    alice.send("set_block", worker=carol.address, blocked=True)
    for creator in (alice, alice, carol, carol):
        creator.send("create_job", **job, workers=[bob.address], exclude=[alice.address], newcomer_limit=1)
    answer(bob, *bob.send("claim_job", queue="default", kinds=["picky"])["jobs"], "result")


def use_the_rest(box, folder):
    """After `choose_workers`: each other kind of record and row that format 3 added. The keys are replaced last."""
    operator, alice, bob = map(box.client, ("operator", "alice", "bob"))
    operator.send("name_member", member=alice.address, name="alice")
    operator.send("remove_member", member=box.key("carol").address)
    alice.send("publish_kind", kind="echo", description="Says it again.")
    for name in ("agent", "leaked"):
        alice.send("grant", key=box.key(name).address, can=["post"], cap=5_000_000)
    alice.send("revoke", key=box.key("leaked").address)
    (folder / "input.txt").write_text("a stored file")
    with_file = box.client("agent").post("read", piecework.File(folder / "input.txt"), reward="0.1")
    alice.send("create_job", queue="default", kind="merge", reward=1, after=[2, with_file.id])

    payload = pack("every night")
    order = CreateSchedule("default", "nightly", "report", 10, 100, "0 3 * * *", payload_hash=digest(payload))
    engine = box._market.node.service().engine
    envelope = sign(box.key("alice"), alice.genesis.id, box.now + 1000, [order])
    envelope.attachments = [payload]
    box.run(engine.submit(envelope))
    operator.send("create_queue", queue="brief", arbiters=[bob.address], close_after_ms=60_000)
    alice.send("cancel_job", job=alice.send("create_job", queue="brief", kind="echo", reward=1)["job"])
    alice.send("close_task", task=alice.send("create_task", queue="brief", kind="echo", price=1)["task"])
    alice.read(ReportRun(id="run", at_ms=box.now, queue="default", kind="echo", done=3))
    box.restart()
    box.checkpoint()

    box.advance(ms=1)
    box.client("node").send("fire_schedule", creator=alice.address, name="nightly", tick_ms=box.now)
    box.send_once("operator", [RotateKey(box.key(f"second-{role}").address, role) for role in ("node", "operator")])


def save_key(name):
    """Put a key of the sandbox in the home."""
    seed = sha256(f"piecework sandbox {name}".encode()).digest()
    write_file(private_folder("keys") / f"{name}.json", json.dumps([*seed, *Sandbox.key(name).public]).encode())


@contextmanager
def alice_again(database):
    """Serve a market that was played earlier, and give its creator's client."""
    served = Embedded.acquire("test://again", Node(database, Settings(sandbox=True), node_key=Sandbox.key("node")))
    try:
        with piecework.connect("test://again", Sandbox.key("alice")) as alice:
            yield alice
    finally:
        served.release()


@contextmanager
def tampering(database):
    with closing(Store.open(database)) as store:
        write = Write()
        yield store, write
        store.database.write(write)


def rewrite_log(database, change):
    """Let `change` edit the entries and their histories, and then mend the hash chain, as a careful forger would."""
    with tampering(database) as (store, write):
        pairs = [(msgspec.msgpack.decode(row.body, type=Entry), row.history) for row in store.log.page(0, 1000)]
        change(pairs)
        previous, rows = bytes(32), []
        for position, (entry, history) in enumerate(pairs, 1):
            entry.position, entry.previous = position, previous
            body = msgspec.msgpack.encode(entry)
            previous = entry_hash(body)
            rows.append(log_row(StoredEntry(position, entry.time_ms, previous, body, history)))
        write.execute("DELETE FROM log")
        write.insert(schema.LOG, rows)
