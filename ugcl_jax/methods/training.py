"""Trains a network on one task: the host's side of the loop."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any, NamedTuple

import jax
import numpy as np

from ugcl_jax.errors import TrainingError
from ugcl_jax.graphs.devices import place
from ugcl_jax.graphs.feeds import Feed
from ugcl_jax.methods.contract import Info
from ugcl_jax.methods.step import (
    Context,
    Inputs,
    Optimiser,
    Side,
    first_moments,
    side_gradient,
    update,
)
from ugcl_jax.models.network import Outputs

LOAD_NODES = 16_384
LOAD_STEPS = 64
"""The host builds as many steps at once as these allow."""

ROOMY_BYTES = 40 * 2**20

CHECK_STEPS = 16
"""Losses are read this many steps late, so that the host need not wait for the device."""


class Source(NamedTuple):
    """One side of a task's steps.

    Attributes:
        taught: the teacher's outputs on all the feed's items, to be looked up and not recomputed.
    """

    side: Side
    context: Context
    feed: Feed
    taught: Outputs | None = None

    def inputs(self) -> Iterator[Inputs]:
        """The inputs of each step in turn, on the devices."""
        total, mesh = len(self.feed.epochs), self.side.mesh
        length = total
        if self.feed.nodes:
            length = min(1 << max((LOAD_NODES // self.feed.nodes).bit_length() - 1, 0), LOAD_STEPS)
        tables = place(jax.tree.map(_roomy, (self.feed.features, self.taught)), mesh)
        for start in range(0, total, length):
            steps = self.feed.load(np.minimum(start + np.arange(length), total - 1))
            yield from repeat(
                Inputs(place(steps, mesh, axis=1), *tables), min(length, total - start)
            )


def train(flat: np.ndarray, sources: list[Source], optimiser: Optimiser) -> tuple[np.ndarray, Info]:
    """Run all the steps. Returns the flat parameters, and the mean of each loss term by epoch.

    Raises:
        TrainingError: if a loss or a parameter turns non-finite.
    """
    mesh, epochs = sources[0].side.mesh, sources[0].feed.epochs
    names = [term.name for source in sources for term in source.side.terms]
    contexts = place([source.context for source in sources], mesh)
    # Donation overwrites these, so the caller's array is copied first.
    optimiser, params, moments = place((optimiser, flat.copy(), first_moments(flat)), mesh)
    log: list[np.ndarray] = []
    unread: list[Any] = []

    def read(count: int) -> None:
        for _ in range(count):
            log.append(np.concatenate([np.asarray(parts) for parts in unread.pop(0)]))
            for at in np.flatnonzero(~np.isfinite(log[-1])):
                raise TrainingError(
                    f"the {names[at]} loss became {log[-1][at]} in epoch "
                    f"{epochs[len(log) - 1] + 1} (step {len(log)}); try a lower learning_rate"
                )

    for step in zip(*(source.inputs() for source in sources), strict=True):
        results = [
            side_gradient(source.side, params, context, inputs, moments.count)
            for source, context, inputs in zip(sources, contexts, step, strict=True)
        ]
        params, moments = update(optimiser, params, moments, [result[0] for result in results])
        unread.append([result[1] for result in results])
        read(len(unread) - CHECK_STEPS)
    read(len(unread))
    flat = np.array(params)
    if not np.isfinite(flat).all():
        raise TrainingError("a parameter became non-finite in the last step; lower learning_rate")
    by_epoch = (np.bincount(epochs, part) / np.bincount(epochs) for part in np.transpose(log))
    losses = {name: means.round(6).tolist() for name, means in zip(names, by_epoch, strict=True)}
    return flat, {"steps": len(epochs), "losses": losses}


def _roomy(table: np.ndarray) -> np.ndarray:
    """`table` followed by zeros, which row -1 reads, in a height that seldom changes and recompiles."""
    row_bytes, height = max(table[:1].nbytes, 4 * table.shape[1], 1), 4096
    while height <= len(table):
        height *= 32 if 32 * height * row_bytes <= ROOMY_BYTES else 2
    roomy = np.zeros((height, table.shape[1]), table.dtype)
    roomy[: len(table)] = table
    return roomy
