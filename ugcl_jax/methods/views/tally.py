"""What the default learner counts of all items, whatever its views."""

from dataclasses import replace
from typing import Any

import numpy as np

from ugcl_jax.errors import listing, notify
from ugcl_jax.graphs.collection import Items
from ugcl_jax.methods.contract import State
from ugcl_jax.methods.targets import Target
from ugcl_jax.methods.views.keeping import Examples
from ugcl_jax.models.ranges import clipped, outlying, widened

CHUNK = 4096
"""Items whose float64 vectors are in memory at once."""

PROBES = 2048
"""With nothing kept, so many of a lesson's own items choose the shrinkages and weights."""


def tallied(state: State, task: Items, target: Target) -> tuple[State, np.ndarray]:
    """`state` with the task's classes and counts, and (K,) the task's labels as numbers.

    Its `extras` hold the (C,) `counts` of items, the `total` of a numeric target, and, for the
    views to fill, their `statistics` and `choices`.
    """
    classes = target.grown(state.classes, task.labels)
    codes = target.encode(task.labels, classes)
    extras: dict[str, Any] = {"counts": np.zeros(0), "total": 0.0, "statistics": {}, "choices": {}}
    extras |= state.extras
    if target.is_numeric:
        extras["target_range"] = widened(extras.get("target_range"), codes[:, None])
        codes = _bounded(codes, extras["target_range"])
        extras["total"] += float(codes.sum())
    counts = np.bincount(target.groups(codes), minlength=len(classes)).astype(np.float64)
    counts[: len(extras["counts"])] += extras["counts"]
    extras["counts"] = counts
    return replace(state, tasks=state.tasks + 1, classes=classes, extras=extras), codes


def baseline(state: State) -> np.ndarray:
    """What the views' opinions are added to: the mean of a numeric target, and otherwise 0."""
    return np.array(state.extras["total"] / state.extras["counts"].sum(), np.float32)


def examples_of(hashes: np.ndarray, codes: np.ndarray, target: Target) -> Examples:
    """A lesson's items, each as one copy."""
    return Examples(hashes, target.groups(codes), codes, np.ones(len(codes)))


def _bounded(numbers: np.ndarray, ranges: dict[str, Any]) -> np.ndarray:
    is_far = outlying(ranges, numbers[:, None])[:, 0]
    if is_far.any():
        notify(
            f"the target {listing(f'{n:g}' for n in numbers[is_far])} lies far outside the others "
            f"({ranges['low'][0]:g} to {ranges['high'][0]:g}), and counts as just outside them; "
            "correct it, or teach the target's logarithm"
        )
    return np.where(is_far, clipped(ranges, numbers[:, None])[:, 0], numbers)
