"""Runs of boxes with one label on a line, and the cues that one run goes on in the next line."""

from typing import NamedTuple

import numpy as np

from ugcl_jax.estimator.documents.geometry import Geometry, Pairs, groups_of

LINE_GAP = 1.0
"""The widest gap between two lines of one field, in heights of a box."""

FULL_LINE = 12.0
"""Text wraps only after a line of at least this width, in heights of a box."""


class Runs(NamedTuple):
    """Pairs of boxes with one label.

    Attributes:
        along: those that follow each other in a run.
        stacked: those of two runs that lie one close below the other.
        wrapped: of these, the ones that look like running text.
    """

    along: Pairs
    stacked: Pairs
    wrapped: Pairs

    @classmethod
    def of(cls, geometry: Geometry, labels: np.ndarray, texts: np.ndarray) -> "Runs":
        def alike(pairs: Pairs) -> Pairs:
            return pairs.take(labels[pairs.earlier] == labels[pairs.later])

        along, stacked, boxes = alike(geometry.words), alike(geometry.stacked), geometry.boxes
        runs = groups_of(len(labels), along)
        firsts, lasts = (np.zeros(len(labels), int) for _ in range(2))
        order = np.argsort(boxes[:, 0] + boxes[:, 2], kind="stable")
        lasts[runs[order]], firsts[runs[order[::-1]]] = order, order[::-1]
        upper, lower = stacked
        gaps = (boxes[lower, 1] - boxes[upper, 3]) / geometry.heights[upper]
        start, end, follower = firsts[runs[upper]], lasts[runs[upper]], firsts[runs[lower]]
        is_full = boxes[end, 2] - boxes[start, 0] >= FULL_LINE * geometry.heights[upper]
        opener = geometry.left[follower]
        # A key in front of a run starts a field of its own.
        is_open = ~geometry.ends_in_colon[end] & ((opener < 0) | (labels[opener] == labels[lower]))
        is_lower_case = np.array([text[:1].islower() for text in texts[follower]], bool)
        goes_on = is_open & is_full & ((gaps <= LINE_GAP / 2) | is_lower_case)
        is_close = gaps <= LINE_GAP
        return cls(along, stacked.take(is_close), stacked.take(is_close & goes_on))
