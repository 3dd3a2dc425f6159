"""`piecework kinds` and `piecework kind …`. All that a member publishes is a stranger's text."""

from pathlib import Path
from typing import Annotated, Final

from cyclopts import App, Parameter, validators

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.options import Name, Text
from piecework.cli.output import json_text, print_json_array, print_table, quoted, say
from piecework.cli.values import FileName, read_value
from piecework.cli.views import show_age, show_time
from piecework.protocol.errors import Refused, UsageError
from piecework.protocol.json_form import to_json
from piecework.protocol.queries import ListKinds
from piecework.protocol.replies import Kind
from piecework.protocol.units import Token

app = App(name="kind", help="Show or publish the description of a kind of work. `piecework kinds` lists them.")

KindName = Annotated[Name, Parameter(help="The kind of work.")]

_NUMBERS: Final = ("open", "running", "auctions", "pays", "longest wait", "online", "lowest ask")
_TEXTS: Final = ("description", "link", "payload_schema", "result_schema", "example")


def kinds(
    *,
    queue: Name | None = None,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=500))] = 100,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """List the kinds of work that are wanted, offered or described, the most wanted first.

    Each has its jobs and what they pay, the longest wait, and the workers online with the least that one asks.

    Args:
        queue: Only in this queue.
        limit: The most to list, up to 500.
    """
    with client.connect() as market:
        listed, names, token = market.read(ListKinds(queue, limit=limit)), market.names, market.token
    if json:
        print_json_array(to_json(kind, token.to_text) for kind in listed.kinds)
    elif listed.kinds:
        rows = [
            (*_row(kind, token), ", ".join(names.brief(one.published.publisher) for one in kind.published))
            for kind in listed.kinds
        ]
        print_table(("kind", "queue", *_NUMBERS, "described by"), rows, right=_NUMBERS)
    else:
        say("No work is wanted, offered or described.")
    if listed.more:
        say(f"There are {listed.more:,} more. Raise --limit, or give --queue.")


def _row(kind: Kind, token: Token) -> tuple[object, ...]:
    pays = dict.fromkeys(token.to_text(units) for units in (kind.lowest_pay, kind.highest_pay) if units is not None)
    waited = show_age(kind.waited_ms) if kind.open else None
    ask = None if kind.lowest_ask is None else token.to_text(kind.lowest_ask)
    return kind.kind, kind.queue, kind.open, kind.running, kind.auctions, " to ".join(pays), waited, kind.online, ask


@app.command
def show(kind: KindName, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Show the demand for a kind in each queue, and what members have published about it, under their names."""
    with client.connect() as market:
        found, names, token = market.kinds(kind=kind), market.names, market.token
    if not found:
        raise Refused("not_found", f"nobody wants, offers or has described {kind}. See: piecework kinds")
    if json:
        print_json_array(to_json(row, token.to_text) for row in found)
        return
    print_table(("kind", "queue", *_NUMBERS), [_row(row, token) for row in found], right=_NUMBERS)
    for published in (one.published for one in found[0].published):
        print(f"\nPublished by {names.full(published.publisher)} at {show_time(published.published_ms)}")
        for field in _TEXTS:
            if text := getattr(published, field):
                print(f"{field.replace('_', ' ')}:\n{quoted(text)}")


@app.command
def publish(
    kind: KindName,
    /,
    *,
    description: Text = "",
    payload_schema: FileName | None = None,
    result_schema: FileName | None = None,
    example: Text | None = None,
    link: Annotated[str, Parameter(metavar="URL")] | None = None,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Describe a kind under your name, in place of what you said before. Every member can read it, for good.

    Args:
        description: What the work is, in up to 2,000 characters.
        payload_schema: A file with the JSON Schema of a payload.
        result_schema: A file with the JSON Schema of a result.
        example: A payload, as text.
        link: Where the code is. Nothing ever fetches or runs it.
    """
    texts = dict(
        zip(_TEXTS, (description, link, _schema(payload_schema), _schema(result_schema), example), strict=True)
    )
    if not any(texts.values()):
        raise UsageError("there is nothing to publish. Give at least --description.")
    if link is not None and not link.startswith(("http://", "https://")):
        raise UsageError(f"--link takes an http:// or https:// URL, not {link!r}.")
    with client.connect() as market:
        market.send("publish_kind", kind=kind, **texts)
    say(f"Published. See it with: piecework kind show {kind}")


def _schema(file: Path | None) -> str | None:
    if file is None:
        return None
    if not isinstance(schema := read_value(None, file, is_json=True), dict | bool):
        raise Refused("invalid", f'{file} is no JSON Schema, which is an object such as {{"type": "string"}}.')
    return json_text(schema)


@app.command
def unpublish(kind: KindName, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """Take your description of a kind out of the catalogue."""
    with client.connect() as market:
        market.send("unpublish_kind", kind=kind)
    say(f"Your description of {kind} is no longer shown.")
