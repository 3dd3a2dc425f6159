import pytest

from piecework.solana.chain import Chain
from tests.solana.bench import Bench
from tests.solana.rpc_front import RpcFront
from tests.solana.stage import Stage


@pytest.fixture
def bench():
    return Bench()


@pytest.fixture
def node():
    with RpcFront() as front:
        yield front


@pytest.fixture
async def chain(node):
    async with Chain(node.url, poll_s=0.01) as connection:
        yield connection


@pytest.fixture
async def stage(node, chain, tmp_path):
    async with Stage() as stage:
        yield await stage.open(node, chain, str(tmp_path / "market.db"))
