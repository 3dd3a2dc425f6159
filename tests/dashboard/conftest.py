from contextlib import ExitStack

import pytest

from piecework.testing import Sandbox
from tests.dashboard.harness import Harness


@pytest.fixture
def harness():
    with Sandbox() as box, ExitStack() as cleanup:
        yield Harness(box, cleanup)
