"""The default learner for documents, where a lesson is evidence only about the fields it labels.

A blank box may hold a field that a later lesson adds. So each field is solved from the lessons
that labelled it, as if there were no others. Fields with the same lessons form a group.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ugcl_jax.graphs.collection import BACKGROUND, Items, among
from ugcl_jax.methods.checks import of_classes
from ugcl_jax.methods.contract import LESSON, Info, Learner, Removal, State, additive_of
from ugcl_jax.methods.labelling import PLAIN
from ugcl_jax.methods.views.items.field_tallies import (
    OPEN,
    Boxes,
    Fields,
    FieldTallies,
    background_in,
    contents_of,
)
from ugcl_jax.methods.views.items.learner import ItemLearner, opened, pool_of
from ugcl_jax.methods.views.keeping import Encodings, Examples, cut
from ugcl_jax.models.params import Params, as_float32


class FieldLearner(ItemLearner):
    """`extras["fields"]` holds the parts of `FieldTallies`.

    Only `shown` and `closed` put boxes there, so a plain `learn` takes each label at its word.
    """

    def added(self, state: State, task: Items, pooled: np.ndarray) -> tuple[State, np.ndarray]:
        if state.model is not None:
            state = _with(state, self._tallies(state))
        return super().added(state, task, pooled)

    def shown(
        self, state: State, items: Items, is_new: np.ndarray, was_background: np.ndarray
    ) -> State:
        """Note K boxes of an open lesson, under their taught labels. The new have been `added`."""
        (vectors, hashes), before = self._as_taught(state, items.compact()), self._tallies(state)
        boxes = Boxes(items.labels, hashes, vectors)
        after = before.widened([OPEN], boxes.take(np.flatnonzero(~is_new)))
        after = after.added([OPEN], boxes.take(np.flatnonzero(is_new)))
        # A field that was background is still known to be none of its earlier lessons' fields.
        found = boxes.take(np.flatnonzero(was_background))
        earlier = found._replace(labels=np.full(len(found.labels), BACKGROUND, object))
        for fields, own in before.located(earlier):
            after = after.widened(fields, found.take(own))
        return _with(state, after)

    def closed(self, state: State, labels: Collection[str]) -> State:
        """The state once the open lesson is known to be about these `labels`."""
        before = self._tallies(state)
        if any(OPEN in own and {*labels} - {*own, BACKGROUND} for own in before.parts):
            state = opened(state)
            state.extras[LESSON] = {PLAIN: 0} | state.extras.get(LESSON, {})
        return _with(state, before.closed(labels).limited())

    def informed(self, state: State, other: State) -> State:
        """Before a merge, with what `other` knows of the boxes that both have."""
        tallies = self._tallies(state)
        for fields, part in self._tallies(other).parts.items():
            labels, hashes = zip(*contents_of(part).elements(), strict=True)
            boxes = Boxes(np.array(labels, object), np.array(hashes, np.uint64), {})
            for pool in filter(None, map(pool_of, (state, other))):
                rows = pool.rows(boxes.hashes)
                held = boxes.take(rows >= 0)._replace(vectors=cut(pool.encodings, rows[rows >= 0]))
                tallies = tallies.widened(fields, held)
        return _with(state, tallies)

    def removed(self, state: State, removal: Removal) -> State:
        vectors, hashes = self._leaving(state, removal)
        tallies = self._tallies(state).removed(Boxes(removal.labels, hashes, vectors))
        return super().removed(_with(state, tallies), removal)

    def merged(self, state: State, other: State) -> State:
        tallies = self._tallies(state).joined(self._tallies(other).parts)
        is_open = any(OPEN in fields for fields in tallies.parts)
        return super().merged(_with(state, tallies if is_open else tallies.limited()), other)

    def solved(self, state: State, task: Items | None) -> tuple[State, Info]:
        if LESSON not in state.extras:
            return state, {}
        (state, info), groups = super().solved(state, task), self._groups(state)
        model = {key: value for key, value in state.model.items() if key != "groups"}
        if not any(groups):
            return _compacted(replace(state, model=model)), info
        solved = [self._solved_group(state, *each) for each in sorted(groups.items())]
        model["groups"], checks = map(list, zip(*solved, strict=True))
        extras: dict[str, Any] = state.extras | {"checks": {PLAIN: {"groups": checks}}}
        # An estimate would count hidden fields as mistakes.
        return replace(state, model=model, extras=extras), info | {"estimate": {}}

    def _outputs(self, model: Params, encodings: Encodings) -> Any:
        """A field's logit is its lead over its own background, whose logit is 0."""
        if "groups" not in model:
            return super()._outputs(model, encodings)
        outputs = 0
        for group in model["groups"]:
            logits = super()._outputs(model | {"targets": {PLAIN: group}}, encodings)
            outputs += logits @ group["leads"]
        return outputs

    def _tallies(self, state: State) -> FieldTallies:
        parts = {
            fields: replace(part, extras={"shared": state.extras.get("shared")} | part.extras)
            for fields, part in state.extras.get("fields", {}).items()
        }
        return FieldTallies(self._tallier(state), parts)

    def _groups(self, state: State) -> dict[tuple[Fields, ...], list[str]]:
        """The fields, by the parts that they do without. One left with no background takes all."""
        tallies, groups = self._tallies(state), dict[tuple[Fields, ...], list[str]]()
        for field in (name for name in state.classes if name != BACKGROUND):
            silent = tallies.silent_on(field)
            lost = sum(background_in(tallies.parts[each]) for each in silent)
            groups.setdefault(silent if lost < background_in(state) else (), []).append(field)
        return groups

    def _solved_group(
        self, whole: State, silent: tuple[Fields, ...], fields: list[str]
    ) -> tuple[Params, dict[str, np.ndarray]]:
        """A target's part with the (C', C) `leads` from its classes to the model's, and a check."""
        tallies, state, part = self._tallies(whole), whole, whole.model["targets"][PLAIN]
        for each in silent:
            state = tallies.tallier.merged(state, tallies.parts[each], -1)
        if silent:
            state, pool = tallies.tallier.pruned(state), pool_of(whole)
            assert pool is not None
            held = pool, Examples.of(state.extras["targets"][PLAIN]), dict[str, Any]()
            # With nothing kept, the choices stay those that were made for all the boxes.
            outputs, share = self._labelling.outputs(state.classes)[PLAIN], min(len(pool.hashes), 1)
            part = self._solved(state.extras, state.model, PLAIN, outputs, held, share)[0]
        own, classes = np.array(state.classes, object)[:, None], np.array(whole.classes, object)
        leads = ((own == classes) * 1.0 - (own == BACKGROUND)) * among(classes, fields)
        columns, rows = (
            np.array([each.classes.index(name) for name in (*fields, BACKGROUND)])
            for each in (whole, state)
        )
        check = {"columns": columns, "counts": state.extras["targets"][PLAIN]["counts"][rows]}
        check |= of_classes(state.extras["checks"].get(PLAIN, {}), rows)
        return part | as_float32(leads=leads), check


def field_learner_of(learner: Learner) -> FieldLearner | None:
    additive = additive_of(learner)
    return additive if isinstance(additive, FieldLearner) else None


def _compacted(state: State) -> State:
    """A part that holds every box goes without its scatter matrices, which are the state's."""
    for fields, part in state.extras.get("fields", {}).items():
        if contents_of(part).total() == state.extras["targets"][PLAIN]["counts"].sum():
            rest = replace(part, extras={k: v for k, v in part.extras.items() if k != "shared"})
            return replace(state, extras=state.extras | {"fields": {fields: rest}})
    return state


def _with(state: State, tallies: FieldTallies) -> State:
    extras = {key: value for key, value in state.extras.items() if key != "fields"}
    if tallies.parts:
        extras["fields"] = dict(tallies.parts)
    return replace(state, extras=extras)
