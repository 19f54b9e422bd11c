"""Trains a network on one task: the host's side of the loop."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from ugcl_jax.errors import TrainingError
from ugcl_jax.graphs.devices import place
from ugcl_jax.graphs.feeds import Feed
from ugcl_jax.methods.contract import Info
from ugcl_jax.methods.step import (
    MOST_STEPS,
    Context,
    Inputs,
    Optimiser,
    Side,
    first_moments,
    run_steps,
)
from ugcl_jax.models.network import Outputs

LOAD_NODES = 32_768
"""One jitted call takes as many steps as hold this many nodes."""

ROOMY_BYTES = 40 * 2**20


class Source(NamedTuple):
    """One side of a task's steps.

    Attributes:
        taught: the teacher's outputs on all the feed's items, to be looked up and not recomputed.
    """

    side: Side
    context: Context
    feed: Feed
    taught: Outputs | None = None

    def inputs(self, length: int) -> Iterator[Inputs]:
        """The inputs of all the steps on the devices, `length` at a time."""
        total, mesh = len(self.feed.epochs), self.side.mesh
        tables = place(jax.tree.map(_roomy, (self.feed.features, self.taught)), mesh)
        for start in range(0, total, length):
            if self.feed.nodes or not start:
                steps = self.feed.load(np.minimum(start + np.arange(length), total - 1))
                inputs = Inputs(place(steps, mesh, axis=1), *tables)
            yield inputs


def train(flat: np.ndarray, sources: list[Source], optimiser: Optimiser) -> tuple[np.ndarray, Info]:
    """Run all the steps. Returns the flat parameters, and the mean of each loss term by epoch.

    Raises:
        TrainingError: if a loss or a parameter turns non-finite.
    """
    mesh, epochs = sources[0].side.mesh, sources[0].feed.epochs
    names = [term.name for source in sources for term in source.side.terms]
    sides = tuple(source.side for source in sources)
    room = LOAD_NODES // max(sum(source.feed.nodes for source in sources), 1)
    length = min(1 << max(room.bit_length() - 1, 0), MOST_STEPS)
    # Donation overwrites the parameters, so the caller's array is copied first.
    carry = place((flat.copy(), first_moments(flat)), mesh)
    optimiser, contexts = place((optimiser, [source.context for source in sources]), mesh)
    log = np.zeros((len(epochs), len(names)))

    def read(start: int, parts: jax.Array) -> None:
        rows = log[start : start + length]
        rows[:] = np.asarray(parts)[: len(rows)]
        for row, at in np.argwhere(~np.isfinite(rows)):
            raise TrainingError(
                f"the {names[at]} loss became {rows[row, at]} in epoch {epochs[start + row] + 1} "
                f"(step {start + row + 1}); try a lower learning_rate"
            )

    unread = []
    loads = (source.inputs(length) for source in sources)
    for start, *inputs in zip(range(0, len(epochs), length), *loads, strict=True):
        count = place(np.int32(min(length, len(epochs) - start)), mesh)
        carry, parts = run_steps(sides, carry, optimiser, contexts, inputs, count)
        unread.append((start, parts))
        # Reading one call late lets the host build batches while the device works.
        if len(unread) > 1:
            read(*unread.pop(0))
    read(*unread.pop())
    flat = np.array(carry[0])
    if not np.isfinite(flat).all():
        raise TrainingError("a parameter became non-finite in the last step; lower learning_rate")
    by_epoch = (np.bincount(epochs, part) / np.bincount(epochs) for part in log.T)
    losses = {name: means.round(6).tolist() for name, means in zip(names, by_epoch, strict=True)}
    return flat, {"steps": len(epochs), "losses": losses}


def _roomy(table: np.ndarray) -> np.ndarray:
    """`table`, then zeros for row -1 to read, up to a height that seldom changes and recompiles."""
    row_bytes, height = table.itemsize * table.shape[1], 16_384
    while height <= len(table):
        height *= 8 if 8 * height * row_bytes <= ROOMY_BYTES else 2
    roomy = np.zeros((height, table.shape[1]), table.dtype)
    roomy[: len(table)] = table
    return roomy
