"""What all units have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import jax
import numpy as np

from ugcl_jax.graphs.collection import Features, Items
from ugcl_jax.graphs.padded import Batch

Value = TypeVar("Value")


class Unit(ABC):
    """What an item is. The defaults suit items whose context is one whole graph.

    Attributes:
        background: the labels that mean "none of the classes".
        typical_items: how many items one unit of `batch_size` stands for.
        feeds_unlabelled: a new task's batch has an item slot for every node, labelled or not.
        is_one_graph: all items lie in one graph, which may be too large for a batch.
        unread_settings: those that have no meaning for this unit.
    """

    background: ClassVar[tuple[str, ...]] = ()
    typical_items: ClassVar[int] = 1
    feeds_unlabelled: ClassVar[bool] = False
    is_one_graph: ClassVar[bool] = False
    unread_settings: ClassVar[tuple[str, ...]] = ("batching", "fanouts", "stored_fanouts")

    @abstractmethod
    def gather(self, of_graphs: Value, of_nodes: Value) -> Value:
        """Whichever of the two describes the items."""

    @abstractmethod
    def own_nodes(self, items: Items) -> np.ndarray:
        """The nodes that the items are, or consist of."""

    @abstractmethod
    def own_node_mask(self, batch: Batch) -> jax.Array:
        """(N,) `own_nodes` within a batch. Jittable."""

    @abstractmethod
    def mean_features(self, items: Items) -> Features:
        """(K, F) the mean features of each item's own nodes."""

    @abstractmethod
    def hashes(self, items: Items) -> np.ndarray:
        """(K,) a hash of each item's content."""

    def with_context(self, items: Items, fanouts: Sequence[int], bits: Any) -> Items:
        """`items` with no more of the data than they need, fit to be stored; `bits` draw it."""
        return items.compact()

    def joined(self, parts: Sequence[Items]) -> Items:
        """The items of all `parts`, which `with_context` has given."""
        return Items.concatenate(parts)

    def accumulated(self, earlier: Items, task: Items) -> Items:
        """All the items of earlier tasks and of `task`, with their whole context."""
        return Items.concatenate([earlier, task])
