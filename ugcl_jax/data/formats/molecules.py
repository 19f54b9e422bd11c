"""Molecules from SMILES tables, `.smi` and `.sdf` files, and Python sequences."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rdkit import RDConfig

from ugcl_jax.data.checks import check_kind
from ugcl_jax.data.dataset import Dataset, Unreadable
from ugcl_jax.data.features.atoms import AROMATIC_COLUMN, STEREO_LABELS
from ugcl_jax.data.features.featureless import with_fallback
from ugcl_jax.data.formats.smiles import Parsed, is_smiles_row, parse_mol_blocks, parse_smiles
from ugcl_jax.data.limits import check_limit
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.cells import decode
from ugcl_jax.data.tables.choosing import lone_table
from ugcl_jax.data.tables.finding import TableLayout, parse_table
from ugcl_jax.data.tables.headers import has_roles, matches
from ugcl_jax.data.tables.label_columns import LabelColumns, chosen_labels
from ugcl_jax.data.tables.table import Table, as_cell, text_array
from ugcl_jax.errors import InputError, notify
from ugcl_jax.graphs.collection import GraphSet

KIND = "molecules"
_LAYOUT = TableLayout("a 'smiles' column", lambda cells: has_roles(cells, "smiles"), is_smiles_row)
_SDF_FIELD = re.compile(r"^>[^<\n]*<([^>\n]+)>.*\n((?:.+\n)*)", re.MULTILINE)


def smi_molecules(
    name: str, content: bytes, options: ReadOptions, featuriser: Mapping[str, Any] | None
) -> Dataset:
    """A line is a SMILES and a name, which may hold spaces, unless a header names the columns."""
    lines = enumerate(decode(name, content).split("\n"), 1)
    rows = {at: line for at, line in lines if line.strip()}
    if (
        options.label
        or options.target
        or any(_LAYOUT.is_header(line.split()) for line in list(rows.values())[:1])
    ):
        return table_molecules(parse_table(name, content, options, _LAYOUT), options, featuriser)
    cells = {at: [*row.split(maxsplit=1), ""] for at, row in rows.items() if row[0] != "#"}
    columns = [[row[at].strip() for row in cells.values()] for at in (0, 1)]
    table = Table(name, ["smiles", "id"], [*columns], list(cells))
    return table_molecules(table, options, featuriser)


def sdf_molecules(
    name: str, content: bytes, options: ReadOptions, featuriser: Mapping[str, Any] | None
) -> Dataset:
    """Records are rows and their data fields are columns; a record's title is its default id."""
    check_kind(featuriser, KIND, name)
    records = re.split(r"^\$\$\$\$.*\n?", decode(name, content) + "\n", flags=re.MULTILINE)
    records = records if records[-1].strip() else records[:-1]
    fields = [{key: value.strip() for key, value in _SDF_FIELD.findall(r)} for r in records]
    headers = list(dict.fromkeys(key for record in fields for key in record))
    columns = [[record.get(header, "") for record in fields] for header in headers]
    table = lone_table(Table(name, headers, [*columns]), {}, options, featuriser)
    if not matches(table.headers, "molecule"):
        titles = [record.partition("\n")[0].strip() for record in records]
        table = Table(name, [*table.headers, "id"], [*table.columns, titles])
    label = chosen_labels(table, options, _roles(table, matches(table.headers, "smiles")))
    parsed = parse_mol_blocks(records)
    return _reported(table, _dataset(table, label, parsed, options, featuriser), options)


