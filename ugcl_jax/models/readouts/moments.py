"""Counts, means and scatter of a stream of vectors: additive, and in float64 on the host."""

from typing import NamedTuple

import numpy as np
from scipy import sparse


class Moments(NamedTuple):
    """(C,) counts and (C, D) means by class, and the (D, D) scatter about those means."""

    counts: np.ndarray
    means: np.ndarray
    scatter: np.ndarray

    @property
    def centre(self) -> np.ndarray:
        """(D,) the mean of all the vectors."""
        return self.counts @ self.means / self.counts.sum()

    def inverse_deviations(self) -> np.ndarray:
        """(D,) one over each column's standard deviation; 0 if it is constant up to float32."""
        between = self.counts @ np.square(self.means - self.centre)
        deviations = np.sqrt((np.diag(self.scatter) + between) / self.counts.sum())
        varies = deviations > 1e-5 * np.abs(self.centre) + 1e-7
        return varies / np.where(varies, deviations, 1)

    def scaled(self, factors: np.ndarray) -> "Moments":
        """The moments of the vectors times (D,) `factors`."""
        return Moments(self.counts, self.means * factors, self.scatter * np.outer(factors, factors))


def moments_of(vectors: np.ndarray, labels: np.ndarray, classes: int) -> Moments:
    """The moments of (K, D) `vectors` with (K,) class numbers below `classes`."""
    centred = np.array(vectors, np.float64)
    counts = np.bincount(labels, minlength=classes).astype(np.float64)
    members = np.ones(len(labels)), (labels, np.arange(len(labels)))
    sums = sparse.csr_array(members, shape=(classes, len(labels))) @ centred
    means = sums / np.maximum(counts, 1)[:, None]
    centred -= means[labels]
    return Moments(counts, means, centred.T @ centred)


def merge(earlier: Moments, later: Moments) -> Moments:
    """The moments of both sets, where `later` may have more classes (Chan, Golub and LeVeque).

    Only differences of means are squared, so features far from zero lose no precision.
    """
    added = len(later.counts) - len(earlier.counts)
    before, means = np.pad(earlier.counts, (0, added)), np.pad(earlier.means, ((0, added), (0, 0)))
    counts = before + later.counts
    shares = later.counts / np.maximum(counts, 1)
    gaps = later.means - means
    scatter = earlier.scatter + later.scatter
    if (shared := before * shares > 0).any():
        spread = gaps[shared] * np.sqrt(before * shares)[shared, None]
        scatter += spread.T @ spread
    return Moments(counts, means + shares[:, None] * gaps, scatter)
