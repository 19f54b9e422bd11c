"""One network from several paths, each with some of its nodes, some of its edges, or both."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.formats.graph_tables.reading import tables_dataset
from ugcl_jax.data.joining import joined_name
from ugcl_jax.data.limits import check_limit
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.columns import headed_columns
from ugcl_jax.data.tables.headers import folded, matches, named
from ugcl_jax.data.tables.numerals import is_missing, is_numeric, numbers
from ugcl_jax.data.tables.table import Table, as_name
from ugcl_jax.errors import InputError, quoted
from ugcl_jax.graphs.indexing import offsets_of

_IDS = {"nodes": ("node",), "edges": ("source", "target")}
_OTHER_ROLES = {"nodes": ("label", "split", "task"), "edges": ("weight",)}


class NetworkPart(NamedTuple):
    """What one path holds of a network: the table `nodes`, `edges`, or both."""

    name: str
    tables: Mapping[str, Table]


@dataclass(frozen=True, eq=False)
class _Stacked(Table):
    """Rows of several `parts`. Row r is row `origins[r]` of all of theirs, counted on."""

    parts: Sequence[Table] = ()
    origins: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def places(self, rows: Iterable[int], most: int = 10, count: int | None = None) -> str:
        starts = offsets_of([len(part) for part in self.parts])
        origins = self.origins[np.fromiter(rows, int)]
        owners = np.searchsorted(starts, origins, side="right") - 1
        return " and ".join(
            f"{part.places(origins[owners == at] - starts[at], most)} of {part.name}"
            for at, part in enumerate(self.parts)
            if at in owners
        )


def is_network(tables: Mapping[str, Table]) -> bool:
    """Whether `tables` are those of one graph, and not of many."""
    return "graphs" not in tables and all(t.find("graph") is None for t in tables.values())


def network_dataset(
    parts: Sequence[NetworkPart], options: ReadOptions, featuriser: Mapping[str, Any] | None
) -> Dataset:
    """The network that `parts` make, as if their rows stood in one pair of tables."""
    name, tables = joined_name([part.name for part in parts]), {}
    for role in _IDS:
        if not (found := [part.tables[role] for part in parts if role in part.tables]):
            raise InputError(f"{name} has no {role}; also give a path with {role}.csv")
        if role == "nodes":
            for table in found:
                check_limit("nodes", len(table), table.name, options)
            found = [table.loaded() for table in found]
        stacked = _stacked(found, role, options)
        tables[role] = _each_node_once(stacked, options) if role == "nodes" else stacked
    return tables_dataset(name, tables, options, featuriser)


def _stacked(parts: Sequence[Table], kind: str, options: ReadOptions) -> _Stacked:
    """The rows of `parts`, with empty cells where one lacks a column of another."""
    names_labels = options.label or options.target
    roles = [r for r in (*_IDS[kind], *_OTHER_ROLES[kind]) if not (r == "label" and names_labels)]
    headers: dict[tuple[str, int], str] = {}
    columns = []
    for part in parts:
        own = _respelt(part, list(headers.values()), roles, _IDS[kind])
        ids = [part.require(role) for role in _IDS[kind]]
        seen: Counter[str] = Counter()
        cells = {}
        for at, header in enumerate(own):
            seen[folded(header)] += 1
            key = folded(header), seen[folded(header)]
            headers.setdefault(key, header)
            cells[key] = part.columns[at] if at in ids else _with_points(part, at)
        columns.append(cells)
    pairs = list(zip(parts, columns, strict=True))
    return _Stacked(
        joined_name([part.name for part in parts]),
        list(headers.values()),
        [list(chain(*(own.get(key, [""] * len(part)) for part, own in pairs))) for key in headers],
        delimiter=",",
        parts=parts,
        origins=np.arange(sum(map(len, parts))),
    )


def _respelt(part: Table, earlier: list[str], roles: list[str], ids: Sequence[str]) -> list[str]:
    """The headers of `part`, where a role's column is called as the `earlier` parts call it."""
    headers = list(part.headers)
    for role in roles:
        own, theirs = matches(headers, role), matches(earlier, role)
        if theirs and role in ids:
            headers[part.require(role)] = earlier[theirs[0]]
        elif len(own) == len(theirs) == 1:
            headers[own[0]] = earlier[theirs[0]]
    return headers


def _with_points(part: Table, column: int) -> Sequence[str]:
    """A column's cells, with plain numbers, since each file has a decimal mark of its own."""
    cells = part.columns[column]
    has_commas = any("," in cell for cell in cells)
    could_group = part.delimiter != "," and any("." in cell for cell in cells)
    if (has_commas or could_group) and is_numeric(cells):
        with suppress(InputError):  # The joined column gives the error, if it is used.
            values = numbers(part, column).tolist()
            return [
                cell if is_missing(cell) or _is_spelt(cell, value) else repr(value)
                for cell, value in zip(cells, values, strict=True)
            ]
    return cells


def _is_spelt(cell: str, value: float) -> bool:
    try:
        return float(cell) == value
    except ValueError:
        return False


def _each_node_once(nodes: _Stacked, options: ReadOptions) -> _Stacked:
    """A node that comes again in another part fills in its first row's blanks."""
    ids = nodes.filled_names(nodes.require("node"))
    owners = np.repeat(np.arange(len(nodes.parts)), [len(part) for part in nodes.parts]).tolist()
    ignored = {at for name in options.ignore for at in named(nodes.headers, name)}
    columns = [list(cells) for cells in nodes.columns]
    used = [(nodes.headers[at], columns[at]) for at in headed_columns(nodes, ignored)]
    first_row: dict[str, int] = {}
    last_owner: dict[int, int] = {}
    kept = []
    for row, node in enumerate(ids):
        first = first_row.setdefault(node, row)
        # A repeat within one part stays, and is refused as in any nodes table.
        if last_owner.get(first, owners[first]) == owners[row]:
            kept.append(row)
            continue
        last_owner[first] = owners[row]
        for header, cells in used:
            if not cells[first]:
                cells[first] = cells[row]
            elif cells[row] and not _agree(cells[first], cells[row]):
                raise InputError(
                    f"node {quoted(node)} has {quoted(header)} = {quoted(cells[first])} in "
                    f"{nodes.places([first])}, but {quoted(cells[row])} in {nodes.places([row])}; "
                    "make them agree, or give the node only once"
                )
    rows: list[Sequence[str]] = [[cells[row] for row in kept] for cells in columns]
    return replace(nodes, columns=rows, origins=np.array(kept, int))


def _agree(cell: str, other: str) -> bool:
    with suppress(ValueError):
        if float(cell) == float(other):
            return True
    return as_name(cell) == as_name(other)
