import json

import numpy as np
import pytest

from sidmill.errors import InputError

# By an independent scorer in numpy and scipy: collision rate, codes used, explained variance, and the two recalls.
PUBLISHED = {
    "letter": (0.00107, [197, 256, 256, 256], 0.2593, 0.2143, 0.0904),
    "rkmeans_native": (0.13007, [256, 256, 256, 256], 0.4638, 0.4255, 0.114),
    "rkmeans_zcr_cf": (0.0, [256, 256, 256, 256], 0.3517, 0.3716, 0.1594),
    "rqvae_native": (0.04975, [131, 256, 256, 256], 0.2999, 0.3673, 0.1056),
}


@pytest.fixture
def audit(run, tmp_path):
    """Audit an index, given as its IDs in order of item number."""

    def audit(ids, *words):
        tokens = [[f"<{letter}_{code}>" for letter, code in zip("abcd", codes, strict=False)] for codes in ids]
        (tmp_path / "index.json").write_text(json.dumps(dict(enumerate(tokens))))
        return json.loads(run("audit", tmp_path / "index.json", "--json", *words))

    return audit


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_indexes_get_the_independent_scorers_figures(data, run, name):
    beauty = data / "beauty"
    files = ["--embeddings", beauty / "Beauty.emb-minilm-td.npy", "--interactions", beauty / "Beauty.inter.json"]
    found = json.loads(run("audit", beauty / f"published/{name}.index.json", *files, "--json"))
    collisions, used, *quality = PUBLISHED[name]
    assert (found["items"], round(found["collision_rate"], 5), found["codes_used"]) == (12_101, collisions, used)
    names = ("explained_variance", "neighbour_recall", "next_item_recall")
    assert [found[name] for name in names] == pytest.approx(quality, abs=2e-4)


def test_collisions_dead_codes_and_imbalance_are_counted(audit):
    found = audit([(0, 7), (3, 5), (0, 7), (3, 5), (0, 7), (0, 0)])
    assert (found["collision_rate"], found["colliding_items"]) == (0.5, 5)
    assert found["worst_groups"] == [
        {"id": ["<a_0>", "<b_7>"], "items": 3, "keys": ["0", "2", "4"]},
        {"id": ["<a_3>", "<b_5>"], "items": 2, "keys": ["1", "3"]},
    ]
    assert (found["codebook_sizes"], found["dead_codes"]) == ([4, 8], [2, 5])
    assert found["largest_code_share"] == pytest.approx([4 / 6, 3 / 6])
    assert found["verdict"]["grade"] == "poor"


def test_a_suffix_that_only_numbers_duplicates_is_not_held_against_an_index(audit):
    ids = [(a, b) for a in range(1, 9) for b in range(1, 9)]
    found = audit([*ids[1:], *((1, 1, n) for n in range(1, 6))])
    assert (found["collision_rate"], found["last_level_counts"], found["dead_codes"][:2]) == (0, True, [0, 0])
    assert found["verdict"]["grade"] == "good"
    assert "not measured" in found["verdict"]["headline"]


def test_ids_dealt_by_lot_are_poor_and_the_same_ids_in_place_are_good(audit, tmp_path):
    rng, ids = np.random.default_rng(0), np.array([(a, b) for a in range(20) for b in range(30)])
    np.save(tmp_path / "vectors.npy", 10 * np.eye(20)[ids[:, 0]] + rng.normal(size=(600, 20)))
    fitting, shuffled = (audit(each, "--embeddings", tmp_path / "vectors.npy") for each in (ids, rng.permutation(ids)))
    assert (fitting["neighbour_recall"], fitting["verdict"]["grade"]) == (1, "good")
    assert shuffled["verdict"]["grade"] == "poor"


def test_vectors_are_matched_by_key_whatever_their_order(releases, run, tmp_path):
    index = json.loads((releases[0] / "index.json").read_bytes())
    (tmp_path / "index.json").write_text(json.dumps(dict(reversed(index.items()))))
    found = json.loads(
        run("audit", tmp_path / "index.json", "--embeddings", releases[0].parent / "items.parquet", "--json")
    )
    stored = json.loads((releases[0] / "metrics.json").read_bytes())
    assert found["explained_variance"] == pytest.approx(stored["explained_variance"], abs=1e-4)


def test_a_release_is_audited_from_its_own_metrics_with_the_verdict_first(releases, run):
    stored, text = json.loads((releases[0] / "metrics.json").read_bytes()), run("audit", releases[0])
    assert text.startswith("Good. These IDs are ready to train on.\n")
    assert f"{stored['explained_variance']:.4f}" in text


def test_a_key_cannot_command_the_terminal(run, tmp_path):
    (tmp_path / "index.json").write_text(json.dumps({"\x1b]0;x\x07": ["<a_1>\x9b"], "b": ["<a_1>\x9b"]}))
    text = run("audit", tmp_path / "index.json")
    assert "2 items" in text
    assert text.replace("\n", "").isprintable()


def test_vectors_of_other_items_are_refused(audit, tmp_path):
    np.save(tmp_path / "vectors.npy", np.ones((2, 4)))
    with pytest.raises(InputError, match='1 of the 3 items with an ID are not among its 2, first "2"'):
        audit([(0,), (1,), (2,)], "--embeddings", tmp_path / "vectors.npy")


def test_the_retriever_runs_on_any_index(audit, run, tmp_path, monkeypatch):
    monkeypatch.setenv("SIDMILL_CACHE", str(tmp_path / "cache"))
    ids = [*((a, b) for a in range(6) for b in range(5)), (0, 0, 1), (0, 1)]
    (tmp_path / "inter.json").write_text(json.dumps({n: [(n + step) % 32 for step in range(6)] for n in range(64)}))
    with pytest.raises(InputError, match="Give them with --interactions"):
        audit(ids, "--recommend")
    settings = ["--set", "retriever={epochs: 2, width: 64, layers: 1}"]
    found = audit(ids, "--interactions", tmp_path / "inter.json", "--recommend", *settings)["recommendation"]
    assert (found["protocol"]["items"], found["protocol"]["cases"]) == (32, 64)
    assert found["item_knn"]["recall_10"] == 1  # each item is always followed by the next
    text = run("audit", tmp_path / "index.json", "--interactions", tmp_path / "inter.json", "--recommend", *settings)
    assert f"Recall@10 of {found['retriever']['recall_10']:.4f} on these IDs" in text
    assert "item-kNN" in text
