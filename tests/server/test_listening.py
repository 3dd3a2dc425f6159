"""Payloads never cross a network in the clear by accident."""

import socket
import sys

import pytest
import trustme

from piecework.server import serving
from tests.support.processes import free_port


def test_it_refuses_to_listen_off_loopback_in_the_clear(site):
    done = site.run("serve", "--host", "0.0.0.0", "--port", 0, expect=1)
    assert "--tls-cert" in done.stderr
    assert "--behind-proxy" in done.stderr
    assert not (site.home / "market.db").exists()


@pytest.mark.parametrize("option", ["tls_cert", "behind_proxy"])
def test_tls_or_a_proxy_lifts_the_refusal(option, tmp_path, monkeypatch):
    asked, create_server = [], socket.create_server

    def bind_loopback_instead(address, **options):
        asked.append(address)
        return create_server(("127.0.0.1", 0), **options)

    monkeypatch.setattr(socket, "create_server", bind_loopback_instead)
    monkeypatch.setattr(socket, "getfqdn", lambda: "market.example")
    serving.listen("0.0.0.0", 0, **{option: tmp_path}).socket.close()
    assert asked == [("0.0.0.0", 0)]


def test_it_serves_tls_to_clients_that_trust_its_authority(site):
    authority, port = trustme.CA(), free_port()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(site.folder / "authority.pem")
    certificate.cert_chain_pems[0].write_to_path(site.folder / "cert.pem")
    certificate.private_key_pem.write_to_path(site.folder / "key.pem")
    site.url = f"https://127.0.0.1:{port}"
    site.start("serve", "--port", port, "--tls-cert", "cert.pem", "--tls-key", "key.pem").wait_for(site.url)

    script = "import piecework\nwith piecework.connect() as market: print('balance', market.balance())"
    trusting = site.env | {"SSL_CERT_FILE": str(site.folder / "authority.pem")}
    site.spawn(sys.executable, "-c", script, env=trusting).wait_for("balance 1000")
    site.spawn(sys.executable, "-c", script).wait_for("cannot trust")
