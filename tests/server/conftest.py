import pytest

from tests.server.market import Market, Served
from tests.support.processes import Site


def _shared(*arguments):
    @pytest.fixture(scope="package")
    def served(tmp_path_factory):
        site = Site(tmp_path_factory.mktemp("served"))
        try:
            yield Served(site, *arguments)
        finally:
            site.close()

    return served


private_server = _shared()
public_server = _shared("--public")


@pytest.fixture
def market(private_server):
    """On a server that tests share. Leave nothing in it that falls due, since others check that nothing moves."""
    yield Market(private_server)
    private_server.check_health()


@pytest.fixture(params=["private", "public"])
def either_market(request):
    served = request.getfixturevalue(f"{request.param}_server")
    yield Market(served)
    served.check_health()


@pytest.fixture
def own_market(site):
    """On a server of the test's own, to restart or to flood."""
    served = Served(site)
    yield Market(served)
    served.check_health()
