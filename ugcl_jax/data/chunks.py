"""Read data a chunk at a time, so that memory does not grow with the file."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.load import read_sources
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.sources import Source


def load_chunks(
    sources: Sequence[Source],
    options: ReadOptions | None = None,
    featuriser: Mapping[str, Any] | None = None,
) -> Iterator[Dataset]:
    """The data of `sources` in order, all with the first chunk's featuriser or the given one.

    A chunk of a table of molecules or documents is a run of its rows, numbered as in the file, and
    may have no item. Any other source is one chunk, and so are all the sources of one network.
    """
    return read_sources(sources, options or ReadOptions(), featuriser, in_chunks=True)
