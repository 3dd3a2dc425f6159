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
            names = [
                one.name for one in fields if not (_PANDAS_INDEX.fullmatch(one.name) and types.is_integer(one.type))
            ]
            batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
            yield from enumerate((row for batch in batches for row in _rows(batch.select(names), path)), 1)
        except (ArrowException, ValueError, OverflowError, OSError) as error:
            raise PieceworkError(f"{path} cannot be read as Parquet: {error}\nNothing was posted.") from None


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
