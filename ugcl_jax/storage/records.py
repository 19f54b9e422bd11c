"""Named tuples and dataclasses, rebuilt by name without importing or running anything."""

import dataclasses
from collections.abc import Iterator
from enum import Enum
from typing import Any

from ugcl_jax.errors import InputError


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a named tuple or a dataclass; None for anything else."""
    names = _field_names(type(value))
    return None if names is None else {name: getattr(value, name) for name in names}


def type_name(value: Any) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


class Types:
    """Finds a saved type among the classes that this process has defined already."""

    def __init__(self) -> None:
        self._by_name: dict[str, list[type]] = {}

    def record(self, name: str, fields: dict[str, Any]) -> Any:
        """An instance with these `fields`, made without a call of its constructor."""
        kind = self._find(name, lambda kind: set(_field_names(kind) or ()) == fields.keys())
        names = _field_names(kind)
        if names is None:
            raise TypeError(f"{name} has no fields")
        if issubclass(kind, tuple):
            return tuple.__new__(kind, [fields[name] for name in names])
        value: Any = object.__new__(kind)
        for key, part in fields.items():
            object.__setattr__(value, key, part)
        return value

    def member(self, name: str, member: str) -> Enum:
        """A member of an enumeration."""
        kind: Any = self._find(name, lambda k: issubclass(k, Enum) and member in k.__members__)
        return kind[member]

    def _find(self, name: str, fits: Any) -> type:
        if not self._by_name:
            for kind in dict.fromkeys(_descendants(object)):
                self._by_name.setdefault(kind.__qualname__, []).append(kind)
        module, _, own = name.partition(":")
        # A library may move a class among its private modules.
        package = module.partition(".")[0]
        named = self._by_name.get(own, [])
        found = [k for k in named if str(k.__module__).partition(".")[0] == package and fits(k)]
        if not found:
            raise InputError(
                f"the saved state holds a {own} of {module}, which is not defined now, or has "
                "other fields; import or define it as it was, before loading"
            )
        # Of equals, the one defined last.
        return max(reversed(found), key=lambda kind: kind.__module__ == module)


def _field_names(kind: type) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def _descendants(kind: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield child
        yield from _descendants(child)
