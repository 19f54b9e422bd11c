"""Users' own tables: which kind a path holds, and its reader.

The molecule reader is imported only when it is needed, because it brings RDKit with it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.files import Files, is_container
from ugcl_jax.data.formats.document_tables import is_document_header, table_documents
from ugcl_jax.data.formats.graph_files import (
    folder_graphs,
    graph_files,
    graph_sheets,
    workbook_graphs,
)
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.cells import is_workbook, sheet_rows
from ugcl_jax.data.tables.finding import (
    TableLayout,
    data_files,
    parse_table,
    sheet_table,
    single_file,
)
from ugcl_jax.data.tables.headers import has_roles


def _is_smiles_row(cells: list[str]) -> bool:
    from ugcl_jax.data.formats.smiles import is_smiles_row

    return is_smiles_row(cells)


_LAYOUT = TableLayout(
    "a 'smiles' column (molecules) or the columns document, x0, y0, x1, y1 and text (documents); "
    "for a graph, give the folder that holds nodes.csv and edges.csv, or a workbook with "
    "the sheets nodes and edges",
    lambda cells: has_roles(cells, "smiles") or is_document_header(cells),
    _is_smiles_row,
)


def read_user_tables(
    path: Path | str, options: ReadOptions, featuriser: Mapping[str, Any] | None = None
) -> Dataset:
    """The molecules or documents in a file, or the graphs in a folder, archive or workbook.

    A folder or an archive that holds one table and no graph is read as that table.
    """
    with Files(Path(path), options) as files:
        if is_container(files.path) and (len(data_files(files)) != 1 or graph_files(files)):
            return folder_graphs(files, featuriser)
        name, content = single_file(files)
    if (suffix := Path(name).suffix.lower()) in (".smi", ".sdf"):
        from ugcl_jax.data.formats.molecules import sdf_molecules, smi_molecules

        read = smi_molecules if suffix == ".smi" else sdf_molecules
        return read(name, content, options, featuriser)
    if is_workbook(content):
        sheets = sheet_rows(name, content, options)
        if graph_sheets(name, sheets):
            return workbook_graphs(name, sheets, options, featuriser)
        table = sheet_table(name, sheets, _LAYOUT)
    else:
        table = parse_table(name, content, options, _LAYOUT)
    if is_document_header(table.headers):
        return table_documents(table, options, featuriser)
    from ugcl_jax.data.formats.molecules import table_molecules

    return table_molecules(table, options, featuriser)
