"""Chooses the next point of a search.

A sampler keeps no state: the next point follows from the trials so far, so a search that was
stopped goes on exactly as one that was not.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from ugcl_jax.experiments.search.config import Range, Space, size

Point: TypeAlias = dict[str, Any]

REDRAWS = 1000


def grid(space: Space, trials: int) -> list[Point]:
    """The points in order, the last key changing fastest; a seeded sample if `trials` is less."""
    count, draw = int(size(space)), random.Random(0)
    numbers = set(range(count) if trials >= count else ())
    while len(numbers) < min(trials, count):
        numbers.add(draw.randrange(count))
    return [_grid_point(space, number) for number in sorted(numbers)]


def bayesian(
    space: Space, trials: int, tried: Sequence[tuple[Point, float | None]]
) -> Point | None:
    """TPE's next point after those `tried`, with their scores; None if no new one is found."""
    distributions = {key: _distribution(values) for key, values in space.items()}
    at_random = min(max(trials // 3, 2), 10)
    sampler = optuna.samplers.TPESampler(n_startup_trials=at_random, seed=len(tried))
    known = [_coded(space, point) for point, _ in tried]
    # TPE would ignore a trial marked as failed, and keep returning to its region.
    below_all = min([0, *(score for _, score in tried if score is not None)]) - 1
    with _quiet():
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for params, (_, score) in zip(known, tried, strict=True):
            value = below_all if score is None else score
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=distributions, value=value)
            )
        params = study.ask(distributions).params
        # A repeat would give the same score again, so it gives way to a random point.
        study.sampler = optuna.samplers.RandomSampler(seed=len(tried))
        for _ in range(REDRAWS):
            if params not in known:
                return _decoded(space, params)
            params = study.ask(distributions).params
    return None


def _grid_point(space: Space, number: int) -> Point:
    places = {}
    for key in reversed(space):
        number, places[key] = divmod(number, len(space[key]))
    return _decoded(space, places)


def _distribution(values: list[Any] | Range) -> BaseDistribution:
    """A list is searched by place, and as a scale if it is one of sorted numbers."""
    if isinstance(values, Range):
        if isinstance(values.low, int):
            return IntDistribution(values.low, int(values.high), log=values.log)
        return FloatDistribution(values.low, values.high, log=values.log)
    are_numbers = all(isinstance(value, int | float) for value in values)
    if are_numbers and sorted(values) in (values, values[::-1]):
        return IntDistribution(0, len(values) - 1)
    return CategoricalDistribution(range(len(values)))


def _coded(space: Space, point: Point) -> dict[str, Any]:
    return {
        key: point[key] if isinstance(values, Range) else values.index(point[key])
        for key, values in space.items()
    }


def _decoded(space: Space, params: dict[str, Any]) -> Point:
    return {
        key: params[key] if isinstance(values, Range) else values[params[key]]
        for key, values in space.items()
    }


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
