"""Groups runs by protocol, pools the seeds of equal configs, and pairs methods."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from scipy.special import stdtrit

from ugcl_jax import metrics
from ugcl_jax.errors import notify
from ugcl_jax.experiments.formatting import format_settings
from ugcl_jax.experiments.results import (
    MethodRuns,
    differing_keys,
    merge_protocols,
    methods_of,
    with_gaps,
)
from ugcl_jax.experiments.saved_results import read_results
from ugcl_jax.storage.migrations import ADDED_SETTINGS

CONFIDENCE = 0.95
MOST_KEYS_IN_A_NAME = 3
STREAM_KEYS = "order", "task_by", "online", "shots", "per_class"
"""Runs pool only if these keys of `[stream]` are equal."""
TASK_KEYS = "classes", "min_class_size", "first_classes", "task_sizes"
"""With a seed, these decide the tasks of a shuffled stream."""


class Difference(NamedTuple):
    """A method's AP minus another's, as a mean over the seeds and folds that both ran.

    Attributes:
        low: with `high`, Student's t interval for that mean.
        pairs: how many runs they share.
    """

    mean: float
    low: float
    high: float
    pairs: int


@dataclass(frozen=True)
class Comparison:
    """The methods that ran under one protocol, and so can be ranked together.

    Attributes:
        title: the data's name, with what tells it from other protocols on data of that name.
        protocol: as in `results.json`.
        methods: by label, the best AP first; those that use task identity come last.
        environments: as in `results.json`, by run folder.
        against: the label of the method that others are paired with; by default the best.
    """

    title: str
    protocol: dict[str, Any]
    methods: dict[str, MethodRuns]
    environments: dict[Path, dict[str, Any]]
    against: str | None = None

    @property
    def reference(self) -> MethodRuns:
        """The method named by `against`, or else the best that has several runs."""
        best = min(self.methods.values(), key=lambda method: len(method.runs) < 2)
        return self.methods.get(self.against or "", best)

    def differences(self) -> dict[str, Difference]:
        """By label, each other method's AP minus the `reference`'s, where they can be paired."""
        reference = self.reference
        found = {label: paired_difference(m, reference) for label, m in self.methods.items()}
        return {label: difference for label, difference in found.items() if difference}

    def rank(self, method: MethodRuns) -> int | None:
        """Its place by AP, from 1. Equal scores share a place, and task identity gets none."""
        if method.mean("ap") is None or method.uses_task_identity:
            return None
        merits = (m.merit for m in self.methods.values() if not m.uses_task_identity)
        return 1 + sum(other > method.merit + 1e-9 * abs(method.merit) for other in merits)


def read_comparisons(folders: Iterable[str | Path]) -> list[Comparison]:
    """A comparison for each protocol among the runs in `folders`, or below them."""
    return comparisons_of(read_results(folders))


def comparisons_of(runs: Mapping[Path, dict[str, Any]]) -> list[Comparison]:
    """A comparison for each protocol, from the content of `results.json` by run folder."""
    groups = _group_by_facts((_protocol_facts(results), folder) for folder, results in runs.items())
    names = [runs[folders[0]]["protocol"]["data"] for _, folders in groups]
    titles = _distinct_names(names, [facts for facts, _ in groups])
    return [
        _comparison(title, {folder: runs[folder] for folder in folders})
        for title, (_, folders) in zip(titles, groups, strict=True)
    ]


def sort_by_ap(methods: Iterable[MethodRuns]) -> dict[str, MethodRuns]:
    """The methods by label, in the order of `Comparison.methods`."""
    return {m.label: m for m in sorted(methods, key=lambda m: (m.uses_task_identity, -m.merit))}


def paired_difference(method: MethodRuns, reference: MethodRuns) -> Difference | None:
    """The mean difference in AP over shared runs, with its confidence interval.

    It is None for the reference itself, under two shared runs, or if only one uses task identity.
    """
    if method is reference or method.uses_task_identity != reference.uses_task_identity:
        return None
    ours, theirs = (
        {place: run["ap"] for place, run in each.by_place().items() if run["ap"] is not None}
        for each in (method, reference)
    )
    gaps = [ours[place] - theirs[place] for place in ours if place in theirs]
    mean, deviation = metrics.mean(gaps), metrics.deviation(gaps)
    if mean is None or deviation is None:
        return None
    margin = deviation / len(gaps) ** 0.5 * float(stdtrit(len(gaps) - 1, (1 + CONFIDENCE) / 2))
    return Difference(mean, mean - margin, mean + margin, len(gaps))


def _comparison(title: str, runs: dict[Path, dict[str, Any]]) -> Comparison:
    groups = _group_by_facts(
        (_method_facts(method), (folder, method))
        for folder, results in runs.items()
        for method in methods_of(results)
    )
    methods = []
    for _, members in groups:
        pooled = _pool_runs(members)
        # Where one config lists equal methods under two labels, each label keeps its row.
        methods += [replace(m, runs=pooled) for folder, m in members if folder == members[0][0]]
    labels = _distinct_names([m.label for m in methods], [_method_facts(m) for m in methods])
    methods = with_gaps([replace(m, label=new) for m, new in zip(methods, labels, strict=True)])
    protocols = [results["protocol"] for results in runs.values()]
    environments = {folder: results["environment"] for folder, results in runs.items()}
    return Comparison(title, merge_protocols(protocols), sort_by_ap(methods), environments)


def _protocol_facts(results: dict[str, Any]) -> dict[str, Any]:
    """All that makes two protocols differ: not the data's name, nor what a seed decides."""
    protocol, rule = results["protocol"], results["protocol"]["split"]["rule"]
    facts = {key: protocol[key] for key in ("score_on", "metric", "edge_mode", "scenario")}
    stream = results["config"]["stream"]
    stream = stream | {"order": stream.get("order", "given")}
    facts |= {key: stream.get(key) for key in STREAM_KEYS}
    task_rule = [stream.get(key) for key in TASK_KEYS]
    # A seeded rule spells out its shares, but the data's own split may have given some away.
    given_away = None if "seeded" in rule else stream.get("valid_share")
    return facts | {
        "split": rule,
        "valid_share": given_away or None,
        "tasks": len(protocol["tasks"]),
        "features": protocol["features"]["count"],
        "data": protocol["data_checksum"],
        "classes": task_rule if stream["order"] == "shuffled" else protocol["tasks"],
    }


