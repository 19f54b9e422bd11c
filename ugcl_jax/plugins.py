"""Finds a method by name, among ours, in an installed package or in a user's file."""

import runpy
from difflib import get_close_matches
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from ugcl_jax.errors import InputError
from ugcl_jax.methods.builtin import RECIPES
from ugcl_jax.methods.contract import Learner
from ugcl_jax.methods.recipe import Recipe, warn_of_unread
from ugcl_jax.methods.settings import DEFAULT_METHOD
from ugcl_jax.models.checks import check_signature
from ugcl_jax.validation import validated

ENTRY_POINT_GROUP = "ugcl_jax.methods"


def make_learner(
    method: str = DEFAULT_METHOD,
    scenario: str = "graphs",
    *,
    network: Any = None,
    optimizer: Any = None,
    encoder: Any = None,
    **settings: Any,
) -> Learner:
    """The named method for a scenario, with any `Settings` that differ from its defaults.

    Args:
        method: a name, `module:function` or `file.py:function`.
        scenario: that of the data.
        network: for a method that trains one, as in `trained`.
        optimizer: for any trained method, as in `trained`.
        encoder: for `analytic` and the `gesn` methods, as in `closed_form`.
        settings: one that departs from its default, and has no effect, gets a warning.
    """
    recipe = find_recipe(method)
    chosen = validated(recipe.settings_type, settings | {"scenario": scenario})
    given = {"network": network, "optimizer": optimizer, "encoder": encoder}
    parts = {role: part for role, part in given.items() if part is not None}
    for role in parts.keys() - recipe.parts(recipe.resolved(chosen)).keys():
        usual = "gesn-slda or gesn-replay" if role == "encoder" else "er or ewc"
        raise InputError(f"{method} has no {role} to replace; a method such as {usual} has")
    warn_of_unread(recipe.idle_keys(chosen, parts), [method])
    return recipe(chosen, **parts)


def find_recipe(name: str, files: dict[str, dict[str, Any]] | None = None) -> Recipe:
    """The recipe for a name, an entry point's name, `module:function` or `file.py:function`.

    Args:
        name: the method's.
        files: the names that each file run so far has defined, so that none is run twice.
    """
    found = _find(name, {} if files is None else files)
    if isinstance(found, Recipe):
        return found
    check_signature(f"the method {name}", found, "settings")
    return Recipe(found)


def _find(name: str, files: dict[str, dict[str, Any]]) -> Any:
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
        if place.endswith(".py") and place not in files:
            files[place] = runpy.run_path(place, run_name=f"<{Path(place).stem}>")
        members = files[place] if place in files else vars(import_module(place))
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
