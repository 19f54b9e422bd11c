"""How data is read: the `[data]` table of a config."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt


def _as_headers(given: Any) -> Any:
    """One header needs no list, and TOML reads a header such as `2024` as a number."""
    names = [given] if isinstance(given, str | int) else given
    if not isinstance(names, list | tuple):
        return names
    return [str(name) if type(name) is int else name for name in names]


class ReadOptions(BaseModel):
    """Options of every reader; each takes those that concern it.

    Attributes:
        label: the label column, where the headers do not settle it.
        text: columns of a nodes table that hold free text, to hash into features.
        ignore: columns of a table to read as if they were not there.
        sheet: the sheet of a workbook.
        blank: what a blank label means in a documents file; None applies the usual rule.
        strict: refuse unreadable rows instead of skipping them.
        features: which node features to use. `auto` takes all that the data has, else `degree`
            (`identity` for one large graph).
        aromatic_flag: give atoms their is-aromatic feature.
        directed: keep edges one-way instead of adding their reverses.
        max_bytes: the most that an input may unpack to, and the largest array made from it.
        max_nodes: the most nodes, and the most graphs, in an input.
        max_features: the most feature columns.
        max_classes: the most distinct labels, where labels are classes.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    label: str | None = None
    text: Annotated[tuple[str, ...], BeforeValidator(_as_headers)] = ()
    ignore: Annotated[tuple[str, ...], BeforeValidator(_as_headers)] = ()
    sheet: str | None = None
    blank: Literal["other", "unlabelled"] | None = None
    strict: bool = False
    features: Literal["auto", "labels", "attributes", "constant", "degree", "identity"] = "auto"
    aromatic_flag: bool = True
    directed: bool = False
    max_bytes: PositiveInt = 8 * 2**30
    max_nodes: PositiveInt = 20_000_000
    max_features: PositiveInt = 100_000
    max_classes: PositiveInt = 1_000
