"""What holds from one release to the next."""

import json

import numpy as np
import polars as pl
import pytest

import sidmill
from sidmill.errors import InputError


def items(*keys):
    vectors = np.random.default_rng(len(keys)).normal(size=(len(keys), 8))
    return pl.DataFrame({"key": keys, "title": keys, "embedding": vectors.tolist()})


def numbers(release):
    return dict(zip(release.keys, release.table("items")["number"], strict=True))


def test_a_key_leads_to_its_tokens_and_every_spelling_of_them_leads_back(named):
    release = sidmill.load(named)
    for key, tokens in json.loads((named / "index.json").read_bytes()).items():
        assert release.tokens(key) == tokens
        spellings = [tokens, "".join(tokens), " ".join(tokens), release[key], np.array(release[key])]
        assert {release.key(each) for each in spellings} == {key}


def test_a_key_or_an_id_that_is_gone_says_why(named):
    old = sidmill.load(named)
    new = sidmill.add(old, retire=["007"], reassign=["NA"])
    taken = {old[key] for key in old} | {new["NA"]}
    for ask, given, message in [
        (new.tokens, "007", "was retired"),
        (new.tokens, 7, 'no item "7". Its keys are like'),
        (new.key, old["007"], 'retired with the item "007"'),
        (new.key, old["NA"], f'"NA" moved from it to {"".join(new.tokens("NA"))}'),
        (new.key, next(each for each in np.ndindex(6, 5, 7) if each not in taken), r"has the ID \S+\.$"),
        (new.key, "<a_1><b_1>", "only the start of an ID"),
        (new.key, [6, 0, 0], "<a_0> to <a_5>"),
        (new.key, [-1, 0, 0], "not an ID"),
        (new.key, None, "not an ID"),
    ]:
        with pytest.raises(InputError, match=message):
            ask(given)


def test_an_item_keeps_its_number_and_no_other_ever_gets_it(named):
    first = sidmill.load(named)
    second = sidmill.add(first, items("new"), retire=["007", "sku-55"])
    third = sidmill.add(second, retire=["new"])
    fourth = sidmill.add(third, items("newer", "007"))
    assert numbers(first) == {key: row for row, key in enumerate(first.keys)}
    assert numbers(second)["new"] == 60
    assert numbers(fourth) == {key: n for key, n in numbers(first).items() if key != "sku-55"} | {"newer": 61}

    shuffled = pl.read_parquet(named.parent / "items.parquet").reverse()
    assert numbers(sidmill.fit(shuffled, previous=fourth, train={"epochs": 1})) == numbers(first)


def test_keys_that_are_item_numbers_stay_so_while_they_can(release_of):
    second = sidmill.add(release_of([str(n) for n in range(20)]), items("25", "21"), retire=[3])
    assert numbers(second) == {key: int(key) for key in second}
    assert numbers(sidmill.add(second, items("word", "22"))) == numbers(second) | {"word": 26, "22": 27}


def test_the_child_of_a_release_that_stores_no_numbers_keeps_those_that_it_was_exported_with(released):
    old = sidmill.load("project/releases/champion")
    added = pl.DataFrame({"id": ["new"], "vector": np.ones((1, old.manifest["dimensions"]))})
    new = sidmill.add(old, added, retire=old.keys[:1])
    assert numbers(new) == {key: n for n, key in enumerate([*old.keys, "new"]) if n}
