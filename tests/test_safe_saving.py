"""A save replaces a model of ours as the saver last saw it, and nothing else."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ugcl_jax import InputError, Model
from ugcl_jax.storage import files

SAVED = Path(__file__).parent / "saved" / "format-1" / "models" / "molecules_gesn-slda"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "m")


def changed(model, number=1):
    return replace(model, traces={"mark": np.array([number])})


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*model*")}


def assert_needs_overwrite(model, folder, cause):
    before = files_in(folder)
    with pytest.raises(InputError, match=f"{cause}.*overwrite=True"):
        model.save(folder)
    assert files_in(folder) == before
    model.save(folder, overwrite=True)
    assert Model.load(folder).folders.items() <= model.folders.items()


def test_of_two_who_loaded_a_model_the_second_cannot_save_over_the_first(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    first, second = changed(Model.load(folder)), changed(Model.load(tmp_path / "link"), 2)
    first.save(folder)
    assert_needs_overwrite(second, folder, "has changed since")
    assert_needs_overwrite(first, folder, "has changed since")


def test_a_model_cannot_undo_the_save_of_one_that_came_from_it(folder):
    earlier = Model.load(folder)
    changed(earlier).save(folder)
    assert_needs_overwrite(earlier, folder, "has changed since")


def test_an_unchanged_model_of_ours_is_replaced_and_leaves_no_arrays(folder):
    once = changed(Model.load(folder))
    once.save(folder)
    for number, model in enumerate((once, Model.load(SAVED)), 2):
        changed(model, number).save(folder)
        assert Model.load(folder).traces["mark"] == [number]
        assert len(files_in(folder)) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"layers": []}, "another program's"),
        ({"format": "layers-model"}, "another program's"),
        ({"format": 1}, "damaged"),
        ({"format": files.FORMAT + 1}, "newer format"),
    ],
)
def test_a_foreign_damaged_or_newer_file_stays(tmp_path, content, cause):
    (tmp_path / "model.json").write_text(json.dumps(content))
    assert_needs_overwrite(Model.load(SAVED), tmp_path, cause)
