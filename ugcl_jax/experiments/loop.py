"""The one task loop. Runs that share their programs go through it in parallel."""

import time
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ugcl_jax import metrics
from ugcl_jax.data.streams.making import make_stream
from ugcl_jax.data.streams.stream import Stream
from ugcl_jax.errors import InputError, TrainingError
from ugcl_jax.experiments.online import Learnt, learn_online
from ugcl_jax.experiments.scoring import Detection, score_stage
from ugcl_jax.methods.contract import Info, Learner, State
from ugcl_jax.methods.gradient.jobs import run_jobs
from ugcl_jax.methods.gradient.learner import GradientMethod, Workload, method_of
from ugcl_jax.methods.gradient.planning import Plan
from ugcl_jax.models.checks import check_signature
from ugcl_jax.runtime import make_room_to_compile


@dataclass(frozen=True, eq=False)
class Run:
    """One learner's run through one stream, up to the latest finished task.

    Attributes:
        state: the learner's state after the latest task.
        matrix: row t has each task's score after task t; None for later tasks.
        log: what the learner reported of each task.
        seconds: the time spent on learning and scoring.
        task_il_matrix: like `matrix`, but each item chooses among its own task's classes only.
        pooled: `accuracy` and `per_class` over all scored items, after the latest task.
        forecasts: with `task_by`, the score on each task after the first, before training on it.
        anytime_curve: in an online stream, AP on the tasks so far at each point where it is scored.

    Internal:
        progress: in an online stream that is under way, what the learner resumes from.
        scoring: how `run_stream` has scored it, and on which items, for `compare`.
    """

    state: State
    matrix: tuple[list[float | None], ...] = ()
    log: tuple[Info, ...] = ()
    seconds: float = 0.0
    task_il_matrix: tuple[list[float | None], ...] = ()
    pooled: dict[str, Any] = field(default_factory=dict)
    forecasts: tuple[float | None, ...] = ()
    anytime_curve: tuple[float | None, ...] = ()
    progress: Any = field(default=None, repr=False, kw_only=True)
    scoring: dict[str, Any] = field(default_factory=dict, kw_only=True)

    @property
    def ap(self) -> float | None:
        """Average performance: the mean score on all tasks after the last."""
        return metrics.average_performance(self.matrix)

    @property
    def anytime(self) -> float | None:
        """The mean of `anytime_curve`."""
        return metrics.mean(self.anytime_curve)

    @property
    def forecast(self) -> float | None:
        """The mean of `forecasts`."""
        return metrics.mean(self.forecasts)

    @property
    def af(self) -> float | None:
        """Average forgetting; negative means that scores fell."""
        return metrics.average_forgetting(self.matrix)


class Entry(NamedTuple):
    """A run so far, with the learner and the stream that continue it."""

    learner: Learner
    stream: Stream
    run: Run
    detection: Detection | None = None


def run_stream(
    learner: Learner, stream: Stream, seed: int = 0, *, callback: Callable[[Run], Any] | None = None
) -> Run:
    """Train and score a fresh learner on each task in turn, calling `callback(run)` after each.

    >>> chains = ["C" * length + end for end in ("O", "N", "S", "F") for length in range(1, 11)]
    >>> stream = make_stream(from_smiles(chains, [chain[-1] for chain in chains]))
    >>> run = run_stream(make_learner("majority"), stream)
    >>> run.matrix, run.ap
    (([50.0, None], [50.0, 0.0]), 25.0)
    """
    if callback is not None:
        check_signature("callback", callback, "run")
    scoring = {
        "metric": stream.metric,
        "uses_task_identity": learner.uses_task_identity,
        "items": zlib.crc32((stream.parts == stream.options.score_on).tobytes()),
    }
    run = Run(learner.init(seed))
    for later in run_tasks(learner, stream, run):
        run = replace(later, scoring=scoring)
        if callback is not None:
            callback(run)
    return run


def run_tasks(learner: Learner, stream: Stream, run: Run) -> Iterator[Run]:
    """Learn and score the tasks that `run` has not reached, yielding it after each."""
    (group,) = in_groups([Entry(learner, stream, run)])
    for later in run_group(group):
        if isinstance(later[0], Exception):
            raise later[0]
        yield later[0]


def in_groups(entries: Sequence[Entry], done: Collection[int] = ()) -> Iterator[dict[int, Entry]]:
    """The entries that are not `done`, by number, in groups that train at once.

    Their learners pad to sizes that are planned for whole streams. Where runs share a plan, those
    that are done count too, so that a resumed run rounds as an unbroken one does.
    """
    methods = [_planner(entry) for entry in entries]
    programs = [m.program if m and m.shares_plans else number for number, m in enumerate(methods)]
    waiting = [number for number in range(len(entries)) if number not in done]
    plans: dict[Hashable, Plan] = {}
    of_seed_0: dict[Hashable, Plan] = {}
    while waiting:
        program, start = programs[waiting[0]], time.perf_counter()
        if program not in plans:
            sharing = [e for e, key in zip(entries, programs, strict=True) if key == program]
            plans[program] = _plan(sharing, of_seed_0)
        numbers = [number for number in waiting if programs[number] == program]
        numbers, group = numbers[: plans[program].group_size], {}
        share = (time.perf_counter() - start) / len(numbers)
        for number in numbers:
            (learner, _, run, _), method = entries[number], methods[number]
            learner = learner if method is None else method.with_plan(plans[program]).learner()
            run = replace(run, seconds=run.seconds + share)
            group[number] = entries[number]._replace(learner=learner, run=run)
            waiting.remove(number)
        yield group


