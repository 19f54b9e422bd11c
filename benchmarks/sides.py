"""Times a pickled job on our side or a peer's, each time in a fresh process with nothing cached."""

import importlib
import os
import pickle
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from processes import in_fresh_process, peak_gib

from ugcl_jax import metrics

PEERS = {"tuned": "tuned_peer", "usual": "peer"}
FORMS = {"tuned": ("eager", "compiled"), "usual": ("csr", "edge index")}
BATCH_SIZES = 1, 4, 16, 64, 256

EMBEDDING_TOLERANCE = 1e-3


class Timing(NamedTuple):
    """The seconds of a process's first run and of its second, and the first one's memory."""

    cold: float
    warm: float
    peak: float
    result: Any
    operations: int = 0


def time_ours(file: Path, work: str | None = None) -> Timing:
    """With the function of `ours` that is named, or else the one that does the peer's work."""
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    return in_fresh_process(_run_ours, file, work)


def peer_options(file: Path, peer: str) -> list[tuple[Any, ...]]:
    """The quickest in a short trial and, if that has to be compiled, the quickest that does not."""
    ranked = in_fresh_process(_rank_options, file, peer)
    return list(dict.fromkeys([ranked[0], next(o for o in ranked if o[0] != "compiled")]))


def time_peer(file: Path, peer: str, options: list[tuple[Any, ...]]) -> Timing:
    """Its best cold time among `options`, and the warm time of the first."""
    first, *others = (
        in_fresh_process(_run_peer, file, peer, chosen, chosen == options[0]) for chosen in options
    )
    return first._replace(cold=min(each.cold for each in (first, *others)))


def estimate_peer(file: Path) -> float:
    """The tuned peer's cold seconds, in eager mode, from short runs and the time of an epoch."""
    return in_fresh_process(_extrapolate_peer, file)


def agreement(mine: Any, theirs: Any, noise: float) -> tuple[bool, str]:
    """Two scores may differ by two deviations of the gap between seeds, whose own is `noise`."""
    if isinstance(mine, np.ndarray):
        gap = (np.abs(mine - theirs).max(axis=1) / np.abs(theirs).max(axis=1)).max()
        agree, note = gap < EMBEDDING_TOLERANCE, f"embeddings within {gap:.0e}"
    else:
        agree, note = abs(mine - theirs) < 8**0.5 * noise, f"AP {mine:.1f} and {theirs:.1f}"
    return bool(agree), note + ("" if agree else " (THEY DIFFER)")


def _run_ours(file: Path, name: str | None) -> Timing:
    import ours

    job = pickle.loads(file.read_bytes())
    job.pop("stages", None)
    work = getattr(ours, name or ("stream_score" if "stream" in job else "reservoir_embeddings"))
    cold, result = _timed(work, job)
    return Timing(cold=cold, peak=peak_gib(), warm=_timed(work, job)[0], result=result)


def _rank_options(file: Path, peer: str) -> list[tuple[Any, ...]]:
    job = pickle.loads(file.read_bytes())
    options: list[tuple[Any, ...]]
    if "stream" in job:
        options, stage = list(product(FORMS[peer])), job["stages"][len(job["stages"]) // 2]
        job |= {"stages": [stage], "settings": job["settings"] | {"epochs": 4}}
    else:
        options = list(product(FORMS[peer], BATCH_SIZES))
        job["graphs"] = job["graphs"].take(np.arange(0, len(job["graphs"]), 64))
    work = _peer_work(job, peer)
    return sorted(options, key=lambda chosen: min(_timed(work, job, *chosen)[0] for _ in range(2)))


def _run_peer(file: Path, peer: str, options: tuple[Any, ...], twice: bool) -> Timing:
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        from peer import WORK

        job = pickle.loads(file.read_bytes())
        work = _peer_work(job, peer)
        cold, result = _timed(work, job, *options)
        peak, operations = peak_gib(), WORK["operations"]
        warm = _timed(work, job, *options)[0] if twice else np.inf
    score = _score(job["stream"], result[-1]) if "stream" in job else result
    return Timing(cold, warm, peak, score, operations)


def _extrapolate_peer(file: Path) -> float:
    job = pickle.loads(file.read_bytes())
    work, epochs = _peer_work(job, "tuned"), job["settings"]["epochs"]
    few, more = max(epochs // 25, 1), epochs // 5
    jobs = (job | {"settings": job["settings"] | {"epochs": count}} for count in (few, few, more))
    cold, short, long = (_timed(work, each, "eager")[0] for each in jobs)
    return cold + (long - short) / (more - few) * (epochs - few)


def _peer_work(job: dict[str, Any], peer: str) -> Callable[..., Any]:
    module = importlib.import_module(PEERS[peer])
    return module.stream_predictions if "stream" in job else module.reservoir_embeddings


def _score(stream: Any, predictions: np.ndarray) -> float | None:
    items, masks = stream.scored(len(stream) - 1)
    tasks = zip(masks, stream.task_classes, strict=True)
    return metrics.mean(
        [metrics.task_score(stream.metric, items.labels[m], predictions[m], c) for m, c in tasks]
    )


def _timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result
