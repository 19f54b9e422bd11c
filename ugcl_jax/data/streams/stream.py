"""Cuts a dataset into a stream of tasks."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.streams.rules import STREAM_RULES, EdgeMode, StreamRules, TaskClasses
from ugcl_jax.data.streams.splits import PARTS, TRAIN, fold_split, given_split, random_split
from ugcl_jax.errors import InputError, listing, notify
from ugcl_jax.graphs.collection import Items, among, offsets_of

Share = Annotated[float, Field(ge=0, lt=0.5)]

GIVEN_VALID_SHARE = 0.2
# Such as 31/01/2024 or 1 Mar 24, in which the order of day and month, or the language, is open.
_LOCAL_DATE = re.compile(r"(\d{1,4}[-./ ]\w{1,9}|\w{3,9} \d\d?,?)[-./ ]\d{1,4}( [\d:]+)?")


class StreamOptions(BaseModel):
    """The `[stream]` table of a config; `docs/configuration.md` explains each key."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    classes: tuple[str, ...] | None = None
    min_class_size: PositiveInt = 1
    first_classes: PositiveInt | None = None
    task_sizes: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (2,)
    split: Literal["auto", "random"] = "auto"
    valid_share: Share | None = None
    test_share: Share | None = None
    folds: Annotated[int, Field(ge=2)] | None = None
    edges: EdgeMode = "growing"
    metric: Literal["macro-accuracy", "accuracy", "micro-f1"] | None = None
    score_on: Literal["test", "valid"] = "test"


