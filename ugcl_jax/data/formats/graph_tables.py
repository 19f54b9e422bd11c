"""One graph or many from the tables `nodes`, `edges` and perhaps `graphs`."""

import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from ugcl_jax.data.checks import check_kind
from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.features.featureless import KINDS, fallback_kind, with_fallback
from ugcl_jax.data.files import Files
from ugcl_jax.data.limits import check_limit
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.streams.splits import held_out
from ugcl_jax.data.tables.cells import Row
from ugcl_jax.data.tables.columns import describe_plan, make_features, plan_features, plan_width
from ugcl_jax.data.tables.finding import TableLayout, data_files, parse_table, sheet_table
from ugcl_jax.data.tables.headers import bare, has_roles, matches
from ugcl_jax.data.tables.numerals import numbers
from ugcl_jax.data.tables.table import Table
from ugcl_jax.errors import InputError, listing, notify, quoted
from ugcl_jax.graphs.collection import GraphSet, Scenario

_NEEDED = "nodes", "edges"
_ENDINGS = {
    "nodes": ("nodes", "node", "nodelist", "vertices", "target"),
    "edges": ("edges", "edge", "edgelist", "links"),
    "graphs": ("graphs", "graphlabels"),
}
"""How the name of each table's file or sheet may end, the usual name first."""

_LAYOUTS = {
    "nodes": TableLayout("an 'id' column", lambda cells: has_roles(cells, "node")),
    "edges": TableLayout(
        "'source' and 'target' columns", lambda cells: has_roles(cells, "source", "target")
    ),
    "graphs": TableLayout(
        "a 'graph' column", lambda c: has_roles(c, "graph") or has_roles(c, "node")
    ),
}
_KINDS: dict[Scenario, str] = {
    "nodes": "tables of one graph",
    "graphs": "tables of labelled graphs",
    "nodes-in-graphs": "tables of graphs with labelled nodes",
}


def graph_files(files: Files) -> dict[str, str]:
    """The member that holds each of the tables that are there."""
    return _by_role(files.name, {file: PurePosixPath(file).stem for file in data_files(files)})


def graph_sheets(name: str, sheets: Mapping[str, list[Row]]) -> dict[str, str]:
    """The title of each table's sheet; none unless there are both nodes and edges."""
    titles = {title: title for title, rows in sheets.items() if rows}
    if not all(_candidates(titles, role) for role in _NEEDED):
        return {}
    return _by_role(name, titles)


def workbook_graphs(
    name: str,
    sheets: Mapping[str, list[Row]],
    options: ReadOptions,
    featuriser: Mapping[str, Any] | None,
) -> Dataset:
    """The graph or graphs in a workbook that has `graph_sheets`."""
    tables = {
        role: sheet_table(f"{name}, sheet {title!r}", {title: sheets[title]}, _LAYOUTS[role])
        for role, title in graph_sheets(name, sheets).items()
    }
    return _dataset(name, tables, options, featuriser)


def folder_graphs(files: Files, featuriser: Mapping[str, Any] | None) -> Dataset:
    """The graph or graphs in a folder or an archive of tables."""
    members = graph_files(files)
    if absent := [f"{role}.csv" for role in _NEEDED if role not in members]:
        raise InputError(
            f"{files.name} is in no known format: for a graph it lacks {' and '.join(absent)}; "
            "for molecules or documents, give the path of the one file"
        )
    tables = {
        role: parse_table(
            f"{files.name}/{member}", files.read(member), files.options, _LAYOUTS[role]
        )
        for role, member in members.items()
    }
    return _dataset(files.name, tables, files.options, featuriser)


def _by_role(name: str, titles: Mapping[str, str]) -> dict[str, str]:
    """Which of some files or sheets holds each table, going by their `titles`."""
    chosen = {}
    for role in _ENDINGS:
        found = _candidates(titles, role)
        if len(found) > 1:
            raise InputError(f"{name}: {listing(found)} could each hold the {role}; keep one")
        if found:
            chosen[role] = found[0]
    return chosen


