"""The sums of background boxes, set apart by the fields that they are known not to be."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from ugcl_jax.graphs.collection import BACKGROUND
from ugcl_jax.methods.contract import State
from ugcl_jax.methods.labelling import PLAIN
from ugcl_jax.methods.ranks import ranks_within
from ugcl_jax.methods.views.keeping import Encodings, Examples, cut
from ugcl_jax.methods.views.tally import Rows, Tallier

Fields: TypeAlias = tuple[str, ...]

OPEN = ""
"""Stands for the fields of a lesson until all its chunks have been read."""


@dataclass(frozen=True)
class Backgrounds:
    """By sorted fields, a tally of the boxes that lessons for just those have shown as background.

    Each box is in one part at most, and in the model's own tally too. One that is in no part is
    background for every field.
    """

    tallier: Tallier
    parts: Mapping[Fields, State]

    def added(self, fields: Iterable[str], hashes: np.ndarray, vectors: Encodings) -> "Backgrounds":
        if not len(hashes):
            return self
        return self._with(fields, self.tallier.added(State(0), _rows(hashes, vectors)))

    def removed(self, hashes: np.ndarray, vectors: Encodings) -> "Backgrounds":
        """Without those of K boxes that are in a part."""
        result, left = self, np.arange(len(hashes))
        # Boxes that encode alike may be in several parts. Their own is where most of the rest are.
        for fields in sorted(self.parts, key=lambda each: -self._holds(each, hashes).sum()):
            inside = self._holds(fields, hashes[left])
            result = result._without(fields, hashes[left[inside]], cut(vectors, left[inside]))
            left = left[~inside]
        return result

    def widened(
        self, more: Collection[str], hashes: np.ndarray, vectors: Encodings
    ) -> "Backgrounds":
        """Once those of K boxes that are in a part are background for `more` fields too."""
        result, (hashes, first) = self, np.unique(hashes, return_index=True)
        for fields, part in self.parts.items():
            if set(more) - set(fields):
                boxes = boxes_of(part)
                boxes = boxes.take(np.isin(boxes.hashes, hashes))
                own = boxes.hashes.repeat(boxes.copies.astype(int))
                moving = own, cut(vectors, first[np.searchsorted(hashes, own)])
                result = result._without(fields, *moving).added([*fields, *more], *moving)
        return result

    def joined(self, parts: Mapping[Fields, State]) -> "Backgrounds":
        result = self
        for fields, part in parts.items():
            result = result._with(fields, part)
        return result

    def closed(self, labelled: Collection[str]) -> "Backgrounds":
        """With the fields that a lesson has `labelled` in the place of `OPEN`."""
        result = replace(self, parts={})
        for fields, part in self.parts.items():
            if known := ({*fields, *labelled} - {OPEN} if OPEN in fields else fields):
                result = result._with(known, part)
        return result

    def silent_on(self, field: str) -> tuple[Fields, ...]:
        """The parts that may hide boxes of a `field`."""
        return tuple(sorted(fields for fields in self.parts if field not in fields))

    def _with(self, fields: Iterable[str], part: State) -> "Backgrounds":
        key = tuple(sorted(set(fields)))
        part = self.tallier.merged(self.parts[key], part) if key in self.parts else part
        return replace(self, parts={**self.parts, key: part})

    def _without(self, fields: Fields, hashes: np.ndarray, vectors: Encodings) -> "Backgrounds":
        if not len(hashes):
            return self
        parts = {
            **self.parts,
            fields: self.tallier.removed(self.parts[fields], _rows(hashes, vectors)),
        }
        return replace(self, parts={key: part for key, part in parts.items() if part.classes})

    def _holds(self, fields: Fields, hashes: np.ndarray) -> np.ndarray:
        """(K,) true for as many boxes of each hash as the part has."""
        boxes = boxes_of(self.parts[fields])
        copies = dict(zip(boxes.hashes.tolist(), boxes.copies, strict=True))
        turns = ranks_within(np.unique(hashes, return_inverse=True)[1])
        return turns < np.array([copies.get(each, 0) for each in hashes.tolist()])


def boxes_of(part: State) -> Examples:
    return Examples.of(part.extras["targets"][PLAIN])


def _rows(hashes: np.ndarray, vectors: Encodings) -> Rows:
    labels = np.full(len(hashes), BACKGROUND, object)
    return Rows(labels, hashes, np.ones(len(hashes), int), lambda chunk: cut(vectors, chunk))
