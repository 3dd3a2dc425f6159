"""A machine whose key works for its owner's account."""

from tests.support.processes import eventually
from tests.support.worker_harness import is_running

WAITS = """
    @worker.handler("wait", bid="1")
    def wait(name):
        mark(name)
        hold(f"{name}.go")
        return name

    @worker.handler("async")
    async def not_plain(name):
        return name
"""


def owner_with(harness, *keys, **grant):
    owner = harness.client("owner")
    harness.operator.send("name_member", member=owner.account, name=f"ann-{harness.queue}")
    for key in keys:
        owner.grant(harness.new_key(key), **({"can": ["work"]} | grant))
    return owner


def stake(harness, owner):
    owner.send("register_worker", queue=harness.queue, stake=20_000_000, max_active=1)


def test_a_key_that_cannot_work_or_stake_says_what_its_owner_has_to_do(harness):
    owner = owner_with(harness, "laptop")
    owner.grant(harness.new_key("agent"), can=["post"], cap=1)
    for key, way_out in (
        ("laptop", f"piecework stake register 20 --queue {harness.queue}"),
        ("agent", f"Ask ann-{harness.queue} to run: piecework grant {harness.address('agent')} --can post,work"),
    ):
        worker = harness.command("--key", key, "--kind", "echo", "--", "cat", wait=False)
        assert worker.wait(60) == 1 and way_out in worker.output and "Traceback" not in worker.output


def test_two_machines_earn_for_their_owner_and_revoking_one_moves_its_job_with_no_slash(harness):
    stake(harness, owner := owner_with(harness, "laptop", "desktop"))
    laptop = harness.command(f"{harness.write(WAITS, key='laptop')}:worker")
    stranded = harness.post("wait", "a", timeout=3600, max_retries=0)
    (handler,) = harness.wait_for_marks("a")
    harness.wait_until_heard("owner", running=1)
    assert f"works for {owner.account} (ann-{harness.queue})" in laptop.output

    harness.script(WAITS, key="desktop")
    harness.release("b.go")
    task = harness.auction("wait", "b", seats=1, agree=1)
    assert eventually(lambda: task.bids)[0].worker == owner.account
    task.close_bidding()
    assert (task.result(60), harness.marks("a")) == ("b", [handler])

    owner.revoke(harness.address("laptop"))
    assert laptop.wait(60) == 1 and "was revoked" in laptop.output and "Traceback" not in laptop.output
    eventually(lambda: not is_running(handler))
    harness.release("a.go")
    assert stranded.result(60) == "a"
    stranded.approve()
    assert harness.record("owner").slashed == 0 and harness.record("owner").earned >= 10_000


def test_a_key_with_a_cap_stakes_by_itself_and_stops_before_it_expires(harness):
    owner = owner_with(harness, "laptop", cap=20, expires=5)
    worker = harness.script(WAITS, key="laptop", wait=False)
    assert worker.wait(60) == 1 and "expires now" in worker.output
    assert (harness.record("owner").stake, owner.balance()) == (20_000_000, 9980)


def test_a_worker_avoids_a_creator_by_its_name_as_a_member(harness):
    unwanted = owner_with(harness).post("async", "a", reward="1", queue=harness.queue)
    harness.script(WAITS, avoid=[f"ann-{harness.queue}"])
    assert (harness.post("async", "b").result(60), unwanted.state) == ("b", "open")
