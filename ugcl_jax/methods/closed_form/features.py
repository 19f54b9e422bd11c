"""Where the views' features come from, and the tokens that are made of them.

Tokens are an item's elements, categories and words; novelty counts those that no kept item has.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from ugcl_jax.exact.coreset import take
from ugcl_jax.graphs.collection import TOKENS, GraphSet, Items
from ugcl_jax.graphs.hashing import mix
from ugcl_jax.graphs.padded import GraphsTuple, dense_nodes, sum_pool
from ugcl_jax.methods.frozen import Frozen
from ugcl_jax.models.embedding import Embedded, Embedder
from ugcl_jax.models.encoder import FrozenEncoder
from ugcl_jax.models.params import Params
from ugcl_jax.models.temporal import link_ends

GRAPH_BITS, PAIR_BUCKETS = 1024, 2**20

MOST_PAIRED = 64
"""A row with more ones than this is a bag of words, and not a few categories."""


@dataclass(frozen=True)
class PaddedSource:
    """One padded graph, perhaps under `jit`. Each method gives a (K, D) row for each item."""

    graph: GraphsTuple

    def encode(self, encoder: FrozenEncoder | Frozen, params: Params) -> Any:
        if isinstance(encoder, Frozen):
            return encoder.apply(params, self.graph)
        return encoder.apply(params, self.graph).vectors

    def node_features(self) -> Any:
        return dense_nodes(self.graph).nodes

    def node_sums(self) -> Any:
        return sum_pool(self.graph, self.node_features())

    def link_ends(self) -> Any:
        return link_ends(self.graph.nodes, self.graph.n_node)

    def table(self, name: str) -> Any:
        """One of the graphs' `graph_tables`; None if they lack it."""
        return self.graph.globals.get(name) if isinstance(self.graph.globals, dict) else None

    def tokens(self) -> Any:
        raise AssertionError("only novelty reads tokens, and it runs on the host")


@dataclass(frozen=True)
class HostSource:
    """Host items of any number, with the methods of `PaddedSource`.

    `prepare` gives the items as encoders are to see them, and `embedded` caches what each made.
    """

    items: Items
    prepare: Callable[[Items], Items]
    embedder: Callable[[FrozenEncoder], Embedder]
    embedded: dict[Any, Embedded] = field(default_factory=dict)

    @cached_property
    def _prepared(self) -> Items:
        return self.prepare(self.items)

    @cached_property
    def _tables(self) -> dict[str, np.ndarray]:
        return take(self.items.graphs.graph_tables(with_costly=False), self.items.index)

    def encode(self, encoder: FrozenEncoder | Frozen, params: Params) -> Any:
        if encoder not in self.embedded:
            runner = encoder if isinstance(encoder, Frozen) else self.embedder(encoder)
            self.embedded[encoder] = runner.embed(params, self._prepared)
        return self.embedded[encoder].vectors

    def node_features(self) -> Any:
        return self.items.graphs.features[self.items.index]

    def node_sums(self) -> Any:
        return self.items.graphs.node_sums()[self.items.index]

    def link_ends(self) -> Any:
        return link_ends(self.items.graphs.features, self.items.graphs.sizes)[self.items.index]

    def table(self, name: str) -> Any:
        if name in self._tables:
            return self._tables[name]
        # Only a view that reads a costly table pays for it.
        return self.items.graphs.take(self.items.index).graph_tables().get(name)

    def tokens(self) -> Any:
        """The packed bits of each graph's elements or categories, for novelty."""
        if TOKENS in self._tables:
            return self._tables[TOKENS]
        return _graph_tokens(self.items.graphs)[self.items.index]


Source: TypeAlias = PaddedSource | HostSource


def unseen_shares(name: str, table: Any, kept: Any, is_kept: Any) -> np.ndarray:
    """(K,) the share of each row's tokens that no `kept` row has, but itself if it `is_kept`."""
    tokens, counts = TOKEN_READERS[name](table), TOKEN_READERS[name](kept).sum(axis=0)
    unseen = np.where(is_kept, tokens @ (counts <= 1), tokens @ (counts == 0))
    return unseen / np.maximum(tokens.sum(axis=1), 1)


def _graph_tokens(graphs: GraphSet) -> np.ndarray:
    """(G, GRAPH_BITS / 16) float32 words, with a bit for each token of its nodes and edges."""
    found = _tokens_of_rows(graphs.features).tocoo()
    bits = np.zeros((len(graphs), GRAPH_BITS), bool)
    bits[graphs.graph_of(found.row), found.col % GRAPH_BITS] = True
    if graphs.edge_features is not None:
        found = _tokens_of_rows(graphs.edge_features).tocoo()
        bits[graphs.graph_of(graphs.adjacency.indices[found.row]), ~found.col % GRAPH_BITS] = True
    return np.packbits(bits, axis=1, bitorder="little").view("<u2").astype(np.float32)


def _tokens_of_words(words: np.ndarray) -> sparse.csr_array:
    bits = np.unpackbits(words.astype("<u2").view(np.uint8), axis=1)
    return sparse.csr_array(bits, dtype=np.float32)


def _tokens_of_rows(rows: Any) -> sparse.csr_array:
    """The columns that hold a 1. A hashed category sets several, so each two in turn count too."""
    ones = sparse.csr_array(rows == 1, dtype=np.float32).sorted_indices()
    if sparse.issparse(rows):
        return ones
    owners, columns = ones.nonzero()
    is_pair = (owners[1:] == owners[:-1]) & (np.diff(ones.indptr)[owners[1:]] <= MOST_PAIRED)
    pairs = (mix(mix(columns[:-1]) + columns[1:].astype(np.uint64)) % PAIR_BUCKETS)[is_pair]
    places = np.ones(len(pairs), bool), (owners[1:][is_pair], pairs.astype(np.int64))
    paired = sparse.csr_array(places, shape=(ones.shape[0], PAIR_BUCKETS))
    return sparse.hstack([ones, paired], "csr", np.float32)


TOKEN_READERS: dict[str, Callable[[Any], sparse.csr_array]] = {
    TOKENS: _tokens_of_words,
    "rows": _tokens_of_rows,
    "past": _tokens_of_rows,
    "words": lambda table: sparse.csr_array(table > 0, dtype=np.float32),
}
"""By the name of some kept features, their (K, T) tokens as ones."""
