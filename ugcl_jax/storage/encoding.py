"""A learner's state as JSON and named arrays, and back. Nothing is pickled."""

from typing import Any

import jax
import numpy as np
from scipy import sparse

from ugcl_jax.graphs.collection import GraphSet, Items, csr
from ugcl_jax.methods.contract import State

RECORDS: dict[str, type] = {"state": State, "items": Items, "graphs": GraphSet}


def encode(value: Any, arrays: dict[str, np.ndarray], path: str = "") -> Any:
    """`value` as JSON, with its arrays added to `arrays` under their paths.

    Whatever is not a scalar becomes an object whose one key names its type.
    """

    def fields(values: dict[Any, Any]) -> dict[str, Any]:
        if not all(isinstance(key, str) for key in values):
            raise TypeError(f"{path} cannot be saved: the keys of a dict must be text")
        return {key: encode(part, arrays, f"{path}/{key}") for key, part in values.items()}

    if value is None or isinstance(value, str | int | float):
        return value
    for name, record in RECORDS.items():
        if isinstance(value, record):
            return {name: fields(vars(value))}
    if isinstance(value, dict):
        return {"dict": fields(value)}
    if isinstance(value, list | tuple):
        parts = [encode(part, arrays, f"{path}/{at}") for at, part in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": parts}
    if sparse.issparse(value):
        rows = {"values": value.data, "columns": value.indices, "starts": value.indptr}
        return {"csr": fields(rows | {"width": int(value.shape[1])})}
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
        raise TypeError(f"{path} cannot be saved: a state may not hold a {type(value).__name__}")
    array = np.asarray(value, order="C")
    if array.dtype.kind in "OU":
        return {"text": array.tolist()}
    while path in arrays:
        path += "'"
    arrays[path] = array
    return {"array": path}


def decode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    """The inverse of `encode`. Named tuples come back as plain ones."""
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "array":
        return arrays[content]
    if kind == "text":
        return np.array(content, object)
    if kind in ("list", "tuple"):
        parts = [decode(part, arrays) for part in content]
        return parts if kind == "list" else tuple(parts)
    fields = {key: decode(part, arrays) for key, part in content.items()}
    if kind == "csr":
        matrix = csr(**fields)
        matrix.check_format()  # SciPy's kernels do not check indices.
        return matrix
    return fields if kind == "dict" else RECORDS[kind](**fields)
