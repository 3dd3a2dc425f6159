from contextlib import ExitStack

import pytest

from piecework.testing import Sandbox
from tests.dashboard.bench import Bench


@pytest.fixture
def bench():
    with Sandbox() as box, ExitStack() as cleanup:
        yield Bench(box, cleanup)
