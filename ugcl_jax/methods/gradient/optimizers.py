"""The optimiser of one task: the default one, or a user's.

Either is a pytree that gives an optax transformation of the flat parameters when it is called.
Its arrays are traced, so tasks of different lengths share a compiled step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from ugcl_jax.errors import InputError
from ugcl_jax.methods.gradient.layout import ParameterLayout
from ugcl_jax.methods.settings import OptimizerSettings
from ugcl_jax.models.checks import blamed, check_signature, described
from ugcl_jax.models.params import Params

OptimizerFactory: TypeAlias = Callable[[ParameterLayout, Params, int], Partial]
"""From a task's layout, the mask of the parameters that decay, and its number of steps."""

EXPECTED = "be an optax transformation, or a function from a task's number of steps to one"


def optimizer_factory(settings: OptimizerSettings, optimizer: Any = None) -> OptimizerFactory:
    """`optimizer`, or else AdamW with a rate that falls to zero along a cosine in each task."""
    if optimizer is None:
        return partial(_default, settings)
    if _is_transformation(optimizer):
        return lambda layout, decays, steps: Partial(_OnTree(optimizer, layout))
    if not callable(optimizer):
        raise InputError(f"optimizer should {EXPECTED}, but is {described(optimizer)}")
    function = optimizer.func if isinstance(optimizer, partial) else optimizer
    if str(getattr(function, "__module__", "")).startswith("optax."):
        # It would take the number of steps for its learning rate.
        raise InputError(f"optimizer should {EXPECTED}; call it, as in optax.adam(1e-3)")
    check_signature("optimizer, if it is no optax transformation,", optimizer, "steps")

    @cache
    def for_steps(steps: int) -> Any:
        with blamed("optimizer", EXPECTED):
            made = optimizer(steps)
        if not _is_transformation(made):
            raise InputError(f"optimizer should {EXPECTED}, but gave {described(made)}")
        return made

    return lambda layout, decays, steps: Partial(_OnTree(for_steps(steps), layout))


def _default(
    settings: OptimizerSettings, layout: ParameterLayout, decays: Params, steps: int
) -> Partial:
    decay = settings.weight_decay * layout.flatten(decays)
    return Partial(_cosine_adamw, np.float32(settings.learning_rate), decay, np.float32(steps))


def _cosine_adamw(rate: jax.Array, decay: jax.Array, steps: jax.Array) -> Any:
    # Optax's schedule cannot take a traced length, so it is given the share of the task.
    falling = optax.cosine_decay_schedule(1.0, 1)
    return optax.adamw(lambda count: rate * falling(count / steps), weight_decay=decay)


@dataclass(frozen=True)
class _OnTree:
    """Shows a user's optimiser the parameters as their tree, without the class mask."""

    optimizer: Any
    layout: ParameterLayout

    def __call__(self) -> Any:
        return optax.GradientTransformationExtraArgs(self._init, self._update)

    def _init(self, flat: jax.Array) -> Any:
        with blamed("the optimizer's init", "take the parameters"):
            return self.optimizer.init(self._tree(flat))

    def _update(
        self, gradient: jax.Array, state: Any, flat: jax.Array, *, value: Any, value_fn: Any
    ) -> tuple[jax.Array, Any]:
        gradients = self._tree(gradient)
        expected = "take gradients, its state and parameters, and give updates like them"
        with blamed("the optimizer's update", expected):
            updates, state = optax.with_extra_args_support(self.optimizer).update(
                gradients,
                state,
                self._tree(flat),
                value=value,
                grad=gradients,
                value_fn=lambda tree: value_fn(self._flat(tree)),
            )
            return self._flat(updates).reshape(flat.shape), state

    def _tree(self, flat: jax.Array) -> Params:
        params = self.layout.unflatten(flat)
        return params | {"head": {key: params["head"][key] for key in ("kernel", "bias")}}

    def _flat(self, tree: Params) -> jax.Array:
        head = tree["head"] | {"known": jnp.zeros_like(tree["head"]["bias"])}
        return ravel_pytree(tree | {"head": head})[0]


def _is_transformation(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("init", "update"))
