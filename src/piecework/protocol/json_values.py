"""A Python value as JSON. What would arrive as something else, or with a part missing, is refused."""

import dataclasses
import math
from array import array
from collections.abc import Iterable
from enum import Enum
from functools import cache
from itertools import accumulate
from typing import Any, Final

import msgspec

from piecework.protocol.arrays import RawArray, is_array, to_raw
from piecework.protocol.files import File
from piecework.protocol.limits import MAX_JSON_DEPTH

BINARY: Final = (bytes, bytearray, memoryview)
_PARTS: Final = (*BINARY, File, RawArray)

_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))
_SCAN_BYTES: Final = 32 * 1024


class HasParts(TypeError):
    """The value holds a file or an array, which travel beside its JSON."""


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"JSON may nest {MAX_JSON_DEPTH} deep at most. Flatten it, or send it as bytes")


def _plain_other(value: Any) -> Any:
    """The encoder takes only the exact built-in types, which numpy's numbers and pydantic's models are not."""
    if getattr(value, "shape", None) == () and getattr(getattr(value, "dtype", None), "kind", "?") in "biuf":
        # A long double is its own item, since no Python number holds it.
        if not hasattr(item := value.item(), "dtype"):
            return item
        raise TypeError(f"JSON has no {type(value).__name__}. Send float(…) of it")
    plain: Any = next((plain for plain in (float, int, str) if isinstance(value, plain)), None)
    if plain is not None:
        # This gives the value itself, whatever conversions the subclass defines.
        return plain(*plain.__getnewargs__(value))
    if isinstance(value, File | RawArray) or is_array(value):
        raise HasParts(f"JSON has no {type(value).__name__}")
    if _is_model(value):
        return msgspec.to_builtins(_fields_of(value), builtin_types=_PARTS, enc_hook=_plain_field)
    way_out = ". Send piecework.File(path) for its content, or str(path)" * hasattr(value, "__fspath__")
    raise TypeError(f"JSON has no {type(value).__name__}{way_out}" + ". Send its .tolist()" * hasattr(value, "tolist"))


def _is_model(value: object) -> bool:
    return hasattr(value, "__pydantic_fields_set__")


def _fields_of(model: Any) -> Any:
    return model.model_dump(by_alias=_reads_its_aliases(model.__class__), round_trip=True)


@cache
def _reads_its_aliases(model: Any) -> bool:
    """A model that writes a field under one alias and reads it under another would get its default in its place."""
    to_visit, seen = [model.__pydantic_core_schema__], set()
    while to_visit:
        if isinstance(part := to_visit.pop(), dict | list | tuple) and id(part) not in seen:
            seen.add(id(part))
            if isinstance(part, dict) and part.get("serialization_alias") not in (None, part.get("validation_alias")):
                return False
            to_visit += part.values() if isinstance(part, dict) else part
    return True


def _plain_field(value: Any) -> Any:
    """pydantic knows how to write the types that only its models hold, such as URLs."""
    from pydantic_core import to_jsonable_python

    if hasattr(value, "get_secret_value"):
        raise TypeError("a secret would arrive as asterisks. If the worker may see it, send its .get_secret_value()")
    return to_raw(value) if is_array(value) else to_jsonable_python(value, fallback=_plain_other)


encode = msgspec.json.Encoder(enc_hook=_plain_other).encode
encode_sorted = msgspec.json.Encoder(order="sorted").encode
decode = msgspec.json.Decoder().decode


def to_plain(value: object, *, sort_keys: bool = False) -> Any:
    """`value` in the types of JSON, with its bytes, files and arrays left in their places."""
    return msgspec.to_builtins(
        value,
        builtin_types=_PARTS,
        enc_hook=lambda other: to_raw(other) if is_array(other) else _plain_other(other),
        order="sorted" if sort_keys else None,
    )


def require_sendable(value: Any, path: str = "") -> set[type]:
    """Raise a `ValueError` that names the first thing in `value` that the encoder would quietly change.

    Returns the parts that it holds: `File` for files, and `bytes` for bytes and arrays.
    """
    if _is_model(value):
        value = _fields_of(value)
    if isinstance(value, _PARTS) or is_array(value):
        return {File if isinstance(value, File) else bytes}
    where = f" at {path}" if path else ""
    if isinstance(value, set | frozenset):
        raise ValueError(f"the set{where} would arrive as a list in no fixed order. Send sorted(…) of it")
    if (isinstance(value, float) or getattr(value, "shape", None) == ()) and not math.isfinite(value):
        raise ValueError(f"JSON has no {value}{where}")
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise ValueError(f"the key {key!r}{where} would arrive as text. Make every key a str")
    held: set[type] = set()
    for name, member in _members(value):
        if type(member) not in (str, int, bool):
            held |= require_sendable(member, f"{path}[{name!r}]")
    return held


def _members(value: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Enum):
        return [("value", value.value)]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        attributes = [attribute.name for attribute in getattr(value, "__attrs_attrs__", ())]
        names = getattr(value, "__struct_fields__", attributes)
    return [(name, getattr(value, name, None)) for name in names]


def require_shallow(json: bytes, most: int = MAX_JSON_DEPTH) -> None:
    """Counts brackets without parsing, which would build millions of objects from a large document."""
    if json.count(b"[") + json.count(b"{") <= most:
        return
    structure = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_BRACKET_STEPS, _NOT_STRUCTURE)
    depth = in_string = 0
    for start in range(0, len(structure), _SCAN_BYTES):
        parts = structure[start : start + _SCAN_BYTES].replace(b'""', b"").split(b'"')
        steps = b"".join(parts[in_string::2])
        if max(accumulate(array("b", steps), initial=depth)) > most:
            raise TooDeep
        depth += 2 * steps.count(1) - len(steps)
        in_string = (in_string + len(parts) - 1) % 2
