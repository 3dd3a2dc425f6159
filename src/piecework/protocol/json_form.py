"""The JSON form of declared types: objects with named fields, amounts as decimal strings and hashes as hex."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct, inspect

from piecework.protocol.errors import Refused

_DECIMAL = re.compile(r"[0-9]{1,20}")
_HEX = re.compile(r"[0-9a-f]{64}")
_BYTES = re.compile(r"(?:[0-9a-f]{2})*")


def _form_of(declared: inspect.Type) -> str | None:
    if isinstance(declared, inspect.Metadata):
        return (declared.extra or {}).get("json")
    if isinstance(declared, inspect.UnionType):
        return next(filter(None, map(_form_of, declared.types)), None)
    return None


@cache
def field_forms(struct: type[Struct]) -> dict[str, str | None]:
    """For each field: `decimal` for an amount, `hex` for a hash, `bytes` for other bytes, or None."""
    declared = inspect.type_info(struct)
    assert isinstance(declared, inspect.StructType)
    return {field.name: _form_of(field.type) for field in declared.fields}


def to_json(value: Any, amount: Callable[[int], str] = str) -> Any:
    """`value` as what a JSON encoder takes. `amount` writes base units."""
    if isinstance(value, Struct):
        fields = {}
        for name, form in field_forms(type(value)).items():
            field = getattr(value, name)
            if form is None or field is None:
                fields[name] = to_json(field, amount)
            else:
                fields[name] = amount(field) if form == "decimal" else field.hex()
        return fields
    if isinstance(value, (list, tuple)):
        return [to_json(item, amount) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item, amount) for key, item in value.items()}
    return value


def from_json(struct: type[Struct], fields: Mapping[str, Any], *, amounts_as_text: bool) -> dict[str, Any]:
    """The fields of a flat `struct`, with its hashes as bytes and its amounts as integers."""
    converted = dict(fields)
    for name, form in field_forms(struct).items():
        value = fields.get(name)
        if value is None:
            continue
        if form == "hex":
            converted[name] = bytes.fromhex(_matching(_HEX, value, f"{name} is 64 lower-case hex digits."))
        elif form == "bytes":
            converted[name] = bytes.fromhex(_matching(_BYTES, value, f"{name} is pairs of lower-case hex digits."))
        elif form == "decimal" and amounts_as_text:
            converted[name] = int(_matching(_DECIMAL, value, f'{name} is base units in a string, such as "250000".'))
    return converted


def _matching(pattern: re.Pattern[str], value: object, complaint: str) -> str:
    if not isinstance(value, str) or not pattern.fullmatch(value):
        raise Refused("invalid", complaint)
    return value


def schemas(types: list[Any], ref_template: str) -> tuple[tuple[dict[str, Any], ...], dict[str, Any]]:
    """JSON Schemas for `types`, and the components that they refer to."""
    found, components = msgspec.json.schema_components(types, ref_template=ref_template)
    arrays = {struct.__name__: struct for struct in _array_structs(Struct)}
    for name, schema in components.items():
        if "prefixItems" in schema:
            properties = dict(zip(arrays[name].__struct_fields__, schema["prefixItems"], strict=True))
            kept = {key: schema[key] for key in ("title", "description") if key in schema}
            components[name] = {**kept, "type": "object", "properties": properties, "required": list(properties)}
    _describe_forms(components)
    return found, components


def _array_structs(base: type[Struct]) -> list[type[Struct]]:
    return [
        struct
        for struct in base.__subclasses__()
        if struct.__struct_config__.array_like and struct.__module__.startswith(__package__)
    ]


def _describe_forms(schema: Any) -> None:
    """msgspec describes an amount as an integer, and a hash as base64."""
    if isinstance(schema, dict):
        if schema.get("format") == "amount" and schema["type"] == "integer":
            not_zero = "(?!0+$)" if schema.pop("minimum", 0) else ""
            schema |= {"type": "string", "pattern": f"^{not_zero}{_DECIMAL.pattern}$"}
            if "default" in schema:
                schema["default"] = str(schema["default"])
        elif schema.get("format") == "hash":
            schema |= {"pattern": f"^{_HEX.pattern}$", "minLength": 64, "maxLength": 64, "contentEncoding": "base16"}
        elif schema.get("format") == "bytes":
            schema |= {"pattern": f"^{_BYTES.pattern}$", "contentEncoding": "base16"}
            if "maxLength" in schema:
                # It was counted in base64, which has four characters for three bytes.
                schema["maxLength"] = schema["maxLength"] // 4 * 6
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            _describe_forms(part)
