"""Datasets from Python objects, which are recognised by their attributes alone.

Every converter takes these keywords:

    scenario: by default `graphs` if there is a label per graph, else `nodes` for one graph and
        `nodes-in-graphs` for several.
    options: `features`, `directed` and the limits apply. Edges run both ways unless `directed`.
    featuriser: a saved model's, to make the same columns. Labels may then be absent.
    name: for messages.

A label that is None, NaN or empty means unlabelled. Edge features that a keyword asks for must be
sound; those that come with an object are left out, with a warning, if they are not.
"""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from ugcl_jax.data.arrays.parts import Part, as_array, as_column, as_numbers, parts_dataset
from ugcl_jax.data.checks import check_length, split_of_masks
from ugcl_jax.data.dataset import Dataset, has_node_items
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.cells import text_array
from ugcl_jax.errors import InputError, listing, notify
from ugcl_jax.graphs.collection import SUBSTRUCTURES, TOKENS, Scenario
from ugcl_jax.graphs.molecules import ATOMS, CONDITIONS, DESCRIPTORS, PAIRS

_LABEL_KEYS = "label", "labels", "y", "target"
_PYG_READ = "x y edge_index adj_t adj edge_weight edge_attr num_nodes batch ptr"
_PYG_MASKS = "train_mask", "val_mask", "test_mask"


def from_arrays(
    edges: Any,
    features: Any = None,
    labels: Any = None,
    *,
    sizes: Any = None,
    weights: Any = None,
    edge_features: Any = None,
    split: Any = None,
    task: Any = None,
    scenario: Scenario | None = None,
    options: ReadOptions | None = None,
    featuriser: Mapping[str, Any] | None = None,
    name: str = "the arrays",
) -> Dataset:
    """A dataset from NumPy or SciPy arrays, with N nodes numbered from 0 through all graphs.

    Args:
        edges: (E, 2) rows of sender and receiver, or a sparse (N, N) matrix whose entry [u, v]
            weighs the edge u -> v.
        features: (N, F), dense or sparse, or None for stand-in features.
        labels: one per graph or one per node.
        sizes: (G,) nodes in each graph, in order; by default there is one graph.
        weights: (E,), where `edges` is a list of pairs.
        edge_features: (E, D) or (E,), where `edges` is a list of pairs.
        split: "train", "valid", "test" or empty, for each item.
        task: each item's task, or with `task_by="task"` its domain or period.
    """
    labels = None if labels is None else as_column(labels, f"{name}: labels")
    split = None if split is None else as_column(split, f"{name}: split")
    if sparse.issparse(edges):
        if edges.shape != (edges.shape[0],) * 2 or weights is not None:
            raise InputError(f"{name}: a sparse adjacency must be square and hold its own weights")
        if edge_features is not None:
            raise InputError(
                f"{name}: edge_features has a row per edge, but a sparse adjacency gives its edges "
                "no order; give edges as (E, 2) rows of sender and receiver"
            )
        sizes = edges.shape[0] if sizes is None else sizes
        entries = sparse.coo_array(edges)
        is_edge = entries.data != 0
        edges, weights = np.column_stack(entries.coords)[is_edge], entries.data[is_edge]
    elif sizes is None and features is None and labels is not None and len(labels) > 1:
        sizes = len(labels)  # the last nodes may have no edge
    parts = [Part(name, sizes, edges, features, weights, edge_features)]
    dataset = parts_dataset(
        name, parts, labels, scenario, options, featuriser, split=split, needs_edge_features=True
    )
    if task is None:
        return dataset
    check_length(task := as_column(task, f"{name}: task"), len(dataset), "item", f"{name}: task")
    return replace(dataset, task=task)


