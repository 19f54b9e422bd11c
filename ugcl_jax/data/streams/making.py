"""Cut a dataset into a stream: by classes, by targets, or by a column of tasks or domains."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.labels import as_number, natural_order, target_columns, with_numeric_labels
from ugcl_jax.data.links import predicts_links
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.streams.links import link_stream, with_earlier_labels
from ugcl_jax.data.streams.splits import (
    TEST,
    TRAIN,
    fold_split,
    given_split,
    group_split,
    largest_first_split,
    random_split,
    scaffold_groups,
)
from ugcl_jax.data.streams.stream import (
    NumberStream,
    Stream,
    StreamOptions,
    TargetStream,
    TaskClasses,
    background_of,
    over_protocol,
)
from ugcl_jax.data.tables.headers import folded
from ugcl_jax.data.tables.values import is_date, seconds_of
from ugcl_jax.errors import InputError, listing, notify, quoted
from ugcl_jax.graphs.collection import among
from ugcl_jax.graphs.indexing import offsets_of, ranks_within
from ugcl_jax.graphs.labels import Column, join_labels, sides_of

HELD_OUT_ITEMS, HELD_OUT_NODES = 0.1, 0.2
"""The default share of validation items, and of test items; in one large graph, the second."""

GIVEN_VALID_SHARE = 0.2

HOME_SHARE = 2 / 3
"""Tasks are blurry only if more of each one's items are of classes that are at home in it."""

CLASS_OPTIONS = "classes", "min_class_size", "first_classes", "shots", "per_class"
LINK_METRIC = "average-precision"


def make_stream(
    dataset: Dataset, options: StreamOptions | None = None, seed: int = 0, fold: int = 0
) -> Stream:
    """Deal the classes of `dataset` into tasks and split its items, by `seed` and `fold`.

    With named targets, each is a task. With the metric "rmse", labels are numbers. Options that
    are not given come from the published protocol, if the dataset has one.
    """
    if dataset.task is not None and len(dataset.task) != len(dataset):
        raise InputError(
            f"{dataset.name} has {len(dataset):,} items, but a task for {len(dataset.task):,}; "
            "give one for each"
        )
    given = {} if options is None else options.model_dump(exclude_unset=True)
    options = StreamOptions(**over_protocol(dataset.protocol, given))
    if options.task_by is not None:
        _refuse_unread(options, ("task_sizes",), "tasks by a column")
        dataset = by_column(dataset, options.task_by)
        if (
            options.metric == "roc-auc"
            and not dataset.targets
            and not predicts_links(dataset.featuriser)
        ):
            named = {dataset.label_column or "label": dataset.labels}
            dataset = replace(dataset, targets=named, file_labels=None)
    make = (
        _of_targets if dataset.targets else _of_number if options.metric == "rmse" else _of_classes
    )
    if predicts_links(dataset.featuriser):
        make = _of_links
    else:
        _refuse_unread(options, ("negatives", "history_lag"), "anything but links to predict")
        if options.metric == LINK_METRIC:
            raise InputError(f"the metric {LINK_METRIC} scores links to predict; leave it out")
    stream = make(dataset, options, seed, fold)
    for number, names in enumerate(stream.task_classes):
        if not stream._training(number).any():
            raise InputError(
                f"{dataset.name}: task {number + 1} ({', '.join(names)}) has no training item; "
                "check the split, or set task_sizes or classes"
            )
    return with_earlier_labels(stream) if options.earlier_labels else stream


def resolved_options(stream: Stream) -> StreamOptions:
    """The stream's options, with the defaults that its scenario has decided filled in."""
    dataset, options = stream.dataset, stream.options
    is_seeded = options.folds is None and not _has_own_split(dataset, options)
    shares = _seeded_shares(dataset, options) if is_seeded else {}
    return options.model_copy(update={"metric": stream.metric, **shares})


