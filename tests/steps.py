"""One training step's loss and gradient, by the learner's own paths."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
from generated import QUICK, easy_dataset
from ugcl_jax.methods.gradient.branches import Setup, Stage, task_sources, with_teacher_outputs
from ugcl_jax.methods.gradient.layout import ParameterLayout
from ugcl_jax.methods.gradient.step import Step, step_loss
from ugcl_jax.methods.gradient.training import with_transforms
from ugcl_jax.methods.memory.buffer import BalancedBuffer

import ugcl_jax as ugcl
from ugcl_jax.graphs.devices import mesh_of, place, whole
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.gradient import terms
from ugcl_jax.methods.targets import ClassMasks
from ugcl_jax.models.backbones.custom import as_classifier

TERMS = (
    terms.classification("replay", 0.0, "stored"),
    terms.local_structure(0.3, 2),
    terms.global_structure(0.7),
)


def second_task(scenario, **changes):
    """The sources of a second task, and student parameters that differ from the teacher's."""
    stage, student = second_stage(scenario, **changes)
    return sources_of(stage), student


def second_stage(scenario, network=None, dataset=None, **changes):
    settings = ugcl.Settings(
        scenario=scenario, **QUICK | {"batch_size": 7, "replay_size": 5} | changes
    )
    stream, rng = ugcl.make_stream(dataset or easy_dataset(scenario)), np.random.default_rng(0)
    network = network or ugcl.Network(scenario == "graphs", 8, 2, settings.backbone)
    network = as_classifier(network, scenario == "graphs")
    classes = tuple(sorted(set(stream.dataset.labels)))
    params = network.init(jax.random.key(0), ugcl.to_graphs_tuple(stream.dataset.graphs))
    teacher = ugcl.with_classes(jax.device_get(params), len(classes))
    memory = BalancedBuffer.of(settings)(None, stream.task(0), rng)
    state = ugcl.State(0, 1, classes, memory=memory)
    setup = Setup(settings, network, UNITS[scenario], TERMS, mesh_of(settings.devices))
    student = jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype("f"), teacher)
    student["head"]["known"] = teacher["head"]["known"]
    return Stage(setup, state, teacher, stream.task(1)), ParameterLayout.of(student).flatten(
        student
    )


def sources_of(stage):
    masks = ClassMasks(*[stage.params["head"]["known"] > 0] * 3)
    return with_teacher_outputs(stage, task_sources(stage, masks))


def arguments(sources, flat, plain=False):
    """The arguments of `gradient_and_terms`; with `plain`, without any of the fast paths."""
    mesh = sources[0].branch.mesh
    inputs = [next(source.inputs(1)) for source in sources]
    if plain:
        inputs = [
            i._replace(taught=None, steps=i.steps._replace(batch=i.steps.batch._replace(plan=None)))
            for i in inputs
        ]
    flat, contexts, number = place((flat, [s.context for s in sources], np.int32(0)), mesh)
    return tuple(source.branch for source in sources), flat, contexts, inputs, number


def step_gradient(step):
    return jax.grad(partial(step_loss, step), has_aux=True)(step.flat)


def gradient_and_terms(branches, *rest, transform=None):
    def step(flat, contexts, inputs, number):
        given = Step(flat, number, branches, contexts, inputs)
        gradient, parts = step_gradient(given)
        return transform.rule(gradient, given, transform.held) if transform else (gradient, parts)

    return jax.device_get(jax.jit(lambda *rest: whole(step(*rest), branches[0].mesh))(*rest))


def transformed(method, scenario="graphs"):
    """The sources of a second task under `gem` or `twp`, flat parameters, and the transform."""
    stage, student = second_stage(scenario)
    strategy = ugcl.make_strategy(method, stage.setup.settings)
    stage = stage._replace(setup=stage.setup._replace(terms=()))
    extras = {"origins": np.arange(len(stage.state.memory)) % 3} if method == "gem" else {}
    transform = strategy.transform(stage._replace(state=replace(stage.state, extras=extras)))
    return with_transforms(sources_of(stage), [transform])[0], student, transform
