import random
from contextlib import ExitStack

from piecework.engine.samples import SPANS, WHOLE_MARKET
from piecework.protocol.limits import DAY, HOUR, MINUTE, SECOND
from piecework.testing import Sandbox
from tests.dashboard.harness import CR, Harness


def series(harness, queue, span):
    async def read():
        return harness.node.service().engine.samples.series(queue, span, harness.box.now)

    return harness.thread.run(read())


def test_every_span_matches_the_payments_through_gaps_and_crashes(database):
    chance, payments = random.Random(1), []
    with Sandbox(database) as box, ExitStack() as cleanup:
        harness = Harness(box, cleanup)
        harness.operator.send("create_queue", queue="other", arbiters=[harness.address("judge")], min_stake=0)
        harness.client("w1").send("register_worker", queue="other", stake=0)
        for _ in range(30):
            queue, reward = chance.choice(["default", "other"]), chance.randint(1, 9)
            harness.submitted(queue=queue, reward=reward).approve()
            payments.append((box.now, queue, reward * CR))
            box.advance(ms=chance.choice([0, 3 * SECOND, 11 * SECOND, 10 * MINUTE, HOUR, 5 * DAY]))
            if chance.random() < 0.3:
                box.restart()
            for span in SPANS.values():
                for name in (queue, WHOLE_MARKET):
                    intervals = series(harness, name, span)
                    mine = [(at - at % span.step_ms, paid) for at, where, paid in payments if name in (where, "")]
                    expected = [sum(paid for start, paid in mine if start == each.start_ms) for each in intervals]
                    assert [each.growth("paid") for each in intervals] == expected
            assert intervals[-1].closing.vault == sum(box.snapshot()["vaults"].values())


def test_the_table_stops_growing(harness):
    for _ in range(300):
        harness.alice.post("ask", reward="1")
        harness.box.advance(ms=12 * HOUR + 31 * MINUTE + 10 * SECOND)
    ((rows,),) = harness.node.service().engine.store.database.query("SELECT count(*) FROM samples")
    assert 200 < rows <= 2 * (sum(span.steps for span in SPANS.values()) + 1)
