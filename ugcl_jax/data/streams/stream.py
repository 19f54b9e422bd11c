"""A stream of tasks and its options. Tasks are sets of classes, of targets, or of items."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.labels import natural_order
from ugcl_jax.data.streams.splits import PARTS, TRAIN
from ugcl_jax.graphs.collection import BACKGROUND, GraphSet, Items, among
from ugcl_jax.graphs.labels import Column, join_labels
from ugcl_jax.validation import Options

Share = Annotated[float, Field(ge=0, lt=0.5)]
Metric = Literal["macro-accuracy", "accuracy", "micro-f1", "roc-auc", "rmse", "average-precision"]
EdgeMode: TypeAlias = Literal["growing", "growing-by-label", "full", "isolated"]

TaskClasses: TypeAlias = tuple[tuple[str, ...], ...]


class StreamOptions(Options):
    """How a dataset is cut into tasks, split and scored: the `[stream]` table of a config.

    Attributes:
        classes: the classes to keep, in this order; by default all.
        min_class_size: smaller classes are dropped.
        first_classes: keep only so many classes, after `order` has been applied.
        task_sizes: classes or targets in each task. The last size repeats; for targets it is 1.
        order: of the classes, targets or domains. `shuffled` draws it by the seed.
        task_by: a column of domains or periods, each of which is a task.
        shots: after the first task, each class has only so many training items.
        online: present the data once, in batches of this size.
        split: `auto` uses the data's own split if it has one, and `random` ignores it. `scaffold`
            keeps molecules of one scaffold together, and `scaffold-fixed` is MoleculeNet's split.
        per_class: the numbers of training, validation and test items of each class.
        valid_share: the share of validation items; by default 0.1, 0.2 in one large graph, and
            0.15 for links to predict.
        test_share: the share of test items, with the same defaults.
        folds: cross-validate with so many folds, in place of the data's split and the shares.
        edges: in one large graph, which nodes and edges each task sees.
        metric: the score; by default it follows from the scenario and the labels.
        score_on: the part of the split that is scored. Use `valid` to choose settings.
        negatives: for links to predict, how scored negatives are drawn; by default `random`.
        history_lag: for links to predict, the history is brought up to date only after each batch
            of so many events.
        earlier_labels: links to classify also read the labels of earlier training links.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    classes: tuple[str, ...] | None = None
    min_class_size: PositiveInt = 1
    first_classes: PositiveInt | None = None
    task_sizes: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (2,)
    order: Literal["given", "shuffled", "largest-first"] | None = None
    task_by: str | None = None
    shots: PositiveInt | None = None
    online: PositiveInt | None = None
    split: Literal["auto", "random", "scaffold", "scaffold-fixed"] = "auto"
    per_class: tuple[PositiveInt, NonNegativeInt, NonNegativeInt] | None = None
    valid_share: Share | None = None
    test_share: Share | None = None
    folds: Annotated[int, Field(ge=2)] | None = None
    edges: EdgeMode = "growing"
    metric: Metric | None = None
    score_on: Literal["test", "valid"] = "test"
    negatives: Literal["random", "historical", "inductive"] | None = None
    history_lag: PositiveInt | None = None
    earlier_labels: bool | None = None


