"""Ways to remember host items: each is called with the memory so far, a task and a generator."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.arrays import drawn_bits
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.labelling import Labelling, NamedTargets, labelling_of
from ugcl_jax.methods.settings import Settings, with_defaults
from ugcl_jax.training.buffer import BufferRule
from ugcl_jax.training.schedule import Use

BUFFER_DEFAULTS: dict[str, Any] = {
    "memory": lambda settings: 1000 if settings.memory_per_class is None else None,
    "selection": "random",
}


@dataclass(frozen=True)
class BalancedBuffer:
    """Keeps what a `BufferRule` keeps, each item with its context: replay reads no old data."""

    rule: BufferRule
    labelling: Labelling

    def __call__(self, memory: Items | None, task: Items, rng: np.random.Generator) -> Items | None:
        return self.after(memory, task, rng.integers(2**32, dtype=np.uint32))

    def after(self, memory: Items | None, task: Items, bits: Any) -> Items | None:
        """The memory after a task, by the draws that its `bits` give on a device too."""
        rule = self.rule
        pools = [task] if memory is None or rule.grows else [memory, task]
        labels = self.labelling.strata(np.concatenate([pool.labels for pool in pools]))
        numbers: dict[str, int] = {}
        strata = np.array([numbers.setdefault(label, len(numbers)) for label in labels.tolist()])
        own_bits = drawn_bits(bits, Use.SELECTION)
        costs = rule.costs(pools, strata, own_bits)
        kept = rule.kept(strata, np.ones(len(strata), bool), costs, own_bits)

        parts = (
            [] if memory is None else [memory if rule.grows else memory.select(kept[: len(memory)])]
        )
        parts = [part.compact() for part in parts if len(part)]
        if len(chosen := task.select(kept[-len(task) :])):
            context = rule.fanouts, drawn_bits(bits, Use.CONTEXT)
            parts.append(UNITS[task.scenario].with_context(chosen, *context))
        return UNITS[parts[-1].scenario].joined(parts) if parts else None


def balanced_buffer(settings: Settings, grows: bool = False) -> BalancedBuffer:
    """The class-balanced buffer of `er`, as a strategy's `remember`.

    Args:
        settings: for `memory`, `memory_per_class`, `selection` and `stored_fanouts`.
        grows: each task adds its best `memory_per_class` of each class, and none ever leaves.
    """
    if settings.selection == "influence":
        raise InputError(
            'selection = "influence" ranks the items of one task, so only er-gnn has it'
        )
    own = with_defaults(settings, BUFFER_DEFAULTS)
    sizes = None if grows else own.memory, own.memory_per_class, grows
    rule = BufferRule(*sizes, str(own.selection), own.coverage_distance, own.stored_fanouts)
    return BalancedBuffer(rule, labelling_of(settings))


@dataclass(frozen=True)
class Everything:
    """All the items so far. One that comes again with other targets stays one item."""

    labelling: Labelling

    def __call__(self, memory: Items | None, task: Items, rng: np.random.Generator) -> Items:
        if memory is None:
            return task
        unit, labels, stays = UNITS[task.scenario], task.labels.copy(), np.ones(len(memory), bool)
        if isinstance(self.labelling, NamedTargets):
            again: dict[int, list[int]] = {}
            for at, key in enumerate(unit.hashes(task).tolist()):
                again.setdefault(key, []).append(at)
            for at, key in enumerate(unit.hashes(memory).tolist()):
                places = again.get(key)
                if places and (both := self.labelling.united(memory.labels[at], labels[places[0]])):
                    labels[places.pop(0)], stays[at] = both, False
        task = replace(task, labels=labels)
        return unit.accumulated(memory.select(stays).compact(), task) if stays.any() else task