def from_smiles(
    smiles: Iterable[str],
    labels: Iterable[object] | None = None,
    *,
    ids: Iterable[object] | None = None,
    name: str = "molecules",
    options: ReadOptions | None = None,
    featuriser: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dataset from SMILES strings. A label that is None, NaN or empty means unlabelled."""
    given = {"smiles": smiles, "label": labels, "id": ids}
    columns = {}
    for header, values in given.items():
        if isinstance(values, str):
            raise InputError(f"{name}: {header} is one string; give a list with one per molecule")
        if values is not None:
            columns[header] = [as_cell(value) for value in values]
    if len({len(cells) for cells in columns.values()}) > 1:
        counts = ", ".join(f"{len(cells)} for {header}" for header, cells in columns.items())
        raise InputError(f"{name}: the numbers of values differ ({counts}); give one per molecule")
    table = Table(name, list(columns), list(columns.values()))
    return table_molecules(table, options or ReadOptions(), featuriser)


def nci_demo(featuriser: Mapping[str, Any] | None = None) -> Dataset:
    """The NCI molecules that RDKit ships, labelled by their number of aromatic atoms.

    The atoms' aromatic flag is withheld, since the label is its sum. The few rows that RDKit
    itself rejects are listed in `unreadable`.
    """
    lines = (Path(RDConfig.RDDataDir) / "NCI" / "first_5K.smi").read_text().splitlines()
    table = Table("NCI molecules", ["smiles", "id"], list(zip(*map(str.split, lines), strict=True)))
    dataset = _dataset(
        table, LabelColumns(None), parse_smiles(table.columns[0]), ReadOptions(), None
    )
    flags = dataset.graphs.features[:, AROMATIC_COLUMN]
    counts = np.add.reduceat(flags, dataset.graphs.offsets[:-1]).astype(int)
    check_kind(featuriser, KIND, table.name)
    wanted = featuriser or {"features": "atoms", "aromatic_flag": False}
    dataset = replace(dataset, labels=text_array(counts))
    return _with_features(dataset, wanted["features"], wanted["aromatic_flag"])


def table_molecules(
    table: Table, options: ReadOptions, featuriser: Mapping[str, Any] | None = None
) -> Dataset:
    """The molecules of a table. Without a header, SMILES are its first column."""
    check_kind(featuriser, KIND, table.name)
    roles = {"smiles": matches(table.headers, "smiles") or [0]}
    table = lone_table(table, roles, options, featuriser)
    smiles = table.find("smiles") or 0
    label = chosen_labels(table, options, _roles(table, [smiles]))
    others = [at for at, header in enumerate(table.headers) if header and at != smiles]
    if label == LabelColumns(None) and len(others) == 1 and not options.earlier.targets:
        header = [table.headers[others[0]]]
        if not any(matches(header, role) for role in ("smiles", "molecule", "split", "task")):
            label = LabelColumns(others[0])
    parsed = parse_smiles(table.columns[smiles])
    return _reported(table, _dataset(table, label, parsed, options, featuriser), options)


def _roles(table: Table, structure: list[int]) -> dict[str, list[int]]:
    smiles = [*structure, *matches(table.headers, "smiles")]
    return {"smiles": smiles, "id": matches(table.headers, "molecule")}


def _dataset(
    table: Table,
    columns: LabelColumns,
    parsed: Parsed,
    options: ReadOptions,
    featuriser: Mapping[str, Any] | None,
) -> Dataset:
    if len(table) == 0:
        raise InputError(f"{table.name} holds no molecules; add a row for each")
    check_limit("nodes", parsed.graphs.node_count, table.name, options)
    rows, label = np.fromiter(parsed.canonical, np.int64), columns.label
    ids = table.ids(next((c for c in matches(table.headers, "molecule") if c != label), None))
    keys = text_array(parsed.canonical.values())
    split, task = table.split(label), table.task(label)
    dataset = Dataset(
        "graphs",
        parsed.graphs,
        labels=table.labels(label)[rows],
        ids=ids[rows],
        rows=rows + 1,
        name=table.name,
        feature_note="",
        featuriser={},
        split=None if split is None else split[rows],
        task=None if task is None else task[rows],
        groups=np.unique(keys, return_inverse=True)[1],
        keys=keys,
        unreadable=tuple(Unreadable(row + 1, ids[row], why) for row, why in parsed.faults.items()),
        **columns.fields(table, rows),
    )
    if featuriser is not None:
        return _with_features(dataset, featuriser["features"], featuriser["aromatic_flag"])
    if options.features not in ("auto", "constant", "degree"):
        raise InputError(f"{table.name} holds molecules; set features to auto, degree or constant")
    features = "atoms" if options.features == "auto" else options.features
    return _with_features(dataset, features, options.aromatic_flag)


def _with_features(dataset: Dataset, features: str, aromatic_flag: bool) -> Dataset:
    """`dataset`, which has all 74 atom features, with those that were asked for."""
    graphs, note = _reduced(dataset.graphs, features, aromatic_flag)
    assert graphs.parents is not None
    graphs = replace(graphs, parents=_reduced(graphs.parents, features, aromatic_flag)[0])
    featuriser = {"kind": KIND, "features": features, "aromatic_flag": aromatic_flag}
    return replace(dataset, graphs=graphs, feature_note=note, featuriser=featuriser)


def _reduced(graphs: GraphSet, features: str, aromatic_flag: bool) -> tuple[GraphSet, str]:
    """Descriptors and bond orders would give away what is withheld of the atoms."""
    if features == "atoms" and aromatic_flag:
        return graphs, "74 atom features"
    assert graphs.edge_features is not None
    stereo = graphs.edge_features[:, -len(STEREO_LABELS) :]
    graphs = replace(graphs, edge_features=stereo, graph_features=None)
    if features != "atoms":
        return with_fallback(graphs, features)
    others = np.delete(graphs.features, AROMATIC_COLUMN, axis=1)
    return replace(graphs, features=others), "73 atom features, the aromatic flag withheld"


def _reported(table: Table, dataset: Dataset, options: ReadOptions) -> Dataset:
    """`dataset`, after a warning or an error about its unreadable rows."""
    if not dataset.unreadable:
        return dataset
    first, count = dataset.unreadable[0], len(dataset.unreadable)
    if options.strict:
        raise table.error(first.row - 1, f"{first.reason}; correct it, or leave out --strict")
    places = table.places([entry.row - 1 for entry in dataset.unreadable], most=20)
    notify(
        f"{table.name}: skipped {count:,} invalid molecule{'s' * (count > 1)} in {places}; "
        f"in row {first.row}, {first.reason}"
    )
    return dataset
