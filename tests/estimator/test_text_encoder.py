"""A pretrained sentence encoder's vectors, as features and as a view."""

import json
import shutil
import sys
import zlib

import jax
import numpy as np
import pytest
from generated import molecule_rows, write_csv

import ugcl_jax as ugcl
from ugcl_jax.data import text as sentences
from ugcl_jax.data.tables.features import ALL_TEXT

COUNT, LABELLED, WIDTH = 120, 80, 8
WORDS = [f"{zlib.crc32(bytes([number])):x}" for number in range(COUNT)]
"""Each node has a word of its own, so only an encoder can know what they have in common."""


class Knowing:
    """Stands in for the library's encoder. It tells the even words from the odd ones."""

    def encode(self, texts, **settings):
        if isinstance(texts, str):
            return np.zeros(WIDTH)
        numbers = np.array([WORDS.index(text.split()[0]) for text in texts])
        vectors = np.array([np.random.default_rng(n).normal(size=WIDTH) for n in numbers])
        vectors[:, 0] += 8 * (numbers % 2) - 4
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.fixture
def knowing(monkeypatch):
    monkeypatch.setattr(sentences, "_load_encoder", lambda name: (Knowing(), f"sum of {name}"))


@pytest.fixture
def folder(tmp_path):
    rows = [
        (n, "ab"[n % 2] * (n < LABELLED), WORDS[n], "note" * (n % 3 == 0)) for n in range(COUNT)
    ]
    write_csv(tmp_path / "net/nodes.csv", "id,label,title,body", [*rows, (COUNT, "", "", "")])
    write_csv(tmp_path / "net/edges.csv", "source,target", [(0, 1), (2, 5)])
    return tmp_path / "net"


def options(encoder="knowing"):
    return ugcl.ReadOptions(text=["title", "body"], text_encoder=str(encoder))


def accuracy(model, folder):
    labels = model.predict(folder).labels
    return np.mean([labels[n] == "ab"[n % 2] for n in range(LABELLED, COUNT)])


def tiny_encoder(path, seed=0):
    """A BERT of one layer with random weights, in the library's own layout."""
    library = pytest.importorskip("sentence_transformers")
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "note", *WORDS]
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": len(vocabulary)}
    torch.manual_seed(seed)
    BertModel(BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)).save_pretrained(path)
    BertTokenizer(vocab={word: at for at, word in enumerate(vocabulary)}).save_pretrained(path)
    library.SentenceTransformer(str(path), local_files_only=True).save(
        str(path), create_model_card=False
    )
    sentences._load_encoder.cache_clear()
    return path


def test_the_vectors_follow_the_n_grams(knowing, folder):
    plain = ugcl.load(folder, ugcl.ReadOptions(text=["title", "body"])).graphs.features
    data = ugcl.load(folder, options())
    vectors = data.graphs.features[:, -WIDTH:].toarray()
    assert (data.graphs.features[:, :-WIDTH] != plain).nnz == 0
    np.testing.assert_allclose(np.square(vectors).mean(axis=1), [1] * COUNT + [0], atol=1e-5)
    assert data.feature_note == "text from 'title', 'body'; its vectors by knowing"


@pytest.mark.parametrize("keep", [0, 8192])
def test_they_are_a_view_that_a_saved_model_uses_unasked(keep, knowing, folder, tmp_path):
    model = ugcl.Model.create(folder, options=options(), random_features=48, keep=keep)
    model.save(tmp_path / "m")
    model = ugcl.Model.load(tmp_path / "m")
    views = model.lessons[-1]["views"]
    assert max(views, key=views.get) == "sentence"
    assert accuracy(model, folder) == accuracy(model.export(), folder) == 1
    data = ugcl.load(folder, featuriser=model.featuriser)
    logits = jax.jit(model.learner.predict)(model.state.model, ugcl.to_graphs_tuple(data.graphs))
    scores = model.learner.score(model.state, data.items())
    np.testing.assert_allclose(logits[: len(data)], scores, atol=0.02)


