"""Tables from typed columns: DataFrames, Arrow tables, lists of rows and mappings of columns.

Each value becomes the text that a file would hold, so that one set of rules reads both.
"""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.headers import folded
from ugcl_jax.data.tables.table import Table, as_cell
from ugcl_jax.errors import InputError, listing, quoted

Columns: TypeAlias = list[tuple[str, Sequence[Any]]]
"""Headers with their values."""


def is_frame(data: Any) -> bool:
    """Whether `data` is pandas' DataFrame, or a table that converts through Arrow."""
    has_columns = hasattr(type(data), "columns") or hasattr(type(data), "schema")
    return is_pandas(data) or (has_columns and hasattr(data, "__arrow_c_stream__"))


def is_pandas(data: Any) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def listed(data: Any) -> list[Any] | None:
    """The entries of a list, a tuple, an array or a Series; None for anything else."""
    if isinstance(data, list | tuple | range):
        return list(data)
    for method in ("tolist", "to_list", "to_pylist"):
        if hasattr(type(data), method):
            entries = getattr(data, method)()
            return entries if isinstance(entries, list) else None
    return None


def arrow(name: str, module: str = "pyarrow") -> Any:
    """A module of pyarrow, which is needed to read `name`."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"reading {name} needs pyarrow; run pip install pyarrow") from None


def columns_of(name: str, data: Any) -> Columns:
    """Those of a frame, a mapping of columns, or a list of rows, which are dicts or tuples."""
    if is_pandas(data):
        levels = [n for n in data.index.names if n is not None and n not in data.columns]
        given = [*((level, data.index.get_level_values(level)) for level in levels), *data.items()]
        return [(as_cell(header), _pandas_values(values)) for header, values in given]
    if is_frame(data):
        pyarrow = arrow(name)
        try:
            return arrow_columns(pyarrow.table(data))
        except (pyarrow.ArrowException, TypeError, ValueError, OverflowError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{name} does not convert through Arrow ({cause})") from error
    if isinstance(data, Mapping):
        return _mapped_columns(name, data)
    rows = listed(data)
    if rows is None:
        raise InputError(f"{name}: got {type(data).__name__}; give a DataFrame or a list of dicts")
    if all(isinstance(row, Mapping) for row in rows):
        return record_columns(rows)
    return _numbered_columns(name, rows)


def record_columns(records: Sequence[Mapping[Any, Any]]) -> Columns:
    """A column for each key that any of `records` has."""
    keys = dict.fromkeys(key for record in records for key in record)
    return [(as_cell(key), [record.get(key) for record in records]) for key in keys]


def arrow_columns(table: Any, start: int = 0) -> Columns:
    """Those of an Arrow table, or of its rows from `start` on, with the index that pandas noted."""
    columns: Columns = []
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        # Evenly spaced numbers are not stored, and only a name makes them data.
        if isinstance(index, dict) and index["name"] not in (None, *table.column_names):
            numbers = range(index["start"], index["stop"], index["step"])
            columns.append((as_cell(index["name"]), numbers[start : start + len(table)]))
    columns = [(header, numbers) for header, numbers in columns if len(numbers) == len(table)]
    for header, column in zip(table.column_names, table.columns, strict=True):
        is_narrow = str(column.type) in ("float", "halffloat")
        values = list(column.to_numpy(zero_copy_only=False)) if is_narrow else column.to_pylist()
        columns.append(("" if header.startswith("__index_level_") else as_cell(header), values))
    return columns


def typed_table(name: str, columns: Columns) -> Table:
    if not columns:
        raise InputError(f"{name} has no columns")
    cells: list[Sequence[str]] = [list(map(as_cell, values)) for _, values in columns]
    return Table(name, [header for header, _ in columns], cells)


def graph_table(name: str, columns: Columns, options: ReadOptions) -> Table:
    """A table of nodes or edges, where a column of vectors gives a column for each component."""
    ignored = set(map(folded, options.ignore))
    spread: Columns = []
    for header, values in columns:
        parts = None if folded(header) in ignored else _components(values)
        if parts is None:
            spread.append((header, values))
        else:
            spread += [(f"{header}[{at}]", part) for at, part in enumerate(parts)]
    return typed_table(name, spread)


def _pandas_values(column: Any) -> list[Any]:
    # As a Python float, float32's 0.1 would be spelt 0.10000000149011612.
    is_narrow = column.dtype.kind == "f" and getattr(column.dtype, "itemsize", 8) < 8
    return list(column.to_numpy()) if is_narrow else column.tolist()


def _mapped_columns(name: str, data: Mapping[Any, Any]) -> Columns:
    columns: Columns = []
    for key, given in data.items():
        if (values := listed(given)) is None:
            raise InputError(
                f"{name}: {quoted(str(key))} is of type {type(given).__name__}; give a list of "
                "values for each column, or a list of dicts with one for each row"
            )
        columns.append((as_cell(key), values))
    if len({len(values) for _, values in columns}) > 1:
        counts = listing(f"{header}: {len(values):,}" for header, values in columns)
        raise InputError(f"{name}: the columns differ in length ({counts}); give a value per row")
    return columns


def _numbered_columns(name: str, rows: list[Any]) -> Columns:
    """Rows without a header, whose columns are called 1, 2, ..."""
    kind = Mapping if isinstance(rows[0], Mapping) else list | tuple
    for number, row in enumerate(rows, 1):
        if not isinstance(row, kind) or (kind is not Mapping and len(row) != len(rows[0])):
            raise InputError(
                f"{name}, row {number}: got {type(row).__name__} {quoted(str(row))}; "
                "give every row as a dict, or as a tuple of the same length"
            )
    return [(str(at), values) for at, values in enumerate(zip(*rows, strict=True), 1)]


def _components(values: Sequence[Any]) -> list[list[float]] | None:
    """The columns of `values`, if all that are not missing are vectors of one length."""
    first = next((value for value in values if value is not None and as_cell(value)), None)
    if not listed(first):
        return None
    vectors = [listed(value) for value in values]
    if any(v is None and as_cell(value) for v, value in zip(vectors, values, strict=True)):
        return None
    blank = [None] * len(first)  # type: ignore[arg-type]
    with suppress(TypeError, ValueError, OverflowError):
        matrix = np.array([blank if vector is None else vector for vector in vectors], float)
        if matrix.ndim == 2:
            return matrix.T.tolist()
    return None
