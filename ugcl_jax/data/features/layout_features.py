"""Features of a text box that come from its place on the page."""

from itertools import pairwise

import numpy as np

X_BINS = 6
Y_BINS = 10
RANK_BINS = (1, 2, 3, 4, 6, 9)


def relative_to_hull(boxes: np.ndarray, page_offsets: np.ndarray) -> np.ndarray:
    """Boxes as shares of the hull of their page's boxes, so that units and margins drop out."""
    starts, sizes = page_offsets[:-1], np.diff(page_offsets)
    low = np.minimum.reduceat(boxes[:, :2], starts)
    extent = np.maximum.reduceat(boxes[:, 2:], starts) - low
    extent[extent == 0] = 1
    low, extent = (np.tile(np.repeat(part, sizes, axis=0), 2) for part in (low, extent))
    return (boxes - low) / extent


def layout_features(
    boxes: np.ndarray,
    page_offsets: np.ndarray,
    neighbours: np.ndarray,
    lengths: np.ndarray,
    amounts: np.ndarray,
) -> np.ndarray:
    """(K, F) float32, each value of order one.

    Args:
        boxes: (K, 4) relative to the hull, page after page.
        page_offsets: (P + 1,) where each page's boxes start.
        neighbours: (K, 4) the box to the left, right, above and below, or -1.
        lengths: (K,) characters in each box.
        amounts: (K,) the price that each box ends in, or NaN.
    """
    pages = np.repeat(np.arange(len(page_offsets) - 1), np.diff(page_offsets))
    x0, y0, x1, y1 = boxes.T
    x, y, width, height = (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0
    line_height = _page_median(height, pages, page_offsets)
    pitch = width / np.maximum(lengths, 1)
    left, right, above, below = neighbours.T
    gaps = [x0 - x1[left], x0[right] - x1, y0 - y1[above], y0[below] - y1]
    gaps[2:] = [np.tanh(gap / (2 * line_height)) for gap in gaps[2:]]
    lines = _line_numbers(y, line_height, pages)
    lines_above = lines - np.minimum.reduceat(lines, page_offsets[:-1])[pages]
    lines_below = np.maximum.reduceat(lines, page_offsets[:-1])[pages] - lines
    columns = [
        boxes,
        width,
        np.abs(2 * x - 1),
        np.tanh(2 * (height / line_height - 1)),
        np.tanh(pitch / _page_median(pitch, pages, page_offsets) - 1),
        _soft_bins(x0, X_BINS),
        _soft_bins(x1, X_BINS),
        _soft_bins(y, Y_BINS),
        lines_above / np.maximum(lines_above + lines_below, 1),
        _one_hot(lines_above, RANK_BINS),
        _one_hot(lines_below, RANK_BINS),
        np.log1p(np.bincount(lines)[lines] - 1) / 2,
        neighbours < 0,
        np.where(neighbours < 0, 0, np.column_stack(gaps)),
        _amount_features(amounts, page_offsets, y),
    ]
    return np.column_stack(columns).astype(np.float32)


def _page_median(values: np.ndarray, pages: np.ndarray, page_offsets: np.ndarray) -> np.ndarray:
    """Each box's page's median, kept above zero so that it can divide."""
    middles = (page_offsets[:-1] + page_offsets[1:]) // 2
    return np.maximum(values[np.lexsort((values, pages))][middles], 1e-6)[pages]


def _line_numbers(y: np.ndarray, line_height: np.ndarray, pages: np.ndarray) -> np.ndarray:
    """Number the lines of text through all pages; half a line's step down starts a new one."""
    order = np.lexsort((y, pages))
    is_new = (np.diff(y[order]) > line_height[order][1:] / 2) | (np.diff(pages[order]) > 0)
    lines = np.empty(len(y), np.int64)
    lines[order] = np.r_[0, np.cumsum(is_new)]
    return lines


def _soft_bins(values: np.ndarray, count: int) -> np.ndarray:
    """Share each value in 0 to 1 between the two nearest of `count` evenly spaced columns."""
    return np.maximum(0, 1 - np.abs(values[:, None] * (count - 1) - np.arange(count)))


def _one_hot(values: np.ndarray, edges: tuple[int, ...]) -> np.ndarray:
    """A column for each interval below the last edge."""
    return np.digitize(values, edges)[:, None] == np.arange(len(edges))


def _amount_features(amounts: np.ndarray, page_offsets: np.ndarray, y: np.ndarray) -> np.ndarray:
    """How each amount compares with the page's others, which no text shows by itself."""
    columns = np.zeros((len(amounts), 14), np.float32)
    for start, end in pairwise(page_offsets):
        held = start + np.flatnonzero(amounts[start:end] > 0)
        if len(held):
            held = held[np.argsort(y[held], kind="stable")]
            columns[held, :-1] = _compared(amounts[held])
    columns[:, -1] = amounts == 0
    return columns


def _compared(amounts: np.ndarray) -> np.ndarray:
    """(A, 13) for one page's positive amounts, from top to bottom."""
    values, first, which, repeats = np.unique(
        amounts, return_index=True, return_inverse=True, return_counts=True
    )
    last = len(amounts) - 1 - np.unique(amounts[::-1], return_index=True)[1]
    position = np.arange(len(amounts))
    cents = np.round(amounts * 100)
    next_one, next_but_one = (np.r_[cents, np.nan, np.nan][k : k + len(cents)] for k in (1, 2))
    one_back, two_back = (np.r_[np.nan, np.nan, cents][k : k + len(cents)] for k in (1, 0))
    return np.column_stack(
        [
            amounts / values[-1],
            _one_hot(len(values) - 1 - which, (1, 2, 3)),
            np.log(repeats[which]) / 2,
            repeats[which] == repeats.max(),
            position == first[which],
            position == last[which],
            position / len(amounts),
            # Sums and differences give totals, tenders and change away in any language.
            np.isin(cents, cents[cents == next_one - next_but_one]),
            np.isin(cents, cents[cents == one_back + two_back]),
            cents == one_back - two_back,
            cents == one_back + next_one,
        ]
    )
