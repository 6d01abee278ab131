import json
import logging
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from typer.testing import CliRunner

import sidmill
from sidmill import InputError
from sidmill.cli import app
from sidmill.commands.add import add
from sidmill.ids import tokens
from sidmill.release.diff import diff

KINDS = ["rqvae", "rqkmeans"]
WIDE = {"model.codebook_sizes": [64, 16, 16], "train.epochs": 8}


def ids_of(release):
    return dict(zip(release.keys, map(tuple, release.ids.tolist()), strict=True))


def moved(old, new):
    return {key for key in old if key in new and old[key] != new[key]}


@pytest.fixture(scope="module")
def drifted(clustered):
    return np.concatenate([clustered(1000), clustered(400, seed=1)])


@pytest.fixture(scope="module")
def parent(fit, drifted):
    return fit(drifted[:1000], WIDE)


@pytest.mark.parametrize("kind", KINDS)
def test_under_drift_adapting_beats_appending_and_a_budget_beats_none(fit, drifted, kind):
    params = WIDE | {"model.kind": kind}
    parent = fit(drifted[:1000], params)
    still, budgeted = (fit(drifted, params | {"release.max_churn": churn}, previous=parent) for churn in (0, 0.1))
    assert not moved(parent, still)
    assert 0 < len(moved(parent, budgeted)) <= 100
    assert budgeted.metrics["unchanged"] == pytest.approx(1 - len(moved(parent, budgeted)) / 1000)
    releases = add(parent, drifted), still, budgeted
    errors = [release.table("items")["error"].mean() for release in releases]
    assert errors[0] > errors[1] > errors[2]
    # No old item is left behind under a first code that went to the new ones.
    assert budgeted.table("items")["error"][:1000].max() < 3 * parent.table("items")["error"].max()


def test_the_budget_is_left_unspent_where_it_buys_nothing(fit, drifted, parent):
    assert len(moved(parent, fit(drifted[:1000], WIDE | {"release.max_churn": 0.5}, previous=parent))) <= 25


def test_pinned_items_stay_and_much_used_ones_move_last(fit, drifted, parent, tmp_path):
    edited = drifted[:1000].copy()
    edited[:60] = drifted[100:160] + 0.01
    params = WIDE | {"release.max_churn": 0.02, "prepare.collaborative_weight": 0}
    movers = moved(parent, fit(edited, params, previous=parent))
    assert len(movers) == 20
    assert movers <= set(parent.keys[:60])
    assert not movers & moved(parent, fit(edited, params | {"release.pinned": sorted(movers)}, previous=parent))

    (tmp_path / "used.inter.json").write_text(json.dumps({"user": [int(key) for key in movers] * 5}))
    spared = fit(edited, params, previous=parent, interactions=tmp_path / "used.inter.json")
    assert len(moved(parent, spared)) == 20
    assert not movers & moved(parent, spared)
    with pytest.raises(InputError, match='no item has the key "x"'):
        fit(edited, params | {"release.pinned": ["x"]}, previous=parent)


@pytest.mark.parametrize(
    ("change", "params", "message"),
    [
        (lambda vectors: vectors[:, :8], {}, "8 dimensions, but release .* has 16"),
        (lambda vectors: vectors[::-1], {}, "rows were reordered: row 0 was row 999"),
        (lambda vectors: vectors[1:], {}, "rows were reordered: row 0 was row 1"),
        (lambda vectors: vectors[[1, 0, *range(2, 1000)]], {}, "rows were reordered"),
        (lambda vectors: vectors[::-1] + 1e-3, {}, "another encoder, or are in another order"),
        (lambda vectors: vectors[:, ::-1], {}, "another encoder"),
        (
            lambda vectors: vectors,
            {"model.codebook_sizes": [64, 16]},
            r"is \[64, 16\], but release .* has \[64, 16, 16\]",
        ),
        (lambda vectors: vectors, {"model.kind": "rqkmeans"}, "model.kind is rqkmeans"),
    ],
)
def test_a_catalog_that_cannot_follow_is_refused_with_the_cause(fit, drifted, parent, change, params, message):
    with pytest.raises(InputError, match=message):
        fit(change(drifted[:1000]), WIDE | params, previous=parent)


def test_other_keys_and_another_text_encoder_are_refused(fit, table, drifted, parent, tmp_path):
    with pytest.raises(InputError, match='none of its keys, such as "sku0"'):
        fit(table([f"sku{row}" for row in range(1000)], drifted[:1000]), WIDE, previous=parent)
    (tmp_path / "items.csv").write_text("id,title\n0,red car\n1,onion soup\n")
    with pytest.raises(InputError, match=r"has the text encoder .* has ready-made vectors"):
        fit(tmp_path / "items.csv", WIDE, previous=parent)
    worded = fit(tmp_path / "items.csv")
    with pytest.raises(InputError, match=r"64 tokens.* 128 tokens"):
        fit(tmp_path / "items.csv", {"encoder.max_tokens": 64}, previous=worded)
    with pytest.raises(InputError, match=r"128 tokens, encoder.static.* 128 tokens\)"):
        fit(tmp_path / "items.csv", {"encoder.static": True}, previous=worded)


