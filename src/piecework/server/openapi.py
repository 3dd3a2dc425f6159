"""The API's OpenAPI document, made from the protocol's declarations."""

import inspect
from functools import cache
from importlib.metadata import version
from typing import Any

from piecework.protocol.file_requests import OCTETS, Upload
from piecework.protocol.http import JSON, TRANSACTIONS_PATH
from piecework.protocol.json_form import schemas
from piecework.protocol.queries import QUERIES
from piecework.protocol.replies import Problem, Receipt
from piecework.protocol.transactions import AnyInstruction, Envelope, Message
from piecework.server.file_routes import FILE_PATH, GetParameters, PutParameters
from piecework.server.wire import STATUS

_REFERENCE = "#/components/schemas/{name}"


@cache
def document() -> dict[str, Any]:
    replies = [query.reply_type() for query in QUERIES]
    types = [
        Envelope,
        Receipt,
        Problem,
        Message,
        AnyInstruction,
        *QUERIES,
        *replies,
        Upload,
        GetParameters,
        PutParameters,
    ]
    found, components = schemas(types, _REFERENCE)
    schema = dict(zip(types, found, strict=True))
    components["Message"]["properties"]["instructions"]["items"] = schema[AnyInstruction]

    def responses(reply: type) -> dict[str, Any]:
        codes = {status: [code for code in STATUS if STATUS[code] == status] for status in STATUS.values()}
        return {
            "200": {"description": reply.__name__, "content": {JSON: {"schema": schema[reply]}}},
            **{
                str(status): {"description": ", ".join(names), "content": {JSON: {"schema": schema[Problem]}}}
                for status, names in codes.items()
            },
        }

    paths: dict[str, Any] = {
        TRANSACTIONS_PATH: {
            "post": {
                "operationId": "SubmitTransaction",
                "description": "Commit a signed transaction. `message` is the base64 of a JSON `Message`.",
                "security": [{"token": []}, {}],
                "requestBody": {"required": True, "content": {JSON: {"schema": schema[Envelope]}}},
                "responses": responses(Receipt),
            }
        }
    }
    for query in QUERIES:
        operation: dict[str, Any] = {
            "operationId": query.__name__,
            "description": inspect.getdoc(query),
            "security": [{"token": []}, {}] if query.open_to_all else [{"token": []}],
            "responses": responses(query.reply_type()),
        }
        if query.method == "POST":
            operation["requestBody"] = {"required": True, "content": {JSON: {"schema": schema[query]}}}
        else:
            operation["parameters"] = _parameters(components.pop(query.__name__))
        paths[query.path] = {query.method.lower(): operation}
    octets = {OCTETS: {"schema": {"type": "string", "format": "binary"}}}

    def on_file(name: str, parameters: type, **rest: Any) -> dict[str, Any]:
        listed = _parameters(components.pop(parameters.__name__), in_path="sha256")
        about: dict[str, Any] = {
            "operationId": name,
            "description": inspect.getdoc(parameters),
            "security": [{"token": []}],
        }
        return about | {"parameters": listed} | rest

    content = {"200": {"description": "The content", "content": octets}}
    paths[FILE_PATH] = {
        "get": on_file("GetFile", GetParameters, responses=responses(Upload) | content),
        "post": on_file("PutFile", PutParameters, responses=responses(Upload), requestBody={"content": octets}),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Piecework", "version": version("piecework")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _parameters(declared: dict[str, Any], in_path: str = "") -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "in": "path" if name == in_path else "query",
            "required": name in declared["required"],
            "schema": _given(field),
        }
        for name, field in declared["properties"].items()
    ]


def _given(field: dict[str, Any]) -> dict[str, Any]:
    """A query string has no null: an optional parameter is left out."""
    return next((option for option in field.get("anyOf", ()) if option != {"type": "null"}), field)
