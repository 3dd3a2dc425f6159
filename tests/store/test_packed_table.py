import random
from contextlib import closing

import pytest

from piecework.protocol.records import Job
from piecework.store.database import Write
from piecework.store.packed_table import BLOCK
from piecework.store.store import Store

STATES = ("open", "claimed", "completed")


def job(id, state, version):
    return Job(id, "q", "kind", "c" * 32, version, 1, 1, 0, 0, 0, 0, None, state)


def save(store, table, changes):
    write = Write()
    table.replace(write, changes)
    store.database.write(write)


def some_ids(dice):
    """Stretches, which share rows and cross blocks, and single ids, which split them."""
    first = dice.randint(1, 4 * BLOCK)
    return [*range(first, first + dice.choice([0, 1, 5, 200])), *dice.sample(range(1, 5 * BLOCK), dice.randint(0, 6))]


@pytest.mark.parametrize("seed", range(3))
def test_a_packed_table_behaves_as_a_dict(store, seed):
    dice, model, table = random.Random(seed), {}, store.jobs
    for version in range(60):
        usual = dice.choice([*STATES, None])
        states = {id: usual if dice.random() < 0.9 else dice.choice([*STATES, None]) for id in some_ids(dice)}
        changes = {id: state and job(id, state, version) for id, state in states.items()}
        if changes:
            save(store, table, changes)
        model = {id: item for id, item in sorted((model | changes).items()) if item}

        wanted, state = some_ids(dice), dice.choice(STATES)
        before, limit = dice.randint(0, 6 * BLOCK), dice.randint(1, 150)
        matching = [id for id, item in model.items() if item.state == state]
        assert table.read(wanted) == {id: model[id] for id in wanted if id in model}
        assert [item for page in table.scan() for item in page] == list(model.values())
        assert [item.id for page in table.scan("state", state) for item in page] == matching
        assert table.newest_ids({"state": state}, before, limit) == [id for id in matching[::-1] if id < before][:limit]


def test_like_neighbours_share_a_row(store):
    save(store, store.jobs, {id: job(id, "open", 0) for id in range(BLOCK, 11 * BLOCK)})
    assert store.database.query("SELECT count(*) FROM jobs") == [(10,)]


def test_large_attachments_are_read_only_until_the_room_is_filled(store):
    payloads = store.attachments["payloads"]
    saved = {id: bytes([id]) * 100_000 for id in range(1, 11)}
    save(store, payloads, saved)
    assert payloads.read_some(list(saved), 250_000) == {id: saved[id] for id in (1, 2, 3)}


def test_a_list_keeps_to_its_index_after_postgres_has_analyzed_the_table(postgres):
    with closing(Store.open(postgres.new_market(), create=True)) as store:
        store.prepare()
        save(store, store.jobs, {id: job(id, "open", 0) for id in range(1, 10_000, 2)})
        analyze = Write()
        analyze.execute("ANALYZE jobs")
        store.database.write(analyze)

        for filter in ("", f"creator = '{'c' * 32}' AND"):
            sql = f"SELECT * FROM jobs WHERE {filter} state = 'open' AND id < 99999 ORDER BY id DESC LIMIT 100"
            assert "using jobs_by_" in str(store.database.query(f"EXPLAIN {sql}"))
