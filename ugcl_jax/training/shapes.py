"""The shapes that steps are compiled for.

A program holds a ladder of rooms, and each step takes the cheapest that its batches fit. The last
room holds any step. Another is added only where the padding that it spares costs more than
compiling it does, so short tasks get few, and a rare large graph sets no other step's shape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.graphs.arrays import array_module
from ugcl_jax.graphs.batching import Shape
from ugcl_jax.graphs.sparse import WIDEST_TABLES
from ugcl_jax.training.batches import Blocks

# Costs are counted in the time that a CPU's step takes for one hidden unit of one node.
COMPILING = 8e7
"""Of compiling for one batch. XLA's slower code generator takes twice as long."""

LONG = 5e8
"""Steps that cost so much repay that generator, unless they are spread over many programs."""

STEP = 2e4
"""Of any step, however small."""

BATCH_COSTS, BLOCK_COSTS = (1, 0.1, 0.03), (0.3, 0.03)
"""Of a node, an edge and a sparse entry; and of a block's node and edge."""

SPREAD = 0.03
"""About so much do a batch's sizes differ from one seed to the next."""

TABLE_CELLS = 2**27
"""The teacher's outputs on the stored items are kept for a whole task, up to this size."""

NEW, REPLAYED, BLOCKS = slice(0, 3), slice(3, 6), slice(6, None)
EDGES, ENTRIES = [1, 4], [2, 5]
"""Places among the D sizes of a step: each batch's nodes, edges and entries, then the blocks."""


class Room(NamedTuple):
    """The shapes of one step. Where `replayed` has no node, the step has no such batch."""

    new: Shape
    replayed: Shape
    blocks: Blocks = ()

    @property
    def sizes(self) -> np.ndarray:
        """In the order of `step_sizes`."""
        return np.array([*self.new, *self.replayed, *np.ravel(self.blocks)], np.int32)


class Shapes(NamedTuple):
    """All that is static in a task's programs, beside the `Trainer`.

    Attributes:
        rooms: from the cheapest up to one that holds every step.
        stored: holds any draw of stored items.
        single: holds any one of a task's items.
        widest: as in `gather`.
        table: the rows for the teacher's states of the stored nodes; 0 to run it in each step.
        stored_tasks: a bound on the tasks that have stored items.
        epochs: the rows of the log.
        lengths: the tasks' numbers of steps.
        is_long: whether the steps are worth optimising fully.
    """

    rooms: tuple[Room, ...]
    stored: Shape
    single: Shape
    widest: int
    table: int
    stored_tasks: int
    epochs: int
    lengths: tuple[int, ...]
    is_long: bool

    def room_for(self, sizes: np.ndarray) -> Room | None:
        """The cheapest that has these `step_sizes`, or more."""
        return next((room for room in self.rooms if (sizes <= room.sizes).all()), None)

    def covers(self, need: "Need") -> bool:
        """Whether a task may run in them."""
        return bool(
            self.room_for(need.bound) is not None
            and (need.stored + _SPARE <= self.stored).all()
            and (need.single + _SPARE <= self.single).all()
            and (not self.widest or 0 < need.widest <= self.widest)
            and (not self.table or need.stored_nodes <= self.table)
            and need.stored_tasks <= self.stored_tasks
            and need.epochs <= self.epochs
            and need.steps in self.lengths
        )


class Need(NamedTuple):
    """What one task asks of `Shapes`.

    Attributes:
        trials: (n, D) the `step_sizes` of some steps, drawn at random.
        bound: (D,) those that no step exceeds.
        is_whole: one batch serves all its steps, so its program has just one of the rooms.
        stored: (3,) the most load of a draw of stored items.
        single: (3,) the most load of one item.
        widest: the most edges into or out of a node; 0 if that is not known.
        stored_nodes: in the graphs of all stored items.
    """

    trials: np.ndarray
    bound: np.ndarray
    is_whole: bool
    steps: int
    epochs: int
    stored: np.ndarray
    single: np.ndarray
    widest: int
    stored_nodes: int
    stored_tasks: int


_SPARE = np.array([1, 0, 0], np.int32)


def step_sizes(new: Any, replayed: Any, reach: Any = None) -> Any:
    """(..., D) the room for two (..., 3) loads, each with a padding node, and for a reach."""
    parts = [new + _SPARE, replayed + _SPARE * (replayed[..., :1] > 0)]
    parts += [] if reach is None else [reach.reshape(*reach.shape[:-2], -1)]
    return array_module(parts).concatenate(parts, axis=-1)


