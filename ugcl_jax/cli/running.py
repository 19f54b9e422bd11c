"""`ugcl run` and `ugcl demo`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ugcl_jax.cli import backend
from ugcl_jax.cli.reporting import say_ranking
from ugcl_jax.cli.terminal import note, say, say_pairs
from ugcl_jax.errors import InputError
from ugcl_jax.experiments.config.reading import read_config
from ugcl_jax.experiments.report.pooling import compare
from ugcl_jax.experiments.results import CHECKPOINT, REPORT
from ugcl_jax.experiments.run.demo import demo_config
from ugcl_jax.experiments.run.folder import TRIALS, as_begun, new_folder
from ugcl_jax.experiments.run.runner import Experiment, prepare, run_experiment
from ugcl_jax.experiments.wording import counted, harmless, protocol_lines
from ugcl_jax.metrics import ERRORS

MOST_LISTED = 16


def run(
    target: str,
    changes: dict[str, dict[str, Any]],
    *,
    methods: Iterable[str],
    seeds: Iterable[int],
    out: Path | None,
    restart: bool,
    device: str | None,
    distributed: bool,
) -> None:
    # A user's method file may use JAX as soon as the config loads it.
    backend.start(device, distributed, trains=True)
    config = read_config(target, changes, methods, seeds)
    if (
        out is not None
        and Path(target).resolve() == (out / "config.toml").resolve()
        and not (out / CHECKPOINT).exists()
    ):
        raise InputError(f"a run in {out} would overwrite {target}; choose another --out")
    if out is not None and (out / TRIALS).exists():
        raise InputError(f"{out} holds a search and not a run; choose another --out")
    _run(prepare(config if out is None or restart else as_begun(config, out)), out, restart)


def demo(out: Path | None) -> None:
    backend.start(trains=True)
    note("Learning to count the aromatic atoms of real molecules, a few counts at a time.")
    _run(prepare(demo_config()), out, restart=False)


@contextmanager
def resumable(out: Path) -> Iterator[None]:
    """On Ctrl-C, says how to go on."""
    try:
        yield
    except KeyboardInterrupt:
        note(f"Stopped. To resume, run the same command with --out {out} and without --restart")
        raise


def _run(experiment: Experiment, out: Path | None, restart: bool) -> None:
    if jax.process_index() > 0:
        # Without --out there is nothing to resume, and only the first process makes a folder.
        run_experiment(experiment, out or Path(), restart or out is None)
        return
    out = out or new_folder(experiment.dataset.name)
    with resumable(out):
        carry_out(experiment, out, restart)


def carry_out(experiment: Experiment, out: Path, restart: bool) -> None:
    """Run an experiment, with its protocol printed before and its ranking after."""
    _say_protocol(experiment)
    with _progress(experiment) as advance:
        results = run_experiment(experiment, out, restart, advance)
    say()
    say_ranking(*compare({out: results}))
    say()
    is_error = results["protocol"]["metric"] in ERRORS
    sign = "lower is better, and a positive" if is_error else "a negative"
    say(f"AP is the mean score on all tasks at the end; {sign} AF is forgetting.")
    say(f"Results and pictures are in {out}; open {out / REPORT}")


def _say_protocol(experiment: Experiment) -> None:
    kinds = Counter(device.device_kind for device in experiment.devices())
    devices = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    say_pairs(protocol_lines(experiment.protocol(), MOST_LISTED) | {"devices": devices})
    sys.stdout.flush()


@contextmanager
def _progress(experiment: Experiment) -> Iterator[Callable[[str, int], None]]:
    """Bars on a terminal; elsewhere a plain line for each finished run."""
    tasks = len(next(iter(experiment.streams.values())))
    total, done = tasks * len(experiment.streams), Counter[str]()
    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), MofNCompleteColumn(), TextColumn("tasks"), TimeElapsedColumn()
    is_live = sys.stderr.isatty()
    bars = Progress(*columns, console=Console(stderr=True), refresh_per_second=4)
    rows = {label: bars.add_task(harmless(label), False, total) for label in experiment.learners}

    def advance(label: str, count: int) -> None:
        done[label] += count
        bars.start_task(rows[label])
        bars.advance(rows[label], count)
        if count and not is_live and done[label] % tasks == 0:
            note(f"{label}: {done[label] // tasks} of {counted(total // tasks, 'run')} done")

    with bars if is_live else nullcontext():
        yield advance
