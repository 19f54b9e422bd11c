"""Named targets and numbers, for every method, and what exact learners know of their answers."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
from generated import QUICK, SCENARIOS, assert_same, easy_dataset
from scipy.special import expit, softmax
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

import ugcl_jax as ugcl
from ugcl_jax import metrics
from ugcl_jax.exact.fitting import HeldOut
from ugcl_jax.graphs.labels import Column, join_labels, split_labels
from ugcl_jax.methods.builtin import RECIPES
from ugcl_jax.methods.closed_form import calibration
from ugcl_jax.methods.contract import state_bytes
from ugcl_jax.training.losses import masked_binary_cross_entropy

pytestmark = pytest.mark.filterwarnings("ignore:.*no effect on")
RNG = np.random.default_rng(0)


def with_targets(scenario, *names, seed=0):
    """Targets that follow from the class, each blank on another third of the items."""
    dataset = easy_dataset(scenario, seed=seed)
    kinds = np.unique(dataset.labels, return_inverse=True)[1]
    values = {"odd": kinds % 2, "low": kinds < 2, "third": kinds % 3, "size": 100 + 2.5 * kinds}
    blank = np.random.default_rng(seed).random((len(names), len(kinds))) < 0.3
    return dataset.with_targets(
        {name: np.where(blank[at], None, values[name]) for at, name in enumerate(names)}
    )


@cache
def stream_of(scenario, *names):
    return ugcl.make_stream(with_targets(scenario, *names), ugcl.StreamOptions(test_share=0.3))


def finished(method, stream):
    learner = ugcl.make_learner(method, **stream.problem, **QUICK)
    return learner, ugcl.run_stream(learner, stream)


EVERY_KIND = "finetune ewc twp lwf gem er-gs-ls er-gnn joint independent gesn-replay gesn-slda"


@pytest.mark.parametrize(
    ("method", "scenario"),
    [(method, "graphs") for method in EVERY_KIND.split()]
    + [(method, scenario) for method in ("joint", "gesn-ridge") for scenario in SCENARIOS[1:]]
    + [("analytic", scenario) for scenario in SCENARIOS],
)
@pytest.mark.slow
def test_each_target_is_a_task_that_is_learnt_and_with_a_memory_kept(method, scenario):
    assert method in RECIPES
    stream = stream_of(scenario, "odd", "third")
    learner, run = finished(method, stream)
    assert metrics.diagonal(run.matrix) > 95
    assert run.ap > 90 or method in ("finetune", "ewc", "twp", "lwf")
    if method in ("analytic", "joint", "gesn-replay", "gesn-slda"):
        items = stream.dataset.items()
        logits = jax.jit(learner.predict)(run.state.model, ugcl.to_graphs_tuple(items.graphs))
        np.testing.assert_allclose(
            logits[: len(items), :5], learner.score(run.state, items), atol=0.05
        )


def test_joint_training_holds_an_item_once_for_all_its_targets():
    stream = stream_of("graphs", "odd", "third")
    memory = finished("joint", stream)[1].state.memory
    assert len(memory) == np.sum(stream.parts == "train")
    assert sorted(memory.labels) == sorted(stream.dataset.labels[stream.parts == "train"])


@pytest.mark.parametrize("method", ["analytic", "gesn-ridge", "er", "majority"])
def test_a_number_is_learnt_task_by_task(method):
    dataset = easy_dataset("graphs")
    kinds = np.unique(dataset.labels, return_inverse=True)[1]
    numbers = 1000 + 50.0 * kinds
    tasks = (np.arange(len(kinds)) % 2).astype(str).astype(object)
    dataset = replace(dataset, labels=numbers.astype(str).astype(object), task=tasks)
    run = finished(method, ugcl.make_stream(dataset, ugcl.StreamOptions(metric="rmse")))[1]
    assert len(run.matrix) == 2
    low, high = (0.7, 1.4) if method == "majority" else (0, 0.25)
    assert low < run.ap / numbers.std() < high


def test_a_learner_for_other_labels_is_refused():
    with pytest.raises(ugcl.InputError, match="multi_target"):
        ugcl.run_stream(ugcl.make_learner("majority"), stream_of("graphs", "odd"))
    with pytest.raises(ugcl.InputError, match="without multi_target"):
        learner = ugcl.make_learner("majority", multi_target=True)
        learner.learn(learner.init(0), easy_dataset("graphs").items())


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_target_answers_alike_whatever_is_learnt_beside_it(scenario):
    dataset, asked = with_targets(scenario, "odd", "size", "third"), easy_dataset(scenario)

    def train(*updates):
        first, *later = (
            replace(dataset, targets={name: dataset.targets[name] for name in names})
            for names in updates
        )
        model = ugcl.Model.create(first, random_features=48)
        for update in later:
            model = model.learn(update)
        return model

    alone, after = train(["odd"]), train(["odd"], ["size", "third"])
    together = train(["third", "size", "odd"])
    answers = [model.predict(asked).targets["odd"].positive for model in (alone, after, together)]
    # In one graph, the scales are those of all labelled nodes.
    np.testing.assert_allclose(answers[1], answers[2 * (scenario == "nodes")], atol=0.01)
    np.testing.assert_allclose(answers[2], answers[0], atol=0.03)
    scores = after.evaluate(with_targets(scenario, "odd", "size", "third"))["targets"]
    assert scores["size"]["r2"] > 0.95 and scores["third"]["accuracy"] > 95


@pytest.mark.parametrize("keep", [8192, 40, 0])
def test_many_targets_cost_little_more_than_one(keep):
    dataset, sizes = easy_dataset("graphs"), []
    kinds = np.unique(dataset.labels, return_inverse=True)[1]
    for count in (1, 8):
        blank = RNG.random((count, len(kinds))) < 0.2
        targets = {f"t{at}": np.where(blank[at], None, (kinds + at) % 6 < 3) for at in range(count)}
        model = ugcl.Model.create(dataset.with_targets(targets), random_features=48, keep=keep)
        sizes.append(state_bytes(model.state))
    assert sizes[1] < 1.7 * sizes[0]
    assert model.evaluate(dataset.with_targets(targets))["auc"] > 98
    assert model.describe()["keeps"]["vectors"] <= keep


def test_a_target_that_loses_kept_items_to_another_still_answers():
    model = ugcl.Model.create(with_targets("graphs", "odd"), random_features=48, keep=60)
    state, before = model.state, jax.tree.map(np.copy, model.state.model)
    later = model.learn(with_targets("graphs", "third", seed=1))
    assert later.state.extras.ensemble.coreset.responses["odd"].sum() < 40
    assert later.evaluate(with_targets("graphs", "odd", seed=2))["auc"] > 98
    assert_same(state.model, before)


def test_labels_of_named_targets_hold_any_text():
    columns = {
        'a "b", ü': Column(np.array(["1", "", '{"x"}'], object), False),
        "n": Column(np.array(["", "", "-2.5"], object), True),
    }
    labels = join_labels(columns)
    assert labels[1] == ""
    assert {name: (list(cells), kind) for name, (cells, kind) in split_labels(labels).items()} == {
        name: (list(cells), kind) for name, (cells, kind) in columns.items()
    }


def test_an_unknown_goal_gives_no_loss_and_no_gradient():
    logits, targets = RNG.normal(size=(3, 2)), np.array([[1, np.nan], [0, 1], [np.nan, np.nan]])
    loss, slope = jax.value_and_grad(masked_binary_cross_entropy)(logits, targets, np.ones(2, bool))
    chances = np.where(targets == 1, expit(logits), expit(-logits))[~np.isnan(targets)]
    assert loss == pytest.approx(-np.log(chances).sum() / 2, rel=1e-5)
    np.testing.assert_array_equal(slope == 0, np.isnan(targets))


@pytest.mark.parametrize("count", [2, 4])
def test_ranking_scores_are_scikit_learns(count):
    codes = RNG.integers(count, size=300)
    logits = np.round(np.eye(count)[codes] + RNG.normal(size=(300, count)), 9 * (count > 2))
    chances, truth = softmax(logits, axis=1).round(12), np.eye(count)[codes]
    columns = [1] if count == 2 else slice(None)
    found = metrics.ranking_scores(codes, logits)
    assert found["auc"] == pytest.approx(
        100 * roc_auc_score(truth[:, columns], chances[:, columns])
    )
    expected = average_precision_score(truth[:, columns], chances[:, columns])
    assert found["average_precision"] == pytest.approx(100 * expected)
    briers = [brier_score_loss(truth[:, c], chances[:, c]) for c in range(count)]
    assert found["brier"] == pytest.approx(briers[1] if count == 2 else sum(briers))


def test_overconfident_scores_of_an_even_sample_become_true_probabilities():
    codes, counts = np.arange(4000) % 2, np.array([9500.0, 500.0])
    x = RNG.normal(2 * codes - 1, 1)
    held_out = HeldOut(np.c_[-3 * x, 3 * x + 1], codes, codes >= 0, {})
    check, info = calibration.check_target(held_out, counts, ("no", "yes"))
    x = np.linspace(-2, 2, 9)
    found = softmax(calibration.observed_logits(np.c_[-3 * x, 3 * x + 1], counts, check), axis=1)[
        :, 1
    ]
    np.testing.assert_allclose(found, expit(2 * x + np.log(500 / 9500)), atol=0.06)
    assert info["estimate"]["macro_accuracy"] == pytest.approx(84, abs=2)


def test_an_interval_is_even_under_the_numbers_transform():
    truth = np.exp(RNG.normal(0, 3, 2000))
    given = truth * np.exp(RNG.normal(0, 0.5, 2000))
    held_out = HeldOut(given[:, None], truth, truth > 0, {})
    check = calibration.check_target(held_out, np.array([2000]), (), transform=1)[0]
    low, high = calibration.interval_ends(check, given, 0.9)
    assert low.min() > 0
    assert ((low < truth) & (truth < high))[given > 10].mean() == pytest.approx(0.9, abs=0.05)


def test_an_interval_takes_the_conformal_rank():
    check = {"errors": np.arange(1.0, 20)}
    assert [calibration.half_width(check, share) for share in (0.5, 0.9, 0.95, 0.96)] == [
        10,
        18,
        19,
        None,
    ]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_items_of_an_unseen_class_are_novel_and_about_5_per_cent_of_others_pass_095(scenario):
    dataset = easy_dataset(scenario, each=20 if scenario == "nodes-in-graphs" else 100)
    is_new, is_held = dataset.labels == dataset.labels[0], np.arange(len(dataset)) % 5 < 2
    known = replace(dataset, labels=np.where(is_new | is_held, "", dataset.labels))
    answers = ugcl.Model.create(known, random_features=48).predict(dataset, novelty=True)
    ordinary = is_held & ~is_new
    assert np.mean(answers.novelty[is_new] > 0.9) > 0.9
    assert 0.01 < np.mean(answers.novelty[ordinary] > 0.95) < 0.12
    label_of = dict(zip(dataset.ids, known.labels, strict=True))
    nearest = np.array([label_of[name] for name in answers.nearest[ordinary]])
    assert np.mean(nearest == dataset.labels[ordinary]) > 0.95


def test_novelty_in_another_network_goes_by_the_nodes_own_features():
    dataset = easy_dataset("nodes", each=60)
    new = dataset.labels[0]
    known = replace(dataset, labels=np.where(dataset.labels == new, "", dataset.labels))
    other = easy_dataset("nodes", each=60, seed=1)
    other = replace(other, keys=other.keys + "x")
    shares = ugcl.Model.create(known, random_features=48).predict(other, novelty=True).novelty
    assert shares[other.labels == new].min() > 0.95 > 0.6 > shares[other.labels != new].mean()
