"""Sending statements to PostgreSQL through libpq's pipeline.

psycopg's cursor would take as long for a small commit as PostgreSQL does, and cannot leave one under way.
"""

import select
from collections import OrderedDict
from collections.abc import Sequence
from itertools import count
from typing import Any, Final

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ConnStatus, ExecStatus, Format
from psycopg.pq.abc import PGresult

Statement = tuple[bytes, Sequence[Any]]

_MOST_PREPARED: Final = 512


class Pipeline:
    """Takes over a connection. The statements of one `send` are one transaction, unless a BEGIN came before them."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection, self._libpq = connection, connection.pgconn
        self._values = Transformer(connection)
        # The names of the prepared statements, by their text and their parameters' types. The latest used is last.
        self._names: OrderedDict[tuple[bytes, tuple[int, ...] | None], bytes] = OrderedDict()
        self._numbers = count()
        self._poll = select.poll()
        self._libpq.enter_pipeline_mode()
        # How many sends have begun, and whether the last one's results are still to be read.
        self.sends, self.is_under_way = 0, False

    def send(self, statements: Sequence[Statement]) -> None:
        """Wait for the last send, and then start these."""
        self.finish()
        libpq, values = self._libpq, self._values
        # All values are converted first, so that a bad one cannot leave half of a transaction sent.
        ready = [
            (sql, values.dump_sequence(params, [PyFormat.AUTO] * len(params)), values.types, values.formats)
            for sql, params in statements
        ]
        try:
            for sql, params, types, formats in ready:
                libpq.send_query_prepared(self._prepared(sql, types), params, formats, Format.BINARY)
            libpq.pipeline_sync()
            while libpq.flush():
                # The server may be unable to read until its results are taken.
                self._wait(select.POLLIN | select.POLLOUT)
        except BaseException:
            self._connection.close()
            raise
        self.sends, self.is_under_way = self.sends + 1, True

    def _prepared(self, sql: bytes, types: tuple[int, ...] | None) -> bytes:
        key = (sql, types)
        if (name := self._names.get(key)) is not None:
            self._names.move_to_end(key)
            return name
        if len(self._names) >= _MOST_PREPARED:
            self._libpq.send_query_params(b"DEALLOCATE " + self._names.popitem(last=False)[1], None)
        name = self._names[key] = b"piecework_%d" % next(self._numbers)
        self._libpq.send_prepare(name, sql, types)
        return name

    def finish(self) -> PGresult | None:
        """Wait for the last send, and raise its failure. Returns the result of its last statement."""
        if not self.is_under_way:
            return None
        libpq, self.is_under_way = self._libpq, False
        last = failure = None
        try:
            while True:
                while libpq.is_busy():
                    self._wait(select.POLLIN)
                if (result := libpq.get_result()) is None:
                    if libpq.status != ConnStatus.OK:
                        raise psycopg.OperationalError("the connection is lost")
                elif result.status == ExecStatus.PIPELINE_SYNC:
                    break
                elif result.status == ExecStatus.FATAL_ERROR:
                    failure = failure or psycopg.errors.error_from_result(result)
                else:
                    last = result
        except BaseException as error:
            self._connection.close()
            # A server that ends a session says why first, which is of more use than the lost connection.
            if failure is None or not isinstance(error, psycopg.Error):
                raise
        if failure is not None:
            # What followed the failure was skipped, and so may not have been prepared.
            self._names.clear()
            raise failure
        return last

    def rows(self, statement: Statement) -> list[tuple[Any, ...]]:
        self.send([statement])
        result = self.finish()
        assert result is not None
        self._values.set_pgresult(result, format=Format.BINARY)
        rows = self._values.load_rows(0, result.ntuples, tuple)
        self._values.set_pgresult(None)
        return rows

    def _wait(self, events: int) -> None:
        self._poll.register(self._libpq.socket, events)
        self._poll.poll()
        self._libpq.consume_input()
