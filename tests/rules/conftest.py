import pytest

from piecework.testing import Sandbox
from tests.rules.table import Table, snapshot_of


@pytest.fixture
def t(database):
    """Every example ends with a crash, a checkpoint and another crash, none of which may change a thing."""
    with Sandbox(database) as box:
        yield Table(box)
        before = snapshot_of(box)
        for upset in (box.restart, box.checkpoint, box.restart):
            upset()
            assert snapshot_of(box) == before
