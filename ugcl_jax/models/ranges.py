"""Bounds what any one cell can do: the usual range of each feature column, lesson after lesson.

Ranges only widen, and a column's scale is set by the first lesson in which it varies. So neither
changes how an earlier lesson's ordinary cells were encoded. Ranges of None stand for features
that the library has made itself, or that are sparse: those are of order one already.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from ugcl_jax.graphs.collection import Features, csr
from ugcl_jax.graphs.sparse import SparseMatrix
from ugcl_jax.models.params import Params, as_float32
from ugcl_jax.models.readouts.moments import array_module

GAP = 2.0
"""A value is outlying if the gap before it is over so many times the span of the usual ones."""

TRIMMED = 0.05
"""At each end, this share of a column's distinct values has to pass that test."""

FEW_VALUES = 10
LINEAR_REACH = 3.0
"""Standardised values grow only logarithmically beyond about this."""


def widened(ranges: Params | None, rows: Features) -> Params:
    """The ranges after (K, F) more `rows`.

    Returns:
        (F,) `low` and `high`, the usual values' extremes; (F,) `centre` and `scale`; and `rows`,
        the number seen. A column of nothing but -1, 0 and 1 keeps the scale 1.
    """
    rows = rows if isinstance(rows, np.ndarray) else rows.toarray()
    if ranges is None:
        zeros = np.zeros(rows.shape[1])
        ranges = as_float32(low=zeros, high=zeros, centre=zeros, scale=zeros + 1, rows=0)
    if not len(rows):
        return ranges
    low, high, is_first = rows.min(axis=0), rows.max(axis=0), not ranges["rows"]
    # So few rows say little of the span, and have to show a wider gap.
    count = ranges["rows"] + len(rows)
    gap = GAP + 1000 / count**2
    is_measured = measured_columns(rows)
    for column in np.flatnonzero(is_measured):
        earlier = () if is_first else (ranges["low"][column], ranges["high"][column])
        low[column], high[column] = _usual_range(rows[:, column], earlier, gap)
    if not is_first:
        low, high = np.minimum(low, ranges["low"]), np.maximum(high, ranges["high"])

    centre, scale = ranges["centre"].copy(), ranges["scale"].copy()
    if is_first:
        centre = np.where(low == high, low, centre)
    unscaled = is_measured & (ranges["low"] == ranges["high"]) & (low < high)
    for column in np.flatnonzero(unscaled):
        values = rows[:, column].clip(low[column], high[column]).astype(np.float64)
        centre[column] = values.mean() if is_first else centre[column]
        spread = np.sqrt(np.square(values - centre[column]).mean())
        scale[column] = max(spread, abs(centre[column]) / len(rows) ** 3, 1e-30)
    return as_float32(low=low, high=high, centre=centre, scale=scale, rows=count)


def measured_columns(rows: Features) -> np.ndarray:
    """(F,) true for the columns of dense rows that hold anything but -1, 0 and 1."""
    if not isinstance(rows, np.ndarray):
        return np.zeros(rows.shape[1], bool)
    return ((rows != 0) & (np.abs(rows) != 1)).any(axis=0)


def outlying(ranges: Params, rows: np.ndarray) -> np.ndarray:
    """(K, F) true for the cells far outside the range of a column that has varied."""
    reach = GAP * (ranges["high"].astype(np.float64) - ranges["low"])
    return ((rows < ranges["low"] - reach) | (rows > ranges["high"] + reach)) & (reach > 0)


def clipped(ranges: Params | None, features: Any) -> Any:
    """`features` in their own units, at most half a span outside their range. Jittable."""
    if ranges is None:
        return with_cells(_compressed, features)
    margin = ranges["high"] / 2 - ranges["low"] / 2
    features = _dense(features)
    return array_module(features, ranges).clip(
        features, ranges["low"] - margin, ranges["high"] + margin
    )


def standardised(ranges: Params | None, features: Any) -> Any:
    """`features` as values of order one. Jittable."""
    features = clipped(ranges, features)
    if ranges is None:
        return features
    return _compressed((features - ranges["centre"]) / ranges["scale"])


def saturated(features: Any) -> Any:
    """Standardised `features` within 4 of zero, so that none drowns the others. Jittable."""
    return with_cells(lambda cells: 4 * array_module(cells).tanh(cells / 4), features)


def with_cells(change: Callable[[Any], Any], features: Any) -> Any:
    """Dense or sparse `features` after a `change` of each cell that leaves zero as it is."""
    if isinstance(features, SparseMatrix):
        return replace(features, values=change(features.values))
    if sparse.issparse(features):
        return csr(change(features.data), features.indices, features.indptr, features.shape[1])
    return change(features)


def _compressed(cells: Any) -> Any:
    return LINEAR_REACH * array_module(cells).arcsinh(cells / LINEAR_REACH)


def _dense(features: Any) -> Any:
    if isinstance(features, SparseMatrix):
        return features.dense()
    return features.toarray() if sparse.issparse(features) else features


def _usual_range(cells: np.ndarray, earlier: tuple[float, ...], gap: float) -> tuple[float, float]:
    """Grows the range from the middle values outwards, as far as the first wide gap."""
    values = np.unique(np.r_[cells, earlier]).astype(np.float64)
    if len(values) < 3:
        return values[0], values[-1]
    trimmed = int(np.ceil(TRIMMED * len(values)))
    first, last = trimmed, len(values) - 1 - trimmed
    if len(set(earlier)) > 1 and len(values) < FEW_VALUES:
        # So few values widen the earlier range at once only where three of them agree.
        low, high = np.searchsorted(values, earlier).tolist()
        first, last = min(low, 2), max(high, len(values) - 3)
    elif first == last:
        first = int(values[2] - values[1] < values[1] - values[0])
        last = first + 1

    def reach(outwards: np.ndarray, other_end: float) -> float:
        is_apart = np.abs(np.diff(outwards)) > gap * np.abs(outwards[:-1] - other_end)
        return outwards[np.argmax(np.r_[is_apart, True])]

    return reach(values[first::-1], values[last]), reach(values[last:], values[first])
