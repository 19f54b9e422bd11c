"""Ways to remember items: each is called with the memory so far, a task and a generator."""

from dataclasses import dataclass

import numpy as np

from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.memory.selection import SELECTIONS
from ugcl_jax.methods.settings import BufferSettings, keys_of, with_defaults

BUFFER_DEFAULTS = {
    "memory": lambda settings: 1000 if settings.memory_per_class is None else None,
    "selection": "random",
}


@dataclass(frozen=True)
class BalancedBuffer:
    """A task's items join, and then the largest classes shrink to fit.

    An item is stored with its context, so replay never reaches back into old data.
    """

    settings: BufferSettings

    @classmethod
    def of(cls, settings: BufferSettings) -> "BalancedBuffer":
        """With the resolved keys of this part alone, so that equal buffers compare equal."""
        own = with_defaults(settings, BUFFER_DEFAULTS).model_dump(
            include=set(keys_of(BufferSettings))
        )
        return cls(BufferSettings.model_construct(**own))

    def __call__(self, memory: Items | None, task: Items, rng: np.random.Generator) -> Items | None:
        settings = self.settings
        pools = [task] if memory is None else [memory, task]
        labels = np.concatenate([pool.labels for pool in pools])
        groups, counts = np.unique(labels, return_inverse=True, return_counts=True)[1:]
        if settings.memory_per_class is not None:
            counts = np.minimum(counts, settings.memory_per_class)
        quotas = counts if settings.memory is None else balanced_quotas(counts, settings.memory)

        ties = rng.random(len(labels))
        order = np.lexsort(
            (ties, SELECTIONS[settings.selection](settings, pools, groups, rng), groups)
        )
        ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        kept = np.zeros(len(labels), bool)
        kept[order] = ranks < quotas[groups[order]]
        if not kept.any():
            return None

        chosen = task.select(kept[-len(task) :])
        added = UNITS[task.scenario].with_context(chosen, settings.stored_fanouts, rng)
        earlier = [] if memory is None else [memory.select(kept[: len(memory)]).compact()]
        return UNITS[added.scenario].joined([*earlier, added])


@dataclass(frozen=True)
class GrowingBuffer:
    """ER-GNN's: each task adds its best `memory_per_class` of each class, and none ever leaves."""

    settings: BufferSettings

    def __call__(self, memory: Items | None, task: Items, rng: np.random.Generator) -> Items | None:
        added = BalancedBuffer(self.settings.model_copy(update={"memory": None}))(None, task, rng)
        if memory is None or added is None:
            return memory or added
        return UNITS[added.scenario].joined([memory, added])


def keep_everything(memory: Items | None, task: Items, rng: np.random.Generator) -> Items:
    """All the items so far."""
    return task if memory is None else UNITS[task.scenario].accumulated(memory, task)


def balanced_quotas(counts: np.ndarray, capacity: int) -> np.ndarray:
    """How many items each class keeps, if the largest class gives one up until all fit."""
    quotas = np.zeros_like(counts)
    for place, group in enumerate(np.argsort(counts, kind="stable")):
        quotas[group] = min(counts[group], (capacity - quotas.sum()) // (len(counts) - place))
    return quotas
