"""The parts of the default learner, each against a plain computation."""

import numpy as np
import pytest
from generated import as_jraph, graph_of, renumbered, ring
from jax import random
from scipy.optimize import minimize
from scipy.special import log_softmax

from ugcl_jax.methods.closed_form.calibration import ShrinkageRange
from ugcl_jax.methods.targets import CLASSES
from ugcl_jax.methods.views import mixing
from ugcl_jax.methods.views.keeping import Examples, evenly
from ugcl_jax.methods.views.readouts import Evidence, NaiveBayes
from ugcl_jax.models import ranges
from ugcl_jax.models.encoders.substructures import WORD, Substructures
from ugcl_jax.models.readouts import kernels

RNG = np.random.default_rng(0)


def examples(codes):
    return Examples(np.arange(len(codes)), codes, codes, np.ones(len(codes)))


def test_tanimoto_counts_the_packed_bits():
    bits = RNG.random((5, 4 * WORD)) < 0.3
    words = (bits.reshape(5, 4, WORD) @ 2 ** np.arange(WORD)).astype(np.float32)
    expected = (bits[:, None] & bits[:3]).sum(axis=2) / (bits[:, None] | bits[:3]).sum(axis=2)
    found = kernels.similarities(kernels.tanimoto, words, words[:3])
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_kernels_leave_one_out_outputs_are_those_of_solving_again():
    points, goals = RNG.normal(size=(12, 3)).astype(np.float32), RNG.normal(size=(12, 2))
    matrix, expected = np.array(kernels.cauchy(points, points)), []
    for left in range(12):
        rest = np.arange(12) != left
        solved = np.linalg.solve(matrix[np.ix_(rest, rest)] + 0.1 * np.eye(11), goals[rest])
        expected.append(matrix[left, rest] @ solved)
    np.testing.assert_allclose(kernels.held_out_by_ridge(matrix, goals)(0.1), expected, atol=1e-4)
    outputs = kernels.kernel_ridge(np.tril(matrix), goals, np.full(12, 0.1))[1]
    np.testing.assert_allclose(outputs, expected, atol=1e-4)


def test_naive_bayes_leaves_each_item_out_exactly():
    readout, codes = NaiveBayes(ShrinkageRange(1, 1)), np.arange(9) % 3
    rows = RNG.poisson(1, (9, 7)).astype(np.float32)

    def solved(chosen):
        sums = readout.sums(rows[chosen], codes[chosen], CLASSES, 3)
        usable = np.ones(chosen.sum(), bool)
        evidence = Evidence(CLASSES, sums, {}, rows[chosen], examples(codes[chosen]), usable, 3)
        return readout.solutions(evidence).final(0.5)

    again = [readout.apply(solved(np.arange(9) != at)[0], rows[at], None) for at in range(9)]
    np.testing.assert_allclose(solved(np.ones(9, bool))[1], again, rtol=1e-4)


def test_the_mix_is_the_least_loss_without_a_negative_weight():
    codes, usual = np.arange(300) % 3, np.full(3, 1 / 3)
    opinions = np.multiply.outer([1, 0.4, -1], np.eye(3)[codes]) + RNG.normal(size=(3, 300, 3))

    def loss(weights):
        logs = log_softmax(np.tensordot(weights, opinions, 1), axis=1)[np.arange(300), codes]
        return mixing.PRIOR_ITEMS * np.square(weights - usual).sum() / 2 - logs.sum()

    found = mixing.ClassMixer().weights(opinions, examples(codes), usual, np.ones(3))
    np.testing.assert_allclose(found, minimize(loss, usual, bounds=[(0, None)] * 3).x, atol=1e-3)
    assert found[0] > found[1] > found[2] == 0


def test_a_small_class_leaves_its_room_to_the_others():
    groups = RNG.permutation(np.repeat([0, 1, 2], [2, 50, 50]))
    assert np.bincount(groups[evenly(groups, 22)]).tolist() == [2, 10, 10]


def test_a_fingerprint_ignores_numbering_and_tells_one_ring_from_two():
    encoder, two = Substructures(), graph_of([(0, 1), (1, 2), (2, 0), (3, 4), (4, 5), (5, 3)], 6)
    params = encoder.fit(random.key(0), two)
    graphs = two, renumbered(two)[0], ring(6)
    first, same, other = (encoder.apply(params, as_jraph(graph)).vectors for graph in graphs)
    np.testing.assert_array_equal(first, same)
    assert (first != other).any()


@pytest.mark.parametrize("place", [0, 1])
def test_a_slip_in_any_lesson_does_not_widen_the_range(place):
    lessons, found = RNG.uniform(20, 60, (2, 50, 1)).astype(np.float32), None
    lessons[place, 7] = 9999999
    for rows in lessons:
        found = ranges.widened(found, rows)
    assert 20 < found["low"][0] < found["high"][0] < 60
    assert np.flatnonzero(ranges.outlying(found, lessons[place])).tolist() == [7]
    assert np.abs(ranges.standardised(found, lessons[place])).max() < 5


def test_a_long_tail_is_no_slip():
    rows = np.exp(np.linspace(0, 12, 200, dtype=np.float32))[:, None]
    assert not ranges.outlying(ranges.widened(None, rows), rows).any()


def range_after(*lessons):
    found = None
    for values in lessons:
        found = ranges.widened(found, np.array(values, np.float32)[:, None])
    return found


def test_far_values_that_several_rows_share_are_real_and_do_not_set_the_scale():
    found = range_after(np.r_[RNG.normal(50, 1, 288), [1000] * 6, [5000] * 6])
    assert found["high"] == 5000
    assert found["scale"] < 2


def test_far_values_are_borne_out_by_later_lessons():
    first = RNG.uniform(0, 2, 20)
    assert range_after(first, [25, 30])["high"] < 2
    assert range_after(first, [25, 30], [28, 35])["high"] == 35


def test_a_slip_in_a_column_of_zeros_is_named_and_sets_no_scale():
    first = np.r_[999, np.zeros(39)]
    assert np.flatnonzero(ranges.outlying(range_after(first), first[:, None])).tolist() == [0]
    found = range_after(first, RNG.normal(5, 1, 40))
    assert found["high"] < 10 and found["scale"] < 10


@pytest.mark.parametrize("values", [[3, 4, 9e6], [3, 4, 5, 9e6], [3, 9e6, 4, 5, 3.5, 4.5]])
def test_a_slip_among_few_rows_is_found(values):
    assert range_after(values)["high"] < 6
