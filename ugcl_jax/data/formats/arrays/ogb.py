"""The raw layout of the Open Graph Benchmark (Hu et al. 2020), for nodes and for graphs."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from ugcl_jax.data.checks import check_length, check_range
from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.files import Files
from ugcl_jax.data.formats.arrays.building import GraphArrays, arrays_dataset, edge_vocabulary
from ugcl_jax.data.formats.arrays.number_files import (
    read_edge_attributes,
    read_numbers,
    read_optional,
)
from ugcl_jax.data.limits import check_limit
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.scenarios import item_rules
from ugcl_jax.errors import InputError, notify
from ugcl_jax.graphs.collection import Scenario
from ugcl_jax.graphs.indexing import offsets_of

# OGB's largest molecule code is that of an element. Larger whole numbers are measurements.
MAX_CODE = 127


def read_ogb(files: Files, featuriser: Mapping[str, Any] | None = None) -> Dataset:
    """Read `raw/*.csv.gz` and `split/NAME/{train,valid,test}.csv.gz`; ids start at 0."""
    sizes = _read_counts(files, "num-node-list.csv")
    node_count = int(sizes.sum())
    check_limit("nodes", node_count, files.where(files.require("num-node-list.csv")), files.options)
    scenario = _scenario(files, len(sizes), featuriser)
    rules = item_rules(scenario)
    unit, count = rules.noun, rules.count(sizes)
    labels = _read_labels(files, unit, count)
    edges = _read_edges(files, sizes)
    features = read_optional(files, "node-feat.csv", np.float32, node_count, "node")
    split = _read_split(files, unit, count)
    if scenario == "graphs":  # Only OGB's graph-level sets hold codes of categories.
        node_codes = _node_codes(features, files.options, featuriser)
        edge_labels, edge_attributes = _read_coded_edges(files, len(edges), featuriser)
    else:
        node_codes = edge_labels = None
        edge_attributes = read_edge_attributes(files, "edge-feat.csv", len(edges))
    arrays = GraphArrays(
        sizes,
        edges[:, 0],
        edges[:, 1],
        node_labels=node_codes,
        attributes=features if node_codes is None else None,
        edge_labels=edge_labels,
        edge_attributes=edge_attributes,
    )
    return arrays_dataset(
        files.name, scenario, arrays, labels, files.options, featuriser, split=split
    )


def refuse_other_layout(files: Files, featuriser: Mapping[str, Any] | None = None) -> NoReturn:
    layout = "binary" if files.matching(r"raw/data\.npz") else "heterogeneous"
    raise InputError(
        f"{files.path} is in OGB's {layout} layout, which is not read; "
        "load it with the ogb package, and pass its arrays to from_arrays"
    )


def _read_counts(files: Files, file: str) -> np.ndarray:
    name = files.require(file)
    counts = read_numbers(files, name, np.int32, columns=1, are_nodes=True)[:, 0]
    check_range(counts, 0, np.iinfo(np.int32).max, "count", files.where(name))
    return counts.astype(np.int64)


def _scenario(files: Files, graph_count: int, featuriser: Mapping[str, Any] | None) -> Scenario:
    of_nodes: Scenario = "nodes" if graph_count == 1 else "nodes-in-graphs"
    if files.find("graph-label.csv"):
        return "graphs"
    if files.find("node-label.csv"):
        return of_nodes
    if featuriser is None:
        raise InputError(f"{files.path} has no graph-label.csv or node-label.csv; add one of them")
    return "graphs" if featuriser.get("scenario") == "graphs" else of_nodes


def _read_labels(files: Files, unit: str, count: int) -> np.ndarray | None:
    name = files.find(f"{unit}-label.csv")
    if name is None:
        return None
    labels = read_numbers(files, name, np.float64, missing=True)
    check_length(labels, count, unit, files.where(name))
    choices = [str(column + 1) for column in range(labels.shape[1])]
    if len(choices) > 1 and files.options.label not in choices:
        raise InputError(
            f"{files.where(name)} has {len(choices)} label columns; "
            f"choose one with --label 1 to {len(choices)}"
        )
    return labels[:, choices.index(str(files.options.label)) if len(choices) > 1 else 0]


def _read_edges(files: Files, sizes: np.ndarray) -> np.ndarray:
    """(E, 2) edges between node numbers that run on, where the file's restart in each graph."""
    counts = _read_counts(files, "num-edge-list.csv")
    check_length(counts, len(sizes), "graph", files.where(files.require("num-edge-list.csv")))
    name = files.require("edge.csv")
    edges = read_numbers(files, name, np.int32, columns=2)
    check_length(edges, int(counts.sum()), "edge", files.where(name))
    owners = np.repeat(np.arange(len(sizes), dtype=np.int32), counts)
    is_outside = ((edges < 0) | (edges >= sizes[owners, None])).any(axis=1)
    if is_outside.any():
        row = int(is_outside.argmax())
        last = sizes[owners[row]] - 1
        check_range(edges[row : row + 1], 0, last, "node", files.where(name), first_row=row + 1)
    edges += offsets_of(sizes)[owners, None]
    return edges


def _node_codes(
    features: np.ndarray | None, options: ReadOptions, featuriser: Mapping[str, Any] | None
) -> np.ndarray | None:
    if featuriser is None:
        return None if options.features == "attributes" else _as_codes(features)
    return _as_codes(features) if featuriser.get("node_labels") else None


def _read_coded_edges(
    files: Files, count: int, featuriser: Mapping[str, Any] | None
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """(E,) labels, if the first column is a code such as a bond's type, and the other columns.

    A featuriser lists the codes of one column only. The others stay numbers, since the width of
    their one-hot form would differ from file to file.
    """
    values = read_optional(files, "edge-feat.csv", np.float32, count, "edge")
    if values is None or not count:
        return None, None
    codes = _as_codes(values)
    labels = None if codes is None else codes[:, 0]
    vocabulary = edge_vocabulary(labels) if featuriser is None else featuriser.get("edge_labels")
    return (labels, values[:, 1:]) if vocabulary else (None, values)


def _as_codes(values: np.ndarray | None) -> np.ndarray | None:
    """`values` as integers, if all of them look like codes of categories."""
    if values is None or ((values < 0) | (values > MAX_CODE) | (values % 1 != 0)).any():
        return None
    return values.astype(np.int32)


def _read_split(files: Files, unit: str, count: int) -> np.ndarray | None:
    names = sorted(files.matching(r"split/[^/]+/(train|valid|test)\.csv"))
    if not names:
        return None
    folder = names[0].rpartition("/")[0]
    chosen = [name for name in names if name.startswith(f"{folder}/")]
    if chosen != names:
        notify(f"{files.path} has several splits; {folder} is used")
    split = np.full(count, "", object)
    for name in chosen:
        members = read_numbers(files, name, np.int32, columns=1)[:, 0]
        check_range(members, 0, count - 1, unit, files.where(name))
        if (is_taken := split[members] != "").any():
            row = is_taken.argmax()
            raise InputError(
                f"{files.where(name)}, row {row + 1}: {unit} {members[row]} is also in "
                f"{split[members[row]]}; keep it in one part of the split"
            )
        split[members] = name.rpartition("/")[2].lower().removesuffix(".csv")
    return split
