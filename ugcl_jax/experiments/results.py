"""The content of `results.json`: each method's runs and scores."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ugcl_jax import metrics
from ugcl_jax.methods.settings import SPEED_KEYS
from ugcl_jax.storage.migrations import effective_settings

RESULTS, REPORT, CHECKPOINT = "results.json", "report.html", "checkpoint.json"
RESULTS_FORMAT = 2
SCORES = (
    "ap",
    "af",
    "gap",
    "diagonal",
    "mean_ap",
    "pooled_accuracy",
    "task_il_ap",
    "task_il_af",
    "forecast",
    "anytime",
)
CLASS_SCORES = "precision", "recall", "f1", "support"
TWO_CLASSES = "two_classes"
"""The key of a run's precision-recall and calibration summary. Releases up to 0.2 wrote none."""
RECALLS, BINS = 100, 10
"""The sizes of that summary: the points of the curve, and the bins of probabilities."""


@dataclass(frozen=True)
class MethodRuns:
    """One method with one set of settings, on one protocol.

    Attributes:
        label: what tables call it.
        name: the name of its recipe.
        settings: the `[learner]` table with the method's own changes, and without `SPEED_KEYS`.
        effective: the resolved value of each key that it reads.
        uses_task_identity: whether it is given each item's task, and so cannot be ranked.
        file_checksum: of the file that defines a user's method.
        runs: one for each seed and fold, as in `results.json`.
        gap_to: the label of the method from which `gap` is measured; see `with_gaps`.
        edge_checksum: of the data's edge features, if it reads them.
        metric: the name of the protocol's metric.
    """

    label: str
    name: str
    settings: dict[str, Any]
    effective: dict[str, Any]
    uses_task_identity: bool
    file_checksum: str | None
    runs: list[dict[str, Any]]
    gap_to: str | None = None
    edge_checksum: str | None = None
    metric: str = ""

    @property
    def marked_label(self) -> str:
        """The label, with a warning if its scores are of the easier, task-incremental kind."""
        return self.label + " (uses task identity)" * self.uses_task_identity

    @property
    def state_bytes(self) -> int:
        """The largest state that a run ended with."""
        return max(run["state_bytes"] for run in self.runs)

    @property
    def merit(self) -> float:
        """Its AP as a number that is higher when better."""
        return metrics.merit(self.metric, self.mean("ap"))

    def by_place(self) -> dict[tuple[int, int], dict[str, Any]]:
        """The runs by seed and fold; the fold is 0 without folds."""
        return {(run["seed"], run["fold"] or 0): run for run in self.runs}

    def mean(self, key: str) -> float | None:
        """The mean over runs of one of `SCORES`, or of `seconds`."""
        return metrics.mean([run.get(key) for run in self.runs])

    def deviation(self, key: str) -> float | None:
        """The sample deviation that goes with `mean`."""
        return metrics.deviation([run.get(key) for run in self.runs])

    def scores(self) -> dict[str, float | None]:
        """The mean of each of `SCORES`, and its deviation under the same name with `_std`."""
        scores: dict[str, float | None] = {}
        for score in SCORES:
            scores |= {score: self.mean(score), f"{score}_std": self.deviation(score)}
        return scores

    def matrix(self) -> np.ndarray:
        """(T, T) the mean of a(t, j) over runs, and NaN where no run defines it."""
        matrices = np.ma.masked_invalid(np.array([run["matrix"] for run in self.runs], float))
        return matrices.mean(axis=0).filled(np.nan)

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """(T,) AP after each task, NaN where undefined, and its deviation, 0 where undefined."""
        stages = list(zip(*(metrics.curve(run["matrix"]) for run in self.runs), strict=True))
        means = np.array([metrics.mean(scores) for scores in stages], float)
        return means, np.array([metrics.deviation(scores) or 0 for scores in stages])

    def per_class(self) -> dict[str, dict[str, float | None]]:
        """Each class's scores after the last task, as means over the runs that have it."""
        tables = [run["per_class"] for run in self.runs]
        return {
            name: {
                key: metrics.mean([table[name][key] for table in tables if name in table])
                for key in CLASS_SCORES
            }
            for name in dict.fromkeys(name for table in tables for name in table)
        }

    def as_json(self) -> dict[str, Any]:
        """The method's entry in `results.json`."""
        return self.scores() | {
            "gap_to": self.gap_to,
            "uses_task_identity": self.uses_task_identity,
            "settings": self.effective,
            "file_checksum": self.file_checksum,
            "edge_checksum": self.edge_checksum,
            "per_class": self.per_class(),
            "runs": self.runs,
        }


