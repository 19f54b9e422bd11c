"""SROIE and WildReceipt, from their annotations alone."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.files import Files
from ugcl_jax.data.formats.documents.annotated_boxes import (
    Box,
    add_box,
    boxes_dataset,
    hull_of,
    malformed,
    receipt_of,
)
from ugcl_jax.errors import InputError, notify
from ugcl_jax.graphs.collection import BACKGROUND

SROIE_BOXES = r"(box|[^/]*task1train[^/]*|text\.task1[^/]*)/[^/]+\.txt"
SROIE_ENTITIES = r"(entities|[^/]*task2train[^/]*|[^/]*test_gt_task_3[^/]*)/[^/]+\.txt"
"""The usual copy's folders, or those of the official downloads."""

# SROIE's rule for names and addresses, whose transcripts often differ a little from the entity.
MIN_CHARACTERS, MIN_RUN, MIN_SHARE = 4, 3, 0.8


def read_sroie(files: Files, featuriser: Mapping[str, Any] | None = None) -> Dataset:
    """Read `SROIE_BOXES`, labelled by `sroie_label` from `SROIE_ENTITIES`."""
    entities = {}
    for receipt, name in _sroie_files(files, SROIE_ENTITIES).items():
        with malformed(files.where(name), "a JSON object of company, date, address and total"):
            fields = json.loads(files.text(name))
            entities[receipt] = {k: _squeezed(str(v or "")) for k, v in fields.items()}
    boxes: list[Box] = []
    members = _sroie_files(files, SROIE_BOXES)
    if not members:
        raise InputError(f"{files.path} has SROIE's entities, but no boxes; add task 1's folders")
    if featuriser is None and (bare := [members[key] for key in members if key not in entities]):
        # Of the official test receipts, some have boxes and no entities.
        if not entities or any(PurePosixPath(name).parent.name.lower() == "box" for name in bare):
            raise InputError(
                f"{files.where(bare[0])} has no file in entities/ or in the folder of task 2 or 3; "
                "add it or remove both"
            )
        notify(f"{files.name}: left out {len(bare):,} receipts that have no entities")
        members = {key: name for key, name in members.items() if key in entities}
    for (document, split), name in members.items():
        fields = entities.get((document, split))
        for row, line in enumerate(files.text(name).split("\n"), 1):
            if line.strip():
                with malformed(f"{files.where(name)}, row {row}", "8 coordinates, then the text"):
                    cells = line.split(",", 8)  # the transcript's own commas are not quoted
                    hull = hull_of(cells[0:8:2], cells[1:8:2])
                text = "".join(cells[8:])
                label = "" if fields is None else sroie_label(text, fields)
                add_box(files, boxes, Box(document, split, hull, text, label))
    return boxes_dataset(files, boxes, featuriser)


def sroie_label(text: str, entities: Mapping[str, str]) -> str:
    """A box's class, given its receipt's entities in lower case and without spaces."""
    text = _squeezed(text)
    total, date = entities.get("total"), entities.get("date")
    if (
        total
        and total in text
        and re.search(rf"(?<!\d)(?<!\d[.,]){re.escape(total)}(?![.,]?\d)", text)
    ):
        return "total"
    if date and date in text:
        return "date"
    if len(text) >= MIN_CHARACTERS:
        for field in ("company", "address"):
            if _lies_in(text, entities.get(field, "")):
                return field
    return BACKGROUND


def read_wildreceipt(files: Files, featuriser: Mapping[str, Any] | None = None) -> Dataset:
    """Read `train.txt` and `test.txt`. Values are classes, keys `other`, and Ignore unlabelled."""
    classes = _wildreceipt_classes(files)
    parts = {split: name for split in ("train", "test") if (name := files.find(f"{split}.txt"))}
    boxes: list[Box] = []
    for split, name in (parts or {"test": files.require("test.txt")}).items():
        for row, line in enumerate(files.text(name).split("\n"), 1):
            if not line.strip():
                continue
            expected = "JSON with file_name and annotations (box, text, a label of class_list.txt)"
            with malformed(f"{files.where(name)}, row {row}", expected):
                receipt = json.loads(line)
                for box in receipt["annotations"]:
                    hull = hull_of(box["box"][0::2], box["box"][1::2])
                    label = classes[box["label"]] if "label" in box else ""
                    document = f"{split}/{receipt['file_name']}"
                    add_box(files, boxes, Box(document, split, hull, str(box["text"] or ""), label))
    return boxes_dataset(files, boxes, featuriser)


def _wildreceipt_classes(files: Files) -> dict[int, str]:
    """Label numbers to classes, from lines of either `name` or `number name`."""
    lines = [line.split() for line in files.text(files.require("class_list.txt")).split("\n")]
    classes = {}
    for position, words in enumerate(filter(None, lines)):
        number = int(words[0]) if re.fullmatch(r"[0-9]{1,9}", words[0]) else position
        name = words[-1]
        is_value = name.endswith("_value")
        classes[number] = name if is_value else "" if name == "Ignore" else BACKGROUND
    return classes


def _sroie_files(files: Files, pattern: str) -> dict[tuple[str, str], str]:
    """By document and split. The official folders repeat some files as `ID(1).txt`."""
    found = {}
    for name in sorted(files.matching(pattern), key=len, reverse=True):
        path = PurePosixPath(name)
        if split := re.search("train|test", path.parent.name):
            stem = re.sub(r" ?\(\d+\)$", "", path.stem)
            found[f"{split[0]}/{stem}", split[0]] = name
        else:
            found[receipt_of(name)] = name
    order = {name: at for at, name in enumerate(files.names)}
    return dict(sorted(found.items(), key=lambda pair: order[pair[1]]))


def _squeezed(text: str) -> str:
    return "".join(text.lower().split())


def _lies_in(text: str, entity: str) -> bool:
    """Whether enough of `text` lies in runs that `entity` shares."""
    covered: set[int] = set()
    for start in range(len(text) - MIN_RUN + 1):
        if text[start : start + MIN_RUN] in entity:
            covered.update(range(start, start + MIN_RUN))
    return len(covered) >= MIN_SHARE * len(text)
