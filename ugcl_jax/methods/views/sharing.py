"""The moments of many targets at the size of one.

A scatter matrix is kept once, for the items of all targets. Each target keeps only its classes'
means and, for a number, its products with the features. Its own scatter is made again from these
and its kept items. That is exact if it has all the items, or if all of its own are kept. Otherwise
its other items are taken to scatter as all the items do.
"""

from typing import TypeAlias

import numpy as np

from ugcl_jax.models.readouts.leave_one_out import Probes
from ugcl_jax.models.readouts.moments import Moments, merge_moments, moments_of

Statistics: TypeAlias = dict[str, np.ndarray]


def pooled_sums(earlier: Statistics, vectors: np.ndarray) -> Statistics:
    """The count, mean and scatter of all vectors, with (K, D) more."""
    moments = moments_of(vectors, np.zeros(len(vectors), int), 1)
    if earlier:
        moments = merge_moments(_moments(**earlier), moments)
    return {"counts": moments.counts, "means": moments.means, "scatter": moments.scatter}


def class_sums(earlier: Statistics, rows: np.ndarray, groups: np.ndarray, count: int) -> Statistics:
    """(C,) `counts`, (C, D) `means` and the `last` column of the scatter, with more `rows`."""
    members = (np.arange(count)[:, None] == groups).astype(np.float64)
    counts = members.sum(axis=1)
    means = members @ rows / np.maximum(counts, 1)[:, None]
    centred = rows - means[groups]
    last = centred[:, -1] @ centred
    if earlier:
        grown = (0, count - len(earlier["counts"]))
        before, old = np.pad(earlier["counts"], grown), np.pad(earlier["means"], (grown, (0, 0)))
        gaps, shares = means - old, counts / np.maximum(before + counts, 1)
        last += earlier["last"] + (before * shares * gaps[:, -1]) @ gaps
        counts, means = before + counts, old + shares[:, None] * gaps
    return {"counts": counts, "means": means, "last": last}


def target_moments(own: Statistics, shared: Statistics, kept: Probes) -> Moments:
    """The moments of one target, from its `class_sums`, the `pooled_sums` and its kept items."""
    counts, width = own["counts"], len(shared["scatter"])
    means, total = own["means"][:, :width], shared["counts"].sum()
    if counts.sum() == total:
        between = (means - shared["means"]) * np.sqrt(counts)[:, None]
        scatter = shared["scatter"] - between.T @ between
        # What is left of a column that only the classes vary in is rounding.
        varies = np.diag(scatter) > 1e-11 * np.diag(shared["scatter"])
        scatter *= varies[:, None] & varies
    else:
        gaps = (kept.vectors - means[kept.labels]) * np.sqrt(kept.copies)[:, None]
        scatter = gaps.T @ gaps + shared["scatter"] * (counts.sum() - kept.copies.sum()) / total
    if len(own["last"]) > width:
        scatter = np.pad(scatter, (0, 1))
        scatter[-1] = scatter[:, -1] = own["last"]
    return _moments(counts, own["means"], scatter)


def _moments(counts: np.ndarray, means: np.ndarray, scatter: np.ndarray) -> Moments:
    """In float64 the origin may as well be zero."""
    return Moments(counts, means, scatter, np.zeros(len(scatter)))
