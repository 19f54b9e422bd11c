"""Tries each method's settings on validation items, saving after each trial."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax import metrics
from ugcl_jax.data.streams.making import make_stream
from ugcl_jax.data.streams.stream import Stream
from ugcl_jax.errors import InputError, TrainingError, notify
from ugcl_jax.experiments.config.tables import Method
from ugcl_jax.experiments.run.folder import identity_of
from ugcl_jax.experiments.run.loop import Entry, Run, in_groups, run_group
from ugcl_jax.experiments.run.runner import Experiment, experiment_of, prepare
from ugcl_jax.experiments.search import samplers
from ugcl_jax.experiments.search.config import SearchConfig
from ugcl_jax.experiments.search.folder import SearchFolder, Trial
from ugcl_jax.experiments.search.samplers import Point
from ugcl_jax.experiments.wording import assigned, counted
from ugcl_jax.methods.contract import Learner, State
from ugcl_jax.methods.frozen import shared_embeddings
from ugcl_jax.methods.gradient.method import method_of

AP_DIGITS = 9
"""Scores that differ only by the rounding of a sum are a tie."""

MOST_POINTS = 64
"""So many of a grid's points are prepared together, where runs can train at once."""


class Search(NamedTuple):
    """A search whose data and streams have been built, and so checked.

    Attributes:
        plain: the final run, with the plain settings in place of the winners'.
        streams: those of each trial, by seed and fold. They score validation items.
    """

    config: SearchConfig
    plain: Experiment
    streams: dict[tuple[int, int | None], Stream]

    @property
    def first(self) -> Stream:
        """Any stream tells the problem and the metric."""
        return next(iter(self.streams.values()))

    def identity(self) -> dict[str, Any]:
        """What must be unchanged for the search to resume."""
        tables = self.plain.config | {"search": self.config.as_table()}
        return identity_of(tables, self.plain.dataset, self.plain.earlier)


def prepare_search(config: SearchConfig) -> Search:
    """Build all that can be refused, before any training starts."""
    plain = prepare(config.run, config.spaces)
    # The split is the final run's for the same seed and fold, whose test items stay unseen.
    options = config.run.stream.model_copy(update={"score_on": "valid"})
    first = config.options.first_folds
    folds = [None] if options.folds is None else range(options.folds)[:first]
    streams = {
        (seed, fold): make_stream(plain.dataset, options, seed, fold or 0)
        for seed, fold in product(config.options.seeds, folds)
    }
    for stream in streams.values():
        if len(stream.protocol()["tasks_without_test_items"]) == len(stream):
            raise InputError(
                f"{plain.dataset.name} gives no validation item to choose settings on; "
                "valid_share must be above 0, folds above 2, and a class have three items"
            )
    search = Search(config, plain, streams)
    if config.options.sampler == "grid":
        for method in config.run.methods:
            for point in samplers.grid(config.spaces[method.label], config.trials(method.label)):
                _check_point(search, method, point)
    return search


def run_trials(
    search: Search,
    folder: SearchFolder,
    restart: bool = False,
    progress: Callable[[Trial], None] = lambda trial: None,
) -> list[Trial]:
    """Run the trials that the locked `folder` does not hold yet, and return all of them."""
    trials = folder.open(restart)
    with shared_embeddings():
        for method in search.config.run.methods:
            own = [trial for trial in trials if trial.method == method.label]
            while points := _next_points(search, method, own):
                for trial in _trials(search, method, len(own) + 1, points):
                    own.append(trial)
                    trials.append(trial)
                    folder.save(trials)
                    progress(trial)
    return trials


def winners(trials: list[Trial], metric: str) -> dict[str, Trial]:
    """Each label's trial of the best AP; of equals, the first."""
    best: dict[str, Trial] = {}
    for trial in sorted(trials, key=lambda trial: -metrics.merit(metric, trial.valid_ap)):
        if trial.error is None:
            best.setdefault(trial.method, trial)
    return best


def failures(trials: list[Trial]) -> dict[str, str]:
    """The first reason of each label whose trials all failed."""
    lost = {trial.method for trial in trials} - {t.method for t in trials if t.error is None}
    return {t.method: str(t.error) for t in trials if t.method in lost and t.number == 1}


def final_experiment(search: Search, trials: list[Trial]) -> Experiment:
    """The run of the winners and of the methods that were not searched; failures are left out."""
    best, failed = winners(trials, search.first.metric), failures(trials)
    methods, is_nested = [], _is_nested(search.config, trials)
    for method in search.config.run.methods:
        if method.label in best:
            scored = [t for t in trials if t.method == method.label and t.error is None]
            own = _fold_winners(search, scored) if is_nested else {}
            method = method.changed(best[method.label].settings).model_copy(update={"per_run": own})
        methods += [method] * (method.label not in failed)
    config = search.config.run.model_copy(update={"methods": tuple(methods)})
    return experiment_of(config, search.plain.dataset, search.plain.streams)


