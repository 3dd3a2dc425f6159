"""Turning a value that has arrived into the type that an annotation names, with msgspec or with pydantic."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Final, get_args, get_origin, is_typeddict

import msgspec
import msgspec.inspect

from piecework.protocol import json_values
from piecework.protocol.arrays import is_array
from piecework.protocol.errors import PieceworkError
from piecework.protocol.files import File
from piecework.protocol.parts import MAX_STORED_BYTES
from piecework.protocol.text import visible

Decoder = Callable[[Any], Any]

_LONGEST_MESSAGE: Final = 1000
_MOST_FIELDS_NAMED: Final = 5
_EXACT_IN_FLOAT: Final = 2**53
_NUMBER: Final = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_MOMENT: Final = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T")
_DAY: Final = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_BINARY_TYPES: Final = (msgspec.inspect.BytesType, msgspec.inspect.ByteArrayType, msgspec.inspect.MemoryViewType)


class WrongType(PieceworkError, ValueError):
    """A payload or a result does not fit the type that was asked for. The message names the field."""

    def __init__(self, message: str) -> None:
        # It can quote the sender's own text.
        super().__init__(visible(message[:_LONGEST_MESSAGE], lines=False))


def decoder_for(annotation: Any, folder: Callable[[], Path] | None = None) -> Decoder | None:
    """What decodes and validates a value, or None if the annotation says nothing, or no value could be made to fit.

    A whole value may be sent as bytes or as a file, so each is taken for the other. Bytes become a file in `folder`.
    """
    if annotation is bytes:
        return _as_bytes
    if annotation is File and folder is not None:
        return partial(_as_file, folder)
    try:
        if _has_model(annotation):
            return _pydantic_decoder(annotation)
        described = msgspec.inspect.type_info(annotation)
    except (TypeError, NameError):
        return None
    inside = list(_types_in(described, set()))
    custom = [each.cls for each in inside if isinstance(each, msgspec.inspect.CustomType)]
    if annotation in (Any, object) or not all(map(_can_make, custom)):
        return None
    # The numbers in a table's rows come as text. Where msgspec takes those, it also takes any text for base64.
    has_bytes = any(isinstance(each, _BINARY_TYPES) for each in inside)
    convert = (
        partial(_convert, annotation) if has_bytes else partial(_convert_cells, annotation, _moments_in(described))
    )
    if is_typeddict(annotation):
        # It is a dict either way, so the keys that it does not declare are kept.
        return lambda value: {**(fitted := convert(value)), **value, **fitted}
    return convert


def _convert(annotation: Any, value: Any, *, strict: bool = True) -> Any:
    try:
        # Without `builtin_types`, text where bytes belong would be read as base64.
        return msgspec.convert(value, annotation, strict=strict, builtin_types=json_values.BINARY, dec_hook=_make)
    except msgspec.ValidationError as error:
        raise WrongType(str(error)) from None


def _moments_in(described: Any) -> list[str]:
    """The fields that hold a `datetime`."""
    return [
        field.encode_name
        for field in getattr(described, "fields", ())
        if any(isinstance(each, msgspec.inspect.DateTimeType) for each in getattr(field.type, "types", [field.type]))
    ]


def _convert_cells(annotation: Any, moments: list[str], value: Any) -> Any:
    """Also takes text for a number or a `bool`, and a date for its midnight, which a workbook cannot tell from it."""
    with suppress(WrongType):
        return _convert(annotation, value)
    if isinstance(value, dict):
        value = value | {name: f"{value[name]}T00:00:00" for name in moments if _DAY.fullmatch(str(value.get(name)))}
    converted = _convert(annotation, value, strict=False)
    # Parts are left as they are, since only numbers and times can have been misread.
    _require_read_as_meant(value, msgspec.to_builtins(converted, enc_hook=lambda _: None))
    return converted


def _require_read_as_meant(sent: Any, read: Any, steps: tuple[str | int, ...] = ()) -> None:
    """msgspec would take 20300131 for seconds since 1970, and round a long whole number that is written with ".0"."""
    if isinstance(sent, dict) and isinstance(read, dict):
        for name in sent.keys() & read.keys():
            _require_read_as_meant(sent[name], read[name], (*steps, name))
    elif isinstance(sent, list) and isinstance(read, list | tuple):
        for at, (one, other) in enumerate(zip(sent, read, strict=False)):
            _require_read_as_meant(one, other, (*steps, at))
    elif isinstance(sent, str | int | float) and _NUMBER.fullmatch(text := str(sent)):
        if isinstance(read, str) and _MOMENT.match(read):
            raise WrongType(f"Expected a date and time in ISO 8601, got {text} - at `{_place(steps)}`")
        if type(read) is int and abs(read) >= _EXACT_IN_FLOAT and not text.lstrip("-").isdigit():
            raise WrongType(f"Expected `int` with no point or exponent, got {text} - at `{_place(steps)}`")


def _as_bytes(value: Any) -> Any:
    if not isinstance(value, File):
        return _convert(bytes, value)
    if value.size > MAX_STORED_BYTES:
        raise WrongType(f"Expected `bytes`, got a file of {value.size:,} bytes, too many for memory. Take a `File`")
    return value.locate().read_bytes()


def _as_file(folder: Callable[[], Path], value: Any) -> Any:
    if not isinstance(value, bytes):
        return _convert(File, value)
    (path := folder() / f"payload-{os.urandom(4).hex()}").write_bytes(value)
    return File(path)


def _types_in(described: Any, seen: set[int]) -> Iterator[Any]:
    """msgspec's description of a type, and all the parts of that. A type may contain itself."""
    if isinstance(described, tuple | msgspec.inspect.Type | msgspec.inspect.Field) and id(described) not in seen:
        seen.add(id(described))
        yield described
        names = getattr(described, "__struct_fields__", None)
        for inner in described if names is None else [getattr(described, name) for name in names]:  # type: ignore[union-attr]
            yield from _types_in(inner, seen)


