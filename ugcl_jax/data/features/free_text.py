"""Free text as hashed words and character n-grams. A row depends on its own text alone."""

import unicodedata
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from scipy import sparse

from ugcl_jax.data.features.text_features import buckets_hit, code_points, mixed, ngram_hashes


class Hashing(TypedDict):
    """The constants of the features, which a featuriser records.

    Attributes:
        buckets: the number of columns.
        ngram_sizes: each 2 or more.
        characters: how much of a cell is read.
        ngram_characters: how much of that gives n-grams, which would else fill most buckets.
    """

    buckets: int
    ngram_sizes: list[int]
    characters: int
    ngram_characters: int


HASHING = Hashing(buckets=2**15, ngram_sizes=[3, 4], characters=4096, ngram_characters=256)

_CHUNK_ROWS = 1024
_GAP, _LETTER, _SIGN = range(3)
# Thai and Lao, Myanmar, Khmer, kana and Han are written without spaces.
_UNSPACED = (
    (0x0E00, 0x0EFF),
    (0x1000, 0x109F),
    (0x1780, 0x17FF),
    (0x3040, 0x9FFF),
    (0x20000, 0x3FFFF),
)


def hashed_text(cells: Sequence[str], hashing: Hashing) -> sparse.csr_array:
    """(len(cells), buckets) float32: 1 for each word and n-gram that a cell has, in any case."""
    starts = range(0, max(len(cells), 1), _CHUNK_ROWS)
    return sparse.vstack([_chunk(cells[at : at + _CHUNK_ROWS], hashing) for at in starts], "csr")


def _chunk(cells: Sequence[str], hashing: Hashing) -> sparse.csr_array:
    texts = [_normalised(cell, hashing["characters"]) for cell in cells]
    heads = [f" {text[: hashing['ngram_characters']]} " if text else "" for text in texts]
    found = [
        ngram_hashes(*code_points(heads), hashing["ngram_sizes"]),
        *_words(*code_points([f" {text}" for text in texts])),
    ]
    rows, hashes = map(np.concatenate, zip(*found, strict=True))
    return buckets_hit(rows, hashes, len(cells), hashing["buckets"])


def _normalised(cell: str, most: int) -> str:
    # Cut twice, as one character can stand for many.
    return " ".join(unicodedata.normalize("NFKC", cell[:most]).casefold()[:most].split())


def _words(codes: np.ndarray, owners: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Owners and hashes of the words, and of the pairs of signs, in texts that start with a gap.

    A sign, such as a Han character or an emoji, is a word by itself.
    """
    distinct, position = np.unique(codes, return_inverse=True)
    kinds = np.array([_kind(code) for code in distinct.tolist()], np.int8)[position]
    before, kept = np.roll(kinds, 1), kinds != _GAP
    begins = ((kinds == _SIGN) | (before != _LETTER))[kept]
    starts = np.flatnonzero(begins)
    places = np.arange(len(begins)) - starts[np.cumsum(begins) - 1]
    letters = mixed(mixed(codes[kept].astype(np.uint64)) + places.astype(np.uint64))
    pairs = np.flatnonzero((kinds == _SIGN) & (before == _SIGN))
    return [
        (owners[kept][starts], mixed(np.add.reduceat(letters, starts))),
        (owners[pairs], mixed(mixed(codes[pairs - 1].astype(np.uint64)) + codes[pairs])),
    ]


def _kind(code: int) -> int:
    category = unicodedata.category(chr(code))
    if category[0] not in "LMN":
        return _SIGN if category == "So" else _GAP
    return _SIGN if any(low <= code <= high for low, high in _UNSPACED) else _LETTER
