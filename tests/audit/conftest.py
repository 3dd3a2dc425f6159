import json

import pytest

from piecework.cli.app import run
from piecework.testing import Sandbox
from tests.audit.scenes import play


@pytest.fixture
def played(database):
    """The database of a market that has been used and stopped."""
    with Sandbox(database) as box:
        play(box)
    return database


@pytest.fixture
def audit(capsys):
    def audit(*arguments, expect=0):
        capsys.readouterr()
        code = run(["audit", *map(str, arguments), "--json"])
        printed = capsys.readouterr()
        assert code == expect, printed
        return json.loads(printed.out)

    return audit
