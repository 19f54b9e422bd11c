"""A lesson's background is evidence only about the fields that the lesson labels."""

import jax
import numpy as np
import pytest
from generated import RECEIPT_HEADER, receipt_rows, write_csv

from ugcl_jax import Model, load, to_graphs_tuple

pytestmark = pytest.mark.filterwarnings("ignore::ugcl_jax.errors.UgclWarning")

SMALL = {"random_features": 48}
ALL = "shop", "date", "total"


@pytest.fixture
def receipts(tmp_path):
    def table(documents, fields=ALL, background=""):
        rows = receipt_rows(documents, fields, background)
        return load(write_csv(tmp_path / "receipts.csv", RECEIPT_HEADER, rows))

    return table


def backgrounds(model):
    """How many boxes are background for just these fields."""
    parts = model.state.extras.get("backgrounds", {})
    return {key: part.extras["targets"][""]["counts"].sum() for key, part in parts.items()}


def assert_alike(model, expected, data):
    found, wanted = (m.predict(data, probabilities=True).probabilities for m in (model, expected))
    assert found.keys() == wanted.keys()
    for label, own in wanted.items():
        np.testing.assert_allclose(found[label], own, atol=2e-3, err_msg=label)


@pytest.mark.parametrize("background", ["", "other"])
def test_a_field_from_few_receipts_joins_one_from_many_in_any_order(receipts, background, tmp_path):
    many = receipts(range(24), ["shop"], background)
    few, test = receipts(range(30, 34), ["date", "total"], background), receipts(range(40, 46))
    first, second = (Model.create(lesson, **SMALL) for lesson in (many, few))
    first.learn(few).save(tmp_path / "model")
    model = Model.load(tmp_path / "model")
    assert model.predict(test).labels.tolist() == test.labels.tolist()
    assert backgrounds(model) == {("shop",): 24 * 5, ("date", "total"): 4 * 5}
    assert sorted(model.state.classes) == ["date", "other", "shop", "total"]
    assert_alike(second.learn(many), model, test)
    assert_alike(first.merge(second), model, test)
    assert_alike(model.forget(few), first, test)
    assert backgrounds(model.forget(many).forget(few)) == {}


def test_the_same_receipts_become_background_for_each_field_that_they_are_taught(receipts):
    shops, dates, test = receipts(range(6), ["shop"]), receipts(range(6), ["date"]), receipts([9])
    first, second = (Model.create(lesson, **SMALL) for lesson in (shops, dates))
    model = first.learn(dates)
    assert backgrounds(model) == {("date", "shop"): 6 * 4, ("shop",): 6}
    assert backgrounds(first.merge(second))["date", "shop"] == 6 * 4
    assert backgrounds(model.learn(shops)) == backgrounds(model)
    assert model.predict(test).labels.tolist() == [*["shop"] * 2, "date", *["other"] * 4]


def test_lessons_with_the_same_fields_are_one_lesson(receipts):
    model = Model.create(receipts(range(4)), **SMALL).learn(receipts(range(4, 8)))
    assert "groups" not in model.state.model
    assert_alike(model, Model.create(receipts(range(8)), **SMALL), receipts([9]))


def test_a_correction_that_spells_out_its_background_is_about_every_field(receipts):
    model = Model.create(receipts(range(4)), **SMALL).learn(receipts([5], ["date"], "other"))
    assert backgrounds(model) == {tuple(sorted(ALL)): 4 * 3 + 6}


def test_fields_are_added_with_nothing_kept_and_answer_under_jit(receipts):
    model = Model.create(receipts(range(24), ["shop"]), keep=0, **SMALL)
    model, test = model.learn(receipts(range(30, 36), ["date", "total"])), receipts([40])
    assert model.predict(test).labels.tolist() == test.labels.tolist()
    scores = model.learner.score(model.state, test.items())
    logits = jax.jit(model.learner.predict)(model.state.model, to_graphs_tuple(test.graphs))
    np.testing.assert_allclose(logits[test.items().index], scores, atol=1e-2)
