"""The closed-form readouts of a view. Each has statistics that add up, or reads the kept items."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ugcl_jax.graphs.arrays import array_module
from ugcl_jax.methods.closed_form.calibration import ShrinkageRange
from ugcl_jax.methods.closed_form.solving import read_out
from ugcl_jax.methods.closed_form.sums import (
    ENCODING_NOISE,
    Statistics,
    joined_moments,
    restored,
    stored,
    without_residue,
)
from ugcl_jax.methods.targets import Target
from ugcl_jax.methods.views.keeping import Examples, evenly
from ugcl_jax.methods.views.sharing import (
    class_sums,
    joined_class_sums,
    pooled_sums,
    target_moments,
)
from ugcl_jax.models.params import Params, as_float32
from ugcl_jax.models.ranges import with_cells
from ugcl_jax.models.readouts import host_kernels, kernels, leave_one_out
from ugcl_jax.models.readouts.leave_one_out import Hints, Probes
from ugcl_jax.models.readouts.moments import Moments, inverse_deviations, moments_of

PILOT = 1024
"""A kernel's shrinkage is chosen on so many of the kept items."""


class Evidence(NamedTuple):
    """What a readout is solved from.

    Attributes:
        statistics: of all that the target was taught.
        shared: those of the items of all targets.
        vectors: (K, D) of some taught `examples`.
        usable: (K,) true for the examples that may be left out, as their class has others.
        outputs: the number of classes, or 1.
        shrinkage: the only one that will be tried, if that is known.
    """

    target: Target
    statistics: Statistics
    shared: Statistics
    vectors: Any
    examples: Examples
    usable: np.ndarray
    outputs: int
    shrinkage: float | None = None


class Solutions(NamedTuple):
    """A readout for every shrinkage. A number's outputs are its distances from the mean.

    Attributes:
        trial: `trial(shrinkage)` gives cheap leave-one-out outputs for the `tried` examples.
        final: `final(shrinkage)` gives the weights, and those outputs for all usable examples.
        sharpness: the inverse temperature to use where none can be chosen.
        shares: (C,) the classes' shares, if the outputs favour common classes.
    """

    trial: Callable[[float], np.ndarray]
    tried: Examples
    final: Callable[[float], tuple[Params, np.ndarray]]
    sharpness: float = 1.0
    shares: np.ndarray | None = None


@dataclass(frozen=True)
class Readout(ABC):
    """From a view's vectors to an output for each class, or one for a number.

    Attributes:
        search: where an automatic shrinkage may lie.
    """

    search: ShrinkageRange

    @property
    def reads_kept(self) -> bool:
        """Whether it has nothing to go by but the kept items."""
        return False

    def suits(self, target: Target, keeps_items: bool) -> bool:
        return True

    def sums(self, vectors: Any, codes: np.ndarray, target: Target, count: int) -> Statistics:
        """One target's statistics of (K, D) `vectors`."""
        return {}

    def joined(self, first: Statistics, second: Statistics, sign: int) -> Statistics:
        """The `sums` of both, or with a `sign` of -1, of the first without the second."""
        return {}

    def shared(self, vectors: Any) -> Statistics:
        """Like `sums`, for what owes nothing to labels, and is kept once for all targets."""
        return {}

    def joined_shared(self, first: Statistics, second: Statistics, sign: int) -> Statistics:
        """`joined`, for what is `shared`."""
        return {}

    def placed(self, weights: Params, rows: np.ndarray, size: int) -> Params:
        """`weights`, once the kept items have moved to `rows` among `size`; -1 is nowhere."""
        return weights

    def apply_each(self, targets: list[Params], vectors: Any, kept: Any) -> list[Any]:
        """`apply` with the weights of each of several targets."""
        return [self.apply(weights, vectors, kept) for weights in targets]

    @abstractmethod
    def solutions(self, evidence: Evidence) -> Solutions: ...

    @abstractmethod
    def apply(self, weights: Params, vectors: Any, kept: Any) -> Any:
        """(K, C) outputs for (K, D) `vectors`, given those of the `kept` items. Jittable."""


