"""Inputs on which a wrong release could be made, or a damaged one believed, with no error."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import sidmill
from sidmill.commands.add import add
from sidmill.errors import explained
from sidmill.release.diff import diff
from sidmill.storage import write_json

FROZEN = {"release.max_churn": 0}


@pytest.fixture(scope="module")
def vectors(clustered):
    return clustered(400)


@pytest.fixture(scope="module")
def first(fit, vectors):
    return fit(vectors[:300])


def ids(release, rows=slice(None)):
    return set(map(tuple, release.ids[rows].tolist()))


def test_new_rows_of_a_matrix_never_get_the_ids_of_rows_that_were_cut(fit, vectors):
    whole = fit(vectors[:100])
    cut = fit(vectors[:90], FROZEN, previous=whole)
    grown, added = np.concatenate([vectors[:90], vectors[200:205]]), add(cut, vectors[200:205])
    after_add, directly = (fit(grown, FROZEN, previous=parent) for parent in (added, cut))
    assert (after_add.keys, after_add.ids.tolist()) == (added.keys, added.ids.tolist())
    for release in (after_add, directly):
        assert not ids(release, slice(90, None)) & ids(whole)
        assert len(release.table("retired")) == 10

    # The rows 95 to 99 come back. The IDs that 90 to 94 first had stay out of use.
    again = fit(np.concatenate([grown, vectors[95:100]]), FROZEN, previous=after_add)
    assert again.ids[95:].tolist() == whole.ids[95:].tolist()
    assert set(again.table("retired").select("a", "b", "c").rows()) == ids(whole, slice(90, 95))


@pytest.mark.parametrize("again", [lambda rows: rows + np.float32(1e-6), lambda rows: rows.astype("f2")])
def test_add_knows_old_rows_that_were_embedded_again(first, vectors, again):
    release = add(first, again(vectors[:310]))
    assert (len(release), release.ids[:300].tolist()) == (310, first.ids.tolist())
    with pytest.raises(sidmill.InputError, match="another order"):
        add(first, again(vectors[:310])[::-1])


def test_add_takes_as_many_rows_as_the_release_has_from_the_same_clusters_as_new(first, vectors):
    noise = np.random.default_rng(1).normal(0, 0.3, (300, vectors.shape[1]))
    assert len(add(first, vectors[:300] + noise)) == 600


@pytest.mark.parametrize("column", ["title", "time"])
def test_a_rerun_on_other_titles_or_times_is_not_taken_for_the_same_release(fit, vectors, tmp_path, column):
    def run(**changes):
        items = pl.DataFrame({"id": range(100), "title": changes.get("title", "old"), "vector": vectors[:100]})
        log = pl.DataFrame({"user": np.arange(100) // 10, "item": range(100), "time": changes.get("time", range(100))})
        items.write_parquet(tmp_path / "items.parquet")
        log.write_parquet(tmp_path / "log.parquet")
        files = {"out": tmp_path / "out", "interactions": tmp_path / "log.parquet"}
        return fit(tmp_path / "items.parquet", {"prepare.split": "time"}, **files)

    assert run().name == run().name
    with pytest.raises(sidmill.InputError, match="holds another release"):
        run(**{column: {"title": "new", "time": np.arange(100) % 10}[column]})


def test_keys_with_one_crc_do_not_make_the_ids_depend_on_the_order_of_the_rows(fit, table, vectors):
    keys = ["plumless", "buckeroo", *map(str, range(118))]
    forward, backward = fit(table(keys, vectors[:120])), fit(table(keys[::-1], vectors[:120][::-1]))
    assert forward.ids.tolist() == backward.ids[::-1].tolist()


def test_an_edit_that_keeps_a_texts_crc_is_an_edit(fit, small_encoder, tmp_path):
    releases = []
    for word in ("plumless", "buckeroo"):
        pl.DataFrame({"id": range(4), "title": [word, "a b", "c d", "e f"]}).write_csv(tmp_path / "items.csv")
        releases.append(fit(tmp_path / "items.csv", {"encoder.name": str(small_encoder)}))
    assert diff(*releases)["edited"] == 1


@pytest.mark.parametrize(
    "frame",
    [pd.DataFrame, pl.DataFrame, lambda rows: pd.DataFrame({"v": list(rows)}), lambda rows: pd.Series(list(rows))],
)
def test_encode_takes_a_data_frame(first, vectors, frame):
    assert first.encode(frame(vectors[:20])).tolist() == first.encode(vectors[:20]).tolist()


def test_add_does_not_pass_over_a_damaged_copy_of_its_result(first, vectors, tmp_path):
    np.save(tmp_path / "new.npy", vectors[300:305])
    add(first, tmp_path / "new.npy", tmp_path / "out")
    (tmp_path / "out/ids.parquet").write_bytes(b"PAR1")
    with pytest.raises(sidmill.InputError, match=r"ids\.parquet: its hash"):
        add(first, tmp_path / "new.npy", tmp_path / "out")


def test_a_manifest_with_any_key_edited_or_missing_is_refused(first, tmp_path):
    first.save(tmp_path)
    edits = {"codebook_sizes": [16, 16, 17], "positional": False, "params": {}, "inputs": {}, "items": 7}
    manifests = [dict(first.manifest) | {key: value} for key, value in edits.items()]
    manifests += [{k: v for k, v in first.manifest.items() if k != key} for key in first.manifest.keys() - {"checksum"}]
    for manifest in manifests:
        (tmp_path / "manifest.json").write_text(json.dumps(manifest))
        with pytest.raises(sidmill.InputError, match="edited or damaged"):
            sidmill.load(tmp_path)


def test_vectors_of_any_scale_are_refused_or_get_the_same_figures(fit, first, vectors):
    for scale in (1e19, 1e-25):
        with pytest.raises(sidmill.InputError, match="to square"):
            fit(vectors[:300] * scale)
    for scale in (2.0**46, 2.0**-46):
        metrics = fit(vectors[:300] * scale).metrics
        for name in ("explained_variance", "heldout_reconstruction", "neighbour_recall"):
            assert metrics[name] == pytest.approx(first.metrics[name], abs=0.02)


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_running_out_of_memory_is_one_line(allocate):
    with pytest.raises((MemoryError, RuntimeError)) as caught:
        allocate(2**55)
    assert str(explained(caught.value)).startswith("Out of memory.")


def test_a_write_clears_the_drafts_of_dead_processes_and_no_others(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as dead:
        pass
    (tmp_path / f".out.{dead.pid}.partial").mkdir()
    kept = [tmp_path / name for name in (".other.json.1.partial", ".notes.partial")]
    for path in kept:
        path.touch()
    write_json(tmp_path / "out.json", {})
    assert set(tmp_path.iterdir()) == {*kept, tmp_path / "out.json"}
