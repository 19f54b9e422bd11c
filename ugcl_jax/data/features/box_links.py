"""Link each text box to its nearest aligned neighbour to the left, right, above and below."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

SIDES = LEFT, RIGHT, ABOVE, BELOW = 1, 2, 3, 4
# The longest gap that a link may span, as a share of the hull's width and of its height.
# A price is often a whole page's width from its name, but far lines are unrelated.
REACH = (1.0, 0.5)
# Two boxes are on one line if they share this much of the lower one's height.
LINE_OVERLAP = 0.4
PAIRS_AT_ONCE = 2**20


class Links(NamedTuple):
    """Edges in both directions; `kinds` say where the sender lies, seen from the receiver."""

    senders: np.ndarray
    receivers: np.ndarray
    kinds: np.ndarray


def nearest_neighbours(boxes: np.ndarray, page_offsets: np.ndarray) -> np.ndarray:
    """(K, 4) each box's neighbour to the left, right, above and below, or -1.

    Args:
        boxes: (K, 4) x0, y0, x1, y1 as shares of their page's hull, page after page.
        page_offsets: (P + 1,) where each page's boxes start.
    """
    neighbours = np.full((len(boxes), 4), -1)
    for start, end in pairwise(page_offsets):
        step = max(1, PAIRS_AT_ONCE // (end - start))
        for first in range(start, end, step):
            rows = slice(first, min(first + step, end))
            found = _nearest_on_page(boxes[rows], boxes[start:end])
            neighbours[rows] = np.where(found < 0, -1, found + start)
    return neighbours


def links_of(neighbours: np.ndarray) -> Links:
    """The edge from each neighbour, and its reverse."""
    boxes, sides = np.nonzero(neighbours >= 0)
    found = neighbours[boxes, sides]
    opposite = sides ^ 1
    return Links(np.r_[found, boxes], np.r_[boxes, found], np.r_[sides, opposite] + LEFT)


def _nearest_on_page(some: np.ndarray, page: np.ndarray) -> np.ndarray:
    x0, y0, x1, y1 = some.T[:, :, None]
    u0, v0, u1, v1 = page.T
    # A negative overlap is the gap between two boxes.
    overlap_x = np.minimum(x1, u1) - np.maximum(x0, u0)
    overlap_y = np.minimum(y1, v1) - np.maximum(y0, v0)
    shift_x, shift_y = ((u0 + u1) - (x0 + x1)) / 2, ((v0 + v1) - (y0 + y1)) / 2
    on_line = overlap_y >= LINE_OVERLAP * np.minimum(y1 - y0, v1 - v0)
    beside = on_line & (-overlap_x <= REACH[0])
    stacked = ~on_line & (overlap_x > 0) & (-overlap_y <= REACH[1])
    # The second terms choose the better aligned of two boxes that are about equally near.
    across = -overlap_x + np.abs(shift_y)
    down = np.abs(shift_y) + 0.01 * np.abs(shift_x)
    distances = np.stack(
        [
            np.where(beside & (shift_x < 0), across, np.inf),
            np.where(beside & (shift_x > 0), across, np.inf),
            np.where(stacked & (shift_y < 0), down, np.inf),
            np.where(stacked & (shift_y > 0), down, np.inf),
        ],
        axis=1,
    )
    return np.where(np.isfinite(distances.min(axis=2)), distances.argmin(axis=2), -1)
