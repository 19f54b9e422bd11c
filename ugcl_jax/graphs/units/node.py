"""Items that are nodes: of one of many graphs, or of a single large one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.arrays import drawn_bits
from ugcl_jax.graphs.collection import BACKGROUND, Features, Items
from ugcl_jax.graphs.hashing import graph_hashes, mix, row_hashes
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.graphs.sampling import neighbourhoods
from ugcl_jax.graphs.units.base import Unit, Value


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

    def with_context(self, items: Items, fanouts: Sequence[int], bits: Any) -> Items:
        graphs = neighbourhoods(items.graphs, items.index, fanouts, drawn_bits(bits, items.index))
        return Items("nodes-in-graphs", graphs, graphs.offsets[:-1], items.labels)

    def accumulated(self, earlier: Items, task: Items) -> Items:
        """The earlier items move to the graph's newest form."""
        index, first = np.unique(np.r_[task.index, earlier.index], return_index=True)
        return replace(task, index=index, labels=np.r_[task.labels, earlier.labels][first])
