"""Items that an encoder has turned into rows of a table."""

from collections.abc import Sequence

import numpy as np

from ugcl_jax.graphs.collection import Features, GraphSet, Items
from ugcl_jax.graphs.hashing import row_hashes
from ugcl_jax.graphs.units.base import Feeding
from ugcl_jax.graphs.units.feeds import Feed, Schedule, row_feed, shuffled
from ugcl_jax.graphs.units.node import NodeItems


def vector_items(vectors: Features, labels: np.ndarray) -> Items:
    """Items for (K, D) `vectors`, which stand as the features of `Items.graphs`."""
    none = np.zeros(0, int)
    table = GraphSet.from_edges(vectors, none, none)
    return Items("vectors", table, np.arange(len(labels)), labels)


class VectorUnit(NodeItems):
    """A row without any context. A step gathers rows, and packs no graph."""

    def hashes(self, items: Items) -> np.ndarray:
        return row_hashes(self.mean_features(items))

    def task_feed(
        self, task: Items, labels: np.ndarray, feeding: Feeding, rng: np.random.Generator
    ) -> Feed:
        schedule = shuffled(self.sizes(task), feeding.batch_size, feeding.epochs, rng)
        return row_feed(task, labels, schedule, feeding.shards)

    def stored_feed(
        self, items: Items, labels: np.ndarray, schedule: Schedule, shards: int
    ) -> Feed:
        return row_feed(items, labels, schedule, shards)

    def sizes(self, items: Items) -> np.ndarray:
        return np.ones(len(items), int)

    def with_context(self, items: Items, fanouts: Sequence[int], rng: np.random.Generator) -> Items:
        return self.joined([items])

    def joined(self, parts: Sequence[Items]) -> Items:
        rows = np.concatenate([self.mean_features(part) for part in parts])
        return vector_items(rows, np.concatenate([part.labels for part in parts]))

    def accumulated(self, earlier: Items, task: Items) -> Items:
        return self.joined([earlier, task])