def from_graphs_tuples(
    graphs: Any,
    labels: Any = None,
    *,
    scenario: Scenario | None = None,
    options: ReadOptions | None = None,
    featuriser: Mapping[str, Any] | None = None,
    name: str = "the GraphsTuples",
) -> Dataset:
    """A dataset from an unpadded jraph `GraphsTuple`, a batch, or a list of either.

    `nodes` are the features. `edges` are weights if there is one number per edge, and otherwise
    (E, D) edge features; a dict holds them as "weight" and "features". `labels` has an entry per
    graph or per node; by default it is the `globals`, or their "label" if they are a dict.
    """
    listed = _named_graphs(graphs, "n_node", "a GraphsTuple", name)
    parts, unread = [], set[str]()
    for where, graph in listed:
        ends = [] if graph.senders is None else [graph.senders, graph.receivers]
        edges = as_numbers(ends, f"{where}: senders and receivers").T
        weights, edge_features, others = _edge_fields(graph.edges, len(edges))
        unread.update(others if len(edges) else ())
        parts.append(Part(where, graph.n_node, edges, graph.nodes, weights, edge_features))
    if unread:
        notify(
            f"{name}: the edges' {listing(sorted(unread))} left out; only 'weight', with one "
            "number per edge, and 'features' are read"
        )
    if labels is not None:
        labels = as_column(labels, f"{name}: labels")
    else:
        labels = _join_columns([(f"{where}: globals", _labels_of(g)) for where, g in listed])
    named = (g.globals for _, g in listed if isinstance(g.globals, Mapping))
    expected = {DESCRIPTORS, SUBSTRUCTURES, ATOMS, PAIRS, TOKENS, CONDITIONS, *_LABEL_KEYS}
    _report_unread(name, "globals", named, expected, "only 'label' is read")
    return parts_dataset(name, parts, labels, scenario, options, featuriser)


def from_networkx(
    graphs: Any,
    *,
    label: str = "label",
    features: str | Sequence[str] = (),
    weight: str | None = "weight",
    edge_features: str | Sequence[str] = (),
    scenario: Scenario | None = None,
    options: ReadOptions | None = None,
    featuriser: Mapping[str, Any] | None = None,
    name: str = "the NetworkX data",
) -> Dataset:
    """A dataset from a NetworkX graph or a list of them. Nodes keep their names as ids.

    Args:
        label: the attribute, of the graphs or else of the nodes, that holds the label.
        features: node attributes, each a number or a vector. A `featuriser` remembers them.
        weight: the edge attribute that holds a weight, which is 1 where absent.
        edge_features: edge attributes, each a number or a vector. A `featuriser` does not
            remember them, so name them every time.
    """
    listed = _named_graphs(graphs, "is_directed", "a NetworkX graph", name)
    saved = featuriser or {}
    columns = saved.get("names") or _names(features)
    edge_columns = _names(edge_features)
    parts = [_networkx_part(where, graph, columns, weight, edge_columns) for where, graph in listed]
    scenario = scenario or saved.get("scenario") or _networkx_scenario(listed, label)
    nodes = [node for _, graph in listed for node in graph.nodes(data=True)]
    of_nodes, of_graphs = [data for _, data in nodes], [graph.graph for _, graph in listed]
    holders = of_nodes if has_node_items(scenario) else of_graphs
    labels = as_column([holder.get(label) for holder in holders], f"{name}: {label}")
    if featuriser is None and len(labels) and not any(labels):
        raise InputError(f"{name} has no attribute {label!r}; name the labels' with label=")
    ids = text_array(node for node, _ in nodes) if has_node_items(scenario) else None
    dataset = parts_dataset(
        name, parts, labels, scenario, options, featuriser, ids=ids, needs_edge_features=True
    )
    if featuriser is None:
        of_edges = (data for _, graph in listed for *_, data in graph.edges(data=True))
        _report_unread(name, "node attributes", of_nodes, {label, *columns}, "see features=")
        _report_unread(
            name, "edge attributes", of_edges, {weight, *edge_columns}, "see edge_features="
        )
        _report_unread(
            name, "graph attributes", of_graphs, {label, "name"}, "copy them to the nodes"
        )
    return replace(dataset, featuriser=featuriser or {**dataset.featuriser, "names": columns})


