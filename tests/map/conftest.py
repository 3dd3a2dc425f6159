import pytest

from tests.map.desk import Desk
from tests.support.processes import Site


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("map"))
    site.serve()
    yield site
    site.close()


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