def _can_make(kind: Any) -> bool:
    return kind in (File, object) or _is_array_type(kind) or _has_model(kind)


def _make(kind: Any, value: Any) -> Any:
    """msgspec checks that what this returns is of that kind, and adds the field's place to an error."""
    if _is_array_type(kind):
        return _as_array(kind, value)
    return _pydantic_decoder(kind)(value) if _has_model(kind) else value


def _is_array_type(kind: Any) -> bool:
    return "numpy" in sys.modules and (get_origin(kind) or kind) is sys.modules["numpy"].ndarray


def _as_array(kind: Any, value: Any) -> Any:
    """A list will do, since a client in another language may have no arrays. `NDArray[X]` also gives the dtype."""
    numpy = sys.modules["numpy"]
    if not (is_array(value) or isinstance(value, list)) or (array := numpy.asarray(value)).dtype.hasobject:
        raise TypeError(f"Expected an array, got `{type(value).__name__}`")
    if isinstance(value, list) and array.tolist() != value:
        raise TypeError("Expected an array, got a list whose values are of different types")
    wanted: Any = next(iter(get_args(get_args(kind)[1])), None) if get_args(kind) else None
    if wanted not in numpy.sctypeDict.values():
        return array
    if array.dtype.kind in "iu" and numpy.dtype(wanted).kind in "iu":
        fits = numpy.array_equal(array.astype(wanted), array)
    else:
        fits = not array.size or numpy.can_cast(array.dtype, wanted, "same_kind")
    if fits:
        # A number that is too large for a narrower float would become an infinity.
        with suppress(FloatingPointError), numpy.errstate(over="raise"):
            return array.astype(wanted, copy=False)
    raise TypeError(f"Expected an array of {wanted.__name__}, got {array.dtype} values that do not fit")


def _has_model(annotation: Any) -> bool:
    return hasattr(annotation, "__pydantic_validator__") or any(map(_has_model, get_args(annotation)))


@cache
def _pydantic_decoder(annotation: Any) -> Decoder:
    import pydantic

    # A model has a configuration of its own, and refuses another.
    config = pydantic.ConfigDict(arbitrary_types_allowed=True) if get_args(annotation) else None
    adapter = pydantic.TypeAdapter(annotation, config=config)

    def decode(value: Any) -> Any:
        try:
            # Only from JSON does a strict model take text for a date, or a list for a tuple. Parts cannot be JSON.
            if json_values.require_sendable(value):
                return adapter.validate_python(value, strict=False, by_name=True)
            return adapter.validate_json(json_values.encode(value), by_name=True)
        except pydantic.ValidationError as error:
            flaws = error.errors()[:_MOST_FIELDS_NAMED]
            raise WrongType("; ".join(f"{flaw['msg']} - at `{_place(flaw['loc'])}`" for flaw in flaws)) from None

    return decode


def _place(steps: tuple[str | int, ...]) -> str:
    """As msgspec writes it."""
    return "$" + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
