"""How data is read: the `[data]` table of a config."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PositiveInt, PrivateAttr

from ugcl_jax.validation import Options


def _as_headers(given: Any) -> Any:
    """One header needs no list, and TOML reads a header such as `2024` as a number."""
    names = [given] if isinstance(given, str | int) else given
    if not isinstance(names, list | tuple):
        return names
    return [str(name) if type(name) is int else name for name in names]


def _as_names(given: Any) -> Any:
    """Several may stand in one text, with commas between them."""
    names = _as_headers(given)
    if isinstance(names, list) and len(names) == 1 and isinstance(names[0], str):
        return [name.strip() for name in names[0].split(",")]
    return names


def _as_pairs(given: Any) -> Any:
    """Texts of the form `OLD=NEW`, or a mapping of those."""
    is_mapping = isinstance(given, Mapping)
    pairs = [f"{old}={new}" for old, new in given.items()] if is_mapping else _as_headers(given)
    for pair in pairs if isinstance(pairs, list) else ():
        if not str(pair).rpartition("=")[0]:
            raise ValueError(f"{pair!r} should be OLD=NEW")
    return pairs


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is no text encoding; name one such as cp1251") from None
    return name


MoleculeKey: TypeAlias = Literal["spelling", "structure", "none"]
"""What must be known of a molecule: its canonical SMILES and hash, only its hash, or neither."""

SALTS = "salts"
"""A featuriser of molecules has this key unless it is of release 0.2 or earlier.

Those dropped every inorganic part, and did not tell all stereoisomers apart.
"""


class Earlier(NamedTuple):
    """How a saved model or run has read its data so far.

    Attributes:
        labels: the columns of its plain label, the latest first.
        targets: its named targets.
        uses_identifiers: whether identifiers are features, as in a run that 0.1.0 began.
        ignores_times: whether edges' times are ignored, as in a run begun before they were read.
        unused: the columns that gave no feature; None before the first update.
        identity: what it recognises molecules by.
        task_by: the column that is to be read as `task`.
        measures: by label column, its `unit` and `type`.
        expects_more: whether later data may bring categories that this lacks.
        classes: those of its plain label, which tell whether a document's labels are tags.
        has_outlook: false for a run of links that 0.2 began, which had fewer features.
    """

    labels: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    uses_identifiers: bool = False
    ignores_times: bool = False
    unused: tuple[str, ...] | None = None
    identity: MoleculeKey = "spelling"
    expects_more: bool = False
    task_by: str | None = None
    measures: Mapping[str, Mapping[str, str]] = {}
    classes: tuple[str, ...] = ()
    has_outlook: bool = True


class ReadOptions(Options):
    """Options of every reader; each takes those that concern it.

    Attributes:
        label: the label column, where the headers do not settle it.
        target: label columns that are each an output of their own. They may have wildcards.
        text: columns of a nodes table that hold free text, to hash into features.
        text_encoder: a pretrained sentence encoder, by its name on Hugging Face or its folder,
            whose vector of the `text` gives further features.
        feature: columns of a table of molecules that are inputs too, such as a pH or a dose.
        unit: the unit to convert a label to. Rows that cannot be converted are left out.
        ignore: columns of a table to read as if they were not there.
        columns: the names of all the columns of a table, in the place of any header.
        rename: headers to read under other names, as `OLD=NEW`.
        missing: values that stand for an empty cell, as `VALUE` or `COLUMN=VALUE`. An empty one
            says that labels such as `NA` and -1 are classes.
        bipartite: the sources and the targets of links are different nodes, even with equal ids.
        dayfirst: whether dates such as 01/02/2024 start with the day, where none of them tells.
        encoding: the encoding of text files, by its name in Python; by default it is detected.
        sheet: the sheet to read, where a workbook has several tables.
        blank: what a blank label means in a documents file; None applies the usual rule.
        strict: refuse unreadable rows instead of skipping them.
        features: which node features to use. `auto` takes all that the data has, else `degree`
            (`identity` for one large graph).
        aromatic_flag: give atoms their is-aromatic feature.
        directed: keep edges one-way instead of adding their reverses.
        allow_gaps: learn a stream's events however far they lie beyond the earlier ones.
        max_bytes: the most that an input may unpack to, and the largest array made from it.
        max_nodes: the most nodes, and the most graphs, in an input.
        max_features: the most feature columns.
        max_classes: the most distinct labels, where labels are classes.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    label: str | None = None
    target: Annotated[tuple[str, ...], BeforeValidator(_as_headers)] = ()
    text: Annotated[tuple[str, ...], BeforeValidator(_as_headers)] = ()
    text_encoder: Annotated[str, Field(min_length=1)] | None = None
    feature: Annotated[tuple[str, ...], BeforeValidator(_as_headers)] = ()
    unit: str | None = None
    ignore: Annotated[tuple[str, ...], BeforeValidator(_as_headers)] = ()
    columns: Annotated[tuple[str, ...], BeforeValidator(_as_names)] = ()
    rename: Annotated[tuple[str, ...], BeforeValidator(_as_pairs)] = ()
    missing: Annotated[tuple[str, ...], BeforeValidator(_as_headers)] = ()
    bipartite: bool = False
    dayfirst: bool | None = None
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    sheet: str | None = None
    blank: Literal["other", "unlabelled"] | None = None
    strict: bool = False
    features: Literal["auto", "labels", "attributes", "constant", "degree", "identity"] = "auto"
    aromatic_flag: bool = True
    directed: bool = False
    allow_gaps: bool = False
    max_bytes: PositiveInt = 8 * 2**30
    max_nodes: PositiveInt = 20_000_000
    max_features: PositiveInt = 100_000
    max_classes: PositiveInt = 1_000
    _earlier: Earlier = PrivateAttr(Earlier())

    @property
    def earlier(self) -> Earlier:
        """Internal: what `following` was given."""
        return self._earlier

    def following(self, earlier: Earlier) -> Self:
        """Internal: these options, for data that follows what a model or a run has read."""
        options = self.model_copy()
        options._earlier = earlier
        return options
