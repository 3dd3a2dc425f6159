import pytest

from piecework.testing import Sandbox
from tests.rules.table import Table


@pytest.fixture
def t(database):
    """Every example ends with a crash, a checkpoint and another crash, none of which may change a thing."""
    with Sandbox(database) as box:
        yield Table(box)
        before = box.snapshot()
        for upset in (box.restart, box.checkpoint, box.restart):
            upset()
            assert box.snapshot() == before
