import hashlib
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sidmill
from sidmill.engine.run import Record
from sidmill.evaluate.report import charts, report, sample
from sidmill.evaluate.report.layout import ASPECT, lay_out


def test_each_release_holds_its_report_under_the_manifests_hash(shop):
    page = (shop / "report.html").read_bytes()
    assert json.loads((shop / "manifest.json").read_bytes())["files"]["report.html"] == hashlib.sha256(page).hexdigest()
    assert b"Training loss" in page


def test_the_same_fit_gives_the_same_bytes(shop, tmp_path):
    sidmill.fit(shop.with_name("items.parquet"), tmp_path / "again", params=sidmill.load(shop).manifest["params"])
    assert (tmp_path / "again/report.html").read_bytes() == (shop / "report.html").read_bytes()


def test_a_large_catalog_is_sampled_with_true_counts_and_every_first_code(shop, data_in, monkeypatch):
    monkeypatch.setattr(sample, "TREE_ITEMS", 40)
    monkeypatch.setattr(sample, "MAP_ITEMS", 10)
    monkeypatch.setattr(sample, "MAP_CODES", 3)
    release = sidmill.load(shop)
    data = data_in(report(release, release.metrics))
    shown = list(zip(*data["codes"], strict=True))
    assert shown == sorted(release[key] for key in data["keys"])
    assert (len(set(shown)), len(data["map"]["items"]), len(data["map"]["codes"])) == (40, 10, 3)
    assert {codes[0] for codes in shown} == set(release.ids[:, 0])
    for depth in (1, 2):
        counts = Counter(release[key][:depth] for key in release)
        assert data["counts"][depth - 1] == [counts[prefix] for prefix in sorted({codes[:depth] for codes in shown})]


def test_a_sample_holds_each_changed_item_up_to_the_bound_and_every_reason(revised, data_in, monkeypatch):
    monkeypatch.setattr(sample, "TREE_ITEMS", 50)
    monkeypatch.setattr(sample, "MOST_CHANGES", 20)
    release = sidmill.load(revised[1])
    data = data_in(page := report(release, release.metrics))
    others = {"retired": 1, "kept": 1, "added": 3, "retired earlier": 1, "reserved earlier": 1}
    assert Counter(reason for _, reason, *_ in data["changes"]) == {"reassigned": 13, **others}
    assert {key for key, *_ in data["changes"]} - set(data["keys"]) == {"3", "300"}
    assert b"This page holds 20 of the changes. sidmill lookup answers for the rest." in page


@pytest.mark.parametrize(("tile", "compared", "blamed"), [(0.2, True, True), (0.1, False, False), (0.05, True, False)])
def test_more_items_are_blamed_for_collisions_only_if_they_have_more(shop, tile, compared, blamed):
    release, figures = sidmill.load(shop), {"eval/loss": 1.0, "eval/collision_rate": 0.1}
    figures |= {"eval/ranked_loss": 1.0, "eval/ranked_collision_rate": 0.1}
    history = [Record(step, 0, figures) for step in (1, 2)]
    page = report(release, release.metrics | {"raw_collision_rate": tile}, history=history)
    assert (b"The collision curve reads" in page, b"more items collide more often" in page) == (compared, blamed)


def test_a_long_history_is_thinned_and_keeps_its_ends():
    (figure,) = charts.curves([Record(step, 0, {"train/loss": 1 / step}) for step in range(1, 10_001)], 2)
    assert all(f'"{words}"' in figure for words in ("step 1: 1", "step 2, released: 0.5", "step 10,000: 0.0001"))
    assert len(figure) < 12_000


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.floats(-(2**40), 2**40, width=32) | st.floats(0, 2, width=32), min_size=2, max_size=2).map(sorted))
def test_an_axis_holds_its_values_and_each_label_says_where_its_tick_is(ends):
    axis = charts.Axis.over("loss", *ends)
    assert 0 <= axis.place(ends[0]) <= axis.place(ends[1]) <= 100
    assert 2 <= len(axis.ticks) <= 6
    for value, label in axis.ticks:
        said = float(label.replace(",", "").replace("k", "e3").replace("M", "e6"))
        assert axis.place(said) == pytest.approx(axis.place(value), abs=0.5)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.integers(1, 5), st.sampled_from([0, 1e-20, 1, 1e30]))
def test_every_item_lies_on_its_island_and_every_island_on_the_map(sizes, dimensions, scale):
    island = np.repeat(np.arange(len(sizes)), sizes)
    layout = lay_out(scale * np.random.default_rng(0).normal(size=(len(island), dimensions)), island, np.array(sizes))
    assert (np.linalg.norm(layout.points - layout.centres[island], axis=1) <= layout.radii[island] + 1e-9).all()
    assert (np.abs(layout.centres - (ASPECT / 2, 0.5)) + layout.radii[:, None] <= (ASPECT / 2 + 1e-9, 0.5 + 1e-9)).all()
    assert layout.radii**2 / sizes == pytest.approx(layout.radii[0] ** 2 / sizes[0])


def test_like_codes_lie_side_by_side():
    family = np.arange(48) % 4
    vectors = 5 * np.eye(32)[family] + np.random.default_rng(0).normal(size=(48, 32)) / 2
    centres = lay_out(vectors, np.arange(48), np.ones(48)).centres
    nearest = np.linalg.norm(centres[:, None] - centres, axis=2).argsort(1)[:, 1]
    assert (family[nearest] == family).mean() > 0.9
