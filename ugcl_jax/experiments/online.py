"""Trains a learner on an online stream, stopping at each task's end and at each anytime score."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ugcl_jax import metrics
from ugcl_jax.data.streams.stream import Stream
from ugcl_jax.errors import InputError, TrainingError
from ugcl_jax.experiments.algorithms import check_online_stream, core_for, on_host
from ugcl_jax.experiments.scoring import score_stage
from ugcl_jax.graphs.arrays import bits_of, pad_to
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.flat import unflatten_graphs
from ugcl_jax.graphs.hashing import mix
from ugcl_jax.graphs.sharding import place, replicate
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.closed_form.learner import ExactLearner
from ugcl_jax.methods.contract import Info, Learner, State, check_scenario
from ugcl_jax.methods.gradient.learner import SUITED, NetworkTraining, check_online, method_of
from ugcl_jax.models.scaler import fit_scaler, scale_items
from ugcl_jax.runtime import quick_jit
from ugcl_jax.training.algorithm import OnlineCore
from ugcl_jax.training.buffer import gather_examples
from ugcl_jax.training.data import Data
from ugcl_jax.training.online import (
    Arrivals,
    arrivals_of,
    learn_batches,
    node_batches,
    reservoir,
    stops_of,
    without_tasks,
)
from ugcl_jax.training.trainer import Trainer, TrainState


class Learnt(NamedTuple):
    """A learner after some batches.

    Attributes:
        state: the state to score.
        info: what the learner reports.
        progress: all that it needs to resume, in a form that can be saved.
        anytime: AP on the tasks so far, at each scoring point on the way.
    """

    state: State
    info: Info
    progress: Any = None
    anytime: tuple[float | None, ...] = ()


def check_online_learner(learner: Learner, stream: Stream, name: str = "the method") -> None:
    """Refuse a learner, settings or labels that do not suit an online stream."""
    check_online_stream(stream)
    if isinstance(learner.method, ExactLearner):
        return
    if not isinstance(method := method_of(learner), NetworkTraining):
        raise InputError(
            f"{name} learns a task at a time, and an online stream has no task boundaries; the "
            f"methods that suit are {SUITED}"
        )
    check_online(name, method.strategy, method.settings)


def learn_online(
    learner: Learner, stream: Stream, seed: int, first_task: int, progress: Any
) -> Iterator[Learnt]:
    """Yield the learner after each task from `first_task` on, resuming from `progress`."""
    check_online_learner(learner, stream)
    data = on_host(stream)
    kind = _ClosedForm if isinstance(learner.method, ExactLearner) else _Trained
    driver = kind(learner, stream, seed, data, arrivals_of(data, bits_of(seed)))
    without_forecasts = replace(stream, options=stream.options.model_copy(update={"task_by": None}))
    ends, points, stages = stops_of(data)
    for task in range(first_task, len(ends)):
        start, end = np.r_[0, ends][task : task + 2].tolist()
        anytime, infos = list[float | None](), []
        for stop in sorted({*points[(start < points) & (points < end)].tolist(), end}):
            state, info, progress, _ = driver.advance(progress, stop, is_point=stop in points)
            infos.append(info)
            for stage in stages[(points == stop) & (start < stop)].tolist():
                row = score_stage(learner, state, without_forecasts, stage).row
                anytime.append(metrics.mean(row))
        state, info = driver.end_task(replace(state, tasks=task + 1), infos, end)
        saved = progress if task + 1 < len(ends) else None
        yield Learnt(state, {"batches": end - start} | info, saved, tuple(anytime))


class _ClosedForm:
    """Sufficient statistics add up, so all the batches between two stops are one update.

    The progress is the state at the latest scoring point, with its number of batches. At a task's
    end a copy is solved, so that the task boundaries cannot influence any later choice.
    """

    def __init__(
        self, learner: Learner, stream: Stream, seed: int, data: Data, arrivals: Arrivals
    ) -> None:
        self._learner, self._items, self._seed = learner, stream.all_items(), seed
        self._data, self._arrivals = data, arrivals

    def advance(self, progress: Any, stop: int, is_point: bool) -> Learnt:
        """The learner after `stop` batches."""
        state, done = progress or (self._learner.init(self._seed), 0)
        if stop == done:
            return Learnt(state, {}, progress)
        state, info = self._learner.learn(state, self._between(done, stop))
        return Learnt(state, info, (state, stop) if is_point else progress)

    def end_task(self, state: State, infos: list[Info], batches: int) -> tuple[State, Info]:
        """A task's state and info, from those of its stops."""
        return state, infos[-1]

    def _between(self, start: int, stop: int) -> Items:
        """The items of some batches. A large graph has only the nodes that have arrived."""
        batches = self._arrivals.batches
        items = self._items.select((start <= batches) & (batches < stop))
        if not self._data.grows:
            return items.compact()
        nodes = np.flatnonzero(node_batches(self._data, self._arrivals) < stop)
        # A node without an id goes by its number in the whole graph, where it is scored.
        keys = mix(nodes) if items.node_keys is None else items.node_keys[nodes]
        index = np.searchsorted(nodes, items.index)
        return replace(items, graphs=items.graphs.subgraph(nodes), index=index, node_keys=keys)


