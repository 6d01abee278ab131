"""A catalog's keys beside those of the release that it is to follow."""

import polars as pl

from sidmill.catalog.keys import matches, restored
from sidmill.errors import InputError
from sidmill.release.release import Release


def stored_keys(release: Release | None) -> pl.Series:
    """Those of its items, retired ones too."""
    if release is None:
        return pl.Series("key", dtype=pl.String)
    return pl.concat([release.table(name)["key"] for name in ("ids", "retired")]).drop_nulls()


def check_spelling(parent: Release, keys: pl.Series, source: str, cased: bool = False) -> None:
    """Refuse respelt `keys`. A project can hold some that it read before `parent` was named."""
    if not restored(keys, stored_keys(parent), lambda _: source, cased=cased).equals(keys):
        raise InputError(
            f"{source}: its keys were read without release {parent.name}, which spells some of them another way. "
            "Run `dvc repro --force prepare`."
        )


def resembling(parent: Release, keys: pl.Series) -> str:
    """A sentence on those of `keys` that are new but resemble one of the parent's that they lack, or else "".

    Such a key, as A-1 beside A1, may well be a new item's, so it is not refused.
    """

    def bare(keys: pl.Series) -> pl.Series:
        tidy = keys.str.strip_chars().str.to_lowercase().str.replace(r"\.0+$", "")
        return tidy.str.replace_all(r"[\W_]", "").str.replace_all(r"(^|\D)0+(\d)", "${1}${2}")

    old = parent.table("ids")["key"]
    new = keys.filter(~keys.is_in(old.implode()))
    old = old.filter(~old.is_in(keys.implode()))
    like = matches(bare(new), bare(old), old)[0]
    if (now := new.filter(like.is_not_null())).is_empty():
        return ""
    return f' {len(now):,} key(s) resemble old ones, as "{now[0]}" does "{like.drop_nulls()[0]}".'
