"""DER++ and ER-ACE. Like a user's own methods, they need only public names."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from ugcl_jax.graphs.padded import Batch
from ugcl_jax.methods.gradient.strategies.replay import replay_strategy
from ugcl_jax.methods.gradient.strategy import Strategy
from ugcl_jax.methods.settings import Settings
from ugcl_jax.models.readouts.head import Outputs
from ugcl_jax.training.terms import Term


def der_plus_plus(settings: Settings) -> Strategy:
    """DER++ (Buzzega et al., 2020): replay of labels, and of the logits that items once had."""
    assert settings.distillation is not None
    term = Term("logits", logit_error, settings.distillation, weight_name="distillation")
    return replay_strategy(settings.model_copy(update={"teacher": "own-task"}), term)


def er_ace(settings: Settings) -> Strategy:
    """ER-ACE (Caccia et al., 2022): only in replay do old and new classes compete.

    The new classes must therefore be in the buffer. Its recipe sets `softmax="task"`.
    """
    return replace(replay_strategy(settings), replays_task=True)


def logit_error(student: Outputs, teacher: Outputs, batch: Batch, key: jax.Array) -> jax.Array:
    """The mean squared difference of the logits that each item's teacher had."""
    counted = batch.item_mask[:, None] & teacher.known
    errors = jnp.where(counted, student.logits - teacher.logits, 0)
    return jnp.square(errors).sum() / jnp.maximum(counted.sum(), 1)