def _method_facts(method: MethodRuns) -> dict[str, Any]:
    """All that makes two methods differ. A user's file counts by its content, not its path."""
    name = method.name.rpartition(":")[2]
    given = {key: value for key, value in method.effective.items() if value is not None}
    # A run from before a key was added ran as if it had this value.
    given |= {key: value for key, value in ADDED_SETTINGS.items() if key not in given}
    return {"name": name, "file": method.file_checksum, "edges": method.edge_checksum} | given


def _pool_runs(members: list[tuple[Path, MethodRuns]]) -> list[dict[str, Any]]:
    """One run for each seed and fold: the first that was read."""
    kept: dict[tuple[int, int], tuple[Path, dict[str, Any]]] = {}
    for folder, method in members:
        for place, run in method.by_place().items():
            source, first = kept.setdefault(place, (folder, run))
            if first["ap"] != run["ap"]:
                notify(
                    f"{source} and {folder} give {method.label} different scores on the same "
                    "seed; those of the first are used"
                )
    return [kept[place][1] for place in sorted(kept)]


def _group_by_facts(
    pairs: Iterable[tuple[dict[str, Any], Any]],
) -> list[tuple[dict[str, Any], list[Any]]]:
    """Group values by equal facts, in order of appearance. Facts compare by `==`, so 1 is 1.0."""
    groups: list[tuple[dict[str, Any], list[Any]]] = []
    for facts, value in pairs:
        for known, values in groups:
            if known == facts:
                values.append(value)
                break
        else:
            groups.append((facts, [value]))
    return groups


def _distinct_names(names: list[str], facts: list[dict[str, Any]]) -> list[str]:
    """Make names distinct, by adding the facts in which namesakes differ, or else a number."""
    distinct: list[str] = []
    for name, its_facts in zip(names, facts, strict=True):
        namesakes = [other for n, other in zip(names, facts, strict=True) if n == name]
        differing = set(differing_keys(*namesakes)) - {"classes"}
        keys = [key for key in dict.fromkeys(chain(its_facts, *namesakes)) if key in differing]
        shown = {key: _short(key, its_facts.get(key)) for key in keys[:MOST_KEYS_IN_A_NAME]}
        hints = format_settings(shown)
        full = f"{name} ({hints}{', ...' * (len(keys) > MOST_KEYS_IN_A_NAME)})" if keys else name
        numbered = chain([full], (f"{full} #{number}" for number in count(2)))
        distinct.append(next(each for each in numbered if each not in distinct))
    return distinct


def _short(key: str, value: Any) -> Any:
    is_checksum = key in ("data", "file", "edges") and value is not None
    return value[:8] if is_checksum else value
