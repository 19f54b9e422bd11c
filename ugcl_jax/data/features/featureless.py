"""Features for graphs that have none."""

import zlib
from dataclasses import replace

import numpy as np
from scipy import sparse

from ugcl_jax.data.scenarios import item_rules
from ugcl_jax.errors import InputError
from ugcl_jax.graphs.collection import GraphSet, Scenario, csr

KINDS = ("constant", "degree", "identity")
IDENTITY_BUCKETS = 8192
IDENTITY_HASHES = 2


def fallback_kind(requested: str, scenario: Scenario, name: str) -> str:
    """The stand-in features that the option `features` asks for, on data without its own."""
    if requested == "auto":
        return item_rules(scenario).fallback
    if requested not in KINDS:
        raise InputError(f"{name} has no node {requested}; set features to auto or degree")
    return requested


def with_fallback(
    graphs: GraphSet, kind: str, node_ids: np.ndarray | None = None
) -> tuple[GraphSet, str]:
    """`graphs` with stand-in features, and a phrase that describes them.

    `constant` is 1 and `degree` is [1, log(1 + degree)]. `identity` is a sparse hash of each
    node's id, so that a model can learn where in one large graph a class lives, and so that a
    node keeps its features when the graph grows.
    """
    count = graphs.node_count
    ones = np.ones(count, np.float32)
    if kind == "constant":
        return replace(graphs, features=ones[:, None]), "none in the data: a constant"
    if kind == "degree":
        degree = np.log1p(np.diff(graphs.adjacency.indptr)).astype(np.float32)
        note = "none in the data: a constant and the log of the degree"
        return replace(graphs, features=np.stack([ones, degree], axis=1)), note
    names = map(str, range(count)) if node_ids is None else node_ids
    hashes = np.array([zlib.crc32(name.encode()) for name in names], np.int64)
    columns = np.stack([hashes // IDENTITY_BUCKETS**k for k in range(IDENTITY_HASHES)], axis=1)
    features: sparse.csr_array = csr(
        np.ones(columns.size, np.float32),
        columns.ravel() % IDENTITY_BUCKETS,
        np.arange(count + 1) * IDENTITY_HASHES,
        IDENTITY_BUCKETS,
    )
    features.sum_duplicates()
    return replace(graphs, features=features), "none in the data: a hash of each node's id"
