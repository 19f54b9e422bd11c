"""Chooses a readout's shrinkage and temperature without old data.

Every example enters the moments. A bounded sample of their vectors is kept by content hash, so
it does not depend on the order of lessons. Each is scored by the readout solved without it.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ugcl_jax.models.readouts import Solver

SAMPLE_SIZE = 4096
LEAST_PER_CLASS = 16
"""The classes share `SAMPLE_SIZE` vectors equally, but each may keep at least so many."""

LEAST_PROBES = 10
DEFAULT_SHRINKAGE = 0.1
"""With fewer than `LEAST_PROBES` examples to leave out, nothing is chosen and this is used."""

SHRINKAGES = np.logspace(-8, 1, 19)
SHARPNESSES = np.geomspace(0.02, 50, 24)
RIVALS = 8
TIE = 1e-3
"""Losses this close count as equal, and the larger shrinkage wins: it is safer from rounding."""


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
    solver: Solver, labels: np.ndarray, priors: np.ndarray, shrinkages: np.ndarray
) -> tuple[float, float]:
    """The shrinkage and inverse temperature b of least leave-one-out Brier score.

    Probabilities are softmax(b * output + log prior), and each class counts by its prior. The
    Brier score is bounded, so a few outlying graphs cannot decide.
    """
    weights = (priors / np.maximum(np.bincount(labels, minlength=len(priors)), 1))[labels]
    losses, scales = [], []
    for shrinkage in shrinkages:
        outputs = solver.held_out(shrinkage)
        rivals = np.argsort(-outputs, axis=1)[:, :RIVALS]
        outputs = np.take_along_axis(outputs, rivals, axis=1)
        outputs -= outputs[:, :1]
        candidates = SHARPNESSES / (np.median(-outputs[:, 1]) or 1.0)
        chances = softmax(candidates[:, None, None] * outputs + np.log(priors)[rivals], axis=2)
        briers = 1 + (chances * (chances - 2 * (rivals == labels[:, None]))).sum(axis=2)
        by_scale = briers @ weights / weights.sum()
        # Where every probe is right, this keeps confidence from running to certainty.
        best = np.flatnonzero(by_scale <= by_scale.min() + TIE / 10)[0]
        losses.append(by_scale[best])
        scales.append(candidates[best])
    chosen = np.flatnonzero(np.array(losses) <= min(losses) + TIE)[-1]
    return float(shrinkages[chosen]), float(scales[chosen])


def choose_for_targets(solver: Solver, targets: np.ndarray, shrinkages: np.ndarray) -> float:
    """The shrinkage of least leave-one-out absolute error."""
    errors = np.array([np.abs(solver.held_out(s)[:, 0] - targets).mean() for s in shrinkages])
    return float(shrinkages[np.flatnonzero(errors <= errors.min() * (1 + TIE))[-1]])
