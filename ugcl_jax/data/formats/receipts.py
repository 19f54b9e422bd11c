"""The published receipt sets, from their annotations alone: SROIE, CORD and WildReceipt."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.files import Files
from ugcl_jax.data.formats.annotated_boxes import Box, add_box, boxes_dataset, hull_of, malformed
from ugcl_jax.errors import InputError
from ugcl_jax.graphs.collection import BACKGROUND

SPLITS = {"train": "train", "dev": "valid", "valid": "valid", "val": "valid", "test": "test"}
# SROIE's rule for names and addresses, whose transcripts often differ a little from the entity.
MIN_CHARACTERS, MIN_RUN, MIN_SHARE = 4, 3, 0.8


def read_sroie(files: Files, featuriser: Mapping[str, Any] | None = None) -> Dataset:
    """Read `{train,test}/box/ID.txt`, labelled by `sroie_label` from `entities/ID.txt`."""
    entities = {}
    for name in files.matching(r"entities/[^/]+\.txt"):
        with malformed(files.where(name), "a JSON object of company, date, address and total"):
            fields = json.loads(files.text(name))
            entities[_receipt(name)] = {k: _squeezed(str(v or "")) for k, v in fields.items()}
    boxes: list[Box] = []
    for name in files.matching(r"box/[^/]+\.txt"):
        document, split = _receipt(name)
        fields = entities.get((document, split))
        if fields is None and featuriser is None:
            raise InputError(f"{files.where(name)} has no file in entities/; add it or remove both")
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


def read_cord(files: Files, featuriser: Mapping[str, Any] | None = None) -> Dataset:
    """Read `{train,dev,test}/json/*.json`. A node is a line, and its box the hull of its words."""
    boxes: list[Box] = []
    for name in files.matching(r"json/[^/]+\.json"):
        document, split = _receipt(name)
        with malformed(files.where(name), "JSON with a list under valid_line"):
            lines = list(json.loads(files.text(name))["valid_line"])
        for number, line in enumerate(lines, 1):
            with malformed(f"{files.where(name)}, valid_line {number}", "words with quad and text"):
                if words := line["words"]:
                    xs, ys = ([w["quad"][a + k] for w in words for k in "1234"] for a in "xy")
                    text = " ".join(word["text"] for word in words)
                    # Version 1 spells as `menu.sub_nm` what version 2 spells as `menu.sub.nm`.
                    label = line.get("category", "").replace("menu.sub.", "menu.sub_")
                    add_box(files, boxes, Box(document, split, hull_of(xs, ys), text, label))
    return boxes_dataset(files, boxes, featuriser)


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


def _receipt(name: str) -> tuple[str, str]:
    """The document and the split of `SPLIT/FOLDER/ID.ext`. Ids repeat between CORD's splits."""
    path = PurePosixPath(name)
    folder = path.parent.parent.name
    split = SPLITS.get(folder.lower(), "")
    return f"{folder}/{path.stem}" if split else path.stem, split


def _squeezed(text: str) -> str:
    return "".join(text.lower().split())


def _lies_in(text: str, entity: str) -> bool:
    """Whether enough of `text` lies in runs that `entity` shares."""
    covered: set[int] = set()
    for start in range(len(text) - MIN_RUN + 1):
        if text[start : start + MIN_RUN] in entity:
            covered.update(range(start, start + MIN_RUN))
    return len(covered) >= MIN_SHARE * len(text)
