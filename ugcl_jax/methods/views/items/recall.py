"""A kept molecule's own label counts when that very molecule is asked about.

The mix is chosen for molecules that were left out. Alone, it may overrule what it was taught of
one that differs from a near twin, such as its mirror image.
"""

from typing import Any

import numpy as np

from ugcl_jax.graphs.arrays import array_module
from ugcl_jax.graphs.collection import DESCRIPTORS
from ugcl_jax.graphs.hashing import mix
from ugcl_jax.methods.targets import Target
from ugcl_jax.methods.views.keeping import Encodings, Examples
from ugcl_jax.models.params import Params, as_float32

RECALL_LOGITS = 4.0
"""The odds that a label is right are taken as about 50 to 1."""


def remembered(target: Target, encodings: Encodings, examples: Examples) -> Params:
    """What `recalled` needs of the kept `examples`; nothing unless they are classed molecules."""
    if target.is_numeric or DESCRIPTORS not in encodings:
        return {}
    return as_float32(signatures=_signatures(encodings), codes=examples.codes)


def recalled(target: Target, memory: Params, encodings: Encodings, count: int) -> Any:
    """(K, count) logits to add, shared among the labels of the same molecule. Jittable."""
    if not memory or DESCRIPTORS not in encodings:
        return 0.0
    asked, kept = _signatures(encodings)[:, None], memory["signatures"]
    is_same = (asked[..., 0] == kept[:, 0]) & (abs(asked[..., 1] - kept[:, 1]) < 1e-3)
    votes = is_same.astype(np.float32) @ target.goals(memory["codes"], count)
    return RECALL_LOGITS * votes / votes.sum(axis=1, keepdims=True).clip(min=1)


def _signatures(encodings: Encodings) -> Any:
    """(K, 2) a 24-bit hash of the fingerprint, and a sum of the descriptors."""
    words, descriptors = encodings["substructures"].astype(np.uint32), encodings[DESCRIPTORS]
    salts = mix(np.arange(words.shape[1])).astype(np.uint32) | 1
    hashes = (words * salts).sum(axis=1, dtype=np.uint32) >> 8
    columns = [hashes.astype(np.float32), descriptors.sum(axis=1)]
    return array_module(encodings).stack(columns, axis=1)
