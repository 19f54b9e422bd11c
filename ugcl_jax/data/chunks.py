"""Read data a chunk at a time, so that memory does not grow with the file."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.load import load
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.progress import report_progress


def load_chunks(
    sources: Sequence[str | Path],
    options: ReadOptions | None = None,
    featuriser: Mapping[str, Any] | None = None,
) -> Iterator[Dataset]:
    """The data of `sources` in order, all with the first chunk's featuriser or the given one."""
    for source in sources:
        dataset = load(source, options, featuriser)
        featuriser = dataset.featuriser
        yield dataset
        report_progress(dataset.name, dataset.last_row, dataset.last_row)
