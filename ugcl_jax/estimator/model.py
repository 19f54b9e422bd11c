"""A model that can be taught again and again, saved, and asked about raw data."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.labels import target_columns, with_numeric_labels
from ugcl_jax.data.limits import check_classes
from ugcl_jax.data.load import load
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.errors import InputError, listing, notify
from ugcl_jax.estimator import columns, lessons, outliers
from ugcl_jax.estimator.answers import Priors, Reader, check_requests, describe_target
from ugcl_jax.estimator.evaluation import evaluated
from ugcl_jax.estimator.predictions import Predictions
from ugcl_jax.estimator.saving import read_model, saveable_recipe, write_model
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.labels import Column
from ugcl_jax.methods.builtin import RECIPES
from ugcl_jax.methods.contract import Info, Learner, State, state_bytes
from ugcl_jax.methods.kept import kept_counts
from ugcl_jax.methods.labelling import PLAIN, Labelling, labelling_of
from ugcl_jax.methods.recipe import REPLACED_SETTINGS, warn_of_unread
from ugcl_jax.methods.settings import DEFAULT_METHOD, Settings
from ugcl_jax.methods.targets import CLASSES
from ugcl_jax.storage.architecture import architecture_of, parts_of
from ugcl_jax.storage.files import FORMAT
from ugcl_jax.validation import validated

Data: TypeAlias = Dataset | str | Path

NOT_TEACHABLE = {
    "joint": "it needs all the old data again",
    "gesn-joint": "it needs the vectors of all the old data again",
    "independent": "it must be told each item's task",
}


@dataclass(frozen=True, eq=False)
class Model:
    """A learner's state with all that it takes to read new data. It never changes in place.

    >>> from ugcl_jax import from_smiles
    >>> model = Model.create(from_smiles(["CCO", "CCCO", "CCN", "CCCN"], ["O", "O", "N", "N"]))
    >>> model = model.learn(from_smiles(["CCS", "CCCS"], ["S", "S"]))
    >>> model.predict(from_smiles(["CCCS", "CCO"])).labels.tolist()
    ['S', 'O']

    Data is a `Dataset`, a path or a catalogue name; `options` say how to read the latter two.

    Attributes:
        method: the name of the learner.
        settings: its settings, fixed by the first lesson.
        featuriser: how raw data becomes features, fixed by the first lesson.
        state: what the learner knows.
        taught: sorted (K, 2) hashes of each item taught, and of its label.
        lessons: what each lesson changed, in JSON values.
        architecture: the learner's parts with all their constants, in JSON values; None for
            those that the method has today.
        hashes_edges: whether edge kinds and features tell one taught graph from another.
    """

    method: str
    settings: Settings
    featuriser: dict[str, Any]
    state: State
    taught: np.ndarray
    lessons: tuple[dict[str, Any], ...] = ()
    architecture: dict[str, Any] | None = None
    hashes_edges: bool = False

    @classmethod
    def create(
        cls,
        data: Data,
        method: str = DEFAULT_METHOD,
        *,
        classes: Iterable[str] | None = None,
        seed: int = 0,
        options: ReadOptions | None = None,
        **settings: Any,
    ) -> "Model":
        """A model after its first lesson. With `regression=True`, labels are numbers.

        If the data has named targets, the model has an output for each, and can gain more.
        """
        if method in NOT_TEACHABLE:
            raise InputError(
                f"{method} cannot be taught in lessons, as {NOT_TEACHABLE[method]}; use ugcl run"
            )
        for role in REPLACED_SETTINGS.keys() & settings.keys():
            raise InputError(
                f"a model cannot save the code of a user's {role}; use make_learner, or install a "
                "recipe that builds it with an entry point"
            )
        recipe = saveable_recipe(method)
        dataset = data if isinstance(data, Dataset) else load(data, options)
        problem = {"scenario": dataset.scenario, "multi_target": bool(dataset.targets)}
        # Among named targets, each is numeric or not by itself.
        regression = bool(dataset.targets and settings.pop("regression", False))
        given = validated(recipe.settings_type, settings | problem)
        chosen = recipe.resolved(given)
        warn_of_unread(recipe.idle_keys(given), [method])
        state, nothing = recipe(chosen).init(seed), np.zeros((0, 2), np.uint64)
        model = cls(
            method,
            chosen,
            _as_json(dataset.featuriser),
            state,
            nothing,
            architecture=architecture_of(recipe.parts(chosen)),
            # A user's recipe does not show its parts, so they may read anything.
            hashes_edges=method not in RECIPES or recipe.reads_edge_features(chosen),
        )
        return model.learn(dataset, classes=classes, options=options, regression=regression)

    def learn(
        self,
        data: Data,
        *,
        classes: Iterable[str] | None = None,
        options: ReadOptions | None = None,
        regression: bool = False,
    ) -> "Model":
        """The model after one more lesson, of new classes or targets, known ones or both.

        What an earlier lesson taught is skipped, and so are labels outside `classes` and rows
        that the data marks for validation or test. `lessons[-1]` tells what changed. With
        `regression`, new targets are numbers even if their values look like classes.
        """
        options, earlier = options or ReadOptions(), columns.remembered(self.lessons)
        if regression and not (self.settings.multi_target or self.settings.regression):
            raise InputError("the model's label is a class; for regression, start a new model")
        dataset = self._read_labelled(data, options)
        columns.check_lesson(dataset, earlier)
        blank = int(np.sum(dataset.labels == ""))
        if dataset.presumed is not None and dataset.presumed.any() and self.state.classes:
            scores = self._scores(dataset.items().select(dataset.presumed))
            dataset = lessons.without_known_fields(
                dataset, CLASSES.decode(scores, self.state.classes)[0]
            )
        given = self._columns(dataset, options, regression)
        if not (dataset.targets or self.settings.regression):
            check_classes(dataset.labels, dataset.name, options)
        keys = lessons.item_keys(dataset, self.hashes_edges)
        selection = lessons.select(dataset, given, keys, self.taught, classes)
        selection.counts["recognised"] = int(np.sum(dataset.labels == "")) - blank
        selection.counts["unlabelled"] -= selection.counts["recognised"]
        state, info = self._taught(dataset, self._labelling.labels(selection.columns))
        known = self._labelling.outputs(self.state.classes)
        lesson = lessons.describe(dataset, selection, known, info)
        taught = np.unique(np.vstack([self.taught, selection.hashes]), axis=0)
        return replace(self, state=state, taught=taught, lessons=(*self.lessons, lesson))

    def predict(
        self,
        data: Data,
        *,
        options: ReadOptions | None = None,
        probabilities: bool = False,
        priors: Priors | None = None,
        novelty: bool = False,
        interval: float | None = None,
    ) -> Predictions:
        """A prediction for every item of `data`, whose labels are not looked at.

        Args:
            data: what to answer for.
            options: how to read it.
            probabilities: give that of every class.
            priors: take classes as "equal" in frequency, or as "observed" in the lessons. The
                default is "equal" for a plain label, and "observed" for named targets.
            novelty: say how unlike the taught items each one is, and name the nearest kept one.
            interval: give each number the range that holds this share of true values.
        """
        readers = self._readers()
        check_requests(readers, probabilities, priors, interval)
        if novelty and self.learner.novelty is None:
            raise InputError(
                f"this model of {self.method} cannot judge novelty; a new one of analytic can"
            )
        dataset = self._read(data, options)
        items = self._items(dataset)
        scores = self._scores(items)
        each = {
            name: reader.predictions(
                dataset, reader.logits(scores, priors), probabilities, interval
            )
            for name, reader in readers.items()
        }
        answers = each.get(PLAIN) or Predictions(
            dataset, items.unlabelled().labels, None, targets=each
        )
        if not novelty or self.learner.novelty is None:
            return answers
        shares, ids = self.learner.novelty(self.state, items) if len(items) else np.zeros((2, 0))
        return replace(answers, novelty=shares, nearest=ids)

    def evaluate(
        self, data: Data, *, options: ReadOptions | None = None, priors: Priors | None = None
    ) -> dict[str, Any]:
        """Scores on the labelled items of `data`; only on its test rows, if it marks any."""
        readers = self._readers()
        dataset = self._read_labelled(data, options or ReadOptions())
        if unknown := [name for name in dataset.targets if name not in readers]:
            notify(f"the model was not taught {listing(unknown)}, so that is not scored")
            dataset = replace(
                dataset, targets={n: c for n, c in dataset.targets.items() if n in readers}
            )
            columns.check_kind(dataset, columns.remembered(self.lessons), has_targets=True)
        given = self._columns(dataset, options or ReadOptions())
        check_requests({name: readers[name] for name in given} or readers, priors=priors)
        keys = lessons.item_keys(dataset, self.hashes_edges)

        def answer(chosen: np.ndarray) -> dict[str, np.ndarray]:
            scores = self._scores(self._items(dataset, chosen))
            return {name: readers[name].logits(scores, priors) for name in given}

        seen = {name: np.isin(lessons.target_keys(keys, name), self.taught[:, 0]) for name in given}
        return evaluated(dataset, given, readers, answer, seen)

    def describe(self) -> dict[str, Any]:
        """What the model is and what it was taught, in JSON values."""
        items = sum(lesson["learnt"] for lesson in self.lessons)
        if self.settings.multi_target:
            items = int(np.sum(self.taught[:, 1] == lessons.ANY_TARGET))
        readers = {name: reader for name, reader in self._readers().items() if name != PLAIN}
        return {
            "format": FORMAT,
            "method": self.method,
            "scenario": self.settings.scenario,
            "regression": self.settings.regression,
            "label": next(iter(columns.remembered(self.lessons).labels), None),
            "classes": lessons.class_totals(self.lessons),
            "targets": {
                name: describe_target(each, self.lessons) for name, each in readers.items()
            },
            "items": items,
            "stores_examples": self.learner.stores_examples,
            "keeps": kept_counts(self.state) if self.method in RECIPES else {},
            "views": lessons.latest(list(self.lessons), "views"),
            "estimate": lessons.latest(list(self.lessons), "estimate"),
            "state_bytes": state_bytes(self.state),
            "lessons": list(self.lessons),
            "settings": self.settings.model_dump(mode="json"),
            "architecture": self._architecture,
        }

    def save(self, folder: str | Path) -> None:
        """Write the model to `folder`, which then holds this model or the one before, whole."""
        settings = saveable_recipe(self.method).resolved(self.settings)
        resolved = {"settings": settings, "architecture": self._architecture}
        write_model(Path(folder), vars(self) | resolved)

    @classmethod
    def load(cls, folder: str | Path) -> "Model":
        """The model that `save` wrote. No code or pickle in the folder is ever run."""
        return cls(**read_model(Path(folder)))

    @cached_property
    def learner(self) -> Learner:
        """The method's functions; `learner.predict(state.model, graph)` can be jitted."""
        return saveable_recipe(self.method)(self.settings, **parts_of(self._architecture))

    @property
    def _architecture(self) -> dict[str, Any]:
        if self.architecture is not None:
            return self.architecture
        recipe = saveable_recipe(self.method)
        return architecture_of(recipe.parts(recipe.resolved(self.settings)))

    @property
    def _labelling(self) -> Labelling:
        return labelling_of(self.settings)

    def _readers(self) -> dict[str, Reader]:
        """By target, in the order in which the lessons named them."""
        outputs, readers = self._labelling.outputs(self.state.classes), {}
        extras = self.state.extras if isinstance(self.state.extras, dict) else {}
        checks, evened = extras.get("checks", {}), 1.0
        if not (self.settings.multi_target or extras.keys() & {"checks", "moments"}):
            # A softmax has learnt how common the classes are, but for what its loss has evened.
            evened = self.settings.class_balance * (self.method != "majority")
        for name in columns.remembered(self.lessons).targets or outputs:
            totals = lessons.class_totals(lessons.records_of(self.lessons, name))
            counts = np.array([totals.get(label, 1) for label in outputs[name].classes], float)
            readers[name] = Reader(name, outputs[name], counts, checks.get(name, {}), evened)
        return readers

    def _read_labelled(self, data: Data, options: ReadOptions) -> Dataset:
        earlier = columns.remembered(self.lessons)
        dataset = columns.under_known_names(self._read(data, options.following(earlier)), earlier)
        columns.check_kind(dataset, earlier, self.settings.multi_target)
        return with_numeric_labels(dataset, options.strict) if self.settings.regression else dataset

    def _columns(
        self, dataset: Dataset, options: ReadOptions, regression: bool = False
    ) -> dict[str, Column]:
        if not dataset.targets:
            return self._labelling.columns(dataset.labels)
        outputs = self._labelling.outputs(self.state.classes)
        known = {name: own.classes for name, own in outputs.items()}
        if regression and (classed := [name for name in dataset.targets if known.get(name)]):
            notify(f"--regression has no effect on {listing(classed)}, taught as classes before")
        return target_columns(dataset, options, regression, known)

    def _taught(self, dataset: Dataset, labels: np.ndarray) -> tuple[State, Info]:
        """The state after learning the items that have one of (K,) `labels`."""
        if not (labels != "").any():
            return self.state, Info()
        # A buffer of stored items has no use for ids, and would save them.
        ids = None if self.learner.novelty is None else lessons.distinct_ids(dataset)
        items = replace(dataset.items(), labels=labels, ids=ids).select(labels != "")
        outliers.warn_of_other_units(dataset, items, self.state.model)
        state, info = self.learner.learn(self.state, items)
        outliers.warn_of_outlying_cells(dataset, items, state.model)
        return state, info

    def _read(self, data: Data, options: ReadOptions | None) -> Dataset:
        dataset = data if isinstance(data, Dataset) else load(data, options, self.featuriser)
        dataset = dataset.adapted_to(self.featuriser)
        if dataset.scenario != self.settings.scenario:
            raise InputError(
                f"{dataset.name} is data for the scenario {dataset.scenario}, but the model is "
                f"for {self.settings.scenario}; give it data of the kind that it was taught"
            )
        if _as_json(dataset.featuriser) != self.featuriser:
            raise InputError(
                f"{dataset.name} has other features than the model was taught; "
                "build it with featuriser=model.featuriser"
            )
        return dataset

    def _items(self, dataset: Dataset, chosen: np.ndarray | None = None) -> Items:
        """The items to answer for, with a warning if their scale is not that of the lessons."""
        items = dataset.items() if chosen is None else dataset.items().select(chosen)
        if not outliers.warn_of_other_units(dataset, items, self.state.model):
            outliers.warn_of_outlying_cells(dataset, items, self.state.model)
        return items

    def _scores(self, items: Items) -> np.ndarray:
        if not len(items):
            return np.zeros((0, self._labelling.width(self.state.classes)))
        return np.asarray(self.learner.score(self.state, items.unlabelled()))


def _as_json(values: Any) -> dict[str, Any]:
    return json.loads(json.dumps(dict(values)))
