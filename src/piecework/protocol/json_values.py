"""A Python value as JSON. What would arrive as something else, or with a part missing, is refused."""

import dataclasses
import math
from collections.abc import Iterable
from enum import Enum
from typing import Any

import msgspec


def _plain_scalar(value: Any) -> Any:
    """The encoder takes only the exact built-in types, and numpy's numbers are not among them."""
    if getattr(value, "shape", None) == () and getattr(getattr(value, "dtype", None), "kind", "?") in "biuf":
        return value.item()
    plain: Any = next((plain for plain in (float, int, str) if isinstance(value, plain)), None)
    if plain is not None:
        # This gives the value itself, whatever conversions the subclass defines.
        return plain(*plain.__getnewargs__(value))
    raise TypeError(f"JSON has no {type(value).__name__}" + ". Send its .tolist()" * hasattr(value, "tolist"))


encode = msgspec.json.Encoder(enc_hook=_plain_scalar).encode
encode_sorted = msgspec.json.Encoder(order="sorted").encode
decode = msgspec.json.Decoder().decode


def require_sendable(value: Any, path: str = "") -> None:
    """Raise a `ValueError` that names the first part of `value` that the encoder would quietly change."""
    where = f" at {path}" if path else ""
    if isinstance(value, bytes | bytearray | memoryview):
        raise ValueError(f"the bytes{where} would arrive as text. Send them as the whole value, or base64-encode them")
    if isinstance(value, set | frozenset):
        raise ValueError(f"the set{where} would arrive as a list in no fixed order. Send sorted(…) of it")
    if (isinstance(value, float) or getattr(value, "shape", None) == ()) and not math.isfinite(value):
        raise ValueError(f"JSON has no {value}{where}")
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise ValueError(f"the key {key!r}{where} would arrive as text. Make every key a str")
    for name, part in _parts(value):
        if type(part) not in (str, int, bool):
            require_sendable(part, f"{path}[{name!r}]")


def _parts(value: Any) -> Iterable[tuple[object, Any]]:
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