def over_protocol(protocol: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` keys of `StreamOptions`, and for the others those of a published `protocol`."""
    unread = ("task_sizes",) if given.get("task_by") else ()
    return {key: value for key, value in protocol.items() if key not in unread} | dict(given)


class Retrieval(NamedTuple):
    """A task's score is how well it ranks the `positive` class, as a mean over batches of items."""

    positive: str
    batch_size: int


@dataclass(frozen=True, eq=False)
class Stream:
    """T tasks over the K items of a dataset. Build one with `make_stream`.

    Attributes:
        dataset: all the data; a learner gets only what `task` returns.
        options: how it was cut.
        task_classes: each task's classes, without the background and a blurry task's strays.
        parts: (K,) "train", "valid", "test", or empty for an item that is not used.
        stages: (K,) the task that an item trains or tests; -1 if unlabelled, T if left out.
        split_note: how the parts were made.
    """

    dataset: Dataset
    options: StreamOptions
    task_classes: TaskClasses
    parts: np.ndarray
    stages: np.ndarray
    split_note: str

    retrieval: ClassVar[Retrieval | None] = None

    def __len__(self) -> int:
        return len(self.task_classes)

    @property
    def metric(self) -> str:
        """The name of its score."""
        in_graphs = self.dataset.scenario == "nodes-in-graphs"
        return self.options.metric or ("micro-f1" if in_graphs else "macro-accuracy")

    @property
    def problem(self) -> dict[str, Any]:
        """The settings that a learner needs for it, as in `make_learner(**stream.problem)`."""
        return {"scenario": self.dataset.scenario}

    def task(self, number: int) -> Items:
        """The training items of a task, with no other label and only the graphs of its stage.

        In `nodes`, a node keeps its number from one task to the next.
        """
        items = self._items(number, self._training(number))
        return replace(items, labels=self.task_labels(number)).compact()

    def task_labels(self, number: int) -> np.ndarray:
        """Internal: the labels of `task(number)`."""
        return self.dataset.labels[self._training(number)]

    def all_items(self) -> Items:
        """Internal: all K items, over the last stage's graphs. One that it lacks has node -1."""
        return self._items(len(self) - 1, np.ones(len(self.dataset), bool))

    def masks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Internal: (T, K) the items that train each task, score it, and count after it."""
        numbers = range(len(self))
        train, scored = (
            [self._training(t) for t in numbers],
            [self._scored(t, len(self) - 1) for t in numbers],
        )
        # What a later stage adds to a task's items is the same for all tasks.
        counted = [
            np.any([self._scored(t, stage) for t in range(stage + 1)], axis=0) for stage in numbers
        ]
        return np.array(train), np.array(scored), np.array(counted)

    def visible_nodes(self) -> np.ndarray:
        """Internal: in `nodes`, (T,) how many nodes each stage sees. They are the first so many."""
        none = np.zeros(len(self.dataset), bool)
        return np.array([self._items(stage, none).graphs.node_count for stage in range(len(self))])

    def scored(self, stage: int) -> tuple[Items, list[np.ndarray]]:
        """The items to score after task `stage`, and a mask over them for each task so far."""
        masks = [self._scored(number, stage) for number in range(stage + 1)]
        chosen = np.logical_or.reduce(masks)
        return self._items(stage, chosen), [mask[chosen] for mask in masks]

    def ahead(self, number: int) -> "Stream":
        """Internal: with only the items that score one task, to be scored before it is trained."""
        is_other = (self.parts == self.options.score_on) & (self.stages != number)
        return replace(self, parts=np.where(is_other, "", self.parts))

    def protocol(self) -> dict[str, Any]:
        """All that a score depends on besides the method, in JSON values."""
        dataset, options = self.dataset, self.options
        untested = [t + 1 for t in range(len(self)) if not self._has_score(t)]
        return {
            "data": dataset.name,
            "scenario": dataset.scenario,
            "features": {"count": dataset.graphs.width, "source": dataset.feature_note},
            **self._classes(),
            "tasks": [list(names) for names in self.task_classes],
            "split": {"rule": self.split_note}
            | {part: int(np.sum(self.parts == part)) for part in PARTS},
            "edge_mode": options.edges if dataset.scenario == "nodes" else None,
            "metric": self.metric,
            "score_on": options.score_on,
            "tasks_without_test_items": untested,
        } | options.model_dump(include={"task_by", "online"}, exclude_none=True)

    def _has_score(self, number: int) -> bool:
        return bool(self._scored(number, len(self) - 1).any())

    def _classes(self) -> dict[str, Any]:
        labels = self.dataset.labels
        kept = list(dict.fromkeys(name for names in self.task_classes for name in names))
        counts = Counter(labels.tolist())
        trained = {name for number in range(len(self)) for name in labels[self._training(number)]}
        dropped = set(counts) - {"", *kept, *background_of(self.dataset)}
        return {
            "classes_kept": kept,
            "classes_dropped": {name: counts[name] for name in natural_order(dropped)},
            "classes_without_training_items": [name for name in kept if name not in trained],
        }

    def _training(self, number: int) -> np.ndarray:
        # A task that the data gives trains on its strays too.
        tasks = self.task_classes if self.dataset.task is not None else [self.task_classes[number]]
        is_trained = among(
            self.dataset.labels, tuple(set(background_of(self.dataset)).union(*tasks))
        )
        return (self.parts == TRAIN) & (self.stages == number) & is_trained

    def _scored(self, number: int, stage: int) -> np.ndarray:
        held_out, seen = self.parts == self.options.score_on, self.task_classes[: stage + 1]
        labels, background = self.dataset.labels, background_of(self.dataset)
        if self.dataset.scenario != "nodes-in-graphs" or self.dataset.task is not None:
            return held_out & (self.stages == number) & among(labels, seen[number] + background)
        # Every stage is tested on all test graphs, without the classes still to come.
        if not among(labels[held_out], seen[number]).any():
            return np.zeros_like(held_out)
        return held_out & among(labels, sum(seen, background))

    def _items(self, stage: int, chosen: np.ndarray) -> Items:
        items = self.dataset.items().select(chosen)
        arrivals, edges = self.stages, self.options.edges
        if self.dataset.scenario != "nodes" or edges == "full":
            return items
        if edges == "growing" and self.dataset.task is None:
            # Were a node to come with its class, its being there would tell of its label.
            arrivals = np.where((self.parts != TRAIN) & (arrivals < len(self)), -1, arrivals)
        return _over_arrived_nodes(items, arrivals, stage, edges == "isolated")


@dataclass(frozen=True, eq=False)
class NumberStream(Stream):
    """A stream of one numeric label. The data's `task` column cuts it into tasks, if it has one."""

    @property
    def problem(self) -> dict[str, Any]:
        return super().problem | {"regression": True}

    def _classes(self) -> dict[str, Any]:
        return {"classes_kept": [], "classes_dropped": {}, "classes_without_training_items": []}

    def _training(self, number: int) -> np.ndarray:
        return (self.parts == TRAIN) & (self.stages == number)

    def _scored(self, number: int, stage: int) -> np.ndarray:
        return (self.parts == self.options.score_on) & (self.stages == number)


@dataclass(frozen=True, eq=False)
class TargetStream(NumberStream):
    """A stream whose `task_classes` name targets. All tasks share one split and the whole graph.

    With `task_by`, each task has all the targets, and items of its own.

    Attributes:
        columns: each target's labels.
    """

    columns: dict[str, Column]

    @property
    def problem(self) -> dict[str, Any]:
        return {"scenario": self.dataset.scenario, "multi_target": True}

    def task_labels(self, number: int) -> np.ndarray:
        chosen, names = self._training(number), self.task_classes[number]
        columns = {name: self.columns[name] for name in names}
        return join_labels({n: c._replace(labels=c.labels[chosen]) for n, c in columns.items()})

    def _training(self, number: int) -> np.ndarray:
        return (self.parts == TRAIN) & self._has(number)

    def _scored(self, number: int, stage: int) -> np.ndarray:
        return (self.parts == self.options.score_on) & self._has(number)

    def _has_score(self, number: int) -> bool:
        """ROC AUC needs two classes that are both trained and scored."""
        labels = (self.columns[name].labels for name in self.task_classes[number])
        parts = self.parts == TRAIN, self._scored(number, number)
        shared = (set(cells[parts[0]]) & set(cells[parts[1]]) - {""} for cells in labels)
        if self.metric == "roc-auc":
            return any(len(classes) > 1 for classes in shared)
        return super()._has_score(number)

    def _has(self, number: int) -> np.ndarray:
        known = [self.columns[name].labels != "" for name in self.task_classes[number]]
        return np.any(known, axis=0) & (self.stages == number * bool(self.options.task_by))


def background_of(dataset: Dataset) -> tuple[str, ...]:
    """The labels that every task trains on, and that are no task's class."""
    return (BACKGROUND,) if dataset.scenario == "nodes-in-graphs" else ()


def _over_arrived_nodes(items: Items, arrivals: np.ndarray, stage: int, isolated: bool) -> Items:
    """`items` over the nodes that have arrived by `stage`; if `isolated`, each task's apart."""
    members = [np.flatnonzero(arrivals == at) for at in range(0 if isolated else -1, stage + 1)]
    nodes = np.concatenate(members)
    if isolated:
        apart = GraphSet.concatenate([items.graphs.subgraph(group) for group in members])
        graphs = replace(apart, offsets=apart.offsets[[0, -1]])
    else:
        graphs = items.graphs.subgraph(nodes)
    numbers = np.full(len(arrivals), -1)
    numbers[nodes] = np.arange(len(nodes))
    keys = None if items.node_keys is None else items.node_keys[nodes]
    return replace(items, graphs=graphs, index=numbers[items.index], node_keys=keys)
