"""Random ReLU features: a fixed, wide nonlinearity between an encoder and a linear readout."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ugcl_jax.models.network import Params


@dataclass(frozen=True)
class Lift:
    """Does nothing yet."""

    def fit(self, key: jax.Array, vectors: np.ndarray) -> Params:
        return {}

    def apply(self, params: Params, vectors: Any) -> Any:
        return vectors
