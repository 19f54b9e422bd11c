import tomllib
from pathlib import Path

import pytest
import tomli_w

from ugcl_jax import InputError
from ugcl_jax.experiments.config import TABLES, parse_changes, read_config
from ugcl_jax.experiments.search_space import read_search
from ugcl_jax.plugins import find_recipe

ROOT = Path(__file__).parents[2]
SOURCE = '[data]\nsource = "enzymes"\n'


def config_of(tmp_path, text, *changes, **more):
    (tmp_path / "c.toml").write_text(text, encoding="utf-8")
    return read_config(tmp_path / "c.toml", parse_changes(changes), **more)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.toml")), ids=lambda path: path.stem)
def test_every_config_is_valid_and_repeats_itself_when_saved(path, tmp_path):
    config = read_config(path)
    assert path.read_text().startswith("# ")
    assert config.data.source == path.stem or path.parent.name != "configs"
    if config.search or any(method.search for method in config.methods):
        assert any(read_search(path).spaces.values())
    assert all(find_recipe(method.name) for method in config.methods)
    table = config.as_table("nodes")
    assert (
        config_of(tmp_path, tomli_w.dumps(table)).as_table("nodes")
        == table
        == tomllib.loads(tomli_w.dumps(table))
    )


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_config_reads_alike_however_it_was_saved(tmp_path, encoding, line_end):
    text = 'methods = [{name = "er", label = "Zoë"}]\n' + SOURCE
    (tmp_path / "SAVED.TOML").write_text(text, encoding=encoding, newline=line_end)
    assert read_config(tmp_path / "SAVED.TOML") == config_of(tmp_path, text)


def test_changes_may_have_spaces_after_commas_and_numbers_for_names(tmp_path):
    config = config_of(tmp_path, SOURCE, "classes=a, b", "label=2")
    assert (config.stream.classes, config.data.label) == (("a", "b"), "2")


def test_no_key_is_in_two_tables_and_the_manual_has_them_all():
    keys = [key for table in TABLES.values() for key in table.model_fields]
    manual = (ROOT / "docs" / "api.md").read_text()
    assert len(keys) == len(set(keys))
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_the_command_line_wins_over_entries_which_win_over_the_table(tmp_path):
    text = 'methods = ["er", {name = "er", label = "tiny", memory = 2, epochs = 3}]\n'
    text += SOURCE + "[learner]\nmemory = 9\n"
    config = config_of(
        tmp_path, text, "epochs=7", "stream.task_sizes=3,2", methods=["tiny", "joint"], seeds=[4]
    )
    settings = [config.settings(method, "graphs") for method in config.methods]
    assert [(s.memory, s.epochs) for s in settings] == [(2, 7), (9, 7)]
    assert (config.seeds, config.stream.task_sizes) == ((4,), (3, 2))


def test_a_catalogue_name_brings_its_protocol_and_a_path_does_not(tmp_path):
    assert read_config("reddit-5k").stream.task_sizes == (3, 2)
    config = config_of(tmp_path, '[data]\nsource = "REDDIT-MULTI-5K.zip"')
    assert (config.stream.task_sizes, config.data.source) == (
        (2,),
        str(tmp_path / "REDDIT-MULTI-5K.zip"),
    )


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (SOURCE + "[learner]\nepohcs = 3", [], "'learner.epohcs'; did you mean epochs"),
        (SOURCE + "[learner]\nmemory = -1", [], "learner.memory is -1, but should be greater"),
        (SOURCE + "[learner]\nbeta = nan", [], "learner.beta is nan"),
        (SOURCE + "[learner]\nregression = true", [], "give --regression"),
        ("epochs = 3\n" + SOURCE, [], r"belongs under \[learner\]"),
        ('methods = ["er", "er"]\n' + SOURCE, [], "same label"),
        ('methods = [{name = "er", gama = 1}]\n' + SOURCE, [], "methods.er.gama"),
        ("seeds = 0\n" + SOURCE, [], "seeds is 0"),
        ("", [], "data.source is missing"),
        ('seeds = "3"\n' + SOURCE, [], "seeds is '3', but should be a whole number"),
        ("methods = []\n" + SOURCE, [], "but should have at least 1 item$"),
        (SOURCE + "[learner]\nfanouts = 3", [], "fanouts is 3, but should be a list"),
        ('[data]\nsource = ""', [], "data.source is ''"),
        ("[data", [], "not valid TOML"),
        (f"```toml\n{SOURCE}```", [], "line 1.*remove the code fence"),
        (SOURCE + "strict =\xa0true", [], r"line 3.*xa0true'; replace the unusual space"),
        ("[data]\nsource = \u201ccord\u201d", [], "curly quotes"),
        ('[data]\nsource = "C:\\Users"', [], "write a path with /"),
        (SOURCE, ["shrinkage=lots"], "shrinkage is 'lots'"),
        (SOURCE, ["stream.epochs=1"], "did you mean learner.epochs"),
        (SOURCE, ["epochs"], "KEY=VALUE"),
    ],
)
def test_a_wrong_config_is_named_in_one_line(tmp_path, text, changes, message):
    with pytest.raises(InputError, match=message) as error:
        config_of(tmp_path, text, *changes)
    assert "\n" not in str(error.value)
