from contextlib import asynccontextmanager

import pytest
from mcp import Client

import piecework
from piecework.mcp.server import agent_server
from piecework.testing import Sandbox
from tests.mcp.agent import Agent


@pytest.fixture
def sandbox():
    """`ann` owns the agent. `bob` is a stranger. Each has a stake of 20, and 100 more."""
    with Sandbox() as sandbox:
        operator = sandbox.client("operator")
        operator.send("create_queue", queue="default", arbiters=[operator.address])
        for name in ("ann", "bob"):
            operator.mint(sandbox.key(name).address, 120)
            sandbox.client(name).send("register_worker", queue="default", stake=20_000_000)
        yield sandbox


@pytest.fixture
def agent_of_ann(sandbox):
    """The official client, on a server in this process. With no `can`, it has ann's own key."""

    @asynccontextmanager
    async def connected(can=None, cap=None, **options):
        key = sandbox.key("agent" if can else "ann")
        if can:
            sandbox.client("ann").grant(key, can=can, cap=cap)
        async with (
            piecework.connect_async(sandbox.url, key) as market,
            agent_server(market, **options) as server,
            Client(server) as client,
        ):
            yield Agent(client)

    return connected
