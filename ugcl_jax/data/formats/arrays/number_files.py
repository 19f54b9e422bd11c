"""Headerless files of comma-separated numbers, as TU and OGB write them."""

import io
import math
from collections.abc import Iterator
from typing import NoReturn

import numpy as np
import pandas as pd

from ugcl_jax.data.checks import check_length
from ugcl_jax.data.features.edges import left_out_if_faulty
from ugcl_jax.data.files import Files
from ugcl_jax.data.limits import check_limit
from ugcl_jax.errors import InputError

MAX_LINE_BYTES = 2**26
_MISSING = ["", "nan", "NaN"]


def read_numbers(
    files: Files,
    name: str,
    dtype: type[np.number],
    *,
    columns: int | None = None,
    missing: bool = False,
    are_nodes: bool = False,
) -> np.ndarray:
    """A (rows, columns) array of finite numbers, parsed in blocks to keep memory low.

    Args:
        files: the folder or archive.
        name: the member.
        dtype: `np.int32` for whole numbers, or a float type.
        columns: the width that every row must have; by default, the first row's.
        missing: read empty cells and `nan` as NaN instead of refusing them.
        are_nodes: a row is a node or a graph, so stop as soon as there are too many.
    """
    where = files.where(name)
    parts: list[np.ndarray] = []
    row = 1
    for block in _whole_lines(files.chunks(name), where, keep_blank_end=missing):
        if columns is None:
            columns = block.splitlines()[0].count(b",") + 1
            check_limit("features", columns, where, files.options)
        values = _parse(block, dtype, columns, missing)
        if values is None:
            _refuse(block, dtype, columns, missing, where, row)
        parts.append(values)
        row += len(values)
        if are_nodes:
            check_limit("nodes", row - 1, where, files.options)
    return np.concatenate(parts) if parts else np.empty((0, columns or 1), dtype)


def read_ragged(files: Files, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The float64 numbers of rows of any length, end to end, and how many each row has."""
    where, parts, lengths = files.where(name), [np.zeros(0)], list[int]()
    for block in _whole_lines(files.chunks(name), where, keep_blank_end=False):
        lines = block.splitlines()
        if (values := _parse(b"\n".join(lines).replace(b",", b"\n"), np.float64, 1, False)) is None:
            _refuse(block, np.float64, None, False, where, len(lengths) + 1)
        parts.append(values[:, 0])
        lengths += [line.count(b",") + 1 for line in lines]
    return np.concatenate(parts), np.array(lengths, int)


def read_optional(
    files: Files, file: str, dtype: type[np.number], rows: int, unit: str
) -> np.ndarray | None:
    """The numbers of a file with a row per `unit`, or None if there is no such file."""
    name = files.find(file)
    if name is None:
        return None
    values = read_numbers(files, name, dtype)
    check_length(values, rows, unit, files.where(name))
    return values


def read_edge_attributes(files: Files, file: str, edge_count: int) -> np.ndarray | None:
    """(E, D) float32, or None if the file is absent, has no row or, with a warning, is faulty.

    Read it last, so that it cannot use up the `max_bytes` that the other files need.
    """
    with left_out_if_faulty():
        values = read_optional(files, file, np.float32, edge_count, "edge")
        return values if edge_count else None
    return None


def _whole_lines(chunks: Iterator[bytes], where: str, keep_blank_end: bool) -> Iterator[bytes]:
    """Blocks that end where a line does. Blank lines wait to see whether anything follows."""
    rest = b""
    for chunk in chunks:
        text = rest + chunk
        end = text.rstrip().rfind(b"\n") + 1
        block, rest = text[:end], text[end:]
        if len(rest) > MAX_LINE_BYTES:
            raise InputError(f"{where} has a line of over {MAX_LINE_BYTES:,} bytes; check the file")
        if block:
            yield block
    if rest.strip():
        yield rest if keep_blank_end else rest.rstrip()


def _parse(block: bytes, dtype: type[np.number], columns: int, missing: bool) -> np.ndarray | None:
    """The block's numbers, or None if any is at fault."""
    if b"\0" in block:  # pandas would silently end the cell there
        return None
    try:
        values = pd.read_csv(
            io.BytesIO(block),
            header=None,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            na_filter=missing,
            na_values=_MISSING if missing else None,
            keep_default_na=False,
            names=range(columns) if missing and not block.partition(b"\n")[0].strip() else None,
        ).to_numpy()
    except (ValueError, OverflowError):
        return None
    if values.shape[1] != columns or values.dtype.kind not in "iuf":
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        narrowed = values.astype(dtype)
    if np.issubdtype(dtype, np.integer):
        return narrowed if (narrowed == values).all() else None
    return narrowed if (~np.isinf(narrowed) if missing else np.isfinite(narrowed)).all() else None


def _refuse(
    block: bytes,
    dtype: type[np.number],
    columns: int | None,
    missing: bool,
    where: str,
    first_row: int,
) -> NoReturn:
    """Go through a faulty block slowly, to name the row."""
    for row, line in enumerate(block.splitlines(), first_row):
        cells = [cell.strip() for cell in line.decode("utf-8-sig", errors="replace").split(",")]
        if columns not in (None, len(cells)):
            raise InputError(
                f"{where}, row {row}: expected {columns} comma-separated numbers, found "
                f"{len(cells)}; mend the row, or get a fresh copy if the file is cut short"
            )
        for cell in cells:
            fault = None if missing and cell in _MISSING else _fault(cell, dtype)
            if fault:
                raise InputError(f"{where}, row {row}: {cell[:40]!r} {fault}; mend that value")
    raise InputError(f"{where} is not plain comma-separated numbers; save it as such")


def _fault(cell: str, dtype: type[np.number]) -> str | None:
    try:
        value = float(cell)
    except ValueError:
        return "is not a number"
    if not math.isfinite(value):
        return "is not a finite number"
    is_whole = np.issubdtype(dtype, np.integer)
    if is_whole and not value.is_integer():
        return "is not a whole number"
    largest = np.iinfo(np.int32).max if is_whole else float(np.finfo(np.float32).max)
    return "is out of range" if abs(value) > largest else None
