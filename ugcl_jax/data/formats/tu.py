"""The TU format (Morris et al. 2020): many graphs as text files, with ids from 1."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ugcl_jax.data.checks import check_range, check_within_graphs
from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.files import Files
from ugcl_jax.data.formats.arrays import GraphArrays, arrays_dataset, as_text
from ugcl_jax.data.formats.number_files import read_edge_attributes, read_numbers, read_optional
from ugcl_jax.data.limits import check_limit
from ugcl_jax.errors import InputError, notify


def read_tu(files: Files, featuriser: Mapping[str, Any] | None = None) -> Dataset:
    """Read `NAME_A.txt`, `NAME_graph_indicator.txt` and their companions."""
    prefix = _prefix(files)
    labels = _graph_labels(files, prefix, required=featuriser is None)
    owners, graph_count = _owners(files, prefix, labels)
    edges = _edges(files, prefix, owners)
    node_labels = read_optional(files, f"{prefix}_node_labels.txt", np.int32, len(owners), "node")
    attributes = read_optional(
        files, f"{prefix}_node_attributes.txt", np.float32, len(owners), "node"
    )
    edge_labels = read_optional(files, f"{prefix}_edge_labels.txt", np.int32, len(edges), "edge")
    if edge_labels is not None and edge_labels.shape[1] > 1:
        notify(f"{files.name}: of {edge_labels.shape[1]} columns of edge labels, the first is used")
    edge_attributes = read_edge_attributes(files, f"{prefix}_edge_attributes.txt", len(edges))
    if (np.diff(owners) < 0).any():
        order = np.argsort(owners, kind="stable")
        edges = np.argsort(order)[edges]
        node_labels = None if node_labels is None else node_labels[order]
        attributes = None if attributes is None else attributes[order]
    arrays = GraphArrays(
        sizes=np.bincount(owners, minlength=graph_count),
        senders=edges[:, 0],
        receivers=edges[:, 1],
        node_labels=node_labels,
        attributes=attributes,
        edge_labels=None if edge_labels is None else edge_labels[:, 0],
        edge_attributes=edge_attributes,
    )
    ids = as_text(np.arange(1, graph_count + 1))
    return arrays_dataset(files.name, "graphs", arrays, labels, files.options, featuriser, ids=ids)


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
