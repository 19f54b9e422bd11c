"""Users' own tables: which kind a path holds, and its reader.

The molecule reader is imported only when it is needed, because it brings RDKit with it.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.files import Files, is_container
from ugcl_jax.data.formats.document_tables import is_document_header, table_documents
from ugcl_jax.data.formats.graph_files import (
    LAYOUTS,
    folder_tables,
    graph_files,
    graph_sheets,
    require_tables,
    role_by_name,
    workbook_tables,
)
from ugcl_jax.data.formats.graph_tables import tables_dataset
from ugcl_jax.data.formats.molecule_files import LAYOUT, sdf_table, smi_table
from ugcl_jax.data.formats.network_parts import NetworkPart, is_network
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.progress import at_once
from ugcl_jax.data.tables.cells import sheet_rows, workbook_or_lines
from ugcl_jax.data.tables.finding import (
    TableLayout,
    data_files,
    sheet_table,
    single_file,
    text_table,
)
from ugcl_jax.data.tables.table import Table

_LAYOUT = TableLayout(
    "a 'smiles' column (molecules) or the columns document, x0, y0, x1, y1 and text (documents); "
    "for a graph, give the folder that holds nodes.csv and edges.csv, or a workbook with "
    "the sheets nodes and edges",
    lambda cells: LAYOUT.is_header(cells) or is_document_header(cells),
    LAYOUT.is_data,
)


class Reading(NamedTuple):
    """How one source is to be read.

    Attributes:
        is_one_of_several: if so, it may be a part of a network, even a lone table.
        follows_network: whether an earlier source was such a part.
    """

    options: ReadOptions
    featuriser: Mapping[str, Any] | None
    in_chunks: bool
    is_one_of_several: bool
    follows_network: bool


def read_user_tables(path: Path, reading: Reading) -> Iterator[Dataset] | NetworkPart:
    """The molecules or documents in a file, or the graphs in a folder, archive or workbook.

    A folder or an archive that holds one table and no graph is read as that table.
    """
    options = reading.options
    with Files(path, options) as files:
        if is_container(path) and (len(data_files(files)) != 1 or graph_files(files)):
            return _graphs(files.name, folder_tables(files, reading.is_one_of_several), reading)
        name, blocks = single_file(files)
        content = workbook_or_lines(name, blocks)
    role = role_by_name(name) if reading.is_one_of_several else None

    def is_of_network(cells: list[str]) -> bool:
        return role is not None and LAYOUTS[role].is_header(cells)

    layout = _LAYOUT._replace(is_header=lambda row: _LAYOUT.is_header(row) or is_of_network(row))
    if isinstance(content, bytes):
        sheets = sheet_rows(name, content, options)
        if graph_sheets(name, sheets):
            return _graphs(name, workbook_tables(name, sheets), reading)
        table = sheet_table(name, sheets, layout)
    elif (suffix := Path(name).suffix.lower()) == ".sdf":
        return _molecules(*sdf_table(name, content), reading)
    elif suffix == ".smi":
        return _molecules(smi_table(name, content, options), None, reading)
    else:
        table = text_table(name, content, options, layout)
    # The nodes of a network may have a column of SMILES.
    may_be_part = reading.follows_network or not _LAYOUT.is_header(table.headers)
    if role and may_be_part and is_of_network(table.headers):
        return _graphs(name, {role: table}, reading)
    if is_document_header(table.headers):
        return table_documents(table, options, reading.featuriser, reading.in_chunks)
    return _molecules(table, None, reading)


def _molecules(table: Table, records: Sequence[str] | None, reading: Reading) -> Iterator[Dataset]:
    from ugcl_jax.data.formats.molecules import sdf_molecules, table_molecules

    given = reading.options, reading.featuriser, reading.in_chunks
    if records is None:
        return table_molecules(table, *given)
    return sdf_molecules(table, records, *given)


def _graphs(
    name: str, tables: dict[str, Table], reading: Reading
) -> Iterator[Dataset] | NetworkPart:
    if reading.is_one_of_several and is_network(tables):
        return NetworkPart(name, tables)
    require_tables(name, tables)
    return at_once(tables_dataset(name, tables, reading.options, reading.featuriser))
