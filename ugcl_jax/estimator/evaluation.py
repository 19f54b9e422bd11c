"""Scores a model's answers on labelled data."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ugcl_jax import metrics
from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.labels import natural_order
from ugcl_jax.data.streams.splits import TEST
from ugcl_jax.errors import InputError
from ugcl_jax.estimator.answers import Reader
from ugcl_jax.graphs.labels import Column
from ugcl_jax.methods.labelling import PLAIN

MEANS = "accuracy", "macro_accuracy", "auc", "average_precision", "brier", "mae", "rmse", "r2"


def evaluated(
    dataset: Dataset,
    columns: Mapping[str, Column],
    readers: Mapping[str, Reader],
    answer: Callable[[np.ndarray], dict[str, np.ndarray]],
    taught: Mapping[str, np.ndarray],
) -> dict[str, Any]:
    """The scores of a plain label, or those of each target with their means.

    Labels that the model does not know are only counted.

    Args:
        dataset: if it marks test rows, only those are scored.
        columns: its labels, by target.
        readers: the model's.
        answer: gives each target's logits for a (K,) mask of items.
        taught: by target, (K,) true for the items that were taught it.
    """
    labelled = {name: column.labels != "" for name, column in columns.items()}
    if not any(mask.any() for mask in labelled.values()):
        flag = "--target" if dataset.targets else "--label"
        raise InputError(f"{dataset.name} has no labelled item; name the column with {flag}")
    is_test = np.any(list(labelled.values()), axis=0) & (dataset.split == TEST)
    labelled = {name: mask & is_test if is_test.any() else mask for name, mask in labelled.items()}
    known = {
        name: mask
        & readers[name].outputs.target.scorable(columns[name].labels, readers[name].outputs.classes)
        for name, mask in labelled.items()
    }
    chosen, each = np.any(list(known.values()), axis=0), {}
    for name, logits in answer(chosen).items():
        mask = known[name]
        each[name] = _scores(readers[name], columns[name].labels[mask], logits[mask[chosen]]) | {
            "items": int(mask.sum()),
            "unknown_labels": int(np.sum(labelled[name] & ~mask)),
            "taught": int(np.sum(mask & taught[name])),
        }
    return (each.get(PLAIN) or _means(each)) | {
        "items": int(chosen.sum()),
        "test_rows_only": bool(is_test.any()),
        "unknown_labels": sum(scores["unknown_labels"] for scores in each.values()),
        "unreadable": len(dataset.unreadable),
        "taught": int(np.any([known[name] & taught[name] for name in known], axis=0).sum()),
    }


def _scores(reader: Reader, truth: np.ndarray, logits: np.ndarray) -> dict[str, Any]:
    target, classes, _ = reader.outputs
    marks = {"undecided": reader.is_undecided} if reader.name else {}
    if reader.is_undecided or (reader.name and not len(truth)):
        return marks
    scores = target.scores(truth, target.decode(logits, classes)[0], tuple(natural_order(classes)))
    if not target.is_numeric:
        positive = classes.index(reader.positive) if reader.positive else 0
        scores |= metrics.ranking_scores(target.encode(truth, classes), logits, positive)
    return scores | marks


def _means(targets: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Each score's mean over the `targets` that have it."""
    values = {key: [own[key] for own in targets.values() if key in own] for key in MEANS}
    means = {key: metrics.mean(each) for key, each in values.items() if each}
    return means | {"targets": dict(targets)}