@dataclass(frozen=True, eq=False)
class Stream:
    """T tasks over the K items of a dataset. Build one with `make_stream`.

    Attributes:
        dataset: all the data; a learner gets only what `task` returns.
        options: how it was cut.
        task_classes: each task's classes, without the background.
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

    def __len__(self) -> int:
        return len(self.task_classes)

    @property
    def metric(self) -> str:
        return self.options.metric or self._rules.metric

    def task(self, number: int) -> Items:
        """The training items of a task, with no other label and only the graphs of its stage.

        In `nodes`, a node keeps its number from one task to the next.
        """
        return self._items(number, self._training(number)).compact()

    def scored(self, stage: int) -> tuple[Items, list[np.ndarray]]:
        """The items to score after task `stage`, and a mask over them for each task so far."""
        masks = [self._scored(number, stage) for number in range(stage + 1)]
        chosen = np.logical_or.reduce(masks)
        return self._items(stage, chosen), [mask[chosen] for mask in masks]

    def protocol(self) -> dict[str, Any]:
        """All that a score depends on besides the method, in JSON values."""
        dataset, options = self.dataset, self.options
        kept = list(dict.fromkeys(name for names in self.task_classes for name in names))
        counts = Counter(dataset.labels.tolist())
        trained = {name for t in range(len(self)) for name in dataset.labels[self._training(t)]}
        dropped = set(counts) - {"", *kept, *self._rules.background}
        untested = [t + 1 for t in range(len(self)) if not self._scored(t, len(self) - 1).any()]
        return {
            "data": dataset.name,
            "scenario": dataset.scenario,
            "features": {"count": dataset.graphs.width, "source": dataset.feature_note},
            "classes_kept": kept,
            "classes_dropped": {name: counts[name] for name in natural_order(dropped)},
            "tasks": [list(names) for names in self.task_classes],
            "split": {"rule": self.split_note}
            | {part: int(np.sum(self.parts == part)) for part in PARTS},
            "edge_mode": self._rules.edge_mode(options.edges),
            "metric": self.metric,
            "score_on": options.score_on,
            "tasks_without_test_items": untested,
            "classes_without_training_items": [name for name in kept if name not in trained],
        }

    @property
    def _rules(self) -> StreamRules:
        return STREAM_RULES[self.dataset.scenario]

    def _training(self, number: int) -> np.ndarray:
        taught = self.task_classes[number] + self._rules.background
        return (self.parts == TRAIN) & (self.stages == number) & among(self.dataset.labels, taught)

    def _scored(self, number: int, stage: int) -> np.ndarray:
        held_out, seen = self.parts == self.options.score_on, self.task_classes[: stage + 1]
        return self._rules.scored(self.dataset, held_out, self.stages, seen, number)

    def _items(self, stage: int, chosen: np.ndarray) -> Items:
        items = self.dataset.items().select(chosen)
        return self._rules.visible(items, self.stages, stage, self.options.edges)


def make_stream(
    dataset: Dataset, options: StreamOptions | None = None, seed: int = 0, fold: int = 0
) -> Stream:
    """Deal the classes of `dataset` into tasks and split its items, by `seed` and `fold`.

    Options that are not given come from the published protocol, if the dataset has one.
    """
    given = {} if options is None else options.model_dump(exclude_unset=True)
    options = StreamOptions(**{**dataset.protocol, **given})
    rules = STREAM_RULES[dataset.scenario]
    classes = _kept_classes(dataset, options, rules.background)
    used = among(dataset.labels, (*classes, *rules.background))
    parts, note = _split(dataset, options, used, seed, fold)
    if dataset.task is None:
        task_classes = _grouped(classes, options.task_sizes)
        stages = rules.deal(dataset, task_classes, parts == TRAIN, seed)
    else:
        task_classes, stages = _given_tasks(dataset, used, classes)
    stream = Stream(dataset, options, task_classes, parts, stages, note)
    for number, names in enumerate(task_classes):
        if not stream._training(number).any():
            raise InputError(
                f"{dataset.name}: task {number + 1} ({', '.join(names)}) has no training item; "
                "check the split, or set task_sizes or classes"
            )
    return stream


def resolved_options(stream: Stream) -> StreamOptions:
    """The stream's options, with the defaults that its scenario has decided filled in."""
    dataset, options = stream.dataset, stream.options
    is_seeded = options.folds is None and not _has_own_split(dataset, options)
    shares = _seeded_shares(dataset, options) if is_seeded else {}
    return options.model_copy(update={"metric": stream.metric, **shares})


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted, with numbers as numbers and before words."""
    return sorted(names, key=lambda name: (_number(name) is None, _number(name) or 0, name))


def _kept_classes(
    dataset: Dataset, options: StreamOptions, background: tuple[str, ...]
) -> list[str]:
    counts = Counter(dataset.labels.tolist())
    present = natural_order(set(counts) - {"", *background})
    if not present:
        raise InputError(f"{dataset.name} has no labels; name their column with --label")
    for name in options.classes or ():
        if name not in present:
            raise InputError(f"classes: {dataset.name} has no {name!r}; it has {listing(present)}")
    classes = [
        c for c in dict.fromkeys(options.classes or present) if counts[c] >= options.min_class_size
    ]
    classes = classes[: options.first_classes]
    if len(classes) + sum(name in counts for name in background) < 2:
        raise InputError(
            f"{dataset.name}: a stream needs at least two classes, but has "
            f"{listing(classes) or 'none'}; check the labels, classes and min_class_size"
        )
    return classes


def _grouped(classes: list[str], sizes: tuple[int, ...]) -> TaskClasses:
    tasks: list[tuple[str, ...]] = []
    while classes:
        size = sizes[min(len(tasks), len(sizes) - 1)]
        lone_next = len(classes) == size + 1 and sizes[min(len(tasks) + 1, len(sizes) - 1)] > 1
        tasks.append(tuple(classes[: size + lone_next]))
        classes = classes[size + lone_next :]
    return tuple(tasks)


def _given_tasks(
    dataset: Dataset, used: np.ndarray, classes: list[str]
) -> tuple[TaskClasses, np.ndarray]:
    assert dataset.task is not None
    if (blank := used & (dataset.task == "")).any():
        raise InputError(
            f"{dataset.name}, row {dataset.rows[blank][0]}: a label but no task; fill it in"
        )
    in_order = dataset.task[np.argsort(dataset.rows, kind="stable")]
    names = [name for name in dict.fromkeys(in_order) if name]
    if all(_number(name) is not None for name in names):
        names = natural_order(names)
    elif all(_date(name) is not None for name in names):
        names.sort(key=lambda name: _date(name) or datetime.min)
    elif len(names) > 1 and all(map(_LOCAL_DATE.fullmatch, names)):
        notify(
            f"{dataset.name}: tasks run in order of first appearance ({listing(names, 3)}); "
            "to run them by date, write dates like 2024-01-31"
        )
    # A value without labelled rows is no task of its own: its nodes arrive with the next one.
    taught = set(dataset.task[used])
    arrivals = offsets_of([name in taught for name in names])
    stage_of = dict(zip(names, arrivals, strict=False)) | {"": -1}
    stages = np.array([stage_of[name] for name in dataset.task.tolist()])
    stages[~used & (dataset.labels != "")] = len(taught)
    present = [set(dataset.labels[stages == number]) for number in range(len(taught))]
    return tuple(tuple(c for c in classes if c in labels) for labels in present), stages


def _split(
    dataset: Dataset, options: StreamOptions, used: np.ndarray, seed: int, fold: int
) -> tuple[np.ndarray, str]:
    if options.folds is not None:
        return fold_split(dataset, used, options.folds, fold, seed), f"{options.folds} seeded folds"
    if _has_own_split(dataset, options):
        share = options.valid_share or (GIVEN_VALID_SHARE if options.score_on == "valid" else 0)
        return given_split(dataset, used, share, seed), "the data's own"
    valid, test = _seeded_shares(dataset, options).values()
    split_by = STREAM_RULES[dataset.scenario].split_by
    note = f"seeded {100 * (1 - valid - test):g}/{100 * valid:g}/{100 * test:g} by {split_by}"
    return random_split(dataset, used, (valid, test), seed), note


def _has_own_split(dataset: Dataset, options: StreamOptions) -> bool:
    return dataset.split is not None and options.split == "auto"


def _seeded_shares(dataset: Dataset, options: StreamOptions) -> dict[str, float]:
    usual = STREAM_RULES[dataset.scenario].held_out_share
    given = {"valid_share": options.valid_share, "test_share": options.test_share}
    return {key: usual if share is None else share for key, share in given.items()}


def _number(text: str) -> float | None:
    try:
        return float(text) if math.isfinite(float(text)) else None
    except ValueError:
        return None


def _date(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text.replace("/", "-")).replace(tzinfo=None)
    except ValueError:
        return None