def shapes_for(
    needs: Sequence[Need], width: int, is_one: bool, compiled: Sequence[Room] = ()
) -> Shapes:
    """For tasks that share programs, and a network of this `width`; if `is_one`, with one room.

    Rooms that are likely to be `compiled` already are taken, unless new ones repay their cost.
    """
    trials = np.concatenate([need.trials for need in needs])
    uses = np.concatenate([np.full(len(n.trials), n.steps / len(n.trials)) for n in needs])
    prices = width * np.array([*BATCH_COSTS * 2, *BLOCK_COSTS * (trials.shape[1] // 2 - 3)])
    programs = len(needs) if needs[0].is_whole and not is_one else 1
    is_long = bool((STEP + trials @ prices) @ uses > LONG * programs)
    prices = prices / (COMPILING * (1 + is_long))

    rooms = [] if is_one else _lower_rooms(needs, trials, uses, prices)
    bound = np.max([need.bound for need in needs], axis=0)
    # Another seed's bound is a little different, and should fit too.
    rooms.append(bound if needs[0].is_whole or is_one else (bound * (1 + 2 * SPREAD)).astype(int))

    def steps_in(sizes: list[np.ndarray]) -> np.ndarray:
        taken = (trials[:, None] <= np.array(sizes)).all(axis=2).argmax(axis=1)
        return np.bincount(taken, uses, len(sizes))

    def cost(ladder: Sequence[Room]) -> float:
        sizes = [room.sizes for room in ladder]
        return float(steps_in(sizes) @ sizes @ prices)

    steps = np.maximum(steps_in(rooms), 1)
    ladder = [_coarse(room, own * prices) for room, own in zip(rooms, steps, strict=True)]
    holds = bool(compiled) and (bound <= compiled[-1].sizes).all()
    if holds and cost(compiled) <= cost(ladder) + len(ladder):
        ladder = list(compiled)

    stored = np.max([need.stored for need in needs], axis=0)
    single = np.max([need.single for need in needs], axis=0)
    widest = 0 if min(n.widest for n in needs) == 0 else max(n.widest for n in needs)
    rows = rounded(max(need.stored_nodes for need in needs), 1, 4096)
    # Looking outputs up pays once the steps come back to the same items.
    repeats = sum(n.steps * n.stored[0] - 2 * n.stored_nodes for n in needs if n.stored_nodes) > 0
    return Shapes(
        rooms=tuple(room for at, room in enumerate(ladder) if room not in ladder[at + 1 :]),
        stored=_shape(stored),
        single=_shape(single),
        widest=min((most for most in WIDEST_TABLES.values() if 0 < widest <= most), default=0),
        table=rows if repeats and rows * width <= TABLE_CELLS else 0,
        stored_tasks=rounded(max(need.stored_tasks for need in needs), 1, 2),
        epochs=rounded(max(need.epochs for need in needs), 1, 128),
        lengths=tuple(sorted({need.steps for need in needs})),
        is_long=is_long,
    )


def rounded(size: int, per_octave: int, least: int = 1) -> int:
    """`size` rounded up to one of so many values for each power of two, and to at least `least`."""
    size = max(int(size), least)
    step = max((1 << size.bit_length() - 1) // per_octave, 1)
    return -(-size // step) * step


def _lower_rooms(
    needs: Sequence[Need], trials: np.ndarray, uses: np.ndarray, prices: np.ndarray
) -> list[np.ndarray]:
    """Chosen greedily, among rooms that hold most steps of a task, or all steps up to some cost.

    (D,) `prices` are those of one step, in compilations.
    """
    rising = np.maximum.accumulate(trials[np.argsort(trials @ prices)])
    usual = (np.quantile(n.trials, [0.6, 0.9, 1], axis=0, method="higher") for n in needs)
    offers = np.unique(np.concatenate([rising[:: len(rising) // 64 + 1], *usual]), axis=0)
    fits: Any = (trials <= offers[:, None]).all(axis=2)
    rooms, costs = list[np.ndarray](), offers @ prices
    paid = np.full(len(trials), np.max([n.bound for n in needs], axis=0) @ prices)
    while True:
        savings = (
            (np.maximum(paid - costs[:, None], 0) * fits) @ uses
            - 1
            - offers[:, REPLAYED].any(axis=1)
        )
        if savings[best := savings.argmax()] <= 0:
            return sorted(rooms, key=lambda room: room @ prices)
        rooms.append(offers[best])
        paid = np.where(fits[best], np.minimum(paid, costs[best]), paid)


def _coarse(sizes: np.ndarray, prices: np.ndarray) -> Room:
    """`sizes` rounded up, so that other seeds are likely to share a program.

    With (D,) `prices` of all its steps, a grid of sqrt(spread / price) balances the padding against
    the chance of compiling again.
    """
    floors = np.maximum(sizes, 128)
    floors[EDGES] = np.maximum(floors[EDGES], 512)
    grids = 1 << np.log2(np.clip(np.sqrt(SPREAD * floors / prices), 8, floors)).astype(int)
    room = np.maximum(-(-sizes // grids), 1) * grids
    room[ENTRIES] = np.where(sizes[ENTRIES] > 0, room[ENTRIES], 1)
    # A block is cut from the batch.
    blocks = np.minimum(room[BLOCKS].reshape(-1, 2), room[:2]).tolist()
    replayed = room[REPLAYED] * sizes[REPLAYED].any()
    return Room(Shape(*room[NEW].tolist()), Shape(*replayed.tolist()), tuple(map(tuple, blocks)))


def _shape(load: np.ndarray) -> Shape:
    nodes = rounded(load[0] + 1, 2, 32)
    return Shape(nodes, rounded(load[1], 2, 2 * nodes), rounded(load[2], 2, 64) if load[2] else 1)