class _Trained:
    """One program trains from stop to stop. The progress is the leaves of a `TrainState`."""

    def __init__(
        self, learner: Learner, stream: Stream, seed: int, data: Data, arrivals: Arrivals
    ) -> None:
        self._items, self._seed = stream.all_items(), seed
        check_scenario(learner.method.trainer.scenario, self._items)
        core = core_for("the method", learner.method, data)
        assert isinstance(core, OnlineCore)
        self._core, self._first = core, jax.device_get(core.init(seed))
        self._data, self._arrivals = without_tasks(data, arrivals), arrivals
        hyper = {key: np.float32(value) for key, value in core.hyper.items()}
        self._on_device = place((self._data, arrivals, hyper), core.trainer.mesh)
        self._names = dict(zip(data.labels.tolist(), self._items.labels.tolist(), strict=True))
        reads_edges = core.trainer.network.reads_edge_features
        self._plain_scaler = self._first.scaler or fit_scaler(stream.task(0), reads_edges, False)

    def advance(self, progress: Any, stop: int, is_point: bool) -> Learnt:
        """The learner after `stop` batches."""
        core, first = self._core, self._first
        before = jax.tree.unflatten(jax.tree.structure(first), progress or jax.tree.leaves(first))
        # On an accelerator, optimising a program takes longer than it saves.
        program = _PROGRAMS[core.shapes.is_long and jax.default_backend() == "cpu"]
        state, last = place((before, np.int32(stop)), core.trainer.mesh)
        given = core.trainer, core.shapes, core.policy, state, *self._on_device, last
        after, sums = jax.device_get(program(*given))
        if np.isnan(after.params["head"]["bias"]).any():
            batch = -(-after.steps // core.policy.epochs)
            raise TrainingError(f"training diverged by batch {batch}; try a lower learning_rate")
        info = {"steps": int(after.steps - before.steps), "sums": sums.astype(np.float64)}
        return Learnt(self._learner_state(after), info, jax.tree.leaves(after))

    def end_task(self, state: State, infos: list[Info], batches: int) -> tuple[State, Info]:
        """A task's state, with the stored examples, and its mean losses."""
        steps, sums = (sum(info[key] for info in infos) for key in ("steps", "sums"))
        means = np.round(sums / max(steps, 1), 6)[:, None].tolist()
        info = {"steps": steps, "losses": dict(zip(self._core.trainer.logs, means, strict=True))}
        return replace(state, memory=self._memory(state, batches)), info

    def _learner_state(self, state: TrainState) -> State:
        """`state` as a learner's, with outputs only for the classes that have arrived."""
        head = state.params["head"]
        known = np.flatnonzero(head["known"]).tolist()
        head = {key: pad_to(array.T[known], array.shape[-1]).T for key, array in head.items()}
        scaler = state.scaler or self._plain_scaler
        model = {"scaler": scaler, "params": state.params | {"head": head}}
        return State(self._seed, 0, tuple(self._names[number] for number in known), model)

    def _memory(self, state: State, batches: int) -> Items | None:
        """The buffer after so many batches, as a learner stores it."""
        data, arrivals, rule = self._data, self._arrivals, self._core.policy.rule
        arrived = int(np.sum(arrivals.batches < batches))
        if rule is None or not (count := min(rule.total or 0, arrived)):
            return None
        buffer = reservoir(data, arrivals, batches, np.arange(count))
        memory = self._items.select(buffer.items)
        if UNITS[data.scenario].is_one_graph:
            examples = gather_examples(data, buffer, rule.fanouts, bits_of(self._seed))
            graphs = unflatten_graphs(examples.graphs)
            memory = Items("nodes-in-graphs", graphs, graphs.offsets[:-1], memory.labels)
        return scale_items(state.model["scaler"], memory.compact())


def _program(trainer: Trainer, *arguments: Any) -> Any:
    return replicate(learn_batches(trainer, *arguments), trainer.mesh)


_PROGRAMS: dict[bool, Callable[..., Any]] = {
    is_long: quick_jit(_program, optimised=is_long, static_argnums=(0, 1, 2))
    for is_long in (False, True)
}
