"""For a table with unknown headers, guess the roles of its columns. They are only ever proposed."""

import re
import shlex
from collections.abc import Callable, Sequence
from itertools import zip_longest

from ugcl_jax.data.tables.cells import as_name
from ugcl_jax.data.tables.conventions import says_id, says_time
from ugcl_jax.data.tables.headers import SPELLINGS, bare, has_roles
from ugcl_jax.data.tables.values import is_date, is_value

RowTest = Callable[[list[str]], bool] | None

ROWS_COMPARED = 20
_SAYS_LABEL = re.compile(r"y|.*(label|class)s?", re.IGNORECASE)


def naming_advice(
    rows: Sequence[list[str]], kinds: Sequence[tuple[str, ...]], is_data: RowTest
) -> str:
    """A sentence with the flags that would make a table have the roles of one of the `kinds`."""
    if not (rows and kinds):
        return ""
    headers = rows[0]
    if any(map(is_value, headers)):
        example = ",".join(SPELLINGS[role][0] for role in kinds[-1])
        return f"If that is no header, name each column, as in --columns {example}. "
    columns = zip_longest(*rows[1 : ROWS_COMPARED + 1], fillvalue="")
    free = {
        header: list(filter(None, cells))
        for header, cells in zip(headers, columns, strict=False)
        if header and not any(has_roles([header], role) for role in ("label", "weight", "graph"))
    }
    for roles in kinds:
        left = {h: cells for h, cells in free.items() if not any(has_roles([h], r) for r in roles)}
        absent = [role for role in roles if not has_roles(headers, role)]
        if not absent or len(guesses := _guess_roles(absent, left, is_data)) < len(absent):
            continue
        if roles != ("source", "target") and not has_roles(headers, "label"):
            guesses |= dict(zip(["label"], filter(_SAYS_LABEL.fullmatch, left), strict=False))
        pairs = (shlex.quote(f"{header}={SPELLINGS[role][0]}") for role, header in guesses.items())
        apart = ", and --bipartite if sources and targets are numbered apart" * ("time" in roles)
        return f"Perhaps give --rename {' --rename '.join(pairs)}{apart}. "
    if kinds == (("node",),) and not headers[0]:
        names = shlex.quote(",".join(["id", *headers[1:]]))
        return f"If the first column holds the ids, give --columns {names}. "
    return "--rename OLD=NEW reads a header under another name. "


def _guess_roles(roles: list[str], left: dict[str, list[str]], is_data: RowTest) -> dict[str, str]:
    """A header for those `roles` that some column fits. Each is taken out of `left`."""

    def fits(role: str, header: str) -> bool:
        cells = left[header]
        if role == "smiles":
            molecules = [cell for cell in cells if is_data and is_data([cell])]
            return 2 * len(molecules) > len(cells) and any(len(cell) > 2 for cell in molecules)
        if role == "time":
            return says_time(header) or (bool(cells) and all(map(is_date, cells)))
        if any(re.fullmatch(r"-?\d*\.\d+", as_name(cell)) for cell in cells):
            return False
        if role == "node":
            return len(set(cells)) == len(cells)
        return role == "graph" or bare(header) not in ("id", "idx", "index")

    def merit(header: str) -> tuple[bool, bool]:
        """The two ends of an edge are often called ids, or have the same values."""
        others = (set(cells) for other, cells in left.items() if other != header)
        shared = max((len(cells.intersection(left[header])) for cells in others), default=0)
        return says_id(header), "target" in roles and 2 * shared > len(set(left[header]))

    merits, guesses = {header: merit(header) for header in left}, {}
    # A time is known by itself, and the ends partly by their order.
    for role in sorted(roles, key=lambda role: role != "time"):
        if fitting := [header for header in left if fits(role, header)]:
            guesses[role] = max(fitting, key=merits.__getitem__)
            del left[guesses[role]]
    return guesses
