"""The one task loop."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ugcl_jax import metrics
from ugcl_jax.data.streams.stream import Stream
from ugcl_jax.errors import TrainingError
from ugcl_jax.experiments.run.scoring import score_stage
from ugcl_jax.graphs.compiling import make_room_to_compile
from ugcl_jax.methods.contract import Info, Learner, State


@dataclass(frozen=True, eq=False)
class Run:
    """One learner's way through one stream, as far as it has come.

    Attributes:
        state: the learner's, after the latest task.
        matrix: row t has each task's score after task t; None for later tasks.
        log: what the learner reported of each task.
        seconds: spent on learning and scoring.
        task_il_matrix: like `matrix`, but each item chooses among its own task's classes only.
        pooled: `accuracy` and `per_class` over all scored items, after the latest task.
    """

    state: State
    matrix: tuple[list[float | None], ...] = ()
    log: tuple[Info, ...] = ()
    seconds: float = 0.0
    task_il_matrix: tuple[list[float | None], ...] = ()
    pooled: dict[str, Any] = field(default_factory=dict)

    @property
    def ap(self) -> float | None:
        """Average performance: the mean score on all tasks after the last."""
        return metrics.average_performance(self.matrix)

    @property
    def af(self) -> float | None:
        """Average forgetting; negative means that scores fell."""
        return metrics.average_forgetting(self.matrix)


def run_tasks(learner: Learner, stream: Stream, run: Run) -> Iterator[Run]:
    """Learn and score the tasks that `run` has not reached, yielding it after each."""
    for number in range(len(run.matrix), len(stream)):
        make_room_to_compile()
        start = time.perf_counter()
        try:
            state, info = learner.learn(run.state, stream.task(number))
            scores = score_stage(learner, state, stream, number)
        except TrainingError as error:
            raise TrainingError(f"task {number + 1}: {error}") from error
        seconds = time.perf_counter() - start
        info = info | {"seconds": round(seconds, 3)}
        run = Run(
            state,
            (*run.matrix, scores.row),
            (*run.log, info),
            run.seconds + seconds,
            (*run.task_il_matrix, scores.task_il_row),
            scores.pooled,
        )
        yield run


def run_stream(learner: Learner, stream: Stream, seed: int = 0) -> Run:
    """Take a fresh learner through the whole stream.

    >>> chains = ["C" * length + end for end in ("O", "N", "S", "F") for length in range(1, 11)]
    >>> stream = make_stream(from_smiles(chains, [chain[-1] for chain in chains]))
    >>> run = run_stream(make_learner("majority"), stream)
    >>> run.matrix, run.ap
    (([50.0, None], [50.0, 0.0]), 25.0)
    """
    run = Run(learner.init(seed))
    for later in run_tasks(learner, stream, run):
        run = later
    return run
