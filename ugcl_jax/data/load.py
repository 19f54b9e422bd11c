"""Read any supported data, given a path or a catalogue name."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ugcl_jax.data.catalogue import BUNDLED, CATALOGUE
from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.files import Files, is_container
from ugcl_jax.data.joining import concatenated
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.choosing import refuse_column_options
from ugcl_jax.errors import InputError, notify

# A member that gives a format away, then its reader. Readers are imported only when needed,
# because pandas and RDKit take longer to import than most files take to read.
_FORMATS = (
    (r"[^/]*_((?-i:A)|graph_indicator)\.txt", "tu", "read_tu"),
    (r"num-node-list\.csv|raw/edge\.csv", "ogb", "read_ogb"),
    (r"reddit_(data|graph)\.npz", "npz", "read_reddit"),
    (r"(box|entities)/[^/]+\.txt", "receipts", "read_sroie"),
    (r"((train|dev|test)/json/[^/]+|json/receipt_[0-9]+)\.json", "receipts", "read_cord"),
    (r"class_list\.txt", "receipts", "read_wildreceipt"),
)


def load(
    source: str | Path | Sequence[str | Path],
    options: ReadOptions | None = None,
    featuriser: Mapping[str, Any] | None = None,
) -> Dataset:
    """Read a dataset.

    Args:
        source: a path, whose format is detected, or a name from the catalogue. A catalogue name
            wins over a file of the same name, which is reached as `./name` or as a `Path`.
        options: how to read it.
        featuriser: that of an earlier dataset, to make the same columns. Labels may then be absent.

    Raises:
        InputError: the data is missing, damaged, over a limit, or not what `featuriser` describes.
    """
    options = options or ReadOptions()
    if not isinstance(source, str | os.PathLike):
        first = load(source[0], options, featuriser)
        return concatenated([first, *(load(s, options, first.featuriser) for s in source[1:])])
    if source == BUNDLED:
        refuse_column_options(BUNDLED, options)
        return _imported("molecules", "nci_demo")(featuriser)
    if isinstance(source, str) and source in CATALOGUE:
        return _read_entry(source, options, featuriser)
    path = os.path.expanduser(source)  # noqa: PTH111 - os.path does not raise on odd names
    if not os.path.exists(path):  # noqa: PTH110
        close = get_close_matches(path.lower(), CATALOGUE, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the names are {', '.join(CATALOGUE)}"
        raise InputError(f"{str(source)!r} is no file, folder or catalogue name; {hint}")
    return _read_path(Path(path), options, featuriser)


def _read_entry(name: str, options: ReadOptions, featuriser: Mapping[str, Any] | None) -> Dataset:
    entry = CATALOGUE[name]
    # A download is judged with default options, so that a wrong option cannot discard a good file.
    read_plainly = partial(_read_path, options=ReadOptions(), featuriser=None)
    path = import_module("ugcl_jax.data.download").locate(name, entry, read_plainly)
    if not (options.label or options.target or options.earlier.labels or options.earlier.targets):
        options = options.model_copy(update={"target": entry.target})
    dataset = _read_path(path, options, featuriser)
    if difference := entry.difference(dataset):
        notify(f"{path} {difference}, so scores on it are not those of the whole of {name}")
    return replace(dataset, name=name, protocol=entry.protocol)


def _read_path(path: Path, options: ReadOptions, featuriser: Mapping[str, Any] | None) -> Dataset:
    if is_container(path):
        with Files(path, options) as files:
            if path.suffix.lower() == ".npz":
                refuse_column_options(files.name, options)
                return _imported("npz", "read_npz")(files, featuriser)
            for telltale, module, reader in _FORMATS:
                if files.matching(telltale):
                    refuse_column_options(files.name, options)
                    return _imported(module, reader)(files, featuriser)
    return _imported("user_tables", "read_user_tables")(path, options, featuriser)


def _imported(module: str, function: str) -> Callable[..., Any]:
    return getattr(import_module(f"ugcl_jax.data.formats.{module}"), function)