def from_pyg(
    data: Any,
    *,
    scenario: Scenario | None = None,
    options: ReadOptions | None = None,
    featuriser: Mapping[str, Any] | None = None,
    name: str = "the PyG data",
    unlabelled: int | None = -1,
) -> Dataset:
    """A dataset from a PyG `Data`, a `Batch`, or a list or dataset of them.

    It uses `x`, `y`, `edge_index` and `edge_weight` or else `adj_t`, and `train_mask`, `val_mask`
    and `test_mask` as the split. `edge_attr`, (E, D) or (E,), gives edge features, never weights.

    Where `y` holds integers from 0, the value `unlabelled` means no label; None keeps every value.
    Labels that are only -1 and 1 are two classes.
    """
    listed, parts = _pyg_parts(data, name, featuriser)
    labels = _join_columns([(f"{where}: y", getattr(g, "y", None)) for where, g in listed])
    split = _join_columns([(f"{where}: masks", _pyg_split(where, g)) for where, g in listed])
    dataset = parts_dataset(name, parts, labels, scenario, options, featuriser, split=split)
    values, mark = set(dataset.labels) - {""}, str(unlabelled)
    if mark not in values or (mark == "-1" and values <= {"-1", "1"}):
        return dataset
    are_whole = all(as_array(graph.y).dtype.kind in "iu" for _, graph in listed)
    if not (are_whole and all(map(str.isdecimal, values - {mark}))):
        return dataset
    notify(f"{name}: y = {mark} means no label; from_pyg(..., unlabelled=None) keeps it as one")
    return replace(dataset, labels=np.where(dataset.labels == mark, "", dataset.labels))


def unlabelled_pyg(
    data: Any, *, options: ReadOptions, featuriser: Mapping[str, Any] | None, name: str
) -> Dataset:
    """As `from_pyg` without `y` and the masks. The items are a lone graph's nodes, or graphs."""
    listed, parts = _pyg_parts(data, name, featuriser)
    is_lone = any(graph is data for _, graph in listed) and getattr(data, "ptr", None) is None
    scenario: Scenario = (featuriser or {}).get("scenario") or ("nodes" if is_lone else "graphs")
    return parts_dataset(name, parts, None, scenario, options, featuriser, needs_labels=False)


def _pyg_parts(
    data: Any, name: str, featuriser: Mapping[str, Any] | None
) -> tuple[list[tuple[str, Any]], list[Part]]:
    listed = _named_graphs(data, "edge_index", "a PyG Data object", name)
    if featuriser is None:
        keys = (g.keys() if callable(getattr(g, "keys", None)) else vars(g) for _, g in listed)
        read = {*_PYG_READ.split(), *_PYG_MASKS}
        _report_unread(name, "attributes", keys, read, "join features to x or edge_attr")
    return listed, [_pyg_part(where, graph) for where, graph in listed]


def _pyg_entries(matrix: Any) -> tuple[np.ndarray, Any]:
    """(2, E) rows and columns, and the values, of a tensor or of torch_sparse's `SparseTensor`."""
    if hasattr(matrix, "coo"):
        *ends, values = matrix.coo()
        return np.array(list(map(as_array, ends))), values
    if not hasattr(matrix, "to_sparse_coo"):
        stored = sparse.coo_array(matrix)
        return np.array(stored.coords), stored.data
    entries = matrix.to_sparse_coo().coalesce()
    return as_array(entries.indices()), entries.values()


def _pyg_part(where: str, graph: Any) -> Part:
    starts = getattr(graph, "ptr", None)
    sizes = getattr(graph, "num_nodes", None) if starts is None else np.diff(as_array(starts))
    edges, weights = graph.edge_index, getattr(graph, "edge_weight", None)
    on_edges = getattr(graph, "edge_attr", None)
    for key, order in (("adj_t", -1), ("adj", 1)):
        if edges is None and (matrix := getattr(graph, key, None)) is not None:
            ends, values = _pyg_entries(matrix)
            edges, are_rows = ends[::order], getattr(values, "ndim", 1) > 1
            weights, on_edges = (None, values) if are_rows else (values, on_edges)
    edges = as_numbers([] if edges is None else edges, f"{where}: edge_index").T
    features = getattr(graph, "x", None)
    return Part(where, sizes, edges, features, weights, on_edges)


def _named_graphs(graphs: Any, attribute: str, expected: str, name: str) -> list[tuple[str, Any]]:
    """One object or several, each with its name for messages."""
    # A PyG dataset passes on its graphs' attributes, but only it has `indices`.
    if hasattr(graphs, attribute) and not callable(getattr(graphs, "indices", None)):
        return [(name, graphs)]
    members = (
        list(graphs) if hasattr(graphs, "__iter__") or hasattr(graphs, "indices") else [graphs]
    )
    for member in members:
        if not hasattr(member, attribute):
            raise InputError(
                f"{name}: got {type(member).__name__}; give {expected} or a list of them"
            )
    return [(f"graph {number} of {name}", member) for number, member in enumerate(members)]


