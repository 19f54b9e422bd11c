"""Decides which items of labelled data a model is scored on."""

from typing import Any

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.streams.splits import TEST
from ugcl_jax.errors import InputError
from ugcl_jax.methods.targets import Target


def scored_items(
    dataset: Dataset, target: Target, classes: tuple[str, ...]
) -> tuple[np.ndarray, dict[str, Any]]:
    """(K,) a mask of the items to score, and counts. Unknown labels are only counted."""
    chosen = dataset.labels != ""
    tests_only = dataset.split is not None and bool((chosen & (dataset.split == TEST)).any())
    if tests_only:
        chosen &= dataset.split == TEST
    if not chosen.any():
        raise InputError(f"{dataset.name} has no labelled item; name the column with --label")
    known = chosen & target.scorable(dataset.labels, classes)
    return known, {
        "items": int(known.sum()),
        "test_rows_only": tests_only,
        "unknown_labels": int(np.sum(chosen & ~known)),
        "unreadable": len(dataset.unreadable),
    }
