"""The scores of a taught model on labelled data."""

from collections import Counter
from typing import Any

import numpy as np

from ugcl_jax import metrics
from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.streams.splits import TEST
from ugcl_jax.data.streams.stream import natural_order
from ugcl_jax.errors import InputError
from ugcl_jax.graphs.collection import BACKGROUND, among


def scored_items(
    dataset: Dataset, classes: tuple[str, ...] | None
) -> tuple[np.ndarray, dict[str, Any]]:
    """(K,) a mask of the items to score, and counts. Labels outside `classes` are only counted."""
    chosen = dataset.labels != ""
    tests_only = dataset.split is not None and bool((chosen & (dataset.split == TEST)).any())
    if tests_only:
        chosen &= dataset.split == TEST
    if not chosen.any():
        raise InputError(f"{dataset.name} has no labelled item; name the column with --label")
    known = chosen if classes is None else chosen & among(dataset.labels, classes)
    return known, {
        "items": int(known.sum()),
        "test_rows_only": tests_only,
        "unknown_labels": int(np.sum(chosen & ~known)),
        "unreadable": len(dataset.unreadable),
    }


def class_scores(
    truth: np.ndarray, answers: np.ndarray, classes: tuple[str, ...]
) -> dict[str, Any]:
    """In per cent: accuracy, its macro mean, micro-F1 without the background, and each class."""
    actual, claimed, hits = (Counter(x.tolist()) for x in (truth, answers, truth[truth == answers]))

    def share(part: int, whole: int) -> float | None:
        return 100 * part / whole if whole else None

    return {
        "accuracy": metrics.accuracy(truth, answers),
        "macro_accuracy": metrics.macro_accuracy(truth, answers),
        "micro_f1": metrics.micro_f1(truth, answers, [c for c in classes if c != BACKGROUND]),
        "per_class": {
            name: {
                "precision": share(hits[name], claimed[name]),
                "recall": share(hits[name], actual[name]),
                "f1": share(2 * hits[name], actual[name] + claimed[name]),
                "support": actual[name],
            }
            for name in natural_order(classes)
        },
    }


def target_scores(truth: np.ndarray, answers: np.ndarray) -> dict[str, Any]:
    """The mean absolute error, and R squared, which is undefined for a constant target."""
    targets = truth.astype(np.float64)
    errors = answers - targets
    explained = float(1 - np.mean(errors**2) / targets.var()) if np.ptp(targets) else None
    return {"mae": float(np.abs(errors).mean()), "r2": explained}
