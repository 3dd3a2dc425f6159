import random
from contextlib import ExitStack

from piecework.engine.samples import SPANS, WHOLE_MARKET
from piecework.protocol.limits import DAY, HOUR, MINUTE, SECOND
from piecework.testing import Sandbox
from tests.dashboard.bench import CR, Bench


def series(bench, queue, span):
    async def read():
        return bench.node.service().engine.samples.series(queue, span, bench.box.now)

    return bench.thread.run(read())


def test_every_span_matches_the_payments_through_gaps_and_crashes(database):
    chance, payments = random.Random(1), []
    with Sandbox(database) as box, ExitStack() as cleanup:
        bench = Bench(box, cleanup)
        bench.operator.send("create_queue", queue="other", arbiters=[bench.address("judge")], min_stake=0)
        bench.client("w1").send("register_worker", queue="other", stake=0)
        for _ in range(30):
            queue, reward = chance.choice(["default", "other"]), chance.randint(1, 9)
            bench.submitted(queue=queue, reward=reward).approve()
            payments.append((box.now, queue, reward * CR))
            box.advance(ms=chance.choice([0, 3 * SECOND, 11 * SECOND, 10 * MINUTE, HOUR, 5 * DAY]))
            if chance.random() < 0.3:
                box.restart()
            for span in SPANS.values():
                for name in (queue, WHOLE_MARKET):
                    intervals = series(bench, name, span)
                    mine = [(at - at % span.step_ms, paid) for at, where, paid in payments if name in (where, "")]
                    expected = [sum(paid for start, paid in mine if start == each.start_ms) for each in intervals]
                    assert [each.growth("paid") for each in intervals] == expected
            assert intervals[-1].closing.vault == sum(box.snapshot()["vaults"].values())


def test_the_table_stops_growing(bench):
    for _ in range(300):
        bench.alice.post("ask", reward="1")
        bench.box.advance(ms=12 * HOUR + 31 * MINUTE + 10 * SECOND)
    ((rows,),) = bench.node.service().engine.store.database.query("SELECT count(*) FROM samples")
    assert 200 < rows <= 2 * (sum(span.steps for span in SPANS.values()) + 1)
