"""How each label's boxes lie in the taught documents.

A taught box's `Trait`s are noted in the ledger, so the habits follow forgetting and merging.
"""

from collections.abc import Sequence
from enum import IntFlag, auto
from typing import NamedTuple

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.estimator.documents.geometry import Geometry, groups_of
from ugcl_jax.estimator.documents.runs import Runs
from ugcl_jax.estimator.ledger import Ledger
from ugcl_jax.graphs.hashing import text_hashes

USUALLY = 0.7
"""A label has a habit if it shows in this share of its documents."""


class Trait(IntFlag):
    """What holds for a box. Saved models depend on the values."""

    NOTED = auto()
    IN_PHRASE = auto()
    """It follows another box in a phrase."""
    CONTINUES = auto()
    """That box has the same label."""
    FIRST = auto()
    """It is the first with its label in its document. Only such a box has the traits below."""
    ONE_RUN = auto()
    """All boxes with that label form one run."""
    ONE_BLOCK = auto()
    """They form one run, or runs that lie one close below the other."""
    ONE_TEXT = auto()
    """All its blocks read the same."""


class Habit(NamedTuple):
    """Of a label.

    Attributes:
        in_phrase: how many of its boxes follow another in a phrase.
        continues: how many of those follow one with the same label.
        spans_lines: where it had several runs in a document, they were usually one block.
        is_single: a document usually had one such field, or the same text several times.
    """

    in_phrase: int
    continues: int
    spans_lines: bool
    is_single: bool


def traits_of(dataset: Dataset) -> np.ndarray:
    """(K,) the sum of each box's `Trait`s, given the dataset's labels."""
    geometry, labels, texts = Geometry.of(dataset), dataset.labels, dataset.details["text"]
    traits, (earlier, later) = np.full(len(labels), int(Trait.NOTED)), geometry.phrases
    traits[later[labels[earlier] != ""]] |= Trait.IN_PHRASE
    traits[later[labels[earlier] == labels[later]]] |= Trait.CONTINUES
    runs = Runs.of(geometry, labels, texts)
    lines, blocks = (groups_of(len(labels), runs.along, *more) for more in ((), (runs.stacked,)))
    members: dict[tuple[int, str], list[int]] = {}
    owners = dataset.items().owners
    for box in np.lexsort(geometry.boxes.T[:2]).tolist():
        members.setdefault((owners[box], labels[box]), []).append(box)
    for boxes in members.values():
        words: dict[int, set[str]] = {}
        for box in boxes:
            words.setdefault(blocks[box], set()).add(texts[box])
        traits[boxes[0]] |= (
            Trait.FIRST
            | Trait.ONE_RUN * (len(set(lines[boxes].tolist())) == 1)
            | Trait.ONE_BLOCK * (len(words) == 1)
            | Trait.ONE_TEXT * _read_alike(list(words.values()))
        )
    return traits


def habits_of(ledger: Ledger, classes: Sequence[str]) -> dict[str, Habit]:
    """Of those `classes` whose boxes have their traits in the `ledger`."""
    habits, ledger = {}, ledger.take(ledger.numbers != 0)
    for name, code in zip(classes, text_hashes(classes), strict=True):
        traits = ledger.numbers[ledger.labels == code].astype(int)
        count = {trait: int(np.count_nonzero(traits & trait)) for trait in Trait}
        documents, simple = count[Trait.FIRST], count[Trait.ONE_RUN]
        if count[Trait.NOTED]:
            habits[name] = Habit(
                count[Trait.IN_PHRASE],
                count[Trait.CONTINUES],
                count[Trait.ONE_BLOCK] - simple > USUALLY * (documents - simple),
                count[Trait.ONE_TEXT] > USUALLY * documents,
            )
    return habits


def _read_alike(blocks: list[set[str]]) -> bool:
    """Whether each block holds the shortest text, as "RM 9.00" holds "9.00"."""
    shortest = min((text for block in blocks for text in block), key=lambda t: (len(t), t))
    return all(any(shortest in text for text in block) for block in blocks)
