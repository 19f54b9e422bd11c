"""TU, OGB and Twitch: published graphs in text files of comma-separated numbers.

TU (Morris et al. 2020) numbers nodes from 1, and OGB's raw layout (Hu et al. 2020) from 0. Twitch
has a graph of users for each language, and these become the domains of one graph.
"""

import csv
import io
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from scipy import sparse

from ugcl_jax.data.building import GraphArrays, arrays_dataset, edge_vocabulary
from ugcl_jax.data.checks import (
    check_length,
    check_limit,
    check_range,
    check_within_graphs,
    left_out_if_faulty,
    malformed,
)
from ugcl_jax.data.dataset import ITEM_NOUNS, Dataset, count_items
from ugcl_jax.data.files import Files
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.cells import as_text
from ugcl_jax.errors import InputError, notify
from ugcl_jax.graphs.collection import Scenario
from ugcl_jax.graphs.indexing import offsets_of

# OGB's largest molecule code is that of an element. Larger whole numbers are measurements.
MAX_CODE = 127

TWITCH_FEATURES = 3170
MAX_LINE_BYTES = 2**26

_MISSING = ["", "nan", "NaN"]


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
        node_labels = _read_optional(files, name, np.int32, len(owners), "node")
    attributes = _read_optional(
        files, f"{prefix}_node_attributes.txt", np.float32, len(owners), "node"
    )
    edge_labels = _read_optional(files, f"{prefix}_edge_labels.txt", np.int32, len(edges), "edge")
    if edge_labels is not None and edge_labels.shape[1] > 1:
        notify(f"{files.name}: of {edge_labels.shape[1]} columns of edge labels, the first is used")
    name = f"{prefix}_edge_attributes.txt"
    if spells is None:
        edge_attributes = _read_edge_attributes(files, name, len(edges))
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


def read_ogb(files: Files, featuriser: Mapping[str, Any] | None = None) -> Dataset:
    """Read `raw/*.csv.gz` and `split/NAME/{train,valid,test}.csv.gz`; ids start at 0."""
    sizes = _read_counts(files, "num-node-list.csv")
    node_count = int(sizes.sum())
    check_limit("nodes", node_count, files.where(files.require("num-node-list.csv")), files.options)
    scenario = _scenario(files, len(sizes), featuriser)
    unit, count = ITEM_NOUNS[scenario], count_items(scenario, sizes)
    labels = _ogb_labels(files, unit, count)
    edges = _read_edges(files, sizes)
    features = _read_optional(files, "node-feat.csv", np.float32, node_count, "node")
    split = _read_split(files, unit, count)
    if scenario == "graphs":  # Only OGB's graph-level sets hold codes of categories.
        node_codes = _node_codes(features, files.options, featuriser)
        edge_labels, edge_attributes = _read_coded_edges(files, len(edges), featuriser)
    else:
        node_codes = edge_labels = None
        edge_attributes = _read_edge_attributes(files, "edge-feat.csv", len(edges))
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


def read_twitch(files: Files, featuriser: Mapping[str, Any] | None = None) -> Dataset:
    """The label is `mature`, and each node's `task` is its language. No edge joins two."""
    names = sorted(files.matching(r"[^/]*_target\.csv"))
    labels, edges, features = zip(*(_language(files, name) for name in names), strict=True)
    sizes = list(map(len, labels))
    ends = np.hstack(
        [pairs + start for pairs, start in zip(edges, offsets_of(sizes), strict=False)]
    )
    arrays = GraphArrays(
        np.array([sum(sizes)]), ends[0], ends[1], attributes=sparse.vstack(features, "csr")
    )
    given = np.concatenate(labels), files.options, featuriser
    languages = np.array([name.split("_")[-2].split("/")[-1] for name in names], object)
    dataset = arrays_dataset(files.name, "nodes", arrays, *given)
    return replace(dataset, task=languages.repeat(sizes), task_column="language")


def read_numbers(
    files: Files,
    name: str,
    dtype: type[np.number],
    *,
    columns: int | None = None,
    missing: bool = False,
    are_nodes: bool = False,
) -> np.ndarray:
    """A (rows, columns) array of finite numbers, parsed in blocks to keep memory low.

    Args:
        files: the folder or archive.
        name: the member.
        dtype: `np.int32` for whole numbers, or a float type.
        columns: the width that every row must have; by default, the first row's.
        missing: read empty cells and `nan` as NaN instead of refusing them.
        are_nodes: a row is a node or a graph, so stop as soon as there are too many.
    """
    where = files.where(name)
    parts: list[np.ndarray] = []
    row = 1
    for block in _whole_lines(files.chunks(name), where, keep_blank_end=missing):
        if columns is None:
            columns = block.splitlines()[0].count(b",") + 1
            check_limit("features", columns, where, files.options)
        values = _parse(block, dtype, columns, missing)
        if values is None:
            _refuse(block, dtype, columns, missing, where, row)
        parts.append(values)
        row += len(values)
        if are_nodes:
            check_limit("nodes", row - 1, where, files.options)
    return np.concatenate(parts) if parts else np.empty((0, columns or 1), dtype)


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
    values, lengths = _read_ragged(files, name)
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


def _ogb_labels(files: Files, unit: str, count: int) -> np.ndarray | None:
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
    values = _read_optional(files, "edge-feat.csv", np.float32, count, "edge")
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


