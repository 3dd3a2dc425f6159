"""A thief with a granted key, and accomplices in every other seat, play at random against an owner who is away."""

import random
from contextlib import suppress

import pytest

import piecework
from piecework.testing import Sandbox
from tests.rules.books import check_books
from tests.rules.moves import ARBITERS, EVERYONE, KEYS, QUEUES, TRADERS, Player
from tests.rules.table import HASH, send_as, snapshot_of

OWNER, ACCOMPLICE = TRADERS[:2]
CAP, STAKE = 700, 300


def set_the_scene(box, addresses, grant):
    """The owner has money, stakes, and results from the accomplice that await its review."""
    terms = {"min_stake": 0, "job_rent": 7, "min_timeout_ms": 1000, "review_ms": 10**8, "slash_rate_bps": 10_000}
    for queue in QUEUES:
        send_as(box, "operator", "create_queue", {"queue": queue, "arbiters": [addresses[ARBITERS[0]]], **terms})
    for name in TRADERS:
        send_as(box, "operator", "mint", {"to": addresses[name], "amount": 100_000})
        for queue in QUEUES:
            send_as(box, name, "register_worker", {"queue": queue, "stake": STAKE, "max_active": 9})
    for _ in range(4):
        job = send_as(box, OWNER, "create_job", {"queue": QUEUES[0], "kind": "a", "reward": 300})
        send_as(box, ACCOMPLICE, "claim_job", job)
        send_as(box, ACCOMPLICE, "submit_result", job | {"hash": HASH})
    send_as(box, OWNER, "grant", {"key": addresses["thief"], **grant})


def worth(snapshot, address):
    stakes = sum(stakes.get(address, 0) for stakes in snapshot["stakes"].values())
    return snapshot["wallets"][address] + snapshot["accounts"][address]["escrowed"] + stakes


@pytest.mark.parametrize(
    ("grant", "limit"),
    [({"can": ["work"]}, 2 * STAKE), ({"can": ["post"], "cap": CAP}, CAP), ({"can": ["review"], "cap": CAP}, CAP)],
    ids=["work", "post", "review"],
)
def test_a_stolen_key_takes_no_more_than_its_limit(grant, limit):
    rng = random.Random(1)
    with Sandbox() as box:
        addresses = {name: box.key(name).address for name in (*EVERYONE, *KEYS, "thief")}
        owner, player = addresses[OWNER], Player(rng, addresses)
        set_the_scene(box, addresses, grant)
        first = state = snapshot_of(box)
        worst = 0
        for step in range(1500):
            signer, op, fields = player.move(state, box.now)
            # The operator and the arbiters are away too, and the thief tries whatever anybody else would.
            if signer not in (*TRADERS[1:], "node") or rng.random() < 0.3:
                signer = "thief"
            with suppress(piecework.Refused):
                send_as(box, signer, op, fields)
                state = snapshot_of(box)
                check_books(state)
            box.advance(ms=400 * (step % 10 == 0))
            worst = max(worst, worth(first, owner) - worth(state, owner))
            assert worst <= limit
            if "cap" in grant:
                assert first["wallets"][owner] - state["wallets"][owner] <= limit
            else:
                assert state["wallets"][owner] >= first["wallets"][owner]
        assert worst > 0, "the thief has to get somewhere, or this shows nothing"
