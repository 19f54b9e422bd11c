"""Stable 64-bit hashes of nodes and graphs, and the quotient graph that they reveal."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ugcl_jax.graphs.collection import Features, GraphSet, Items, csr, offsets_of

REFINEMENT_ROUNDS = 24
SHAPE_ROUNDS = 8


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble integers with the SplitMix64 finaliser."""
    mixed = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def row_hashes(features: Features) -> np.ndarray:
    """(N,) a hash of each row of float32 features, the same whether they are dense or sparse."""
    salts = mix(np.arange(features.shape[1]))
    if not isinstance(features, np.ndarray):
        cells = mix(_bits(features.data) ^ salts[features.indices]) - mix(salts)[features.indices]
        return _run_sums(cells, features.indptr)
    hashes = np.empty(len(features), np.uint64)
    step = max(2**16 // max(features.shape[1], 1), 1)
    for start in range(0, len(features), step):
        cells = mix(_bits(features[start : start + step]) ^ salts) - mix(salts)
        hashes[start : start + step] = cells.sum(axis=1)
    return hashes


def graph_hashes(graphs: GraphSet) -> np.ndarray:
    """(G,) a hash of each graph's features and weighted edges, in its own node order."""
    places = mix(np.arange(graphs.node_count) - np.repeat(graphs.offsets[:-1], graphs.sizes))
    nodes = mix(mix(row_hashes(graphs.features) + places) + _hashed_edges(graphs) @ places)
    return mix(_run_sums(nodes, graphs.offsets))


def shape_hashes(graphs: GraphSet) -> np.ndarray:
    """(G,) like `graph_hashes`, but the same in any node order: a sum of 1-WL colours."""
    edges, colours = _hashed_edges(graphs), mix(row_hashes(graphs.features))
    for _ in range(SHAPE_ROUNDS):
        colours = mix(colours + mix(edges @ colours))
    return mix(_run_sums(colours, graphs.offsets))


def item_hashes(items: Items) -> np.ndarray:
    """(K,) a hash of each item's content: a graph, or a node with its place in its graph.

    One large graph may grow, so there a node counts by its number and its own features.
    """
    graphs = items.graphs
    if items.scenario == "nodes":
        return mix(row_hashes(graphs.features[items.index]) + mix(items.index))
    hashes = graph_hashes(graphs)[items.owners]
    if items.are_graphs:
        return hashes
    return mix(hashes + mix(items.index - graphs.offsets[items.owners]))


class Quotient(NamedTuple):
    """Graphs with one node for each class of nodes that message passing cannot tell apart.

    Attributes:
        graphs: the same number of graphs, whose edge weights count the edges merged.
        classes: (N,) the node of `graphs` that stands for each original node.
    """

    graphs: GraphSet
    classes: np.ndarray


def quotient(graphs: GraphSet, larger_than: int = 0) -> Quotient:
    """Merge the nodes of each graph that have the same colour under 1-WL refinement.

    Such nodes have equal features and equal sums over their neighbours at every step of any
    message passing, so running it on the quotient is exact. A graph whose colours are still
    splitting after `REFINEMENT_ROUNDS` is left as it is, and so is one of at most `larger_than`
    nodes.
    """
    owners = np.repeat(np.arange(len(graphs)), graphs.sizes)
    edges = _hashed_edges(graphs)
    # The graph's number fills the top bits, so one sort counts the colours of every graph.
    spare_bits = np.uint64(max(len(graphs), 2).bit_length())
    prefixes = owners.astype(np.uint64) << (np.uint64(64) - spare_bits)
    colours = mix(row_hashes(graphs.features))
    counts, is_large = np.zeros(len(graphs), np.uint64), graphs.sizes > larger_than
    for _ in range(REFINEMENT_ROUNDS // 2):
        for _ in range(2):
            colours = mix(colours + mix(edges @ colours))
        ordered = np.sort(prefixes | colours >> spare_bits)
        is_first = np.r_[True, ordered[1:] != ordered[:-1]][: len(ordered)]
        earlier, counts = counts, _run_sums(is_first.astype(np.uint64), graphs.offsets)
        splitting = (counts != earlier) & (counts < graphs.sizes) & is_large
        if not splitting.any():
            break
    colours = np.where((splitting | ~is_large)[owners], mix(np.arange(graphs.node_count)), colours)
    distinct, classes = np.unique(prefixes | colours >> spare_bits, return_inverse=True)
    kept = np.empty(len(distinct), int)
    kept[classes] = np.arange(len(classes))
    rows = graphs.adjacency[kept]
    adjacency = csr(rows.data, classes[rows.indices], rows.indptr, len(kept))
    adjacency.sum_duplicates()
    offsets = offsets_of(np.bincount(owners[kept], minlength=len(graphs)))
    return Quotient(GraphSet(graphs.features[kept], adjacency, offsets), classes)


def _bits(values: np.ndarray) -> np.ndarray:
    # Adding zero turns -0.0 into 0.0.
    return (values.astype(np.float32, copy=False) + np.float32(0)).view(np.uint32).astype(np.uint64)


def _hashed_edges(graphs: GraphSet) -> sparse.csr_array:
    matrix = graphs.adjacency
    factors = mix(_bits(matrix.data)) | np.uint64(1)
    return csr(factors, matrix.indices, matrix.indptr, graphs.node_count)


def _run_sums(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(values)])[offsets])
