"""Seeded graphs, datasets and files for the tests."""

import csv
import subprocess
import sys
from pathlib import Path

import jax
import jraph
import numpy as np

from ugcl_jax import StreamOptions, from_arrays, make_stream
from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.indexing import offsets_of

SCENARIOS = "graphs", "nodes", "nodes-in-graphs"
CLASSES = "0", "4", "10", "ant", "bee", "é b"
QUICK = {
    "width": 16,
    "depth": 2,
    "epochs": 25,
    "batch_size": 16,
    "replay_size": 8,
    "learning_rate": 0.02,
    "weight_decay": 0.0,
    "memory": 30,
    "alpha": 0.5,
    "units": 24,
    "random_features": 48,
}


def random_graphs(sizes, seed=0, width=5, directed=False, weighted=False):
    rng = np.random.default_rng(seed)
    starts = offsets_of(sizes)
    ends = [start + rng.integers(n, size=(2, 2 * n)) for start, n in zip(starts, sizes) if n > 1]  # noqa: B905
    senders, receivers = np.hstack([np.zeros((2, 0), int), *ends])
    weights = rng.uniform(0.5, 2, len(senders)) if weighted else None
    features = rng.normal(size=(starts[-1], width))
    return GraphSet.from_edges(
        features, senders, receivers, sizes, weights=weights, directed=directed
    )


def graph_of(edges, count, width=1):
    """One undirected graph whose features are all 1."""
    senders, receivers = np.array(edges, int).reshape(-1, 2).T
    return GraphSet.from_edges(np.ones((count, width)), senders, receivers)


def ring(count, width=1):
    return graph_of([(at, (at + 1) % count) for at in range(count)], count, width)


def star(leaves):
    return graph_of([(0, leaf + 1) for leaf in range(leaves)], leaves + 1)


def renumbered(graph, seed=0):
    """One graph with its nodes in another order, and that order."""
    order = np.random.default_rng(seed).permutation(graph.node_count)
    return graph.subgraph(order), order


def as_jraph(graphs, spare_nodes=0, spare_graphs=1, seed=0):
    """A GraphsTuple made by jraph itself, with edges in random order, and padded if asked."""
    parts = []
    for number in range(len(graphs)):
        one = graphs.take(np.array([number]))
        edges = one.adjacency.tocoo()
        order = np.random.default_rng(seed).permutation(edges.nnz)
        parts.append(
            jraph.GraphsTuple(
                nodes=one.features,
                edges=edges.data[order],
                senders=edges.col[order],
                receivers=edges.row[order],
                globals=None,
                n_node=np.array([one.node_count]),
                n_edge=np.array([edges.nnz]),
            )
        )
    batch = jraph.batch_np(parts)
    if not spare_nodes:
        return batch
    room = graphs.node_count + spare_nodes, graphs.adjacency.nnz + 3 * spare_nodes
    return jraph.pad_with_graphs(batch, *room, len(graphs) + spare_graphs)


def easy_dataset(scenario, classes=CLASSES, each=20, seed=0):
    """Data in which one feature column gives each class away."""
    rng = np.random.default_rng(seed)
    names = np.array([*classes, "other"], object)
    numbers = rng.permutation(np.repeat(np.arange(len(classes)), each))
    if scenario == "graphs":
        sizes = np.full(len(numbers), 4)
        labels, kinds = names[numbers], np.repeat(numbers, 4)
    elif scenario == "nodes":
        sizes, kinds, labels = np.array([len(numbers)]), numbers, names[numbers]
    else:
        kinds = np.concatenate([rng.permutation(len(names)) for _ in range(3 * each)])
        sizes, labels = np.full(3 * each, len(names)), names[kinds]
    features = np.eye(len(names))[kinds] * 3 + rng.normal(0, 0.2, (len(kinds), len(names)))
    chain = np.setdiff1d(np.arange(len(kinds)), offsets_of(sizes))
    if scenario == "nodes":
        order = np.argsort(kinds + rng.normal(0, 0.3, len(kinds)))
        edges = np.stack([order[:-1], order[1:]], axis=1)
    else:
        edges = np.stack([chain - 1, chain], axis=1)
    sizes = None if scenario == "nodes" else sizes
    return from_arrays(edges, features, labels, sizes=sizes, scenario=scenario)


def assert_same(first, second):
    """Two states, or other trees that can be saved, are equal to the bit."""
    from ugcl_jax.storage.encoding import encode

    arrays = {}, {}
    assert encode(first, arrays[0]) == encode(second, arrays[1])
    jax.tree.map(np.testing.assert_array_equal, *arrays)


FAMILIES = {"alcohol": "O", "amine": "N", "thiol": "S", "chloride": "Cl", "bromide": "Br"}


def molecule_rows(families=FAMILIES, lengths=range(1, 13)):
    return [("C" * length + FAMILIES[name], name) for name in families for length in lengths]


def write_csv(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def receipt_rows(documents, fields=("shop", "date", "total"), background=""):
    """Rows of a documents table in which only `fields` are labelled."""
    rows = []
    for number in documents:
        lines = [
            ("shop", 10, 10, f"CORNER{number}"),
            ("shop", 70, 10, "STORES"),
            ("date", 10, 40, f"{number % 28 + 1:02}/03/2021"),
            (None, 10, 70, f"apples x{number % 7}"),
            (None, 10, 100, "Total"),
            ("total", 70, 100, f"{number + 3}.50"),
            (None, 10, 130, "thank you"),
        ]
        for label, x, y, text in lines:
            rows.append(
                [f"r{number}", x, y, x + 50, y + 20, text, label if label in fields else background]
            )
    return rows


RECEIPT_HEADER = "document,x0,y0,x1,y1,text,label"


def write_network(folder, count, labelled=lambda kind: True):
    """The first `count` nodes of one endless graph with three classes."""
    rng = np.random.default_rng(0)
    nodes = []
    for at in range(count):
        values = np.eye(3)[at % 3] * 2 + rng.normal(0, 0.2, 3)
        nodes.append([f"n{at}", "abc"[at % 3] if labelled(at % 3) else "", *values.round(3)])
    write_csv(folder / "nodes.csv", "id,label,u,v,w", nodes)
    write_csv(
        folder / "edges.csv", "source,target", [(f"n{at - 3}", f"n{at}") for at in range(3, count)]
    )
    return folder


def start_ugcl(*arguments, compiles_quickly=False, **options):
    """The command in a process of its own. Only if it `compiles_quickly` does it round as we do."""
    program = [Path(__file__).with_name("quick.py")] if compiles_quickly else ["-m", "ugcl_jax.cli"]
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def edge_dataset(scenario, classes=CLASSES[:4], each=16, seed=0):
    """Data in which only the edges' features give each class away, beside a far-off column."""
    rng = np.random.default_rng(seed)
    numbers = rng.permutation(np.repeat(np.arange(len(classes)), each))
    edges = np.arange(2 * len(numbers)).reshape(-1, 2)
    marks = np.c_[np.eye(len(classes))[numbers], rng.normal(1e4, 100, len(numbers))]
    labels = np.array(classes, object)[numbers if scenario == "graphs" else numbers.repeat(2)]
    sizes = {"graphs": [2] * len(numbers), "nodes-in-graphs": [8] * (len(numbers) // 4)}
    features = np.ones((edges.size, 1))
    return from_arrays(
        edges, features, labels, sizes=sizes.get(scenario), scenario=scenario, edge_features=marks
    )


def battery_stream(scenario):
    options = StreamOptions(task_sizes=(2, 1, 3))
    return make_stream(easy_dataset(scenario, CLASSES), options)
