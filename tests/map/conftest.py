import pytest

from tests.map.desk import Desk
from tests.support.processes import serving


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("map"))


@pytest.fixture
def desk(served, site, capsys, monkeypatch):
    """A creator with a key and a queue of its own, in the test's folder, on a server that the tests share."""
    site.url = served.url
    monkeypatch.setenv("PIECEWORK_URL", served.url)
    monkeypatch.chdir(site.folder)
    with served.connect("operator") as operator:
        desk = Desk(site, operator, capsys)
        yield desk
        desk.close()
