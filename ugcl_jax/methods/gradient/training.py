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
    CompiledRule,
    Context,
    Inputs,
    LossBranch,
    Rule,
    Step,
    Update,
    optimizer_state,
    run_steps,
    step_loss,
)
from ugcl_jax.models.readouts.head import Outputs

LOAD_NODES = 32_768
"""One jitted call takes as many steps as hold this many nodes."""

PADDED_BYTES = 40 * 2**20


class Source(NamedTuple):
    """One branch of a task's loss, with its data.

    Attributes:
        taught: the teacher's outputs on all the feed's items, to be looked up and not recomputed.
    """

    branch: LossBranch
    context: Context
    feed: Feed
    taught: Outputs | None = None

    def inputs(self, length: int) -> Iterator[Inputs]:
        """The inputs of all the steps on the devices, `length` at a time."""
        length *= max(self.branch.batches, 1)
        return load_inputs(self.feed, length, self.branch.mesh, self.taught)


class Transform(NamedTuple):
    """A change to the gradient of each step of one task, after clipping and before the optimiser.

    Attributes:
        rule: `rule(gradient, step, held)` gives the new flat gradient, and a value for each of
            `names`. It is traced once for each function, so arrays and weights belong in `held`.
        held: a pytree that the rule is given.
        names: of the values that the rule logs.
        source: given the epoch of each step, builds a last branch for the rule to read.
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
    tables = place(jax.tree.map(_padded, (feed.features, taught)), mesh)
    for start in range(0, total, length):
        if feed.nodes or not start:
            steps = feed.load(np.minimum(start + np.arange(length), total - 1))
            inputs = Inputs(place(steps, mesh, axis=1), *tables)
        yield inputs


def trace_loss(flat: np.ndarray, sources: list[Source]) -> None:
    """Meet any fault in the loss's shapes or calls, without computing it."""
    branches = tuple(source.branch for source in sources)

    def loss(flat: jax.Array, number: jax.Array, contexts: Any, inputs: Any) -> Any:
        return step_loss(Step(flat, number, branches, contexts, inputs), flat)

    inputs = [next(source.inputs(1)) for source in sources]
    jax.eval_shape(loss, flat, np.int32(0), [source.context for source in sources], inputs)


def with_transforms(
    sources: list[Source], transforms: list[Transform]
) -> tuple[list[Source], tuple[CompiledRule, ...]]:
    """`sources`, followed by those that only the transforms read, and the transforms' rules."""
    sources, rules = list(sources), []
    for rule, _, names, source in transforms:
        assert rule is not None
        rules.append(CompiledRule(rule, tuple(names), None if source is None else len(sources)))
        sources += [] if source is None else [source(sources[0].feed.epochs)]
    return sources, tuple(rules)


def train(
    flat: np.ndarray, sources: list[Source], transforms: list[Transform], update: Update
) -> tuple[np.ndarray, Info]:
    """Run all the steps. Returns the flat parameters, and the mean of each loss term by epoch.

    Raises:
        TrainingError: if a loss or a parameter turns non-finite.
    """
    mesh, epochs = sources[0].branch.mesh, sources[0].feed.epochs
    terms = [term.name for source in sources for term in source.branch.terms]
    sources, rules = with_transforms(sources, transforms)
    names = _told_apart(terms + [name for rule in rules for name in rule.names])
    branches = tuple(source.branch for source in sources)
    length = load_length(sum(s.feed.nodes * max(s.branch.batches, 1) for s in sources))
    blank = np.zeros((MOST_STEPS, len(names)), np.float32)
    fixed = place((blank, update, [source.context for source in sources]), mesh)
    # Donation overwrites the parameters, so the caller's array is copied first.
    start_flat = place(flat.copy(), mesh)
    carry = [start_flat, optimizer_state(mesh, fixed[1].optimizer, start_flat)]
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
        span = place(np.array([start, min(start + length, len(epochs))], np.int32), mesh)
        *carry, parts = run_steps(branches, rules, tuple(carry), *fixed, inputs, span)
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


def _told_apart(names: list[str]) -> list[str]:
    """Such as "penalty" and "penalty-2", where two chained strategies log the same name."""
    return [
        f"{name}-{names[:at].count(name) + 1}" if name in names[:at] else name
        for at, name in enumerate(names)
    ]


def _padded(table: np.ndarray) -> np.ndarray:
    """`table`, then zeros for row -1 to read, up to a height that seldom changes and recompiles."""
    row_bytes, height = table.itemsize * table.shape[1], 16_384
    while height <= len(table):
        height *= 8 if 8 * height * row_bytes <= PADDED_BYTES else 2
    padded = np.zeros((height, table.shape[1]), table.dtype)
    padded[: len(table)] = table
    return padded
