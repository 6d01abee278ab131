"""No ID or item number that a lineage has given to one item goes to another."""

from pathlib import Path

import numpy as np
import pytest

import sidmill
from sidmill import InputError
from sidmill.project import champion
from sidmill.release.ledger import in_use, related

SMALL = {"model.codebook_sizes": [8, 8, 8], "train.epochs": 2}


def ids(release):
    return {key: release[key] for key in release}


@pytest.fixture(scope="module")
def pool(clustered):
    return np.concatenate([clustered(120, 8, 4), clustered(100, 8, 4, seed=1)])


@pytest.fixture(scope="module")
def first(fit, pool):
    return fit(pool[:100], SMALL, keys=[f"k{row}" for row in range(100)])


@pytest.mark.parametrize("seed", range(2))
def test_no_id_or_number_names_two_items_through_promotions_and_rollbacks(
    fit, first, pool, seed, tmp_path, monkeypatch
):
    """The project's own history decides what to reserve. tests/project does the same through DVC and MLflow."""
    monkeypatch.chdir(tmp_path)
    rng, owners, served = np.random.default_rng(seed), {}, []

    def serve(release):
        if release.name not in served:
            release.save(f"releases/{release.name}")
        Path(f"releases/{release.name}.dvc").touch()
        served.append(release.name)
        history = [{"release": name, "id": str(number)} for number, name in enumerate(served)]
        champion.write_json(champion.HISTORY, {"format_version": 1, "promotions": history})
        for key, a, b, c, number in in_use(release).select("key", "a", "b", "c", "number").rows():
            assert (owners.setdefault((a, b, c), key), owners.setdefault(number, key)) == (key, key)
        return sidmill.load(f"releases/{release.name}")

    current, moves = serve(first), 0
    for step in rng.permutation(["add", "retire", "reassign", "retrain", "roll back"] * 6):
        reserve = {"release.reserve": list(map(str, champion.to_reserve(current.name)))}
        some, rows = rng.choice(current.keys, 8, replace=False), rng.choice(len(pool), 15, replace=False)
        if step == "add":
            made = sidmill.add(current, pool[rows], keys=[f"k{row}" for row in rows], params=reserve)
        elif step == "retrain":
            rows = sorted({*rows, *(int(key[1:]) for key in current.keys[5:])})
            allowed = SMALL | reserve | {"release.max_churn": 0.3}
            made = fit(pool[rows], allowed, keys=[f"k{row}" for row in rows], previous=current)
        elif step == "roll back":
            made = sidmill.load(f"releases/{rng.choice(served)}")
        else:
            made = sidmill.add(current, params=reserve, **{step: some})
        moves += made.metrics["moved"]
        assert related(first, made)
        current = serve(made)
    assert moves > 50


def test_after_a_rollback_other_items_get_other_ids_and_the_same_items_the_same(first, pool, tmp_path):
    left = sidmill.add(first, pool[100:120], tmp_path / "left", keys=[f"left{n}" for n in range(20)])
    reserve = {"reserve": [str(tmp_path / "left")]}
    others = sidmill.add(first, pool[100:120], keys=[f"other{n}" for n in range(20)], params={"release": reserve})
    assert {others[f"other{n}"] for n in range(20)}.isdisjoint(ids(left).values())
    assert in_use(others)["number"].to_list()[100:] == list(range(120, 140))
    with pytest.raises(InputError, match='An earlier release gave it to the item "left0"'):
        others.key(left["left0"])

    again = sidmill.add(others, pool[100:120], keys=[f"left{n}" for n in range(20)])
    assert sum(again[f"left{n}"] == left[f"left{n}"] for n in range(20)) >= 18  # the rest found a better one
    assert in_use(again)["number"].to_list()[120:] == list(range(100, 120))


def test_another_vector_in_an_abandoned_row_is_another_item(fit, pool, tmp_path):
    root = fit(pool[:100], SMALL)
    left = sidmill.add(root, pool[100:120], tmp_path / "left")
    others = sidmill.add(root, pool[100:120] * 1.001, params={"release.reserve": [str(tmp_path / "left")]})
    assert not any(others[row] == left[row] for row in range(100, 120))


def test_separate_fits_are_unrelated_and_reserve_nothing_of_each_other(fit, first, pool, tmp_path):
    other = fit(pool[:100], SMALL | {"seed": 1}, keys=first.keys, out=tmp_path / "other")
    assert not related(first, other)
    child = sidmill.add(first, retire=["k0"], params={"release.reserve": [str(tmp_path / "other")]})
    assert not related(child, other)


def test_pins_and_a_lowered_budget_are_inherited_until_they_are_lifted(fit, first, pool):
    keys = [f"k{row}" for row in range(len(pool))]
    pinned = sidmill.add(sidmill.add(first, retire=["k0"], params={"release.pinned": first.keys}), retire=["k1"])
    free = {"release.max_churn": 1}
    assert fit(pool, SMALL | free, keys=keys, previous=pinned).metrics["moved"] == 0
    assert fit(pool, SMALL | free | {"release.pinned": []}, keys=keys, previous=pinned).metrics["moved"] > 0
    with pytest.raises(InputError, match="may not move"):
        sidmill.add(pinned, reassign=["k5"])

    frozen = fit(pool[:100], SMALL | {"release.max_churn": 0}, keys=first.keys)
    assert fit(pool, SMALL, keys=keys, previous=frozen).metrics["moved"] == 0
    assert fit(pool, SMALL, keys=keys, previous=first).metrics["moved"] > 0
    with pytest.raises(InputError, match='no item has the key "k100"'):
        fit(pool[:100], SMALL | {"release.pinned": ["k100"]}, keys=first.keys)
