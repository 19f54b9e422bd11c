"""The pure closed-form learner, from the host and under JAX's transformations."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import csr_array

from ugcl_jax import Ensemble, InputError, KernelRidge, Linear, NaiveBayes, View

VIEWS = {"lda": View("x", Linear(), jax.nn.relu), "kernel": View("x", KernelRidge())}
ENSEMBLE = Ensemble(VIEWS, {"kind": 4, "size": 0}, keep=64)
LDA = Ensemble({"lda": View("x", Linear(least=1e-8, most=10))}, 2)
close = partial(np.testing.assert_allclose, atol=5e-3)


def items(count, seed=0):
    """The fourth class never comes, and every tenth item lacks its number."""
    rng, kinds = np.random.default_rng(seed), np.arange(count) % 3
    x = (rng.normal(size=(count, 6)) + 2 * np.eye(6)[kinds]).astype(np.float32)
    return {"x": x}, {"kind": kinds, "size": np.where(np.arange(count) % 10, x[:, 3], np.nan)}


def some(data, rows):
    return jax.tree.map(lambda table: table[rows], data)


def train(*parts, ensemble=ENSEMBLE):
    state = ensemble.init(parts[0][0])
    for part in parts:
        state = ensemble.update(state, *part)
    return state


def predict(state, ensemble=ENSEMBLE):
    return ensemble.apply(ensemble.solve(state)[0], items(30, seed=1)[0])


def test_a_stream_as_one_jitted_scan_gives_what_the_host_does():
    data = items(120)

    @jax.jit
    def learn(batches):
        start = ENSEMBLE.init(some(batches, 0)[0])
        return predict(jax.lax.scan(lambda s, b: (ENSEMBLE.update(s, *b), None), start, batches)[0])

    found, wanted = learn(some(data, np.arange(120).reshape(4, 30))), predict(train(data))
    jax.tree.map(close, found, wanted)
    assert np.mean(wanted["kind"].argmax(axis=1) == np.arange(30) % 3) > 0.7
    assert np.isneginf(wanted["kind"][:, 3]).all()
    assert np.corrcoef(wanted["size"][:, 0], items(30, seed=1)[0]["x"][:, 3])[0, 1] > 0.9


def test_the_programs_of_a_gpu_give_what_numpy_does(monkeypatch):
    (features, labels), views = items(120), VIEWS | {"bayes": View("words", NaiveBayes())}
    features["words"], ensemble = csr_array(features["x"].clip(0)), replace(ENSEMBLE, views=views)

    def outputs():
        state = ensemble.update(
            ensemble.init(features), features, labels, keys=np.arange(120, dtype="u4")
        )
        return ensemble.apply(ensemble.solve(state)[0], features)

    wanted = outputs()
    monkeypatch.setattr("ugcl_jax.exact.tiles.compiles_algebra", lambda: True)
    jax.tree.map(close, outputs(), wanted)


def test_a_state_of_the_host_goes_on_in_a_scan_whatever_its_padding_holds():
    data, start = items(60), ENSEMBLE.padded(train(items(20, seed=2)))
    spare = (
        {"x": np.full((10, 6), np.nan, "f")},
        {"kind": np.full(10, -1), "size": np.full(10, np.nan)},
    )
    batches = some(
        jax.tree.map(lambda *both: np.concatenate(both), data, spare), np.arange(70).reshape(2, -1)
    )
    state = jax.lax.scan(lambda s, b: (ENSEMBLE.update(s, *b), None), start, batches)[0]
    jax.tree.map(close, predict(state), predict(train(items(20, seed=2), data)))


def test_order_merging_and_forgetting_leave_no_trace():
    data, order = items(60), np.random.default_rng(0).permutation(60)
    parts, extra = [some(data, rows) for rows in np.split(order, [2, 35])], some(items(3, 2), [1])
    wanted = predict(train(data))
    for state in (
        train(*parts),
        ENSEMBLE.merge(train(parts[2]), train(*parts[:2])),
        ENSEMBLE.update(train(extra, data), *extra, weight=-1),
        ENSEMBLE.merge(train(data, extra), train(extra), weight=-1),
    ):
        jax.tree.map(close, predict(state), wanted)


def test_beyond_keep_any_order_keeps_the_same_items_and_a_small_class_leaves_its_room():
    (features, _), labels = items(102), np.repeat([0, 1, 2], [2, 50, 50])
    ensemble, data = Ensemble(VIEWS, 3, keep=22), (features, labels)
    chunks = np.array_split(np.random.default_rng(0).permutation(102), 5)
    whole, chunked = (
        train(*p, ensemble=ensemble).coreset for p in ([data], [some(data, c) for c in chunks])
    )
    assert whole.responses[""].sum(axis=0).tolist() == [2, 10, 10]
    jax.tree.map(np.testing.assert_array_equal, whole, chunked)


def test_a_traced_shrinkage_is_mapped_over():
    features, labels = items(40)
    state, values = train((features, labels["kind"] % 2), ensemble=LDA), jnp.array([1e-3, 10.0])

    def logits(shrinkage):
        return LDA.apply(LDA.solve(state, shrinkage)[0], features)

    mapped = jax.jit(jax.vmap(logits))(values)
    close(mapped, [logits(float(value)) for value in values])
    assert np.abs(mapped[0] - mapped[1]).max() > 0.1


def test_the_host_solves_in_float64_so_the_shrinkage_can_follow_the_data():
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    faint = rng.normal(size=(200, 1)) * 100 + np.c_[labels, -labels] * 0.02
    faint += rng.normal(0, 0.01, (200, 2))
    noisy = rng.normal(size=(200, 180)) + 0.2 * labels[:, None]
    chosen = [LDA.solve(train(({"x": x}, labels), ensemble=LDA))[0] for x in (faint, noisy)]
    powers = [params.targets[""].choices["lda"].log_shrinkage for params in chosen]
    assert powers[0] < -5 and powers[1] >= 0


def test_confidence_is_calibrated_on_unseen_items():
    rng, labels = np.random.default_rng(0), np.arange(4400) % 2
    x = rng.normal(size=(4400, 150)) + 0.15 * labels[:, None]
    params, _ = LDA.solve(train(({"x": x[:400]}, labels[:400]), ensemble=LDA))
    margins = np.diff(LDA.apply(params, {"x": x[400:]}))[:, 0]
    accuracy = np.mean((margins > 0) == labels[400:])
    assert np.mean(1 / (1 + np.exp(-np.abs(margins)))) == pytest.approx(accuracy, abs=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: ENSEMBLE.init({"z": x["x"]}), "read 'x'"),
        (lambda x, y: train((x, {"colour": y["kind"]})), "'colour', which is not among"),
        (lambda x, y: train((x, {"kind": y["kind"][:3]})), "the same K"),
        (lambda x, y: train((x, {"kind": y["kind"] + 2})), "there are 4 classes"),
        (lambda x, y: train((x, y["kind"])), "a dict"),
        (lambda x, y: train((x, y["kind"] % 2), ensemble=replace(LDA, targets=1)), "a label is 1"),
        (lambda x, y: ENSEMBLE.update(ENSEMBLE.init(x), x, y, keys=np.arange(3)), "keys has"),
        (lambda x, y: ENSEMBLE.update(ENSEMBLE.init(x), x, y, 0.5), "1 or -1"),
        (lambda x, y: ENSEMBLE.solve(train((x, {"kind": y["kind"]}))), "'size' has no item"),
        (lambda x, y: replace(ENSEMBLE, views={}), "at least one"),
        (lambda x, y: train((x, {"kind": y["kind"] / 2})), "a label is 0.5"),
        (lambda x, y: train((x, {"size": y["size"] * np.inf})), "should be finite"),
        (lambda x, y: train(({"x": x["x"] * np.nan}, y)), "not finite"),
        (lambda x, y: train((x, y), ({"x": x["x"][:, :1]}, y)), r"\(K, 6\) array"),
        (
            lambda x, y: ENSEMBLE.apply(ENSEMBLE.solve(train((x, y)))[0], {"x": x["x"][:, :1]}),
            "K, 6",
        ),
        (lambda x, y: KernelRidge(kernel="rbf"), "should be one of"),
    ],
)
def test_wrong_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(*items(9))


@pytest.mark.parametrize(
    ("numbers", "transform"),
    [
        (lambda x: np.exp(3 * x[:, 0] - 12), "log"),
        (lambda x: np.exp(3 * x[:, 0] - 12) * (x[:, 0] > x[:, 0].min()), "log"),
        (lambda x: x[:, 5], "none"),
    ],
    ids=["skewed", "with a zero", "a rare count"],
)
def test_a_numbers_transform_is_the_one_that_answers_best(numbers, transform):
    x = items(300)[0]["x"]
    x[:, 5] = (np.arange(300) % 50 == 0) * np.arange(300) / 50
    views = {"kernel": View("x", KernelRidge()), "exact": View("x", Linear(least=1e-8), weight=0)}
    ensemble = Ensemble(views, 0)
    params = ensemble.solve(train(({"x": x}, numbers(x)), ensemble=ensemble))[0]
    assert params.targets[""].head.describe() == {"transform": transform}
    assert ensemble.apply(params, {"x": x}).max() == pytest.approx(numbers(x).max(), rel=0.3)
