import random

import polars as pl
import pytest

from sidmill.catalog.items import ReadOptions, read_catalog
from sidmill.catalog.keys import find_rows, restored
from sidmill.errors import InputError
from sidmill.params.data import DataParams


def series(keys):
    return pl.Series(keys, dtype=pl.String)


def restore(keys, stored=()):
    return restored(series(keys), series(stored), lambda row: f"row {row}").to_list()


@pytest.mark.parametrize(
    ("keys", "stored", "clean"),
    [
        ([" k7", "k8\u00a0", "\tnew "], ["k7", "k8"], ["k7", "k8", "new"]),
        (["7.0", "8,00", "501.0"], ["7", "8"], ["7", "8", "501"]),
        (["7.0", "2.0"], ["7", "1.5"], ["7", "2.0"]),
        (["7.0", "8.0"], [], ["7", "8"]),
        (["007", "7", "1.0", "a", "A", "1e18"], [], ["007", "7", "1.0", "a", "A", "1e18"]),
        (["k7", " k8", "7"], [" k7", " k8", "k8", "7.0"], [" k7", " k8", "7.0"]),
        (["4.00638E+12", "K7", "7"], ["4.00638E+12", "K7", "k7", "7", "007"], ["4.00638E+12", "K7", "7"]),
        (["A-1", "A01", "A 1", "A1.5", "70"], ["A1", "7"], ["A-1", "A01", "A 1", "A1.5", "70"]),
        (["1234567890123450", "1234567890123452"], ["1234567890123451"], ["1234567890123450", "1234567890123452"]),
    ],
)
def test_keys_are_read_as_the_clean_file_has_them(keys, stored, clean):
    assert restore(keys, stored) == clean


@pytest.mark.parametrize(
    ("keys", "stored", "cause"),
    [
        (["a", "4.00638E+12"], [], 'row 1: key "4.00638E+12" is a number that a spreadsheet has rounded'),
        (["4,00638E+12"], ["4006381333931"], "has rounded"),
        (["4.006381e+12"], ["4006381333931"], "has rounded"),
        (["1234567890123450000"], ["1234567890123456789"], "lost its last digits"),
        (["1234567890123450000", "2234567890123450000"], [], "lost its last digits"),
        (["2-Sep"], ["SEPT2"], "made a date"),
        (["7"], ["007", "x"], '"007" but for leading zeros'),
        (["007"], ["7"], '"7" but for leading zeros'),
        (["501"], ["00007", "00008"], "lost its leading zeros"),
        ([" K7"], ["k7"], '"k7" in another letter case'),
        (["1.5"], ["1.50"], '"1.50" respelt'),
        (["1,234,567"], [], "thousands marks"),
        (["1.000"], ["1", "2"], "thousands marks"),
        (["1.000"], ["1", "1000", "x"], '"1000" respelt'),
        (["'007"], ["007"], '"007" respelt'),
        (["k7 "], [" k7", "k7"], 'may stand for " k7" or for "k7"'),
    ],
)
def test_a_key_in_doubt_is_refused_with_the_cause(keys, stored, cause, refusal):
    assert cause in refusal(restore, keys, stored)


def test_no_respelling_of_a_stored_key_becomes_a_new_one():
    rng = random.Random(0)
    ways = [str.upper, str.lower, " {}".format, "{}\u00a0".format, lambda key: key.lstrip("0") or "0"]
    for _ in range(60):
        key = rng.choice(["", "00", "aB"]) + str(rng.randrange(10 ** rng.randrange(1, 14)))
        numeric = ["{}.0".format, lambda key: f"{int(key):.5E}", lambda key: f"{int(key):,}"] * key.isdigit()
        typed = rng.choice(ways)(rng.choice(ways + numeric)(key))
        try:
            found = restore([typed], [key, "other"])
        except InputError:
            found = [key]
        assert found == [key], typed


def test_a_first_fit_finds_the_repeats_that_spelling_hides(write, refusal):
    def read(rows, **params):
        path = write("a.csv", "sku,title\n" + rows)
        return read_catalog(
            DataParams(path=str(path), **params), options=ReadOptions(stored_keys=series([]))
        ).keys.to_list()

    assert read("k7,Pen\n k7,Pen\n") == ["k7"]
    assert 'line 3: key " k7" also appears on line 2, as "k7"' in refusal(read, "k7,Pen\n k7,Ink\n")
    rounded = "4.00638E+12,Pen\n4.00638E+12,Ink\n"
    assert "line 2" in refusal(read, rounded, repeated_keys="first")
    assert read("k7,Pen\n k7,Ink\n1E+10,Cap\n", exact_keys=True) == ["k7", " k7", "1E+10"]


def test_a_log_that_is_respelt_like_its_catalog_still_finds_its_items():
    assert find_rows(series([" 8", "7.0", "9"]), series(["7", "8"])).to_list() == [1, 0, None]
    assert find_rows(series([" 7", "7.0"]), series(["7.0", "7"])).to_list() == [1, 0]
