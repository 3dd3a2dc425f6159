"""An HTTP proxy on loopback. Only it knows the made-up hosts under `.test`, which it finds on loopback too."""

import base64
import select
import socket
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import quote, urlsplit

PASSWORD = "s3cret/€@"


class ForwardProxy(ThreadingTCPServer):
    """`requests` has the head of each request. Set `answer` to bytes to send those instead of forwarding."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.url = f"http://ann:{quote(PASSWORD, safe='')}@{self.address}"
        self.requests = []
        self.answer = None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def saw(self, text):
        return any(text in head for head in self.requests)


class _Handler(StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        lines = []
        while line := self.rfile.readline().decode().strip():
            lines.append(line)
        if not lines:
            return
        self.server.requests.append("\n".join(lines))
        method, target, version = lines[0].split()
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        credentials = "Proxy-Authorization: Basic " + base64.b64encode(f"ann:{PASSWORD}".encode()).decode()
        with suppress(OSError):
            if self.server.answer:
                self.wfile.write(self.server.answer)
            elif credentials not in lines:
                self.wfile.write(refusal("407 Proxy Authentication Required"))
            elif not url.hostname.endswith(".test"):
                self.wfile.write(refusal("403 Forbidden"))
            else:
                with socket.create_connection(("127.0.0.1", url.port)) as upstream:
                    if method == "CONNECT":
                        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                    else:
                        path = target.removeprefix(f"http://{url.netloc}") or "/"
                        headers = [line for line in lines[1:] if not line.startswith(("Proxy-", "Connection"))]
                        head = [f"{method} {path} {version}", *headers, "Connection: close", "", ""]
                        upstream.sendall("\r\n".join(head).encode())
                    _copy_both_ways(self.connection, upstream)


def refusal(status):
    return f"HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()


def _copy_both_ways(one, other):
    while True:
        for source in select.select([one, other], [], [])[0]:
            if not (data := source.recv(65536)):
                return
            (other if source is one else one).sendall(data)
