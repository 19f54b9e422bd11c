"""How data is read: the `[data]` table of a config."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class ReadOptions(BaseModel):
    """Options of every reader; each takes those that concern it.

    Attributes:
        label: the label column, where the headers do not settle it.
        sheet: the sheet of a workbook.
        blank: what a blank label means in a documents file; None applies the usual rule.
        strict: refuse unreadable rows instead of skipping them.
        features: which node features to use. `auto` takes all that the data has, else `degree`
            (`identity` for one large graph).
        aromatic_flag: give atoms their is-aromatic feature.
        directed: keep edges one-way instead of adding their reverses.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    label: str | None = None
    sheet: str | None = None
    blank: Literal["other", "unlabelled"] | None = None
    strict: bool = False
    features: Literal["auto", "labels", "attributes", "constant", "degree", "identity"] = "auto"
    aromatic_flag: bool = True
    directed: bool = False
