"""Finds a method by name, among ours, in an installed package or in a user's file."""

import runpy
from difflib import get_close_matches
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from ugcl_jax.errors import InputError
from ugcl_jax.methods.contract import Learner
from ugcl_jax.methods.recipes import RECIPES, Recipe
from ugcl_jax.methods.settings import DEFAULT_METHOD, Settings
from ugcl_jax.validation import validated

ENTRY_POINT_GROUP = "ugcl_jax.methods"


def make_learner(
    method: str = DEFAULT_METHOD, scenario: str = "graphs", **settings: Any
) -> Learner:
    """The named method for a scenario, with any `Settings` that differ from its defaults."""
    return find_recipe(method)(validated(Settings, settings | {"scenario": scenario}))


def find_recipe(name: str) -> Recipe:
    """The recipe for a name, an entry point's name, `module:function` or `file.py:function`."""
    if name in RECIPES:
        return RECIPES[name]
    place, colon, function = name.rpartition(":")
    if not colon:
        installed = entry_points(group=ENTRY_POINT_GROUP)
        if name in installed.names:
            return installed[name].load()
        names = [*RECIPES, *installed.names]
        close = get_close_matches(name.lower(), names, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the methods are {', '.join(names)}"
        if name.endswith(".py"):
            hint = f"name its function too, as in {name}:recipe"
        elif "," in name:
            hint = "give --method once for each"
        raise InputError(f"there is no method {name!r}; {hint}")
    try:
        members = runpy.run_path(place) if place.endswith(".py") else vars(import_module(place))
    except (OSError, ImportError, SyntaxError, ValueError) as error:
        raise InputError(f"the method {name} cannot be loaded: {error}") from None
    if not callable(members.get(function)):
        raise InputError(f"{place} has no function {function!r}; name one that takes the settings")
    return members[function]


def method_file(name: str) -> Path | None:
    """The file that defines a user's method, once `find_recipe` has found it."""
    if name in RECIPES:
        return None
    place = name.rpartition(":")[0] or entry_points(group=ENTRY_POINT_GROUP)[name].module
    return Path(place if place.endswith(".py") else str(import_module(place).__file__))
