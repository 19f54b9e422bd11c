"""The moments of many targets at the size of one.

A scatter matrix is kept once, for the items of all targets. Each target keeps only its classes'
means and, for a number, its products with the features. Its own scatter is made again from these
and its kept items. That is exact if it has all the items, or if all of its own are kept. Otherwise
its other items are taken to scatter as all the items do.
"""

import numpy as np

from ugcl_jax.methods.closed_form.sums import (
    ENCODING_NOISE,
    Statistics,
    restored,
    stored,
    without_residue,
)
from ugcl_jax.models.readouts.leave_one_out import Probes
from ugcl_jax.models.readouts.moments import Moments, moments_of


def pooled_sums(vectors: np.ndarray) -> Statistics:
    """The count, mean and scatter of (K, D) vectors."""
    return stored(moments_of(vectors, np.zeros(len(vectors), int), 1))


def class_sums(rows: np.ndarray, groups: np.ndarray, count: int) -> Statistics:
    """(C,) `counts`, (C, D) `means` and the `last` column of the scatter of (K, D) `rows`."""
    members = (np.arange(count)[:, None] == groups).astype(np.float64)
    counts = members.sum(axis=1)
    means = members @ rows / np.maximum(counts, 1)[:, None]
    centred = rows - means[groups]
    return {"counts": counts, "means": means, "last": centred[:, -1] @ centred}


def joined_class_sums(first: Statistics, second: Statistics, sign: int) -> Statistics:
    """The `class_sums` of both, or with a `sign` of -1, of the first without the second."""
    counts, gaps = first["counts"] + sign * second["counts"], second["means"] - first["means"]
    shares = second["counts"] * (counts > 0) / np.maximum(counts, 1)
    means = (first["means"] + sign * shares[:, None] * gaps) * (counts > 0)[:, None]
    last = first["last"] + sign * (second["last"] + (first["counts"] * shares * gaps[:, -1]) @ gaps)
    return {
        "counts": counts,
        "means": without_residue(means, first["means"], ENCODING_NOISE),
        "last": without_residue(last, first["last"], ENCODING_NOISE),
    }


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
    return restored(own | {"scatter": scatter})
