"""Learners with one frozen encoder and an exact readout, for any kind of label."""

from typing import Any, Literal

from ugcl_jax.errors import InputError
from ugcl_jax.methods.closed_form.learner import OneLabelLearner
from ugcl_jax.methods.closed_form.solving import ExactReadout
from ugcl_jax.methods.contract import Learner
from ugcl_jax.methods.frozen import Frozen
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.views.items.encoder_view import EncoderView
from ugcl_jax.methods.views.items.learner import ItemLearner


def closed_form(
    settings: Settings,
    encoder: Any,
    readout: Literal["lda", "ridge"] = "lda",
    *,
    standardise: bool = False,
) -> Learner:
    """A learner that reads a frozen encoder's vectors by exact streaming LDA or ridge regression.

    Args:
        settings: for the scenario, the target, `pooling` and `shrinkage`.
        encoder: an `Encoder`; a `Backbone`, such as that from `from_flax`, with the weights that
            its `init` gives; or a `Reservoir`. The first task fixes it, and its inputs' scaling.
        readout: for classes. With `regression`, it is always ridge.
        standardise: shrink each of the vectors' columns in proportion to its variance, for an
            encoder whose columns differ in scale.
    """
    if readout not in ("lda", "ridge"):
        raise InputError(f'readout is {readout!r}, but should be "lda" or "ridge"')
    return exact_learner(settings, encoder, ExactReadout(readout, standardise))


def exact_learner(settings: Settings, encoder: Any, readout: ExactReadout) -> Learner:
    """`closed_form`, with the whole readout given."""
    frozen = Frozen(settings, encoder)
    if settings.multi_target:
        return ItemLearner(settings, EncoderView(frozen, readout)).learner()
    return OneLabelLearner(settings, frozen, readout).learner()
