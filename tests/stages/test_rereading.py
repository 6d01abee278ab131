"""A later file is read as the release's first one was, whatever its rows and however it was saved."""

import polars as pl
import pytest

import sidmill
from sidmill import InputError
from sidmill.params import parse
from sidmill.release.release import Release
from sidmill.stages.parent import checked_lineage
from sidmill.stages.prepare import prepare, read_items

QUICK = {"model.kind": "rqkmeans"}


def counts(release):
    return [release.metrics[name] for name in ("added", "retired", "edited")]


def with_keys(items, keys):
    return items[: len(keys)].with_columns(id=pl.Series(keys))


@pytest.fixture(scope="module")
def items(clustered):
    prices = ["1.299 €", "2.499 €", *(f"{number},50 €" for number in range(38))]
    return pl.DataFrame({"id": [f"k{number}" for number in range(40)], "clip": clustered(40, 6), "price": prices})


@pytest.fixture(scope="module")
def first(fit, items):
    return fit(items, QUICK | {"data.sources": ["clip", "price"]})


def test_spaces_around_keys_change_nothing(fit, first, items):
    spaced = items.with_columns(id=" " + pl.col("id"))
    assert sidmill.add(first, spaced) is first
    assert fit(spaced, QUICK, previous=first).name == fit(items, previous=first).name
    assert fit(spaced, QUICK | {"data.sources": ["clip", "price"]}).name == first.name
    clean = sidmill.add(first, retire=["k1"], reassign=["k2"])
    assert sidmill.add(first, retire=["k1 "], reassign=[" k2"]).name == clean.name
    assert sidmill.add(clean, spaced[1])["k1"] == first["k1"]


def test_another_letter_case_is_refused_unless_it_is_meant(fit, first, items):
    shouted = with_keys(items, ["K0"])
    for call in (
        lambda: sidmill.add(first, shouted),
        lambda: sidmill.add(first, retire=["K0"]),
        lambda: sidmill.add(sidmill.add(first, retire=["k0"]), shouted),
        lambda: fit(pl.concat([shouted, items[1:]]), QUICK, previous=first),
    ):
        with pytest.raises(InputError, match='"K0" is the release\'s "k0" in another letter case'):
            call()
    assert counts(sidmill.add(first, shouted, params={"data.exact_keys": True})) == [1, 0, 0]
    assert counts(sidmill.add(first, with_keys(items, ["k-0"]))) == [1, 0, 0]


def test_stored_keys_keep_their_spaces(fit, items):
    spaced = items.with_columns(id=" " + pl.col("id"))
    values = QUICK | {"data.sources": ["clip", "price"]}
    release = fit(spaced, values | {"data.exact_keys": True})
    assert sidmill.add(release, spaced) is sidmill.add(release, items) is release
    assert fit(items, QUICK, previous=release).keys == spaced["id"].to_list()
    params = parse(release.manifest["params"] | {"data": {"sources": ["clip", "price"]}})
    with pytest.raises(InputError, match="its keys were read without release"):
        checked_lineage(params, prepare(params, read_items(params, None, items)), release)


@pytest.mark.parametrize("stored", [True, False])
def test_a_price_is_read_as_the_fit_read_it(stored, fit, first, items):
    assert first.manifest["sources"][1]["decimal_mark"] == "comma"
    release = first
    if not stored:  # as in the releases of 0.1.0
        plans = [{name: each[name] for name in each.keys() - {"decimal_mark"}} for each in first.manifest["sources"]]
        release = Release(first.manifest | {"sources": plans}, first._files)
    assert sidmill.add(release, items[0]) is release
    nearest = first.table("items").select("^nearest_.$").to_numpy()
    assert release.encode(items[0].drop("id")).tolist() == nearest[:1].tolist()
    assert sidmill.add(release, with_keys(items, ["new"])).manifest["sources"] == first.manifest["sources"]
    assert counts(fit(items[:2], QUICK | {"release.max_retired": 1}, previous=release)) == [0, 38, 0]


def test_a_file_with_the_other_decimal_mark_needs_the_users_word(first, items):
    points = items[2:].with_columns(pl.col("price").str.replace(",", "."))
    with pytest.raises(InputError, match="written for a decimal point, but this source is read with a decimal comma"):
        sidmill.add(first, points)
    assert sidmill.add(first, points, params={"data.sources.price.decimal_mark": "point"}) is first


def test_the_columns_that_a_fit_found_are_not_sought_again(fit, small_encoder):
    titles = ["1984", *(f"{one} {other}" for one in "abcd" for other in "efg")]
    books = pl.DataFrame({"id": range(13), "title": titles, "brand": "b", "category": "7"})
    release = fit(books, QUICK | {"encoder.name": str(small_encoder)})
    assert sidmill.add(release, books[0]) is release  # its one title is a number
    wider = books.with_columns(sku=pl.col("id") + 100, category=pl.lit("a"), description=pl.lit("c"))
    assert sidmill.add(release, wider) is release
    assert counts(fit(wider, QUICK, previous=sidmill.add(release, reassign=[0]))) == [0, 0, 0]


def test_a_vectors_columns_are_taken_in_the_fits_order(fit, clustered):
    spread = pl.DataFrame(clustered(30, 12), schema=[f"emb_{n}" for n in range(12)]).with_columns(id=pl.int_range(30))
    release = fit(spread, QUICK)
    assert sidmill.add(release, spread.select(sorted(spread.columns))) is release
