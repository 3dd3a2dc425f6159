"""A market with disputes in every state. Release 0.1.0 played this to make the `format-2-disputes` fixtures."""

import json

from piecework.protocol.transactions import SIGNING_PREFIX, Envelope, sign, transaction_id
from tests.support.answers import answer

# None of these is known to version 1 of the rules, even with a value that changes nothing.
LATER = [
    {"op": "create_job", "queue": "default", "kind": "k", "reward": 1, "exclude": []},
    {"op": "create_task", "queue": "default", "kind": "k", "price": 1, "workers": None},
    {"op": "claim_job", "queue": "default", "avoid": []},
]


def send_as_written(box, name, instructions, *, as_json=False):
    """The codes of their outcomes."""
    key, market = box.key(name), box.client(name).genesis.id
    envelope = sign(key, market, box.now + 1000, instructions)
    if as_json:
        fields = {"market": market, "signer": key.address, "nonce": "", "expires_ms": box.now + 1000}
        message = json.dumps(fields | {"instructions": instructions}).encode()
        envelope = Envelope(message, key.sign(SIGNING_PREFIX + transaction_id(message)))
    receipt = box._market.thread.run(box._market.node.service().submit(envelope, None))
    return [outcome.code for outcome in receipt.outcomes]


def play(box):
    operator, alice, bob, carol, judge = map(box.client, ("operator", "alice", "bob", "carol", "judge"))
    queue = {"op": "create_queue", "arbiters": [judge.address], "arbitration_ms": 100_000, "retry_backoff_ms": 0}
    send_as_written(box, "operator", [queue | {"queue": "default"}], as_json=True)
    send_as_written(box, "operator", [queue | {"queue": "bonded", "dispute_bond_bps": 10_000}])
    send_as_written(box, "operator", [queue | {"queue": "fair", "fair_share": True}], as_json=True)
    for client in (alice, bob, carol):
        operator.mint(client.address, 1000)
    for worker in (bob, carol):
        worker.send("register_worker", queue="default", stake=20_000_000, max_active=10)
    send_as_written(box, "carol", [*LATER, {"op": "set_block", "worker": bob.address, "blocked": True}])

    def post(creator=alice, reward=50_000_000, **fields):
        return creator.send("create_job", queue="default", kind="k", reward=reward, **fields)["job"]

    def disputed(reward=50_000_000):
        bob.send("claim_job", job=(job := post(reward=reward)))
        answer(bob, job, "result")
        alice.send("dispute_result", job=job)
        return job

    # Each outcome twice, and one of each is closed. Half of a reward of 1 is nothing, which leaves no event.
    lapsed, won, lost = [disputed(), disputed(1), disputed()], [disputed(), disputed()], [disputed(), disputed()]
    for job in won + lost:
        judge.send("resolve_dispute", job=job, worker_wins=job in won)
    expired = post(max_retries=0, timeout_ms=10_000)
    carol.send("claim_job", job=expired)
    box.advance(ms=100_001)
    carol.send("reclaim_expired", job=expired)
    for job in lapsed:
        carol.send("expire_dispute", job=job)
    for job in (lapsed[1], won[0], lost[0]):
        alice.send("close_job", job=job)
    box.checkpoint()
    disputed()

    # Two creators at one reward, and a worker that takes again what it gave back while another is at work.
    for creator in (alice, alice, alice, carol):
        post(creator, 5)
    carol.send("claim_job", queue="default")
    for worker in (bob, bob):
        (job,) = worker.send("claim_job", queue="default")["jobs"]
        worker.send("fail_job", job=job)
    bob.send("claim_job", queue="default", limit=2)
