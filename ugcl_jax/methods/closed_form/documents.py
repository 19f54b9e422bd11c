"""The learner for documents, where an update is annotated only for the fields that it labels.

A blank box may hold a field that a later update adds. So each field is solved from the updates
that labelled it, as if there were no others. Fields with the same updates form a group.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.errors import listing, notify
from ugcl_jax.exact.coreset import Features, positions, take
from ugcl_jax.exact.ensemble import PLAIN, Ensemble, EnsembleState, Statistics
from ugcl_jax.exact.fitting import TargetParams
from ugcl_jax.graphs.collection import BACKGROUND, Items
from ugcl_jax.methods.closed_form.calibration import Check, check_target, select_classes
from ugcl_jax.methods.closed_form.graph_views import NodeInGraphViews
from ugcl_jax.methods.closed_form.learner import Chunk, ExactLearner
from ugcl_jax.methods.closed_form.solving import Solver
from ugcl_jax.methods.closed_form.state import Fields, Labels, Part, is_matched, with_extras
from ugcl_jax.methods.contract import Info, State
from ugcl_jax.models.params import Params

OPEN = ""
"""Stands for the fields of an update until all its chunks have been read."""

MOST_PARTS = 8
"""The number of parts is bounded, since each has a scatter matrix."""


class DocumentLearner(ExactLearner):
    """Also keeps the statistics of text boxes in parts, by the fields they were annotated for.

    Only `record_boxes` puts boxes there, so a plain `learn` takes each label at its word.
    """

    def has_fields(self, state: State) -> bool:
        """Whether it keeps this state's boxes apart. That takes one plain label of classes."""
        is_plain = not (self.settings.multi_target or self.settings.regression)
        return is_plain and isinstance(self.views(state.model), NodeInGraphViews)

    def record_boxes(self, state: State, items: Items, is_new: Any, was_background: Any) -> State:
        """Put K boxes into the open update, under the labels that they were trained with.

        Those that (K,) `is_new` marks have just been added. `was_background` marks those that have
        just become a field.
        """
        boxes, parts = self._boxes(state, items), _Parts.of(self.ensemble(state), state)
        after = parts.widen([OPEN], boxes.take(~is_new)).add([OPEN], boxes.take(is_new))
        # A field that was background is still known to be none of its earlier updates' fields.
        found = boxes.take(was_background)
        blank = np.full(len(found.labels.codes), float(parts.background))
        for fields, rows in parts.locate(found.labels._replace(codes=blank)):
            after = after.widen(fields, found.take(rows))
        return with_extras(state, parts=after.parts)

    def close_update(self, state: State, labels: Collection[str], is_complete: bool) -> State:
        """Close the open update, which was annotated for the fields among its `labels`.

        One that spells out its background `is_complete`: its boxes count for every field.
        """
        parts = state.extras.parts
        still_open = (fields for fields in parts if OPEN in fields)
        if any((is_complete and len(f) > 1) or {*labels} - {*f, BACKGROUND} for f in still_open):
            state = replace(state, extras=state.extras.mark_changed({PLAIN: 0}))
        result = _Parts(self.ensemble(state), state.classes, {})
        for fields, part in parts.items():
            # Without background, an update hides no field.
            if not (is_complete and OPEN in fields) and (fields != (OPEN,) or BACKGROUND in labels):
                known = {*fields, *labels} - {OPEN, BACKGROUND} if OPEN in fields else fields
                result = result.join({tuple(known): part} if known else {})
        return with_extras(state, parts=result.limit().parts)

    def share_fields(self, state: State, other: State) -> State:
        """Before a merge, let the boxes that both have count for the `other`'s fields too."""
        aligned, other = self._align(state, other)
        parts = _Parts.of(self.ensemble(aligned), aligned)
        for fields, (_, labels) in other.extras.parts.items():
            for coreset in (aligned.extras.coreset, other.extras.coreset):
                rows = positions(coreset.keys, labels.hashes)
                kept = _Boxes(labels.take(rows >= 0), take(coreset.features, rows[rows >= 0]))
                parts = parts.widen(fields, kept)
        return self._reindex(with_extras(aligned, parts=parts.parts), state.classes)

    def add_afresh(self, state: State, task: Items, encoder: Params) -> tuple[State, np.ndarray]:
        after, hashes = super().add_afresh(state, task, encoder)
        if not state.extras.parts:
            return after, hashes
        features, order = self._boxes(after, task).features, np.argsort(hashes)
        parts = _Parts.of(self.ensemble(after), after)
        for fields, (_, labels) in state.extras.parts.items():
            rows = order[positions(hashes[order], labels.hashes)]
            parts = parts.add(fields, _Boxes(labels, take(features, rows)))
        return with_extras(after, parts=parts.parts), hashes

    def _update(
        self, state: State, chunk: Chunk, labels: np.ndarray, pooled: np.ndarray, sign: int
    ) -> State:
        if sign < 0 and state.extras.parts:
            codes = self._codes(labels, state.classes)[PLAIN]
            boxes = _Boxes(Labels(chunk.hashes, codes), chunk.features)
            parts = _Parts.of(self.ensemble(state), state).remove(boxes)
            state = with_extras(state, parts=parts.parts)
        return super()._update(state, chunk, labels, pooled, sign)

    def _merge(self, state: State, other: State, model: Params) -> State:
        parts = _Parts.of(self.ensemble(state), state).join(other.extras.parts).limit()
        return with_extras(super()._merge(state, other, model), parts=parts.parts)

    def _solver(self, state: State, task: Items | None, refits_from: int) -> Solver:
        views = self.views(state.model)
        return _GroupSolver(self.settings, views, self.ensemble(state), state, refits_from)

    def _boxes(self, state: State, items: Items) -> "_Boxes":
        (chunk,) = self._chunks(state, items.compact())
        codes = self._codes(items.labels, state.classes)[PLAIN]
        return _Boxes(Labels(chunk.hashes, codes), chunk.features)


