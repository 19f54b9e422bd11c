"""Classifies each box with its phrase as context: a hidden Markov chain along the words."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import softmax

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.estimator.documents.geometry import Geometry, Pairs
from ugcl_jax.estimator.documents.habits import Habit

PRIOR_WORDS = 10.0
"""So many words are presumed to say nothing of their neighbours."""


def in_context(
    scores: np.ndarray, dataset: Dataset, classes: Sequence[str], habits: Mapping[str, Habit]
) -> np.ndarray:
    """The (K, C) logits of a dataset's boxes, each given all the words of its phrase.

    A word of class c follows one of c as often as it did in the lessons, and any other class by
    how common that is. So a rare field that is added does not change the rest.
    """
    counts = np.array([habits[name][:2] if name in habits else (0, 0) for name in classes], float)
    if len(classes) < 2 or not counts.any():
        return scores
    shares = (counts[:, 0] + PRIOR_WORDS / len(classes)) / (counts[:, 0].sum() + PRIOR_WORDS)
    stays = (counts[:, 1] + PRIOR_WORDS * shares) / (counts[:, 0] + PRIOR_WORDS)
    # Entry (a, b) is the chance that the word before one of class b is of class a.
    before = np.where(np.eye(len(classes)), stays, shares[:, None] * (1 - stays) / (1 - shares))
    # The scores already say that a class is rare, so the rarer of two decides for both ways.
    follows = np.maximum(before, before.T)
    earlier, later = phrases = Geometry.of(dataset).phrases
    own = softmax(scores.astype(np.float64), axis=1)
    ahead, behind = _passed(own, phrases, follows), _passed(own, Pairs(later, earlier), follows)
    return (scores + np.log(ahead * behind)).astype(scores.dtype)


def _passed(own: np.ndarray, pairs: Pairs, transitions: np.ndarray) -> np.ndarray:
    """(K, C) what the boxes before each one say of its class, where chains run along `pairs`."""
    messages, following = np.ones_like(own), np.full(len(own), -1)
    following[pairs.earlier] = pairs.later
    front = np.setdiff1d(pairs.earlier, pairs.later)
    while len(front):
        passed = (own[front] * messages[front]) @ transitions
        messages[following[front]] = passed / passed.max(axis=1, keepdims=True)
        front = following[front]
        front = front[following[front] >= 0]
    return messages
