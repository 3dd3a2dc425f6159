import pytest

from piecework.testing import Sandbox
from tests.dashboard.bench import Bench


@pytest.fixture
def bench():
    with Sandbox() as box:
        yield Bench(box)
