"""Trains a network on one task: the host's side of the loop."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from ugcl_jax.errors import TrainingError
from ugcl_jax.graphs.devices import place
from ugcl_jax.graphs.units.feeds import Feed
from ugcl_jax.methods.contract import Info
from ugcl_jax.methods.gradient.step import (
    MOST_STEPS,
    Context,
    Inputs,
    Optimiser,
    Rule,
    Side,
    first_moments,
    run_steps,
)
from ugcl_jax.models.backbones.network import Outputs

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
        length *= max(self.side.batches, 1)
        return load_inputs(self.feed, length, self.side.mesh, self.taught)


class Transform(NamedTuple):
    """A change to the gradient of each step of one task, after clipping and before Adam.

    Attributes:
        rule: is traced once for each function, so arrays and weights belong in `held`.
        held: a pytree that the rule is given.
        names: of the values that the rule logs.
        source: given the epoch of each step, builds a last side for the rule to read.
    """

    rule: Rule | None
    held: Any = None
    names: tuple[str, ...] = ()
    source: Callable[[np.ndarray], Source] | None = None


def load_length(nodes: int) -> int:
    """How many steps one jitted call takes, if each adds so many `nodes` to its load."""
    room = LOAD_NODES // max(nodes, 1)
    return min(1 << max(room.bit_length() - 1, 0), MOST_STEPS)


def load_inputs(
    feed: Feed, length: int, mesh: Mesh | None = None, taught: Outputs | None = None
) -> Iterator[Inputs]:
    """All the feed's batches on the devices, `length` at a time."""
    total = len(feed.epochs)
    tables = place(jax.tree.map(_roomy, (feed.features, taught)), mesh)
    for start in range(0, total, length):
        if feed.nodes or not start:
            steps = feed.load(np.minimum(start + np.arange(length), total - 1))
            inputs = Inputs(place(steps, mesh, axis=1), *tables)
        yield inputs


def train(
    flat: np.ndarray, sources: list[Source], optimiser: Optimiser, transform: Transform | None
) -> tuple[np.ndarray, Info]:
    """Run all the steps. Returns the flat parameters, and the mean of each loss term by epoch.

    Raises:
        TrainingError: if a loss or a parameter turns non-finite.
    """
    mesh, epochs = sources[0].side.mesh, sources[0].feed.epochs
    rule, held, logged, further = transform or Transform(None)
    names = [term.name for source in sources for term in source.side.terms] + list(logged)
    sources = sources if further is None else [*sources, further(epochs)]
    sides = tuple(source.side for source in sources)
    length = load_length(sum(s.feed.nodes * max(s.side.batches, 1) for s in sources))
    # Donation overwrites the parameters, so the caller's array is copied first.
    carry = place((flat.copy(), first_moments(flat)), mesh)
    blank = np.zeros((MOST_STEPS, len(names)), np.float32)
    fixed = place((blank, optimiser, held, [source.context for source in sources]), mesh)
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
        *carry, parts = run_steps(sides, rule, tuple(carry), *fixed, inputs, count)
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
