"""What the views say of every node by its own features, a chunk of nodes at a time."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ugcl_jax.graphs.collection import Features
from ugcl_jax.methods.views.tally import CHUNK

Opinions: TypeAlias = dict[str, dict[str, np.ndarray]]
"""By target and view, (K, C) for the same K nodes."""


def own_opinions(opinions_of_rows: Callable[[Any], Opinions], features: Features) -> Opinions:
    """Each chunk is written into its place, since joining them would hold everything twice."""
    count, whole = features.shape[0], Opinions()
    for start in range(0, count, CHUNK):
        for name, views in opinions_of_rows(features[start : start + CHUNK]).items():
            own = whole.setdefault(name, {})
            for view, values in views.items():
                if view not in own:
                    own[view] = np.empty((count, values.shape[1]), values.dtype)
                own[view][start : start + CHUNK] = values
    return whole
