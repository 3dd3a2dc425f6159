"""The types of arguments that several of the market's commands take."""

import os
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter, Token, validators

from piecework.cli.common import Client, parse_duration
from piecework.local.home import key_path
from piecework.protocol import fields

Id = Annotated[int, Parameter(validator=validators.Number(gte=1, lt=2**63), metavar="ID")]
JobId = Annotated[Id, Parameter(help="The job.")]
TaskId = Annotated[Id, Parameter(help="The task.")]
Amount = Annotated[str, Parameter(metavar="AMOUNT")]
Who = Annotated[str, Parameter(metavar="MEMBER")]
Whom = Annotated[tuple[str, ...], Parameter(metavar="MEMBER")]
Member = Annotated[Who, Parameter(help="A member's name or address.")]
Quantity = Annotated[Amount, Parameter(help="How many tokens.")]
Text = Annotated[str, Parameter(metavar="TEXT")]

# Where a server or a witness listens.
Host = Annotated[
    str, Parameter(metavar="HOST", help="The address to listen on. Off loopback it needs --tls-cert or --behind-proxy.")
]
Port = Annotated[int, Parameter(help="The port to listen on. 0 takes a free one.")]
TlsCert = Annotated[Path, Parameter(help="A certificate chain in PEM, to serve HTTPS.")]
TlsKey = Annotated[Path, Parameter(help="The certificate's private key, unless it is in the same file.")]
BehindProxy = Annotated[bool, Parameter(help="Allow plain HTTP off loopback, because something in front does the TLS.")]


def _require_names(_: object, given: str | tuple[str, ...] | None) -> None:
    try:
        msgspec.convert(given, fields.Name | tuple[fields.Name, ...] | None)
    except (msgspec.ValidationError, UnicodeError):
        raise ValueError("A name is up to 64 letters, digits and _ . : / -, and begins with no punctuation.") from None


Name = Annotated[str, Parameter(metavar="NAME", validator=_require_names)]


def _require_member_name(_: object, given: str | None) -> None:
    try:
        msgspec.convert(given, fields.MemberName | None)
    except (msgspec.ValidationError, UnicodeError):
        raise ValueError("A member's name is up to 31 of a-z, 0-9 and . _ -, and begins with a letter.") from None


MemberName = Annotated[str, Parameter(metavar="NAME", validator=_require_member_name)]


def _moment(text: str, direction: int) -> datetime:
    try:
        if text[-1:] in "dhms":
            return datetime.now(UTC) + direction * parse_duration(text)
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError("Write a time like 2030-01-31, 2030-01-31T09:00 or 2030-01-31T09:00Z, or like 2h.") from None


def _past(_: object, tokens: Sequence[Token]) -> datetime:
    return _moment(tokens[0].value, -1)


def _future(_: object, tokens: Sequence[Token]) -> datetime:
    return _moment(tokens[0].value, 1)


# A date, a time, or a duration before or after now.
Past = Annotated[datetime, Parameter(converter=_past, metavar="TIME")]
Future = Annotated[datetime, Parameter(converter=_future, metavar="TIME")]


def _pairs(_: object, tokens: Sequence[Token]) -> tuple[tuple[str, str | float], ...]:
    pairs: dict[str, str | float] = {}
    for name, _, value in (token.value.partition("=") for token in tokens):
        if not (name and value) or name in pairs:
            raise ValueError("Write it like gpu=a100 or vram_gb=40, and each name once.")
        pairs[name] = fields.read_trait(value)
    return tuple(pairs.items())


# Needs or offers, as pairs for `dict`.
# The type has to be true of what the converter returns, since cyclopts checks it wherever pydantic is loaded.
Pairs = Annotated[tuple[Any, ...], Parameter(converter=_pairs, metavar="NAME=VALUE")]


def as_operator(client: Client) -> Client:
    """For what only the operator may do: its key, if this home has it and the user has named no other."""
    if client.key or os.environ.get("PIECEWORK_KEY") or not key_path("operator").exists():
        return client
    return replace(client, key="operator")