def test_a_child_inherits_its_parents_model(drifted, parent):
    child = sidmill.fit(drifted, previous=parent, train={"epochs": 1})
    assert (child.manifest["parent"], child.manifest["codebook_sizes"]) == (parent.name, [64, 16, 16])


def test_add_takes_new_rows_alone_or_the_whole_matrix(drifted, parent, tmp_path, caplog):
    parent.save(tmp_path / "parent")
    for name, vectors in {"new": drifted[1000:], "whole": drifted}.items():
        np.save(tmp_path / f"{name}.npy", vectors)
        arguments = ["add", tmp_path / "parent", tmp_path / f"{name}.npy", "--out", tmp_path / name]
        with caplog.at_level(logging.INFO, "sidmill"):
            assert "400 added, 0 removed" in CliRunner().invoke(app, list(map(str, arguments))).output
    assert "keys 1000 to 1399" in caplog.text
    assert ids_of(sidmill.load(tmp_path / "new")) == ids_of(sidmill.load(tmp_path / "whole"))
    found = CliRunner().invoke(app, ["diff", str(tmp_path / "parent"), str(tmp_path / "new"), "--json"]).output
    assert (
        json.loads(found).items() >= {"added": 400, "unchanged": 1, "is_parent": True, "same_tokenizer": True}.items()
    )
    with pytest.raises(InputError, match="reordered"):
        add(parent, drifted[::-1])


def test_any_sequence_of_changes_keeps_ids_unique_within_budget_and_retired(fit, table, clustered):
    small = {"model.codebook_sizes": [8, 8, 8], "train.epochs": 2}
    pool = np.concatenate([clustered(100, 8, 4), clustered(100, 8, 4, seed=1), clustered(1, 8, seed=2).repeat(20, 0)])
    roots = [fit(table(range(100), pool[:100]), small | {"model.kind": kind}) for kind in KINDS]
    some = st.integers(0, 999).map(lambda seed: np.random.default_rng(seed).choice(len(pool), 25).tolist())
    seen = set()

    class Releases(RuleBasedStateMachine):
        """`history` holds each release of the current line, with the IDs that were retired by then."""

        def __init__(self):
            super().__init__()
            self.catalog, self.history = {str(row): pool[row] for row in range(100)}, []

        @precondition(lambda self: not self.history)
        @rule(kind=st.integers(0, 1))
        def begin(self, kind):
            self.history = [(roots[kind], {})]

        @rule(rows=some)
        def put(self, rows):
            self.catalog |= {str(row): pool[row] for row in rows}

        @rule(rows=some)
        def remove(self, rows):
            self.catalog = {key: vector for key, vector in self.catalog.items() if key == "0" or int(key) not in rows}

        @rule(rows=some)
        def edit(self, rows):
            self.catalog |= {str(row): pool[-1 - row] for row in rows if str(row) in self.catalog}

        @precondition(lambda self: self.history)
        @rule(churn=st.sampled_from([0, 0.03, 0.29, 1]))
        def retrain(self, churn):
            path = table(self.catalog, list(self.catalog.values()))
            allowed = {"release.max_churn": churn, "release.max_retired": 1}
            release = fit(path, small | allowed, previous=self.history[-1][0])
            assert release.keys == list(self.catalog)
            self.check(release, churn)

        @precondition(lambda self: self.history)
        @rule(rows=some)
        def add(self, rows):
            parent, rows = self.history[-1][0], sorted(set(rows))
            release = add(parent, pool[rows], keys=list(rows))
            assert set(release.keys) == {*parent.keys, *map(str, rows)}
            self.put(rows)
            if release is not parent:
                self.check(release, 0)

        @precondition(lambda self: len(self.history) > 1)
        @rule()
        def roll_back(self):
            self.history.pop()

        def check(self, release, churn):
            parent, retired = self.history[-1]
            old, new = ids_of(parent), ids_of(release)
            assert len(set(new.values())) == len(new)
            assert len(moved(old, new)) <= math.floor(churn * len(old.keys() & new.keys()) + 1e-9)
            owners = {codes: key for key, codes in (old | retired).items()}
            assert all(owners.get(codes, key) == key for key, codes in new.items())
            assert all(new[key] == retired[key] for key in retired.keys() & new.keys())

            def text(codes):
                return codes and "".join(tokens(codes))

            migration = release.table("migration")
            changes = {
                (key, text(old.get(key)), text(new.get(key))) for key in old | new if old.get(key) != new.get(key)
            }
            assert set(migration.drop("reason").rows()) == changes
            assert diff(parent, release)["moved"] == len(moved(old, new))
            seen.update(migration["reason"])
            self.history.append((release, {key: codes for key, codes in (old | retired).items() if key not in new}))

    quick = settings(max_examples=12, stateful_step_count=20, deadline=None, derandomize=True)
    run_state_machine_as_test(Releases, settings=settings(quick, suppress_health_check=list(HealthCheck)))
    assert seen == {"added", "retired", "returned", "edited", "improved"}