def by_column(dataset: Dataset, column: str) -> Dataset:
    """`dataset` with a `column` as its `task`. An item without a value there loses its labels."""
    is_given = dataset.reread is None or folded(column) == folded(dataset.task_column)
    if is_given and dataset.task is None:
        raise InputError(
            f"task_by: {dataset.name} has no column {quoted(column)}; give arrays their task="
        )
    task: np.ndarray = np.asarray(dataset.task)
    if not is_given and dataset.reread is not None:
        rows, values = dataset.reread(column)
        task = values[np.searchsorted(rows, dataset.rows)]
    is_labelled = np.any(
        [cells != "" for cells in (dataset.labels, *dataset.targets.values())], axis=0
    )
    if count := int(np.sum(is_labelled & (task == ""))):
        notify(
            f"{dataset.name}: {count:,} labelled items have no {quoted(column)}, and are left out"
        )
    labels, *cells = (
        np.where(task == "", "", c) for c in (dataset.labels, *dataset.targets.values())
    )
    targets = dict(zip(dataset.targets, cells, strict=True))
    return replace(dataset, task=task, task_column=column, labels=labels, targets=targets)


def _of_classes(dataset: Dataset, options: StreamOptions, seed: int, fold: int) -> Stream:
    if options.metric == "roc-auc":
        raise InputError(
            "the metric roc-auc scores named targets; give the column as --target, or set task_by"
        )
    classes = _kept_classes(dataset, options, seed)
    used = among(dataset.labels, (*classes, *background_of(dataset)))
    parts, note = _split(dataset, options, used, seed, fold)
    if dataset.task is None:
        task_classes = _group_classes(classes, options.task_sizes)
        stages = _deal(dataset, task_classes, parts == TRAIN, seed)
    else:
        task_classes, stages = _given_tasks(dataset, options, seed, used, parts, classes)
        if options.task_by is None:
            task_classes = _without_strays(dataset, task_classes, stages)
    if options.shots and options.per_class:  # A later class needs only its shots to have enough.
        few = options.model_copy(update={"per_class": (options.shots, *options.per_class[1:])})
        parts = np.where(stages > 0, _split(dataset, few, used, seed, fold)[0], parts)
    stream = Stream(dataset, options, task_classes, parts, stages, note)
    return _with_shots(stream, options.shots, seed) if options.shots else stream


def _of_number(dataset: Dataset, options: StreamOptions, seed: int, fold: int) -> Stream:
    _refuse_unread(options, (*CLASS_OPTIONS, "task_sizes"), "a numeric label")
    dataset = with_numeric_labels(dataset)
    used, count = dataset.labels != "", 1
    if not used.any():
        raise InputError(f"{dataset.name} has no labels; name their column with --label")
    parts, note = _unstratified(dataset, options, used, seed, fold)
    stages = np.where(used, 0, -1)
    if dataset.task is not None:
        tasks, stages = _given_tasks(dataset, options, seed, used, parts)
        count = len(tasks)
    stages = np.where(_is_unscored(dataset, dataset.labels, parts), -1, stages)
    names = ((dataset.label_column or "label",),) * count
    return NumberStream(dataset, options, names, parts, stages, note)


