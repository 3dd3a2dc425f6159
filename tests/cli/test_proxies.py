"""Every client uses the proxy that the environment names. No name under `.test` is looked up, except by the proxy."""

import asyncio

import pytest
import trustme

import piecework
from piecework.local.home import create_key
from piecework.protocol.errors import PieceworkError
from piecework.solana.chain import Chain
from piecework.solana.peers import Peers
from tests.solana.deployment import Deployment
from tests.solana.local_rpc import LocalRpc
from tests.support.forward_proxy import ForwardProxy, refusal
from tests.support.processes import eventually, free_port


@pytest.fixture
def proxy(monkeypatch):
    with ForwardProxy() as proxy:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, proxy.url)
        yield proxy


def made_up(url, host):
    return url.replace("127.0.0.1", f"{host}.test")


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
def test_the_sdk_sends_its_own_token_through_the_proxy_and_nothing_from_netrc(cli, site, monkeypatch, variable):
    netrc = site.folder / ".netrc"
    netrc.write_text("default login mallory password hunter2\n")
    netrc.chmod(0o600)
    monkeypatch.setenv("HOME", str(site.folder))
    monkeypatch.setenv("NETRC", str(netrc))
    with ForwardProxy() as proxy:
        monkeypatch.setenv(variable, proxy.url)
        with piecework.connect(made_up(site.url, "market")) as market:
            # The environment is read once for each node, and not for each request.
            monkeypatch.delenv(variable)
            job = market.post("echo", b"x" * 3_000_000, reward=1, queue=cli.queue)
            assert market.job(job.id).payload == b"x" * 3_000_000
    assert proxy.saw("POST http://market.test")
    sent = [line.lower().split() for head in proxy.requests for line in head.splitlines()]
    assert {words[1] for words in sent if words[0] == "authorization:"} == {"bearer"}


def test_a_worker_and_commands_reach_a_market_with_tls_through_a_tunnel(site, proxy, monkeypatch):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(site.folder / "authority.pem")
    authority.issue_cert("market.test").private_key_and_cert_chain_pem.write_to_path(site.folder / "server.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(site.folder / "authority.pem"))
    site.start("serve", "--port", port, "--tls-cert", "server.pem").wait_for("Serving at")
    site.url = f"https://market.test:{port}"
    site.start("worker", "--kind", "wc", "--", "wc", "-w")
    assert site.run("post", "wc", "a b c", "--reward", "1", "--wait").stdout.strip() == "3"
    site.start("dashboard", "--no-open").wait_for("Waiting for a browser")
    assert all(head.startswith(f"CONNECT market.test:{port}") for head in proxy.requests)
    assert not proxy.saw("Bearer")


def test_loopback_is_reached_directly(cli, site, proxy, monkeypatch):
    async def ask(url):
        async with Chain(url) as chain:
            return await chain.genesis()

    for setting in (proxy.url, f"socks5://{proxy.address}"):
        monkeypatch.setenv("http_proxy", setting)
        for url in (site.url, site.url.replace("127.0.0.1", "localhost")):
            cli("balance", "--url", url)
        with LocalRpc() as rpc:
            assert asyncio.run(ask(rpc.url)) == rpc.cluster.genesis
    assert not proxy.requests


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("", ["127.8.0.1", "[::1]:7420", "0.0.0.0", "LocalHost.", "a.localhost"], ["localhost.test", "127.a.test"]),
        ("*", ["a.test", "192.0.2.1"], []),
        ("x.test, A.test", ["a.test", "b.a.test:80"], ["ba.test", "a.test.test"]),
        (".a.test,*.b.test", ["x.a.test", "x.b.test"], ["c.test"]),
        ("a.test:7420,[2001:db8::1]:7420", ["a.test:7420", "[2001:db8::1]:7420"], ["a.test:7421", "[2001:db8::1]"]),
        ("192.0.2.0/25,2001:db8::/32", ["192.0.2.7", "[2001:db8::9]"], ["192.0.2.200"]),
    ],
)
def test_which_hosts_are_exempt(monkeypatch, no_proxy, direct, proxied):
    from piecework.client.proxies import route_to

    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    found = {host: str(route_to(f"https://{host}").proxy) for host in direct + proxied}
    assert found == dict.fromkeys(direct, "None") | dict.fromkeys(proxied, "http://proxy.test:3128")
    assert route_to("http://c.test").proxy is None


async def _ask_market(url):
    await piecework.connect_async(url, patience=0)


async def _ask_rpc_node(url):
    async with Chain(url) as chain:
        await chain.genesis()


async def _ask_witness(url):
    async with Peers() as peers:
        await peers.witnesses(url)


@pytest.mark.parametrize("ask", [_ask_market, _ask_rpc_node, _ask_witness])
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("fault", ["down", "407 Who", "403 No", "502 Lost", "not HTTP"])
async def test_a_failing_proxy_is_named_without_its_password(proxy, monkeypatch, ask, scheme, fault):
    create_key("default")
    address = f"127.0.0.1:{free_port()}" if fault == "down" else proxy.address
    monkeypatch.setenv(f"{scheme}_proxy", proxy.url.replace(proxy.address, address))
    proxy.answer = b"SSH-2.0\r\n\r\n" if fault == "not HTTP" else refusal(fault)
    with pytest.raises(PieceworkError) as caught:
        await ask(f"{scheme}://market.test:7420")
    assert f"the proxy http://{address} (from {scheme}_proxy)" in str(caught.value)
    assert "s3cret" not in str(caught.value)
    assert not fault[0].isdigit() or f" {fault[:3]}" in str(caught.value)


@pytest.mark.parametrize("setting", ["socks5://ann:s3cret@{}", "http://ann:s3cret/x@{}", "http://ann:1#s3cret@{}"])
def test_a_setting_that_cannot_be_used_is_refused_and_not_shown(cli, proxy, monkeypatch, setting):
    monkeypatch.setenv("http_proxy", setting.format(proxy.address))
    said = cli("balance", "--url", "http://market.test", expect=1).err
    assert "http_proxy is not the URL of an HTTP proxy" in said
    assert "s3cret" not in said


def test_a_vaults_server_witnesses_and_holders_reach_each_other_through_the_proxy(site, monkeypatch):
    with ForwardProxy() as proxy, LocalRpc() as rpc:
        market = Deployment(site, rpc, {"alice": 100})
        market.deploy()
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        market.cluster = ("--rpc", made_up(rpc.url, "rpc"), "--rpc-poll", "300ms")
        direct, market.urls = market.urls["w1"], {"w1": made_up(market.urls["w1"], "witness")}
        site.url = made_up(site.url, "market")
        market.serve()
        market.start_witness("w1")
        market.urls["w1"] = direct
        eventually(lambda: market.alarm("w1") is None)
        assert market.vault("alice", "deposit", "5", "--trust", market.keys["w1"].address)["wallet"] == "5"
        eventually(lambda: proxy.saw(f"POST {made_up(direct, 'witness')}/v1/verdict"))
        site.close()
    assert proxy.saw("POST http://rpc.test")
    assert proxy.saw(f"GET {site.url}/v1/log")
    assert proxy.saw(f"GET {made_up(direct, 'witness')}/v1/report")
