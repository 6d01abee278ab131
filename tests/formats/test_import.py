import argparse
import json
import os
import pickle
import zipfile
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import sidmill
from sidmill.errors import InputError

WIDTHS, SIZES = (12, 16, 6), (8, 8, 12)


def mlp(widths, batch_norm, after_last):
    layers = []
    for into, out in pairwise(widths):
        last = out == widths[-1]
        layers += [nn.Dropout(), nn.Linear(into, out)]
        if batch_norm and (after_last or not last):
            layers.append(norm := nn.BatchNorm1d(out))
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                tensor.uniform_(0.2, 1.5)
        layers += [] if last else [nn.ReLU()]
    return nn.ModuleDict({"mlp_layers": nn.Sequential(*layers)})


@torch.no_grad()
def trained(folder, batch_norm=False, after_last=False):
    """A checkpoint in LC-Rec's layout, its vectors, and the codes that torch's own modules give them."""
    torch.manual_seed(0)
    parts = {"encoder": mlp(WIDTHS, batch_norm, after_last), "decoder": mlp(WIDTHS[::-1], batch_norm, after_last)}
    model, vectors = nn.ModuleDict(parts).eval(), torch.randn(200, WIDTHS[0])
    state, residual, codes = model.state_dict(), model["encoder"]["mlp_layers"](vectors), []
    for level, size in enumerate(SIZES):
        book = state[f"rq.vq_layers.{level}.embedding.weight"] = residual[torch.randperm(200)[:size]] + 0.01
        codes.append(torch.cdist(residual.double(), book.double()).argmin(1))
        residual = residual - book[codes[-1]]
    content = {"args": argparse.Namespace(bn=True), "best_loss": np.float64(0.1), "state_dict": state}
    torch.save(content, folder / "model.pth", pickle_protocol=4)
    np.save(folder / "vectors.npy", vectors.numpy())
    words = ["import", folder / "model.pth", "--embeddings", folder / "vectors.npy", "--out", folder / "out"]
    return SimpleNamespace(words=words, state=state, vectors=vectors.numpy(), codes=torch.stack(codes, 1).numpy())


def spelled(codes):
    return [f"<{letter}_{code}>" for letter, code in zip("abcd", codes, strict=False)]


def write_index(folder, ids):
    (folder / "index.json").write_text(json.dumps({str(n): spelled(ids[n]) for n in reversed(range(len(ids)))}))
    return "--index", folder / "index.json"


def assert_only_collisions_moved(folder, before):
    after = [tuple(each) for each in sidmill.load(folder).ids.tolist()]
    before = [tuple(each) for each in before]
    holders = Counter(before)
    assert len(set(after)) == len(after)
    assert all(old == new for old, new in zip(before, after, strict=True) if holders[old] == 1)
    assert set(before) <= set(after)
    moved = {str(n): ("".join(spelled(before[n])), "".join(spelled(after[n]))) for n in range(len(after))}
    listed = {key: (old, new) for key, old, new, _ in pl.read_parquet(folder / "migration.parquet").iter_rows()}
    assert listed == {key: (old, new) for key, (old, new) in moved.items() if old != new}
    assert len(listed) == len(before) - len(holders) > 0


@pytest.mark.parametrize("name", ["plain", "bn"])
def test_lcrecs_own_checkpoints_give_its_own_codes(data, run, tmp_path, name):
    embeddings = data / "scientific/Scientific.emb-minilm-td.npy"
    run("import", data / f"lcrec/{name}.pth", "--embeddings", embeddings, "--out", tmp_path / "out")
    codes = np.load(data / f"lcrec/{name}.codes.npy")
    assert (sidmill.load(tmp_path / "out").encode(np.load(embeddings)) == codes).all()
    assert_only_collisions_moved(tmp_path / "out", codes.tolist())


@pytest.mark.parametrize(("batch_norm", "after_last"), [(False, False), (True, False), (True, True)])
def test_each_layout_of_batch_norm_gives_the_models_codes(run, tmp_path, batch_norm, after_last):
    model = trained(tmp_path, batch_norm, after_last)
    assert "collided, and got IDs of their own" in run(*model.words)
    assert (sidmill.load(tmp_path / "out").encode(model.vectors) == model.codes).all()
    assert_only_collisions_moved(tmp_path / "out", model.codes.tolist())


@pytest.mark.parametrize("start", [0, 1])
def test_a_published_index_wins_over_the_plain_codes(run, tmp_path, start):
    model = trained(tmp_path)
    published = model.codes + start
    published[::3, 2] = np.random.default_rng(0).integers(12, size=67) + start
    run(*model.words, *write_index(tmp_path, published))
    assert_only_collisions_moved(tmp_path / "out", published.tolist())
    assert (sidmill.load(tmp_path / "out").encode(model.vectors) == model.codes + start).all()