def _language(files: Files, name: str) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    """Its (N,) labels, (2, E) edges and (N, F) features. A user may be listed twice."""
    stem = name.removesuffix("_target.csv")
    listed = files.find(f"{stem}_features.json") or files.require(f"{stem}.json")
    with malformed(files.where(stem), "Twitch's users, edges and features"):
        users = {int(r["new_id"]): r["mature"] for r in csv.DictReader(files.text(name).split())}
        labels = np.array([users[node] for node in range(len(users))], object)
        lines = files.text(files.require(f"{stem}_edges.csv")).split()
        edges = np.loadtxt(lines, int, delimiter=",", skiprows=1, ndmin=2).T
        check_range(edges.ravel(), 0, len(users) - 1, "node", files.where(stem))
        cells = {
            (int(n), at)
            for n, listed_features in json.loads(files.text(listed)).items()
            for at in listed_features
        }
        ones = np.ones(len(cells), np.float32), tuple(np.array(sorted(cells)).T)
        return labels, edges, sparse.csr_array(ones, shape=(len(users), TWITCH_FEATURES))


def _read_ragged(files: Files, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The float64 numbers of rows of any length, end to end, and how many each row has."""
    where, parts, lengths = files.where(name), [np.zeros(0)], list[int]()
    for block in _whole_lines(files.chunks(name), where, keep_blank_end=False):
        lines = block.splitlines()
        if (values := _parse(b"\n".join(lines).replace(b",", b"\n"), np.float64, 1, False)) is None:
            _refuse(block, np.float64, None, False, where, len(lengths) + 1)
        parts.append(values[:, 0])
        lengths += [line.count(b",") + 1 for line in lines]
    return np.concatenate(parts), np.array(lengths, int)


def _read_optional(
    files: Files, file: str, dtype: type[np.number], rows: int, unit: str
) -> np.ndarray | None:
    """The numbers of a file with a row per `unit`, or None if there is no such file."""
    name = files.find(file)
    if name is None:
        return None
    values = read_numbers(files, name, dtype)
    check_length(values, rows, unit, files.where(name))
    return values


def _read_edge_attributes(files: Files, file: str, edge_count: int) -> np.ndarray | None:
    """(E, D) float32, or None if the file is absent, has no row or, with a warning, is faulty.

    Read it last, so that it cannot use up the `max_bytes` that the other files need.
    """
    with left_out_if_faulty():
        values = _read_optional(files, file, np.float32, edge_count, "edge")
        return values if edge_count else None
    return None


def _whole_lines(chunks: Iterator[bytes], where: str, keep_blank_end: bool) -> Iterator[bytes]:
    """Blocks that end where a line does. Blank lines wait to see whether anything follows."""
    rest = b""
    for chunk in chunks:
        text = rest + chunk
        end = text.rstrip().rfind(b"\n") + 1
        block, rest = text[:end], text[end:]
        if len(rest) > MAX_LINE_BYTES:
            raise InputError(f"{where} has a line of over {MAX_LINE_BYTES:,} bytes; check the file")
        if block:
            yield block
    if rest.strip():
        yield rest if keep_blank_end else rest.rstrip()


def _parse(block: bytes, dtype: type[np.number], columns: int, missing: bool) -> np.ndarray | None:
    """The block's numbers, or None if any is at fault."""
    import pandas as pd  # Slow to import.

    if b"\0" in block:  # pandas would silently end the cell there
        return None
    try:
        values = pd.read_csv(
            io.BytesIO(block),
            header=None,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            na_filter=missing,
            na_values=_MISSING if missing else None,
            keep_default_na=False,
            names=range(columns) if missing and not block.partition(b"\n")[0].strip() else None,
        ).to_numpy()
    except (ValueError, OverflowError):
        return None
    if values.shape[1] != columns or values.dtype.kind not in "iuf":
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        narrowed = values.astype(dtype)
    if np.issubdtype(dtype, np.integer):
        return narrowed if (narrowed == values).all() else None
    return narrowed if (~np.isinf(narrowed) if missing else np.isfinite(narrowed)).all() else None


def _refuse(
    block: bytes,
    dtype: type[np.number],
    columns: int | None,
    missing: bool,
    where: str,
    first_row: int,
) -> NoReturn:
    """Go through a faulty block slowly, to name the row."""
    for row, line in enumerate(block.splitlines(), first_row):
        cells = [cell.strip() for cell in line.decode("utf-8-sig", errors="replace").split(",")]
        if columns not in (None, len(cells)):
            raise InputError(
                f"{where}, row {row}: expected {columns} comma-separated numbers, found "
                f"{len(cells)}; mend the row, or get a fresh copy if the file is cut short"
            )
        for cell in cells:
            fault = None if missing and cell in _MISSING else _fault(cell, dtype)
            if fault:
                raise InputError(f"{where}, row {row}: {cell[:40]!r} {fault}; mend that value")
    raise InputError(f"{where} is not plain comma-separated numbers; save it as such")


def _fault(cell: str, dtype: type[np.number]) -> str | None:
    try:
        value = float(cell)
    except ValueError:
        return "is not a number"
    if not math.isfinite(value):
        return "is not a finite number"
    is_whole = np.issubdtype(dtype, np.integer)
    if is_whole and not value.is_integer():
        return "is not a whole number"
    largest = np.iinfo(np.int32).max if is_whole else float(np.finfo(np.float32).max)
    return "is out of range" if abs(value) > largest else None
