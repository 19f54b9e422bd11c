"""Items that are nodes: of one of many graphs, or of a single large one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.collection import BACKGROUND, Features, Items
from ugcl_jax.graphs.hashing import graph_hashes, mix, row_hashes
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.graphs.sampling import (
    fits_whole,
    in_degrees,
    induced_field,
    neighbourhoods,
    receptive_field,
)
from ugcl_jax.graphs.units.base import Feeding, Unit, Value
from ugcl_jax.graphs.units.feeds import Feed, Schedule, document_feed, field_feed, shuffled

FULL_BATCH_NODES = 50_000
FULL_BATCH_EDGES = 1_000_000
"""A task of one graph trains in full batches if its receptive field is no larger than this."""


class NodeItems(Unit):
    """What holds wherever an item is one node."""

    def gather(self, of_graphs: Value, of_nodes: Value) -> Value:
        return of_nodes

    def own_nodes(self, items: Items) -> np.ndarray:
        return items.index

    def own_node_mask(self, batch: Batch) -> jax.Array:
        return jnp.zeros_like(batch.node_mask).at[batch.items].max(batch.item_mask)

    def mean_features(self, items: Items) -> Features:
        return items.graphs.features[items.index]


class NodeInGraphUnit(NodeItems):
    """A node of one of many graphs, such as a box on a receipt. A step takes whole graphs."""

    background = (BACKGROUND,)
    typical_items = 32
    feeds_unlabelled = True
    unread_settings = (*Unit.unread_settings, "pooling")

    def hashes(self, items: Items) -> np.ndarray:
        places = items.index - items.graphs.offsets[items.owners]
        return mix(graph_hashes(items.graphs)[items.owners] + mix(places))

    def task_feed(
        self, task: Items, labels: np.ndarray, feeding: Feeding, rng: np.random.Generator
    ) -> Feed:
        schedule = shuffled(task.graphs.sizes, feeding.batch_size, feeding.epochs, rng)
        return document_feed(task, labels, schedule, feeding.shards)

    def joined(self, parts: Sequence[Items]) -> Items:
        """Equal graphs are kept once."""
        items = Items.concatenate(parts)
        graphs, owners = items.graphs, items.owners
        first, which = np.unique(graph_hashes(graphs), return_index=True, return_inverse=True)[1:]
        index = items.index - graphs.offsets[owners] + graphs.offsets[first[which[owners]]]
        return replace(items, index=index).compact()


class NodeUnit(NodeItems):
    """A node of one large graph, which may grow. Stored, it is a node of its own neighbourhood."""

    is_one_graph = True
    unread_settings = ("pooling",)

    def hashes(self, items: Items) -> np.ndarray:
        """Its neighbours may change, so a node counts by its number and its own features."""
        return mix(row_hashes(items.graphs.features[items.index]) + mix(items.index))

    def task_feed(
        self, task: Items, labels: np.ndarray, feeding: Feeding, rng: np.random.Generator
    ) -> Feed:
        graphs, hops = task.graphs, len(feeding.fanouts)
        field_of = partial(receptive_field, graphs, degrees=in_degrees(graphs), rng=rng)
        exact = partial(field_of, fanouts=[None] * hops)
        if not feeding.keeps_degrees:
            # The outermost nodes need their true edges, for whatever counts them.
            hops += 1
            exact = partial(induced_field, graphs, hops=hops)
        if feeding.batching == "full" or (
            feeding.batching == "auto"
            and fits_whole(graphs, task.index, hops, FULL_BATCH_NODES, FULL_BATCH_EDGES)
        ):
            schedule = Schedule(np.arange(len(task))[None], np.arange(feeding.epochs))
            return field_feed(task, labels, schedule, feeding.shards, exact, feeding.prunes)
        schedule = shuffled(np.ones(len(task), int), feeding.batch_size, feeding.epochs, rng)
        sampled = partial(field_of, fanouts=feeding.fanouts)
        most = int(np.cumprod([1, *feeding.fanouts]).sum())
        return field_feed(task, labels, schedule, feeding.shards, sampled, feeding.prunes, most)

    def with_context(self, items: Items, fanouts: Sequence[int], rng: np.random.Generator) -> Items:
        graphs = neighbourhoods(items.graphs, items.index, fanouts, rng)
        return Items("nodes-in-graphs", graphs, graphs.offsets[:-1], items.labels)

    def accumulated(self, earlier: Items, task: Items) -> Items:
        """The earlier items move to the graph's newest form."""
        index, first = np.unique(np.r_[task.index, earlier.index], return_index=True)
        return replace(task, index=index, labels=np.r_[task.labels, earlier.labels][first])