class _GroupSolver(Solver):
    """Also solves each group of fields as a target, and gives the model their `contrasts`."""

    def solve(self) -> tuple[State, Info]:
        state, info = super().solve()
        exact, model = state.extras, {k: v for k, v in state.model.items() if k != "contrasts"}
        state = replace(state, model=model)
        if not exact.parts:
            return state, info
        if not (groups := _Parts.of(self.ensemble, state).groups(exact.statistics)):
            # A part that holds every box shares the statistics, which are then saved once.
            count, parts = exact.statistics.totals[PLAIN].sum(), dict(exact.parts)
            for fields, (_, boxes) in exact.parts.items():
                if len(boxes.hashes) == count:
                    parts[fields] = Part(exact.statistics, boxes)
            return with_extras(state, parts=parts), info
        targets, contrasts, checks = dict(model["ensemble"].targets), {}, []
        whole = targets[PLAIN], exact.checks.get(PLAIN, {})
        for number, (excluded, fields) in enumerate(groups.items()):
            name = str(number)
            targets[name], contrasts[name], check = self._solve_group(*whole, excluded, fields)
            checks.append(check)
        params = self.ensemble.params_of(exact.ensemble, targets)
        state = replace(state, model=model | {"ensemble": params, "contrasts": contrasts})
        info["estimate"] = {}  # It would count hidden fields as mistakes.
        return with_extras(state, checks={PLAIN: {"groups": checks}}), info

    def _solve_group(
        self, params: TargetParams, check: Check, excluded: tuple[Fields, ...], fields: list[str]
    ) -> tuple[TargetParams, np.ndarray, Check]:
        """Solve some `fields` without the `excluded` parts, given the results for all boxes.

        Also returns the contrasts that turn their logits into the model's: a field's logit is its
        lead over its own background, whose logit is 0.
        """
        (statistics, coreset), objective = self.exact.ensemble, self.ensemble.objectives[PLAIN]
        classes, responses = self.state.classes, coreset.responses[PLAIN]
        for part in (self.exact.parts[key] for key in excluded):
            statistics = self.ensemble.combine(statistics, part.statistics, -1)
            responses = responses - part.boxes.responses_of(coreset.keys, objective)
            responses = objective.drop_cancelled(responses)
        counts = statistics.totals[PLAIN][: len(classes)]
        if excluded:
            rest = EnsembleState(statistics, coreset._replace(responses={PLAIN: responses}))
            # With nothing kept, the choices stay those that were made for all the boxes.
            fit, share = self.ensemble.target_fit(rest, PLAIN), min(len(coreset.keys), 1)
            params, held_out = fit.solve(self.shrinkage, share, params)
            check = check_target(held_out, counts, classes)[0]
        columns = np.array([classes.index(name) for name in (*fields, BACKGROUND)])
        contrasts = np.zeros((responses.shape[1], len(classes)), np.float32)
        contrasts[columns[:-1], columns[:-1]], contrasts[columns[-1], columns[:-1]] = 1, -1
        check = {"columns": columns, "counts": counts[columns]} | select_classes(check, columns)
        return params, contrasts, check


class _Boxes(NamedTuple):
    labels: Labels
    features: Features

    def take(self, rows: Any) -> "_Boxes":
        return _Boxes(self.labels.take(rows), take(self.features, rows))


