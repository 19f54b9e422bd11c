"""The tables that `.smi` and `.sdf` files are."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.finding import TableLayout, text_table
from ugcl_jax.data.tables.headers import has_roles
from ugcl_jax.data.tables.spool import Mapped, spooled, spooled_columns
from ugcl_jax.data.tables.table import Table

_SDF_FIELD = re.compile(r"^>[^<\n]*<([^>\n]+)>.*\n((?:.+\n)*)", re.MULTILINE)
_PAGE_RECORDS = 256


def _is_smiles_row(cells: list[str]) -> bool:
    from ugcl_jax.data.formats.smiles import is_smiles_row  # RDKit is slow to import.

    return is_smiles_row(cells)


LAYOUT = TableLayout("a 'smiles' column", lambda cells: has_roles(cells, "smiles"), _is_smiles_row)


def smi_table(name: str, lines: Sequence[str], options: ReadOptions) -> Table:
    """A line is a SMILES and a name, which may hold spaces, unless a header names the columns."""
    first = next(filter(str.strip, lines), "")
    if options.label or options.target or LAYOUT.is_header(first.split()):
        return text_table(name, lines, options, LAYOUT)
    rows = (
        (at, *[*line.strip().split(maxsplit=1), ""][:2])
        for at, line in enumerate(lines, 1)
        if line.strip() and line[0] != "#"
    )
    starts, smiles, ids = spooled_columns(rows, 3)
    return Table(name, ["smiles", "id"], [smiles, ids], starts)


def sdf_table(name: str, lines: Iterable[str]) -> tuple[Table, Sequence[str]]:
    """A table of the records' data fields, and the records."""
    records = spooled(_records(lines), _PAGE_RECORDS)
    headers = list(dict.fromkeys(key for record in records for key in _fields(record)))
    rows = ([fields.get(header, "") for header in headers] for fields in map(_fields, records))
    return Table(name, headers, [*spooled_columns(rows, len(headers))]), records


def with_titles(table: Table, records: Sequence[str]) -> Table:
    """`table` with the titles of its `records` as ids."""
    titles = Mapped(lambda record: record.partition("\n")[0].strip(), records)
    return replace(table, headers=[*table.headers, "id"], columns=[*table.columns, titles])


def _records(lines: Iterable[str]) -> Iterator[str]:
    record: list[str] = []
    for line in lines:
        if line.startswith("$$$$"):
            yield "".join(record)
            record = []
        else:
            record.append(line)
    if (last := "".join(record)).strip():
        yield last + "\n"


def _fields(record: str) -> dict[str, str]:
    return {key: value.strip() for key, value in _SDF_FIELD.findall(record)}
