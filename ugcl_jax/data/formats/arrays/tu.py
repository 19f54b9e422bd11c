"""The TU format (Morris et al. 2020): many graphs as text files, with ids from 1."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ugcl_jax.data.checks import check_length, check_range, check_within_graphs
from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.files import Files
from ugcl_jax.data.formats.arrays.building import GraphArrays, arrays_dataset, as_text
from ugcl_jax.data.formats.arrays.number_files import (
    read_edge_attributes,
    read_numbers,
    read_optional,
    read_ragged,
)
from ugcl_jax.data.limits import check_limit
from ugcl_jax.errors import InputError, notify
from ugcl_jax.graphs.indexing import offsets_of


def read_tu(files: Files, featuriser: Mapping[str, Any] | None = None) -> Dataset:
    """Read `NAME_A.txt`, `NAME_graph_indicator.txt` and their companions."""
    prefix = _prefix(files)
    labels = _graph_labels(files, prefix, required=featuriser is None)
    owners, graph_count = _owners(files, prefix, labels)
    edges = _edges(files, prefix, owners)
    times = spells = node_labels = None
    if timed_labels := _timed_labels(files, prefix, len(owners), featuriser):
        node_labels, spells = timed_labels
    else:
        name = f"{prefix}_node_labels.txt"
        node_labels = read_optional(files, name, np.int32, len(owners), "node")
    attributes = read_optional(
        files, f"{prefix}_node_attributes.txt", np.float32, len(owners), "node"
    )
    edge_labels = read_optional(files, f"{prefix}_edge_labels.txt", np.int32, len(edges), "edge")
    if edge_labels is not None and edge_labels.shape[1] > 1:
        notify(f"{files.name}: of {edge_labels.shape[1]} columns of edge labels, the first is used")
    name = f"{prefix}_edge_attributes.txt"
    if spells is None:
        edge_attributes = read_edge_attributes(files, name, len(edges))
    else:
        columns = read_numbers(files, files.require(name), np.float64)
        check_length(columns, len(edges), "edge", files.where(name))
        times, edge_attributes = columns[:, 0], columns[:, 1:]
    if (np.diff(owners) < 0).any():
        order = np.argsort(owners, kind="stable")
        numbers = np.argsort(order)
        edges, attributes = numbers[edges], None if attributes is None else attributes[order]
        if spells is not None:
            spells = numbers[spells[0]], spells[1]
        elif node_labels is not None:
            node_labels = node_labels[order]
    arrays = GraphArrays(
        sizes=np.bincount(owners, minlength=graph_count),
        senders=edges[:, 0],
        receivers=edges[:, 1],
        node_labels=node_labels,
        attributes=attributes,
        edge_labels=None if edge_labels is None else edge_labels[:, 0],
        edge_attributes=edge_attributes,
        times=times,
        spells=spells,
    )
    ids = as_text(np.arange(1, graph_count + 1))
    return arrays_dataset(files.name, "graphs", arrays, labels, files.options, featuriser, ids=ids)


def _timed_labels(
    files: Files, prefix: str, count: int, featuriser: Mapping[str, Any] | None
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]] | None:
    """The (C, 1) node labels of a temporal set with their nodes and times; None for any other set.

    There a row has a time and a label for each change, and an edge's attribute is its time. It is
    known by rows of unequal length, or by pairs that all begin at time 0.
    """
    name = files.find(f"{prefix}_node_labels.txt")
    if name is None or files.find(f"{prefix}_edge_attributes.txt") is None:
        return None
    values, lengths = read_ragged(files, name)
    if (lengths % 2).any() or len(lengths) != count:
        return None
    begins_at_zero = not values[offsets_of(lengths)[:-1]].any()
    is_meant = begins_at_zero if featuriser is None else featuriser.get("timed")
    if (lengths == lengths[0]).all() and not is_meant:
        return None
    nodes, labels = np.repeat(np.arange(count), lengths // 2), values[1::2]
    if len(faulty := np.flatnonzero(labels != labels.astype(np.int32))):
        raise InputError(
            f"{files.where(name)}, row {nodes[faulty[0]] + 1}: the label {labels[faulty[0]]:g} is "
            "not a whole number; write a time and then a label for each change"
        )
    return labels.astype(np.int32)[:, None], (nodes, values[::2])


def _prefix(files: Files) -> str:
    """The NAME in `NAME_A.txt`."""
    for ending in ("_graph_indicator.txt", "_A.txt"):
        found = files.matching(f"[^/]*{ending}")
        if len(found) > 1:
            raise InputError(
                f"{files.path} holds both {found[0]} and {found[1]}; give one data set at a time"
            )
        if found:
            return found[0].rpartition("/")[2][: -len(ending)]
    raise InputError(f"{files.path} has no NAME_A.txt; give a TU folder or archive")


def _graph_labels(files: Files, prefix: str, required: bool) -> np.ndarray | None:
    # Regression sets keep their target in the graph attributes.
    name = files.find(f"{prefix}_graph_labels.txt") or files.find(f"{prefix}_graph_attributes.txt")
    if name is None and not required:
        return None
    name = name or files.require(f"{prefix}_graph_labels.txt")
    return read_numbers(files, name, np.float64, columns=1, are_nodes=True)[:, 0]


def _owners(files: Files, prefix: str, labels: np.ndarray | None) -> tuple[np.ndarray, int]:
    """Each node's graph from 0, and the number of graphs, of which some may have no node."""
    name = files.require(f"{prefix}_graph_indicator.txt")
    owners = read_numbers(files, name, np.int32, columns=1, are_nodes=True)[:, 0]
    if not len(owners):
        raise InputError(f"{files.where(name)} is empty; it needs each node's graph id")
    graph_count = int(owners.max()) if labels is None else len(labels)
    check_limit("nodes", graph_count, files.where(name), files.options)
    unit = "graph" if labels is None else f"with {graph_count} graph labels, graph"
    check_range(owners, 1, graph_count, unit, files.where(name))
    return owners - 1, graph_count


def _edges(files: Files, prefix: str, owners: np.ndarray) -> np.ndarray:
    name = files.require(f"{prefix}_A.txt")
    edges = read_numbers(files, name, np.int32, columns=2)
    check_range(edges, 1, len(owners), "node", files.where(name))
    edges -= 1
    check_within_graphs(edges, owners, files.where(name))
    return edges
