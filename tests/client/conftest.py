from contextlib import closing

import pytest

from tests.client.proxy import Proxy
from tests.client.scene import Scene
from tests.support.processes import Site


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """One server for all of these tests. Each has a queue and keys of its own there."""
    with closing(Site(tmp_path_factory.mktemp("served"))) as site:
        site.serve()
        yield site


def _scene(request, tmp_path, front, transport):
    if transport == "http":
        site = request.getfixturevalue("served")
        return closing(Scene(site.url, site.key("operator"), blocking=front == "blocking"))
    return closing(Scene(str(tmp_path / "market.db"), "operator", blocking=front == "blocking"))


@pytest.fixture(params=["blocking-http", "blocking-path", "async-http", "async-path"])
def scene(request, tmp_path):
    with _scene(request, tmp_path, *request.param.split("-")) as scene:
        yield scene


@pytest.fixture(params=["blocking", "async"])
def remote(request, tmp_path):
    with _scene(request, tmp_path, request.param, "http") as scene:
        yield scene


@pytest.fixture
def plain(request, tmp_path):
    """For what is slow, or has to do with only one of the clients."""
    with _scene(request, tmp_path, "blocking", "http") as scene:
        yield scene


@pytest.fixture
def proxy(served):
    with closing(Proxy(served.url)) as proxy:
        yield proxy
