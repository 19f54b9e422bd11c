"""Scores a learner's state on the tasks so far. Only here does an item's task play a part."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax import metrics
from ugcl_jax.data.labels import natural_order, positive_class
from ugcl_jax.data.streams.stream import NumberStream, Stream, TargetStream
from ugcl_jax.errors import InputError, TrainingError
from ugcl_jax.experiments.results import BINS, RECALLS, TWO_CLASSES
from ugcl_jax.graphs.collection import BACKGROUND, Items, among
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.closed_form.calibration import observed_priors
from ugcl_jax.methods.contract import Learner, State
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.targets import CLASSES, PLAIN, TargetOutputs, labelling_of


class StageScores(NamedTuple):
    """The scores after one task.

    Attributes:
        row: for each task, with the arg-max over all classes that the learner knows. For a
            learner that uses task identity, it equals `task_il_row`.
        task_il_row: for each task, with the arg-max over its own classes and the background.
        pooled: `accuracy` and `per_class`, over the items of all tasks so far; with a `Detection`
            also its summary.
        logits: of those items, if one state has scored them all.
        forecasts: with `task_by`, the score on the next task, if there is one.
    """

    row: list[float | None]
    task_il_row: list[float | None]
    pooled: dict[str, Any]
    logits: np.ndarray | None = None
    forecasts: tuple[float | None, ...] = ()


class Detection(NamedTuple):
    """For one task of two classes: the class to find, and the method and its resolved settings."""

    positive: str
    method: str
    settings: Settings


def positive_of(streams: Collection[Stream]) -> str | None:
    """The positive class of all seeds and folds; None unless they are one task of two classes."""
    counts = Counter[str]()
    for stream in streams:
        if len(stream) > 1 or stream.retrieval or len(stream.task_classes[0]) > 2:
            return None
        columns = labelling_of(Settings(**stream.problem)).columns(stream.task_labels(0))
        if [column.is_numeric for column in columns.values()] != [False]:
            return None
        counts.update(*(column.labels.tolist() for column in columns.values()))
    if len(counts) != 2:
        return None
    # In documents, a lone field is what is sought, however few the other boxes are.
    sought = counts.keys() - set(UNITS[stream.dataset.scenario].background)
    return sought.pop() if len(sought) == 1 else positive_class(counts)


def score_stage(
    learner: Learner, state: State, stream: Stream, stage: int, detection: Detection | None = None
) -> StageScores:
    """Score `state`, which has learnt the tasks up to number `stage`."""
    score = _score_targets if isinstance(stream, NumberStream) else _score_classes
    score = _score_retrieval if stream.retrieval else score
    scores = score(learner, state, stream, stage)
    if stream.options.task_by and stage + 1 < len(stream) and learner.for_task is None:
        row = score(learner, state, stream.ahead(stage + 1), stage + 1).row
        scores = scores._replace(forecasts=(row[stage + 1],))
    if detection is None:
        return scores
    summary = _summary(learner, state, stream, detection, scores.logits)
    return scores._replace(pooled=scores.pooled | {TWO_CLASSES: summary})


def two_class_summary(
    positive: str, is_positive: np.ndarray, odds: np.ndarray
) -> dict[str, Any] | None:
    """The precision-recall curve and the calibration of (K,) log `odds`, in a fixed size.

    It is None if only one class is present.
    """
    average_precision = metrics.auc_and_precision(is_positive, odds)[1]
    if average_precision is None:
        return None
    probabilities = (1 + np.tanh(odds / 2)) / 2
    bins = np.minimum(probabilities * BINS, BINS - 1).astype(int)
    return {
        "positive": positive,
        "average_precision": average_precision,
        "precision": metrics.precision_by_recall(is_positive, odds, RECALLS).round(2).tolist(),
        "items": np.bincount(bins, minlength=BINS).tolist(),
        "positives": np.bincount(bins[is_positive], minlength=BINS).tolist(),
        "expected": np.bincount(bins, probabilities, BINS).round(4).tolist(),
    }


def _summary(
    learner: Learner, state: State, stream: Stream, detection: Detection, logits: np.ndarray | None
) -> dict[str, Any] | None:
    """Summarise the probabilities that a saved model would give under the observed priors."""
    (positive, method, settings), items = detection, stream.scored(0)[0]
    state = _state_for(learner, state, 0)
    labelling = labelling_of(settings)
    ((name, trained),) = labelling.columns(stream.task_labels(0)).items()
    outputs, counts = labelling.outputs(state.classes).get(name), Counter(trained.labels.tolist())
    # A fold may lack a class, and a user's method may know others.
    if outputs is None or len(counts) < 2 or set(outputs.classes) != set(counts) or not len(items):
        return None
    classes, truth = outputs.classes, labelling.columns(items.labels)[name].labels
    logits = _logits(learner, state, items) if logits is None else logits
    known, at = among(truth, classes), classes.index(positive)
    read = observed_priors(method, settings, state, name, np.array([counts[c] for c in classes]))
    # An infinite logit, of a class that is ruled out, becomes a large one that can be subtracted.
    logits = read(logits[known][:, outputs.columns].astype(np.float64).clip(-1e38, 1e38))
    return two_class_summary(positive, truth[known] == positive, logits[:, at] - logits[:, 1 - at])


def _score_retrieval(learner: Learner, state: State, stream: Stream, stage: int) -> StageScores:
    assert stream.retrieval is not None
    sought, size = stream.retrieval
    (items, masks), row = stream.scored(stage), list[float | None]([None] * len(stream))
    key = "auc" if stream.metric == "roc-auc" else "average_precision"
    for number, mask in enumerate(masks):
        part = _state_for(learner, state, number)
        logits = _logits(learner, part, items.select(mask))
        codes = CLASSES.encode(items.labels[mask], part.classes)
        positive = part.classes.index(sought)
        batches = (slice(at, at + size) for at in range(0, len(codes), size))
        row[number] = metrics.mean(
            [metrics.ranking_scores(codes[b], logits[b], positive)[key] for b in batches]
        )
    return StageScores(row, row, {"accuracy": None, "per_class": {}})


def _score_targets(learner: Learner, state: State, stream: Stream, stage: int) -> StageScores:
    """Score numbers and named targets. Each has its own outputs, so task identity adds nothing."""
    items, masks = stream.scored(stage)
    labelling = labelling_of(Settings(**stream.problem))
    if not isinstance(stream, TargetStream) and state.classes:
        raise InputError("the stream's labels are numbers; build the learner with regression=True")
    columns, row = labelling.columns(items.labels), list[float | None]([None] * len(stream))
    logits = _logits(learner, state, items) if learner.for_task is None else None
    for number, mask in enumerate(masks):
        part = _state_for(learner, state, number)
        given = _logits(learner, part, items.select(mask)) if logits is None else logits[mask]
        names = [PLAIN] if PLAIN in columns else stream.task_classes[number]
        outputs = labelling.outputs(part.classes)
        scores = [
            _target_score(stream.metric, outputs[name], columns[name].labels[mask], given)
            for name in names
            if name in columns and name in outputs
        ]
        row[number] = metrics.mean(scores)
    return StageScores(row, row, {"accuracy": None, "per_class": {}}, logits)


def _target_score(
    metric: str, outputs: TargetOutputs, labels: np.ndarray, logits: np.ndarray
) -> float | None:
    target, classes, columns = outputs
    known = target.scorable(labels, classes)
    if not known.any():
        return None
    truth, logits = labels[known], logits[known][:, columns]
    if metric == "roc-auc":
        return metrics.ranking_scores(target.encode(truth, classes), logits)["auc"]
    scores = target.scores(truth, target.decode(logits, classes)[0], classes)
    return scores[metric.replace("-", "_")]


def _score_classes(learner: Learner, state: State, stream: Stream, stage: int) -> StageScores:
    items, masks = stream.scored(stage)
    background = UNITS[items.scenario].background
    allowed = [names + background for names in stream.task_classes[: stage + 1]]
    # A document's boxes are scored with every task, but only some of them belong to that task.
    in_task = [
        mask & among(items.labels, names) for mask, names in zip(masks, allowed, strict=True)
    ]

    def row(groups: list[np.ndarray], predicted: list[np.ndarray]) -> list[float | None]:
        scores = [
            metrics.task_score(stream.metric, items.labels[group], given, classes)
            for group, given, classes in zip(groups, predicted, stream.task_classes, strict=False)
        ]
        return scores + [None] * (len(stream) - len(scores))

    logits = None
    if learner.for_task is None:
        logits = _logits(learner, state, items)
        tasks = zip(in_task, allowed, strict=True)
        task_il = [_arg_max(logits[mask], state.classes, names) for mask, names in tasks]
        predicted = _arg_max(logits, state.classes, state.classes)
        main = row(masks, [predicted[mask] for mask in masks])
    else:
        task_il = []
        for number, (mask, names) in enumerate(zip(in_task, allowed, strict=True)):
            part = learner.for_task(state, number)
            task_il.append(
                _arg_max(_logits(learner, part, items.select(mask)), part.classes, names)
            )
        predicted, main = _merge_tasks(in_task, task_il), row(in_task, task_il)
    seen = tuple(natural_order({name for names in allowed for name in names}))
    pooled = metrics.class_scores(items.labels, predicted, seen)
    pooled = {key: pooled[key] for key in ("accuracy", "per_class")}
    return StageScores(main, row(in_task, task_il), pooled, logits)


def _state_for(learner: Learner, state: State, task: int) -> State:
    """The state that scores a task's items. Only task identity makes it differ by task."""
    return state if learner.for_task is None else learner.for_task(state, task)


def _logits(learner: Learner, state: State, items: Items) -> np.ndarray:
    if not len(items):
        return np.empty((0, len(state.classes)))
    logits = np.asarray(learner.score(state, items.unlabelled()))
    if np.isnan(logits).any():
        raise TrainingError("the model's scores are not numbers; check the scale of the features")
    return logits


def _arg_max(logits: np.ndarray, columns: Sequence[str], allowed: Sequence[str]) -> np.ndarray:
    """(K,) the allowed class with the highest logit; empty where the learner knows none."""
    names = np.array(columns, object)
    kept = np.flatnonzero(among(names, allowed))
    if not len(kept):
        return np.full(len(logits), "", object)
    return names[kept[logits[:, kept].argmax(axis=1)]]


def _merge_tasks(masks: list[np.ndarray], predicted: list[np.ndarray]) -> np.ndarray:
    """One prediction for each item. A box that all tasks see is background only if all say so."""
    merged = np.full(len(masks[0]), "", object)
    for mask, given in zip(masks, predicted, strict=True):
        merged[mask] = np.where(among(merged[mask], ("", BACKGROUND)), given, merged[mask])
    return merged
