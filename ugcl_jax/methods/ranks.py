"""Counting within groups."""

import numpy as np


def ranks_within(groups: np.ndarray) -> np.ndarray:
    """(K,) for each of `groups`, how many equal ones come before it."""
    order, ranks = np.argsort(groups, kind="stable"), np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
