"""A model that can be taught again and again, saved, and asked about raw data."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.limits import check_classes
from ugcl_jax.data.load import load
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.streams.stream import natural_order
from ugcl_jax.errors import InputError
from ugcl_jax.estimator import lessons, outliers
from ugcl_jax.estimator.evaluation import scored_items
from ugcl_jax.estimator.predictions import Predictions
from ugcl_jax.estimator.saving import read_model, saveable_recipe, write_model
from ugcl_jax.graphs.collection import Items
from ugcl_jax.methods.builtin import RECIPES
from ugcl_jax.methods.contract import Info, Learner, State, state_bytes
from ugcl_jax.methods.kept import kept_counts
from ugcl_jax.methods.recipe import REPLACED_SETTINGS, warn_of_unread
from ugcl_jax.methods.settings import DEFAULT_METHOD, Settings
from ugcl_jax.methods.targets import Target, target_of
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
        """A model after its first lesson. With `regression=True`, labels are numeric targets."""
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
        given = validated(recipe.settings_type, settings | {"scenario": dataset.scenario})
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
        return model.learn(dataset, classes=classes, options=options)

    def learn(
        self,
        data: Data,
        *,
        classes: Iterable[str] | None = None,
        options: ReadOptions | None = None,
    ) -> "Model":
        """The model after one more lesson, of new classes, known ones or both.

        What an earlier lesson taught is skipped, and so are labels outside `classes` and rows
        that the data marks for validation or test. `lessons[-1]` tells what changed.
        """
        dataset = self._read_labelled(data, options)
        if not self._target.is_numeric:
            check_classes(dataset.labels, dataset.name, options or ReadOptions())
        blank = int(np.sum(dataset.labels == ""))
        if dataset.presumed is not None and dataset.presumed.any() and self.state.classes:
            guesses = self._answers(dataset.items().select(dataset.presumed))[0]
            dataset = lessons.without_known_fields(dataset, guesses)
        keys = lessons.item_keys(dataset, self.hashes_edges)
        chosen, hashes, counts = lessons.select(dataset, keys, self.taught, classes)
        counts["recognised"] = int(np.sum(dataset.labels == "")) - blank
        counts["unlabelled"] -= counts["recognised"]
        state, info = self.state, Info()
        if chosen.any():
            items = dataset.items().select(chosen)
            outliers.warn_of_other_units(dataset, items, state.model)
            state, info = self.learner.learn(state, items)
            outliers.warn_of_outlying_cells(dataset, items, state.model)
        labels = () if self._target.is_numeric else dataset.labels[chosen]
        lesson = lessons.describe(dataset, labels, self.state.classes, counts, info)
        taught = np.unique(np.vstack([self.taught, hashes[chosen]]), axis=0)
        return replace(self, state=state, taught=taught, lessons=(*self.lessons, lesson))

    def predict(self, data: Data, *, options: ReadOptions | None = None) -> Predictions:
        """A prediction for every item of `data`, whose labels are not looked at."""
        dataset = self._read(data, options)
        return Predictions(dataset, *self._answers(self._items(dataset)))

    def evaluate(self, data: Data, *, options: ReadOptions | None = None) -> dict[str, Any]:
        """Scores on the labelled items of `data`; only on its test rows, if it marks any."""
        dataset, classes = self._read_labelled(data, options), self.state.classes
        chosen, counts = scored_items(dataset, self._target, classes)
        truth, answers = dataset.labels[chosen], self._answers(self._items(dataset, chosen))[0]
        scores = self._target.scores(truth, answers, tuple(natural_order(classes)))
        taught = np.isin(lessons.item_keys(dataset, self.hashes_edges)[chosen], self.taught[:, 0])
        return scores | counts | {"taught": int(taught.sum())}

    def describe(self) -> dict[str, Any]:
        """What the model is and what it was taught, in JSON values."""
        return {
            "format": FORMAT,
            "method": self.method,
            "scenario": self.settings.scenario,
            "regression": self.settings.regression,
            "classes": lessons.class_totals(self.lessons),
            "items": sum(lesson["learnt"] for lesson in self.lessons),
            "stores_examples": self.learner.stores_examples,
            "keeps": kept_counts(self.state) if self.method in RECIPES else {},
            "views": next((each["views"] for each in self.lessons[::-1] if "views" in each), {}),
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
    def _target(self) -> Target:
        return target_of(self.settings)

    def _read_labelled(self, data: Data, options: ReadOptions | None) -> Dataset:
        dataset = self._read(data, options)
        return lessons.with_numeric_labels(dataset) if self._target.is_numeric else dataset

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

    def _answers(self, items: Items) -> tuple[np.ndarray, np.ndarray | None]:
        """(K,) labels with their confidence, or numbers without one."""
        scores = np.zeros((0, max(len(self.state.classes), 1)))
        if len(items):
            scores = self.learner.score(self.state, items.unlabelled())
        return self._target.decode(scores, self.state.classes)


def _as_json(values: Any) -> dict[str, Any]:
    return json.loads(json.dumps(dict(values)))
