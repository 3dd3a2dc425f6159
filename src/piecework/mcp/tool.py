"""What a tool is: a function, the struct of its arguments, and the rights that it needs."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Final, get_type_hints

import msgspec
from msgspec import Meta, Struct

from piecework.protocol.errors import PieceworkError
from piecework.protocol.fields import Right
from piecework.protocol.limits import MAX_NAME_CHARS, MAX_REASON_CHARS

if TYPE_CHECKING:
    from piecework.mcp.call import Call

Answer = dict[str, Any]
Run = Callable[["Call", Any], Awaitable[Answer]]

MOST_JOBS: Final = 50

JobId = Annotated[int, Meta(ge=1, le=2**53)]
JobIds = Annotated[list[JobId], Meta(min_length=1, max_length=MOST_JOBS)]
Word = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
Money = Annotated[str, Meta(max_length=64, description='Tokens, as a decimal string such as "0.25".')]
Offset = Annotated[int, Meta(ge=0, le=2**53, description="The `next_offset` of the reply before.")]
Reason = Annotated[str, Meta(min_length=1, max_length=MAX_REASON_CHARS)]
WithFiles = Annotated[bool, Meta(description='Send each {"$file": PATH} as that file of the shared folder.')]


class Arguments(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Declined(PieceworkError):
    """This server will not do what was asked. The message quotes nobody else, so it is not marked as untrusted."""


@dataclass(frozen=True)
class Tool:
    """The name and the docstring of `run` are what the agent reads."""

    run: Run
    # A granted key needs one of these. A tool with none moves no money.
    rights: tuple[Right, ...] = ()
    needs_folder: bool = False

    @property
    def name(self) -> str:
        return self.run.__name__

    @property
    def description(self) -> str:
        return " ".join((inspect.getdoc(self.run) or "").split())

    @property
    def arguments(self) -> type[Arguments]:
        declared: type[Arguments] = get_type_hints(self.run)["asked"]
        return declared

    @property
    def schema(self) -> dict[str, Any]:
        _, components = msgspec.json.schema_components([self.arguments])
        schema: dict[str, Any] = components[self.arguments.__name__]
        # JSON Schema does not need these two, but a client may hand the schema to a model's API that does.
        for field in schema["properties"].values():
            if field.get("type") == "array":
                field.setdefault("items", {})
            if "enum" in (choice := field.get("items", field)):
                choice["type"] = "string"
        return schema
