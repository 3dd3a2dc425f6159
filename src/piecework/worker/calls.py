"""From payloads to a handler's argument, and from what it returns or raises to each job's outcome."""

import inspect
import os
import typing
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from piecework.protocol.attachments import WithFiles, pack, unpack
from piecework.protocol.errors import PieceworkError
from piecework.protocol.records import Job
from piecework.protocol.typed import WrongType, decoder_for
from piecework.worker.context import folder_for_values
from piecework.worker.failures import Failure, Reject, Retry
from piecework.worker.messages import Outcome, Work
from piecework.worker.program import Program
from piecework.worker.scratch import CallFolder


class Callee:
    """A handler's function, and the decoder that its annotation asks for."""

    def __init__(self, function: Callable[[Any], Any], *, takes_batch: bool) -> None:
        self.function, self.takes_batch = function, takes_batch
        annotation = Any if type(function) is Program else _payload_annotation(function)
        if takes_batch:
            annotation = next(iter(typing.get_args(annotation)), Any)
        self._decoder = decoder_for(annotation, folder_for_values)
        if self._decoder is None and (is_dataclass(annotation) or hasattr(annotation, "__struct_fields__")):
            warnings.warn(
                f"a field of {annotation.__name__} has a type that no payload can be decoded into, such as a union of "
                "dataclasses or a name that is not imported. So its handler gets each payload as it was sent.",
                stacklevel=1,
            )

    def decode(self, payload: Any) -> Any:
        try:
            return payload if self._decoder is None else self._decoder(payload)
        except WrongType as error:
            raise Reject(f"the payload does not fit the handler: {error}") from None

    def for_one_payload(self) -> Callable[[Any], Any]:
        """With nothing to decode this is the function itself, so a plain job pays for no further call."""
        function, decode = self.function, self.decode
        return function if self._decoder is None else lambda payload: function(decode(payload))


def _payload_annotation(function: Callable[..., Any]) -> Any:
    """`Any` if there is none that can be read, as when it names something that is imported only for type checkers."""
    try:
        first, *others = inspect.signature(function).parameters.values()
        # A decorator may supply the arguments that come before the payload.
        if any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in others):
            return Any
        inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
        names = getattr(inner, "__globals__", None) or inspect.unwrap(type(inner).__call__).__globals__
        holder = SimpleNamespace(__annotations__={"payload": first.annotation})
        hint = typing.get_type_hints(holder, names, include_extras=True)["payload"]
    except Exception:
        return Any
    return Any if first.annotation is first.empty else hint


class Invocation:
    """One call of a handler. Making one reads files, and so may `returned`."""

    def __init__(self, callee: Callee, works: Sequence[Work], folder: CallFolder) -> None:
        self._callee, self._works, self._folder = callee, works, folder
        self._outcomes: dict[int, Outcome] = {}
        # The jobs whose payloads are fit to be given to the handler.
        self.jobs: list[Job] = []
        self._payloads: list[Any] = []
        for job, attachment in works:
            try:
                value = callee.decode(attachment and unpack(attachment, job.payload_hash, folder.find))
                self._payloads.append((job, attachment, value) if type(callee.function) is Program else value)
                self.jobs.append(job)
            except Exception as error:
                self._outcomes[job.id] = Outcome(failure=Failure.of(error))

    def start(self) -> Any:
        return self._callee.function(self._payloads if self._callee.takes_batch else self._payloads[0])

    def returned(self, value: Any) -> None:
        if self._callee.takes_batch:
            results = None if isinstance(value, str | bytes | Mapping | None) else list(value)
            if results is None or len(results) != len(self.jobs):
                got = f"a {type(value).__name__}" if results is None else f"{len(results)} results"
                raise PieceworkError(f"the handler has to return a list of {len(self.jobs)} results, not {got}.")
        else:
            results = [value]
        for job, result in zip(self.jobs, results, strict=True):
            if self._callee.takes_batch and isinstance(result, Exception):
                self._outcomes[job.id] = Outcome(failure=Failure.of(result))
            else:
                self._outcomes[job.id] = outcome_of(result, self._folder)

    def raised(self, error: BaseException) -> None:
        # To ask for a later try says nothing about any one payload.
        failed = Outcome(failure=Failure.of(error), is_shared=len(self.jobs) > 1 and not isinstance(error, Retry))
        self._outcomes |= {job.id: failed for job in self.jobs}

    @property
    def outcomes(self) -> list[Outcome]:
        return [self._outcomes[job.id] for job, _ in self._works]


def outcome_of(result: Any, folder: CallFolder) -> Outcome:
    """This hashes the result's files. A result that cannot be sent would be no better the next time."""
    try:
        attachment = pack(result, spill_to=folder.for_values)
        sources = attachment.sources if isinstance(attachment, WithFiles) else {}
    except Exception as error:
        failure = Failure.of(error)
        # A full disk is this machine's trouble.
        is_final = not isinstance(error, OSError)
        return Outcome(failure=Failure(f"the result cannot be sent: {failure.reason}", failure.details, is_final))
    return Outcome(bytes(attachment), tuple((ref, os.fsencode(path)) for ref, path in sources.items()))
