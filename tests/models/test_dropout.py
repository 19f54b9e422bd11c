from dataclasses import replace

import jax
import numpy as np
import pytest
from generated import CLASSES, QUICK, as_jraph, assert_same, easy_dataset, random_graphs

import ugcl_jax as ugcl
from ugcl_jax.graphs.batching import batches
from ugcl_jax.plugins import find_recipe

KEY = jax.random.key(1)
NETWORK = ugcl.Network(False, 8, 2, dropout=0.5)


def params_of(network):
    params = ugcl.with_classes(network.init(jax.random.key(0), 5), 8)
    params["head"]["kernel"] = np.eye(8, 32, dtype="f")
    return params


def test_dropout_acts_in_training_only_and_follows_its_key():
    graph, params = as_jraph(random_graphs([30])), params_of(NETWORK)
    plain = replace(NETWORK, dropout=0).apply(params, graph).logits
    np.testing.assert_array_equal(NETWORK.apply(params, graph).logits, plain)
    first, again, other = (
        NETWORK.training(key).apply(params, graph).logits for key in (KEY, KEY, jax.random.key(2))
    )
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)
    assert not np.allclose(first, plain)


def test_a_traced_rate_replaces_the_networks_own_and_keeps_the_mean():
    network = replace(NETWORK, layer="sgc")
    graph, params = as_jraph(random_graphs([30])), params_of(network)

    def logits(key, rate):
        return network.training(key, rate).apply(params, graph).logits[:, :8]

    many, keys = jax.jit(jax.vmap(logits, (0, None))), jax.random.split(KEY, 2000)
    plain, dropped = network.apply(params, graph).logits[:, :8], many(keys, 0.25)
    np.testing.assert_allclose(many(keys, 0.0)[0], plain, atol=1e-6)
    assert np.mean(dropped == 0) == pytest.approx(0.25, abs=0.01)
    np.testing.assert_allclose(dropped.mean(axis=0), plain, atol=0.1)


def test_a_network_without_dropout_draws_nothing_whatever_the_rate():
    network, graph = replace(NETWORK, dropout=0), as_jraph(random_graphs([5]))
    params = params_of(network)
    program = jax.make_jaxpr(lambda rate: network.training(KEY, rate).apply(params, graph))(0.5)
    assert "random" not in str(program)


def test_padding_and_a_plan_change_no_draw():
    graphs, network, params = random_graphs([30]), NETWORK.training(KEY), params_of(NETWORK)
    ((_, packed),) = batches(graphs)
    planned = network.apply(params, packed.graph, plan=packed.plan).logits
    bare = network.apply(params, as_jraph(graphs)).logits
    np.testing.assert_allclose(planned[:30], bare, atol=1e-5)


@pytest.mark.parametrize("rate", [-0.1, 1])
def test_a_rate_out_of_range_is_refused(rate):
    for build in (ugcl.Network, lambda **given: ugcl.make_learner("er", **given)):
        with pytest.raises(ugcl.InputError, match=f"dropout is {rate}"):
            build(dropout=rate)


def test_a_loaded_model_trains_with_its_saved_dropout(tmp_path):
    data = easy_dataset("graphs", CLASSES[:2], each=6)
    model, plain = (ugcl.Model.create(data, "finetune", **QUICK, dropout=p) for p in (0.5, 0))
    model.save(tmp_path / "m")
    later = easy_dataset("graphs", CLASSES[:2], each=6, seed=1)
    updated, loaded = model.learn(later), ugcl.Model.load(tmp_path / "m")
    assert_same(loaded.learn(later).state, updated.state)
    without = replace(loaded, architecture=plain.architecture).learn(later)
    heads = (each.state.model["params"]["head"]["kernel"] for each in (updated, without))
    assert not np.allclose(*heads)


def test_a_recipe_that_declares_its_own_dropout_reads_it():
    class Mine(ugcl.Settings):
        dropout: float = 0.1

    mine = ugcl.recipe(Mine, reads=["epochs"])(find_recipe("majority").build)
    assert mine.effective(Mine(dropout=0.3)) == {"epochs": 50, "dropout": 0.3}
