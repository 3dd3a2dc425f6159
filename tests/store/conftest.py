import pytest

from piecework.store.store import Store


@pytest.fixture
def store(database):
    store = Store.open(database, create=True)
    store.prepare()
    yield store
    store.close()