def _candidates(titles: Mapping[str, str], role: str) -> list[str]:
    exact = [place for place, title in titles.items() if bare(title) == role]
    return exact or [p for p, title in titles.items() if bare(title).endswith(_ENDINGS[role])]


def _dataset(
    name: str,
    tables: Mapping[str, Table],
    options: ReadOptions,
    featuriser: Mapping[str, Any] | None,
) -> Dataset:
    nodes = tables["nodes"]
    scenario = _scenario(tables, featuriser)
    check_kind(featuriser, _KINDS[scenario], name)
    if len(nodes) == 0:
        raise InputError(f"{nodes.name} holds no nodes; add a row for each")
    check_limit("nodes", len(nodes), nodes.name, options)

    node_ids = nodes.filled_names(nodes.require("node"))
    node_graphs = _graph_names(nodes, scenario)
    graph_ids, owners = _owners(nodes, node_graphs, tables.get("graphs"))
    order = np.argsort(owners, kind="stable")  # A graph's nodes must lie side by side.
    row_of = _positions(nodes, zip(node_graphs, node_ids, strict=True), node_ids, "node")
    ends = _edge_ends(tables["edges"], scenario, row_of, nodes.name)
    senders, receivers = np.argsort(order)[ends]

    items = nodes if scenario != "graphs" else tables.get("graphs")
    items = Table(name, ["graph"], [list(graph_ids)]) if items is None else items
    label = items.label_column(options.label)
    for role in ("split", "task") if "graphs" in tables else ():
        if has_roles(nodes.headers, role) and not has_roles(items.headers, role):
            notify(f"{nodes.name}: a {role} column is obeyed only in {items.name}; move it there")
    many = scenario == "nodes-in-graphs"
    split = items.split(label, together=node_graphs if many else None)
    if featuriser is None:
        hidden = held_out(split, len(items))
        hidden = hidden[owners] if scenario == "graphs" else hidden
        featuriser = _plan(nodes, scenario, label, hidden, options)
    check_limit("bytes", 4 * len(nodes) * plan_width(featuriser["columns"]), nodes.name, options)
    graphs = GraphSet.from_edges(
        make_features(nodes, featuriser["columns"])[order],
        senders,
        receivers,
        np.bincount(owners, minlength=len(graph_ids)),
        weights=_weights(tables["edges"]),
        directed=featuriser["directed"],
    )
    note = describe_plan(featuriser["columns"])
    if featuriser["fallback"] is not None:
        graphs, note = with_fallback(graphs, featuriser["fallback"], node_ids[order])

    rows = np.arange(len(graph_ids)) if scenario == "graphs" else order
    task = items.task(label)
    return Dataset(
        scenario,
        graphs,
        labels=items.labels(label)[rows],
        ids=graph_ids if scenario == "graphs" else node_ids[rows],
        rows=rows + 1,
        name=name,
        feature_note=note,
        featuriser=featuriser,
        split=None if split is None else split[rows],
        task=None if task is None else task[rows],
        groups=owners[rows] if many else None,
        keys=node_ids if scenario == "nodes" else None,
        details={"graph": node_graphs[rows]} if many else {},
    )


def _scenario(tables: Mapping[str, Table], featuriser: Mapping[str, Any] | None) -> Scenario:
    if "graphs" in tables:
        return "graphs"
    if all(table.find("graph") is None for table in tables.values()):
        return "nodes"
    # Graphs to predict have no labels, and so need no table of their own.
    predicts_graphs = featuriser is not None and featuriser.get("kind") == _KINDS["graphs"]
    return "graphs" if predicts_graphs else "nodes-in-graphs"


def _graph_names(table: Table, scenario: Scenario) -> np.ndarray:
    return table.names(None) if scenario == "nodes" else table.filled_names(table.require("graph"))


