import pytest

from piecework.engine import checkpoint
from piecework.store.sqlite import IN_MEMORY
from tests.engine.rig import Rig


@pytest.fixture(autouse=True)
def _no_checkpoint_unasked(monkeypatch):
    monkeypatch.setattr(checkpoint, "LAG_S", 3600.0)


@pytest.fixture
def in_memory():
    """A test of what is never stored uses this as its `database`."""
    return IN_MEMORY


@pytest.fixture
async def rig(database):
    async with Rig(database) as rig:
        await rig.register()
        yield rig