def _is_unscored(dataset: Dataset, numbers: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """(K,) true for the bounds outside the training items, which have no error to measure."""
    if (is_bound := sides_of(numbers) != 0).any():
        notify(
            f"{dataset.name}: {is_bound.sum():,} bounds such as >30 are trained on, but not scored"
        )
    return is_bound & (parts != TRAIN)


def _of_targets(dataset: Dataset, options: StreamOptions, seed: int, fold: int) -> Stream:
    _refuse_unread(options, CLASS_OPTIONS, "named targets")
    columns = target_columns(dataset, ReadOptions(), regression=options.metric == "rmse")
    if not columns:
        raise InputError(f"{dataset.name} has no value in any target; check --target")
    numeric = [name for name, column in columns.items() if column.is_numeric]
    metric = options.metric or ("rmse" if numeric else "roc-auc")
    if metric in ("micro-f1", "accuracy") or (
        numeric and (metric != "rmse" or len(numeric) < len(columns))
    ):
        raise InputError(
            f"{dataset.name}: a run has one metric, and {metric} does not suit all the targets "
            f"(numbers: {listing(numeric) or 'none'}); run classes and numbers apart, or take all "
            "as numbers with --regression"
        )
    if dataset.task is not None and options.task_by is None:
        notify(f"{dataset.name}: each target is a task, so its task column needs task_by")
    if options.edges == "isolated":
        raise InputError("edges = isolated has no meaning for named targets; leave it out")
    sizes = options.task_sizes if "task_sizes" in options.model_fields_set else (1,)
    by_target = {} if options.task_by else {"task_sizes": sizes, "edges": "full"}
    options = options.model_copy(update={"metric": metric} | by_target)
    task = dataset.task if options.task_by else None
    dataset = replace(dataset, labels=join_labels(columns), task=task)
    used = dataset.labels != ""
    parts, note = _unstratified(dataset, options, used, seed, fold)
    for name in numeric:
        cells = columns[name].labels
        columns[name] = Column(np.where(_is_unscored(dataset, cells, parts), "", cells), True)
    if options.task_by:
        domains, stages = _given_tasks(dataset, options, seed, used, parts)
        each = (tuple(columns),) * len(domains)
        return TargetStream(dataset, options, each, parts, stages, note, columns)
    counts = {name: int(np.sum(column.labels != "")) for name, column in columns.items()}
    tasks = _group_classes(_order_names(list(columns), counts, options, seed), sizes)
    return TargetStream(dataset, options, tasks, parts, np.where(used, 0, -1), note, columns)


def _of_links(dataset: Dataset, options: StreamOptions, seed: int, fold: int) -> Stream:
    unread = *CLASS_OPTIONS, "task_sizes", "folds", "split", "edges", "order"
    _refuse_unread(options, unread, "links to predict, which are split by time")
    if options.metric not in (None, LINK_METRIC, "roc-auc"):
        raise InputError(f"links to predict are scored by {LINK_METRIC} or roc-auc")
    options = options.model_copy(update={"metric": options.metric or LINK_METRIC})
    stages = np.zeros(len(dataset), int)
    if dataset.task is not None:
        stages = _given_tasks(dataset, options, seed, np.ones(len(dataset), bool))[1]
    return link_stream(dataset, options, stages, seed)


def _refuse_unread(options: StreamOptions, keys: tuple[str, ...], labels: str) -> None:
    for key in (key for key in keys if getattr(options, key) != getattr(StreamOptions(), key)):
        raise InputError(f"stream.{key} has no meaning for {labels}; leave it out")


def _unstratified(
    dataset: Dataset, options: StreamOptions, used: np.ndarray, seed: int, fold: int
) -> tuple[np.ndarray, str]:
    alike = replace(dataset, labels=np.full(len(dataset), "", object))
    parts, note = _split(alike, options, used, seed, fold)
    return parts, note.replace("by class", "at random")


def _kept_classes(dataset: Dataset, options: StreamOptions, seed: int) -> list[str]:
    counts, background = Counter(dataset.labels.tolist()), background_of(dataset)
    present = natural_order(set(counts) - {"", *background})
    if not present:
        raise InputError(f"{dataset.name} has no labels; name their column with --label")
    for name in options.classes or ():
        if name not in present:
            raise InputError(f"classes: {dataset.name} has no {name!r}; it has {listing(present)}")
    classes = [
        c for c in dict.fromkeys(options.classes or present) if counts[c] >= options.min_class_size
    ]
    if dataset.task is None:
        classes = _order_names(classes, counts, options, seed)
    classes = classes[: options.first_classes]
    if len(classes) + sum(name in counts for name in background) < 2:
        raise InputError(
            f"{dataset.name}: a stream needs at least two classes, but has "
            f"{listing(classes) or 'none'}; check the labels, classes and min_class_size"
        )
    return classes


def _order_names(
    names: list[str], sizes: Mapping[str, int], options: StreamOptions, seed: int
) -> list[str]:
    """Classes, targets or domains, in the order that the options ask for."""
    if options.order == "shuffled":
        return [names[at] for at in np.random.default_rng([seed, 2]).permutation(len(names))]
    return sorted(names, key=lambda name: -sizes[name] * (options.order == "largest-first"))


def _with_shots(stream: Stream, shots: int, seed: int) -> Stream:
    """After the first task, each class of a task keeps only so many of its training items."""
    if stream.dataset.scenario == "nodes-in-graphs":
        raise InputError(
            "stream.shots needs items that are drawn one by one, and these come in graphs"
        )
    later = np.flatnonzero((stream.parts == TRAIN) & (stream.stages > 0))
    later, parts = np.random.default_rng([seed, 3]).permutation(later), stream.parts.copy()
    classes = np.unique(stream.dataset.labels[later], return_inverse=True)[1]
    parts[later[ranks_within(classes * len(parts) + stream.stages[later]) >= shots]] = ""
    return replace(stream, parts=parts, split_note=f"{stream.split_note}, then {shots} shots")


def _group_classes(classes: list[str], sizes: tuple[int, ...]) -> TaskClasses:
    tasks: list[tuple[str, ...]] = []
    while classes:
        size = sizes[min(len(tasks), len(sizes) - 1)]
        lone_next = len(classes) == size + 1 and sizes[min(len(tasks) + 1, len(sizes) - 1)] > 1
        tasks.append(tuple(classes[: size + lone_next]))
        classes = classes[size + lone_next :]
    return tuple(tasks)


def _deal(dataset: Dataset, tasks: TaskClasses, training: np.ndarray, seed: int) -> np.ndarray:
    """(K,) `Stream.stages` for data without a task column; `training` is a (K,) mask."""
    if dataset.scenario == "nodes-in-graphs":  # A graph holds many classes, so it is dealt whole.
        owners = dataset.items().owners
        graphs = np.random.default_rng([seed, 1]).permutation(np.unique(owners[training]))
        dealt = np.full(len(dataset.graphs), len(tasks))
        dealt[graphs] = np.arange(len(graphs)) % len(tasks)
        return dealt[owners]
    stage_of = {"": -1} | {name: number for number, names in enumerate(tasks) for name in names}
    return np.array([stage_of.get(label, len(tasks)) for label in dataset.labels.tolist()])


def _given_tasks(
    dataset: Dataset,
    options: StreamOptions,
    seed: int,
    used: np.ndarray,
    parts: np.ndarray | None = None,
    classes: Sequence[str] = (),
) -> tuple[TaskClasses, np.ndarray]:
    """The `classes` of each task that the data gives, and `Stream.stages`."""
    assert dataset.task is not None
    if (blank := used & (dataset.task == "")).any():
        raise InputError(
            f"{dataset.name}, row {dataset.rows[blank][0]}: a label but no task; fill it in"
        )
    names = _order_names(
        list(_ordered_tasks(dataset)), Counter(dataset.task[used].tolist()), options, seed
    )
    # A value without labelled rows is no task of its own: its nodes arrive with the next one. So
    # do the test items of a domain or a period that is too small to train, or else with the last.
    trains = used & (parts == TRAIN) if options.task_by and parts is not None else used
    if not (trained := set(dataset.task[trains])):
        raise InputError(f"{dataset.name} has no training item; check the labels and the split")
    arrivals = offsets_of([name in trained for name in names])
    stage_of = dict(zip(names, arrivals, strict=False)) | {"": -1}
    stages = np.array([stage_of[name] for name in dataset.task.tolist()])
    stages[used] = stages[used].clip(max=len(trained) - 1)
    stages[~used & (dataset.labels != "")] = len(trained)
    present = [set(dataset.labels[stages == number]) for number in range(len(trained))]
    return tuple(tuple(c for c in classes if c in labels) for labels in present), stages


def _without_strays(dataset: Dataset, tasks: TaskClasses, stages: np.ndarray) -> TaskClasses:
    """If `tasks` are blurry, each one's classes without those that are at home in another.

    A class is at home in the task that has over half of its items. Tasks that share their classes,
    however unevenly, are not all made up of classes at home, and so stay as they are.
    """
    counts = Counter(zip(stages.tolist(), dataset.labels.tolist(), strict=True))
    sizes = [{name: counts[at, name] for name in names} for at, names in enumerate(tasks)]
    totals = sum(map(Counter, sizes), Counter[str]())
    homes = {c: at for at, size in enumerate(sizes) for c in size if 2 * size[c] > totals[c]}
    for at, size in enumerate(sizes):
        if sum(size[c] for c in size if homes.get(c) == at) <= HOME_SHARE * sum(size.values()):
            return tasks
    kept = tuple(tuple(c for c in size if homes.get(c, at) == at) for at, size in enumerate(sizes))
    if kept != tasks:
        notify(
            f"{dataset.name}: the tasks are blurry, so each trains on all its items, but is "
            "scored without those whose class lies mostly in another task"
        )
    return kept


def _split(
    dataset: Dataset, options: StreamOptions, used: np.ndarray, seed: int, fold: int
) -> tuple[np.ndarray, str]:
    by_scaffold = options.split.startswith("scaffold")
    if options.per_class and (by_scaffold or options.folds or _has_own_split(dataset, options)):
        raise InputError(
            'stream.per_class is for a seeded split; set split = "random", without folds'
        )
    if by_scaffold:
        dataset = replace(dataset, groups=scaffold_groups(dataset))
    if options.folds is not None:
        note = f"{options.folds} seeded folds" + " by scaffold" * by_scaffold
        return fold_split(dataset, used, options.folds, fold, seed), note
    if _has_own_split(dataset, options):
        share = options.valid_share or (GIVEN_VALID_SHARE if options.score_on == "valid" else 0)
        return given_split(dataset, used, share, seed), "the data's own"
    valid, test = _seeded_shares(dataset, options).values()
    unit = "graph" if dataset.scenario == "nodes-in-graphs" else "class"
    split_by = "scaffold" if by_scaffold else unit
    note = f"seeded {100 * (1 - valid - test):g}/{100 * valid:g}/{100 * test:g} by {split_by}"
    splits = {"scaffold": group_split, "scaffold-fixed": largest_first_split}
    split = splits.get(options.split) or partial(random_split, sizes=options.per_class)
    parts = split(dataset, used, (valid, test), seed)
    if options.split == "scaffold-fixed":
        note = note.replace("seeded", "fixed") + ", largest first"
    if options.per_class:
        note = f"{'/'.join(map(str, options.per_class))} items of a class, or else {note}"
    if by_scaffold and test and TEST not in parts:
        raise InputError(
            f"{dataset.name} has no scaffold that is small enough to test on; split at random"
        )
    return parts, note


def _has_own_split(dataset: Dataset, options: StreamOptions) -> bool:
    return dataset.split is not None and options.split == "auto"


def _seeded_shares(dataset: Dataset, options: StreamOptions) -> dict[str, float]:
    usual = HELD_OUT_NODES if dataset.scenario == "nodes" else HELD_OUT_ITEMS
    given = {"valid_share": options.valid_share, "test_share": options.test_share}
    return {key: usual if share is None else share for key, share in given.items()}


def _ordered_tasks(dataset: Dataset) -> Sequence[str]:
    """The values of `dataset.task`, by their numbers or dates, or else as they first come."""
    assert dataset.task is not None
    in_order = dataset.task[np.argsort(dataset.rows, kind="stable")]
    names = [name for name in dict.fromkeys(in_order) if name]
    if all(as_number(name) is not None for name in names):
        return natural_order(names)
    if all(map(is_date, names)):
        orders = set()
        for dayfirst in (True, False):
            with suppress(InputError):
                seconds = seconds_of(names, dayfirst, dataset.name)
                if not np.isnan(list(seconds.values())).any():
                    orders.add(tuple(sorted(names, key=seconds.__getitem__)))
        if len(orders) == 1:
            return orders.pop()
        notify(
            f"{dataset.name}: tasks run in order of first appearance ({listing(names, 3)}); "
            "to run them by date, write dates like 2024-01-31"
        )
    return names