def _positions(
    table: Table, keys: Iterable[Hashable], ids: np.ndarray, noun: str
) -> dict[Hashable, int]:
    """The row of each of `keys`, which must not repeat."""
    positions: dict[Hashable, int] = {}
    for row, key in enumerate(keys):
        if (first := positions.setdefault(key, row)) != row:
            raise table.error(
                row,
                f"{noun} {quoted(ids[row])} is already in {table.places([first])}; "
                f"give each {noun} its own id",
            )
    return positions


def _owners(
    nodes: Table, node_graphs: np.ndarray, graphs: Table | None
) -> tuple[np.ndarray, np.ndarray]:
    """(G,) the graphs' ids, and (N,) the position among them of each node's graph."""
    if graphs is None:
        ids = np.array(list(dict.fromkeys(node_graphs)), object)
        positions: dict[Hashable, int] = {graph: at for at, graph in enumerate(ids)}
    else:
        column = graphs.find("graph")
        ids = graphs.filled_names(graphs.require("node") if column is None else column)
        positions = _positions(graphs, ids, ids, "graph")
    owners = np.array([positions.get(graph, -1) for graph in node_graphs], np.int64)
    if graphs is not None and len(unknown := np.flatnonzero(owners < 0)):
        graph = quoted(node_graphs[unknown[0]])
        raise nodes.error(unknown[0], f"graph {graph} is not in {graphs.name}; add it there")
    return ids, owners


def _edge_ends(
    edges: Table, scenario: Scenario, row_of: Mapping[Hashable, int], nodes_name: str
) -> np.ndarray:
    """(2, E) the rows in the nodes' table of each edge's source and target."""
    graphs = _graph_names(edges, scenario)
    ids = [edges.filled_names(edges.require(role)) for role in ("source", "target")]
    ends = np.array([[row_of.get(k, -1) for k in zip(graphs, e, strict=True)] for e in ids], int)
    if len(unknown := np.argwhere(ends.T < 0)):
        row, end = unknown[0]
        within = f" of graph {quoted(graphs[row])}" if graphs[row] else ""
        raise edges.error(
            row,
            f"node {quoted(ids[end][row])}{within} is not in {nodes_name}; "
            "add the node or delete the edge",
        )
    return ends


def _weights(edges: Table) -> np.ndarray | None:
    column = edges.find("weight")
    if column is None:
        return None
    weights = numbers(edges, column)
    if len(negative := np.flatnonzero(weights < 0)):
        raise edges.error(negative[0], "the weight is negative; use weights of 0 or more")
    if len(absent := np.flatnonzero(np.isnan(weights))):
        notify(f"{edges.name}, {edges.places(absent)}: filled missing weights with 1")
    return np.nan_to_num(weights, nan=1.0)


def _plan(
    nodes: Table, scenario: Scenario, label: int | None, hidden: np.ndarray, options: ReadOptions
) -> dict[str, Any]:
    """The featuriser of new data: its feature columns, or else what stands in for them."""
    taken = {nodes.find(role) for role in ("node", "graph", "task")}
    if nodes.split(None) is not None:
        taken.add(nodes.find("split"))
    label_like = matches(nodes.headers, "label")
    if scenario != "graphs":
        # A second label column is often the first one spelt out, and would give the answer away.
        if others := [nodes.headers[at] for at in label_like if at != label]:
            notify(
                f"{nodes.name}: {listing(others)} not used as features, since the header is a "
                "label's; rename a column to use it"
            )
        taken |= {label, *label_like}
    # pandas writes its row numbers without a header, and reads them back as "Unnamed: 0".
    columns = [
        at
        for at, header in enumerate(nodes.headers)
        if at not in taken and not re.fullmatch(r"|Unnamed: \d+", header)
    ]
    plan = [] if options.features in KINDS else plan_features(nodes, columns, label_like, hidden)
    if options.features in ("labels", "attributes"):
        plan = [e for e in plan if ("categories" in e) == (options.features == "labels")]
    check_limit("features", plan_width(plan), nodes.name, options)
    return {
        "kind": _KINDS[scenario],
        "columns": plan,
        "fallback": None if plan else fallback_kind(options.features, scenario, nodes.name),
        "directed": options.directed,
    }
