"""Find the `results.json` of finished runs, and check each before a report reads it."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ugcl_jax import metrics
from ugcl_jax.errors import InputError, notify
from ugcl_jax.experiments.results import BINS, CHECKPOINT, RECALLS, RESULTS, RESULTS_FORMAT

_Score = Annotated[float, Field(ge=-1e38, le=1e38)] | None
_Percentage = Annotated[float, Field(ge=-100.001, le=100.001)] | None
_Amount = Annotated[float, Field(ge=0, le=1e18)]
_Precision = Annotated[float, Field(ge=0, le=100.001)]
_Bins = Annotated[list[_Amount], Field(min_length=BINS, max_length=BINS)]


class _Table(BaseModel):
    """A part of `results.json`, with the keys that reports read. A later release may add others."""

    model_config = ConfigDict(strict=True)


class _ClassScores(_Table):
    precision: _Percentage
    recall: _Percentage
    f1: _Percentage
    support: _Amount


class _TwoClasses(_Table):
    positive: str
    average_precision: _Precision
    precision: Annotated[list[_Precision], Field(min_length=RECALLS, max_length=RECALLS)]
    items: _Bins
    positives: _Bins
    expected: _Bins

    @field_validator("items")
    @classmethod
    def _are_some(cls, items: list[float]) -> list[float]:
        if sum(items) < 1:
            raise ValueError("no item")
        return items


class _Run(_Table):
    seed: int
    fold: int | None
    order: list[list[str]] | None = None
    ap: _Score
    af: _Score
    diagonal: _Score
    mean_ap: _Score
    pooled_accuracy: _Score
    task_il_ap: _Score
    task_il_af: _Score
    matrix: list[list[_Score]]
    per_class: dict[str, _ClassScores]
    forecast: _Score = None
    anytime: _Score = None
    two_classes: _TwoClasses | None = None
    seconds: _Amount
    state_bytes: _Amount


class _Method(_Table):
    uses_task_identity: bool
    file_checksum: str | None
    settings: dict[str, Any] | None = None
    runs: Annotated[list[_Run], Field(min_length=1)]


class _Entry(_Table):
    name: str
    label: str


class _Config(_Table):
    methods: list[_Entry]
    stream: dict[str, Any]
    learner: dict[str, Any]


class _Features(_Table):
    count: int
    source: str


class _Split(_Table):
    rule: str
    train: int
    valid: int
    test: int


class _Protocol(_Table):
    data: str
    data_checksum: str
    scenario: Literal["graphs", "nodes", "nodes-in-graphs", "links"]
    features: _Features
    classes_kept: list[str]
    classes_dropped: dict[str, int]
    tasks: Annotated[list[list[str]], Field(min_length=1)]
    order: str | None = None
    split: _Split
    edge_mode: str | None
    metric: str
    score_on: str
    tasks_without_test_items: list[int]
    classes_without_training_items: list[str]


class _Environment(_Table):
    ugcl_jax: str
    jax: str
    system: str
    cpu_cores: int | None
    devices: list[str]
    peak_memory_bytes: _Amount | None


class _Results(_Table):
    config: _Config
    protocol: _Protocol
    environment: _Environment
    methods: Annotated[dict[str, _Method], Field(min_length=1)]


def read_results(folders: Iterable[str | Path]) -> dict[Path, dict[str, Any]]:
    """The content of `results.json` by run folder. A folder that is no run is searched for runs.

    Raises:
        InputError: a folder holds no finished run, or a `results.json` cannot be used.
    """
    found: dict[Path, Path] = {}
    for folder in map(Path, folders):
        if not folder.is_dir():
            raise InputError(f"{folder} is no folder; name one that ugcl run has written")
        runs = list(_runs_in(folder, set()))
        unfinished = [run for run in runs if not (run / RESULTS).exists()]
        advice = "wait for it, or resume it with the command that began it"
        if not runs:
            raise InputError(f"{folder} holds no run; name a folder that ugcl run has written")
        if unfinished == runs:
            raise InputError(f"the run in {runs[0]} is not finished; {advice}")
        for run in runs:
            if run in unfinished:
                notify(f"the run in {run} is not finished, and is left out; {advice}")
            else:
                found.setdefault(run.resolve(), run)
    return {run: _read(run / RESULTS) for run in found.values()}


def _runs_in(folder: Path, visited: set[Path]) -> Iterator[Path]:
    if folder.resolve() in visited:  # A link may lead back to a folder above it.
        return
    visited.add(folder.resolve())
    if (folder / RESULTS).exists() or (folder / CHECKPOINT).exists():
        yield folder
        return
    for below in sorted(folder.iterdir()):
        if below.is_dir() and not below.name.startswith("."):
            yield from _runs_in(below, visited)


def _read(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError):
        raise _damaged(path, "it is not JSON") from None
    if not isinstance(results, dict) or not isinstance(results.get("format"), int):
        raise InputError(f"{path} was not written by ugcl run; name only the folders of runs")
    if results["format"] > RESULTS_FORMAT:
        raise InputError(
            f"{path} has format {results['format']}, which is newer than this package's "
            f"{RESULTS_FORMAT}; upgrade ugcl-jax"
        )
    try:
        _Results.model_validate(results)
    except ValidationError as error:
        fault = error.errors()[0]
        state = "missing" if fault["type"] == "missing" else "wrong"
        raise _damaged(path, f"{'.'.join(map(str, fault['loc']))} is {state}") from None
    labels = {entry["label"] for entry in results["config"]["methods"]}
    tasks = len(results["protocol"]["tasks"])
    is_percentage = results["protocol"]["metric"] not in metrics.ERRORS
    for label, method in results["methods"].items():
        if label not in labels:
            raise _damaged(path, f"its config has no method {label}")
        for run in method["runs"]:
            if [len(row) for row in run["matrix"]] != [tasks] * tasks:
                raise _damaged(path, f"a matrix of {label} is not {tasks} by {tasks}")
            cells = [run["ap"], run["af"], *chain(*run["matrix"])]
            if is_percentage and max(abs(cell or 0) for cell in cells) > 101:
                raise _damaged(path, f"a score of {label} is over 100 per cent")
    if results["format"] == 1 and results["protocol"]["edge_mode"] == "growing":
        results["protocol"]["edge_mode"] = results["config"]["stream"]["edges"] = "growing-by-label"
    return results


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}; the command that wrote it writes it again")