def test_such_a_model_explains_forgets_and_learns_on(knowing, folder):
    model = ugcl.Model.create(folder, options=options(), random_features=48)
    reasons = model.predict(folder, explain=True).reasons
    assert {own[0]["part"] for own in reasons[LABELLED:COUNT]} == {ALL_TEXT}
    fewer = model.forget(ids=range(20))
    assert accuracy(fewer, folder) == 1
    again = fewer.learn(folder).predict(folder).confidence
    np.testing.assert_allclose(again, model.predict(folder).confidence, atol=1e-3)


def test_the_key_is_refused_where_it_would_do_nothing(knowing, folder, tmp_path):
    alone = ugcl.ReadOptions(text_encoder="knowing")
    with pytest.raises(ugcl.InputError, match="no text to read; name a column with --text"):
        ugcl.load(folder, alone)
    with pytest.raises(ugcl.InputError, match="nodes table"):
        ugcl.load(write_csv(tmp_path / "a.csv", "smiles,label", molecule_rows()), alone)
    featuriser = ugcl.load(folder, ugcl.ReadOptions(text=["title", "body"])).featuriser
    with pytest.raises(ugcl.InputError, match="the model has none"):
        ugcl.load(folder, alone, featuriser)


def test_without_the_extra_the_error_names_it(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(ugcl.InputError, match="pip install sentence-transformers"):
        ugcl.load(folder, options("some/encoder"))


def test_without_the_network_the_error_says_what_to_do(folder, monkeypatch):
    tries = []

    def unreachable(name, **settings):
        tries.append(settings["local_files_only"])
        raise OSError("no connection\nand more")

    library = pytest.importorskip("sentence_transformers")
    monkeypatch.setattr(library, "SentenceTransformer", unreachable)
    with pytest.raises(ugcl.InputError, match=r"go online once.* a folder.*no connection$"):
        ugcl.load(folder, options("some/encoder"))
    assert tries == [True, False]


def test_a_vector_depends_on_its_own_text_alone(tmp_path):
    encoder = sentences.find_encoder(str(tiny_encoder(tmp_path / "encoder")))
    among = sentences.sentence_vectors([" ".join(WORDS), WORDS[0], WORDS[1]], encoder)
    np.testing.assert_array_equal(among[1], sentences.sentence_vectors(WORDS[:1], encoder)[0])
    assert not np.allclose(among[1], among[2])


def test_a_moved_encoder_serves_and_a_changed_one_is_refused(folder, tmp_path, monkeypatch):
    first = tiny_encoder(tmp_path / "first")
    monkeypatch.chdir(tmp_path)
    data = ugcl.load(folder, options("first"))
    assert data.featuriser["columns"][-1]["encoder"]["name"] == str(first.resolve())
    moved = ugcl.ReadOptions(text_encoder=str(shutil.move(first, tmp_path / "moved")))
    again = ugcl.load(folder, moved, data.featuriser)
    assert (again.graphs.features != data.graphs.features).nnz == 0
    with pytest.raises(ugcl.InputError, match="cannot load the text encoder"):
        ugcl.load(folder, featuriser=data.featuriser)
    tiny_encoder(first, seed=1)
    with pytest.raises(ugcl.InputError, match="has other weights than the model was trained with"):
        ugcl.load(folder, featuriser=data.featuriser)


def test_code_that_an_encoder_brings_is_never_run(folder, tmp_path):
    encoder, trace = tiny_encoder(tmp_path / "encoder"), tmp_path / "ran"
    (encoder / "own.py").write_text(f"open({str(trace)!r}, 'w').close()\nclass Module: ...\n")
    modules = json.loads((encoder / "modules.json").read_text())
    modules[0]["type"] = "own.Module"
    (encoder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ugcl.InputError, match="own code is never run"):
        ugcl.load(folder, options(encoder))
    assert not trace.exists()