def run_group(group: dict[int, Entry]) -> Iterator[dict[int, Run | Exception]]:
    """Run a group task by task, and yield each of its runs after each task.

    A run that fails yields its error once, and the others go on. The time is shared equally.
    """
    online = {
        number: learn_online(learner, stream, run.state.seed, len(run.matrix), run.progress)
        for number, (learner, stream, run, _) in group.items()
        if stream.options.online
    }
    while group := {n: e for n, e in group.items() if len(e.run.matrix) < len(e.stream)}:
        make_room_to_compile()
        start = time.perf_counter()
        learnt = {n: _attempt(next, online[n]) for n in group} if online else _learn(group)
        runs = {n: _attempt(_score, entry, learnt[n]) for n, entry in group.items()}
        seconds = (time.perf_counter() - start) / len(group)
        for number, run in runs.items():
            if isinstance(run, Run):
                log = *run.log[:-1], run.log[-1] | {"seconds": round(seconds, 3)}
                runs[number] = replace(run, log=log, seconds=run.seconds + seconds)
            elif isinstance(run, TrainingError):
                runs[number] = TrainingError(f"task {len(group[number].run.matrix) + 1}: {run}")
        yield runs
        group = {n: group[n]._replace(run=run) for n, run in runs.items() if isinstance(run, Run)}


def _planner(entry: Entry) -> GradientMethod | None:
    """An online run plans its own shapes, and trains alone."""
    return None if entry.stream.options.online else method_of(entry.learner)


def _plan(entries: list[Entry], of_seed_0: dict[Hashable, Plan]) -> Plan:
    """One plan for all `entries`. A run that plans alone tries the buckets of seed 0 first.

    So seeds share their programs, and yet none depends on which others are run. `of_seed_0` caches
    that seed's plans, by method and dataset.
    """

    def workload(stream: Stream, seed: int) -> Workload:
        tasks = map(stream.task, range(len(stream)))
        return Workload(seed, tasks, stream.scored(len(stream) - 1)[0])

    _, stream, run, _ = entries[0]
    if (method := _planner(entries[0])) is None:
        return Plan()
    key, seed = (method, id(stream.dataset)), run.state.seed
    # A task that does not suit the learner is refused when its turn comes.
    with suppress(InputError):
        # In one large graph, planning takes about as long as compiling.
        if seed and not method.shares_plans and stream.dataset.scenario != "nodes":
            if key not in of_seed_0:
                pilot = workload(make_stream(stream.dataset, stream.options), 0)
                of_seed_0[key] = method.plan_for([(method, pilot)])
            method = method.with_plan(of_seed_0[key])
    with suppress(InputError):
        runs = [(e.learner.method, workload(e.stream, e.run.state.seed)) for e in entries]
        plan = method.plan_for(runs)
        if seed == 0 and stream.options.folds is None:
            of_seed_0[key] = plan
        return plan
    return Plan()


def _learn(group: dict[int, Entry]) -> dict[int, Any]:
    """Each entry's state and info after its next task, or else its error."""
    tasks = {n: (e.run.state, e.stream.task(len(e.run.matrix))) for n, e in group.items()}
    if len(group) == 1:
        return {n: _attempt(entry.learner.learn, *tasks[n]) for n, entry in group.items()}
    learnt = {n: _attempt(entry.learner.method.start, *tasks[n]) for n, entry in group.items()}
    started = {n: pair for n, pair in learnt.items() if not isinstance(pair, Exception)}
    outcomes = run_jobs([job for job, _ in started.values()])
    for (number, (_, finish)), outcome in zip(started.items(), outcomes, strict=True):
        learnt[number] = _attempt(finish, outcome)
    return learnt


def _score(entry: Entry, learnt: tuple[Any, ...]) -> Run:
    """The entry's run, extended by the task that it has just learnt."""
    learner, stream, run, detection = entry
    state, info, progress, anytime = Learnt(*learnt)
    scores = score_stage(learner, state, stream, len(run.matrix), detection)
    return Run(
        state,
        (*run.matrix, scores.row),
        (*run.log, info),
        run.seconds,
        (*run.task_il_matrix, scores.task_il_row),
        scores.pooled,
        forecasts=(*run.forecasts, *scores.forecasts),
        anytime_curve=(*run.anytime_curve, *anytime),
        progress=progress,
    )


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, or else the error that it raises or that is among the arguments."""
    if errors := [each for each in arguments if isinstance(each, Exception)]:
        return errors[0]
    try:
        return function(*arguments)
    except Exception as error:  # A user's method may raise anything, and the caller decides.
        return error
