"""The processes of a cluster, which each work on their own data and exchange the results.

Exchanges go through the key-value store of JAX's distributed runtime. Unlike a collective, it
compiles nothing, keeps 64-bit numbers, and waits for a slow process as long as that one lives.
The runtime itself ends all processes when one of them has died.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import safetensors.numpy

from ugcl_jax.errors import InputError, TrainingError
from ugcl_jax.graphs.sharding import local_devices_only
from ugcl_jax.runtime import memory_shortage
from ugcl_jax.storage.encoding import decode, encode

Source = TypeVar("Source")

PIECE_BYTES = 2**21
"""A message of the runtime holds at most 4 MiB."""
WAIT_MILLISECONDS = 1000
"""Python sees Ctrl-C only between two waits."""
FAILURES: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (InputError, TrainingError, MemoryError)
}


class Peers:
    """The processes that share some work: in this class, only the present one.

    All of them must make the same exchanges in the same order. A tree is whatever a state may hold.

    Attributes:
        index: this process's number, from 0.
        count: how many there are.
    """

    index, count = 0, 1

    def share(self, paths: Sequence[Source]) -> list[Source]:
        """This process's paths, dealt in turn. There may be none."""
        return list(paths[self.index :: self.count])

    def gathered(self, tree: Any) -> list[Any]:
        """Every process's tree, in their order."""
        return [tree]

    def from_process(self, index: int, tree: Any) -> Any:
        """The tree of the process `index`. The others pass None."""
        return tree

    def to_first(self, index: int, tree: Any) -> Any:
        """As `from_process`, but only the first process receives it, and the others get None."""
        return tree

    def agree(self, value: Any, complaint: str) -> None:
        """Refuse, with `complaint`, to go on unless all processes have the same JSON `value`."""
        first, *others = self.gathered(value)
        if any(other != first for other in others):
            raise InputError(complaint)

    def agree_on_model(self, folder: Path, checksums: dict[str, str] | None) -> None:
        """Likewise for the `folders` of the model that each has loaded from `folder`, if any."""
        self.agree(
            checksums and list(checksums.values()),
            f"the processes do not find the same model in {folder}; give them a shared folder",
        )

    def stop_if_failed(self) -> None:
        """Raise now the error that the next exchange would bring. It is no exchange itself."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that all processes leave together, or all with the error of one of them.

        Learners that are built inside it use only this process's devices. It may be nested.
        """
        yield


ALONE = Peers()


class _Cluster(Peers):
    """In each exchange, every process posts a header: the size of its tree, or its failure."""

    def __init__(self) -> None:
        # Private to JAX, so a release that moves it must not break a single process.
        from jax._src.distributed import global_state

        self.index, self.count = jax.process_index(), jax.process_count()
        self._store: Any = global_state.client
        self._exchanges = 0
        self._known_to_all: BaseException | None = None

    def gathered(self, tree: Any) -> list[Any]:
        return self._exchange(tree, range(self.count), receives=True)

    def from_process(self, index: int, tree: Any) -> Any:
        return self._exchange(tree, [index], receives=True)[0]

    def to_first(self, index: int, tree: Any) -> Any:
        return next(iter(self._exchange(tree, [index], receives=self.index == 0)), None)

    def stop_if_failed(self) -> None:
        posted = self._store.key_value_dir_get(_key(self._exchanges, "headers"))
        if any("failure" in json.loads(header) for _, header in posted):
            self._meet({})

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            with local_devices_only():
                yield
        except (Exception, KeyboardInterrupt) as error:
            if error is not self._known_to_all:
                self._known_to_all = error
                self._headers({"failure": self._describe_failure(error)})
            raise
        self._meet({})

    def _exchange(self, tree: Any, senders: Sequence[int], receives: bool) -> list[Any]:
        number, sent = self._exchanges, _pack(tree) if self.index in senders else b""
        for start in range(0, len(sent), PIECE_BYTES):
            piece = sent[start : start + PIECE_BYTES]
            self._store.key_value_set_bytes(_key(number, "trees", self.index, start), piece)
        headers = self._meet({"size": len(sent)})

        def receive(sender: int) -> bytes:
            starts = range(0, headers[sender]["size"], PIECE_BYTES)
            return b"".join(self._wait_for(_key(number, "trees", sender, at)) for at in starts)

        # A process unpacks its own tree too, so that all hold the same types and memory layouts.
        return [_unpack(sent if at == self.index else receive(at)) for at in senders if receives]

    def _meet(self, header: dict[str, Any]) -> list[dict[str, Any]]:
        """Every process's header, unless one has failed."""
        headers = self._headers(header)
        for kind, message in (each["failure"] for each in headers if "failure" in each):
            self._known_to_all = FAILURES[kind](message)
            raise self._known_to_all
        return headers

    def _headers(self, header: dict[str, Any]) -> list[dict[str, Any]]:
        number = self._exchanges
        self._exchanges += 1
        self._store.key_value_set(_key(number, "headers", self.index), json.dumps(header))
        keys = (_key(number, "headers", sender) for sender in range(self.count))
        headers = [json.loads(self._wait_for(key)) for key in keys]
        if self.index == 0:  # All have come this far, so none still reads the exchange before.
            self._store.key_value_delete(_key(number - 1))
        return headers

    def _wait_for(self, key: str) -> bytes:
        while True:
            try:
                return self._store.blocking_key_value_get_bytes(key, WAIT_MILLISECONDS)
            except jax.errors.JaxRuntimeError as error:
                if not str(error).startswith("DEADLINE_EXCEEDED"):
                    self._known_to_all = TrainingError(
                        "the cluster's first process is out of reach; start all processes again"
                    )
                    raise self._known_to_all from error

    def _describe_failure(self, error: BaseException) -> tuple[str, str]:
        """The name in `FAILURES` and the message with which the other processes end."""
        if (shortage := memory_shortage(error)) is not None:
            return "MemoryError", f"in process {self.index}: {shortage}"
        for name, kind in FAILURES.items():
            if isinstance(error, kind):
                return name, str(error)
        if isinstance(error, KeyboardInterrupt):
            return "TrainingError", f"process {self.index} was stopped; start all processes again"
        cause = str(error).partition("\n")[0]
        return "TrainingError", f"process {self.index} failed ({type(error).__name__}: {cause})"


def peers_of(distributed: bool) -> Peers:
    """The processes that `jax.distributed.initialize` has joined, or else this one alone."""
    return _cluster() if distributed and jax.process_count() > 1 else ALONE


@cache
def _cluster() -> Peers:
    """A process has one, since exchanges are told apart by their count."""
    return _Cluster()


def _key(exchange: int, *parts: object) -> str:
    return "/".join(map(str, ("ugcl", exchange, *parts)))


def _pack(tree: Any) -> bytes:
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(encode(tree, arrays, "tree")).encode()
    return safetensors.numpy.save(arrays | {"json": np.frombuffer(text, np.uint8)})


def _unpack(packed: bytes) -> Any:
    arrays = safetensors.numpy.load(packed)
    return decode(json.loads(arrays["json"].tobytes()), arrays)
