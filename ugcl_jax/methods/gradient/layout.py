"""Parameters as one flat vector, which is what transforms see, and few kernels update."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.models.params import Params


@dataclass(frozen=True)
class ParameterLayout:
    """Where each parameter lies in the flat vector, in the order of `ravel_pytree`."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, params: Params) -> "ParameterLayout":
        leaves, structure = jax.tree.flatten(params)
        return cls(structure, tuple(leaf.shape for leaf in leaves))

    def flatten(self, params: Params) -> np.ndarray:
        """On the host, as float32. A scalar stands for a whole leaf."""
        leaves = map(np.broadcast_to, jax.tree.leaves(params), self.shapes)
        return np.concatenate([leaf.ravel().astype(np.float32, copy=False) for leaf in leaves])

    def unflatten(self, flat: Any) -> Params:
        """On the host or under `jit`."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        split: Any = np.split if isinstance(flat, np.ndarray) else jnp.split
        parts = zip(split(flat, ends[:-1]), self.shapes, strict=True)
        return jax.tree.unflatten(self.structure, [part.reshape(shape) for part, shape in parts])
