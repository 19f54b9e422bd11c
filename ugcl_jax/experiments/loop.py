"""The one task loop."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ugcl_jax.data.streams import Stream
from ugcl_jax.errors import TrainingError
from ugcl_jax.experiments import metrics
from ugcl_jax.methods.contract import Info, Learner, State


@dataclass(frozen=True, eq=False)
class Run:
    """One learner's way through one stream, as far as it has come.

    Attributes:
        state: the learner's, after the latest task.
        matrix: a row for each task learnt; see `metrics.Matrix`.
        log: what the learner reported of each task.
        seconds: spent on learning and scoring.
    """

    state: State
    matrix: tuple[list[float | None], ...] = ()
    log: tuple[Info, ...] = ()
    seconds: float = 0.0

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
        start = time.perf_counter()
        try:
            state, info = learner.learn(run.state, stream.task(number))
            row = _score_row(learner, state, stream, number)
        except TrainingError as error:
            raise TrainingError(f"task {number + 1}: {error}") from error
        seconds = time.perf_counter() - start
        info = info | {"seconds": round(seconds, 3)}
        run = Run(state, (*run.matrix, row), (*run.log, info), run.seconds + seconds)
        yield run


def run_stream(learner: Learner, stream: Stream, seed: int = 0) -> Run:
    """Take a fresh learner through the whole stream."""
    run = Run(learner.init(seed))
    for later in run_tasks(learner, stream, run):
        run = later
    return run


def _score_row(learner: Learner, state: State, stream: Stream, stage: int) -> list[float | None]:
    items, masks = stream.scored(stage)
    row: list[float | None] = [None] * len(stream)
    if not len(items):
        return row
    scores = learner.score(state, items.unlabelled())
    if np.isnan(scores).any():
        raise TrainingError("the model's scores are not numbers; check the scale of the features")
    predicted = np.array(state.classes, object)[scores.argmax(axis=1)]
    for number, mask in enumerate(masks):
        classes = stream.task_classes[number]
        row[number] = metrics.task_score(
            stream.metric, items.labels[mask], predicted[mask], classes
        )
    return row
