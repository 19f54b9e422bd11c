"""Moments as a state holds them: float64 arrays by name, where the origin may as well be zero."""

from typing import TypeAlias

import numpy as np

from ugcl_jax.models.readouts.moments import Moments, merge_moments, subtract_moments

Statistics: TypeAlias = dict[str, np.ndarray]

ROUNDING, ENCODING_NOISE = 1e-13, 1e-6
"""A sum that has fallen to this share of itself is zero.

The first is float64's. An item that is encoded again differs by float32's, but that larger share
suits only bounded values, which no mistyped one can dwarf.
"""

BY_CLASS = "counts", "means", "sums"


def stored(moments: Moments) -> Statistics:
    """(C,) `counts`, (C, D) `means` and the (D, D) `scatter`."""
    return {"counts": moments.counts, "means": moments.means, "scatter": moments.scatter}


def restored(statistics: Statistics) -> Moments:
    """The inverse of `stored`."""
    counts, means, scatter = (statistics[key] for key in ("counts", "means", "scatter"))
    return Moments(counts, means, scatter, np.zeros(len(scatter)))


def joined_moments(
    first: Statistics, second: Statistics, sign: int, noise: float = ROUNDING
) -> Statistics:
    """The `stored` moments of both, or with a `sign` of -1, of the first without the second."""
    if sign > 0:
        return stored(merge_moments(restored(first), restored(second)))
    rest = stored(subtract_moments(restored(first), restored(second)))
    varies = np.diag(rest["scatter"]) > noise * np.diag(first["scatter"])
    return rest | {
        "means": without_residue(rest["means"], first["means"], noise),
        "scatter": np.where(varies[:, None] & varies, rest["scatter"], 0),
    }


def without_residue(rest: np.ndarray, whole: np.ndarray, noise: float) -> np.ndarray:
    """The `rest` of some sums, with zero where only rounding would show what has left them."""
    return np.where(np.abs(rest) > noise * np.abs(whole), rest, 0)


def class_places(classes: tuple[str, ...], wanted: tuple[str, ...]) -> np.ndarray:
    """Where each of the `wanted` classes is among `classes`, or -1. A number has one place."""
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers.get(name, -1) for name in wanted] or [0])


def at_classes(statistics: Statistics, places: np.ndarray) -> Statistics:
    """`statistics` with the classes at these `class_places`, and zeros for a new one."""
    return statistics | {
        key: np.concatenate([rows, np.zeros_like(rows[:1])])[places]
        for key, rows in statistics.items()
        if key in BY_CLASS
    }


def renumbered(groups: np.ndarray, places: np.ndarray) -> np.ndarray:
    """(K,) class numbers, once the classes are those at these `class_places`."""
    numbers = np.zeros(max(places.max(), groups.max(initial=0)) + 2, groups.dtype)
    numbers[places] = np.arange(len(places))
    return numbers[groups]