def _join_columns(columns: list[tuple[str, Any]]) -> np.ndarray | None:
    """The columns of all graphs as one, or None if no graph has one."""
    absent = [where for where, column in columns if column is None]
    if len(absent) == len(columns):
        return None
    if absent:
        raise InputError(f"{absent[0]} is missing; give it for every graph or for none")
    return np.concatenate([as_column(column, where) for where, column in columns])


def _edge_fields(edges: Any, count: int) -> tuple[Any, Any, list[str]]:
    """The weights and the features in a GraphsTuple's `edges`, and the keys that are neither."""
    if not isinstance(edges, Mapping):
        # Without edges, only the shape tells (0, D) features from weights.
        is_weight = getattr(edges, "size", None) == count and (count or edges.shape[1:] <= (1,))
        return (edges, None, []) if is_weight else (None, edges, [])
    fields = {key: value for key, value in edges.items() if value is not None}
    is_weight = getattr(fields.get("weight"), "size", None) == count
    weights, features = fields.pop("weight") if is_weight else None, fields.pop("features", None)
    if features is not None:
        fields.pop("kind", None)  # The features that `to_graphs_tuple` gives hold it, one-hot.
    return weights, features, [str(key) for key in fields]


def _labels_of(graph: Any) -> Any:
    if not isinstance(graph.globals, Mapping):
        return graph.globals
    if len(keys := [key for key in _LABEL_KEYS if key in graph.globals]) > 1:
        raise InputError(f"the globals {listing(keys)} could each be the label; give labels=")
    return graph.globals[keys[0]] if keys else None


def _report_unread(
    name: str, kind: str, holders: Iterable[Iterable[Any]], read: Container[Any], advice: str
) -> None:
    if unread := dict.fromkeys(str(key) for keys in holders for key in keys if key not in read):
        notify(f"{name}: the {kind} {listing(unread)} not used; {advice}")


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _networkx_scenario(listed: list[tuple[str, Any]], label: str) -> Scenario:
    if any(label in graph.graph for _, graph in listed):
        return "graphs"
    return "nodes" if len(listed) == 1 else "nodes-in-graphs"


def _networkx_part(
    where: str, graph: Any, columns: list[str], weight: str | None, edge_columns: list[str]
) -> Part:
    number = {node: position for position, node in enumerate(graph.nodes)}
    links = list(graph.edges(data=True))
    if not graph.is_directed():
        links += [(v, u, data) for u, v, data in links]
    return Part(
        where,
        len(number),
        [(number[u], number[v]) for u, v, _ in links],
        _attributes(where, "node", graph.nodes(data=True), columns),
        [data.get(weight, 1) for _, _, data in links],
        _attributes(where, "edge", [((u, v), data) for u, v, data in links], edge_columns),
    )


def _attributes(
    where: str, unit: str, holders: Collection[tuple[Any, Mapping[str, Any]]], columns: list[str]
) -> np.ndarray | None:
    """The attributes `columns` side by side, with a row for each (node or edge, its attributes)."""
    blocks = []
    for column in columns:
        if lacking := [key for key, data in holders if data.get(column) is None]:
            raise InputError(f"{where}: {unit} {lacking[0]!r} has no {column!r}; give it a value")
        values = [data[column] for _, data in holders]
        blocks.append(as_numbers(values, f"{where}: attribute {column!r}"))
    return np.column_stack(blocks) if blocks else None


def _pyg_split(where: str, graph: Any) -> np.ndarray | None:
    masks = []
    for key in _PYG_MASKS:
        if (mask := getattr(graph, key, None)) is not None:
            mask = np.atleast_1d(as_numbers(mask, f"{where}: {key}")).astype(bool)
            masks.append(
                (key, mask[:, 0] if mask.ndim > 1 else mask)
            )  # the first of several splits
    return split_of_masks(masks, where) if masks else None
