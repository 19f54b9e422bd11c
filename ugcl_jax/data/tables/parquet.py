"""The table in a Parquet file."""

from collections.abc import Iterable
from tempfile import SpooledTemporaryFile
from typing import Any

from ugcl_jax.data.limits import check_limit
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.frames import arrow, arrow_columns, graph_table, typed_table
from ugcl_jax.data.tables.spool import MEMORY_BYTES, PAGE_ROWS, spooled_columns
from ugcl_jax.data.tables.table import Table
from ugcl_jax.errors import InputError

_BYTES_PER_CELL = 8


def is_parquet(name: str, head: bytes) -> bool:
    """By name, or by the first bytes. `PAR1` alone may be the header of an assay."""
    return name.lower().endswith(".parquet") or head.startswith(b"PAR1\x15")


def parquet_table(
    name: str, blocks: Iterable[bytes], options: ReadOptions, is_of_graph: bool
) -> Table:
    """A graph's table is read whole. The columns of any other are spooled."""
    faults = arrow(name).ArrowException, OSError, ValueError, OverflowError, KeyError
    # The layout stands at the file's end, and neither a pipe nor an archive's member can seek.
    with SpooledTemporaryFile(MEMORY_BYTES) as copy:
        try:
            for block in blocks:
                copy.write(block)
            file = arrow(name, "pyarrow.parquet").ParquetFile(copy)
            check_limit("bytes", _unpacked_bytes(file.metadata), name, options)
            if is_of_graph:
                return graph_table(name, arrow_columns(file.read(use_threads=False)), options)
            return _spooled_table(name, file)
        except InputError:
            raise
        except faults as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise InputError(
                f"{name} cannot be read as Parquet ({cause}); get a fresh copy"
            ) from None


def _unpacked_bytes(metadata: Any) -> int:
    """Repeated values pack into almost nothing, so they are counted too."""
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    cells = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))
    return max(_BYTES_PER_CELL * cells, sum(group.total_byte_size for group in groups))


def _spooled_table(name: str, file: Any) -> Table:
    headers = typed_table(name, arrow_columns(file.schema_arrow.empty_table())).headers

    def rows() -> Iterable[tuple[str, ...]]:
        start = 0
        for batch in file.iter_batches(PAGE_ROWS, use_threads=False):
            yield from zip(*typed_table(name, arrow_columns(batch, start)).columns, strict=True)
            start += len(batch)

    return Table(name, headers, [*spooled_columns(rows(), len(headers))])
