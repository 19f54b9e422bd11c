"""Where `predict` writes: tables that grow on the disk, and then appear whole."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir
from typing import IO

import numpy as np

from ugcl_jax.cli.formats import Format, Rows, format_of
from ugcl_jax.cli.terminal import note
from ugcl_jax.errors import InputError
from ugcl_jax.estimator.cluster import Peers
from ugcl_jax.experiments.wording import counted
from ugcl_jax.storage import files as storage

BLOCK_BYTES = 2**23
"""The most of a table that is held in memory, or sent to another process at once."""


class Output:
    """A table for `path`, or for standard output, in parts that were dealt to `peers` in turn.

    It waits in a file without a name, of which a kill leaves nothing.
    """

    def __init__(self, path: Path | None, form: Format, peers: Peers) -> None:
        self._path, self._form, self._peers = path, form, peers
        # The system's temporary folder may be small, or in memory.
        is_file = path is not None and not peers.index and (path.is_file() or not path.exists())
        self._folder = str(path.resolve().parent) if path and is_file else None
        self._spool = self._new_spool()
        self._ends, self._count = [0], 0

    def add(self, chunk: Rows) -> None:
        self._write(self._form.encoded(chunk, not (self._peers.index or self._spool.tell())))
        self._count += len(chunk.rows)

    def end_part(self) -> None:
        self._ends.append(self._spool.tell())

    def gather(self) -> None:
        """Bring all parts to the first process, in order. Every process must call it."""
        peers = self._peers
        if peers.count == 1:
            return
        sizes = peers.gathered([end - start for start, end in pairwise(self._ends)])
        self._count = sum(peers.gathered(self._count))
        with self._spool as own:
            own.seek(0)
            self._spool = self._new_spool()
            for part in range(sum(map(len, sizes))):
                turn, owner = divmod(part, peers.count)
                for left in range(sizes[owner][turn], 0, -BLOCK_BYTES):
                    block = own.read(min(left, BLOCK_BYTES)) if owner == peers.index else b""
                    sent = peers.to_first(owner, np.frombuffer(block, np.uint8))
                    self._write(b"" if sent is None else sent.tobytes())

    def finish(self) -> None:
        """Make the file of all the chunks, so that little can fail once one table is published."""
        if self._form.is_final:
            return
        with self._spool as chunks, self._writing():
            chunks.seek(0)
            self._spool = self._new_spool()
            self._form.finish(chunks, self._spool)
            self._spool.flush()

    def publish(self, noun: str) -> None:
        """Write the finished table to its place. `noun` is what a row is."""
        self._spool.seek(0)
        if self._path is None:
            shutil.copyfileobj(self._spool, sys.stdout.buffer)
        else:
            storage.write_file(self._path, self._spool)
            note(f"Wrote {counted(self._count, noun)} to {self._path}")

    def close(self) -> None:
        with suppress(OSError):  # A write that has failed would fail again.
            self._spool.close()

    def _new_spool(self) -> IO[bytes]:
        return SpooledTemporaryFile(BLOCK_BYTES, dir=self._folder)

    def _write(self, content: bytes) -> None:
        with self._writing():
            self._spool.write(content)
            self._spool.flush()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            way_out = "choose another place" if self._folder else "set TMPDIR to another folder"
            raise InputError(
                f"the output cannot be written in {self._folder or gettempdir()} "
                f"({error.strerror}); mend that, or {way_out}"
            ) from None


def check_outputs(outputs: list[Path], data: list[Path], model: Path) -> None:
    """Refuse now, before the work, a place that cannot be written or that holds an input."""
    places, sources = ([path.resolve() for path in paths] for paths in (outputs, data))
    for path, place in zip(outputs, places, strict=True):
        is_input = any(place.is_relative_to(given) for given in (*sources, model.resolve()))
        if (
            places.count(place) > 1
            or place in sources
            or (is_input and place.exists() and not _is_predictions(path))
        ):
            raise InputError(
                f"{path}: inputs and outputs must be different files, or one would be lost"
            )
        storage.check_writable(path)


def _is_predictions(path: Path) -> bool:
    """Whether `path` was written by an earlier `predict`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return format_of(path).is_own(file)
