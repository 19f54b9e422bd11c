"""The closed-form learner: views of some vectors, each with a readout, and their weighted sum."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from ugcl_jax.errors import InputError, listing
from ugcl_jax.exact.coreset import Coreset, Features, join
from ugcl_jax.exact.fitting import TargetFit, TargetParams, View
from ugcl_jax.exact.linear import add_rows, zero_moments
from ugcl_jax.exact.moments import Moments, combine_moments
from ugcl_jax.exact.objectives import Classes, Number, Objective
from ugcl_jax.exact.tiles import (
    MANY,
    is_tracing,
    maybe,
    parallel_map,
    select,
    tiles,
    to_host,
    to_same_arrays,
)
from ugcl_jax.graphs.arrays import array_module
from ugcl_jax.graphs.hashing import mix32, row_hashes32

PLAIN = ""
"""The name of the only target, where it has none."""


class Statistics(NamedTuple):
    """The sufficient statistics of all the items. They add up.

    Attributes:
        moments: by view, of the items of all targets. They are the large part, and are kept once.
        totals: by target, (G,) the sum of its items' responses.
        sums: by target and view, (G, D) the sum of its items' responses times their vectors.
    """

    moments: dict[str, Moments]
    totals: dict[str, Any]
    sums: dict[str, dict[str, Any]]


class EnsembleState(NamedTuple):
    """The `statistics` of all the items, and a `coreset` of some. A pytree."""

    statistics: Statistics
    coreset: Coreset


class EnsembleParams(NamedTuple):
    """All that `apply` needs: each of the `targets`, and the `kept` vectors that kernels read."""

    targets: dict[str, TargetParams]
    kept: Features


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Pure functions that learn in closed form, so that no order of updates changes the result.

    All are jittable, and then give a coreset of `keep` rows. Called from the host, they solve in
    float64 and keep only as many rows as there are items; see `padded`.

    >>> from ugcl_jax import KernelRidge, Linear
    >>> views = {"lda": View("x", Linear()), "kernel": View("x", KernelRidge())}
    >>> ensemble, x = Ensemble(views, targets=2, keep=64), {"x": np.arange(20.0)[:, None]}
    >>> state = jax.jit(ensemble.update)(ensemble.init(x), x, np.arange(20) // 10)
    >>> params, held_out = jax.jit(ensemble.solve)(state)
    >>> ensemble.apply(params, {"x": np.array([[2.5], [16.5]])}).argmax(axis=1).tolist()
    [0, 1]

    Attributes:
        views: by name.
        targets: the number of classes, or 0 for a number; or a dict of those by the targets' names.
            Labels and outputs then are such dicts too.
        keep: the most items in the coreset, on which the kernels are solved and all is chosen.
        transforms: fit a number's logarithm or logit, where that predicts clearly better.
        size_power: in choosing the weights, a class counts as its number of items to this power.
        rounding: a sum that falls to this share of itself as items leave is taken as zero.
    """

    views: Mapping[str, View]
    targets: int | Mapping[str, int]
    _: KW_ONLY
    keep: int = 2048
    transforms: bool = True
    size_power: float = 0.0
    rounding: float = 1e-13

    def __post_init__(self) -> None:
        if not self.views:
            raise InputError("an ensemble needs at least one view")
        if unknown := {view.rival for view in self.views.values()} - {"", *self.views}:
            raise InputError(f"a view's rival is {listing(sorted(unknown))}, which is no view")
        if min([self.keep, *self._by_target(self.targets).values()]) < 0:
            raise InputError(
                f"keep and targets are {self.keep}, {self.targets}; neither may be < 0"
            )

    @property
    def objectives(self) -> dict[str, Objective]:
        """Internal: by target. Scores need two outputs, so a lone class gets a spare one."""
        counts = self._by_target(self.targets)
        return {name: Classes(max(size, 2)) if size else Number() for name, size in counts.items()}

    def init(self, features: Features) -> EnsembleState:
        """The state of no item, for (K, D) vectors like these."""
        _check_features(features, dict.fromkeys(view.features for view in self.views.values()))
        dtype = jax.dtypes.canonicalize_dtype(float) if is_tracing(features) else np.float64
        widths = {name: view.width(features) for name, view in self.views.items()}
        summed = {name: view.readout for name, view in self.views.items() if view.is_summed}
        sizes = {
            name: kind.responses(np.zeros(1)).shape[1] for name, kind in self.objectives.items()
        }
        statistics = Statistics(
            {key: zero_moments(widths[key], dtype) for key in summed if summed[key].needs_moments},
            {name: np.zeros(size, dtype) for name, size in sizes.items()},
            {
                name: {
                    key: np.zeros((size, widths[key]), dtype)
                    for key, readout in summed.items()
                    if readout.suits(self.objectives[name])
                }
                for name, size in sizes.items()
            },
        )
        coreset = Coreset(
            np.zeros(self.keep, np.uint32),
            {
                name: np.zeros((self.keep, table.shape[1]), np.float32)
                for name, table in features.items()
            },
            {name: np.zeros((self.keep, size), dtype) for name, size in sizes.items()},
            np.asarray(Coreset._field_defaults["quota"], np.int32),
        )
        return EnsembleState(statistics, coreset)

    def update(
        self,
        state: EnsembleState,
        features: Features,
        labels: Any,
        weight: Any = 1,
        *,
        keys: Any = None,
        pooled: Any = None,
    ) -> EnsembleState:
        """The state with K more items, or with a `weight` of -1, without these items.

        Args:
            state: from `init`, `update` or `merge`.
            features: by name, (K, D) vectors.
            labels: (K,) class numbers, or -1 for none; or numbers, or NaN for none.
            weight: 1 or -1.
            keys: (K,) unsigned hashes, by which the copies of an item are known, and the coreset is
                chosen. By default they are those of the vectors.
            pooled: (K,) how often each item enters the moments that all targets share. It is 1 by
                default; give 0 for an item that is only gaining another target.
        """
        labels = self._by_target(labels)
        state, features, labels, weight = to_same_arrays(state, features, labels, weight)
        _check_weight(weight)
        later = self.encode_items(state, features, labels, keys)
        features = _real_rows(features, later)
        later = later._replace(features={n: features[n].astype(np.float32) for n in later.features})
        if pooled is None:
            pooled = sum(table.any(axis=1) for table in later.responses.values()) > 0
        responses = {name: later.responses[name] for name in labels}
        statistics = self.accumulate(state.statistics, features, responses, pooled, weight)
        return EnsembleState(statistics, self.join_coresets(state.coreset, later, weight))

    def merge(self, first: EnsembleState, second: EnsembleState, weight: Any = 1) -> EnsembleState:
        """The state of the items of both. A `weight` of -1 takes the `second`'s away instead."""
        (statistics, coreset), (other, later), weight = to_same_arrays(first, second, weight)
        _check_weight(weight)
        statistics = self.combine(statistics, other, weight)
        return EnsembleState(statistics, self.join_coresets(coreset, later, weight))

    def padded(self, state: EnsembleState) -> EnsembleState:
        """The state in the shapes of `init`, which a `scan` needs of one that the host has made."""
        return state._replace(coreset=state.coreset.pad(self.keep))

    def solve(self, state: EnsembleState, shrinkage: Any = None) -> tuple[EnsembleParams, Any]:
        """The parameters, with all shrinkages, temperatures and weights chosen by leaving out.

        Args:
            state: with at least one item for each target.
            shrinkage: that of the linear readouts, if it is not to be chosen. It may be traced.

        Returns:
            The parameters, and a `HeldOut`: the `outputs` for up to 4,096 kept items, each as if it
            had been left out, with their `labels`, and `is_sample`, which is false in spare rows.
        """
        if isinstance(shrinkage, str):
            raise InputError(f"shrinkage is {shrinkage!r}, but should be a number, or None")
        state, shrinkage = to_same_arrays(state, shrinkage)
        solved = {name: self.target_fit(state, name).solve(shrinkage) for name in self.objectives}
        params = self.params_of(state, {name: pair[0] for name, pair in solved.items()})
        return params, self._as_given({name: pair[1] for name, pair in solved.items()})

    def apply(self, params: EnsembleParams, features: Features) -> Any:
        """(K, C) logits, which are -inf for a class without items; or (K, 1) numbers."""
        params, features = to_same_arrays(params, features)
        _check_features(features, dict.fromkeys(self.read_by(list(params.targets.values()))))
        logits = self.logits(params, features)
        outputs = {name: target.outputs(logits[name]) for name, target in params.targets.items()}
        return self._as_given(outputs)

    def relabel(
        self, state: EnsembleState, features: Features, keys: Any, old: Any, new: Any
    ) -> EnsembleState:
        """Internal: replace the `old` labels of K items by `new` ones."""
        pooled = np.zeros(len(keys), int)
        state = self.update(state, features, new, 1, keys=keys, pooled=pooled)
        return self.update(state, features, old, -1, keys=keys, pooled=pooled)

    def logits(self, params: EnsembleParams, features: Features) -> dict[str, dict[str, Any]]:
        """Internal: by target, the (K, C) logits of each view that it has a readout of."""
        targets = params.targets
        logits: dict[str, dict[str, Any]] = {name: {} for name in targets}
        for key, view in self.views.items():
            readouts = {
                n: each.readouts[key] for n, each in targets.items() if key in each.readouts
            }
            if not readouts:
                continue
            kept = view.vectors(params.kept) if view.readout.reads_coreset else None
            vectors, first = view.vectors(features), next(iter(readouts.values()))
            width = len(first["kernel"]) if kept is None else kept.shape[1]
            _check_features({key: vectors}, {key: width})
            outputs = view.readout.apply(list(readouts.values()), vectors, kept)
            for (name, readout), values in zip(readouts.items(), outputs, strict=True):
                logits[name][key] = targets[name].head.logits(values, readout["scales"])
        return logits

    def read_by(self, targets: list[TargetParams], kernels: bool = False) -> set[str]:
        """Internal: the features that the readouts of `targets` read, or only their `kernels`."""
        names = {name for target in targets for name in target.readouts}
        views = (view for name, view in self.views.items() if name in names)
        return {view.features for view in views if view.readout.reads_coreset or not kernels}

    def params_of(self, state: EnsembleState, targets: dict[str, TargetParams]) -> EnsembleParams:
        """Internal: bundle the `targets` with the kept vectors that their kernels read."""
        names = sorted(self.read_by(list(targets.values()), kernels=True))
        return EnsembleParams(targets, {name: state.coreset.features[name] for name in names})

    def target_fit(
        self, state: EnsembleState, name: str, samples: Coreset | None = None
    ) -> TargetFit:
        """Internal: set up one target. `samples` replace the coreset, and rule out kernels."""
        (moments, totals, sums), objective = state.statistics, self.objectives[name]
        if not maybe(totals[name].any()):
            raise InputError(f"the target {name!r} has no item; update the state with some first")
        has_kernels = samples is None and maybe(state.coreset.responses[name].any())
        views = {
            key: view
            for key, view in self.views.items()
            if key in sums[name] or (has_kernels and view.readout.suits(objective))
        }
        if not views:
            raise InputError(f"no view can serve the target {name!r} with keep = {self.keep}")
        items = state.coreset if samples is None else samples
        given = totals[name], sums[name], moments, items.features, items.responses[name]
        return TargetFit(views, objective, *given, self.transforms, self.size_power)

    def encode_items(
        self, state: EnsembleState, features: Features, labels: Any, keys: Any
    ) -> Coreset:
        """Internal: check K items, and give them with their responses, in their own order."""
        if unknown := labels.keys() - self.objectives.keys():
            raise InputError(f"labels has {listing(sorted(unknown))}, which is not among targets")
        widths = {name: table.shape[1] for name, table in state.coreset.features.items()}
        _check_features(features, dict.fromkeys(v.features for v in self.views.values()) | widths)
        sizes = {table.shape[0] for table in features.values()}
        if len(sizes) > 1 or any(
            getattr(table, "shape", 0) != (*sizes,) for table in labels.values()
        ):
            raise InputError("update needs (K, D) features and (K,) labels, with the same K")
        xp, count, responses = array_module(features, labels), sizes.pop(), {}
        for name, objective in self.objectives.items():
            totals = state.statistics.totals[name]
            responses[name] = xp.zeros((count, len(totals)), totals.dtype)
            if name in labels:
                codes = labels[name].astype(totals.dtype)
                if xp is np:
                    _check_labels(codes, self._by_target(self.targets)[name])
                responses[name] = objective.responses(codes).astype(totals.dtype)
        if keys is None:
            keys = np.zeros(count, np.uint32)
            for name in sorted(features):
                keys = mix32(keys + row_hashes32(features[name]))
        elif np.shape(keys) != (count,):
            raise InputError(f"keys has the shape {np.shape(keys)}, but there are {count} items")
        kept = {name: features[name].astype(np.float32) for name in state.coreset.features}
        return Coreset(keys, kept, responses)

    def accumulate(
        self,
        before: Statistics,
        features: Features,
        responses: dict[str, Any],
        pooled: Any,
        sign: Any,
    ) -> Statistics:
        """Internal: add K items, with `responses` for some targets, to the statistics."""
        (moments, totals, sums), dtype = before, next(iter(before.totals.values())).dtype
        sign = array_module(sign).asarray(sign, dtype)

        def of_view(key: str) -> tuple[Moments | None, dict[str, Any]]:
            view, grown = self.views[key], moments.get(key)
            parts = {name: 0 * sums[name][key] for name in responses if key in sums[name]}
            given = features[view.features], pooled.astype(dtype), *(responses[n] for n in parts)
            for rows, copies, *each in tiles(*given, rows=MANY, for_algebra=True):
                rows = rows if view.transform is None else view.vectors({view.features: rows})
                if grown is not None and maybe(copies.any()):
                    grown = add_rows(grown, rows, copies, sign)
                for name, tile in zip(list(parts), each, strict=True):
                    parts[name] = parts[name] + view.readout.sums(rows, tile)
            return to_host(grown), parts

        names = [key for key, view in self.views.items() if view.is_summed]
        done = dict(zip(names, parallel_map(of_view, names, before, features, sign), strict=True))
        gained = {name: {key: done[key][1].get(name, 0) for key in sums[name]} for name in sums}
        counts = {name: responses[name].sum(axis=0) if name in responses else 0 for name in totals}
        after = {key: done[key][0] for key in moments}
        return self._add_sums(before, after, (counts, gained), sign)

    def combine(self, first: Statistics, second: Statistics, sign: Any) -> Statistics:
        """Internal: add two sets of statistics, or with a `sign` of -1 subtract the `second`."""
        moments = {
            k: combine_moments(part, second.moments[k], sign) for k, part in first.moments.items()
        }
        return self._add_sums(first, moments, second[1:], sign)

    def join_coresets(self, earlier: Coreset, later: Coreset, sign: Any) -> Coreset:
        """Internal: join two coresets, or with a `sign` of -1 remove the `later`'s labels."""
        signed = {name: sign * table for name, table in later.responses.items()}
        later = later._replace(responses=signed)
        if is_tracing(earlier, later):
            earlier = earlier.pad(self.keep)
        both = join(earlier, later, self.objectives, self.keep)
        # Later items may take the room of those that leave.
        is_freed = (sign < 0) & (both.quota > 0)
        return both._replace(quota=select(is_freed, np.asarray(self.keep, np.int32), both.quota))

    def _add_sums(self, before: Statistics, moments: Any, gained: Any, sign: Any) -> Statistics:
        """Add `gained` totals and sums. After a removal, zero what is only its rounding error."""
        totals = jax.tree.map(lambda old, more: old + sign * more, before.totals, gained[0])
        sums = jax.tree.map(lambda old, more: old + sign * more, before.sums, gained[1])
        for name, by_view in sums.items():
            is_summed = self.objectives[name].has_sums(totals[name])[:, None]
            sums[name] = {key: rows * is_summed for key, rows in by_view.items()}
        if not maybe(sign < 0):
            return Statistics(moments, totals, sums)
        xp, least = array_module(sums, totals), self.rounding * (sign < 0)

        def clean(rest: Any, whole: Any) -> Any:
            return xp.where(abs(rest) > least * abs(whole), rest, 0)

        for key, rest in moments.items():
            whole = before.moments[key]
            varies = xp.diagonal(rest.scatter) > least * xp.diagonal(whole.scatter)
            scatter = xp.where(varies[:, None] & varies, rest.scatter, 0)
            offsets = clean(rest.offsets, whole.offsets)
            moments[key] = replace(rest, offsets=offsets, scatter=scatter)
        return Statistics(moments, totals, jax.tree.map(clean, sums, before.sums))

    def _by_target(self, values: Any) -> dict[str, Any]:
        if isinstance(self.targets, Mapping) != isinstance(values, Mapping):
            raise InputError("labels should be a dict if the targets are one, and else an array")
        return dict(values) if isinstance(self.targets, Mapping) else {PLAIN: values}

    def _as_given(self, values: dict[str, Any]) -> Any:
        return values if isinstance(self.targets, Mapping) else values[PLAIN]


