"""Which items each step takes. All of it runs on NumPy arrays and on traced ones.

Items are sorted by size and cut into bands, and a step takes one at random from each band. So
every item is as likely as any other, steps need little padding, and the largest step is known
beforehand. If that one would not fit, there are fewer bands and more steps: no item is left out.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.graphs.arrays import (
    array_module,
    at,
    drawn_below,
    drawn_bits,
    running_max,
    stable_order,
)

STEP_NODES = 65_536
"""A step takes fewer graphs than the batch size rather than more nodes, beside its largest."""

COUNTS_TRIED = 64


class Use(IntEnum):
    """Each use of chance has its own draws, so that methods with one seed share what they can."""

    WEIGHTS = 0
    BATCHES = 1
    REPLAY = 2
    NEIGHBOURS = 3
    SELECTION = 4
    CONTEXT = 5
    SAMPLES = 6
    TERMS = 7
    DROPOUT = 8
    HOOKS = 9


class Bands(NamedTuple):
    """Some of U units, which are items or documents.

    Attributes:
        order: (U,) these come first, from the largest down.
        total: how many they are.
        count: the number of bands, and so of units in a step.
        bound: (3,) no shard of a step has more nodes, edges or entries.
    """

    order: Any
    total: Any
    count: Any
    bound: Any

    @property
    def per_epoch(self) -> Any:
        """The steps that take each unit once."""
        return -(-self.total // array_module(self).maximum(self.count, 1))


def bands_of(
    loads: Any, members: Any, bits: Any, most: int, shards: int, room: Any, *, replays: bool
) -> Bands:
    """As many bands as fit, up to `most`.

    Args:
        loads: (U, 3) each unit's nodes, edges and entries.
        members: (U,) true for the units to draw from.
        bits: break ties.
        most: the batch size.
        shards: how many devices share a step.
        room: the `Shape` of each one's batch; None if it will be made to fit.
        replays: steps draw independently, and not by epochs.
    """
    xp, total = array_module(loads, members, bits), members.sum(dtype=np.int32)
    loads = loads * members[:, None]
    ties = drawn_bits(bits, xp.cumsum(members))
    order = stable_order(~members, -loads[:, 0] - loads[:, 2], -loads[:, 1], ties)
    largest = running_max(at(loads, order)[::-1])[::-1]

    tried = np.linspace(1, most, min(most, COUNTS_TRIED)).astype(np.int32)
    counts = xp.minimum(tried, xp.maximum(total, 1))[:, None]
    bands = np.arange(0, most, shards, dtype=np.int32)
    starts = _share(bands, total, counts, 0) if replays else bands * -(-total // counts)
    is_used = (bands < counts) & (starts < total)
    bounds = (at(largest, starts) * is_used[..., None]).sum(axis=1, dtype=np.int32)
    fits = bounds[:, 0] <= STEP_NODES // shards + largest[0, 0]
    if room is not None:
        fits &= (bounds <= np.subtract(room, [1, 0, 0])).all(axis=1)
    best = xp.argmax(xp.where(fits, counts[:, 0], 0))
    return Bands(order, total, xp.minimum(counts[best, 0], total), bounds[best])


def shuffled(bands: Bands, bits: Any) -> Any:
    """(U,) the units of one epoch: band after band, each in a random order."""
    xp = array_module(bands, bits)
    ranks = xp.arange(len(bands.order), dtype=np.int32)
    groups = xp.where(ranks < bands.total, ranks // xp.maximum(bands.per_epoch, 1), len(ranks))
    return at(bands.order, stable_order(groups, drawn_bits(bits, ranks)))


def next_units(bands: Bands, order: Any, step: Any, most: int) -> Any:
    """(..., most) the units of a `step` of the epoch that has this `order`; -1 in spare slots."""
    ranks = np.arange(most, dtype=np.int32) * bands.per_epoch + step
    return array_module(order, ranks).where(ranks < bands.total, at(order, ranks), -1)


def replayed_units(bands: Bands, bits: Any, most: int) -> Any:
    """(..., most) a fresh draw, with -1 in spare slots. If there are so few, it has them all."""
    xp, slots = array_module(bands, bits), np.arange(most, dtype=np.int32)
    offsets = drawn_below(bands.total, bits, slots)
    ranks = _share(slots, bands.total, xp.maximum(bands.count, 1), offsets)
    return xp.where(slots < bands.count, at(bands.order, ranks), -1)


def dealt(units: Any, shards: int) -> Any:
    """(..., shards, K / shards): (..., K) units in turn, so that each shard has every size."""
    xp, spare = array_module(units), -units.shape[-1] % shards
    units = xp.concatenate([units, xp.full((*units.shape[:-1], spare), -1, np.int32)], axis=-1)
    return units.reshape(*units.shape[:-1], -1, shards).swapaxes(-1, -2)


def _share(bands: Any, total: Any, count: Any, offsets: Any) -> Any:
    """(bands * total + offsets) // count, without overflow."""
    return bands * (total // count) + (bands * (total % count) + offsets) // count
