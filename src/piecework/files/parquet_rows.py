"""Parquet: a row is an object, and its values keep their types."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from piecework.files.text import Row, open_bytes
from piecework.protocol.errors import PieceworkError

# A row may hold a whole document, so few are in memory at once.
_BATCH_ROWS: Final = 256
_READ_BYTES: Final = 1 << 20
# pandas stores a filtered table's old row numbers so. With them, a row that only moved would be paid for again.
_PANDAS_INDEX: Final = re.compile(r"__index_level_\d+__")
_EXTENSIONS_READ_EXACTLY: Final = ("arrow.uuid", "arrow.json", "arrow.bool8")
_WAYS_OUT: Final = {
    "pandas.period": "Convert it with .astype(str) or .dt.to_timestamp().",
    "pandas.interval": "Convert it with .astype(str), or save its ends as two columns.",
    "arrow.fixed_shape_tensor": "Save it as nested lists.",
}


def parquet_rows(path: Path) -> Iterator[Row]:
    try:
        from pyarrow import ArrowException, parquet, types  # type: ignore[import-untyped]
    except ImportError:
        raise PieceworkError("Parquet needs its reader. Install Piecework with the extra [parquet].") from None
    with open_bytes(path) as file:
        try:
            table = parquet.ParquetFile(file, buffer_size=_READ_BYTES, pre_buffer=False)
            fields = table.schema_arrow
            if repeated := [name for name, count in Counter(fields.names).items() if count > 1]:
                raise PieceworkError(f"{path} has several columns named {repeated[0]!r}. Rename them.")
            _require_plain_types(table, path)
            names = [
                one.name for one in fields if not (_PANDAS_INDEX.fullmatch(one.name) and types.is_integer(one.type))
            ]
            batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
            rows = (row for batch in batches for row in _rows(batch.select(names), path))
            yield from enumerate(_with_range_index(rows, table, path), 1)
        except (ArrowException, ValueError, OverflowError, OSError) as error:
            raise PieceworkError(f"{path} cannot be read as Parquet: {error}\nNothing was posted.") from None


def _require_plain_types(table: Any, path: Path) -> None:
    """An extension type would arrive as what stores it: the month 2030-01 as 720, or a matrix as one flat list."""
    fields = table.schema_arrow
    found = [(field.name, extension) for field in fields for extension in _unread_extensions(field)]
    # Parquet's own interval, as DuckDB writes it, would arrive as twelve bytes.
    found += [(column.path, "INTERVAL") for column in table.schema if column.converted_type == "INTERVAL"]
    if found:
        name, extension = found[0]
        way_out = _WAYS_OUT.get(extension, "Save it as text, numbers or lists, or leave it out.")
        raise PieceworkError(
            f"column {name!r} of {path} has the type {extension}, whose stored values would lose their meaning. "
            f"{way_out}\nNothing was posted."
        )


def _unread_extensions(field: Any) -> Iterator[str]:
    # An extension that no loaded library has registered is only named in the field's metadata.
    unregistered = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    name = getattr(field.type, "extension_name", unregistered)
    is_vector = name == "arrow.fixed_shape_tensor" and len(getattr(field.type, "shape", ())) == 1
    if name and name not in _EXTENSIONS_READ_EXACTLY and not is_vector:
        yield name
    for place in range(field.type.num_fields):
        yield from _unread_extensions(field.type.field(place))


def _with_range_index(rows: Iterator[dict[str, Any]], table: Any, path: Path) -> Iterator[dict[str, Any]]:
    """pandas stores an index of evenly spaced integers only as a note. Any other index is the last column."""
    fields = table.schema_arrow
    match fields.pandas_metadata:
        case {
            "index_columns": [
                {"kind": "range", "name": label, "start": int(start), "stop": int(stop), "step": int(step)}
            ]
        }:
            name, values = str(label), range(start, stop, step)
        case _:
            return rows
    # Without a name these are row numbers, wherever they start.
    if label is None or _PANDAS_INDEX.fullmatch(name) or name in fields.names:
        return rows
    if not fields.names:
        return ({name: value} for value in values)
    if len(values) != table.metadata.num_rows:
        raise PieceworkError(
            f"{path} has {table.metadata.num_rows} rows, but pandas' note of its index {name!r} is for {len(values)}, "
            "so the rows have lost their index. Make it a column with reset_index() before the table is first saved."
            "\nNothing was posted."
        )
    return (row | {name: value} for row, value in zip(rows, values, strict=True))


def _rows(batch: Any, path: Path) -> Any:
    """Times in nanoseconds would come as pandas' own objects wherever that is installed, and some cut short."""
    import pyarrow

    for place, field in enumerate(batch.schema):
        if (coarser := _in_microseconds(field.type)) != field.type:
            try:
                batch = batch.set_column(place, field.name, batch.column(place).cast(coarser))
            except pyarrow.ArrowInvalid:
                raise PieceworkError(
                    f"column {field.name!r} of {path} has times that are finer than a microsecond. Round them, or "
                    "save them as text or integers.\nNothing was posted."
                ) from None
    return batch.to_pylist()


def _in_microseconds(type: Any) -> Any:
    import pyarrow

    if getattr(type, "unit", None) == "ns":
        if isinstance(type, pyarrow.TimestampType):
            return pyarrow.timestamp("us", type.tz)
        return pyarrow.time64("us") if isinstance(type, pyarrow.Time64Type) else pyarrow.duration("us")
    if isinstance(type, pyarrow.StructType):
        return pyarrow.struct([field.with_type(_in_microseconds(field.type)) for field in type])
    if isinstance(type, pyarrow.MapType):
        return pyarrow.map_(_in_microseconds(type.key_type), _in_microseconds(type.item_type))
    is_list = isinstance(type, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType)
    if is_list and (item := _in_microseconds(type.value_type)) != type.value_type:
        return pyarrow.large_list(item)
    return type
