"""`on_device` and `make_algorithm`: a stream as a pytree, and a method as pure functions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ugcl_jax.data.streams.stream import NumberStream, Stream
from ugcl_jax.errors import InputError
from ugcl_jax.graphs.collection import GraphSet, Items, csr
from ugcl_jax.graphs.flat import Shape, graph_loads
from ugcl_jax.graphs.sampling import Growth
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.contract import State
from ugcl_jax.methods.gradient.learner import (
    NetworkTraining,
    check_offline,
    check_online,
    method_of,
    trained,
)
from ugcl_jax.methods.gradient.planning import takes_one_shape
from ugcl_jax.methods.gradient.replay import BalancedBuffer, Everything
from ugcl_jax.methods.gradient.strategy import HOST_PARTS, Strategy
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.targets import Labelling, add_outputs, encode_labels, labelling_of
from ugcl_jax.models.checks import describe_value
from ugcl_jax.models.classifier import capacity_for
from ugcl_jax.models.scaler import fit_scaler
from ugcl_jax.plugins import make_learner
from ugcl_jax.training.algorithm import Algorithm, Core, OnlineCore
from ugcl_jax.training.data import Capacity, Data, data_of
from ugcl_jax.training.scoring import Tests
from ugcl_jax.training.trainer import TaskPolicy


def on_device(stream: Stream | Sequence[Stream]) -> Data:
    """A stream's graphs, labels, tasks and split, as a pytree on JAX's default device.

    Its items are those of `stream.dataset`, in that order. Several streams of one data set, such as
    the splits of several seeds, are stacked along a first axis, for `vmap`.
    """
    return jax.device_put(on_host(stream))


def on_host(stream: Stream | Sequence[Stream]) -> Data:
    """As `on_device`, but in NumPy arrays."""
    streams = [stream] if isinstance(stream, Stream) else stream
    if not (
        isinstance(streams, Sequence) and streams and all(isinstance(s, Stream) for s in streams)
    ):
        raise InputError(
            "on_device takes what make_stream gives, or a list of those, but got "
            + describe_value(stream)
        )
    all_items = [each.all_items() for each in streams]
    capacity = Capacity(
        *np.max([Capacity.of(items, items.scenario) for items in all_items], axis=0)
    )
    largest = np.max([graph_loads(items.graphs).max(axis=0) for items in all_items], axis=0)
    datas = [
        replace(_data_of(each, items, capacity), largest=Shape(*largest.tolist()))
        for each, items in zip(streams, all_items, strict=True)
    ]
    if isinstance(stream, Stream):
        return datas[0]
    forms = [
        (jax.tree.structure(data), list(map(np.shape, jax.tree.leaves(data)))) for data in datas
    ]
    if any(form != forms[0] for form in forms):
        raise InputError(
            "streams that are stacked need the same items, numbers of tasks and metric"
        )
    return jax.tree.map(lambda *leaves: np.stack(leaves), *datas)


def make_algorithm(
    method: str | Strategy,
    data: Data,
    *,
    network: Any = None,
    optimizer: Any = None,
    **settings: Any,
) -> Algorithm:
    """A method that trains a network, as pure functions for `data`.

    The functions also accept other splits of the same data set. If a batch of such a split exceeds
    the planned sizes, its step takes fewer items; pass a stack of the splits here to avoid that.

    >>> chains = ["C" * length + end for end in ("O", "N", "S", "F") for length in range(1, 11)]
    >>> data = on_device(make_stream(from_smiles(chains, [chain[-1] for chain in chains])))
    >>> algo = make_algorithm("er", data, width=16, learning_rate=0.02)
    >>> jax.jit(algo.run)(jax.random.key(0), data).tolist()
    [[100.0, nan], [100.0, 100.0]]

    Args:
        method: a name as in `make_learner`, or a `Strategy` without host parts.
        data: from `on_device`.
        network: as in `trained`.
        optimizer: as in `trained`.
        settings: any `Settings` that differ from the method's defaults.
    """
    if not isinstance(data, Data):
        raise InputError(
            f"make_algorithm takes what on_device gives, but got {describe_value(data)}"
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(data)):
        raise InputError("make_algorithm reads the data's sizes, so call it outside jit and vmap")
    problem = dict(data.problem)
    for key in (key for key in problem.keys() & settings.keys() if settings[key] != problem[key]):
        raise InputError(
            f"{key} is {settings[key]!r}, but that of the data is {problem[key]!r}; leave it out"
        )
    settings, parts = settings | problem, {"network": network, "optimizer": optimizer}
    if isinstance(method, Strategy):
        learner = trained(Settings(**settings), method, **parts)
    else:
        learner = make_learner(method, **parts, **settings)
    training, name = method_of(learner), method if isinstance(method, str) else "the strategy"
    if not isinstance(training, NetworkTraining):
        raise InputError(
            f"{name} does not train one network from task to task; run it with make_learner"
        )
    return core_for(name, training, jax.device_get(data)).algorithm()


def core_for(name: str, training: NetworkTraining, data: Data) -> Core:
    """The pure functions of the method of that `name`, for host `data`."""
    strategy, settings, trainer = training.strategy, training.settings, training.trainer
    if data.online is None:
        check_offline(settings)
    else:
        check_online(name, strategy, settings)
    remember = strategy.remember
    is_joint = isinstance(remember, Everything) and strategy.retrains and not strategy.terms
    rule = remember.rule if isinstance(remember, BalancedBuffer) and not strategy.retrains else None
    hosted = [part for part in HOST_PARTS if getattr(strategy, part) is not None]
    if remember is not None and rule is None and not is_joint:
        hosted.append("remember")
    if hosted:
        raise InputError(
            f"{name} has a {hosted[0]} that runs on the host; run it with make_learner or trained"
        )
    policy = TaskPolicy(
        epochs=settings.epochs,
        rule=rule,
        accumulates=is_joint,
        replays_task=strategy.replays_task,
        own_teachers=strategy.own_teachers,
        batching=settings.batching,
    )
    kind = Core
    if data.online is not None:
        kind, trainer = OnlineCore, replace(trainer, batch_size=data.online)
        policy = replace(policy, epochs=settings.passes, batching="sampled")
    return kind(trainer, policy, training.hyper, data, takes_one_shape(settings))


def check_online_stream(stream: Stream) -> None:
    """Refuse numbers and named targets online: their scales and outputs are set task by task."""
    if stream.options.online is not None and isinstance(stream, NumberStream):
        raise InputError(
            "stream.online needs one label with classes, and not numbers, named targets or links "
            "to predict; leave it out"
        )


def _data_of(stream: Stream, items: Items, capacity: Capacity) -> Data:
    check_online_stream(stream)
    settings = Settings(**stream.problem, class_balance=0)
    labelling = labelling_of(settings)
    train, scored, counted = stream.masks()
    states, task_labels = [State(0)], [stream.task_labels(number) for number in range(len(stream))]
    for labels in task_labels:
        states.append(add_outputs(settings, states[-1], labels))
    last, outputs = states[-1], capacity_for(labelling.width(states[-1].classes))

    strata = np.zeros(train.shape, np.int32)
    strata[train] = np.unique(labelling.strata(np.concatenate(task_labels)), return_inverse=True)[1]
    masks = scored, counted
    if last.model is None:
        labels, tests = _class_tests(stream, items, last.classes, outputs, *masks)
        classes = np.array([np.isin(np.arange(outputs), labels[mask]) for mask in train])
    else:
        known = _known_labels(labelling, items.labels, last.classes)
        labels = encode_labels(settings, last, known)
        classes = np.zeros((len(stream), outputs), bool)
        for row, given in zip(classes, task_labels, strict=True):
            row[:] = ~np.isnan(encode_labels(settings, last, given)).all(axis=0)
        tests = _target_tests(stream, labelling, known, states[1:], classes, *masks)

    items, growth = _sort_edges_by_arrival(stream, items)
    data = data_of(items, items.scenario, labels, classes[0], capacity)
    return replace(
        data,
        train=train,
        classes=classes,
        growth=growth,
        strata=strata,
        scaler=fit_scaler(stream.task(0), edges=True),
        tests=tests,
        problem=tuple(stream.problem.items()),
        online=stream.options.online,
        grows=growth is not None and stream.options.edges != "full",
    )


def _class_tests(
    stream: Stream, items: Items, classes: tuple[str, ...], capacity: int, scored: Any, counted: Any
) -> tuple[np.ndarray, Tests]:
    """The (K,) class numbers to train on, and what scoring needs."""
    retrieval = stream.retrieval
    task_classes = [(retrieval.positive,)] * len(stream) if retrieval else stream.task_classes
    unseen = sorted({name for names in task_classes for name in names}.difference(classes))
    numbers = dict(zip(classes, range(capacity), strict=False))
    numbers |= {name: capacity + at for at, name in enumerate(unseen)}
    truth = np.array([numbers.get(label, -1) for label in items.labels.tolist()], np.int32)
    # Splits differ in the classes that they lack, and must not differ in shape.
    in_task = np.zeros((len(stream), capacity + len({*sum(task_classes, ())})), bool)
    for row, names in zip(in_task, task_classes, strict=True):
        row[[numbers[name] for name in names]] = True
    batches = None
    if retrieval:
        batches, size = np.zeros(len(items), np.int32), retrieval.batch_size
        for members in map(np.flatnonzero, scored):
            batches[members] = members[np.arange(len(members)) // size * size]
    labels = np.where(truth < capacity, truth, -1).astype(np.int32)
    return labels, Tests(scored, counted, truth, in_task, stream.metric, batches=batches)


def _known_labels(labelling: Labelling, labels: np.ndarray, classes: tuple[str, ...]) -> np.ndarray:
    """`labels` without the targets and the classes that are never trained on."""
    outputs, columns = labelling.outputs(classes), {}
    for name, column in labelling.columns(labels).items():
        if name in outputs:
            is_known = outputs[name].target.scorable(column.labels, outputs[name].classes)
            columns[name] = column._replace(labels=np.where(is_known, column.labels, ""))
    return labelling.labels(columns)


def _target_tests(
    stream: Stream,
    labelling: Labelling,
    labels: np.ndarray,
    states: list[State],
    in_task: np.ndarray,
    scored: Any,
    counted: Any,
) -> Tests:
    def widen(table: np.ndarray, spare: float) -> np.ndarray:
        spares = [(0, 0)] * (table.ndim - 1) + [(0, in_task.shape[1] - table.shape[-1])]
        return np.pad(table, spares, constant_values=spare).astype(np.float32)

    classes, targets = states[-1].classes, np.arange(in_task.shape[1], dtype=np.int32)
    for outputs in labelling.outputs(classes).values():
        targets[outputs.columns] = outputs.columns[0]
    each = ({key: widen(part, 0) for key, part in state.model["goals"].items()} for state in states)
    goals = jax.tree.map(lambda *rows: np.stack(rows), *each)
    truth = widen(labelling.target_matrix(labels, classes), np.nan)
    return Tests(scored, counted, truth, in_task, stream.metric, goals, targets)


def _sort_edges_by_arrival(stream: Stream, items: Items) -> tuple[Items, Growth | None]:
    """For a large graph, sort each node's edges by the task at which they become visible."""
    if not UNITS[items.scenario].is_one_graph:
        return items, None
    graphs, sizes = items.graphs, stream.visible_nodes()
    matrix = graphs.adjacency
    receivers = np.repeat(np.arange(graphs.node_count), np.diff(matrix.indptr))
    arrivals = np.searchsorted(sizes, np.maximum(receivers, matrix.indices), side="right")
    order = np.lexsort((arrivals, receivers))
    adjacency = csr(matrix.data[order], matrix.indices[order], matrix.indptr, graphs.node_count)
    graphs = GraphSet(graphs.features, adjacency, graphs.offsets, *graphs.edge_data(order))

    def so_far(weights: np.ndarray | None) -> np.ndarray:
        cells = np.bincount(
            arrivals * graphs.node_count + receivers, weights, len(sizes) * graphs.node_count
        )
        return cells.reshape(len(sizes), -1).cumsum(axis=0)

    growth = Growth(
        sizes.astype(np.int32),
        so_far(None).astype(np.int32),
        so_far(matrix.data).astype(np.float32),
    )
    return replace(items, graphs=graphs), growth
