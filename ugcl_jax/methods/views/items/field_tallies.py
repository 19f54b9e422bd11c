"""The sums of text boxes, set apart by the fields that they are evidence about."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np

from ugcl_jax.errors import listing, notify
from ugcl_jax.graphs.collection import BACKGROUND
from ugcl_jax.methods.contract import State
from ugcl_jax.methods.labelling import PLAIN
from ugcl_jax.methods.views.keeping import Encodings, Examples, cut
from ugcl_jax.methods.views.tally import Rows, Tallier

Fields: TypeAlias = tuple[str, ...]

OPEN = ""
"""Stands for the fields of a lesson until all its chunks have been read."""

MOST_PARTS = 8
"""Each has a scatter matrix."""


class Boxes(NamedTuple):
    """(K,) labels, (K,) hashes of their content, and their encodings."""

    labels: np.ndarray
    hashes: np.ndarray
    vectors: Encodings

    def take(self, rows: np.ndarray) -> "Boxes":
        return Boxes(self.labels[rows], self.hashes[rows], cut(self.vectors, rows))

    def rows(self) -> Rows:
        once = np.ones(len(self.hashes), int)
        return Rows(self.labels, self.hashes, once, lambda chunk: cut(self.vectors, chunk))


@dataclass(frozen=True)
class FieldTallies:
    """By sorted fields, a tally of the boxes that lessons for just those have shown.

    Each box is in one part at most, and in the model's own tally too. One that is in no part is
    evidence about every field.
    """

    tallier: Tallier
    parts: Mapping[Fields, State]

    def added(self, fields: Iterable[str], boxes: Boxes) -> "FieldTallies":
        if not len(boxes.hashes):
            return self
        return self.joined({tuple(fields): self.tallier.added(State(0), boxes.rows())})

    def removed(self, boxes: Boxes) -> "FieldTallies":
        """Without those of the `boxes` that are in a part."""
        result = self
        for fields, own in self.located(boxes):
            result = result._without(fields, boxes.take(own))
        return result

    def widened(self, more: Collection[str], boxes: Boxes) -> "FieldTallies":
        """Once those of the `boxes` that are in a part are evidence about `more` fields too."""
        result = self
        for fields, own in self.located(boxes):
            if {*more} - {*fields}:
                moving = boxes.take(own)
                result = result._without(fields, moving).added([*fields, *more], moving)
        return result

    def located(self, boxes: Boxes) -> Iterator[tuple[Fields, np.ndarray]]:
        """Each part that has some of the `boxes`, with their positions."""
        left = dict(enumerate(zip(boxes.labels.tolist(), boxes.hashes.tolist(), strict=True)))
        given = Counter(left.values())
        shared = {fields: contents_of(part) & given for fields, part in self.parts.items()}
        # Boxes that encode alike may be in several parts. Their own is where most of the rest are.
        for fields in sorted(shared, key=lambda each: -shared[each].total()):
            own = []
            for at, pair in list(left.items()):
                if shared[fields][pair]:
                    shared[fields][left.pop(at)] -= 1
                    own.append(at)
            if own:
                yield fields, np.array(own)

    def joined(self, parts: Mapping[Fields, State]) -> "FieldTallies":
        result = dict(self.parts)
        for fields, part in parts.items():
            key = tuple(sorted(set(fields)))
            result[key] = self.tallier.merged(result[key], part) if key in result else part
        return replace(self, parts=result)

    def closed(self, labels: Collection[str]) -> "FieldTallies":
        """With the fields among a lesson's `labels` in the place of `OPEN`."""
        result = replace(self, parts={})
        for fields, part in self.parts.items():
            # Without background, a lesson hides no field.
            if fields != (OPEN,) or BACKGROUND in labels:
                known = {*fields, *labels} - {OPEN, BACKGROUND} if OPEN in fields else fields
                result = result.joined({tuple(known): part} if known else {})
        return result

    def limited(self) -> "FieldTallies":
        """With `MOST_PARTS` at most. Two join where the fewest boxes gain the fewest fields."""
        if len(self.parts) <= MOST_PARTS:
            return self
        sizes = {fields: contents_of(part).total() for fields, part in self.parts.items()}

        def harm(pair: tuple[Fields, Fields]) -> int:
            return sum(sizes[own] * len({*other} - {*own}) for own, other in (pair, pair[::-1]))

        first, second = min(combinations(sorted(self.parts), 2), key=harm)
        notify(
            f"lessons have labelled over {MOST_PARTS} different sets of fields, so some blank "
            f"boxes now count as background for {listing(sorted({*first} ^ {*second}))} too"
        )
        rest = {key: part for key, part in self.parts.items() if key not in (first, second)}
        both = self.tallier.merged(self.parts[first], self.parts[second])
        return replace(self, parts=rest).joined({first + second: both}).limited()

    def silent_on(self, field: str) -> tuple[Fields, ...]:
        """The parts that say nothing of a `field`."""
        return tuple(sorted(fields for fields in self.parts if field not in fields))

    def _without(self, fields: Fields, boxes: Boxes) -> "FieldTallies":
        parts = {**self.parts, fields: self.tallier.removed(self.parts[fields], boxes.rows())}
        return replace(self, parts={key: part for key, part in parts.items() if part.classes})


def contents_of(part: State) -> Counter[tuple[str, int]]:
    """How many boxes it has of each label and hash."""
    boxes = Examples.of(part.extras["targets"][PLAIN])
    labels = np.array(part.classes, object)[boxes.groups].tolist()
    pairs = zip(labels, boxes.hashes.tolist(), strict=True)
    return Counter(dict(zip(pairs, boxes.copies.astype(int).tolist(), strict=True)))


def background_in(tally: State) -> float:
    """How many of its boxes are background."""
    counts = tally.extras["targets"][PLAIN]["counts"]
    return dict(zip(tally.classes, counts, strict=True)).get(BACKGROUND, 0)
