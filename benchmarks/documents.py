"""Measures how the default learner gains fields, and how often a whole field is exactly right.

    UGCL_DATA=folder python benchmarks/documents.py [PART ...]

adding    two of SROIE's fields from 60 receipts, and the other two from 5 or 20
updates   all of SROIE's training receipts, one field in each update
entities  the exact match of SROIE's four entities
forms     exact-field F1 on a third of FUNSD's training forms, from shuffled words
menus     exact-field F1 of CORD's `menu` fields on its test receipts, and prices joined to items

Every update is a table of boxes, in which whatever is not labelled is blank.
"""

import argparse
import csv
import json
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from processes import print_header, print_row

import ugcl_jax as ugcl

FIELDS = "company", "date", "address", "total"
PAIRINGS = (0, 1, 2, 3), (2, 3, 0, 1), (0, 2, 1, 3), (1, 3, 0, 2), (0, 3, 1, 2), (1, 2, 0, 3)
"""Every choice of the two fields that have many receipts."""

Field = tuple[str, frozenset[str]]
"""A label, and the ids of the words."""


def write_rows(path: Path, header: Iterable[str], rows: Iterable[Any]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_boxes(path: Path, boxes: ugcl.Dataset, chosen: np.ndarray, fields: Any = FIELDS) -> Path:
    labels = np.where(np.isin(boxes.labels, fields), boxes.labels, "")
    columns = [column[chosen] for column in (*boxes.details.values(), labels)]
    return write_rows(path, [*boxes.details, "label"], zip(*columns, strict=True))


def mean_f1(model: ugcl.Model, test: Path, *groups: Any) -> list[float]:
    scores = model.evaluate(test)["per_class"]
    return [float(np.mean([scores[field]["f1"] for field in fields])) for fields in groups]


def adding(folder: Path, scored: str = "test") -> None:
    boxes = ugcl.load("sroie")
    parts = ugcl.make_stream(boxes, ugcl.StreamOptions(task_sizes=(1,), valid_share=0.2)).parts
    test, owners = write_boxes(folder / "test.csv", boxes, parts == scored), boxes.items().owners
    table: dict[tuple[int, str], list[list[float]]] = {}
    for seed, pairing in enumerate(PAIRINGS):
        receipts = np.random.default_rng(seed).permutation(np.unique(owners[parts == "train"]))
        common, rare = np.array(FIELDS)[list(pairing)].reshape(2, 2)
        large = write_boxes(folder / "large.csv", boxes, np.isin(owners, receipts[:60]), common)
        first = ugcl.Model.create(large)
        for count in (5, 20):
            chosen = np.isin(owners, receipts[60 : 60 + count])
            second = ugcl.Model.create(
                small := write_boxes(folder / "small.csv", boxes, chosen, rare)
            )
            rows = {
                "each alone": mean_f1(first, test, common) + mean_f1(second, test, rare),
                "60 first": mean_f1(first.learn(small), test, common, rare),
                "60 last": mean_f1(second.learn(large), test, common, rare),
            }
            for name, row in rows.items():
                table.setdefault((count, name), []).append(row)
    print_header("Receipts", "Learnt", "F1, fields of 60", "F1, the others", "Largest losses")
    for (count, name), rows in table.items():
        losses = np.max(np.subtract(table[count, "each alone"], rows), axis=0)
        means = (f"{mean:.1f}" for mean in np.mean(rows, axis=0))
        print_row(f"60 and {count}", name, *means, "{:.1f} and {:.1f}".format(*losses))


def updates(folder: Path) -> None:
    boxes = ugcl.load("sroie")
    stream = ugcl.make_stream(boxes, ugcl.StreamOptions(task_sizes=(1,), valid_share=0.2))
    test = write_boxes(folder / "test.csv", boxes, stream.parts == "test")
    print_header("SROIE", "F1")
    run = ugcl.run_stream(ugcl.make_learner("analytic", boxes.scenario), stream)
    print_row("The stream's protocol", f"{run.ap:.1f}")
    for same in (False, True):
        model = None
        for number, fields in enumerate(stream.task_classes):
            chosen = (stream.parts == "train") & (same | (stream.stages == number))
            update = write_boxes(folder / "update.csv", boxes, chosen, fields)
            model = ugcl.Model.create(update) if model is None else model.learn(update)
        name = f"A field an update, on {'the same' if same else 'different'} receipts"
        print_row(name, f"{mean_f1(model, test, FIELDS)[0]:.1f}")


def entities(folder: Path) -> None:
    """A date or a total is often part of a longer box, which a field cannot cut."""
    boxes, truth = ugcl.load("sroie"), dict(_annotations("SROIE.zip", "/test/entities/"))
    model = ugcl.Model.create(write_boxes(folder / "train.csv", boxes, boxes.split == "train"))
    fields = model.predict(write_boxes(folder / "test.csv", boxes, boxes.split == "test")).fields()
    surest = {
        (Path(field["document"]).name, field["label"]): _squeezed(field["text"])
        for field in sorted(fields, key=lambda field: field["confidence"])
    }
    print_header("SROIE", "Exact match", "Within the field's text")
    for label in FIELDS:
        given = {name: _squeezed(own[label]) for name, own in truth.items() if own.get(label)}
        pairs = [(text, surest.get((name, label), "")) for name, text in given.items()]
        shares = np.mean([(text == found, text in found) for text, found in pairs], axis=0)
        print_row(label, *(f"{100 * share:.1f}" for share in shares))


def forms(folder: Path) -> None:
    """A field is right if its label and its words are. Those labelled `other` are no fields."""
    rows: tuple[list[Any], list[Any]] = [], []
    truth = set()
    for number, (name, form) in enumerate(_annotations("FUNSD-train.zip", "/annotations/")):
        for at, entity in enumerate(form["form"]):
            words = [word for word in entity["words"] if word["text"].strip()]
            ids, label = [f"{name}/{at}/{k}" for k in range(len(words))], entity["label"]
            own = zip(ids, words, strict=True)
            rows[number % 3 == 0].extend([key, name, *w["box"], w["text"], label] for key, w in own)
            if number % 3 == 0 and words and label != "other":
                truth.add((label, frozenset(ids)))
    header, rng = (
        ["id", "document", "x0", "y0", "x1", "y1", "text", "label"],
        np.random.default_rng(0),
    )
    train, test = (
        write_rows(folder / f"{part}.csv", header, (own[at] for at in rng.permutation(len(own))))
        for part, own in zip(("train", "valid"), rows, strict=True)
    )
    fields = ugcl.Model.create(train).predict(test).fields()
    found = {(field["label"], frozenset(field["ids"])) for field in fields}
    print_header("FUNSD", "Precision", "Recall", "F1")
    print_row("exact fields", *_scores(found, truth))


def menus(folder: Path, scored: str = "test") -> None:
    """A field is the words with one category and one group, which is one thing that was bought.

    A pair is a name and a price with one `line`, and is right if both are, and share a group.
    """
    header = ["id", "document", "x0", "y0", "x1", "y1", "text", "label"]
    train, test = (list(_cord_fields(part)) for part in ("train", scored))
    asked = write_rows(folder / "asked.csv", header[:-1], (w for *_, own in test for w in own))
    menu = [(group, label, own) for group, label, own in test if label.startswith("menu.")]
    truth = [(group, (label, frozenset(word[0] for word in own))) for group, label, own in menu]
    print_header("CORD, learnt from", "Scored", "Precision", "Recall", "F1")
    for name, (begin, inside) in {"plain labels": ("", ""), "tags": ("B-", "I-")}.items():
        rows = (
            [*word, (inside if at else begin) + label]
            for _, label, own in train
            for at, word in enumerate(own)
        )
        fields = ugcl.Model.create(write_rows(folder / "cord.csv", header, rows)).predict(asked)
        found = [
            ((field["document"], field["line"]), (field["label"], frozenset(field["ids"])))
            for field in fields.fields()
        ]
        for start in ("menu.", "menu.nm", "menu.price"):
            sets = ({f for _, f in each if f[0].startswith(start)} for each in (found, truth))
            print_row(name, start.rstrip("."), *_scores(*sets))
        print_row(name, "pairs", *_scores(_pairs(found), _pairs(truth)))


def _cord_fields(part: str) -> Iterator[tuple[Any, str, list[list[Any]]]]:
    """Each one's receipt and group, its label, and a row for each of its words."""
    for name, receipt in _annotations("CORD.zip", f"/{part}/json/"):
        fields: dict[tuple[int, str, int], list[list[Any]]] = {}
        for at, line in enumerate(receipt["valid_line"]):
            label = line["category"].replace("menu.sub.", "menu.sub_")
            # A group may have several extras, and version 1 does not number them.
            key = line["group_id"], label, at if label.startswith("menu.sub_") else 0
            for k, word in enumerate(line["words"]):
                xs, ys = ([word["quad"][axis + corner] for corner in "1234"] for axis in "xy")
                row = [f"{name}/{at}/{k}", name, min(xs), min(ys), max(xs), max(ys), word["text"]]
                fields.setdefault(key, []).append(row)
        yield from (((name, group), label, own) for (group, label, _), own in fields.items())


def _pairs(fields: list[tuple[Any, Field]]) -> set[tuple[Field, Field]]:
    """The names and prices among `fields` that come with the same key."""
    names, prices = (
        [each for each in fields if each[1][0] == k] for k in ("menu.nm", "menu.price")
    )
    return {(name, price) for key, name in names for other, price in prices if key == other}


def _scores(found: set[Any], truth: set[Any]) -> list[str]:
    """Precision, recall and F1."""
    sizes = len(found), len(truth), (len(found) + len(truth)) / 2
    return [f"{100 * len(found & truth) / max(size, 1):.1f}" for size in sizes]


def _annotations(archive: str, folder: str) -> Iterator[tuple[str, Any]]:
    with ZipFile(Path(os.environ["UGCL_DATA"], archive)) as files:
        for name in sorted(name for name in files.namelist() if folder in name):
            yield Path(name).stem, json.loads(files.read(name))


def _squeezed(text: str) -> str:
    return "".join(text.lower().split())


def main() -> None:
    parts = {part.__name__: part for part in (adding, updates, entities, forms, menus)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts))
    names = parser.parse_args().parts
    for name in set(names) - set(parts):
        parser.error(f"{name} is not one of {', '.join(parts)}")
    warnings.simplefilter("ignore", ugcl.UgclWarning)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            parts[name](Path(folder))
            print()


if __name__ == "__main__":
    main()