@dataclass(frozen=True)
class Linear(Readout):
    """LDA or ridge regression from streaming moments. A numeric target always gets ridge.

    Attributes:
        standardise: shrink each column in proportion to its variance so far.
    """

    is_ridge: bool = False
    standardise: bool = False

    def sums(self, vectors: Any, codes: np.ndarray, target: Target, count: int) -> Statistics:
        return class_sums(*target.moment_rows(vectors, codes), count)

    def joined(self, first: Statistics, second: Statistics, sign: int) -> Statistics:
        return joined_class_sums(first, second, sign)

    def shared(self, vectors: Any) -> Statistics:
        return pooled_sums(vectors)

    def joined_shared(self, first: Statistics, second: Statistics, sign: int) -> Statistics:
        return joined_moments(first, second, sign, ENCODING_NOISE)

    def solutions(self, evidence: Evidence) -> Solutions:
        tried, moments = evidence.examples.take(evidence.usable), _moments(evidence)
        rows = evidence.target.moment_rows(evidence.vectors[evidence.usable], tried.codes)[0]
        width, factors = evidence.vectors.shape[1], np.ones(len(moments.origin))
        if self.standardise:
            factors[:width] = inverse_deviations(moments)[:width]
        probes = Probes(rows * factors, tried.groups, tried.copies)
        is_lda = not (evidence.target.is_numeric or self.is_ridge)
        make = leave_one_out.discriminant if is_lda else leave_one_out.ridge_classifier
        make = leave_one_out.ridge_regressor if evidence.target.is_numeric else make
        span = None
        if _are_few_and_all_kept(evidence):
            span = (evidence.vectors - moments.centre[:width]) * factors[:width]
        solver = make(moments.scaled(factors), probes, Hints(evidence.shrinkage, span))
        # Ridge's bias is the mean goal, which says nothing of the item.
        baseline = 0 if is_lda else solver.weights(1.0)[1]

        def trial(shrinkage: float) -> np.ndarray:
            return solver.held_out(shrinkage) - baseline

        def final(shrinkage: float) -> tuple[Params, np.ndarray]:
            kernel, bias = solver.weights(shrinkage)
            kernel, centre = kernel * factors[:width, None], moments.centre[:width]
            weights = as_float32(centre=centre, kernel=kernel, bias=bias - baseline)
            if self.standardise:
                # No taught vector lies further out. A column that hardly varied must not decide.
                reach = np.sqrt(moments.counts.sum()) / np.maximum(factors[:width], 1e-30)
                weights |= as_float32(reach=reach)
            return weights, trial(shrinkage)

        if is_lda:
            # Squared distances grow with the width, and would make every answer look certain.
            return Solutions(trial, tried, final, 1 / width)
        return Solutions(trial, tried, final, shares=moments.counts / moments.counts.sum())

    def apply(self, weights: Params, vectors: Any, kept: Any) -> Any:
        if self.standardise:
            ends = weights["centre"] - weights["reach"], weights["centre"] + weights["reach"]
            vectors = array_module(vectors, weights).clip(vectors, *ends)
        return read_out(weights, vectors)


@dataclass(frozen=True)
class NaiveBayes(Readout):
    """Multinomial naive Bayes: sum_f x_f log(p_cf + shrinkage / F), for features of any width.

    p_cf is feature f's share in class c. Negative features count as zero.
    """

    def suits(self, target: Target, keeps_items: bool) -> bool:
        return not target.is_numeric

    def sums(self, vectors: Any, codes: np.ndarray, target: Target, count: int) -> Statistics:
        members = sparse.csr_array(np.arange(count)[:, None] == codes, dtype=np.float64)
        sums = members @ _positive(vectors)
        return {"sums": sums.toarray() if sparse.issparse(sums) else sums}

    def joined(self, first: Statistics, second: Statistics, sign: int) -> Statistics:
        sums = first["sums"] + sign * second["sums"]
        return {"sums": without_residue(sums, first["sums"], ENCODING_NOISE)}

    def solutions(self, evidence: Evidence) -> Solutions:
        sums, tried = evidence.statistics["sums"], evidence.examples.take(evidence.usable)
        rows = sparse.csr_array(_positive(evidence.vectors[evidence.usable]))
        totals, owners = sums.sum(axis=1), np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
        shares = _ratio(sums, totals[:, None])
        rest = totals[tried.groups] - tried.copies * rows.sum(axis=1, dtype=np.float64)
        others = sums[tried.groups[owners], rows.indices] - tried.copies[owners] * rows.data
        left_out = _ratio(others, rest[owners])

        def logs(shares: np.ndarray, shrinkage: float) -> np.ndarray:
            return np.log1p(shares * (sums.shape[1] / shrinkage))

        def trial(shrinkage: float) -> np.ndarray:
            outputs, count = rows @ logs(shares, shrinkage).T, rows.shape[0]
            own = np.bincount(owners, rows.data * logs(left_out, shrinkage), count)
            outputs[np.arange(count), tried.groups] = own
            return outputs

        def final(shrinkage: float) -> tuple[Params, np.ndarray]:
            return as_float32(kernel=logs(shares, shrinkage).T), trial(shrinkage)

        return Solutions(trial, tried, final, 0.3)

    def apply(self, weights: Params, vectors: Any, kept: Any) -> Any:
        return _positive(vectors) @ weights["kernel"]


