"""What users pass in Python: tables of options, NumPy's numbers, and tasks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import easy_dataset
from pydantic import model_validator

import ugcl_jax as ugcl
from ugcl_jax.validation import validated


class Ordered(ugcl.Settings):
    @model_validator(mode="after")
    def check(self):
        if self.beta > self.gamma:
            raise ValueError("beta should be at most gamma")
        return self


@pytest.mark.parametrize(
    ("table", "values", "message"),
    [
        (ugcl.Settings, {"epochs": -1}, "epochs is -1, but should be greater than 0"),
        (ugcl.Settings, {"epochs": np.int64(-1)}, "epochs is -1, but should be greater than 0"),
        (ugcl.Settings, {"epoch": 1}, "unknown key 'epoch'; did you mean epochs?"),
        (ugcl.StreamOptions, {"folds": 1}, "folds is 1, but should be greater than or equal to 2"),
        (ugcl.ReadOptions, {"max_nodes": 0}, "max_nodes is 0, but should be greater than 0"),
        (Ordered, {"beta": 1}, "beta should be at most gamma"),
    ],
)
def test_a_wrong_option_gives_one_line(table, values, message):
    with pytest.raises(ugcl.InputError) as raised:
        table(**values)
    assert str(raised.value) == message


def test_a_configs_mistake_names_its_table():
    with pytest.raises(ugcl.InputError, match=r"^learner\.epochs is -1"):
        validated(ugcl.Settings, {"epochs": -1}, "learner")


@pytest.mark.parametrize("array", [np.array, jnp.array, lambda values: list(np.array(values))])
def test_the_numbers_of_arrays_are_taken_as_pythons(array):
    plain = {"classes": [1, -1], "task_sizes": [2, 1]}
    given = {key: array(values) for key, values in plain.items()}
    assert ugcl.StreamOptions(**given) == ugcl.StreamOptions(**plain)
    assert ugcl.ReadOptions(target=array([2024])).target == ("2024",)
    settings = ugcl.Settings(epochs=array([3])[0], beta=array([0.25])[0], fanouts=array([4, 2]))
    assert settings == ugcl.Settings(epochs=3, beta=0.25, fanouts=(4, 2))


def test_a_task_and_a_dataset_stand_for_their_graphs():
    dataset = easy_dataset("graphs")
    for given in (dataset, ugcl.make_stream(dataset).task(1)):
        both = map(ugcl.to_graphs_tuple, (given, given.graphs))
        jax.tree.map(np.testing.assert_array_equal, *both)
    with pytest.raises(ugcl.InputError, match="but got Stream"):
        ugcl.to_graphs_tuple(ugcl.make_stream(dataset))