def _check_features(features: Features, widths: Mapping[str, int | None]) -> None:
    if missing := widths.keys() - features.keys():
        raise InputError(f"the views read {listing(sorted(missing))}, which features lacks")
    for name, width in widths.items():
        shape: Any = getattr(features[name], "shape", ())
        if len(shape) != 2 or width not in (None, shape[1]):
            raise InputError(f"{name!r} should be a (K, {width or 'D'}) array, but has {shape}")


def _check_labels(labels: np.ndarray, classes: int) -> None:
    is_wrong = (labels >= classes) | (labels != labels.round()) if classes else np.isinf(labels)
    if (is_wrong := is_wrong & ~np.isnan(labels)).any():
        kind = f"there are {classes} classes" if classes else "a number should be finite"
        raise InputError(f"a label is {labels[is_wrong][0]:g}, but {kind}")


def _check_weight(weight: Any) -> None:
    if np.ndim(weight) or not maybe(abs(weight) == 1):
        raise InputError(f"weight is {weight}, but should be 1 or -1")


def _real_rows(features: Features, items: Coreset) -> Features:
    """Zero the rows that have no label, since padding may hold anything."""
    has_label = sum(table.any(axis=1, keepdims=True) for table in items.responses.values()) > 0
    xp, real = array_module(features, has_label), dict(features)
    for name in (name for name, table in features.items() if not sparse.issparse(table)):
        if maybe(~xp.isfinite(features[name]).all()):
            real[name] = xp.where(has_label, features[name], 0)
            if not maybe(xp.isfinite(real[name]).all()):
                raise InputError(f"{name!r} has a value that is not finite in a labelled row")
    return real
