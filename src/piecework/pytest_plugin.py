"""The pytest fixture. Every pytest run loads this module, so it imports the test kit only when the fixture is used."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from piecework.testing import FundedSandbox


@pytest.fixture
def piecework_sandbox() -> Iterator["FundedSandbox"]:
    """A funded market of this test's own. Give it handlers with `add(worker)`."""
    from piecework.testing import FundedSandbox

    with FundedSandbox() as sandbox:
        yield sandbox