def _is_nested(config: SearchConfig, trials: list[Trial]) -> bool:
    """Whether folds get their own winners. Warns of the runs that should, and cannot."""
    if not config.selects_in_folds:
        return False
    if not all(trial.valid_aps for trial in trials if trial.error is None):
        notify("trials of version 0.1.0 have no score for each fold, so one winner serves all")
        return False
    if untried := set(config.run.seeds) - set(config.options.seeds):
        notify(f"{counted(len(untried), 'seed')} outside search.seeds will use the mean's winner")
    return True


def _fold_winners(search: Search, scored: list[Trial]) -> dict[tuple[int, int | None], Point]:
    """Each fold's best point by its own validation items: the others' hold its test items."""
    merits = [[metrics.merit(search.first.metric, ap) for ap in t.valid_aps] for t in scored]
    return {
        place: scored[at].settings
        for place, at in zip(search.streams, np.argmax(merits, axis=0), strict=True)
    }


def _next_points(search: Search, method: Method, done: list[Trial]) -> list[Point]:
    """A Bayesian point waits for the trials before it, so there only its runs train at once."""
    config, metric = search.config, search.first.metric
    space, count = config.spaces[method.label], config.trials(method.label)
    if config.options.sampler == "grid":
        points = samplers.grid(space, count)[len(done) :]
        with suppress(Exception):  # Its trial meets the same fault, and records it.
            trains = method_of(_learner(search, method.changed(points[0])))
            if trains is not None and trains.shares_plans:
                return points[:MOST_POINTS]
        return points[:1]
    tried = [(t.settings, t.valid_ap and metrics.merit(metric, t.valid_ap)) for t in done]
    point = samplers.bayesian(space, count, tried) if len(done) < count else None
    return [] if point is None else [point]


def _check_point(search: Search, method: Method, point: Point) -> None:
    """Each value is valid on its own, but the method may refuse it, or refuse them together."""
    try:
        _learner(search, method.changed(point))
    except InputError as error:
        raise InputError(
            f"{method.label} cannot be tried with {assigned(point)}: {error}"
        ) from None
    except Exception:  # Its trial meets the same fault, and records it.
        pass


def _trials(search: Search, method: Method, first: int, points: list[Point]) -> Iterator[Trial]:
    """Those of `points`, numbered from `first`, each as soon as it and all before it have ended."""
    entries, owners = list[Entry](), list[int]()
    ends: list[dict[int, Run | Exception]] = [{} for _ in points]
    for at, point in enumerate(points):
        try:
            learner = _learner(search, method.changed(point))
            own = [
                Entry(learner, s, Run(learner.init(seed)))
                for (seed, _), s in search.streams.items()
            ]
        except Exception as error:  # A user's method may raise anything.
            ends[at][-1] = error
        else:
            entries, owners = entries + own, owners + [at] * len(own)
    groups, lost = in_groups(entries), set[int]()
    for at, point in enumerate(points):
        while len(ends[at]) < len(search.streams) and not _errors(ends[at]):
            group = {n: entry for n, entry in next(groups).items() if owners[n] not in lost}
            for runs in run_group(group):
                for number, run in runs.items():
                    if isinstance(run, Run):  # Only scores are needed, and a state may be large.
                        run = replace(run, state=State(run.state.seed))
                    ends[owners[number]][number] = run
            lost = {owner for owner in owners if _errors(ends[owner])}
        yield _trial(search, method.label, first + at, point, ends[at])


def _errors(ends: dict[int, Run | Exception]) -> list[Exception]:
    return [error for error in ends.values() if isinstance(error, Exception)]


def _trial(
    search: Search, label: str, number: int, point: Point, ends: dict[int, Run | Exception]
) -> Trial:
    runs = [run for _, run in sorted(ends.items()) if isinstance(run, Run)]
    seconds, metric = round(sum(run.seconds for run in runs), 3), search.first.metric
    for error in _errors(ends):
        is_ours = isinstance(error, TrainingError | InputError)
        reason = str(error) if is_ours else f"{type(error).__name__}: {error}"
        return Trial(label, number, point, None, seconds, reason, [])
    scores = [run.ap for run in runs]
    ap = _rounded(metric, metrics.mean(scores) or 0.0)
    each = [score and _rounded(metric, score) for score in scores]
    return Trial(label, number, point, ap, seconds, None, each)


def _rounded(metric: str, score: float) -> float:
    # An error may have any unit.
    return float(f"{score:.7g}") if metric in metrics.ERRORS else round(score, AP_DIGITS)


def _learner(search: Search, method: Method) -> Learner:
    settings = search.config.run.settings(method, **search.first.problem)
    return method.recipe(settings)
