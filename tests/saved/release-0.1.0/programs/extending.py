import ugcl_jax as ugcl


def old_logits(student, teacher, batch, key):
    mask = batch.item_mask
    return ugcl.distillation_loss(student.logits, teacher.logits, teacher.known, mask, 2.0)


def er_logits(settings):
    term = ugcl.Term("logits", old_logits, weight=settings.gamma)
    return ugcl.trained(settings, ugcl.replay_strategy(settings, term))


stream = ugcl.make_stream(ugcl.load("nci"), ugcl.StreamOptions(classes=["10", "11", "15", "16"]))
settings = ugcl.Settings(scenario=stream.dataset.scenario, epochs=2)
run = ugcl.run_stream(er_logits(settings), stream)
assert "logits" in run.log[-1]["losses"]

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree


def pull(gradient, step, anchor):
    shift = step.flat - anchor
    return gradient + 0.2 * shift, jnp.stack([0.1 * shift @ shift])


def anchored(stage):
    if stage.state.tasks:
        return ugcl.Transform(pull, held=ravel_pytree(stage.params)[0], names=("penalty",))


run = ugcl.run_stream(ugcl.trained(settings, ugcl.Strategy(transform=anchored)), stream)
assert run.log[-1]["losses"]["penalty"][-1] > 0