@dataclass(frozen=True)
class _Parts:
    """The `parts` of a state with these `classes`. Each box is in one at most."""

    ensemble: Ensemble
    classes: tuple[str, ...]
    parts: dict[Fields, Part]

    @classmethod
    def of(cls, ensemble: Ensemble, state: State) -> "_Parts":
        return cls(ensemble, state.classes, state.extras.parts)

    @property
    def background(self) -> int:
        """The number of the background's class, or -1."""
        return self.classes.index(BACKGROUND) if BACKGROUND in self.classes else -1

    def add(self, fields: Iterable[str], boxes: _Boxes, sign: int = 1) -> "_Parts":
        if not len(boxes.labels.hashes):
            return self
        ensemble, ((hashes, codes), features) = replace(self.ensemble, keep=0), boxes
        state = ensemble.update(ensemble.init(features), features, {PLAIN: codes}, keys=hashes)
        return self.join({tuple(fields): Part(state.statistics, boxes.labels)}, sign)

    def remove(self, boxes: _Boxes) -> "_Parts":
        """Take `boxes` out of their parts, if they are in any."""
        result = self
        for fields, rows in self.locate(boxes.labels):
            result = result.add(fields, boxes.take(rows), -1)
        return result

    def widen(self, more: Collection[str], boxes: _Boxes) -> "_Parts":
        """Move `boxes` that are in a part to the one that has `more` fields too."""
        result = self
        for fields, rows in self.locate(boxes.labels):
            if {*more} - {*fields}:
                moving = boxes.take(rows)
                result = result.add(fields, moving, -1).add([*fields, *more], moving)
        return result

    def locate(self, labels: Labels) -> Iterator[tuple[Fields, np.ndarray]]:
        """Yield the fields of each part that has some of these boxes, with their positions."""
        left, pairs = np.arange(len(labels.hashes)), labels.pairs
        held = {fields: part.boxes.pairs for fields, part in self.parts.items()}
        # Boxes that encode alike may be in several parts. Theirs is where most of the rest are.
        for fields in sorted(held, key=lambda key: -is_matched(pairs, held[key]).sum()):
            if (is_there := is_matched(pairs[left], held[fields])).any():
                yield fields, left[is_there]
                left = left[~is_there]

    def join(self, parts: dict[Fields, Part], sign: int = 1) -> "_Parts":
        """Add other `parts` to those of the same fields, or with a `sign` of -1 subtract them."""
        result = dict(self.parts)
        for fields, part in parts.items():
            if (earlier := result.get(key := tuple(sorted(set(fields))))) is not None:
                statistics = self.ensemble.combine(earlier.statistics, part.statistics, sign)
                part = Part(statistics, earlier.boxes.join(part.boxes, sign))
            result[key] = part
        return replace(self, parts={k: part for k, part in result.items() if part.boxes.codes.size})

    def limit(self) -> "_Parts":
        """Keep to `MOST_PARTS`. Two parts join where the fewest boxes gain the fewest fields."""
        if len(self.parts) <= MOST_PARTS or any(OPEN in fields for fields in self.parts):
            return self

        def harm(pair: tuple[Fields, Fields]) -> int:
            ways = pair, pair[::-1]
            return sum(len(self.parts[a].boxes.hashes) * len({*b} - {*a}) for a, b in ways)

        pair = first, second = min(combinations(sorted(self.parts), 2), key=harm)
        notify(
            f"updates have labelled over {MOST_PARTS} different sets of fields, so some blank "
            f"boxes now count as background for {listing(sorted({*first} ^ {*second}))} too"
        )
        rest = replace(self, parts={k: part for k, part in self.parts.items() if k not in pair})
        both = first + second
        return rest.join({both: self.parts[first]}).join({both: self.parts[second]}).limit()

    def groups(self, whole: Statistics) -> dict[tuple[Fields, ...], list[str]]:
        """Group the fields by the parts that they exclude; empty if none excludes any.

        A field that would be left without background excludes nothing.
        """
        groups: dict[tuple[Fields, ...], list[str]] = {}

        def blanks(statistics: Statistics) -> float:
            return statistics.totals[PLAIN][self.background] * (BACKGROUND in self.classes)

        for field in (name for name in self.classes if name != BACKGROUND):
            excluded = tuple(sorted(fields for fields in self.parts if field not in fields))
            lost = sum(blanks(self.parts[each].statistics) for each in excluded)
            groups.setdefault(excluded if lost < blanks(whole) else (), []).append(field)
        return dict(sorted(groups.items())) if any(groups) else {}
