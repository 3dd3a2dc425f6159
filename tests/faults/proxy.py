"""A loopback proxy that can lose a reply, and the connection with it."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, target_port):
        self.target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = set()
        self._guard = threading.Lock()
        self._trap = None
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, is_doomed, *, tell_server=True):
        """Lose the next reply that `is_doomed`. Returns an event that is set once that has happened.

        Without `tell_server`, the server goes on believing in the connection, as when a cable is pulled.
        """
        done = threading.Event()
        self._trap = (is_doomed, tell_server, done)
        return done

    def disarm(self):
        self._trap = None

    def close(self):
        _shut(self._listener, *self._sockets.copy())
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _relay(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self.target_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {client, server}
            abandoned = threading.Event()
            requests = threading.Thread(target=_pass_requests, args=(client, server, abandoned), daemon=True)
            requests.start()
            with suppress(OSError):
                self._pass_replies(server, client, abandoned)
            _shut(client, server)
            requests.join()
            self._sockets -= {client, server}

    def _pass_replies(self, server, client, abandoned):
        while data := server.recv(1 << 18):
            if trap := self._spring(data):
                _, tell_server, done = trap
                done.set()
                if not tell_server:
                    abandoned.set()
                    _shut(client)
                    while server.recv(1 << 18):
                        pass
                return
            client.sendall(data)

    def _spring(self, data):
        with self._guard:
            trap = self._trap
            if trap is None or not trap[0](data):
                return None
            self._trap = None
            return trap


def _pass_requests(client, server, abandoned):
    with suppress(OSError):
        while data := client.recv(1 << 18):
            server.sendall(data)
    if not abandoned.is_set():
        _shut(server)


def _shut(*ends):
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def is_receipt(data):
    """Whether this is a node's answer to a transaction."""
    return b"committed_at" in data


def is_commit(data):
    """Whether this is PostgreSQL's word that a write has committed: its tag, and then "ready, in no transaction"."""
    return data.endswith(b"Z\0\0\0\5I") and (b"INSERT 0 " in data or b"COMMIT\0" in data)
