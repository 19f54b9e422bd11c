"""Chooses a readout's shrinkage and temperature without old data.

Every example enters the moments. A bounded sample of their vectors is kept by content hash, so
it does not depend on the order of lessons. Each is scored by the readout solved without it.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from ugcl_jax.models.readouts import Solver

SAMPLE_SIZE = 2048
LEAST_PER_CLASS = 16
"""The classes share `SAMPLE_SIZE` vectors equally, but each may keep at least so many."""

LEAST_PROBES = 10
DEFAULT_SHRINKAGE = 0.1
"""With fewer than `LEAST_PROBES` examples to leave out, nothing is chosen and this is used."""

SHARPNESSES = np.geomspace(0.02, 50, 24)
RIVALS = 6
TIE = 1e-3
"""Losses this close count as equal, and the larger shrinkage wins: it is safer from rounding."""


class Search(NamedTuple):
    """The range in which the shrinkage is chosen."""

    least: float = 1e-8
    most: float = 10.0


class Sample(NamedTuple):
    """(M, D) float32 vectors with (M,) class numbers and content hashes."""

    vectors: np.ndarray
    labels: np.ndarray
    hashes: np.ndarray


def lowest_hashes(labels: np.ndarray, hashes: np.ndarray, classes: int) -> np.ndarray:
    """The positions of the items that a sample keeps: in each class, those of lowest hash."""
    order = np.lexsort((hashes, labels))
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return order[ranks < max(SAMPLE_SIZE // classes, LEAST_PER_CLASS)]


def merge_samples(samples: list[Sample], classes: int) -> Sample:
    """The sample of all the items that `samples` were drawn from."""
    vectors, labels, hashes = map(np.concatenate, zip(*samples, strict=True))
    kept = lowest_hashes(labels, hashes, classes)
    return Sample(vectors[kept], labels[kept], hashes[kept])


def choose_for_classes(
    solver: Solver, labels: np.ndarray, priors: np.ndarray, search: Search
) -> tuple[float, float]:
    """The shrinkage and inverse temperature b of least leave-one-out Brier score.

    Probabilities are softmax(b * output + log prior), and each class counts by its prior. The
    Brier score is bounded, so a few outlying graphs cannot decide.
    """
    weights = (priors / np.maximum(np.bincount(labels, minlength=len(priors)), 1))[labels]

    @cache
    def loss_and_scale(shrinkage: float) -> tuple[float, float]:
        outputs = solver.held_out(shrinkage)
        rivals = np.argsort(-outputs, axis=1)[:, :RIVALS].T
        outputs = np.take_along_axis(outputs.T, rivals, axis=0)
        outputs -= outputs[0]
        scales = SHARPNESSES / (np.median(-outputs[1]) or 1.0)
        chances = priors[rivals] * np.exp(np.maximum(scales[:, None, None] * outputs, -50))
        chances /= chances.sum(axis=1, keepdims=True)
        briers = 1 + (chances * (chances - 2 * (rivals == labels))).sum(axis=1)
        losses = briers @ weights / weights.sum()
        # Where every probe is right, this keeps confidence from running to certainty.
        best = np.flatnonzero(losses <= losses.min() + TIE / 10)[0]
        return float(losses[best]), float(scales[best])

    shrinkage = _least(lambda shrinkage: loss_and_scale(shrinkage)[0], search)
    return shrinkage, loss_and_scale(shrinkage)[1]


def choose_for_targets(solver: Solver, targets: np.ndarray, search: Search) -> float:
    """The shrinkage of least leave-one-out absolute error."""

    def log_error(shrinkage: float) -> float:
        return float(np.log(np.abs(solver.held_out(shrinkage)[:, 0] - targets).mean() + 1e-30))

    return _least(log_error, search)


def _least(loss: Callable[[float], float], search: Search) -> float:
    """The shrinkage of least loss: by powers of ten, then half a power each way."""
    if search.least == search.most:
        return search.least
    low, high = np.log10(search)
    losses = {float(power): loss(10.0**power) for power in np.arange(high, low - 0.1, -1)}

    def best() -> float:
        return max(power for power in losses if losses[power] <= min(losses.values()) + TIE)

    near = best() - 0.5, best() + 0.5
    losses |= {power: loss(10.0**power) for power in near if low - 0.1 < power < high}
    return 10.0 ** best()
