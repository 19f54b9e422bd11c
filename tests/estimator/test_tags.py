"""Tags such as `B-total` and `O` are fields, their bounds and background."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from generated import RECEIPT_HEADER, write_csv

from ugcl_jax import InputError, Model, StreamOptions, UgclWarning, load, make_stream
from ugcl_jax.data.documents import tables
from ugcl_jax.data.documents.tags import tags_in
from ugcl_jax.estimator.domains.fields import group_fields

SHOPS = "Maple Corner Ltd", "Cedar Garden Inc", "Birch Harbour Ltd", "Alder Corner Inc"
FIELDS = {"company", "date", "total"}
SCHEMES = {  # For a box that begins a field, is inside it, ends it or is all of it; and for others.
    "plain": ("", "", "", "", "other"),
    "BIO": ("B-", "I-", "I-", "B-", "O"),
    "IO": ("I-", "I-", "I-", "I-", "O"),
    "BIOES": ("B-", "I-", "E-", "S-", "O"),
    "BILOU": ("B-", "I-", "L-", "U-", "O"),
    "underscores": ("B_", "I_", "I_", "B_", "O"),
    "lower case": ("b-", "i-", "i-", "b-", "o"),
    "other": ("B-", "I-", "I-", "B-", "other"),
}


def page(name, lines, gap=9):
    """Rows for lines of pairs of a word and its label."""
    return [
        [name, x * (60 + gap), 26 * y, x * (60 + gap) + 60, 26 * y + 20, word, label]
        for y, line in enumerate(lines)
        for x, (word, label) in enumerate(line)
    ]


def receipts(path, numbers, scheme="BIO"):
    *places, alone, outside = SCHEMES[scheme]
    rows = []
    for k in numbers:
        lines = [
            zip(SHOPS[k % 4].split(), [place + "company" for place in places], strict=True),
            [("Date", outside), (f"0{k}/02/2021", alone + "date")],
            [("Tea", outside), (f"{k}.20", outside)],
            [("Total", outside), (f"1{k}.50", alone + "total")],
        ]
        rows += page(f"r{k}", lines)
    return write_csv(Path(path), RECEIPT_HEADER, rows)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_tags_give_the_fields_that_plain_labels_give(ugcl):
    for scheme in ("plain", "BIO"):
        train, test = receipts("train.csv", range(6), scheme), receipts("test.csv", (6, 7), scheme)
        assert ugcl("learn", scheme, train).status == 0
        assert ugcl("predict", scheme, test, "--fields", f"{scheme}.csv").status == 0
    fields = list(csv.DictReader(Path("BIO.csv").read_text().splitlines()))
    assert [field["text"] for field in fields[:3]] == [SHOPS[2], "06/02/2021", "16.50"]
    assert len(fields) == 6
    assert Path("BIO.csv").read_text() == Path("plain.csv").read_text()
    classes = {*FIELDS, "other"}
    assert set(json.loads(ugcl("inspect", test, "--json").out)["classes"]) == classes
    assert set(json.loads(ugcl("evaluate", "BIO", test, "--json").out)["per_class"]) == classes


def test_a_run_has_a_task_for_each_field():
    stream = make_stream(load(receipts("a.csv", range(9))), StreamOptions(task_sizes=(1,)))
    assert {name for task in stream.task_classes for name in task} - {"other"} == FIELDS


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.slow
def test_every_scheme_is_read_alike_and_in_chunks(scheme, monkeypatch):
    plain, path = receipts("a.csv", range(4), "plain"), receipts("b.csv", range(4), scheme)
    monkeypatch.setattr(tables, "CHUNK_BOXES", 9)
    assert list(load(path).labels) == list(load(plain).labels)
    model = Model.create(path)
    assert [field["text"] for field in model.predict(plain).fields()[::3]] == list(SHOPS)
    assert len(model.forget(receipts("c.csv", [0], scheme)).taught) == 27


@pytest.mark.parametrize(
    ("labels", "classes", "read"),
    [
        ("O", "total other", "other"),
        ("I-total", "", "total"),
        ("S-total other", "total other", "total other"),
        ("s-total", "total other", "total"),
        ("B-date B-total other", "", "date total other"),
        ("B-side title other", "", "B-side title other"),
        ("B-side other", "", "B-side other"),
        ("B-side S-curve title", "", "B-side S-curve title"),
        ("E-mail", "mail other", "E-mail"),
        ("b_name s_name", "name other", "b_name s_name"),
        ("A AB O", "", "A AB O"),
    ],
)
def test_labels_are_tags_only_where_the_file_or_the_model_shows_it(labels, classes, read):
    tags = tags_in("a.csv", labels.split(), classes.split())
    assert " ".join(tags[k].field if k in tags else k for k in labels.split()) == read


def test_a_mixture_is_named():
    with pytest.warns(UgclWarning, match="mixes tags .*B-shop.* with plain labels .*E-mail.*total"):
        tags = tags_in("a.csv", ["B-shop", "I-shop", "O", "total", "E-mail"], ())
    assert set(tags) == {"B-shop", "I-shop", "O"}


@pytest.mark.slow
def test_a_later_file_of_only_outside_or_inside_tags_adds_no_class():
    model = Model.create(receipts("a.csv", range(3)))
    for label in ("O", "I-total", "S-date"):
        rows = page(label, [[("9.50", label)]])
        later = model.learn(write_csv(Path("b.csv"), RECEIPT_HEADER, rows))
        assert (later.state.classes, len(later.taught)) == (model.state.classes, 28)


def fields_learnt(lines, shuffled=False, gap=9):
    """The texts of the fields in `lines` with this `gap`, once their tags have been learnt."""
    rows = page("a", lines)
    rows = [rows[k] for k in np.random.default_rng(0).permutation(len(rows))] if shuffled else rows
    model = Model.create(write_csv(Path("a.csv"), RECEIPT_HEADER, rows))
    with pytest.warns(UgclWarning, match="under 10 items"):
        model.export("shared")
    asked = load(write_csv(Path("q.csv"), RECEIPT_HEADER, page("q", lines, gap)))
    priors = Model.load("shared").predict(asked).layout
    return [f["text"] for f in group_fields(asked, asked.labels, np.ones(len(asked)), priors)]


BOUNDS = {
    "neighbours": ("Tea/O 1.20/B-price 2.40/B-price", ["1.20", "2.40"]),
    "currency": ("RM/B-price 1.20/I-price RM/B-price 2.40/I-price", ["RM 1.20", "RM 2.40"]),
    "list": ("To/O|Ada/B-name Byron/I-name|Alan/B-name Kay/I-name", ["Ada Byron", "Alan Kay"]),
    "ends": ("To/O|Ada/I-name Byron/E-name|Alan/I-name Kay/E-name", ["Ada Byron", "Alan Kay"]),
    "IOB1": ("Ada/I-name cook/I-role|Bob/I-name maid/I-role", ["Ada", "cook", "Bob", "maid"]),
    "resumed": ("Mill/B-street 17/O|Lane/I-street 18/O", ["Mill Lane"]),
    "wrapped figure": ("IBAN/O|1234/B-iban|5678/I-iban", ["1234 5678"]),
}


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("text", "fields"), BOUNDS.values(), ids=BOUNDS)
@pytest.mark.slow
def test_bounds_show_how_boxes_form_fields(text, fields, shuffled):
    lines = [[word.split("/") for word in line.split()] for line in text.split("|")]
    assert fields_learnt(lines, shuffled) == fields


def test_bounds_hold_at_another_spacing():
    lines = [[("Tea", "O"), ("1.20", "B-price"), ("2.40", "B-price")]]
    assert fields_learnt(lines, gap=22) == ["1.20", "2.40"]


@pytest.mark.slow
def test_a_model_that_has_tags_as_classes_keeps_them():
    path, later = receipts("a.csv", range(3)), receipts("b.csv", [3])
    written = np.array([row["label"] for row in csv.DictReader(path.read_text().splitlines())])
    dataset = load(path)
    old = Model.create(replace(dataset, labels=written[dataset.rows - 1], places=None))
    assert list(old.predict(path).labels) == list(written)
    with pytest.warns(UgclWarning, match="read as written.*start a new model"):
        assert old.learn(later).state.classes == old.state.classes
    with pytest.raises(InputError, match=r"has the tags .* as classes"):
        old.learn(load(later))
    with pytest.raises(InputError, match=r"has the tags .* as classes"):
        Model.create(later).merge(old)