@dataclass(frozen=True)
class Kernel(Readout):
    """Kernel ridge regression over the kept items.

    Attributes:
        similarity: the kernel, for JAX's arrays.
        on_host: the same for NumPy's, under each of several scalings.
        standardise: first give the kept vectors' columns equal spreads, and bound them.
        serves_classes: false if it is worth its time only for a number.
    """

    similarity: kernels.Similarity = kernels.tanimoto
    on_host: host_kernels.HostSimilarity = host_kernels.tanimoto
    standardise: bool = False
    serves_classes: bool = True

    @property
    def reads_kept(self) -> bool:
        return True

    def suits(self, target: Target, keeps_items: bool) -> bool:
        return keeps_items and (self.serves_classes or target.is_numeric)

    def solutions(self, evidence: Evidence) -> Solutions:
        examples, usable = evidence.examples, evidence.usable
        scaling = kernels.scaling_of(evidence.vectors) if self.standardise else {}
        matrix = next(self.on_host([scaling], evidence.vectors, evidence.vectors))
        goals = evidence.target.goals(examples.codes, evidence.outputs)
        shares = goals.mean(axis=0)
        pilot = evenly(examples.groups, max(PILOT, evidence.outputs))
        small = goals[pilot] - goals[pilot].mean(axis=0)
        held_out = cache(lambda: kernels.held_out_by_ridge(matrix[np.ix_(pilot, pilot)], small))

        def final(shrinkage: float) -> tuple[Params, np.ndarray]:
            ridges = shrinkage / examples.copies
            coefficients, outputs = kernels.kernel_ridge(matrix, goals - shares, ridges)
            return scaling | as_float32(coefficients=coefficients), outputs[usable]

        tried = examples.take(pilot[usable[pilot]])
        return Solutions(lambda ridge: held_out()(ridge)[usable[pilot]], tried, final, 4.0, shares)

    def placed(self, weights: Params, rows: np.ndarray, size: int) -> Params:
        coefficients = np.zeros((size + 1, weights["coefficients"].shape[1]), np.float32)
        np.add.at(coefficients, rows, weights["coefficients"])
        return weights | {"coefficients": coefficients[:-1]}

    def apply(self, weights: Params, vectors: Any, kept: Any) -> Any:
        return self.apply_each([weights], vectors, kept)[0]

    def apply_each(self, targets: list[Params], vectors: Any, kept: Any) -> list[Any]:
        if self.standardise:
            matrices = self._similarities(targets, vectors, kept)
        else:
            matrices = repeat(next(self._similarities([{}], vectors, kept)), len(targets))
        return [each @ own["coefficients"] for each, own in zip(matrices, targets, strict=True)]

    def measure(self, kept: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """From (K, D) vectors to their (K, M) similarities with (M, D) `kept` ones."""
        scaling = kernels.scaling_of(kept) if self.standardise else {}
        return lambda vectors: next(self._similarities([scaling], vectors, kept))

    def _similarities(self, scalings: list[Params], vectors: Any, kept: Any) -> Iterator[Any]:
        if array_module(scalings, vectors, kept) is np:
            return self.on_host(scalings, vectors, kept)
        return (self.similarity(*(kernels.scaled(s, v) for v in (vectors, kept))) for s in scalings)


WIDE_SEARCH = ShrinkageRange(1e-8, 10.0)
USUAL_SEARCH = ShrinkageRange(1e-3, 100.0)
KERNEL_SEARCH = ShrinkageRange(1e-2, 1.0)
EMBEDDING_KERNEL = Kernel(KERNEL_SEARCH, kernels.cauchy, host_kernels.cauchy, standardise=True)
FINGERPRINT_KERNEL = Kernel(KERNEL_SEARCH, kernels.tanimoto, host_kernels.tanimoto)


def _positive(vectors: Any) -> Any:
    return with_cells(lambda cells: array_module(cells).maximum(cells, 0), vectors)


def _ratio(parts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Shares, where either side may be what rounding has left of zero."""
    return np.where(totals > 1e-5, np.maximum(parts, 0) / np.maximum(totals, 1e-5), 0)


def _are_few_and_all_kept(evidence: Evidence) -> bool:
    total = evidence.statistics["counts"].sum()
    return evidence.examples.copies.sum() == total <= evidence.vectors.shape[1]


def _moments(evidence: Evidence) -> Moments:
    """Of a target's items. If they are few and all kept, the sums are not needed.

    With about as few items as columns, leaving one out magnifies the rounding that forgetting and
    merging leave in the sums.
    """
    examples, vectors, counts = evidence.examples, evidence.vectors, evidence.statistics["counts"]
    if _are_few_and_all_kept(evidence):
        each = np.arange(len(vectors)).repeat(examples.copies.astype(int))
        rows = evidence.target.moment_rows(vectors[each], examples.codes[each])
        return restored(stored(moments_of(*rows, len(counts))))
    held = Probes(vectors, examples.groups, examples.copies)
    return target_moments(evidence.statistics, evidence.shared, held)
