"""Molecules as graphs: what the readers of `data` give, and the views of `methods` read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np

from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.hashing import mix32, row_hashes

DESCRIPTORS, CONDITIONS, ATOMS, PAIRS = "descriptors", "conditions", "atom counts", "atom pairs"
"""Keys of `Molecules.graph_tables`, which a GraphsTuple has among its `globals`."""

ATOM_FEATURES = 74
"""The columns that describe an atom. Any conditions follow them."""

PAIR_BITS, MOST_BONDS_APART = 4096, 30
_BLOCK_ATOMS = 128


@dataclass(frozen=True, eq=False)
class Molecules(GraphSet):
    """G molecules, whose nodes are atoms and whose edges are bonds.

    Their `tables` describe their parents: `DESCRIPTORS` of order one, the packed bits of
    `SUBSTRUCTURES` and of their elements as `TOKENS`, and any `CONDITIONS`, such as a pH.

    Attributes:
        parents: G graphs: the neutral parent of each salt or ion, and an empty graph for any
            other molecule.
    """

    parents: GraphSet = field(kw_only=True)

    has_unit_scale: ClassVar[bool] = True

    @classmethod
    def of(cls, graphs: GraphSet, parents: GraphSet) -> "Molecules":
        """`graphs` as molecules with these `parents`."""
        return cls(*(getattr(graphs, each.name) for each in fields(GraphSet)), parents=parents)

    def take(self, graphs: np.ndarray) -> "Molecules":
        return Molecules.of(super().take(graphs), self.parents.take(graphs))

    def canonical(self) -> GraphSet:
        """Each salt or ion is replaced by its parent."""
        whole = GraphSet(*(getattr(self, each.name) for each in fields(GraphSet)))
        # A program that has changed the feature columns has left the parents behind.
        if not self.parents.node_count or self.parents.width != self.width:
            return whole
        chosen = np.arange(len(self)) + len(self) * (self.parents.sizes > 0)
        return replace(GraphSet.concatenate([whole, self.parents]).take(chosen), tables=self.tables)

    def graph_tables(self, with_costly: bool = True) -> dict[str, np.ndarray]:
        """Also `ATOMS`, the sum of each parent's atom features, and the costly `PAIRS`."""
        sums, parents = self.node_sums(), self.parents
        if parents.width == self.width:
            sums = np.where(parents.sizes[:, None] > 0, parents.node_sums(), sums)
        costly = {PAIRS: atom_pairs(self)} if with_costly else {}
        return super().graph_tables() | {ATOMS: np.asarray(sums, np.float32)} | costly

    def _restore_type(self, joined: GraphSet, parts: Sequence[GraphSet]) -> GraphSet:
        parents = [part.parents for part in parts if isinstance(part, Molecules)]
        if len(parents) < len(parts):
            return joined
        return Molecules.of(joined, GraphSet.concatenate(parents))


def atom_pairs(graphs: GraphSet) -> np.ndarray:
    """(G, PAIR_BITS / 16) words of 16 bits, as float32: the parents' atom-pair fingerprints.

    A pair is two kinds of atom and the bonds between them. It sets a further bit at its 2nd, 4th
    and 8th occurrence. Unlike Morgan's substructures, it tells how far apart two groups lie.
    """
    from scipy.sparse.csgraph import dijkstra  # Slow to import.

    graphs = graphs.canonical()
    kinds = mix32(row_hashes(graphs.features[:, :ATOM_FEATURES]).astype(np.uint32))
    owners, bits = graphs.graph_of(np.arange(len(kinds))), np.zeros((len(graphs), PAIR_BITS), bool)
    # Distances are dense, so a few whole molecules go at a time.
    firsts = np.searchsorted(graphs.offsets, np.arange(0, len(kinds), _BLOCK_ATOMS))
    for start, stop in pairwise(np.unique(np.r_[graphs.offsets[firsts], len(kinds)])):
        block = graphs.adjacency[start:stop, start:stop]
        bonds = dijkstra(block, unweighted=True, limit=MOST_BONDS_APART)
        left, right = np.nonzero(np.triu(np.isfinite(bonds), 1))
        codes = mix32(
            kinds[start + left] + kinds[start + right] + bonds[left, right].astype(np.uint32)
        )
        pairs, counts = np.unique(
            owners[start + left].astype(np.int64) << 32 | codes, return_counts=True
        )
        for least in (1, 2, 4, 8):
            often = pairs[counts >= least]
            bits[often >> 32, mix32((often + least).astype(np.uint32)) % PAIR_BITS] = True
    return np.packbits(bits, axis=1, bitorder="little").view("<u2").astype(np.float32)