def methods_of(results: dict[str, Any]) -> list[MethodRuns]:
    """The methods in the content of a `results.json`."""
    names = {entry["label"]: entry["name"] for entry in results["config"]["methods"]}
    methods = []
    for label, method in results["methods"].items():
        settings, effective = _settings_of(results["config"], label), method.get("settings")
        if effective is None:  # Release 0.1.0 did not record them.
            effective = effective_settings(names[label], results["protocol"]["scenario"], settings)
            # Its gem solved another problem, so those runs pool only with each other.
            effective = {"release": "0.1.0"} | effective if names[label] == "gem" else effective
        methods.append(
            MethodRuns(
                label=label,
                name=names[label],
                settings=settings,
                effective=effective,
                uses_task_identity=method["uses_task_identity"],
                file_checksum=method["file_checksum"],
                runs=method["runs"],
                edge_checksum=method.get("edge_checksum"),
                metric=results["protocol"]["metric"],
            )
        )
    return methods


def merge_protocols(protocols: list[dict[str, Any]]) -> dict[str, Any]:
    """The first seed's protocol, with the tasks and classes that any seed's names.

    Where seeds assign classes to tasks differently, `tasks` names none: each run has its `order`.
    """
    first = protocols[0]
    named = "classes_kept", "tasks_without_test_items", "classes_without_training_items"
    merged = first | {
        key: list(dict.fromkeys(name for each in protocols for name in each[key])) for key in named
    }
    dropped = {c: n for c, n in first["classes_dropped"].items() if c not in merged["classes_kept"]}
    is_alike = len({tuple(map(frozenset, each["tasks"])) for each in protocols}) == 1
    tasks = first["tasks"] if is_alike else [[] for _ in first["tasks"]]
    return merged | {"classes_dropped": dropped, "tasks": tasks}


def differing_keys(*tables: dict[str, Any]) -> list[str]:
    """The keys on which the tables do not all agree."""
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if any(t.get(key) != tables[0].get(key) for t in tables)]


def with_gaps(methods: list[MethodRuns]) -> list[MethodRuns]:
    """Give each run a `gap`: its AP minus that of joint training on the same seed and fold."""
    paired = []
    for method in methods:
        joint = _joint_for(method, methods)
        bounds = joint.by_place() if joint else {}
        runs = []
        for place, run in method.by_place().items():
            bound = bounds[place]["ap"] if place in bounds else None
            runs.append(run | {"gap": None if None in (bound, run["ap"]) else run["ap"] - bound})
        paired.append(replace(method, runs=runs, gap_to=joint.label if joint else None))
    return paired


def _settings_of(config: dict[str, Any], label: str) -> dict[str, Any]:
    """A method's settings in a config's TOML form, without the `SPEED_KEYS`."""
    entry = {method["label"]: method for method in config["methods"]}[label]
    settings = entry | config["learner"] | entry  # Its own keys lead, as they say most about it.
    return {key: settings[key] for key in settings if key not in ("name", "label", *SPEED_KEYS)}


def _joint_for(method: MethodRuns, methods: list[MethodRuns]) -> MethodRuns | None:
    """The joint method of the same family; among several, the one nearest in its settings."""
    if method.uses_task_identity:
        return None
    if method.name.startswith("gesn-"):
        readout = method.settings.get("readout")
        fit = [m for m in methods if (m.name, m.settings.get("readout")) == ("gesn-joint", readout)]
    else:
        fit = [m for m in methods if m.name == "joint"]

    def distance(joint: MethodRuns) -> tuple[bool, int]:
        # Tuning changes many keys, but none of them matters as much as another backbone.
        keys = differing_keys(joint.settings, method.settings)
        return "backbone" in keys, len(keys)

    return min(fit, key=distance, default=None)
