"""Times this package against PyTorch Geometric on the same jobs.

    UGCL_DATA=folder python benchmarks/compare.py [JOB...] [--rounds N]

The two take turns, each in a fresh process, from data in memory to the result; neither is timed
on imports or on reading files. Nothing compiled is kept on disk. A short trial first picks the
peer's faster sparse layout and, for the reservoir, its best batch size.
"""

import argparse
import os
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from processes import in_fresh_process, peak_gib, print_header, print_row

from ugcl_jax import metrics

STREAMS: dict[str, dict[str, Any]] = {"aromaticity": {}, "cord": {}, "coauthor-cs": {"width": 256}}
JOBS = "reservoir", *STREAMS
LAYOUTS = "csr", "edge index"
BATCH_SIZES = 1, 4, 16, 64, 256

EMBEDDING_TOLERANCE = 1e-3
SCORE_TOLERANCE = 8.0
"""The two sides draw their own weights and batches, so AP agrees only within seed noise."""


def prepare(name: str, file: Path) -> None:
    import ours

    job = ours.reservoir_job() if name == "reservoir" else ours.stream_job(name, STREAMS[name])
    file.write_bytes(pickle.dumps(job))


def describe_machine() -> tuple[str, float]:
    import ours

    return ours.machine()


def run_ours(file: Path) -> dict[str, Any]:
    import ours

    job = pickle.loads(file.read_bytes())
    job.pop("stages", None)
    work = ours.stream_score if "stream" in job else ours.reservoir_embeddings
    cold, result = timed(work, job)
    return {"cold": cold, "peak": peak_gib(), "warm": timed(work, job)[0], "result": result}


def best_peer_options(file: Path) -> tuple[Any, ...]:
    import peer

    job = pickle.loads(file.read_bytes())
    options: list[tuple[Any, ...]]
    if "stream" in job:
        work, options = peer.stream_predictions, [(layout,) for layout in LAYOUTS]
        stage = job["stages"][len(job["stages"]) // 2]
        job |= {"stages": [stage], "settings": job["settings"] | {"epochs": 4}}
    else:
        work, options = peer.reservoir_embeddings, list(product(LAYOUTS, BATCH_SIZES))
        job["graphs"] = job["graphs"].take(np.arange(0, len(job["graphs"]), 64))
    work(job, *options[0])
    return min(options, key=lambda chosen: timed(work, job, *chosen)[0])


def run_peer(file: Path, options: tuple[Any, ...]) -> dict[str, Any]:
    import peer

    job = pickle.loads(file.read_bytes())
    if "stream" not in job:
        seconds, result = timed(peer.reservoir_embeddings, job, *options)
    else:
        seconds, predictions = timed(peer.stream_predictions, job, *options)
        stream = job["stream"]
        items, masks = stream.scored(len(stream) - 1)
        tasks = zip(masks, stream.task_classes, strict=True)
        result = metrics.mean(
            [
                metrics.task_score(stream.metric, items.labels[m], predictions[-1][m], c)
                for m, c in tasks
            ]
        )
    return {
        "cold": seconds,
        "peak": peak_gib(),
        "result": result,
        "device": str(peer.DEVICE),
    } | peer.WORK


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def agreement(mine: Any, theirs: Any) -> tuple[bool, str]:
    if isinstance(mine, np.ndarray):
        gap = (np.abs(mine - theirs).max(axis=1) / np.abs(theirs).max(axis=1)).max()
        return bool(gap < EMBEDDING_TOLERANCE), f"embeddings within {gap:.0e}"
    return abs(mine - theirs) < SCORE_TOLERANCE, f"AP {mine:.1f}, peer {theirs:.1f}"


def compare(name: str, rounds: int, rate: float) -> bool:
    """Print the job's row, and return whether both sides reached the same result."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "job.pickle")
        in_fresh_process(prepare, name, file)
        options = in_fresh_process(best_peer_options, file)
        turns = [
            (in_fresh_process(run_ours, file), in_fresh_process(run_peer, file, options))
            for _ in range(rounds)
        ]
    mine, theirs = turns[-1]
    cold, warm = (statistics.median(turn[0][key] for turn in turns) for key in ("cold", "warm"))
    peer = statistics.median(turn[1]["cold"] for turn in turns)
    agree, note = agreement(mine["result"], theirs["result"])
    print_row(
        name,
        f"{peer:.1f} ({', '.join(map(str, (theirs['device'], *options)))})",
        f"{cold:.1f}",
        f"{warm:.1f}",
        f"{peer / cold:.1f}",
        f"{peer / warm:.1f}",
        f"{mine['peak']:.2f}, peer {theirs['peak']:.2f}",
        ", peer ".join(f"{theirs['operations'] / seconds / rate:.0%}" for seconds in (warm, peer)),
        note + ("" if agree else " (THEY DIFFER)"),
    )
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; default: all"
    )
    parser.add_argument("--rounds", type=int, default=1, help="turns each; medians are reported")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    device, rate = in_fresh_process(describe_machine)
    print(f"{device}, {os.cpu_count()} cores, matrix products at {rate / 1e9:.0f} GFLOP/s\n")
    columns = "Peer, s", "Cold, s", "Warm, s", "Times faster, cold", "Warm", "Peak GiB"
    print_header("Job", *columns, "Share of rate", "Check")
    agreements = [compare(name, arguments.rounds, rate) for name in arguments.jobs or JOBS]
    raise SystemExit(None if all(agreements) else "the two sides did not reach the same result")


if __name__ == "__main__":
    main()