def test_items_told_apart_by_a_suffix_token_are_listed_with_it(run, tmp_path):
    model, seen = trained(tmp_path), Counter()
    holders, published = Counter(map(tuple, model.codes)), []
    for codes in map(tuple, model.codes):
        seen[codes] += 1
        published.append([*codes, seen[codes]] if holders[codes] > 1 else codes)
    run(*model.words, *write_index(tmp_path, published))
    listed = dict(pl.read_parquet(tmp_path / "out/migration.parquet").select("key", "old_id").iter_rows())
    assert listed == {str(n): "".join(spelled(codes)) for n, codes in enumerate(published) if len(codes) == 4}


def test_add_and_fit_continue_from_an_import(run, tmp_path):
    model = trained(tmp_path, batch_norm=True, after_last=True)
    run(*model.words)
    imported = sidmill.load(tmp_path / "out")
    grown = np.concatenate([model.vectors, np.random.default_rng(0).normal(size=(30, 12)).astype(np.float32)])
    np.save(tmp_path / "grown.npy", grown)
    run("add", tmp_path / "out", tmp_path / "grown.npy", "--out", tmp_path / "added")
    refitted = sidmill.fit(grown, previous=imported, train={"epochs": 3})
    for child, most_moved in [(sidmill.load(tmp_path / "added"), 0), (refitted, 10)]:
        assert child.manifest["parent"] == imported.name
        assert len(np.unique(child.ids, axis=0)) == 230
        assert (child.ids[:200] != imported.ids).any(1).sum() <= most_moved


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("form", ["archive", "old torch", "bare pickle"])
def test_a_pickle_that_would_run_code_is_refused(run, tmp_path, form):
    model = trained(tmp_path)
    content = {"args": MakesFolder(tmp_path / "ran"), "state_dict": model.state}
    if form == "bare pickle":
        (tmp_path / "model.pth").write_bytes(pickle.dumps(content))
    else:
        torch.save(content, tmp_path / "model.pth", _use_new_zipfile_serialization=form == "archive")
    with pytest.raises(InputError, match="so it is not loaded"):
        run(*model.words)
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "out").exists()


def test_a_damaged_pickle_is_refused_or_read_and_never_crashes(tmp_path):
    from sidmill.formats.lcrec import read_checkpoint

    trained(tmp_path, batch_norm=True)
    with zipfile.ZipFile(tmp_path / "model.pth") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    rng, refused = np.random.default_rng(0), 0
    for _ in range(150):
        pickled = bytearray(members["model/data.pkl"])
        pickled[rng.integers(len(pickled))] = rng.integers(256)
        with zipfile.ZipFile(tmp_path / "damaged.pth", "w") as archive:
            for name, content in (members | {"model/data.pkl": pickled}).items():
                archive.writestr(name, content)
        try:
            read_checkpoint(tmp_path / "damaged.pth")
        except InputError:
            refused += 1
    assert refused > 75


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"linear.weight": torch.ones(2, 2)}, 'not an LC-Rec or LETTER .* "linear.weight"'),
        (lambda state: state | {"encoder.mlp_layers.1.bias": torch.full((16,), torch.nan)}, "training diverged"),
        (lambda state: state | {"rq.vq_layers.1.embedding.weight": torch.ones(8, 5)}, "do not fit together"),
        (lambda state: state | {"encoder.mlp_layers.1.bias": torch.ones(1).expand(10**9)}, "damaged"),
    ],
    ids=["another model", "NaN", "wrong size", "more values than the file has"],
)
def test_weights_that_are_no_tokenizer_are_refused(run, tmp_path, change, message):
    model = trained(tmp_path)
    torch.save(change(model.state), tmp_path / "model.pth")
    with pytest.raises(InputError, match=message):
        run(*model.words)


def test_files_that_do_not_belong_together_are_refused(run, tmp_path):
    model = trained(tmp_path)
    for ids, message in [
        (model.codes[::-1], "of its first codes are the ones that the checkpoint gives"),
        (model.codes[:150], "150 items, but .* has 200"),
        (model.codes[:, :2], "has 2 tokens, but the checkpoint has 3 levels"),
        (model.codes + np.array([0, 0, 12]), "at level 3, where the checkpoint has 12 codes"),
    ]:
        with pytest.raises(InputError, match=message):
            run(*model.words, *write_index(tmp_path, ids))
    np.save(tmp_path / "vectors.npy", model.vectors[:, :5])
    with pytest.raises(InputError, match=r"vectors of 5 dimensions, but .* takes vectors of 12"):
        run(*model.words)
